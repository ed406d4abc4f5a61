"""The history of one deletion: how writers' parts merge, its bounds, and whose DELETE counts."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.durations import timestamp
from proxy.api.history import (
    Archive,
    ConfigMap,
    Deletion,
    Outcome,
    Step,
    UnreadableHistoryError,
    config_map,
    merged,
    parse_deletion,
)
from proxy.deletion.callers import Callers
from proxy.http.dry_run import is_dry_delete
from routing.apierrors import unavailable
from tests.support.clock import on_virtual_time
from tests.support.facts import at, workspace

BASE = Deletion(path="root:n", cluster="c", type="root:a", deleted_at=at(0), uid="u", parent="root")
PARTS = [
    replace(BASE, reviewed=("ann",)),
    replace(BASE, relayed=("ann (impersonated by bob)",)),
    replace(BASE, changed_at=at(1), steps=(Step(at(-5), "legal-hold-set", "counsel", "case"),)),
    replace(BASE, changed_at=at(2), steps=(Step(at(2), "release", terminator="root:a"),)),
    replace(BASE, steps=(Step(at(2), "release", "archiver", "done", "root:a"),)),
    replace(BASE, changed_at=at(3), outcome=Outcome.SWEPT, steps=(Step(at(4), "lift", "system:vwgate"),)),
    replace(BASE, changed_at=at(3), outcome=Outcome.SWEPT, path="p:n"),
]


def whole(parts):
    deletion = None
    for part in parts:
        deletion = merged(deletion, part, lambda terminator: 0 if terminator.startswith("root:") else 1)
    return deletion


def stored(deletion, **changes):
    fields = json.loads(config_map(deletion, None)["data"]["deletion.json"]) | changes
    return ConfigMap(kcp.Meta(resource_version="7"), {"deletion.json": json.dumps(fields)})


@given(st.permutations(PARTS[:-1] * 2))
def test_parts_may_come_twice_and_in_any_order(parts):
    deletion = whole([*parts, PARTS[-1]])
    assert (deletion.path, deletion.outcome) == ("root:n", "Swept")
    assert [(step.step, step.by) for step in deletion.steps] == [
        ("legal-hold-set", "counsel"),
        ("delete", "ann (impersonated by bob)"),
        ("release", "archiver"),
        ("lift", "system:vwgate"),
    ]
    assert parse_deletion(stored(deletion)) == deletion


def test_a_lift_that_a_legal_hold_overtook_is_taken_back():
    deletion = whole([PARTS[5], replace(BASE, changed_at=at(5)), PARTS[5]])
    assert (deletion.outcome, [step.step for step in deletion.steps]) == (None, ["delete"])


def test_a_tenant_s_terminators_neither_outgrow_it_nor_push_out_the_platform_s():
    long = "\x00" * 5000
    flood = (Step(at(n), "release", long, long, f"tenant:{n}{long}") for n in range(200))
    holds = (Step(at(n), "legal-hold-set", long, long) for n in range(200))
    ours = Step(at(500), "release", "archiver", "done", "root:a"), Step(at(500), "purge", "ann")
    deletion = whole([replace(BASE, steps=(*flood, *holds), path=long, type=long), replace(BASE, steps=ours)])
    assert deletion.truncated
    assert set(ours) <= set(deletion.steps)
    assert len(stored(deletion).data["deletion.json"]) < 1 << 20  # the most that a ConfigMap holds


def test_a_second_archive_is_kept_and_pushes_out_no_first_release():
    again = (Step(at(n), "release", "archiver", f"archive {n}", "root:a") for n in range(40))
    other = Step(at(50), "release", "biller", "done", "tenant:b")
    steps = whole([replace(BASE, steps=(*again, other))]).steps
    assert [step.reason for step in steps[1:3]] == ["archive 0", "archive 1"]
    assert other in steps


def test_a_patch_keeps_what_a_later_release_wrote():
    patch = config_map(whole(PARTS), stored(BASE, region="north"))
    assert json.loads(patch["data"]["deletion.json"])["region"] == "north"
    assert patch["metadata"]["resourceVersion"] == "7"


@pytest.mark.parametrize("value", ["1e999", "0.10000000000000000001"])
def test_a_patch_keeps_an_unknown_field_as_it_is_written(value):
    before = stored(BASE, size="@")
    before.data["deletion.json"] = before.data["deletion.json"].replace('"@"', value)
    assert f'"size":{value}' in config_map(parse_deletion(before), before)["data"]["deletion.json"]


@pytest.mark.parametrize("change", [{"version": 2}, {"deletedAt": "2027-01-01T00:00:00"}, {"steps": 1}])
def test_what_cannot_be_read_is_named(change):
    with pytest.raises(UnreadableHistoryError, match=r"deletion\.json"):
        parse_deletion(stored(BASE, **change))


def test_only_a_release_names_an_archive():
    archive = Archive("file:///my archives/c/1.tar.zst.age", "0" * 64)
    assert Step(at(0), "release", "a", archive.as_reason(), "root:a").archive == archive
    assert Step(at(0), "purge", "a", archive.as_reason()).archive is None


@pytest.mark.parametrize(
    ("query", "body", "dry"),
    [
        pytest.param({}, b"", False, id="plain"),
        pytest.param({"dryRun": ("All",)}, b"", True, id="in-the-query"),
        pytest.param({}, b'{"dryRun":["All"]}', True, id="in-the-body"),
        pytest.param({}, b'{\n\t"dry\\u0052un":["All"]}', True, id="in-json-that-is-no-yaml"),
        pytest.param({}, b"dryRun: [All]", True, id="in-yaml"),
        pytest.param({"dryRun": ("All",)}, b"{}", False, id="the-body-overrides-the-query"),
        pytest.param({}, b'{"dryRun":[],"note":"dryRun"}', False, id="only-the-word"),
        pytest.param({}, b'{"dryRun":["All"],"dryRun":null}', False, id="taken-back"),
        pytest.param({}, b"k8s\x00\xff", False, id="unreadable"),
    ],
)
def test_a_dry_delete(query, body, dry):
    assert is_dry_delete(query, body) is dry


class Replica:
    """Its Workspace gets a deletionTimestamp of at(0)."""

    def __init__(self):
        self.workspace, self.now, self.parts, self.failures = workspace(), at(0), [], 0
        tree = SimpleNamespace(children=lambda _: {"n": self.workspace})
        lookup = SimpleNamespace(shards={}, workspaces=tree, path_of=lambda _: "root:n")
        self.callers = Callers(SimpleNamespace(lookup=lookup, times=lambda _: self), self)

    async def store(self, deletion):
        self.failures -= 1
        if self.failures >= 0:
            raise unavailable("root is down")
        self.parts.append(deletion)

    def reviews(self, user, seconds=0, uid="u"):
        self.now = at(seconds)
        self.callers.reviewed(kcp.Meta(name="n", uid=uid, annotations={kcp.CLUSTER_ANNOTATION: "p"}), user)

    def relays(self, user, seconds=0):
        self.now = at(seconds)
        self.callers.relayed(workspace(), user, self.now)

    def sees_it(self):
        old, self.workspace = self.workspace, workspace(deleted=timestamp(at(0)))
        self.callers.workspace_changed(old, self.workspace)


@pytest.mark.parametrize(
    ("story", "by"),
    [
        pytest.param([("reviews", "ann"), ("sees_it",)], "ann", id="reviewed"),
        pytest.param([("relays", "ann"), ("sees_it",)], "ann", id="relayed"),
        pytest.param([("sees_it",), ("relays", "ann")], "ann", id="the-watch-was-faster"),
        pytest.param([("reviews", "ann")], "", id="refused-afterwards"),
        pytest.param([("reviews", "ann", -60), ("sees_it",)], "", id="refused-and-then-deleted-by-another"),
        pytest.param([("reviews", "ann", -60), ("reviews", "bob"), ("sees_it",)], "bob", id="refused-and-then-allowed"),
        pytest.param([("relays", "ann", 60), ("sees_it",)], "", id="deleted-already-as-the-cache-trailed"),
        pytest.param([("sees_it",), ("reviews", "ann")], "", id="reviewed-after-the-fact"),
        pytest.param([("reviews", "ann", 0, "another"), ("sees_it",)], "", id="a-namesake"),
        pytest.param([("reviews", "ann"), ("reviews", "bob"), ("sees_it",)], "", id="two-at-once"),
        pytest.param([("reviews", "ann"), *[("reviews", "eve")] * 9, ("sees_it",)], "", id="a-flood-of-one-name"),
        pytest.param([("relays", "ann"), ("reviews", "eve"), ("sees_it",)], "ann", id="forged-beside-a-relayed-one"),
        pytest.param(
            [("relays", "ann"), *(("reviews", name) for name in "bcdefg"), ("sees_it",)], "ann", id="a-flood-beside-it"
        ),
    ],
)
@on_virtual_time
async def test_whose_delete_counts(story, by):
    replica = Replica()
    replica.failures = 3
    for event, *arguments in story:
        getattr(replica, event)(*arguments)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(replica.callers.run(), 60)
    assert whole([*replica.parts, BASE]).steps[0].by == by
