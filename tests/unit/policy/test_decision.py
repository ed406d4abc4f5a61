"""The next write, with the evidence that must be read before it, and when to look again."""

import pytest
from msgspec.structs import replace

from proxy.api.durations import timestamp
from proxy.api.records import DELETION_FINALIZER, HOLD_FINALIZER, KCP_FINALIZER, State
from proxy.api.summary import conditions
from proxy.deletion.policy.decision import awaited_copy, decide
from proxy.deletion.policy.facts import ChildFacts, Evidence, Lineage, Presence
from proxy.deletion.policy.steps import (
    CreateWorkspace,
    DeleteCluster,
    DeleteWorkspace,
    NextStep,
    UpdateCopy,
    UpdateStatus,
    UpdateWorkspace,
)
from proxy.deletion.policy.transitions import next_record
from tests.support.facts import (
    DAY,
    DELETED_AT,
    HOLD,
    NOW,
    PROTECTED,
    A,
    B,
    absent,
    at,
    cluster,
    facts,
    held,
    known,
    living,
    past_retention,
    retained,
    times,
    workspace,
)

NONE, OBJECTS, ANCESTORS, PAUSE, ALL = Evidence.NONE, Evidence.OBJECTS, Evidence.ANCESTORS, Evidence.PAUSE, Evidence.ALL
KCP_S, ALL_THREE = (KCP_FINALIZER,), (KCP_FINALIZER, HOLD_FINALIZER, DELETION_FINALIZER)
HOLDS, RETAINS, DELETED = known(hold="true"), known(retain="1h"), timestamp(DELETED_AT)
HOLDING, RETAINING = living(holders=(A,)), living(retention={A: "1h"})
WAITING, RELEASED = past_retention(State.WAITING_FOR_CHILDREN), past_retention(State.RELEASED)
WITH_PARENT = living(with_parent=True, deleted_at=DELETED_AT)
MANIFEST = {"metadata": {"name": "n"}}
UNDELETING = retained(state=State.UNDELETING, frozen=False, retention={A: "1h", B: "2h"})
INTENT = replace(UNDELETING, manifest=MANIFEST)


def having(finalizers, record=None, types=None, **fields):
    return facts(record, types, workspace=workspace(record, finalizers=finalizers), **fields)


def clusterless(finalizers, types=None, *, disputed=False, ancestors=(), **fields):
    found = workspace(**{"cluster": "", "claim": "", "choice": "", "finalizers": finalizers} | fields)
    return facts(None, types, workspace=found, cluster=None, disputed=disputed, ancestors=ancestors)


def lost(**fields):
    record = living(state=State.LOST, **fields)
    return facts(workspace=workspace(record, deleted=""), cluster=None, ancestors=(WAITING,))


def write(finalizers, record, evidence=NONE):
    return NextStep(UpdateWorkspace(finalizers, record), evidence)


def copy(record, evidence=OBJECTS):
    return NextStep(UpdateCopy(record), evidence)


def status(phase, terminators, record):
    return NextStep(UpdateStatus(phase, terminators, conditions(record)), OBJECTS)


