"""What `status` and `why` say about a workspace."""

import shlex
from dataclasses import replace
from datetime import timedelta

import pytest

from proxy.api.durations import now
from proxy.api.records import LegalHold, State
from proxy.api.tenancy import WorkspaceType
from proxy.reports.diagnosis import Diagnosis
from proxy.reports.observed_pair import WrittenCondition, alone, cluster_pair, served_pair
from proxy.reports.remaining_content import CLUSTERS, WORKSPACES, Complaint, Finalized
from proxy.reports.status_row import Surroundings, row_of
from tests.support.pairs import PROTECTED, THEN, pair, raw_cluster, record
from vwgate.kubeconfig import Connection
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.status_table import cells
from vwgate.ops.why_tree import blocker_tree, waits

A, B = "c9:archive", "c9:billing"
HELD = record(state=State.HELD, deleted_at=THEN, holders=(A, B), turns={A: THEN}, retention_ended=True)
RETAINED = record(
    state=State.RETAINED, holders=(A,), retention={A: "7d"}, retained_until=now() + timedelta(days=7), frozen=True
)
RELEASED = record(state=State.RELEASED, released=(A,))
OLD = {"conditions": [{"type": "ContentHeld", "status": "True", "message": f"Content is kept for: {A}"}]}
OLD_FINALIZERS = (PROTECTED[0], "vwgate/hold")
LINES = CommandLines(Connection(), "https://gateway")
KCP_ONLY = PROTECTED[:1]


@pytest.fixture(autouse=True)
def _no_kubeconfig(monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)


def walk(node):
    yield node
    for child in node.children:
        yield from walk(child)


def row(one, **around):
    return row_of(one, Surroundings("root:c1", **around), now())


def nodes(one, objects=(), *, lines=LINES, found=(), **around):
    workspace = Finalized("root", WORKSPACES, "c1", one.workspace.finalizers) if one.workspace else None
    cluster = Finalized("c1", CLUSTERS, "cluster", (), deleted=bool(one.cluster.deleted)) if one.cluster else None
    return [*walk(blocker_tree(Diagnosis(row(one, **around), workspace, cluster, [*objects], **dict(found)), lines))]


CASES = [
    pytest.param(pair(HELD, terminators=[A, B]), "Held", [A, B], id="held"),
    pytest.param(pair(HELD, terminators=[]), "Held", [A, B], id="the-owner-emptied-the-list"),
    pytest.param(pair(HELD, copy=RELEASED, terminators=[A, B]), "Held", [A, B], id="forged-release"),
    pytest.param(pair(None, copy=HELD, terminators=[A]), "Pending", [], id="forged-hold"),
    pytest.param(pair(HELD, forced=True, terminators=[A, B]), "Held", [A, B], id="forced-away"),
    pytest.param(pair(HELD, swept=True, terminators=[A]), "Lost", [], id="swept-before-the-record-says-so"),
    pytest.param(pair(HELD, finalizers=PROTECTED[1:], terminators=[A]), "Lost", [], id="kcp-does-not-wait"),
    pytest.param(replace(pair(HELD), cluster=None), "Lost", [], id="cluster-gone"),
    pytest.param(replace(pair(HELD), cluster=None, cluster_seen=False), "Held", [A, B], id="cluster-unseen"),
    pytest.param(pair(RELEASED, swept=True, terminators=[B]), "Sweeping", [], id="released"),
    pytest.param(pair(RETAINED, terminators=[A]), "Retained", [A], id="retained"),
    pytest.param(pair(record(state=State.WAITING_FOR_CHILDREN)), "WaitingForChildren", [], id="children"),
    pytest.param(pair("{", terminators=[A]), "Unreadable", [], id="unreadable"),
    pytest.param(pair(finalizers=OLD_FINALIZERS, terminators=[A, B], **OLD), "Held", [A], id="version-1"),
    pytest.param(pair(swept=True, terminators=[A], **OLD), "Sweeping", [], id="version-1-swept"),
    pytest.param(served_pair(raw_cluster(copy=HELD, swept=True, terminators=[A, B])), "Held", [A, B], id="served"),
    pytest.param(
        served_pair(raw_cluster(copy=RELEASED, swept=True, terminators=[B])), "Sweeping", [], id="served-swept"
    ),
]


