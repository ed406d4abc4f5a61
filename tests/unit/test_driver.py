"""The kit's driver and controller, against a virtual endpoint in memory and on virtual time."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from structlog.testing import capture_logs

from proxy.api.history import Archive
from proxy.client.backend import BackendError
from proxy.client.backoff import Backoff
from routing.lifecycle import INITIALIZING, TERMINATING, Audience
from tests.support.clock import elapsed, on_virtual_time, settle
from tests.support.wire import DEEP, CollectionServer
from vwgate import Connection, Controller, RetryAfter, UserError, Workspace
from vwgate.endpoint import Endpoint
from vwgate.kit.driver import Driver
from vwgate.kit.gateway_url import ChosenURL

ENTRY = "root:archive"


class VirtualEndpoint(CollectionServer):
    """A cluster is in the collection while it waits."""

    def __init__(self, *waiting):
        super().__init__()
        self.released = []
        for cluster in waiting:
            self.wait(cluster)

    def wait(self, cluster, path="root:team", uid="first", **fields):
        metadata = {
            "uid": f"{cluster}-{uid}",
            "deletionTimestamp": "2026-01-02T03:04:05Z",
            "annotations": {"kcp.io/cluster": cluster, "kcp.io/path": path},
        }
        status = {"phase": "Initializing", "terminators": [ENTRY], "initializers": [ENTRY]}
        self.put(cluster, metadata=metadata, status=status, **fields)

    async def other(self, exchange):
        cluster = exchange.path.split("/")[5]
        current = self.objects.get(cluster)
        if current is None:
            exchange.refuse(404)
        elif exchange.method == "GET":
            exchange.reply(200, current)
        elif json.loads(exchange.body)["metadata"]["resourceVersion"] != current["metadata"]["resourceVersion"]:
            exchange.refuse(409)
        else:
            self.released.append(cluster)
            self.delete(cluster)
            exchange.reply(200, current)

    def refuse_writes(self, code, times, retry_after=None):
        def fault(exchange):
            refused = exchange.method == "PATCH" and len(self.writes()) <= times
            if refused:
                exchange.refuse(code, retry_after)
            return refused

        self.fault = fault

    def writes(self):
        return [request.time for request in self.requests if request.method == "PATCH"]


class Script:
    """A job that takes these steps, one for each run, and succeeds after them. A step is an error or a function."""

    def __init__(self, *steps):
        self.steps, self.starts, self.workspaces = list(steps), [], []

    async def __call__(self, workspace):
        self.starts.append(elapsed())
        self.workspaces.append(workspace)
        if self.steps:
            step = self.steps.pop(0)
            if isinstance(step, BaseException):
                raise step
            await step()

    def gaps(self):
        return [later - earlier for earlier, later in pairwise(self.starts)]


def new_driver(server, job, lifecycle=TERMINATING, slots=None, stop=None):
    return Driver(
        Endpoint(server.backend, Audience(lifecycle, ENTRY)),
        job,
        base_url="https://gateway",
        timeout=100,
        backoff=Backoff(1, 60),
        slots=slots or asyncio.Semaphore(2),
        stop=stop or asyncio.Event(),
    )


@asynccontextmanager
async def driving(server, job, **options):
    stop = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(new_driver(server, job, stop=stop, **options).run())
        await settle()
        yield
        stop.set()


@pytest.fixture(autouse=True)
def logs():
    with capture_logs() as entries:
        yield entries


def events(logs):
    return [entry["event"] for entry in logs if "cluster" in entry]


@pytest.mark.parametrize(
    ("lifecycle", "deleted"),
    [
        pytest.param(TERMINATING, datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), id="terminator"),
        pytest.param(INITIALIZING, None, id="initializer"),
    ],
)
@on_virtual_time
async def test_a_workspace_is_run_once_and_released(lifecycle, deleted):
    server, job = VirtualEndpoint("a"), Script()
    async with driving(server, job, lifecycle=lifecycle):
        await asyncio.sleep(600)
    (workspace,) = job.workspaces
    assert (workspace.cluster, workspace.path, workspace.deletion_timestamp) == ("a", "root:team", deleted)
    assert server.released == ["a"]
    assert [request.query for request in server.requests if request.time > 0 and "watch" not in request.query] == []


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        pytest.param(Archive("s3://b/a&c", "0" * 64), f"archive s3://b/a&c sha256:{'0' * 64}", id="the-archiver"),
        pytest.param("a secret", None, id="text"),
        pytest.param(("s3://b/a", "0" * 64), None, id="a-pair"),
    ],
)
@on_virtual_time
async def test_only_an_archive_becomes_the_reason_also_of_a_repeated_release(result, reason):
    server, results = VirtualEndpoint("a"), [result]
    server.refuse_writes(500, times=1)

    async def job(_workspace):
        return results.pop()

    async with driving(server, job):
        await asyncio.sleep(600)
    assert [request.query.get("reason") for request in server.requests if request.method == "PATCH"] == [reason] * 2


def test_a_workspace_can_be_made_without_a_deletion_time():
    assert Workspace(cluster="a", path="root:a", object={}, server="").deletion_timestamp is None


async def await_a_cancelled_future():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def cancel_own_task_and_return():
    asyncio.current_task().cancel()


async def cancel_own_task_and_wait():
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


async def exit_the_program():
    sys.exit(3)


async def ignore_the_timeout():
    try:
        await asyncio.sleep(1000)
    except asyncio.CancelledError:
        return


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    ("step", "logged"),
    [
        pytest.param(RuntimeError("no"), "RuntimeError: no", id="an-error"),
        pytest.param(TimeoutError(), "TimeoutError", id="a-timeout-of-its-own"),
        pytest.param(asyncio.CancelledError(), "CancelledError", id="raises-cancelled"),
        pytest.param(await_a_cancelled_future, "CancelledError", id="awaits-something-cancelled"),
        pytest.param(cancel_own_task_and_wait, "CancelledError", id="cancels-itself"),
        pytest.param(cancel_own_task_and_return, "was cancelled", id="cancels-itself-and-returns"),
        pytest.param(BaseExceptionGroup("g", [asyncio.CancelledError()]), "BaseExceptionGroup", id="a-base-group"),
        pytest.param(ExceptionGroup("g", [RetryAfter(500), OSError()]), "ExceptionGroup", id="not-yet-and-an-error"),
        pytest.param(GeneratorExit(), "GeneratorExit", id="generator-exit"),
        pytest.param(exit_the_program, "SystemExit: 3", id="sys-exit"),
        pytest.param(UnprintableError(), "UnprintableError", id="unprintable"),
        pytest.param(lambda: asyncio.sleep(1000), "timed out after 100 s", id="times-out"),
        pytest.param(ignore_the_timeout, "timed out after 100 s", id="returns-when-it-times-out"),
    ],
)
@on_virtual_time
async def test_any_failure_is_logged_and_retried(step, logged, logs):
    server, job = VirtualEndpoint("a"), Script(step)
    async with driving(server, job):
        await asyncio.sleep(200)
    assert (len(job.starts), events(logs)) == (2, ["failed; nothing was released", "released"])
    assert logged in logs[1]["error"]


@pytest.mark.parametrize("leaves", [pytest.param(False, id="edits"), pytest.param(True, id="leaves-and-returns")])
@on_virtual_time
async def test_the_backoff_doubles_and_no_event_cuts_it_short(leaves):
    server = VirtualEndpoint("a")

    async def disturb():
        if leaves:
            server.delete("a")
        server.wait("a")
        await asyncio.sleep(0.01)

    async def fail():
        await disturb()
        raise RuntimeError

    job = Script(*[fail] * 8)
    async with driving(server, job):
        while len(job.starts) < 8:
            await asyncio.sleep(0.3)
            await disturb()
    for gap, longest in zip(job.gaps(), (1, 2, 4, 8, 16, 32, 60), strict=True):
        assert 0.8 * longest <= gap <= longest + 0.02


@pytest.mark.parametrize(
    ("not_yet", "seconds"),
    [
        pytest.param(RetryAfter(300, "the export runs"), 300, id="longer-than-any-backoff"),
        pytest.param(RetryAfter(0), 0.1, id="zero"),
        pytest.param(ExceptionGroup("", [RetryAfter(5), RetryAfter(7)]), 7, id="from-a-task-group"),
    ],
)
@on_virtual_time
async def test_not_yet_is_no_failure(not_yet, seconds, logs):
    server, job = VirtualEndpoint("a"), Script(*[not_yet] * 4, RuntimeError())
    async with driving(server, job):
        await asyncio.sleep(2000)
    assert job.gaps()[:4] == pytest.approx([seconds] * 4)
    assert job.gaps()[4] <= 1, "the backoff has not grown"
    assert [(entry["log_level"], "exception" in entry) for entry in logs[1:5]] == [("info", False)] * 4
    assert server.writes() == job.starts[-1:]


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_not_yet_needs_a_time(seconds):
    with pytest.raises(ValueError, match="finite"):
        RetryAfter(seconds)


@pytest.mark.parametrize(
    ("step", "released"),
    [
        pytest.param(lambda: asyncio.sleep(1), ["a", "b"], id="all-succeed"),
        pytest.param(RuntimeError(), ["b"], id="a-failure"),
        pytest.param(asyncio.CancelledError(), ["b"], id="cancelled"),
        pytest.param(RetryAfter(1), ["b"], id="not-yet"),
    ],
)
@on_virtual_time
async def test_once(step, released):
    server, job = VirtualEndpoint("a", "b"), Script(step)
    assert await new_driver(server, job).once() is (len(released) == 2)
    assert (sorted(server.released), len(job.starts)) == (released, 2)


@on_virtual_time
async def test_drivers_share_their_slots_and_take_turns():
    server, slots = VirtualEndpoint(*"abcdef"), asyncio.Semaphore(1)

    async def fail_slowly():
        await asyncio.sleep(10)
        raise RuntimeError

    first, second = Script(*[fail_slowly] * 9), Script(*[fail_slowly] * 9)
    async with driving(server, first, slots=slots), driving(server, second, lifecycle=INITIALIZING, slots=slots):
        await asyncio.sleep(55)
    assert sorted(first.starts + second.starts) == [0, 10, 20, 30, 40, 50]
    assert len(second.starts) >= 2


@on_virtual_time
async def test_after_a_stop_a_run_finishes_and_no_other_starts():
    server, job = VirtualEndpoint("a", "b"), Script(lambda: asyncio.sleep(10))
    async with driving(server, job, slots=asyncio.Semaphore(1)):
        await asyncio.sleep(1)
    assert (server.released, len(job.starts), elapsed()) == (["a"], 1, 10)


@on_virtual_time
async def test_cancelling_the_driver_ends_the_run_and_releases_nothing(logs):
    server = VirtualEndpoint("a")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(new_driver(server, Script(ignore_the_timeout)).run(), 5)
    assert (server.released, events(logs), elapsed()) == ([], [], 5)


@pytest.mark.parametrize(
    ("code", "retry_after", "least_gaps"),
    [
        pytest.param(409, None, [0.016, 0.032, 0.064, 0.128], id="conflicts"),
        pytest.param(409, 10, [10] * 4, id="conflicts-with-retry-after"),
        pytest.param(429, 10, [10] * 4, id="429"),
        pytest.param(500, None, [0.8, 1.6, 3.2, 6.4], id="500"),
    ],
)
@on_virtual_time
async def test_a_refused_release_backs_off_and_does_not_repeat_the_job(code, retry_after, least_gaps):
    server, job = VirtualEndpoint("a"), Script()
    server.refuse_writes(code, 4, retry_after)
    async with driving(server, job):
        await asyncio.sleep(100)
    assert (server.released, len(job.starts)) == (["a"], 1)
    for (earlier, later), least in zip(pairwise(server.writes()), least_gaps, strict=True):
        assert later - earlier >= least


@pytest.mark.parametrize("code", [404, 409])
@on_virtual_time
async def test_a_release_gives_up_in_the_end(code):
    server = VirtualEndpoint("a")
    server.refuse_writes(code, 1000)
    with pytest.raises(BackendError, match=str(code)):
        await Endpoint(server.backend, Audience(TERMINATING, ENTRY)).release("a")
    assert len(server.writes()) == 12


@pytest.mark.parametrize("watch_sees_it", [pytest.param(True, id="seen"), pytest.param(False, id="unseen")])
@pytest.mark.parametrize(
    ("returns_after", "expected"),
    [
        pytest.param(None, [], id="for-good"),
        pytest.param(10.5, ["a"], id="back-just-after-the-run"),
        pytest.param(30, ["a"], id="back-later"),
    ],
)
@on_virtual_time
async def test_a_workspace_that_stops_waiting_during_its_run(returns_after, expected, watch_sees_it, logs):
    server, job = VirtualEndpoint("a"), Script(lambda: asyncio.sleep(10))
    async with driving(server, job):
        if not watch_sees_it:
            server.watches.clear()
        server.delete("a")
        if returns_after:
            await asyncio.sleep(returns_after)
            server.wait("a")
        await asyncio.sleep(200)
    assert (server.released, events(logs).count("released")) == (expected, len(expected))
    assert len(job.starts) == 1 + len(expected)


@pytest.mark.parametrize(
    ("uid", "watch_sees_it"),
    [pytest.param("first", True, id="its-entry-is-put-back"), pytest.param("second", False, id="a-namesake")],
)
@on_virtual_time
async def test_a_run_that_began_before_a_workspace_came_back_does_not_release_it(uid, watch_sees_it):
    server, job = VirtualEndpoint("a"), Script(lambda: asyncio.sleep(10))
    async with driving(server, job):
        if not watch_sees_it:
            server.watches.clear()
        server.delete("a")
        server.wait("a", uid=uid)
        await asyncio.sleep(30)
    assert (len(job.starts), server.writes()) == (2, job.starts[1:])


@pytest.mark.parametrize("seconds", [0, 0.5, 30])
@on_virtual_time
async def test_a_workspace_that_waits_again_after_its_release_is_run_again(seconds):
    server, job = VirtualEndpoint("a"), Script()
    async with driving(server, job):
        await asyncio.sleep(seconds)
        server.wait("a")
        await asyncio.sleep(1.1)
    assert (server.released, len(job.starts)) == (["a", "a"], 2)


@pytest.mark.parametrize(
    ("code", "lasts", "fatal"),
    [
        pytest.param(403, 60, True, id="forbidden"),
        pytest.param(401, 60, True, id="unauthorized"),
        pytest.param(404, 60, True, id="no-such-endpoint"),
        pytest.param(403, 5, False, id="a-grant-that-is-new"),
        pytest.param(503, 60, False, id="an-outage"),
    ],
)
@on_virtual_time
async def test_a_refusal_at_the_start(code, lasts, fatal):
    server, errors = VirtualEndpoint("a"), ()
    server.fault = lambda exchange: elapsed() < lasts and (exchange.refuse(code) or True)
    try:
        async with driving(server, Script()):
            await asyncio.sleep(65)
    except* UserError as group:
        errors = group.exceptions
    assert (len(errors), server.released, elapsed() < 9) == ((1, [], True) if fatal else (0, ["a"], False))


@on_virtual_time
async def test_a_later_refusal_is_waited_out():
    server = VirtualEndpoint()
    async with driving(server, Script()):
        server.fault = lambda exchange: elapsed() < 600 and (exchange.refuse(403) or True)
        await asyncio.sleep(100)
        server.wait("a")
        await asyncio.sleep(503)
    assert server.released == ["a"]


@pytest.mark.parametrize("how", ["once", "listed", "watched"])
@pytest.mark.parametrize(
    "oddity", [pytest.param({"path": "x" * 140_000}, id="140-KB-path"), pytest.param({"spec": DEEP}, id="10,000-deep")]
)
@on_virtual_time
async def test_an_odd_cluster_is_released_and_the_log_stays_short(oddity, how, logs):
    server, job = VirtualEndpoint(), Script()
    if how != "watched":
        server.wait("a", **oddity)
    if how == "once":
        await new_driver(server, job).once()
    else:
        async with driving(server, job):
            if how == "watched":
                server.wait("a", **oddity)
            await settle()
    assert server.released == ["a"]
    assert len(job.workspaces[0].path) <= 4096
    assert len(str(logs)) < 2000


@pytest.fixture
def controller(monkeypatch, tmp_path):
    async def stay(*_):
        return ChosenURL("https://kcp.invalid")

    for name in ("find_gateway", "await_gateway"):
        monkeypatch.setattr(f"vwgate.kit.controller.{name}", stay)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("NO_PROXY", "*")
    return Controller(Connection(server="https://kcp.invalid", token="secret"), grace=25)


@pytest.mark.parametrize(
    ("takes", "released"), [pytest.param(20, ["a"], id="within-the-grace"), pytest.param(500, [], id="past-the-grace")]
)
@on_virtual_time
async def test_a_stopped_controller_waits_for_its_runs(controller, takes, released):
    server, stop = VirtualEndpoint("a"), asyncio.Event()

    @controller.terminator(ENTRY)
    async def handle(_workspace, _api):
        stop.set()
        await asyncio.sleep(takes)

    await controller.serve(stop)
    assert (server.released, elapsed()) == (released, pytest.approx(min(takes, 25), abs=0.5))


@on_virtual_time
async def test_a_handler_s_traceback_is_logged_as_text_which_has_no_locals(controller):
    VirtualEndpoint("a")

    @controller.terminator(ENTRY)
    async def handle(_workspace, api):
        raise KeyError(len(api.configuration.api_key))

    with capture_logs() as logs, pytest.raises(UserError, match="not released"):
        await controller.serve(once=True)
    [entry] = logs
    assert "in handle" in entry["exception"]
    assert "exc_info" not in entry
    assert "secret" not in str(entry)


@on_virtual_time
async def test_a_type_s_path_is_looked_up_through_an_outage_and_may_not_hide_a_second_handler(controller):
    server = VirtualEndpoint()

    def look_up(exchange):
        if elapsed() < 30:
            exchange.refuse(429, retry_after=20)
        else:
            exchange.reply(200, {"metadata": {"annotations": {"kcp.io/cluster": "abc"}}})
        return True

    server.fault = look_up
    for name in ("root:org:archive", "abc:archive"):
        controller.terminator(name)(exit_the_program)
    with pytest.raises(UserError, match='"abc:archive" has two handlers'):
        await controller.serve()
    assert len(server.requests) == 3
