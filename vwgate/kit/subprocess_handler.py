"""Any program as a handler."""

import asyncio
import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from vwgate.errors import UserError
from vwgate.kit.workspace import Workspace
from vwgate.kubeconfig import Connection

_KILL_SECONDS = 3.0


async def run_command(command: Sequence[str], connection: Connection, workspace: Workspace) -> None:
    """No shell sees the command, and names reach it only through the environment."""
    with tempfile.TemporaryDirectory(prefix="vwgate-") as folder:  # which only this user can enter
        kubeconfig = Path(folder, "kubeconfig")
        kubeconfig.touch(mode=0o600)
        kubeconfig.write_text(yaml.safe_dump(connection.load().at(workspace.server).document()))
        names = {"VWGATE_CLUSTER": workspace.cluster, "VWGATE_PATH": workspace.path.replace("\0", "")}
        process = await asyncio.create_subprocess_exec(
            *command,
            env=os.environ | names | {"KUBECONFIG": str(kubeconfig)},
            stdin=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            code = await process.wait()
        except asyncio.CancelledError:  # a timeout or a stop: nothing that it started may overlap the next run
            _signal(process.pid, signal.SIGTERM)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _KILL_SECONDS)
            _signal(process.pid, signal.SIGKILL)
            await process.wait()
            raise
    if code:
        raise UserError(f"{command[0]} exited with {code}")


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)
