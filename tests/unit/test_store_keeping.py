"""What prune keeps, as a pure function."""

from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.stores import day, header
from vwgate.archive.layout import Manifest
from vwgate.archive.store.catalog import StoredArchive, choose_child
from vwgate.archive.store.keeping import KeepRules, by_rules, expired, keep
from vwgate.archive.store.run_catalog import Absence
from vwgate.archive.store.store_listing import RunHistory, RunSummary

PARENTS = {"root": "", "a": "root", "b": "root", "aa": "a", "ab": "a", "aaa": "aa"}


def archive(cluster, at, **more):
    fields = header(cluster, cluster, PARENTS[cluster], at, **more)
    manifest = Manifest(version=1, objects=0, encrypted=False, size=1, sha256="", tar_size=1, **fields)
    return StoredArchive(None, f"{cluster}/{at}", manifest)


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        pytest.param(KeepRules(), [40.25], id="always-the-last"),
        pytest.param(KeepRules(last=3), [40.25, 40, 39], id="last"),
        pytest.param(KeepRules(daily=3), [40.25, 39, 31], id="days-without-one-do-not-count"),
        pytest.param(KeepRules(weekly=3), [40.25, 31, 4], id="weeks-begin-on-monday"),
        pytest.param(KeepRules(monthly=2), [40.25, 30], id="months"),
        pytest.param(KeepRules(monthly=3), [40.25, 30, 0], id="a-spare-period-keeps-the-oldest"),
        pytest.param(KeepRules(last=2, monthly=2), [40.25, 40, 30], id="rules-add-up"),
    ],
)
def test_the_rules_mean_what_restic_s_do(rules, kept):
    """Day 0 is Thursday the first of January."""
    assert {*by_rules([(day(n), n) for n in (40.25, 40, 39, 31, 30, 4, 3, 0)], rules)} == {*kept}


@pytest.mark.parametrize(
    ("more", "whereabouts", "since"),
    [
        pytest.param({}, {}, None, id="nothing-says-so"),
        pytest.param({}, {"a": None}, None, id="unchanged-for-years"),
        pytest.param({}, {"a": Absence(day(9))}, day(9), id="from-the-run-and-not-from-its-archive"),
        pytest.param({}, {"a": Absence(day(11))}, None, id="not-yet"),
        pytest.param({}, {"a": Absence(day(0))}, None, id="archived-alive-afterwards"),
        pytest.param({"deleted_at": day(0)}, {}, None, id="retained"),
        pytest.param({"deleted_at": day(0), "series": ""}, {}, day(1), id="by-the-archiver"),
        pytest.param({"deleted_at": day(0), "series": ""}, {"a": None}, None, id="but-a-run-still-finds-it"),
    ],
)
def test_when_a_workspace_has_expired(more, whereabouts, since):
    assert expired([archive("a", day(1), **more)], RunHistory([], whereabouts), day(10)).get("a") == since


class World:
    """Tenants, runs, single backups and the archiver. It knows each archive's children, as prune cannot."""

    def __init__(self):
        self.now, self.living, self.changed = day(0), {"root"}, {"root"}
        self.archives, self.children, self.reused, self.history = [], {}, {}, RunHistory([], {})

    def tree(self, top):
        below = (self.tree(one) for one in sorted(self.living) if PARENTS[one] == top)
        return [top, *(one for some in below for one in some)] if top in self.living else []

    def write(self, cluster, **more):
        self.now += timedelta(seconds=1)
        self.archives.append(made := archive(cluster, self.now, **more))
        self.children[made.key] = [one for one in self.living if PARENTS[one] == cluster]
        return made.key

    def act(self, what, cluster):
        self.now += timedelta(seconds=1)
        series, began = str(self.now), self.now
        if (
            what == "change"
            and PARENTS[cluster] in {"", *self.living}
            and cluster not in self.reused.keys() - self.living
        ):
            self.changed |= {cluster} if cluster in self.living else {cluster, PARENTS[cluster]}
            self.living.add(cluster)
        elif what in ("delete", "archiver") and cluster != "root" and (tree := self.tree(cluster)):
            for one in tree:
                self.reused.setdefault(one, "")
                if what == "archiver":
                    self.write(one, series="", deleted_at=began)
            self.living -= {*tree}
            self.changed.add(PARENTS[cluster])
        elif what == "backup":
            for one in self.tree(cluster):
                self.write(one, series=series)
        elif what in ("run", "unfinished run"):
            named = {one: self.reused.get(one) for one in self.tree("root")}
            named |= {one: self.write(one, series=series, in_run=True) for one in named if one in self.changed}
            if what == "run":
                self.changed, self.reused = set(), self.reused | named
                self.history.runs.insert(0, RunSummary(series, series, began, frozenset(), (*named.values(),)))
                seen = self.history.whereabouts
                seen |= {one: Absence(began) for one in seen if not seen[one]} | dict.fromkeys(named)


