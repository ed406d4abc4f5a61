import asyncio
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
from kubernetes_asyncio.client import ApiException, CoreV1Api

from tests.support.kcp import entry, listed, run, unique, vwgate
from vwgate import Connection, Controller, RetryAfter, UserError
from vwgate.sandbox.admin import wait_for


def new_controller(box, server=None, user="shard-admin", **options):
    return Controller(Connection(kubeconfig=box.kubeconfig(user, server)), **{"backoff": 0.05} | options)


@asynccontextmanager
async def running(controller):
    stop, before = asyncio.Event(), asyncio.all_tasks()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(controller.serve(stop))
        try:
            yield
        finally:
            stop.set()
    assert asyncio.all_tasks() <= before, "a task was left behind"


async def until(condition, what):
    return await asyncio.to_thread(wait_for, condition, what)


async def test_a_failure_a_timeout_and_not_yet_are_retried_and_release_nothing(box, shard):
    a, keeper, waited, starts = entry(), entry(), [], []
    cluster = shard.terminating(a, keeper)
    controller = new_controller(box, f"{box.gateway}/clusters/root", timeout=0.3)

    @controller.terminator(a)
    async def handle(workspace, api):
        waited.append((workspace.cluster, workspace.object["status"]["terminators"], api.configuration.host))
        starts.append(time.monotonic())
        if len(waited) == 1:
            raise RuntimeError("the first run fails")
        if len(waited) == 2:
            await asyncio.Event().wait()
        if len(waited) == 3:
            raise RetryAfter(0.1)
        if len(waited) == 4:
            refusal = ApiException(429, "Too Many Requests")
            refusal.headers = {"Retry-After": "1"}
            raise refusal

    async with running(controller):
        await until(lambda: shard.get(cluster)["status"]["terminators"] == [keeper], "the release")
    assert waited == [(cluster, [a, keeper], f"{box.virtual_url(a)}/clusters/{cluster}")] * 5
    assert starts[4] - starts[3] >= 1


async def test_concurrency_is_bounded_and_a_workspace_has_one_run_at_a_time(box, master, shard):
    a, active, peaks, runs = entry(), Counter(), [], Counter()
    clusters = [shard.terminating(a) for _ in range(6)]
    controller = new_controller(box, concurrency=2)

    @controller.terminator(a)
    async def handle(workspace, _api):
        active[workspace.cluster] += 1
        runs[workspace.cluster] += 1
        peaks.append((active.total(), active[workspace.cluster]))
        for count in range(3):  # each of these is an event for the same workspace
            await asyncio.to_thread(shard.label, workspace.cluster, touched=str(count))
        active[workspace.cluster] -= 1

    async with running(controller):
        await until(lambda: not listed(master, a), "all releases")
    assert (max(peaks), runs) == ((2, 1), Counter(clusters))


async def test_it_goes_on_after_the_gateway_restarts(box, shard, replica):
    a, seen = entry(), []
    controller = new_controller(box, replica.url)

    @controller.terminator(a)
    async def handle(workspace, _api):
        seen.append(workspace.cluster)

    async with running(controller):
        first = await asyncio.to_thread(shard.terminating, a, entry())
        await until(lambda: a not in shard.get(first)["status"]["terminators"], "the first release")
        replica.child.stop()
        second = await asyncio.to_thread(shard.terminating, a)
        replica.child.start()
        await until(lambda: second in seen, "the one that was deleted meanwhile")
    assert seen == [first, second]


async def test_an_initializer_reaches_the_content_at_the_backend_s_own_endpoint_or_the_gateway_s(box, new_type):
    both, name, seen = new_type(initializer=True), unique(), []
    box.admin.grant("user-1", both, initializer=True)
    cluster = box.admin.create_workspace(name, both)
    # Real kcp serves its own virtual workspaces at the shard's URL. The stand-in has none.
    controller = new_controller(box, box.shards[0] if box.kcp else None, "user-1")

    @controller.initializer(both)
    async def set_up(workspace, api):
        seen.append((await CoreV1Api(api).create_namespace({"metadata": {"name": "made"}})).metadata.name)

    @controller.terminator(both)
    async def tear_down(workspace, _api):
        seen.append((workspace.cluster, workspace.path, workspace.deletion_timestamp.tzname()))

    async with running(controller):
        await until(lambda: box.admin.workspace(name)["status"]["phase"] == "Ready", "Ready")
        box.admin.delete_workspace(name)
        await asyncio.to_thread(box.admin.wait_until_gone, name)
    assert seen == ["made", (cluster, f"root:{name}", "UTC")]


async def test_mistakes_are_named(box):
    controller = new_controller(box, user="user-2")
    with pytest.raises(UserError, match="<cluster>:<type>"):
        controller.terminator("archive")
    with pytest.raises(TypeError, match="async def"):
        controller.terminator(entry())(print)
    controller.terminator(entry())(until)
    with pytest.raises(UserError, match='grant verb "terminate"'):
        await controller.serve(once=True)


def test_run_gives_a_command_its_workspace_and_exit_0_releases(box, master, shard, tmp_path):
    a, path = entry(), "root:$(touch pwned); `x` 'y\n"
    cluster = shard.terminating(a)
    shard.patch(cluster, {"metadata": {"annotations": {"kcp.io/path": path}}})
    kubeconfig = box.kubeconfig("shard-admin")
    assert "exited with 1" in vwgate(kubeconfig, "run", "--once", a, "--", "false", code=1)
    assert listed(master, a) == {cluster}

    script = 'printf %s "$VWGATE_PATH" > "$VWGATE_CLUSTER"; ls -l "$KUBECONFIG"; grep server: "$KUBECONFIG"'
    listing, server = vwgate(kubeconfig, "run", "--once", a, "--", "sh", "-c", script, cwd=tmp_path).splitlines()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {cluster: path}
    assert server.split() == ["server:", f"{box.virtual_url(a)}/clusters/{cluster}"]
    assert listing.startswith("-rw-------")
    assert not Path(listing.split()[-1]).parent.exists()
    assert listed(master, a) == set()


def test_run_releases_a_workspace_whose_path_is_too_long_for_a_variable(box, master, shard):
    a = entry()
    shard.patch(shard.terminating(a), {"metadata": {"annotations": {"kcp.io/path": "x" * 140_000}}})
    printed = vwgate(box.kubeconfig("shard-admin"), "run", "--once", a, "--", "printenv", "VWGATE_PATH")
    assert (printed, listed(master, a)) == ("x" * 4093 + "...\n", set())


def test_run_ends_a_command_that_times_out_with_all_that_it_started(box, shard, tmp_path):
    a = entry()
    shard.terminating(a)
    command = ("sh", "-c", "sleep 100 & echo $! > pid; wait")
    assert "timed out" in vwgate(
        box.kubeconfig("shard-admin"), "run", "--once", "--timeout=500ms", a, "--", *command, cwd=tmp_path, code=1
    )
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_sigterm_lets_a_run_finish_and_release(box, master, shard, tmp_path):
    a = entry()
    shard.terminating(a)
    script = "touch started; while [ ! -e go ]; do sleep 0.05; done"
    command = [sys.executable, "-m", "vwgate", "run", a, "--", "sh", "-c", script]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | {"KUBECONFIG": str(box.kubeconfig("shard-admin"))}
    ) as process:
        wait_for((tmp_path / "started").exists, "the run")
        process.send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        assert process.wait(30) == 0
    assert listed(master, a) == set()


def test_a_missing_program_is_refused_at_once(box):
    assert "not a program" in run([sys.executable, "-m", "vwgate", "run", entry(), "--", "no-such-program"], code=1)
