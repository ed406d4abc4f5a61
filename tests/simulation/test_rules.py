"""The proof that the simulation needs each rule: its script passes, and fails once the rule is taken out."""

import asyncio
import inspect
from dataclasses import replace
from datetime import UTC, datetime
from unittest import mock

import pytest
from msgspec import structs

from proxy.api import history, ownership, records, tenancy
from proxy.api.records import KCP_FINALIZER
from proxy.cache import tree
from proxy.cache.lookup import indexed
from proxy.client.backend import BackendError
from proxy.deletion import editor, evidence, gatherer, reconciler
from proxy.deletion.environment import Environment
from proxy.deletion.evidence import LiveReader
from proxy.deletion.history_writer import HistoryWriter
from proxy.deletion.policy import cluster_status, decision, facts, finalizers, holders, requests, retention, transitions
from proxy.deletion.policy.facts import ChildFacts, Evidence, Presence, TypeFacts
from proxy.deletion.policy.history_entries import outline
from proxy.deletion.type_history import TypeHistory
from routing.apierrors import StatusError
from tests.simulation import history_scripts, scripts
from tests.simulation.gateway import Replica
from tests.simulation.histories import quiet_controller
from tests.simulation.promises import DAY
from tests.simulation.scenario import Scenario
from tests.support import clock


def faults_of(script, **settings):
    async def play():
        world = Scenario(0, **settings)
        await script(world)
        await asyncio.sleep(200)
        await world.calm()
        world.stop()
        return world.faults

    with quiet_controller() as crashes:
        return [*clock.run(play()), *crashes]


def absence_from_the_cache_counts(patch):
    read = LiveReader._cluster

    async def trusting(self, name, shard):
        return await read(self, name, shard) if indexed(self.lookup.shards, name) else (None, b"")

    patch.setattr(LiveReader, "_cluster", trusting)


def any_404_counts(patch):
    patch.setattr(BackendError, "names", lambda error, _: error.code == 404)
    patch.setattr(LiveReader, "_named_shard", lambda self, name: self.lookup.shards.get(name) or self.lookup.root)


def the_cluster_s_own_list_counts(patch):
    decide = holders.next_holders

    def listed(facts, *args, **options):
        return tuple(n for n in decide(facts, *args, **options) if not facts.cluster or n in facts.cluster.terminators)

    patch.setattr(holders, "next_holders", listed)
    patch.setattr(
        cluster_status, "_terminators", lambda cluster, r: tuple(n for n in cluster.terminators if n not in r.released)
    )


def ancestors_do_not_wait(patch):
    patch.setattr(gatherer, "_as_child", lambda _: ChildFacts("", protected=False, finished=True))


def a_type_s_change_counts_at_once(patch):
    patch.setattr(TypeHistory, "settles_in", lambda *_: 0)
    patch.setattr(TypeHistory, "recent", lambda *_: ())


def a_swept_type_counts_as_removed(patch):
    find = gatherer.Gatherer._find_type

    async def removed(self, entry):
        found = await find(self, entry)
        return TypeFacts(Presence.REMOVED) if found.presence is Presence.SWEPT else found

    patch.setattr(gatherer.Gatherer, "_find_type", removed)


def kcp_s_finalizer_is_not_kept(patch):
    add = finalizers.protected

    def only_ours(workspace, *more):
        return tuple(n for n in add(workspace, *more) if n != KCP_FINALIZER or n in workspace.finalizers)

    patch.setattr(finalizers, "protected", only_ours)


def a_forced_removal_ends_the_hold(patch):
    decide = holders.next_holders
    patch.setattr(
        holders, "next_holders", lambda f, *args, **options: decide(f, *args, **options) if f.workspace else ()
    )


def a_legal_hold_covers_only_itself(patch):
    patch.setattr(retention, "legal_hold_at_or_above", lambda _, record: bool(record and record.legal_holds))


def a_legal_hold_below_is_ignored(patch):
    patch.setattr(retention, "under_legal_hold", retention.legal_hold_at_or_above)


def a_record_changes_without_evidence(patch):
    patch.setattr(decision, "_evidence_for", lambda *_: Evidence.NONE)


def relatives_are_never_read(patch):
    def from_the_cache(facts):
        found = decision.decide(facts)
        step = found.next_step
        return found._replace(next_step=step and step._replace(evidence=step.evidence & Evidence.OBJECTS))

    patch.setattr(reconciler, "decide", from_the_cache)


def nothing_is_frozen(patch):
    patch.setattr("proxy.api.kcp.FROZEN_PHASE", "Ready")


def every_undelete_is_refused(patch):
    def refuse(*_, **__):
        raise StatusError(409, "no")

    patch.setattr(requests, "undelete", refuse)


