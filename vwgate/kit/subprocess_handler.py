"""Any program as a handler."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml

from vwgate.errors import UserError
from vwgate.kit.lent_credential import LentCredential
from vwgate.kit.workspace import Workspace
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource

_REAPER = Path(__file__).with_name("reaper.py")


async def run_command(command: Sequence[str], connection: Connection, workspace: Workspace) -> None:
    """No shell sees the command, and names reach it only through the environment.

    When this returns or raises, all that the command started has ended, so none of it can overlap the next run.
    """
    credentials = KubeconfigCredentialSource(connection, workspace.server)
    await credentials.current()
    with tempfile.TemporaryDirectory(prefix="vwgate-") as folder:  # which only this user can enter
        kubeconfig = Path(folder, "kubeconfig")
        lent = LentCredential(credentials, Path(folder))
        content = yaml.safe_dump(lent.context().document()).encode()
        variables = {
            b"KUBECONFIG": bytes(kubeconfig),
            b"VWGATE_CLUSTER": workspace.cluster.encode(),
            b"VWGATE_PATH": workspace.path.replace("\0", "").encode(),
        }
        reaper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", str(_REAPER), str(kubeconfig), str(len(content)), *command),
            env={**os.environb, **variables},
            stdin=asyncio.subprocess.PIPE,
            start_new_session=True,  # a signal to this program's process group must not reach it
        )
        assert reaper.stdin is not None
        try:
            lent.write()  # only now is there a process to delete the files if this one is killed
            reaper.stdin.write(content)
            async with asyncio.TaskGroup() as tasks:
                renewing = tasks.create_task(lent.keep_current())
                await reaper.wait()
                renewing.cancel()
        finally:
            reaper.stdin.close()  # after a timeout or a stop, this tells it to end the command
            code = await reaper.wait()
    if code:
        raise UserError(f"{command[0]} exited with {code}")
