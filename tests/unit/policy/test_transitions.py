"""The record that follows from the facts. Each row gives it whole, but for the two times that `changed` sets."""

import pytest
from msgspec.structs import replace

from authz.status_rule import HELD_CONDITION
from proxy.api.durations import timestamp
from proxy.api.logicalcluster import Condition
from proxy.api.records import DELETION_FINALIZER, HOLD_FINALIZER, KCP_FINALIZER, State
from proxy.deletion.policy.facts import ChildFacts, Descendant, Lineage, Presence
from proxy.deletion.policy.transitions import changed, next_record, with_release
from tests.support.facts import (
    DAY,
    DELETED_AT,
    FREEZING_HOLD,
    HOLD,
    NOW,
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

HOLDS, RETAINS, INCLUDES = known(hold="true"), known(retain="1h"), known(hold="true", include_children="true")
DELETED = timestamp(DELETED_AT)
HOLDING, RETAINING, LEGAL = living(holders=(A,)), living(retention={A: "1h"}), living(legal_holds=(HOLD,))
WAITING, RELEASED = past_retention(State.WAITING_FOR_CHILDREN), past_retention(State.RELEASED)
CHILD = ChildFacts("gamma", protected=True, finished=False)
ENDED = {"retention": {A: "1h"}, "retained_until": at(-10)}
VERSION_1 = (KCP_FINALIZER, HOLD_FINALIZER)

CONTENT_HELD = (Condition(HELD_CONDITION, "True", "", ""),)


def check(given, expected):
    found = next_record(given)
    assert found == (expected and found and replace(expected, changed_at=found.changed_at, since=found.since))
    assert (found is None) is (expected is None)
    if found and found != given.record:
        assert found.changed_at == NOW


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param(facts(), None, id="nothing-to-keep"),
        pytest.param(facts(workspace=None), None, id="root"),
        pytest.param(facts(workspace=workspace(cluster=""), protect_all=True), None, id="unconfirmed"),
        pytest.param(facts(protect_all=True), living(), id="policies"),
        pytest.param(facts(protect_all=True, cluster=None, shard=""), living(), id="the-cache-lacks-its-cluster"),
        pytest.param(
            facts(living(shard="old"), cluster=None, shard=""), living(shard="old"), id="and-keeps-its-last-shard"
        ),
        pytest.param(facts(living(shard="old"), protect_all=True), living(), id="moved"),
        pytest.param(facts(types=absent(Presence.UNKNOWN)), living(), id="a-type-is-unknown"),
        pytest.param(facts(types=HOLDS, cluster=cluster(terminators=(A, B))), HOLDING, id="a-holder"),
        pytest.param(facts(types=HOLDS, cluster=cluster(spec_terminators=(A,))), HOLDING, id="a-holder-in-the-spec"),
        pytest.param(
            facts(types=HOLDS, workspace=workspace(terminators=(A,))), HOLDING, id="a-holder-on-the-workspace"
        ),
        pytest.param(facts(HOLDING, known(hold="true", stage="5")), living(holders=(A,), stages={A: 5}), id="a-stage"),
        pytest.param(
            facts(living(holders=(A,), stages={A: 5}), known(hold="true", stage="x")),
            living(holders=(A,), stages={A: 5}),
            id="a-stage-that-cannot-be-read",
        ),
        pytest.param(
            facts(HOLDING, INCLUDES), living(holders=(A,), inherited_by_children=(A,)), id="includes-children"
        ),
        pytest.param(
            facts(living(inherited_by_children=(A,)), INCLUDES),
            living(inherited_by_children=(A,)),
            id="still-includes-them",
        ),
        pytest.param(facts(living(inherited_by_children=(A,))), None, id="no-longer-includes-them"),
        pytest.param(
            facts(living(inherited_by_children=(A,)), known(settles_in=1)),
            living(inherited_by_children=(A,)),
            id="may-include-them-again",
        ),
        pytest.param(facts(ancestors=(None, living(inherited_by_children=(B,)))), living(), id="inherits-a-holder"),
        pytest.param(facts(types=RETAINS), RETAINING, id="retention"),
        pytest.param(facts(ancestors=(LEGAL,)), living(), id="a-legal-hold-above"),
        pytest.param(facts(LEGAL), LEGAL, id="its-own-legal-hold"),
        pytest.param(
            facts(living(legal_holds=(FREEZING_HOLD,))),
            living(legal_holds=(FREEZING_HOLD,), frozen=True),
            id="its-own-freeze",
        ),
        pytest.param(
            facts(ancestors=(None, living(legal_holds=(FREEZING_HOLD,)))), living(frozen=True), id="a-freeze-above"
        ),
        pytest.param(facts(ancestors=(living(), retained())), living(frozen=True), id="retained-above"),
        pytest.param(facts(ancestors=(held(), retained())), living(), id="the-nearest-deletion-decides"),
        pytest.param(facts(ancestors=(living(), living(state=State.UNDELETING))), None, id="undeleted-above"),
        pytest.param(facts(ancestors=(RELEASED,)), None, id="released-above"),
        pytest.param(
            facts(children=(CHILD, ChildFacts("delta", False, False))),
            living(child_shards=("gamma",)),
            id="a-protected-child",
        ),
        pytest.param(
            facts(ancestors=(replace(WAITING, retained_until=at(-70)),)),
            living(with_parent=True, deleted_at=DELETED_AT, retained_until=at(-70)),
            id="goes-with-its-parent",
        ),
        pytest.param(facts(LEGAL, ancestors=(WAITING,)), LEGAL, id="not-under-a-legal-hold"),
        pytest.param(facts(HOLDING), None, id="its-type-has-stopped-holding"),
        pytest.param(facts(HOLDING, absent(Presence.REMOVED)), None, id="its-type-was-removed"),
        pytest.param(facts(HOLDING, absent(Presence.SWEPT)), HOLDING, id="its-type-was-swept"),
        pytest.param(facts(HOLDING, known(settles_in=1)), HOLDING, id="its-type-has-not-settled"),
        pytest.param(facts(HOLDING, paused=True), HOLDING, id="paused"),
        pytest.param(facts(RETAINING), None, id="its-type-has-stopped-retaining"),
        pytest.param(facts(RETAINING, paused=True), RETAINING, id="paused-and-retaining"),
        pytest.param(facts(living(holders=(A,), changed_at=at(-29))), HOLDING, id="the-record-is-young"),
        pytest.param(facts(living(holders=(A,), changed_at=at(-30))), None, id="the-record-has-stood"),
        pytest.param(facts(HOLDING, times=times(reached=-DAY)), HOLDING, id="by-one-clock-only"),
        pytest.param(
            facts(living(child_shards=("gamma",), changed_at=NOW)),
            living(child_shards=("gamma",)),
            id="a-child-has-just-gone",
        ),
        pytest.param(facts(living(), protect_all=None), living(), id="the-policies-are-unknown"),
        pytest.param(facts(living(frozen=True), cluster=cluster(living())), living(), id="stays-until-it-is-thawed"),
        pytest.param(
            facts(living(), cluster=cluster(living(frozen=True))), living(), id="stays-until-its-copy-is-thawed"
        ),
        pytest.param(
            facts(workspace=workspace(finalizers=VERSION_1, terminators=(A, B)), types=known(settles_in=1)),
            HOLDING,
            id="version-1-did-not-say-who-held",
        ),
        pytest.param(
            facts(workspace=workspace(terminators=(A,)), types=absent(Presence.SWEPT)),
            None,
            id="a-swept-type-never-held",
        ),
    ],
)
def test_a_living_workspace(given, expected):
    check(given, expected)