@pytest.mark.parametrize(("one", "state", "held_for"), CASES)
def test_state(one, state, held_for):
    assert (row(one).state, row(one).content_held_for) == (state, held_for)
    tree = nodes(one)
    assert any("content is kept" in node.text for node in tree) is (
        state in ("Held", "WaitingForChildren", "Unreadable")
    )
    assert not [node for node in tree if "vwgate/deletion" in node.command]
    assert len(tree) > 1


SWEPT = pair(RELEASED, swept=True, finalizers=KCP_ONLY)
REFUSED = Complaint(CLUSTERS, "cluster", WrittenCondition("WorkspaceContentDeleted", "False", "Failed", "no way"))
WEBHOOK = "validatingwebhookconfigurations.admissionregistration.k8s.io/veto"


@pytest.mark.parametrize(
    ("one", "found", "said"),
    [
        pytest.param(SWEPT, {}, "kcp has yet to finish its sweep; no cause was found. If", id="nothing-found"),
        pytest.param(SWEPT, {"unseen": ["secrets"]}, "no cause was found in what could be seen", id="unseen"),
        pytest.param(SWEPT, {"remaining": {"configmaps": 3}}, "yet to delete configmaps (3)", id="objects-remain"),
        pytest.param(SWEPT, {"complaints": [REFUSED]}, "ContentDeleted=False: Failed: no way", id="kcp-s-condition"),
        pytest.param(replace(SWEPT, cluster=None), {}, "yet to remove the Workspace", id="cluster-gone"),
        pytest.param(
            pair(finalizers=KCP_ONLY, terminators=[B]),
            {},
            "yet to delete the LogicalCluster",
            id="cluster-not-deleted",
        ),
        pytest.param(pair(RELEASED), {}, "no gateway has removed its finalizer", id="the-gateway-s-finalizer"),
        pytest.param(
            pair(RELEASED, finalizers=KCP_ONLY), {"admission": [WEBHOOK]}, "/veto may be refusing", id="webhook"
        ),
    ],
)
def test_finding_no_finalizer_is_not_finding_that_nothing_blocks(one, found, said):
    tree = nodes(one, found=found)
    assert said in "\n".join(node.text for node in tree)
    assert waits(tree[0]) is True


@pytest.mark.parametrize(
    ("one", "more", "expected"),
    [
        pytest.param(pair(deleted=False), {}, False, id="living"),
        pytest.param(pair(deleted=False), {"found": {"unseen": ["its Workspace"]}}, None, id="may-be-deleted"),
        pytest.param(pair(deleted=False), {"ancestors": [("root:org", HELD)]}, True, id="its-parent-is-deleted"),
        pytest.param(pair(deleted=False), {"found": {"complaints": [REFUSED]}}, True, id="not-scheduled"),
        pytest.param(pair(deleted=False, phase="Initializing"), {}, True, id="initializing"),
        pytest.param(pair(RETAINED), {}, True, id="retained"),
    ],
)
def test_the_answer_for_exit_code(one, more, expected):
    assert waits(nodes(one, **more)[0]) is expected


@pytest.mark.parametrize(
    ("one", "programs"),
    [
        pytest.param(pair(HELD, terminators=[A]), [], id="held"),
        pytest.param(pair(RETAINED, terminators=[A]), [], id="retained"),
        pytest.param(pair(finalizers=KCP_ONLY, terminators=[B]), [], id="cluster-not-deleted"),
        pytest.param(pair(RELEASED, swept=True, finalizers=KCP_ONLY, terminators=[B]), ["vwgate"], id="swept"),
        pytest.param(pair(swept=True, finalizers=KCP_ONLY, terminators=["a b"]), ["kubectl"], id="no-type-s-name"),
    ],
)
def test_without_the_gateway_only_commands_that_need_none_are_given(one, programs):
    lines = replace(LINES, sees_holds=False, has_recycle_bin=False)
    assert [node.command.split()[0] for node in nodes(one, lines=lines) if node.command] == programs