@pytest.mark.parametrize(
    ("given", "step"),
    [
        pytest.param(having(KCP_S), None, id="nothing-to-keep"),
        pytest.param(having(KCP_S, protect_all=True), write(PROTECTED, living(changed_at=NOW)), id="policies"),
        pytest.param(
            having(KCP_S, None, RETAINS),
            write(PROTECTED, replace(RETAINING, changed_at=NOW)),
            id="with-its-first-record",
        ),
        pytest.param(having((), HOLDING, HOLDS), write(ALL_THREE, HOLDING), id="put-back-with-kcp-s-and-version-1-s"),
        pytest.param(
            having((), living(retention={A: "2h"}), RETAINS),
            write(PROTECTED, living(retention={A: "2h"})),
            id="before-a-change-that-needs-evidence",
        ),
        pytest.param(
            facts(workspace=workspace(finalizers=KCP_S, unreadable="why")), write(PROTECTED, None), id="unreadable"
        ),
        pytest.param(
            facts(living(), workspace=workspace(living(), finalizers=KCP_S), cluster=cluster(oversized=True)),
            write(PROTECTED, living()),
            id="oversized",
        ),
        pytest.param(facts(workspace=workspace(deleted=DELETED, unreadable="why")), None, id="unreadable-and-deleted"),
        pytest.param(clusterless((), HOLDS), write((DELETION_FINALIZER,), None), id="not-scheduled-and-holds"),
        pytest.param(clusterless((), RETAINS, choice="c"), write(PROTECTED, None), id="being-scheduled-and-retains"),
        pytest.param(
            clusterless((), ancestors=(living(legal_holds=(HOLD,)),)),
            write((DELETION_FINALIZER,), None),
            id="not-scheduled-under-a-legal-hold",
        ),
        pytest.param(clusterless((DELETION_FINALIZER,), HOLDS), None, id="and-keeps-it"),
        pytest.param(clusterless((), HOLDS, mount=True), None, id="a-mount"),
        pytest.param(clusterless((), mount=True, claim="v", disputed=True), None, id="a-claim-with-no-finalizer"),
        pytest.param(
            clusterless((DELETION_FINALIZER,), mount=True, claim="v", disputed=True),
            write(PROTECTED[::-1], None),
            id="a-claim-with-ours-alone",
        ),
        pytest.param(
            clusterless(KCP_S, mount=True, claim="v", disputed=True, ancestors=(WAITING,)),
            write(PROTECTED, None),
            id="a-claim-that-goes-with-its-parent",
        ),
        pytest.param(
            facts(workspace=workspace(finalizers=KCP_S, terminators=(A,)), types=known(hold="true")),
            write(ALL_THREE, replace(HOLDING, changed_at=NOW)),
            id="with-version-1-s",
        ),
        pytest.param(
            having(KCP_S, HOLDING, absent(Presence.SWEPT)), write(PROTECTED, HOLDING), id="version-1-sees-no-type"
        ),
    ],
)
def test_protection(given, step):
    assert decide(given).next_step == step


@pytest.mark.parametrize(
    ("given", "evidence"),
    [
        pytest.param(facts(RETAINING, known(retain="2h")), NONE, id="longer"),
        pytest.param(facts(living(retention={A: "2h"}), RETAINS), ALL & ~Evidence.DESCENDANTS, id="shorter"),
        pytest.param(facts(RETAINING, protect_all=True), ALL & ~Evidence.DESCENDANTS, id="no-retention"),
        pytest.param(facts(HOLDING, protect_all=True), ALL & ~Evidence.DESCENDANTS, id="a-holder-less"),
        pytest.param(
            facts(living(inherited_by_children=(A,)), protect_all=True),
            ALL & ~Evidence.DESCENDANTS,
            id="an-inherited-one-less",
        ),
        pytest.param(
            having(ALL_THREE, HOLDING, known(hold="true", stage="1")), ALL & ~Evidence.DESCENDANTS, id="another-stage"
        ),
        pytest.param(facts(living(), children=(ChildFacts("gamma", True, False),)), NONE, id="a-child-s-shard-more"),
        pytest.param(
            facts(living(child_shards=("gamma",)), protect_all=True), Evidence.DESCENDANTS, id="a-child-s-shard-less"
        ),
        pytest.param(facts(living(shard="old"), protect_all=True), OBJECTS, id="another-shard"),
        pytest.param(facts(living(), ancestors=(retained(),)), ANCESTORS, id="frozen"),
        pytest.param(facts(living(), ancestors=(WAITING,)), ANCESTORS, id="with-its-parent"),
        pytest.param(facts(RETAINING, RETAINS, deleted=True), ALL, id="deleted"),
        pytest.param(
            facts(held(), cluster=cluster(held(), deleted=DELETED)), OBJECTS | Evidence.TYPES | PAUSE, id="swept"
        ),
        pytest.param(
            having(ALL_THREE, living(holders=(A,), stages={A: 1}), HOLDS), ALL & ~Evidence.DESCENDANTS, id="no-stage"
        ),
        pytest.param(
            facts(RETAINING, known(retain="2h"), cluster=cluster()), NONE, id="longer-before-any-write-to-the-cluster"
        ),
        pytest.param(
            facts(held(), cluster=cluster(deleted=DELETED)),
            OBJECTS | Evidence.TYPES | PAUSE,
            id="swept-before-any-write-to-the-cluster",
        ),
    ],
)
def test_a_change_that_protects_less_needs_evidence(given, evidence):
    assert decide(given).next_step == write(given.workspace.finalizers, next_record(given), evidence)


