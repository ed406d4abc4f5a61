"""A small program that runs one command for `vwgate run`, and leaves nothing of it behind.

    python reaper.py KUBECONFIG_PATH KUBECONFIG_SIZE COMMAND...

It reads the kubeconfig from its standard input, a pipe that `vwgate run` then keeps open. The pipe closes when the run
is to end, and also when `vwgate run` is killed. That is why this is a process of its own: nothing inside a killed
process can clean up. It imports only the standard library, so that it starts quickly.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_KILL_SECONDS = 3.0  # between SIGTERM and SIGKILL
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_RUN = 127  # as in a shell


def main(kubeconfig: Path, size: int, command: list[str]) -> int:
    try:
        content = sys.stdin.buffer.read(size)
        if len(content) < size:
            return _CANNOT_RUN
        kubeconfig.touch(mode=0o600)
        kubeconfig.write_bytes(content)
        return _supervise(command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error}", file=sys.stderr)
        return _CANNOT_RUN
    finally:
        shutil.rmtree(kubeconfig.parent, ignore_errors=True)


def _supervise(command: list[str]) -> int:
    if sys.platform == "linux":  # orphans then become children of this process, also those that left the group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # A service manager sends SIGTERM to every process. It is `vwgate run` that decides when a run ends.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while process.returncode is None and sys.stdin not in select.select([sys.stdin, woken], [], [])[0]:
            os.read(woken, 4096)
            _reap(process)
    finally:
        _end_all(process)
    code = -signal.SIGKILL if process.returncode is None else process.returncode
    return code if code >= 0 else 128 - code


def _end_all(process: subprocess.Popen[bytes]) -> None:
    """It gives up on what outlasts SIGKILL as well, such as another user's process."""
    started, terminated = time.monotonic(), False
    while _anything_left(process) and (waited := time.monotonic() - started) < 2 * _KILL_SECONDS:
        if not terminated or waited > _KILL_SECONDS:
            for group in {process.pid, *_groups_of_descendants()}:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, signal.SIGKILL if terminated else signal.SIGTERM)
            terminated = True
        time.sleep(0.02)


def _anything_left(process: subprocess.Popen[bytes]) -> bool:
    if _reap(process):
        return True
    try:
        os.killpg(process.pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _reap(process: subprocess.Popen[bytes]) -> bool:
    """Collects the children that have ended. True if others still run."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not pid:
            return True
        if pid == process.pid:
            process.returncode = os.waitstatus_to_exitcode(status)


def _groups_of_descendants() -> set[int]:
    """The command has its own session, so these groups hold nothing but what it started. Empty without /proc."""
    children: dict[int, list[tuple[int, int]]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _state, parent, group = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            children.setdefault(int(parent), []).append((int(folder.name), int(group)))
    groups, parents = set(), [os.getpid()]
    while parents:
        for pid, group_id in children.pop(parents.pop(), ()):
            parents.append(pid)
            groups.add(group_id)
    return groups - {0}  # to killpg, 0 means the caller's own group


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
