"""`vwgate archive`."""

from functools import cache, partial
from typing import TYPE_CHECKING

import click

from vwgate.cli.archive_flags import destination_flags, parse_destination, with_extra
from vwgate.cli.flags import connected, controller_flags, examples

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection


@click.command(epilog=examples('archive root:archive --to s3://archives --recipient "$AGE_KEY"'))
@click.argument("terminator")
@destination_flags
@controller_flags(2, "30m", "archive")
@with_extra
@connected
def archive(
    connection: "Connection",
    terminator: str,
    to: str,
    recipient: tuple[str, ...],
    plaintext: bool,
    concurrency: int,
    timeout: float,
    once: bool,
) -> None:
    """Archive each deleted workspace that waits for TERMINATOR, and then release it.

    The terminator's WorkspaceType must hold content, and have rules to get and list every resource. The release
    names the archive's URL and SHA-256, which vwgate history shows.
    """
    import asyncio

    from vwgate.archive.terminator import archive_deleted
    from vwgate.endpoint import split_server
    from vwgate.kit.controller import Controller
    from vwgate.kit.workspace import Workspace
    from vwgate.kubeconfig import KubeconfigCredentialSource

    destination = parse_destination(to, recipient, plaintext)
    controller = Controller(connection, concurrency=concurrency, timeout=timeout)
    credentials_at = cache(partial(KubeconfigCredentialSource, connection))  # the controller finds the gateway's URL

    @controller.terminator(terminator)
    async def handle(workspace: Workspace, _api: object) -> object:
        return await archive_deleted(credentials_at(split_server(workspace.server).base), destination, workspace)

    asyncio.run(destination.folder.check_writable())
    controller.run(once=once)