@pytest.mark.parametrize(
    ("given", "step"),
    [
        pytest.param(facts(retained()), None, id="at-rest"),
        pytest.param(
            facts(retained(), workspace=workspace(deleted=DELETED)),
            write(PROTECTED, retained()),
            id="its-record-was-wiped",
        ),
        pytest.param(facts(retained(), cluster=cluster()), copy(retained()), id="the-copy-before-the-freeze"),
        pytest.param(
            facts(retained(), cluster=cluster(retained(), owner_uid="other")),
            copy(retained()),
            id="its-owner-was-changed",
        ),
        pytest.param(
            facts(retained(), cluster=cluster(retained(), owner_uid="old"), workspace=None),
            None,
            id="it-has-no-workspace",
        ),
        pytest.param(
            facts(retained(), cluster=cluster(retained(), phase="Ready")),
            status("Unavailable", (), retained()),
            id="frozen",
        ),
        pytest.param(facts(retained(), cluster=cluster(retained(), phase="Inactive")), None, id="inactive"),
        pytest.param(facts(retained(), cluster=cluster(retained(), phase="Scheduling")), None, id="not-scheduled"),
        pytest.param(
            facts(retained(purged=True), cluster=cluster(retained())),
            copy(retained(purged=True)),
            id="the-copy-before-the-next-state",
        ),
        pytest.param(
            facts(held(), HOLDS, cluster=cluster(retained())),
            status("Terminating", (A,), held()),
            id="the-phase-before-a-turn",
        ),
        pytest.param(
            facts(held(released=(B,)), HOLDS, cluster=cluster(held(released=(B,)), terminators=(B,))),
            status("Terminating", (A,), held(released=(B,))),
            id="only-a-release-ends-a-hold",
        ),
        pytest.param(
            having(ALL_THREE, HOLDING, HOLDS, cluster=cluster(HOLDING, terminators=(), phase="Scheduling")),
            None,
            id="kcp-lists-them-later",
        ),
        pytest.param(
            facts(RETAINING, RETAINS, cluster=cluster(living(frozen=True))), status("Ready", (), RETAINING), id="thawed"
        ),
        pytest.param(
            facts(RETAINING, RETAINS, cluster=cluster(living(frozen=True), initializers=(B,))),
            status("Initializing", (), RETAINING),
            id="thawed-to-go-on-initializing",
        ),
        pytest.param(
            facts(RETAINING, RETAINS, cluster=cluster(RETAINING, phase="Unavailable")),
            None,
            id="frozen-by-someone-else",
        ),
        pytest.param(
            facts(RETAINING, RETAINS, cluster=cluster(held(holders=()))),
            status("Ready", (), RETAINING),
            id="a-restore-has-undone-its-deletion",
        ),
        pytest.param(
            facts(RETAINING, RETAINS, cluster=cluster(RETAINING, phase="Terminating")),
            None,
            id="terminating-by-someone-else",
        ),
        pytest.param(facts(living()), copy(None, ALL), id="the-copy-goes-first"),
        pytest.param(having(KCP_S, cluster=cluster(unreadable="forged")), copy(None), id="a-forged-copy-goes"),
        pytest.param(facts(workspace=None, cluster=cluster(unreadable="forged")), None, id="unless-it-is-all-there-is"),
        pytest.param(
            having(ALL_THREE, HOLDING, HOLDS, cluster=cluster(HOLDING, terminators=())),
            status("Ready", (A,), HOLDING),
            id="a-living-one-s-holder-is-put-back",
        ),
        pytest.param(facts(RETAINING, RETAINS, cluster=None), None, id="the-cache-lacks-it"),
    ],
)
def test_the_cluster_follows_the_record(given, step):
    assert decide(given).next_step == step


def test_without_a_workspace_the_copy_moves_on():
    given = facts(retained(purged=True), workspace=None)
    assert decide(given).next_step == copy(next_record(given), ALL)


