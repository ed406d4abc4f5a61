"""A sample of the random histories, and the proof that they need each rule. `make simulate` runs 10,000."""

import pytest

from proxy.api.records import KCP_FINALIZER
from proxy.cache.lookup import indexed
from proxy.client.backend import BackendError
from proxy.deletion import gatherer, holders, policy, retention
from proxy.deletion.evidence import LiveReader
from proxy.deletion.facts import ChildFacts, Presence, TypeFacts
from proxy.deletion.type_history import TypeHistory
from tests.simulation.histories import failure_of

ONCE_FAILED = (146, 493, 691, 893, 1288, 3097, 8547)


def test_no_history_loses_content_and_each_deletion_ends():
    assert [*filter(None, map(failure_of, [*range(100), *ONCE_FAILED]))] == []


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
        policy, "_terminators", lambda cluster, r: tuple(n for n in cluster.terminators if n not in r.released)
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
    add = policy.protected_finalizers

    def only_ours(workspace, *more):
        return tuple(n for n in add(workspace, *more) if n != KCP_FINALIZER or n in workspace.finalizers)

    patch.setattr(policy, "protected_finalizers", only_ours)


def a_forced_removal_ends_the_hold(patch):
    decide = holders.next_holders
    patch.setattr(
        holders, "next_holders", lambda f, *args, **options: decide(f, *args, **options) if f.workspace else ()
    )


def a_legal_hold_covers_only_itself(patch):
    patch.setattr(retention, "legal_hold_at_or_above", lambda _, record: bool(record and record.legal_holds))


@pytest.mark.parametrize(
    "take_out",
    [
        pytest.param(absence_from_the_cache_counts, id="rule-1-on-no-shard"),
        pytest.param(any_404_counts, id="rule-1-a-404-names-the-object"),
        pytest.param(the_cluster_s_own_list_counts, id="rule-2"),
        pytest.param(ancestors_do_not_wait, id="rule-3"),
        pytest.param(a_type_s_change_counts_at_once, id="rule-4-lift-delay"),
        pytest.param(a_swept_type_counts_as_removed, id="rule-4-swept-type"),
        pytest.param(kcp_s_finalizer_is_not_kept, id="rule-5-both-finalizers"),
        pytest.param(a_forced_removal_ends_the_hold, id="rule-5-forced-away"),
        pytest.param(a_legal_hold_covers_only_itself, id="legal-holds-cover-descendants"),
    ],
)
def test_without_a_rule_some_history_loses_content(take_out, monkeypatch):
    take_out(monkeypatch)
    assert any("was swept, but" in failure_of(seed) for seed in range(1000))
