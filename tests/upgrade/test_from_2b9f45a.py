"""From release 2b9f45a to this code and back, one replica at a time. `make test-upgrade` runs this."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.kcp import LIFT_DELAY, kubectl_command, ok, run
from tests.support.releases import await_rest, check_out, observed_replica
from tests.support.tenancy import UNIVERSAL, Tenancy, eventually, metric
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

RELEASE = "2b9f45a0099401f0541f75d6dc8ae36aa701fce6"
DELAY = f"--hold-lift-delay={LIFT_DELAY}s"
PROMISES = ("state", "holders", "released", "retention", "retainedUntil", "legalHolds", "frozen")


def ask(via, method, workspace, action, **options):
    """On a busy machine a watch may end late. The replica then doubts its cache, and refuses for a moment."""

    def answer():
        response = via.replica.master.request(method, url, json=options)
        return None if response.status_code == 503 and "is not answering" in response.text else response

    url = f"/vwgate/v1/workspaces/{workspace.cluster}/{action}"
    ok(wait_for(answer, f"an answer to {method} {url}"))


def await_record(workspace, condition, what):
    eventually(lambda: workspace.get() and condition(workspace.record), f"{workspace.name} to be {what}")


def is_frozen(workspace):
    return workspace.get_cluster()["status"]["phase"] == "Unavailable"


class Tenants:
    """A workspace in each state that a replica can leave behind, made through the replica `via`."""

    def __init__(self, world, via):
        tenancy, self.world = world.tenancy, world
        self.org = tenancy.protected(world.retaining)
        self.child = tenancy.protected(world.holding, parent=self.org.cluster)
        self.retained, self.purged, self.frozen = (tenancy.protected(world.retaining) for _ in range(3))
        self.living, self.held, self.half_released, self.sued = (tenancy.protected(world.holding) for _ in range(4))
        ask(via, "POST", self.frozen, "legalholds", reason="case 1", freeze=True)
        ask(via, "POST", self.sued, "legalholds", reason="case 2")
        for workspace in (self.org, self.retained, self.purged, self.held, self.half_released, self.sued):
            workspace.delete()
        self.half_released.release(world.first, via.controller)
        self.held.await_turn(world.first, via.controller)
        await_record(self.sued, lambda record: record.get("underLegalHold"), "under its legal hold")
        frozen = (self.org, self.child, self.retained, self.purged, self.frozen)
        eventually(lambda: all(map(is_frozen, frozen)), "the freezes")
        self.gone = [self.purged, self.held, self.half_released, self.sued]
        self.alive = [self.org, self.child, self.retained, self.frozen, self.living]
        self.all = self.gone + self.alive

    def promises(self):
        for workspace in self.all:
            workspace.assert_intact()
        return [({key: one.record.get(key) for key in PROMISES}, is_frozen(one)) for one in self.all]

    def carry_on(self, via):
        """Every request that an operator or a terminator can make, through the replica `via`."""
        first, second = self.world.first, self.world.second
        for workspace in (self.org, self.retained):
            ask(via, "POST", workspace, "undelete")
        ask(via, "POST", self.purged, "purge")
        ask(via, "POST", self.living, "legalholds", reason="case 3")
        for workspace in (self.frozen, self.sued):
            ask(via, "DELETE", workspace, "legalholds")
        for workspace, holders in (
            (self.held, [first, second]),
            (self.half_released, [second]),
            (self.sued, [first, second]),
        ):
            for holder in holders:
                workspace.assert_held(holder)
                workspace.release(holder, via.controller)

    def await_outcome(self):
        for workspace in self.gone:
            workspace.await_gone()
        for workspace in self.alive:
            eventually(lambda one=workspace: one.get() and not is_frozen(one), f"{workspace.name} to be thawed")

    def assert_outcome(self):
        for workspace in self.alive:
            workspace.assert_intact()
            metadata = workspace.get()["metadata"]
            assert "deletionTimestamp" not in metadata
            assert workspace.get_cluster()["spec"]["owner"]["uid"] == metadata["uid"]
            assert not is_frozen(workspace)
            reasons = [hold["reason"] for hold in workspace.record.get("legalHolds", ())]
            assert reasons == (["case 3"] if workspace is self.living else [])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return check_out(RELEASE, tmp_path_factory.mktemp("released"))


@pytest.fixture(params=["without-policies", "with-the-released-policies"])
def world(request, source, tmp_path):
    """The sandbox's own gateway takes no step."""
    with Sandbox(tmp_path, serve_flags=["--no-holds"]) as box:
        if request.param != "without-policies":
            run(kubectl_command(box, "admin", "/clusters/root", "apply", "-f", source / "deploy/policies.yaml"))
        tenancy = Tenancy(box)
        first, second = tenancy.holder(), tenancy.holder()
        retaining = tenancy.new_type(UNIVERSAL, annotations={"vwgate/retain-for": "1h"})
        yield SimpleNamespace(
            tenancy=tenancy, first=first, second=second, holding=tenancy.new_type(first, second), retaining=retaining
        )


def test_there_and_back(world, source):
    box, running = world.tenancy.box, []

    def rest(*groups):
        await_rest((old, new), [workspace for tenants in groups for workspace in tenants.all])
        for one in running:
            assert metric(one.replica.master, "vwgate_unreadable_objects") == 0
            assert metric(one.replica.master, "vwgate_failing_holds") == 0
        assert new not in running or metric(new.replica.master, "vwgate_unconfirmed_workspaces") == 0

    def run_only(*replicas):
        for one in (one for one in replicas if one not in running):
            one.replica.child.start()
            one.replica.await_ready()
        for one in (one for one in running if one not in replicas):
            one.replica.child.stop()
        running[:] = replicas

    with ExitStack() as stack:
        old = stack.enter_context(observed_replica(box, DELAY, source=source))
        assert "vwgate_paused" not in old.replica.master.get("/metrics").text, "this is not that release"
        for_old, for_new = Tenants(world, old), Tenants(world, old)
        before = for_old.promises(), for_new.promises()

        # Both run. Each takes requests for what the old one began.
        new = stack.enter_context(observed_replica(box, DELAY))
        running += old, new
        rest(for_old, for_new)
        assert (for_old.promises(), for_new.promises()) == before
        for_old.carry_on(old)
        for_new.carry_on(new)
        for_old.await_outcome()
        for_new.await_outcome()
        rest(for_old, for_new)
        for_old.assert_outcome()
        for_new.assert_outcome()

        # Back: the old one alone finishes what the new one began alone.
        run_only(new)
        later = Tenants(world, new)
        before = later.promises()
        run_only(old, new)
        rest(later)
        run_only(old)
        assert later.promises() == before
        later.carry_on(old)
        later.await_outcome()

        # And forward again, over records that the old one has rewritten beside the new one's signatures.
        run_only(old, new)
        rest(for_old, for_new, later)
        for tenants in (for_old, for_new, later):
            tenants.assert_outcome()
        assert [entry for one in (old, new) for entry in one.replica.logs() if entry["level"] == "critical"] == []
