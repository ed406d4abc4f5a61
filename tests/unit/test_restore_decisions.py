"""What a restore chooses, what it keeps from an archive's tenant, and what it leaves to a living object."""

import json
from contextlib import closing

import msgspec
import pytest
from click.testing import CliRunner

from proxy.api.objects import CRD_RESOURCE, Resource
from proxy.api.records import LegalHold, Record, State
from tests.support.stores import START, header
from vwgate.archive.layout import ArchivedHold, ArchiveIndex
from vwgate.archive.restoring import overwriting
from vwgate.archive.restoring.archived_workspace import lost_state, workspace_draft
from vwgate.archive.restoring.diff_text import unified_diff
from vwgate.archive.restoring.field_managers import FieldManager, applier_name, managers_to_write, writer_name
from vwgate.archive.restoring.gates import cluster_patch
from vwgate.archive.restoring.rewriting import StoredMeta, draft_of, reason_to_skip
from vwgate.archive.restoring.selection import needed_by, parse_part
from vwgate.archive.restoring.tenant_access import OWNER_ANNOTATION, REQUIRED_GROUPS, Creator, owner_annotation
from vwgate.archive.spool import Spool
from vwgate.archive.verification import Entry, VerifiedArchive
from vwgate.cli import main
from vwgate.errors import UserError

CONFIGMAP = Resource("", "v1", "configmaps", "ConfigMap")
SECRET = Resource("", "v1", "secrets", "Secret")
CLUSTER = Resource("core.kcp.io", "v1alpha1", "logicalclusters", "LogicalCluster")
TYPE = Resource("tenancy.kcp.io", "v1alpha1", "workspacetypes", "WorkspaceType")
BINDING = Resource("apis.kcp.io", "v1alpha2", "apibindings", "APIBinding")


def raw(metadata=None, **fields):
    return json.dumps({"metadata": {"name": "a", **(metadata or {})}} | fields).encode()


def index(**more):
    return ArchiveIndex(version=1, objects=0, children={}, resources=[], **header("c1", "root:a", **more))


@pytest.fixture(scope="module")
def archive():
    namespace = Resource("", "v1", "namespaces", "Namespace")
    objects = [
        (namespace, "", "shop", raw()),
        (namespace, "", "books", raw()),
        (CONFIGMAP, "shop", "prices", raw({"labels": {"app": "till"}})),
        (CONFIGMAP, "books", "ledger", raw()),
        (CRD_RESOURCE, "", "widgets.x.io", raw(spec={"names": {"shortNames": ["wd"]}})),
        (Resource("x.io", "v1", "widgets", "Widget"), "shop", "own", raw()),
        (BINDING, "", "bound", raw(status={"boundResources": [{"group": "y.io", "resource": "widgets"}]})),
        (Resource("y.io", "v1", "widgets", "Widget"), "books", "theirs", raw()),
    ]
    with closing(Spool()) as spool:
        entries = [Entry(*place, "", (), spool.add(content)) for *place, content in objects]
        yield VerifiedArchive(None, index(), entries, spool)