@pytest.mark.parametrize(
    ("given", "step"),
    [
        pytest.param(
            having((*PROTECTED, "other"), RELEASED), write((KCP_FINALIZER, "other"), RELEASED, ALL), id="released"
        ),
        pytest.param(facts(RELEASED, paused=True), None, id="paused"),
        pytest.param(
            facts(RELEASED, paused=True, cluster=cluster(RELEASED, deleted=DELETED)),
            write(KCP_S, RELEASED, OBJECTS),
            id="paused-and-swept",
        ),
        pytest.param(having((KCP_FINALIZER, "other"), RELEASED), None, id="lifted"),
        pytest.param(facts(RELEASED, workspace=None), NextStep(DeleteCluster(), ALL), id="removed-by-force"),
        pytest.param(facts(RELEASED, workspace=None, paused=True), None, id="removed-by-force-and-paused"),
        pytest.param(
            facts(RELEASED, workspace=None, cluster=cluster(RELEASED, deleted=DELETED)),
            None,
            id="removed-by-force-and-swept",
        ),
        pytest.param(facts(living(), cluster=cluster()), write(KCP_S, None, ALL), id="living-with-nothing-to-keep"),
        pytest.param(having(KCP_S, living(), cluster=cluster()), write(KCP_S, None, ALL), id="only-its-record-is-left"),
        pytest.param(facts(protect_all=None), None, id="the-policies-are-unknown"),
        pytest.param(facts(paused=True), None, id="living-and-paused"),
        pytest.param(facts(cluster=None), None, id="its-cluster-is-unknown"),
        pytest.param(clusterless((DELETION_FINALIZER,), deleted=DELETED), write((), None, ALL), id="never-scheduled"),
        pytest.param(
            clusterless(PROTECTED, deleted=DELETED, mount=True, claim="v", disputed=True),
            write((), None, OBJECTS),
            id="a-mount-loses-kcp-s-too",
        ),
        pytest.param(
            clusterless(PROTECTED, deleted=DELETED, choice="v", disputed=True),
            write((), None, OBJECTS),
            id="so-does-a-choice",
        ),
        pytest.param(
            clusterless((*PROTECTED, "other"), deleted=DELETED, mount=True, claim="v", disputed=True),
            None,
            id="unless-another-would-stay",
        ),
        pytest.param(
            clusterless(PROTECTED, deleted=DELETED, claim="v", disputed=True), None, id="an-unconfirmed-one-stays"
        ),
        pytest.param(having(ALL_THREE, held(), HOLDS), None, id="version-1-agrees"),
        pytest.param(
            having(ALL_THREE, retained(holders=(A,)), HOLDS),
            write(PROTECTED, retained(holders=(A,))),
            id="version-1-would-begin",
        ),
        pytest.param(having(ALL_THREE, RETAINING, RETAINS), write(PROTECTED, RETAINING), id="version-1-sees-no-holder"),
        pytest.param(having((KCP_FINALIZER, HOLD_FINALIZER), retained()), None, id="version-1-s-alone-holds-it"),
        pytest.param(
            facts(WITH_PARENT, ancestors=(WAITING,)),
            NextStep(DeleteWorkspace(), OBJECTS | ANCESTORS | PAUSE),
            id="goes-with-its-parent",
        ),
        pytest.param(facts(WITH_PARENT, ancestors=(WAITING,), paused=True), None, id="not-during-a-pause"),
        pytest.param(
            clusterless((DELETION_FINALIZER,), mount=True, ancestors=(WAITING,)),
            NextStep(DeleteWorkspace(), OBJECTS | ANCESTORS | PAUSE),
            id="so-does-a-mount",
        ),
        pytest.param(facts(living(legal_holds=(HOLD,)), ancestors=(WAITING,)), None, id="not-under-its-own-legal-hold"),
        pytest.param(lost(), NextStep(DeleteWorkspace(), OBJECTS | ANCESTORS | PAUSE), id="so-does-one-that-was-lost"),
        pytest.param(lost(legal_holds=(HOLD,)), None, id="unless-it-has-a-legal-hold"),
    ],
)
def test_letting_go(given, step):
    assert decide(given).next_step == step


