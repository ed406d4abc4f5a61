"""The index and its views, against a model of shards that two replicas follow at their own pace."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.cache.index import ClusterIndex
from proxy.cache.views import View, position_of
from proxy.handlers import rendering
from routing.accept import Form
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING
from routing.positions import format_position, parse_position
from routing.selectors import parse_label_selector
from tests.support.objects import A, record


def new_index(**options):
    return ClusterIndex(lambda *_: None, **options)


def apply_strictly(state, events):
    for kind, cluster, _ in events:
        assert (cluster.name in state) is (kind != "ADDED"), f"{kind} does not fit what the client has"
        if kind == "DELETED":
            del state[cluster.name]
        else:
            state[cluster.name] = cluster.version


def versions(clusters):
    return {cluster.name: cluster.version for cluster in clusters}


WRITES = st.tuples(
    st.sampled_from("xyz"),
    st.none() | st.tuples(st.lists(st.sampled_from(["root:a", "root:b"]), unique=True), st.booleans(), st.booleans()),
    st.booleans(),
)


@given(st.lists(WRITES, max_size=25), st.sampled_from(["", "gold"]), st.sampled_from([None, "x"]))
def test_a_watch_replayed_over_a_list_gives_the_next_list(writes, selector, only):
    view, index, truth = View(A, only, parse_label_selector(selector)), new_index(), {}
    indexes, lists = {"root": index}, []
    for version, (name, fields, watched) in enumerate(writes, 1):
        in_step = index.version == version - 1
        if fields:
            truth[name] = record(name, version, fields[0], deleted=fields[1], labels={"gold": ""} if fields[2] else {})
        else:
            truth.pop(name, None)
        if watched and in_step:
            index.apply(truth.get(name) or record(name, version), version, deleted=not fields)
        elif watched:
            index.replace([*truth.values()], version)
        else:
            continue  # the gateway misses this write
        now = versions(view.snapshot(indexes, position_of(indexes)))
        assert now == versions(
            c
            for c in truth.values()
            if c.deleted and "root:a" in c.terminators and only in (None, c.name) and (not selector or c.shown.labels)
        )
        for position, listed in lists:
            assert versions(view.snapshot(indexes, position)) == listed
            state = dict(listed)
            apply_strictly(state, view.replay(indexes, position)[0])
            assert state == now
        lists.append((position_of(indexes), now))


def test_a_version_that_a_relist_jumped_over_has_expired():
    index = new_index()
    index.replace([record("x", 5), record("y", 6)], 10)
    index.replace([], 20)
    events, _ = View(A).replay({"root": index}, {"root": 10})
    assert [event.type for event in events] == ["DELETED", "DELETED"]
    with pytest.raises(StatusError, match="too old"):  # a client cut off between the two must not miss the second
        View(A).replay({"root": index}, {"root": events[0].change.version})


def test_history_is_bounded_and_idle_watchers_are_woken_before_it_passes_them():
    woken = []
    index = ClusterIndex(lambda audiences, *_: audiences is None and woken.append(index.version), history_bytes=10_000)
    for version in range(1, 500):
        index.apply(record("x", version, ["root:b"]), version, deleted=False)
        assert index.knows(woken[-1] if woken else 0)
    assert not index.knows(1)
    assert len(index.changes_after(0)) < 40


def test_history_also_ends_with_age(monkeypatch):
    index = new_index()
    for version, now in enumerate((0, 100, 200), 1):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        index.apply(record("x", version), version, deleted=False)
    assert [index.knows(version) for version in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("listed", "version", "restored"),
    [
        pytest.param([record("x", 90)], 200, False, id="unchanged"),
        pytest.param([record("x", 101), record("y", 102)], 200, False, id="changed-since"),
        pytest.param([], 200, False, id="deleted-since"),
        pytest.param([record("y", 4)], 5, True, id="behind"),
        pytest.param([], 5, True, id="behind-and-empty"),
        pytest.param([], 100, True, id="level-and-empty"),
        pytest.param([record("x", 80)], 200, True, id="an-earlier-version"),
        pytest.param([record("x", 95)], 200, True, id="a-change-that-was-never-sent"),
        pytest.param([record("x", 90), record("y", 4)], 200, True, id="a-deleted-cluster-is-back"),
        pytest.param([record("x", 90, ["root:a", "root:b"])], 200, True, id="the-same-version-with-other-terminators"),
        pytest.param([record("x", 90, annotations={"a": "b"})], 200, True, id="the-same-version-with-other-content"),
    ],
)
def test_a_list_from_another_history_starts_a_new_epoch(listed, version, restored):
    told = {}
    index = ClusterIndex(lambda _, old, new: (old or new) and told.update({(old or new).name: new}))
    index.replace([record("x", 90)], 100)
    epoch = index.epoch
    index.replace(listed, version)
    assert (index.epoch is not epoch, index.knows(100) and version > 100) == (restored, not restored)
    shown = View(A).snapshot({"root": index}, {"root": version})
    assert [cluster.shown.raw for cluster in shown] == [cluster.shown.raw for cluster in listed]
    assert [*filter(None, told.values())] == shown
    assert View(A).replay({"root": index}, {"root": version})[0] == []


def test_a_change_is_encoded_once():
    index = new_index()
    index.apply(record("x", 1), 1, deleted=False)
    first, second = (View(A).replay({"root": index}, {"root": 0})[0][0] for _ in range(2))
    table = Form("Table", "meta.k8s.io/v1", "Metadata")
    assert rendering.event_frame(first, table, TERMINATING) is rendering.event_frame(second, table, TERMINATING)


def test_a_moving_cluster_appears_once():
    indexes, moving = {"a": new_index(), "b": new_index()}, {"internal.kcp.io/migrating": "m"}
    position, seen = position_of(indexes), []
    for shard, version, annotations, deleted in [
        ("b", 1, {}, False),
        ("b", 2, moving, False),
        ("a", 1, moving, False),
        ("b", 3, moving, True),
        ("a", 2, {}, False),
    ]:
        indexes[shard].apply(record("x", version, annotations=annotations), version, deleted=deleted)
        events, position = View(A).replay(indexes, position)
        seen += [event.type for event in events]
        assert len(View(A).snapshot(indexes, position)) == 1
    assert seen == ["ADDED", "MODIFIED", "MODIFIED", "MODIFIED"]


class Simulation:
    """Three shards, two replicas, and a client that behaves as client-go's reflector does."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.logs = {shard: [] for shard in "abc"}  # entry n has version n + 1
        self.replicas = [{shard: new_index(history_bytes=6000) for shard in self.logs} for _ in range(2)]
        self.down = set()
        self.replica = self.replicas[0]
        self.state, self.version, self.watching, self.relists = {}, None, None, 0

    def truth(self, shard):
        return {name: cluster for name, cluster in dict(self.logs[shard]).items() if cluster}

    def waiting(self):
        return versions(c for shard in self.logs for c in self.truth(shard).values() if A in c.audiences)

    def write(self):
        shard = self.random.choice([*self.logs])
        log, name = self.logs[shard], f"{shard}{self.random.randrange(6)}"
        current = self.truth(shard).get(name)
        if current is None:
            log.append((name, record(name, len(log) + 1, deleted=False)))
        elif not current.terminators:
            log.append((name, None))
        else:  # a deletion, then changes, and a release only once the client has seen it
            released = current.deleted and name in self.state and self.random.random() < 0.5
            log.append((name, record(name, len(log) + 1, [] if released else ["root:a"])))

    def follow(self, replica, shard, *, relist=False):
        index, log = replica[shard], self.logs[shard]
        if relist:
            index.replace([*self.truth(shard).values()], len(log))
        elif index.version < len(log):
            name, cluster = log[index.version]
            index.apply(cluster or record(name, index.version + 1), index.version + 1, deleted=cluster is None)

    def catch_up(self, replica):
        for shard, log in self.logs.items():
            while replica[shard].version < len(log):
                self.follow(replica, shard)

    def client(self, *, may_break):
        if self.version is None:
            if self.down:
                return  # a most-recent list is refused
            self.catch_up(self.replica)
            self.state = versions(View(A).snapshot(self.replica, position_of(self.replica)))
            assert self.state == self.waiting()
            self.version, self.relists = format_position(position_of(self.replica)), self.relists + 1
        try:
            events, position = View(A).replay(self.replica, self.watching or parse_position(self.version, self.replica))
        except StatusError:
            self.version = self.watching = None
            return
        cut = self.random.randrange(len(events) + 1) if may_break and self.random.random() < 0.1 else None
        apply_strictly(self.state, events[:cut])
        if cut is None:
            self.watching, self.version = position, format_position(position)
        else:  # the bookmark is lost, so the client has only an object's version
            self.watching, self.version = None, str(events[cut - 1].change.version) if cut else self.version

    def step(self):
        roll, shard = self.random.random(), self.random.choice([*self.logs])
        if roll < 0.25:
            self.write()
        elif roll < 0.75 and shard not in self.down:
            self.follow(self.random.choice(self.replicas), shard, relist=roll < 0.27)
        elif 0.75 <= roll < 0.77:
            self.down = set() if self.down else {shard}
        elif 0.77 <= roll < 0.81:
            self.replica, self.watching = self.random.choice(self.replicas), None
        elif roll >= 0.81:
            self.client(may_break=True)

    def settle(self):
        self.down = set()
        self.catch_up(self.replica)
        for _ in range(2):
            self.client(may_break=False)


@pytest.mark.parametrize("seed", range(40))
def test_a_client_converges_and_misses_no_cluster(seed):
    simulation = Simulation(seed)
    for _ in range(8):
        for _ in range(200):
            simulation.step()
        simulation.settle()
        assert simulation.state == simulation.waiting()
    assert simulation.relists > 1