def test_stages_and_deadlines_are_shown_by_path_and_released_by_name():
    types = {A: WorkspaceType(A, deadline_annotation="2h"), B: WorkspaceType(B, stage_annotation="10")}
    around = {"types": types, "type_paths": {A: "root:org:archive", B: "root:org:billing"}}
    one = pair(HELD, terminators=[B, A, "root:mail"])
    assert [(t.name, t.turn, t.stage, t.deadline, t.overdue) for t in row(one, **around).turns] == [
        (B, "later", 10, "", False),
        (A, "now", 0, "2020-01-01T02:00:00Z", True),
        ("root:mail", "atSweep", None, "", False),
    ]
    _, hold, first, second, _ = nodes(one, **around)
    assert hold.command == first.command == f"vwgate release c1 --terminator {A}"
    assert first.text.startswith("terminator root:org:archive")
    assert (second.text, second.command) == ("terminator root:org:billing (stage 10), whose turn comes later", "")


def test_a_legal_hold_above_takes_the_place_of_purge_and_its_reason_stays_one_word():
    above = record("c0", legal_holds=(LegalHold("-x; $(y)", "pat", THEN),))
    assert "vwgate purge c1" in [node.command for node in nodes(pair(RETAINED))]
    commands = [shlex.split(n.command) for n in nodes(pair(RETAINED), ancestors=[("root:c0", above)]) if n.command]
    assert commands == [["vwgate", "legal-hold", "clear", "c0", "--reason=-x; $(y)"], ["vwgate", "undelete", "c1"]]


def test_a_frozen_descendant_is_explained():
    child = pair(record(frozen=True), deleted=False, phase="Unavailable")
    assert "while root:org is retained" in nodes(child, ancestors=[("root:org", RETAINED)])[1].text


def test_a_namespace_s_spec_finalizer_is_named_with_its_remedy():
    pinned = Finalized("c1", "namespaces", "pin", ("example.com/a",), in_spec=True)
    last = nodes(pair(RELEASED, swept=True), [pinned])[-1]
    assert last.text == "finalizer example.com/a in spec.finalizers of namespaces/pin"
    assert "--raw=/clusters/c1/api/v1/namespaces/pin/finalize" in last.command


def test_only_controllers_conditions_are_shown():
    conditions = [{"type": kind, "status": "False"} for kind in ("Archived", "ContentHeld", "WorkspaceInitialized")]
    assert [c["type"] for c in row(pair(HELD, conditions=conditions)).conditions] == ["Archived"]


def test_a_tenant_cannot_widen_or_break_the_output():
    names = ["x" * 100_000, *(f"root:type-{n}" for n in range(700))]
    held = record(state=State.HELD, holders=tuple(names), turns=dict.fromkeys(names, THEN))
    conditions = [{"type": "\x1b" * 9999, "status": "True", "message": "m" * 99_999}] * 99
    raw = raw_cluster(copy=held, path="p" * 140_000, terminators=names, conditions=conditions)
    one = cluster_pair(raw[:-1] + b',"deep":' + b"[" * 10_000 + b"]" * 10_000 + b"}")
    found = row_of(one, Surroundings(one.particulars.path), now())
    assert len(found.terminators) == 701
    assert len("".join(cells(found, wide=True))) < 600
    assert "".join(cells(found, wide=True)).isprintable()
    tree = [*walk(blocker_tree(Diagnosis(found), LINES))]
    assert len(tree) < 50
    assert max(len(node.text + node.command) for node in tree) < 600


@pytest.mark.parametrize(("days", "postponed"), [(1, False), (2, True)])
def test_why_explains_a_postponed_end(days, postponed):
    stored = record(state=State.RETAINED, deleted_at=THEN, retention={A: "1d"}, retained_until=THEN + timedelta(days))
    row = row_of(pair(stored), Surroundings("root:a"), THEN)
    tree = blocker_tree(Diagnosis(row), CommandLines(Connection(), "https://gateway"))
    assert ("postponed" in [node.kind for node in tree.children]) is postponed


def test_why_prints_no_command_for_a_workspace_that_only_claims_its_cluster():
    """Removing the last finalizer but kcp's would have kcp delete that cluster."""
    thief = alone(pair(finalizers=("core.kcp.io/logicalcluster", "example.com/pin")).workspace)
    workspace = Finalized("root", WORKSPACES, "c1", thief.workspace.finalizers)
    found = Diagnosis(row_of(thief, Surroundings("root:a"), THEN), workspace)
    tree = blocker_tree(found, CommandLines(Connection(), "https://gateway"))
    assert [(node.kind, node.command) for node in tree.children] == [("unconfirmed", "")]
    assert "spec.owner.uid" in tree.children[0].text
