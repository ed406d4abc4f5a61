import json

import pytest

from proxy.api.core import has_terminating_phase
from proxy.api.kcp import home_cluster
from proxy.api.logicalcluster import held_condition
from proxy.api.tenancy import WorkspaceInfo, parse_workspace
from proxy.deletion.reconciler import Step, next_step
from tests.support.objects import WHEN, A, B, record

BOTH = ["root:a", "root:b"]
CLAIM = {"deleted": False, "phase": "Terminating", "conditions": [held_condition(["root:a"])]}


def workspace(*, protected, deleted):
    return WorkspaceInfo("root", "w", 1, "c1", ("vwgate/hold",) * protected, WHEN if deleted else "")


LIVING = record(terminators=BOTH, deleted=False)
HELD = record(terminators=BOTH, workspace_deleted=WHEN, **CLAIM)
SWEPT = record(terminators=BOTH)


@pytest.mark.parametrize(
    ("protected", "deleted", "cluster", "holders", "step"),
    [
        pytest.param(False, False, LIVING, ["root:a"], Step.PROTECT, id="new"),
        pytest.param(False, False, LIVING, [], None, id="nobody-holds"),
        pytest.param(True, False, LIVING, ["root:a"], None, id="protected"),
        pytest.param(True, False, LIVING, [], Step.LIFT, id="annotation-removed"),
        pytest.param(True, True, LIVING, ["root:a"], Step.BEGIN, id="deleted"),
        pytest.param(True, True, HELD, ["root:a"], None, id="held"),
        pytest.param(True, True, HELD, BOTH, Step.BEGIN, id="another-type-starts-to-hold"),
        pytest.param(True, True, HELD, [], Step.LIFT, id="released"),
        pytest.param(True, True, SWEPT, ["root:a"], Step.LIFT, id="cluster-deleted-directly"),
        pytest.param(True, True, None, [], Step.LIFT, id="cluster-gone"),
        pytest.param(False, True, SWEPT, ["root:a"], Step.MISSED, id="deleted-too-soon"),
        pytest.param(False, True, HELD, ["root:a"], None, id="finalizer-removed-by-hand"),
    ],
)
def test_next_step(protected, deleted, cluster, holders, step):
    assert next_step(workspace(protected=protected, deleted=deleted), cluster, holders) is step


def test_a_held_cluster_is_shown_to_its_holders_only_and_as_deleted():
    assert HELD.audiences == (A,)
    assert json.loads(HELD.shown.raw)["metadata"]["deletionTimestamp"] == WHEN
    assert SWEPT.audiences == (A, B)


def test_a_claim_counts_for_nothing_while_the_workspace_lives():
    assert record(terminators=BOTH, **CLAIM).audiences == ()


def test_the_stored_condition_keeps_its_meaning():
    stored = {"type": "ContentHeld", "message": "Content is kept for: root:a, root:b"}
    assert record(terminators=BOTH, deleted=False, workspace_deleted=WHEN, conditions=[stored]).audiences == (A, B)


def test_a_mount_cannot_claim_a_cluster():
    mount = {"metadata": {"name": "m"}, "spec": {"cluster": "victim", "mount": {}}}
    assert parse_workspace(json.dumps(mount).encode()).cluster == ""


def test_home_cluster_is_kcp_s():
    assert home_cluster("alice") == "v1u4alow0iv9"


@pytest.mark.parametrize(("phases", "supported"), [(["Ready", "Terminating"], True), (["Ready"], False)])
def test_hold_support(phases, supported):
    cluster = {"properties": {"status": {"properties": {"phase": {"enum": phases}}}}}
    assert (
        has_terminating_phase({"components": {"schemas": {"io.kcp.core.v1alpha1.LogicalCluster": cluster}}})
        is supported
    )