ACTS = st.tuples(
    st.sampled_from(["change"] * 4 + ["run"] * 3 + ["delete", "archiver", "backup", "unfinished run"]),
    st.sampled_from([*PARENTS]),
    st.sampled_from([0, 0, 1, 9]),
)
RULES = st.builds(KeepRules, *[st.integers(0, 2)] * 4, st.sampled_from([None, timedelta(), timedelta(days=5)]))


@settings(derandomize=True, max_examples=250, deadline=None)
@given(st.lists(ACTS, min_size=8, max_size=40), RULES, st.sets(st.integers(0, 60), max_size=2))
def test_all_that_is_kept_still_restores_with_its_children(acts, rules, locked):
    world = World()
    for cluster in ("a", "aa", "b"):
        world.act("change", cluster)
    for what, cluster, days in acts:
        world.now += timedelta(days=days)
        world.act(what, cluster)
    before, history = world.archives, world.history
    gone = {} if rules.deleted is None else expired(before, history, world.now - rules.deleted)
    pinned = {one.key for number, one in enumerate(before) if number in locked}
    kept = keep(before, history, rules, gone, pinned)
    after = [one for one in before if one.key in kept]

    assert pinned <= kept
    assert not gone.keys() & world.living
    assert {one.key for cluster, one in {a.manifest.cluster: a for a in before}.items() if cluster not in gone} <= kept
    assert all(run.key in kept for run in history.runs[:1])
    for run in history.runs:
        assert run.key not in kept or {*run.archives} <= kept
    for one in after:
        for child in world.children[one.key]:
            if needed := choose_child(one.manifest, child, before):
                assert choose_child(one.manifest, child, after) == needed
    left = RunHistory([run for run in history.runs if run.key in kept], history.whereabouts)
    assert keep(after, left, rules, gone, pinned) == kept


def test_what_nothing_needs_is_not_kept():
    world = World()
    for act in ("change a", "change b", "run a", "change a", "delete b", "run a", "change a", "unfinished run a"):
        world.act(*act.rsplit(" ", 1))
    gone = expired(world.archives, world.history, world.now)
    kept = keep(world.archives, world.history, KeepRules(last=1), gone, ())
    assert [(one.manifest.cluster, one.key in kept) for one in world.archives] == [
        *[("root", False), ("a", False), ("b", False)],
        *[("root", True), ("a", True)],
        ("a", True),
    ]


@pytest.mark.parametrize(("claimed", "stays"), [("root", True), ("b", False)], ids=["its-parent", "a-stranger"])
def test_an_expired_workspace_goes_whole_or_keeps_its_last_archive(claimed, stays):
    """The last one is what shows that it is gone."""
    first = archive("a", day(0), series="s", confirmed=False)
    first = first._replace(manifest=replace(first.manifest, parent=claimed))
    last, history = archive("a", day(1), series="", deleted_at=day(1)), RunHistory([], {})
    kept = keep([first, archive(claimed, day(0), series="s"), last], history, KeepRules(), {"a": day(1)}, ())
    assert (first.key in kept, last.key in kept) == (stays, stays)
