import json

import pytest

from proxy.api.records import LegalHold, State
from proxy.client.backend import BackendError
from tests.support.subjects import PROTECTED, THEN, raw_cluster, record, subject
from vwgate.ops.shard_scan import ShardScan
from vwgate.ops.unhold import _free
from vwgate.ops.unhold_plan import plan_unhold

PARENTS = {"org": "root", "team": "org", "app": "team", "other": "org"}
LEGAL = {"legal_holds": (LegalHold("case 7", "pat", THEN),)}


def plan(team, deleted=()):
    subjects = {
        key: subject(record(key, parent), key=key, parent=parent, deleted=key in deleted)
        for key, parent in PARENTS.items()
    }
    subjects["team"] = subject(key="team", parent="org", deleted="team" in deleted, **team)
    return plan_unhold(subjects, subjects.keys(), {key: key for key in subjects})


def test_children_go_before_parents_and_those_below_a_deleted_one_are_counted():
    found = plan({"stored": record("team", "org")}, deleted=["team"])
    assert found == ([["app"], ["other", "team"], ["org"]], {"team", "app"}, {})


@pytest.mark.parametrize(
    ("team", "why"),
    [
        pytest.param({"stored": record("team", "org", **LEGAL)}, "legal hold", id="legal-hold"),
        pytest.param({"copy": record("team", "org", **LEGAL)}, "legal hold", id="record-wiped"),
        pytest.param({"stored": record("team", "org", **LEGAL), "forced": True}, "legal hold", id="forced-away"),
        pytest.param({"stored": record("team", "org", state=State.UNDELETING)}, "undeleted", id="mid-undelete"),
        pytest.param({"stored": "{"}, "cannot be read", id="unreadable"),
    ],
)
def test_it_spares_the_workspace_its_ancestors_and_its_descendants(team, why):
    found = plan(team)
    assert (found.levels, found.left.keys()) == ([["other"]], {"org", "team", "app"})
    assert all(why in text for text in found.left.values())


@pytest.mark.parametrize("copy", ["{", record("team", "org", **LEGAL)], ids=["damaged", "forged"])
def test_a_tenant_s_copy_does_not_stop_it(copy):
    assert plan({"stored": record("team", "org"), "copy": copy}).left == {}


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
    assert await _free(ShardScan(kcp), subject(frozen, forced=forced)) == ""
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