@pytest.mark.parametrize(
    ("flags", "chosen", "needed"),
    [
        pytest.param({"only": ["cm/prices"]}, "prices", "shop", id="short-name"),
        pytest.param({"only": ["ConfigMap"]}, "prices ledger", "books shop", id="kind"),
        pytest.param({"only": ["configmaps.v1./ledger,wd"]}, "ledger own", "books shop widgets.x.io", id="a-list"),
        pytest.param({"only": ["widget.y"]}, "theirs", "books bound", id="start-of-a-group"),
        pytest.param({"namespaces": ["shop"]}, "shop prices own", "widgets.x.io", id="a-namespace-with-itself"),
        pytest.param({"namespaces": ["shop"], "only": ["cm", "crd"]}, "prices widgets.x.io", "shop", id="no-namespace"),
        pytest.param({"selector": "app=till"}, "prices", "shop", id="selector"),
    ],
)
def test_a_part_and_what_it_needs(archive, flags, chosen, needed):
    entries = parse_part(**flags).of(archive)
    assert [entry.name for entry in entries] == chosen.split()
    assert sorted(entry.name for entry in needed_by(entries, archive)) == needed.split()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        pytest.param({"only": ["cm/prices", "cm/typo"]}, "matches --only configmaps/typo", id="one-name-of-two"),
        pytest.param({"namespaces": ["shop", "typo"]}, "matches -n typo", id="one-namespace-of-two"),
        pytest.param({"namespaces": ["books"], "only": ["cm/prices"]}, "configmaps/prices -n books", id="elsewhere"),
        pytest.param({"selector": "app=typo"}, "matches -l", id="no-such-label"),
        pytest.param({"only": ["widgets"]}, "may be widgets.x.io or widgets.y.io", id="two-groups"),
        pytest.param({"only": ["cm/"]}, "is not KIND or KIND/NAME", id="unset-variable-for-a-name"),
        pytest.param({"namespaces": [""]}, "needs the name", id="unset-variable-for-a-namespace"),
        pytest.param({"selector": ""}, "needs a selector", id="unset-variable-for-a-selector"),
        pytest.param({"selector": "a in b"}, "unable to parse", id="bad-selector"),
    ],
)
def test_a_part_that_is_refused(archive, flags, message):
    with pytest.raises(UserError, match=message):
        parse_part(**flags).of(archive)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        pytest.param("restore x --into root:a -n shop", 1, "pass --existing", id="a-part-of-a-new-workspace"),
        pytest.param("restore x --into root:a --existing -n a --recursive", 1, "leave out", id="a-part-of-a-tree"),
        pytest.param("restore x --into root:a --at 2h", 1, "pass --workspace", id="a-time-for-one-archive"),
        pytest.param("restore x --into root:a --at 2026-03-01T12:00", 2, "with a zone", id="a-time-without-a-zone"),
        pytest.param("diff x", 2, "is not one archive", id="an-error-is-no-difference"),
    ],
)
def test_flags_that_do_not_fit(line, code, message):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert (result.exit_code, message in result.output) == (code, True), result.output


def test_an_archive_gives_no_record_approval_or_cluster():
    forged = ["vwgate/record", "vwgate/deletion-approval", "vwgate/of-a-later-release", "kcp.io/path"]
    pairs = dict.fromkeys([*forged, "internal.tenancy.kcp.io/cluster", OWNER_ANNOTATION, "vwgate/guard", "own"], "x")
    kept = {"vwgate/guard": "x", "own": "x"}
    meta = workspace_draft(index(labels=pairs, annotations=pairs), "a", "root:universal").meta
    assert (meta.labels, meta.annotations) == (kept, kept)
    on_cluster = {"annotations": pairs | {"core.kcp.io/inactive": "true", REQUIRED_GROUPS: "g"}, "finalizers": ["f"]}
    body = json.loads(draft_of(CLUSTER, raw(on_cluster, spec={"directlyDeletable": True}), {}).body([]))
    assert (body["metadata"], "spec" in body) == ({"name": "a", "annotations": kept | {REQUIRED_GROUPS: "g"}}, False)


def test_an_owner_comes_back_without_privileges():
    extra = {"authorization.kcp.io/warrant": ["{}"], "authentication.kcp.io/scopes": ["cluster:a"]}
    owner = owner_annotation(Creator("me", "1", ["team", "system:masters", "system:authenticated"], extra))
    kept = json.loads(owner[OWNER_ANNOTATION])
    assert (kept["groups"], [*kept["extra"]]) == (["team", "system:authenticated"], ["authentication.kcp.io/scopes"])
    assert owner_annotation(Creator("system:apiserver")) == {}


@pytest.mark.parametrize(
    ("resource", "name", "cluster", "skipped"),
    [
        pytest.param(SECRET, "tenancy.kcp.io", "root", True, id="the-identity-of-kcp-s-export"),
        pytest.param(SECRET, "widgets.example.com", "root", False, id="that-of-the-operator-s"),
        pytest.param(BINDING, "tenancy.kcp.io", "c1", False, id="a-tenant-s-binding"),
        pytest.param(Resource("certificates.k8s.io", "v1", "certificatesigningrequests"), "a", "c1", True, id="csr"),
    ],
)
def test_what_is_skipped(resource, name, cluster, skipped):
    assert bool(reason_to_skip(resource, StoredMeta(name, "kcp-system"), cluster)) is skipped


def test_overwriting_revives_no_approval_and_removes_no_guard():
    archived = {"annotations": {"vwgate/deletion-approval": "old", "a": "1"}}
    live = {"uid": "u", "resourceVersion": "9", "labels": {"vwgate/guard": "approval", "b": "2"}, "finalizers": ["f"]}
    live["ownerReferences"] = [{"kind": "ConfigMap", "name": "adopter", "uid": "o"}]
    new = overwriting.replacement(draft_of(SECRET, raw(archived), {}), raw(live))
    kept = {"name": "a", "uid": "u", "resourceVersion": "9", "labels": {"vwgate/guard": "approval"}}
    assert json.loads(new.whole())["metadata"] == kept | {"annotations": {"a": "1"}, "finalizers": ["f"]}


