"""A command under `vwgate run` leaves nothing behind. These tests start real processes, and need no server."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from vwgate import Connection, UserError, Workspace
from vwgate.kit.subprocess_handler import run_command

# Each child notes its ID once it is set up, and ends by itself if a test fails.
CHILD = "sh -c 'echo $$ > pid; exec sleep 30' &"
DAEMON = "setsid " + CHILD
STUBBORN = """sh -c 'trap "" TERM; echo $$ > pid; exec sleep 30' &"""
THEN = 'while [ ! -s pid ]; do sleep 0.01; done; echo "$KUBECONFIG" > noted; mv noted kubeconfig;'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))


def run(*command):
    workspace = Workspace(cluster="a", path="root:é", object={}, server="https://gateway.invalid/clusters/a")
    return run_command(command, Connection(server="https://gateway.invalid", token="secret"), workspace)


def leftovers():
    child, folder = int(Path("pid").read_text()), Path(Path("kubeconfig").read_text().strip()).parent
    return [name for name, left in [("child", psutil.pid_exists(child)), ("kubeconfig", folder.exists())] if left]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("child", "ending", "error"),
    [
        pytest.param(CHILD, "exit 0", None, id="exit-0"),
        pytest.param(CHILD, "exit 3", "sh exited with 3", id="exit-3"),
        pytest.param(CHILD, "kill -KILL $$", "sh exited with 137", id="killed"),
        pytest.param(STUBBORN, "exit 0", None, id="a-child-that-ignores-sigterm"),
        pytest.param(
            DAEMON, "exit 0", None, id="a-daemon", marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux")
        ),
    ],
)
async def test_when_the_command_ends(child, ending, error):
    (outcome,) = await asyncio.gather(run("sh", "-c", f"{child} {THEN} {ending}"), return_exceptions=True)
    assert (outcome and str(outcome), leftovers()) == (error, [])


async def test_when_the_run_is_cancelled_the_command_gets_sigterm_first():
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(run("sh", "-c", f"trap 'cp $KUBECONFIG last; exit' TERM; {CHILD} {THEN} wait"))
        await asyncio.to_thread(eventually, Path("kubeconfig").exists)
        running.cancel()
    assert (leftovers(), "token: secret" in Path("last").read_text()) == ([], True)


def test_when_the_program_that_runs_it_is_killed_with_its_process_group():
    program = "import asyncio, runpy, sys; asyncio.run(runpy.run_path(sys.argv[1])['run']('sh', '-c', sys.argv[2]))"
    command = [sys.executable, "-c", program, __file__, f"{CHILD} {THEN} wait"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            eventually(Path("kubeconfig").exists)
            assert leftovers() == ["child", "kubeconfig"]
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    eventually(lambda: not leftovers())


async def test_a_program_that_cannot_be_started_is_a_failure(capfd):
    with pytest.raises(UserError, match="exited with 127"):
        await run("./missing")
    assert "cannot run ./missing" in capfd.readouterr().err
