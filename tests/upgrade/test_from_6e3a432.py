"""A replica of release 6e3a432, which keeps no records, beside a new one. `make test-upgrade` runs this."""

import re
from types import SimpleNamespace

import pytest

from tests.support.kcp import LIFT_DELAY, run
from tests.support.releases import MAX_WRITES, ROOT, await_rest, check_out, observed_replica, writes
from tests.support.side_by_side import run_marked_tests, side_by_side
from tests.support.tenancy import DELETION, HOLD, KCPS, RECORD, UNIVERSAL, Tenancy, eventually
from vwgate.sandbox import Sandbox

RELEASE = "6e3a43261de7ee3410555d0e8a87063b272b54c7"


@pytest.fixture(scope="module")
def tenancy(tmp_path_factory):
    """The sandbox's own gateway takes no step. It serves the terminators as a new replica does."""
    with Sandbox(tmp_path_factory.mktemp("upgrade"), serve_flags=["--no-holds"]) as box:
        yield Tenancy(box)


@pytest.fixture(scope="module")
def old(tenancy, tmp_path_factory):
    with observed_replica(tenancy.box, source=check_out(RELEASE, tmp_path_factory.mktemp("released"))) as old:
        metrics = old.replica.master.get("/metrics").text
        assert "vwgate_hold_steps" in metrics
        assert "vwgate_content_lost" not in metrics, "this is not that release"
        yield old


@pytest.fixture(scope="module")
def begun(tenancy, old):
    """What the old replica did while it ran alone."""
    first, second = tenancy.holder(), tenancy.holder()
    both = tenancy.new_type(first, second)
    living, held, half = workspaces = [tenancy.create(both).fill() for _ in range(3)]
    eventually(lambda: all(workspace.finalizers == {KCPS, HOLD} for workspace in workspaces), "the finalizers")
    for workspace in (held, half):
        workspace.delete()
        workspace.await_turn(second, old.controller)
    half.release(first, old.controller)
    return SimpleNamespace(first=first, second=second, living=living, held=held, half=half)


@pytest.fixture(scope="module")
def replicas(tenancy, old, begun):
    with observed_replica(tenancy.box, f"--hold-lift-delay={LIFT_DELAY}s") as new:
        yield Replicas(old, new)


@pytest.fixture(scope="module")
def outcomes(request):
    return run_marked_tests(request)


class Replicas:
    def __init__(self, old, new):
        self.old, self.new = old, new

    def come_to_rest(self, *workspaces):
        eventually(lambda: all(writes(one, self.new)[0] for one in workspaces), "the new replica's first write")
        await_rest((self.old, self.new), workspaces)

    def finish(self, workspace, *holders):
        self.come_to_rest(workspace)
        for holder in holders[:-1]:
            workspace.assert_held(holder)
            workspace.release(holder)
            self.come_to_rest(workspace)
        workspace.finish(*holders[-1:])
        assert 0 < sum(writes(workspace, self.old, self.new)) <= MAX_WRITES
        losses = [entry for entry in self.new.replica.logs() if entry["level"] == "critical"]
        assert workspace.cluster not in str(losses)


@side_by_side
def test_a_workspace_that_the_old_one_protected(replicas, begun):
    begun.living.await_protection()
    replicas.come_to_rest(begun.living)
    begun.living.delete()
    replicas.finish(begun.living, begun.first, begun.second)


@side_by_side
def test_a_hold_that_the_old_one_began(replicas, begun):
    replicas.finish(begun.held, begun.first, begun.second)


@side_by_side
def test_a_hold_that_was_half_released_at_the_old_one(replicas, begun):
    replicas.finish(begun.half, begun.second)


@side_by_side
def test_a_new_workspace_is_shown_by_both(tenancy, replicas):
    first, second = tenancy.holder(), tenancy.holder()
    workspace = tenancy.protected(tenancy.new_type(first, second))
    workspace.delete()
    workspace.await_turn(first, replicas.old.controller)
    replicas.finish(workspace, first, second)