@pytest.mark.parametrize(
    ("resource", "live", "by_kind", "kept"),
    [
        pytest.param(TYPE, {"vwgate/retain-for": "30d"}, True, True, id="a-longer-retention"),
        pytest.param(TYPE, {}, False, False, id="a-type-that-only-lacks-its-retention"),
        pytest.param(CRD_RESOURCE, {}, False, True, id="a-schema"),
        pytest.param(CRD_RESOURCE, {}, True, False, id="a-schema-that-was-named"),
    ],
)
def test_what_is_not_overwritten(resource, live, by_kind, kept):
    drafts = (draft_of(resource, raw({"annotations": pairs}), {}) for pairs in ({"vwgate/retain-for": "1d"}, live))
    assert bool(overwriting.reason_to_keep(resource, *drafts, by_kind=by_kind)) is kept


@pytest.mark.parametrize(
    ("archived", "replace", "inherits", "patch"),
    [
        pytest.param({}, True, True, None, id="a-new-parent-s-gate-stays"),
        pytest.param({}, True, False, {REQUIRED_GROUPS: None}, id="one-that-it-never-had-goes"),
        pytest.param({REQUIRED_GROUPS: "old"}, False, True, None, id="a-living-gate-stays"),
        pytest.param({REQUIRED_GROUPS: "old"}, True, True, {REQUIRED_GROUPS: "old"}, id="unless-it-is-overwritten"),
    ],
)
def test_gates(archived, replace, inherits, patch):
    metas = (StoredMeta("", annotations=pairs) for pairs in (archived, {REQUIRED_GROUPS: "live"}))
    assert cluster_patch(*metas, replace=replace, inherits=inherits).get("annotations") == patch


def test_one_manager_needs_no_second_write_and_a_newcomer_keeps_its_fields():
    def manager(name, operation="Update"):
        return FieldManager(name, operation, fields_v1=msgspec.Raw(b'{"f:%b":{}}' % name.encode()))

    assert (writer_name([manager("a")]), managers_to_write([manager("a")], [manager("a")], {})) == ("a", None)
    applied = [manager("a", "Apply")]
    bodies = (b'{"a":"b"}', b'{"a":null}', '{"a":"\x85"}'.encode())
    assert [applier_name(applied, body) for body in bodies] == ["a", "", ""]
    written = managers_to_write(applied, [manager(writer_name(applied)), manager("controller")], {})
    assert [one.manager for one in written] == ["controller", "a"]


def test_a_deletion_and_a_legal_hold_are_named_also_for_an_older_archive():
    facts = {"version": 2, "changed_at": START, "cluster": "c1", "parent": "root", "name": "a"}
    record = Record(**facts, state=State.RETAINED, deleted_at=START, legal_holds=(LegalHold("case 7", "me", START),))
    older = lost_state(index(), raw({"annotations": {"vwgate/record": record.encode()}}), "root:b", holds_follow=False)
    described = index(deleted_at=START, legal_holds=[ArchivedHold("case 7", "me", START)])
    assert lost_state(described, raw(), "root:b", holds_follow=False) == older
    assert ("deleted at 2026-01-01" in older[0], "case 7" in older[1]) == (True, True)
    assert lost_state(index(), raw(), "root:b", holds_follow=False) == []


def test_a_diff_cannot_drive_the_terminal_or_overflow_the_stack():
    assert "\x1b" not in unified_diff("\x1b[2J", None, raw(data={"a": "\x1b[2J\n"}), is_secret=False)
    one, other = (b'{"a":' * 5000 + end + b"}" * 5000 for end in (b"1", b"2"))
    assert "levels deep" in unified_diff("deep", one, other, is_secret=False)


def test_the_spool_gives_back_pieces_of_any_size_in_any_order():
    pieces = [bytes([size % 251]) * size for size in (0, 1, 70_000, 0, 5, 65_531, 40_000, 40_000, 3)]
    with closing(Spool()) as spool:
        numbers = [*map(spool.add, pieces)]
        assert [*map(spool.piece, numbers[::-1])] == pieces[::-1]
