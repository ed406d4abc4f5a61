"""Child processes that end with their parent, however it ends."""

import random
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vwgate.errors import UserError


def free_port() -> int:
    """It stays free until its server starts or restarts.

    Outgoing connections use a higher range. Other sandboxes pass it over, since this process keeps the UDP port.
    """
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, socket.socket(type=socket.SOCK_DGRAM) as reservation, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            reservation.bind(("127.0.0.1", port))
            reservation.detach()
            return port


class Child:
    def __init__(self, name: str, command: Sequence[object], folder: Path, cwd: Path | None = None) -> None:
        self.name = name
        self._cwd = cwd
        self.command = [str(word) for word in command]
        self.log = folder / f"{name}.log"
        self.start()

    def start(self) -> None:
        # The shell waits on a pipe that only this process holds open, and kills the whole group once it closes.
        self._reaper = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._cwd,
                process_group=self._reaper.pid,
            )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def require_running(self) -> None:
        if not self.running:
            last = self.log.read_text(errors="replace").strip().splitlines()[-1:]
            raise UserError(f"{self.name} stopped with: {''.join(last)[:500]} (its log is {self.log})")

    def stop(self, grace: float = 0.0) -> None:
        """Without a grace period, this is a crash."""
        if grace and self.running:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        self.process.kill()
        self.process.wait()
        if self._reaper.returncode is None:
            self._reaper.communicate()