@pytest.mark.parametrize(
    ("given", "step"),
    [
        pytest.param(facts(UNDELETING, manifest=MANIFEST), copy(INTENT), id="the-manifest-first"),
        pytest.param(
            facts(UNDELETING, manifest=MANIFEST, cluster=cluster(INTENT, phase="Unavailable")),
            status("Ready", (), INTENT),
            id="thawed",
        ),
        pytest.param(
            facts(UNDELETING, manifest=MANIFEST, cluster=cluster(INTENT)),
            write((), UNDELETING, OBJECTS),
            id="then-removed",
        ),
        pytest.param(
            facts(INTENT, workspace=None),
            NextStep(CreateWorkspace(MANIFEST, living(uid="", changed_at=NOW, retention={A: "1h"})), OBJECTS),
            id="then-created-with-its-own-retention",
        ),
        pytest.param(
            facts(INTENT, workspace=None, lineage=Lineage(complete=False)),
            NextStep(CreateWorkspace(MANIFEST, living(uid="", changed_at=NOW, retention=INTENT.retention)), OBJECTS),
            id="or-all-if-a-type-is-missing",
        ),
        pytest.param(
            facts(INTENT, workspace=None, name_taken=True),
            copy(replace(INTENT, name=f"n-restored-{int(at(-60).timestamp()):x}", changed_at=NOW)),
            id="its-name-is-taken",
        ),
        pytest.param(facts(UNDELETING, workspace=None), None, id="no-manifest"),
        pytest.param(
            facts(replace(INTENT, changed_at=at(5), retention={}), workspace=None),
            NextStep(CreateWorkspace(MANIFEST, living(uid="", changed_at=at(5.000001))), OBJECTS),
            id="later-than-the-copy-whatever-the-clocks",
        ),
    ],
)
def test_an_undelete(given, step):
    assert decide(given).next_step == step


@pytest.mark.parametrize(
    ("given", "moment"),
    [
        pytest.param(facts(), None, id="never"),
        pytest.param(facts(retained()), at(3500), id="at-its-end"),
        pytest.param(
            facts(retained(retained_until=at(-10)), times=times(reached=-20)), at(-10), id="once-both-clocks-are-there"
        ),
        pytest.param(facts(retained(retained_until=NOW), paused=True), None, id="not-for-a-past-end"),
        pytest.param(facts(held(retained_until=at(5)), HOLDS), None, id="not-for-a-retention-that-is-over"),
        pytest.param(facts(living(changed_at=at(-10))), at(20), id="once-the-record-has-stood"),
        pytest.param(facts(replace(RELEASED, changed_at=NOW)), None, id="not-once-released"),
        pytest.param(facts(HOLDING, known(settles_in=7)), at(7), id="once-a-type-has-settled"),
        pytest.param(facts(types=absent(Presence.UNKNOWN)), at(15), id="in-doubt"),
        pytest.param(facts(held(), known(hold="true", deadline="100s")), at(40), id="at-a-deadline"),
        pytest.param(
            facts(held(), known(hold="true", deadline="60s", on_deadline="release"), times=times(watched_since=-1)),
            at(59),
            id="after-a-start",
        ),
        pytest.param(
            facts(
                held(turns={A: at(-DAY)}),
                known(hold="true", deadline="1h", on_deadline="release"),
                times=times(watched_since=0),
            ),
            at(600),
            id="ten-minutes-at-most",
        ),
        pytest.param(
            facts(None, known(deadline="150s"), cluster=cluster(deleted=DELETED, terminators=(A,))),
            at(50),
            id="at-a-deadline-after-the-sweep",
        ),
        pytest.param(
            facts(
                replace(RELEASED, released=(A,)),
                known(deadline="150s"),
                cluster=cluster(deleted=DELETED, terminators=(A,)),
            ),
            None,
            id="unless-released",
        ),
    ],
)
def test_when_to_look_again(given, moment):
    assert decide(given).look_again == moment


@pytest.mark.parametrize(
    ("unsigned", "signed_copy", "until"),
    [
        pytest.param(living(changed_at=at(-4)), living(), at(1), id="just-written"),
        pytest.param(living(changed_at=at(-4)), None, at(1), id="the-first"),
        pytest.param(living(changed_at=at(-5)), living(), None, id="too-long-ago"),
        pytest.param(living(changed_at=at(DAY)), living(), None, id="from-the-future"),
        pytest.param(living(changed_at=at(-4)), living(changed_at=at(-4)), None, id="signed"),
        pytest.param(living(changed_at=at(-4), uid="other"), living(), None, id="another-workspace-s"),
    ],
)
def test_an_unsigned_record_is_left_alone_until_a_released_replica_has_signed_its_copy(unsigned, signed_copy, until):
    given = facts(workspace=workspace(unsigned=unsigned), cluster=cluster(signed_copy), protect_all=True)
    assert awaited_copy(given) == until
    assert (decide(given) == (None, until)) is bool(until)


def test_a_long_name_that_is_taken_is_cut_to_leave_a_valid_one():
    record = replace(INTENT, manifest={"metadata": {"name": "n" * 38 + ".-" + "n" * 23}})
    renamed = decide(facts(record, workspace=None, name_taken=True)).next_step.step.record.name
    assert renamed.startswith("n" * 38 + "-restored-")
