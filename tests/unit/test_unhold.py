import json
from types import SimpleNamespace

import pytest

from proxy.api.records import LegalHold, State
from proxy.client.backend import BackendError
from tests.support.pairs import PROTECTED, THEN, pair, raw_cluster, record
from vwgate.ops.shard_scan import ShardScan
from vwgate.ops.unhold import _free
from vwgate.ops.unhold_plan import plan_unhold

PARENTS = {"org": "root", "team": "org", "app": "team", "other": "org"}
LEGAL = {"legal_holds": (LegalHold("case 7", "pat", THEN),)}


def plan(team, deleted=()):
    pairs = {
        key: pair(record(key, parent), key=key, parent=parent, deleted=key in deleted)
        for key, parent in PARENTS.items()
    }
    pairs["team"] = pair(key="team", parent="org", deleted="team" in deleted, **team)
    return plan_unhold(pairs, pairs.keys(), {key: key for key in pairs})


def test_children_go_before_parents_and_those_below_a_deleted_one_are_counted():
    found = plan({"stored": record("team", "org")}, deleted=["team"])
    assert found == ([["app"], ["other", "team"], ["org"]], {"team", "app"}, {})


@pytest.mark.parametrize(
    ("team", "why"),
    [
        pytest.param({"stored": record("team", "org", **LEGAL)}, "legal hold", id="legal-hold"),
        pytest.param({"copy": record("team", "org", **LEGAL)}, "legal hold", id="record-wiped"),
        pytest.param(
            {"stored": record("team", "org"), "copy": record("team", "org", **LEGAL)},
            "legal hold",
            id="record-set-back",
        ),
        pytest.param({"stored": record("team", "org", **LEGAL), "forced": True}, "legal hold", id="forced-away"),
        pytest.param({"stored": record("team", "org", state=State.UNDELETING)}, "undeleted", id="mid-undelete"),
        pytest.param({"stored": "{"}, "cannot be read", id="unreadable"),
    ],
)
def test_it_spares_the_workspace_its_ancestors_and_its_descendants(team, why):
    found = plan(team)
    assert (found.levels, found.left.keys()) == ([["other"]], {"org", "team", "app"})
    assert all(why in text for text in found.left.values())


def test_a_copy_that_a_tenant_has_damaged_does_not_stop_it():
    assert plan({"stored": record("team", "org"), "copy": "{"}).left == {}


async def scanned(clusters, workspaces):
    """Each cluster is the UID of its owner, and its copy. Each Workspace is its parent, its claim and its record."""

    def cluster(name, owner, copy):
        return json.loads(raw_cluster(name, copy=copy)) | {"spec": {"owner": {"uid": owner}}}

    def workspace(name, parent, spec, stored):
        annotations = {"kcp.io/cluster": parent} | ({"vwgate/record": stored.encode()} if stored else {})
        annotations["internal.tenancy.kcp.io/cluster"] = spec.get("cluster", "chosen")
        metadata = {"name": name, "uid": name, "annotations": annotations, "finalizers": PROTECTED}
        return json.dumps({"metadata": metadata, "spec": spec}).encode()

    class Shard:
        async def call(self, *_, **__):
            return json.dumps({"metadata": {}, "items": [cluster(n, *rest) for n, rest in clusters.items()]}).encode()

    async def everywhere(_backend, _prefix, resource):
        return [workspace(name, *rest) for name, rest in workspaces.items()] if resource == "workspaces" else []

    scan = ShardScan(Shard())
    await scan.read(SimpleNamespace(shard_places=lambda: {"root": (Shard(), "")}, everywhere=everywhere))
    return plan_unhold(scan.pairs, scan.marked, {key: key for key in scan.pairs})


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("spec", [{"type": {}}, {"mount": {}}], ids=["namesake", "mount"])
@pytest.mark.parametrize("held", [True, False])
async def test_a_workspace_that_only_claims_a_cluster_does_not_speak_for_it(order, spec, held):
    true, forged = record("victim", uid="victim", **LEGAL if held else {}), record("victim", "evil", uid="thief")
    workspaces = [
        ("victim", ("root", {"cluster": "victim"}, true)),
        ("thief", ("evil", {"cluster": "victim"} | spec, forged)),
        ("evil", ("root", {"cluster": "evil"}, None)),
    ]
    found = await scanned({"victim": ("victim", None), "evil": ("evil", None)}, dict(workspaces[::order]))
    assert found.levels == ([] if held else [["victim"]])
    assert found.left.keys() - {"victim"} == {"evil", "evil/thief"}


@pytest.mark.parametrize(("owner", "left"), [("thief", set()), ("another", {"root/thief"})])
async def test_a_workspace_that_is_not_scheduled_keeps_its_finalizer_if_it_has_chosen_another_s_cluster(owner, left):
    found = await scanned({"chosen": (owner, None)}, {"thief": ("root", {}, None)})
    assert found.left.keys() == left


async def test_a_living_cluster_whose_admin_has_disowned_its_workspace_is_not_taken_for_forced_away():
    clusters = {"team": ("edited", record("team", uid="edited"))}
    found = await scanned(clusters, {"team": ("root", {"cluster": "team"}, record("team", uid="team"))})
    assert (found.levels, found.left.keys()) == ([], {"team", "root/team"})


class RecordingKcp:
    def __init__(self, cluster, workspace):
        self.objects, self.writes = {"cluster": cluster, "c1": workspace}, []

    async def call(self, method, path, document=None, **_):
        name = path.rpartition("/")[2]
        if method != "GET":
            self.writes.append((method, name, document))
            return b'{"metadata": {"resourceVersion": "9"}}'
        if self.objects[name] is None:
            raise BackendError(404, "not found", {"name": name})
        return self.objects[name]


async def writes(*, forced):
    frozen = record(state=State.RETAINED, frozen=True)
    conditions = [{"type": "ContentHeld", "status": "True"}, {"type": "Archived", "status": "False"}]
    metadata = {"name": "c1", "annotations": {"kcp.io/cluster": "root", "vwgate/record": frozen.encode()}}
    metadata |= {
        "finalizers": [*PROTECTED, "vwgate/hold", "example.com/a"],
        "deletionTimestamp": "2020-01-01T00:00:00Z",
    }
    workspace = None if forced else json.dumps({"metadata": metadata, "spec": {"cluster": "c1"}}).encode()
    kcp = RecordingKcp(raw_cluster(copy=frozen, phase="Unavailable", conditions=conditions), workspace)
    assert await _free(ShardScan(kcp), pair(frozen, forced=forced)) == ""
    return kcp.writes


async def test_it_thaws_then_removes_the_copy_and_then_lifts():
    thaw, copy, lift = await writes(forced=False)
    assert thaw[2]["status"] == {"phase": "Ready", "conditions": [{"type": "Archived", "status": "False"}]}
    assert (copy[1], copy[2]["metadata"]["labels"]) == ("cluster", {"vwgate/parent": None})
    assert lift[2]["metadata"]["finalizers"] == [PROTECTED[0], "example.com/a"]
    removed = dict.fromkeys(["vwgate/record", "vwgate/record-signature", "vwgate/status"])
    assert copy[2]["metadata"]["annotations"] == lift[2]["metadata"]["annotations"] == removed


async def test_it_deletes_a_cluster_whose_workspace_was_forced_away():
    steps = [write[:2] for write in await writes(forced=True)]
    assert steps == [("PATCH", "status"), ("DELETE", "cluster"), ("PATCH", "cluster")]