@side_by_side
def test_a_release_at_the_old_one_has_to_be_made_again_at_a_new_one(tenancy, replicas):
    workspace = tenancy.held(holder := tenancy.holder())
    workspace.release(holder, replicas.old.controller)
    replicas.finish(workspace, holder)


@side_by_side
def test_a_misspelt_annotation_by_which_the_old_one_would_lift(tenancy, replicas):
    holder = tenancy.holder()
    living, held = tenancy.protected(holder), tenancy.held(holder)
    tenancy.annotate(holder, "True")
    replicas.come_to_rest(living, held)
    living.delete()
    for workspace in (held, living):
        replicas.finish(workspace, holder)
    tenancy.annotate(holder, "true")  # or vwgate doctor would fail in the last test


@side_by_side
def test_stages_that_the_old_one_does_not_know(tenancy, replicas):
    first, second = tenancy.holder(), tenancy.holder(annotations={"vwgate/stage": "10"})
    workspace = tenancy.protected(tenancy.new_type(second, first))
    workspace.delete()
    replicas.finish(workspace, first, second)


@side_by_side
def test_a_retention_that_the_old_one_does_not_know(tenancy, replicas):
    workspace = tenancy.protected(tenancy.holder(annotations={"vwgate/retain-for": "1h"}))
    workspace.delete()
    eventually(lambda: workspace.condition == ("True", "Retained"), "the retention")
    replicas.come_to_rest(workspace)
    assert workspace.get_cluster()["status"]["phase"] == "Unavailable"
    workspace.assert_intact()


@side_by_side
def test_an_org_with_the_type_that_the_old_one_would_let_go(tenancy, replicas):
    org = tenancy.protected(tenancy.new_type(of_org := tenancy.holder(), UNIVERSAL))
    holder = tenancy.holder(inside=org.cluster)
    child = tenancy.protected(holder, parent=org.cluster)
    org.delete()
    org.release(of_org)
    replicas.come_to_rest(org, child)
    org.assert_intact()
    replicas.finish(child, holder)
    replicas.finish(org)


def follow(box, heading):
    """Runs the sh blocks of one section of the page on upgrading, and returns what they print."""
    section = (ROOT / "docs/install/upgrading.md").read_text().partition(f"# {heading}\n")[2].partition("\n##")[0]
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", section))
    env = {"KUBECONFIG": box.admin_kubeconfig, "KUBECACHEDIR": box.directory / "cache"}
    return run(["bash", "-euo", "pipefail", "-c", script], cwd=ROOT, env=env, input="y\n")


def test_the_page_upgrades_uninstalls_and_goes_back(tenancy, replicas):
    """It stops the replicas, so it comes last."""
    box, holder, old, new = tenancy.box, tenancy.holder(), replicas.old.replica, replicas.new.replica
    new.child.stop()
    living, held = workspaces = [tenancy.create(holder).fill() for _ in range(2)]
    eventually(lambda: all(HOLD in workspace.finalizers for workspace in workspaces), "the old replica's finalizers")
    held.delete()
    held.await_turn(holder, replicas.old.controller)

    new.child.start()
    new.await_ready()
    old.child.stop()
    living.await_protection()
    held.await_turn(holder)
    printed = follow(box, "After the upgrade")
    assert "ok policies this release's admission policies are installed" in " ".join(printed.split())
    assert f"root:{held.name}" in printed
    held.assert_held(holder)

    assert f"root:{held.name}" in follow(box, "While the gateway runs")
    new.child.stop()
    assert "Removed the finalizer" in follow(box, "After the gateway has stopped")
    held.release(holder)
    held.await_gone()
    living.assert_intact()
    assert not living.finalizers & {HOLD, DELETION}
    assert RECORD not in living.get()["metadata"]["annotations"] | living.get_cluster()["metadata"]["annotations"]

    old.child.start()
    old.await_ready()
    eventually(lambda: HOLD in living.finalizers, "the old replica's finalizer")
    living.delete()
    living.await_turn(holder, replicas.old.controller)
    living.assert_intact()
    living.release(holder, replicas.old.controller)
    living.await_gone()