def an_undelete_thaws_first(patch):
    undelete = requests.undelete
    patch.setattr(
        requests, "undelete", lambda *args, **options: structs.replace(undelete(*args, **options), frozen=False)
    )


def the_cluster_follows_every_record(patch):
    patch.setattr(decision, "stays_frozen", lambda *_: False)


def the_copy_needs_no_signature(patch):
    patch.setattr(records, "is_signed", lambda *_: True)


def the_workspace_needs_no_signature(patch):
    patch.setattr(tenancy, "is_signed", lambda *_: True)


def the_workspace_s_record_always_counts(patch):
    current = ownership.current_record
    for module in (ownership, facts):
        patch.setattr(module, "current_record", lambda found, copy: (found and found.record) or current(found, copy))


def a_claim_needs_no_agreement(patch):
    for module in (ownership, tree):
        patch.setattr(module, "proof", lambda workspace, *_, **__: ownership.Proof(signature=bool(workspace.claim)))


def no_claim_is_disputed(patch):
    patch.setattr("proxy.deletion.evidence.is_disputed", lambda *_: False)


def a_child_is_deleted_whatever_it_names(patch):
    _with_facts(patch, finalizers, "needs_protection", disputed=False)


def the_replica_s_clock_is_enough(patch):
    patch.setattr(Environment, "_kcp_time", lambda self, _: self.local_time())


def kcp_s_clock_is_enough(patch):
    patch.setattr(Replica, "_local_time", lambda self: datetime.fromtimestamp(self.kcp.now(), UTC))


def no_end_is_postponed(patch):
    patch.setattr(retention, "postponed_end", lambda *_: None)


def a_missing_workspace_counts_as_deleted(patch):
    _with_facts(patch, transitions, "_at_deletion", seen_to_go=True)


def children_are_not_retained(patch):
    patch.setattr(retention, "_asked_from_above", lambda _: ())


def the_pause_is_taken_from_the_cache(patch):
    async def cached(self):
        return self.lookup.pause is not None

    patch.setattr(LiveReader, "paused", cached)


def a_replica_s_own_pause_is_ignored(patch):
    patch.setattr(Environment, "paused", property(lambda _: False, lambda *_: None))


def a_pause_lets_a_deletion_go_on(patch):
    _with_facts(patch, transitions, "_deleted", paused=False)


def a_pause_lets_a_deadline_skip(patch):
    _with_facts(patch, holders, "to_skip", paused=False)


def a_pause_lets_a_child_be_deleted(patch):
    _with_facts(patch, decision, "_delete_with_parent", paused=False)


def a_pause_lets_a_hold_be_lifted(patch):
    _with_facts(patch, finalizers, "lift", paused=False)


def a_pause_lets_a_cluster_be_deleted(patch):
    _with_facts(patch, decision, "_delete_cluster", paused=False)


def a_pause_lets_a_purge_through(patch):
    _with_facts(patch, requests, "purge", paused=False)


def a_pause_does_not_prolong_an_undelete(patch):
    _with_facts(patch, requests, "undelete", paused=False)


def a_lift_does_not_wait_for_the_history(patch):
    patch.setattr("proxy.deletion.history_writer.lets_go", lambda *_: False)


def a_lift_follows_a_slow_history_on_old_evidence(patch):
    patch.setattr(reconciler, "_EVIDENCE_SECONDS", 10)


def an_act_is_stored_after_its_record(patch):
    edit = editor.RecordEditor.edit

    async def in_two_writes(self, known, *args, act):
        record = await edit(self, known, *args)
        step = history.Step(record.changed_at, *act)
        await self.history.store(structs.replace(outline(known, self.live.lookup.path_of(known.parent)), steps=(step,)))

    patch.setattr(editor.RecordEditor, "edit", in_two_writes)


def an_entry_s_name_has_no_uid(patch):
    patch.setattr(history.Deletion, "name", property(lambda deletion: deletion.cluster))


def a_write_replaces_the_entry(patch):
    merged = history.merged
    patch.setattr(history, "merged", lambda _, new, depth: merged(None, new, depth))


def a_step_that_is_told_twice_is_kept_twice(patch):
    patch.setattr(history, "_each_once", list)


def a_full_record_drops_its_acts(patch):
    with_act = HistoryWriter.with_act

    async def dropping(self, *args):
        with mock.patch.object(self, "store", mock.AsyncMock()):
            return await with_act(self, *args)

    patch.setattr(HistoryWriter, "with_act", dropping)


def a_hold_that_is_set_again_is_forgotten(patch):
    patch.setattr(editor, "hold_set_again", lambda *_: None)