def removed(record, types=None, **fields):
    return facts(record, types, workspace=None, **fields)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param(facts(RETAINING, RETAINS, deleted=True), retained(), id="retained"),
        pytest.param(facts(HOLDING, HOLDS, deleted=True), held(turns={A: NOW}), id="held"),
        pytest.param(facts(living(), deleted=True), RELEASED, id="released"),
        pytest.param(facts(deleted=True), RELEASED, id="released-with-only-a-finalizer"),
        pytest.param(
            facts(living(), deleted=True, children=(CHILD,)),
            replace(WAITING, child_shards=("gamma",)),
            id="waits-for-a-child",
        ),
        pytest.param(
            facts(living(), deleted=True, children=(ChildFacts("", False, True),)),
            RELEASED,
            id="its-children-are-finished",
        ),
        pytest.param(
            facts(workspace=workspace(deleted=DELETED, finalizers=(KCP_FINALIZER, "other"))),
            None,
            id="another-s-finalizer",
        ),
        pytest.param(
            facts(
                types=HOLDS, workspace=workspace(deleted=DELETED, finalizers=(KCP_FINALIZER, "other"), terminators=(A,))
            ),
            held(turns={A: NOW}),
            id="another-s-finalizer-and-a-holder",
        ),
        pytest.param(
            facts(
                types=HOLDS,
                paused=True,
                workspace=workspace(deleted=DELETED, finalizers=(KCP_FINALIZER, "other"), terminators=(A,)),
            ),
            None,
            id="and-a-pause",
        ),
        pytest.param(
            facts(RETAINING, workspace=workspace(RETAINING, deleted=DELETED, finalizers=(DELETION_FINALIZER,))),
            RETAINING,
            id="kcp-does-not-wait",
        ),
        pytest.param(
            facts(living(retention={A: "1h"}, with_parent=True, deleted_at=at(-900)), RETAINS, deleted=True),
            past_retention(State.RELEASED, with_parent=True, deleted_at=at(-900)),
            id="retained-with-its-parent-already",
        ),
        pytest.param(
            facts(living(), known(B, retain="2h"), deleted=True, descendants=(Descendant(None, Lineage((B,)), True),)),
            retained(retention={B: "2h"}, retained_until=at(7100)),
            id="a-descendant-asks-for-retention",
        ),
        pytest.param(
            facts(living(), deleted=True, descendants=(Descendant(LEGAL, Lineage(), False),)),
            retained(retention={}, retained_until=None, under_legal_hold=True),
            id="a-legal-hold-below",
        ),
        pytest.param(
            facts(held(overdue=(A,)), HOLDS, ancestors=(LEGAL,)),
            held(state=State.RETAINED, turns={}, frozen=True, under_legal_hold=True),
            id="a-legal-hold-ends-a-turn",
        ),
        pytest.param(
            facts(retained(retained_until=at(0.001))), retained(retained_until=at(0.001)), id="just-before-its-end"
        ),
        pytest.param(
            facts(retained(retained_until=NOW)),
            past_retention(State.RELEASED, retention={A: "1h"}, retained_until=NOW),
            id="at-its-end",
        ),
        pytest.param(facts(retained(**ENDED), times=times(reached=-11)), retained(**ENDED), id="by-one-clock-only"),
        pytest.param(
            facts(retained(**ENDED), times=times(watched_since=-9)),
            retained(retained_until=at(3600)),
            id="ended-unseen",
        ),
        pytest.param(
            facts(retained(**ENDED), times=times(watched_since=-9), ancestors=(LEGAL,)),
            retained(**ENDED, under_legal_hold=True),
            id="ended-unseen-under-a-legal-hold",
        ),
        pytest.param(
            facts(retained(purged=True)),
            past_retention(State.RELEASED, retention={A: "1h"}, retained_until=at(3500), purged=True),
            id="purged",
        ),
        pytest.param(
            facts(retained(retention={A: "soon"}, retained_until=None), RETAINS),
            retained(),
            id="a-corrected-value-counts-from-the-deletion",
        ),
        pytest.param(
            facts(retained(state=State.UNDELETING, **ENDED)),
            retained(state=State.UNDELETING, **ENDED),
            id="being-undeleted",
        ),
        pytest.param(facts(retained(**ENDED), paused=True), retained(**ENDED), id="paused-at-its-end"),
        pytest.param(
            facts(deleted=True, paused=True), retained(retention={}, retained_until=None), id="deleted-during-a-pause"
        ),
        pytest.param(facts(held(), HOLDS, paused=True), held(), id="a-turn-goes-on-during-a-pause"),
        pytest.param(facts(held(turns={}), HOLDS, paused=True), held(turns={}), id="no-turn-begins-during-a-pause"),
        pytest.param(facts(held()), RELEASED, id="its-holder-has-stopped-holding"),
        pytest.param(
            facts(living(), absent(Presence.SWEPT), deleted=True, cluster=cluster(living(), terminators=(A,))),
            held(turns={A: NOW}),
            id="a-swept-type-may-have-held",
        ),
        pytest.param(
            facts(
                living(),
                deleted=True,
                ancestors=(held(inherited_by_children=(B,), stages={B: 3}),),
                types=absent(Presence.SWEPT, B),
            ),
            held(holders=(B,), turns={B: NOW}, stages={B: 3}),
            id="inherits-a-holder-and-its-stage",
        ),
        pytest.param(
            facts(held(holders=(), turns={}, released=(B,)), ancestors=(held(inherited_by_children=(B,)),)),
            replace(RELEASED, released=(B,)),
            id="which-has-released",
        ),
        pytest.param(
            facts(held(holders=(A, B), turns={}), HOLDS | known(B, hold="true", stage="-1")),
            held(holders=(A, B), turns={B: NOW}, stages={B: -1}),
            id="the-lowest-stage-first",
        ),
        pytest.param(
            facts(held(holders=(A, B)), HOLDS | known(B, hold="true", stage="-1")),
            held(holders=(A, B), turns={A: at(-60), B: NOW}, stages={B: -1}),
            id="a-turn-goes-on",
        ),
        pytest.param(facts(held(), known(hold="true", deadline="60s")), held(overdue=(A,)), id="overdue"),
        pytest.param(
            facts(held(), known(hold="true", deadline="61s", on_deadline="release")), held(), id="not-yet-due"
        ),
        pytest.param(
            facts(held(), known(hold="true", deadline="60s", on_deadline="release")),
            replace(RELEASED, released=(A,), skipped=(A,)),
            id="skipped",
        ),
        pytest.param(
            facts(held(), known(hold="true", deadline="60s", on_deadline="release"), times=times(watched_since=-59)),
            held(overdue=(A,)),
            id="not-skipped-just-after-a-start",
        ),
        pytest.param(
            facts(held(), known(hold="true", deadline="60s", on_deadline="release"), times=times(reached=-1)),
            held(),
            id="not-skipped-by-one-clock",
        ),
        pytest.param(
            facts(held(), known(hold="true", deadline="60s", on_deadline="release"), paused=True),
            held(overdue=(A,)),
            id="not-skipped-during-a-pause",
        ),
        pytest.param(removed(living(), seen_to_go=True), replace(RELEASED, deleted_at=NOW), id="removed-by-force"),
        pytest.param(removed(RETAINING), retained(deleted_at=NOW, retained_until=at(DAY)), id="taken-by-a-restore"),
        pytest.param(
            removed(living(retention={A: "2d"})),
            retained(retention={A: "2d"}, deleted_at=NOW, retained_until=at(2 * DAY)),
            id="taken-by-a-restore-with-a-longer-retention",
        ),
        pytest.param(
            facts(
                types=known(hold="true", retain="1h") | known(B, hold="true"),
                workspace=workspace(deleted=DELETED, finalizers=VERSION_1, terminators=(A, B)),
                cluster=cluster(terminators=(A,), conditions=CONTENT_HELD),
            ),
            held(turns={A: NOW}, released=(B,)),
            id="begun-by-version-1",
        ),
        pytest.param(
            facts(
                types=HOLDS,
                workspace=workspace(deleted=DELETED, terminators=(A,)),
                cluster=cluster(conditions=CONTENT_HELD),
            ),
            held(turns={A: NOW}),
            id="a-tenant-imitates-version-1",
        ),
        pytest.param(
            facts(types=HOLDS, workspace=workspace(deleted=DELETED, finalizers=VERSION_1, terminators=(A,))),
            held(turns={A: NOW}),
            id="not-begun-by-version-1",
        ),
        pytest.param(
            facts(LEGAL, deleted=True),
            retained(retention={}, retained_until=None, legal_holds=(HOLD,), under_legal_hold=True),
            id="its-own-legal-hold",
        ),
        pytest.param(
            facts(
                living(with_parent=True, deleted_at=DELETED_AT, retained_until=at(-70)),
                deleted=True,
                times=times(watched_since=0),
            ),
            replace(RELEASED, with_parent=True, retained_until=at(-70)),
            id="its-parent-s-end-is-not-postponed-again",
        ),
        pytest.param(
            facts(
                HOLDING,
                HOLDS,
                workspace=workspace(HOLDING, deleted=DELETED, finalizers=VERSION_1),
                cluster=cluster(conditions=CONTENT_HELD),
            ),
            held(turns={A: NOW}),
            id="with-a-record-no-condition-shows-a-release",
        ),
        pytest.param(
            facts(
                types=known(hold="true", retain="1h"),
                workspace=workspace(deleted=DELETED, finalizers=VERSION_1),
                cluster=cluster(terminators=(A,), spec_terminators=(A, B), conditions=CONTENT_HELD),
                paused=True,
            ),
            retained(retention={}, retained_until=None, retention_ended=True, holders=(A,), released=(B,)),
            id="begun-by-version-1-so-past-undeleting",
        ),
    ],
)
def test_a_deleted_workspace(given, expected):
    check(given, expected)


