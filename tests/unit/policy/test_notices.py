"""Each row gives the step, the terminators, the Event's reason and whether it is a warning, for each notice."""

import pytest

from proxy.api.records import KCP_FINALIZER, State
from proxy.deletion.policy.notices import notices
from proxy.deletion.policy.steps import (
    CreateWorkspace,
    DeleteCluster,
    DeleteWorkspace,
    UpdateCopy,
    UpdateStatus,
    UpdateWorkspace,
)
from tests.support.facts import (
    NOW,
    PROTECTED,
    A,
    B,
    at,
    cluster,
    facts,
    held,
    living,
    past_retention,
    retained,
    workspace,
)

KCP_S, RELEASED = (KCP_FINALIZER,), past_retention(State.RELEASED)
PROTECT, LIFT, RETAIN = ("protect", (), "", False), ("lift", (), "", False), ("retain", (), "Retained", False)
POSTPONED = retained(retained_until=at(3600))
INACTIVE = cluster(living(), phase="Inactive")


def store(record, finalizers=PROTECTED):
    return UpdateWorkspace(finalizers, record)


def listing(*terminators):
    return UpdateStatus("Terminating", terminators, ())


@pytest.mark.parametrize(
    ("given", "step", "expected"),
    [
        pytest.param(facts(workspace=workspace(finalizers=KCP_S)), store(living()), [PROTECT], id="protected"),
        pytest.param(
            facts(workspace=workspace(finalizers=(), cluster="")),
            store(None),
            [],
            id="protected-before-it-has-a-cluster",
        ),
        pytest.param(facts(), store(living()), [PROTECT], id="and-reported-with-its-first-record"),
        pytest.param(facts(living()), store(living(holders=(A,))), [], id="protected-already"),
        pytest.param(facts(RELEASED), store(RELEASED, KCP_S), [LIFT], id="lifted"),
        pytest.param(facts(living()), store(None, KCP_S), [LIFT], id="lifted-while-living"),
        pytest.param(facts(retained()), store(retained(), ()), [], id="removed-for-an-undelete"),
        pytest.param(facts(living()), store(retained()), [RETAIN], id="retained"),
        pytest.param(
            facts(deleted=True),
            store(retained(problems=("x",))),
            [("retain", (), "Retained", True)],
            id="retained-with-a-problem",
        ),
        pytest.param(
            facts(retained()), store(retained(under_legal_hold=True)), [RETAIN], id="retained-for-another-reason"
        ),
        pytest.param(facts(retained()), store(retained(child_shards=("gamma",))), [], id="retained-as-before"),
        pytest.param(
            facts(retained()), store(POSTPONED), [RETAIN, ("postpone", (), "RetentionPostponed", True)], id="postponed"
        ),
        pytest.param(
            facts(POSTPONED),
            store(retained(retained_until=at(3600), child_shards=("gamma",))),
            [],
            id="postponed-as-before",
        ),
        pytest.param(facts(retained()), store(held()), [("begin", (A,), "ContentHeld", False)], id="held"),
        pytest.param(
            facts(held(), workspace=None),
            UpdateCopy(held(turns={A: NOW, B: NOW})),
            [("begin", (B,), "ContentHeld", False)],
            id="a-turn-with-no-workspace",
        ),
        pytest.param(
            facts(retained()),
            store(held(turns={}, problems=("x",))),
            [("begin", (), "ContentHeld", True)],
            id="held-with-no-turn",
        ),
        pytest.param(facts(held(), cluster=cluster(retained())), UpdateCopy(held()), [], id="copied"),
        pytest.param(
            facts(held(overdue=(B,))),
            store(held(overdue=(A, B))),
            [("overdue", (A,), "TerminatorOverdue", True)],
            id="overdue",
        ),
        pytest.param(
            facts(held(skipped=(B,))),
            store(past_retention(State.RELEASED, skipped=(B, A))),
            [("skip", (A,), "TerminatorSkipped", True)],
            id="skipped",
        ),
        pytest.param(
            facts(held()),
            store(past_retention(State.WAITING_FOR_CHILDREN)),
            [("wait", (), "WaitingForChildren", False)],
            id="waits",
        ),
        pytest.param(
            facts(held()), store(held(state=State.LOST, turns={})), [("missed", (A,), "ContentLost", True)], id="lost"
        ),
        pytest.param(
            facts(living(), cluster=INACTIVE),
            UpdateCopy(retained()),
            [("not-frozen", (), "NotFrozen", True)],
            id="inactive",
        ),
        pytest.param(facts(living(), cluster=INACTIVE), UpdateCopy(held()), [], id="inactive-and-not-to-be-frozen"),
        pytest.param(
            facts(retained(), cluster=cluster(retained(), phase="Inactive")),
            UpdateCopy(POSTPONED),
            [],
            id="inactive-and-reported",
        ),
        pytest.param(
            facts(held(), cluster=cluster(held(), terminators=(B,))),
            listing(B, A),
            [("restore", (A,), "TerminatorRestored", True)],
            id="put-back",
        ),
        pytest.param(
            facts(held(), cluster=cluster(), ancestors=(None, held(inherited_by_children=(A,)))),
            listing(A),
            [],
            id="inherited",
        ),
        pytest.param(
            facts(held(), cluster=cluster(held(), terminators=()), ancestors=(held(inherited_by_children=(A,)),)),
            listing(A),
            [("restore", (A,), "TerminatorRestored", True)],
            id="inherited-and-put-back",
        ),
        pytest.param(
            facts(living()),
            DeleteWorkspace(),
            [("cascade", (), "DeletedWithParent", False)],
            id="deleted-with-its-parent",
        ),
        pytest.param(facts(RELEASED, workspace=None), DeleteCluster(), [LIFT], id="its-cluster-is-deleted"),
        pytest.param(
            facts(workspace=None), CreateWorkspace({}, living()), [("undelete", (), "Undeleted", False)], id="undeleted"
        ),
    ],
)
def test_what_is_told_of_a_step(given, step, expected):
    told = [*notices(given, step)]
    assert [(one.step, one.terminators, one.event_reason, one.warning) for one in told] == expected
    assert all(one.message for one in told)