def only_a_type_s_wish_protects(patch):
    patch.setattr(Environment, "protect_all", property(lambda _: False, lambda *_: None))


def a_path_begins_at_a_gone_ancestor(patch):
    patch.setattr(HistoryWriter, "_whole_path", mock.AsyncMock(side_effect=str))


def a_signature_counts_on_any_shard(patch):
    patch.setattr(evidence, "confirmed", lambda workspace, cluster, **_: ownership.confirmed(workspace, cluster))


def a_cleared_hold_hides_a_loss(patch):
    _with_facts(patch, requests, "clear_legal_holds", cluster=mock.Mock(deleted=""))


def _with_facts(patch, module, name, **changes):
    """That function alone goes by other facts."""
    function = getattr(module, name)
    patch.setattr(module, name, lambda known, *args, **options: function(replace(known, **changes), *args, **options))


RULES = [
    (absence_from_the_cache_counts, scripts.a_shard_is_missing_at_a_start, "was swept"),
    (any_404_counts, scripts.a_shard_s_url_is_wrong, "was swept"),
    (the_cluster_s_own_list_counts, scripts.a_tenant_empties_its_terminators, "was swept"),
    (ancestors_do_not_wait, scripts.a_held_workspace_s_parent_is_deleted, "held below it"),
    (a_type_s_change_counts_at_once, scripts.a_type_is_absent_for_a_moment, "was swept"),
    (a_swept_type_counts_as_removed, scripts.a_type_goes_with_its_workspace, "was swept"),
    (kcp_s_finalizer_is_not_kept, scripts.kcp_s_finalizer_is_removed, "was swept"),
    (a_forced_removal_ends_the_hold, scripts.a_held_workspace_is_removed_by_force, "was swept"),
    (a_legal_hold_covers_only_itself, scripts.a_child_of_a_legal_hold_is_deleted, "under a legal hold"),
    (a_legal_hold_below_is_ignored, scripts.a_parent_of_a_legal_hold_is_deleted, "under a legal hold"),
    (a_record_changes_without_evidence, scripts.a_legal_hold_is_set_while_watches_are_behind, "under a legal hold"),
    (relatives_are_never_read, scripts.a_legal_hold_is_set_while_watches_are_behind, "under a legal hold"),
    (nothing_is_frozen, scripts.a_retained_workspace_is_undeleted, "is not frozen"),
    (every_undelete_is_refused, scripts.a_retained_workspace_is_undeleted, "could not be undeleted"),
    (an_undelete_thaws_first, scripts.a_tenant_wipes_the_copy_during_an_undelete, "has lost its Workspace"),
    (the_cluster_follows_every_record, scripts.a_frozen_legal_hold_is_undeleted, "was thawed"),
    (the_copy_needs_no_signature, scripts.a_tenant_forges_the_copy, "was swept"),
    (the_workspace_needs_no_signature, scripts.a_tenant_forges_the_record, "was swept"),
    (the_workspace_s_record_always_counts, scripts.an_old_manifest_sets_the_record_back, "under a legal hold"),
    (a_claim_needs_no_agreement, scripts.a_workspace_chooses_another_s_cluster, "does not own it"),
    (no_claim_is_disputed, scripts.a_mount_names_another_s_cluster, "left for kcp to delete"),
    (a_child_is_deleted_whatever_it_names, scripts.a_mount_s_parent_is_deleted, "left for kcp to delete"),
    (the_replica_s_clock_is_enough, scripts.replicas_are_ahead, "it is retained"),
    (kcp_s_clock_is_enough, scripts.kcp_is_ahead, "it is retained"),
    (no_end_is_postponed, scripts.etcd_is_restored_after_an_undelete, "ended unseen"),
    (a_missing_workspace_counts_as_deleted, scripts.a_restore_takes_a_new_workspace, "it is retained"),
    (children_are_not_retained, scripts.a_child_is_deleted_by_itself, "it is retained"),
    (the_pause_is_taken_from_the_cache, scripts.a_pause_begins_while_watches_are_behind, "during a pause"),
    (a_replica_s_own_pause_is_ignored, scripts.replicas_start_paused, "during a pause"),
    (a_pause_lets_a_deletion_go_on, scripts.a_retention_runs_out_during_a_pause, "ended during a pause"),
    (a_pause_lets_a_deletion_go_on, scripts.a_stage_ends_during_a_pause, "a turn began"),
    (a_pause_lets_a_deletion_go_on, scripts.a_workspace_is_deleted_during_a_pause, "is not frozen"),
    (a_pause_lets_a_deadline_skip, scripts.a_deadline_passes_during_a_pause, "a deadline skipped"),
    (a_pause_lets_a_child_be_deleted, scripts.a_pause_begins_before_a_child_is_deleted, "with its parent"),
    (a_pause_lets_a_hold_be_lifted, scripts.a_pause_begins_before_a_lift, "lifted during a pause"),
    (a_pause_lets_a_cluster_be_deleted, scripts.a_pause_begins_before_a_cluster_is_deleted, "deleted during a pause"),
    (a_pause_lets_a_purge_through, scripts.a_purge_is_asked_for_during_a_pause, "purged during a pause"),
    (a_pause_does_not_prolong_an_undelete, scripts.a_retention_runs_out_during_a_pause, "could not be undeleted"),
]
HISTORY_RULES = [
    (a_lift_does_not_wait_for_the_history, history_scripts.writes_are_refused_at_a_lift, "lifted, but"),
    (a_lift_does_not_wait_for_the_history, history_scripts.writes_are_refused_at_an_undelete, "lifted, but"),
    (a_lift_does_not_wait_for_the_history, history_scripts.writes_are_refused_after_a_forced_removal, "lifted, but"),
    (a_lift_follows_a_slow_history_on_old_evidence, history_scripts.a_pause_begins_during_a_write, "during a pause"),
    (an_act_is_stored_after_its_record, history_scripts.a_replica_is_killed_at_a_purge, "its entry lacks"),
    (an_entry_s_name_has_no_uid, history_scripts.a_workspace_is_deleted_again_after_an_undelete, "has 0 entries"),
    (a_write_replaces_the_entry, history_scripts.acts_come_while_watches_are_behind, "from its entry"),
    (a_step_that_is_told_twice_is_kept_twice, history_scripts.requests_are_refused, "not so often"),
    (a_full_record_drops_its_acts, history_scripts.acts_come_while_watches_are_behind, "its entry lacks"),
    (a_hold_that_is_set_again_is_forgotten, history_scripts.a_legal_hold_is_set_again_at_once, "its entry lacks"),
    (only_a_type_s_wish_protects, history_scripts.a_plain_workspace_is_deleted, "has left no entry"),
    (a_path_begins_at_a_gone_ancestor, history_scripts.a_child_outlives_its_parent, "its entry says"),
    (a_signature_counts_on_any_shard, history_scripts.a_namesake_outlives_the_cluster, "a namesake was taken"),
    (a_cleared_hold_hides_a_loss, history_scripts.a_legal_hold_is_cleared_before_a_loss_is_seen, "outcome Swept"),
]