def test_no_further_turn_begins_while_a_stage_cannot_be_read_and_the_record_says_why():
    found = next_record(facts(held(holders=(A, B)), HOLDS | known(B, hold="true", stage="x")))
    assert (found.turns, ["vwgate/stage" in problem for problem in found.problems]) == ({A: at(-60)}, [True])


def test_a_retention_that_cannot_be_read_does_not_end_and_the_record_says_why():
    found = next_record(facts(living(), known(retain="a week"), deleted=True))
    assert (found.state, found.retained_until, len(found.problems)) == (State.RETAINED, None, 1)


def swept(record, types=None, terminators=(), **fields):
    return facts(record, types, cluster=cluster(record, deleted=DELETED, terminators=terminators), **fields)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param(swept(None), None, id="never-protected"),
        pytest.param(swept(None, HOLDS, (A,), workspace=None), None, id="never-had-a-workspace"),
        pytest.param(facts(deleted=True, cluster=None), None, id="gone"),
        pytest.param(swept(RELEASED), RELEASED, id="released"),
        pytest.param(swept(living()), living(state=State.RELEASED), id="nothing-was-owed"),
        pytest.param(swept(held()), held(state=State.LOST, turns={}), id="a-holder-was-owed"),
        pytest.param(
            swept(held(), workspace=None),
            held(state=State.LOST, turns={}),
            id="a-holder-was-owed-and-the-workspace-is-gone",
        ),
        pytest.param(swept(None, HOLDS, (A, B)), living(state=State.LOST, holders=(A,)), id="before-it-was-protected"),
        pytest.param(
            swept(HOLDING, ancestors=(living(inherited_by_children=(B,)),)),
            living(state=State.LOST, holders=(A, B)),
            id="an-inherited-holder-was-owed",
        ),
        pytest.param(
            swept(retained(under_legal_hold=True, problems=("x",))),
            retained(state=State.LOST, frozen=False),
            id="retained",
        ),
        pytest.param(
            swept(retained(state=State.UNDELETING, manifest={"a": 1})),
            retained(state=State.LOST, frozen=False),
            id="being-undeleted",
        ),
        pytest.param(swept(WAITING, RETAINS), RELEASED, id="past-retention"),
        pytest.param(swept(LEGAL), replace(LEGAL, state=State.LOST), id="under-a-legal-hold"),
        pytest.param(swept(RETAINING), replace(RETAINING, state=State.LOST), id="to-be-retained"),
        pytest.param(
            swept(living(with_parent=True), RETAINS),
            living(with_parent=True, state=State.RELEASED),
            id="with-its-parent",
        ),
        pytest.param(
            facts(living(state=State.LOST), workspace=workspace(living(state=State.LOST), deleted=""), cluster=None),
            living(state=State.LOST),
            id="stays-lost",
        ),
        pytest.param(
            swept(None, known(deadline="100s"), (A,)),
            living(state=State.RELEASED, overdue=(A,)),
            id="a-terminator-is-overdue",
        ),
        pytest.param(
            swept(None, known(deadline="100s", on_deadline="release"), (A,)),
            living(state=State.RELEASED, released=(A,), skipped=(A,)),
            id="a-terminator-is-skipped",
        ),
        pytest.param(facts(held(), cluster=None), held(state=State.LOST, turns={}), id="gone-with-a-holder-owed"),
        pytest.param(
            facts(workspace=workspace(held()), cluster=cluster(deleted=DELETED)),
            held(state=State.LOST, turns={}),
            id="only-its-record-names-the-holder",
        ),
    ],
)
def test_a_swept_workspace(given, expected):
    check(given, expected)