def _scripts_in(module):
    found = inspect.getmembers(module, inspect.iscoroutinefunction)
    return [pytest.param(script, id=name) for name, script in found if name[0] != "_"]


@pytest.mark.parametrize("script", _scripts_in(scripts))
def test_a_script_breaks_no_promise(script):
    assert faults_of(script) == []


@pytest.mark.parametrize("script", _scripts_in(history_scripts))
def test_a_script_leaves_a_true_history(script):
    assert faults_of(script, history=True) == []


def test_a_kill_at_any_write_leaves_each_deletion_in_the_history_once():
    """The kill comes just after it, which leaves kcp as one just before the next does."""
    outlived = False

    async def deleted_twice(world):
        nonlocal outlived
        workspace = await scripts._living(world, holds=True, retains=DAY)
        world.network.crash_at = write
        for ask in (world.undelete, world.purge):
            world.delete(workspace)
            for _ in range(2):  # the first may be the one that is killed
                await asyncio.sleep(10)
                await ask(workspace)
            await asyncio.sleep(10)
        for _ in range(2):
            await world.release_what_is_seen()
            await asyncio.sleep(10)
        assert [entry["outcome"] for entry in world.oracle.ledger.entries()] == ["Undeleted", "Swept"]
        outlived = world.network.crash_at is not None

    write = 0
    while not outlived:
        write += 1
        assert faults_of(deleted_twice, history=True) == [], f"at write {write}"
    assert write > 20


@pytest.mark.parametrize(
    ("take_out", "script", "fault"), [pytest.param(*row, id=row[0].__name__) for row in HISTORY_RULES]
)
def test_without_a_rule_its_script_leaves_a_false_history(take_out, script, fault, monkeypatch):
    take_out(monkeypatch)
    assert fault in "\n".join(faults_of(script, history=True))


@pytest.mark.parametrize(("take_out", "script", "fault"), [pytest.param(*row, id=row[0].__name__) for row in RULES])
def test_without_a_rule_its_script_breaks_a_promise(take_out, script, fault, monkeypatch):
    take_out(monkeypatch)
    assert fault in "\n".join(faults_of(script))