@pytest.mark.parametrize(
    ("old", "new", "changed_at", "since"),
    [
        pytest.param(None, living(), NOW, None, id="the-first"),
        pytest.param(living(), retained(), NOW, NOW, id="a-new-state"),
        pytest.param(retained(), retained(purged=True), NOW, DELETED_AT, id="the-same-state"),
        pytest.param(retained(), living(), NOW, None, id="living-again"),
        pytest.param(living(changed_at=at(5)), living(), at(5.000001), None, id="another-clock-was-ahead"),
    ],
)
def test_the_times_of_a_change(old, new, changed_at, since):
    assert changed(old, new, NOW) == replace(new, changed_at=changed_at, since=since)


@pytest.mark.parametrize(
    ("inherited", "stages"), [pytest.param((), {B: 2}, id="own"), pytest.param((A,), {A: 1, B: 2}, id="inherited")]
)
def test_a_release_takes_out_one_holder_and_leaves_its_stage_to_the_children(inherited, stages):
    before = held(
        holders=(A, B), turns={A: NOW, B: NOW}, stages={A: 1, B: 2}, overdue=(A, B), inherited_by_children=inherited
    )
    assert with_release(before, A) == replace(
        before, holders=(B,), turns={B: NOW}, stages=stages, overdue=(B,), released=(A,)
    )


def test_the_next_record_is_later_than_one_from_a_clock_that_was_ahead():
    assert next_record(facts(living(changed_at=at(5)), RETAINS)).changed_at > at(5)
