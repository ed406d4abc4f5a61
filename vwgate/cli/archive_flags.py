"""What archive, backup, archives and restore share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from vwgate.cli.flags import options
from vwgate.errors import UserError, without_keys

if TYPE_CHECKING:
    from proxy.client.backend import Backend
    from vwgate.archive.backup import Destination
    from vwgate.kubeconfig import Connection
    from vwgate.ops.session import Session


destination_flags = options(
    click.option("--to", required=True, metavar="URL", help="The store: a folder, or an s3://, gs:// or az:// URL."),
    click.option("--recipient", multiple=True, metavar="KEY", help="An age public key to encrypt to. Repeatable."),
    click.option("--plaintext", is_flag=True, help="Do not encrypt. Whoever can read the store can read the Secrets."),
)


class _IdentityFile(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if without_keys(str(value)) != str(value):
            self.fail("that is a private key; give the name of the file that has it", param, ctx)
        return super().convert(value, param, ctx)


identity_flag = click.option(
    "--identity",
    multiple=True,
    type=_IdentityFile(exists=True, dir_okay=False),
    help="A file with age private keys, as age-keygen writes it. Repeatable.",
)


def with_extra(command: Callable[..., Any]) -> Callable[..., Any]:
    """Checks that the extra `archive` is installed, and runs the command if it is async."""

    @wraps(command)
    def run(**flags: Any) -> None:
        import asyncio

        try:
            import vwgate.archive.verification  # noqa: F401  it imports every library of the extra
        except ImportError as error:
            raise UserError(
                f'archives need the extra "archive" ({error}); in a clone of vwgate, run: pip install ".[archive]"'
            ) from None
        if (outcome := command(**flags)) is not None:
            asyncio.run(outcome)

    return run


def parse_destination(to: str, recipient: tuple[str, ...], plaintext: bool) -> "Destination":
    from vwgate.archive.backup import Destination
    from vwgate.archive.encryption import parse_recipients
    from vwgate.archive.store.folder import Folder

    if bool(recipient) == plaintext:
        raise UserError(
            "an archive has the workspace's Secrets; pass either --recipient with an age key, or --plaintext"
        )
    return Destination(Folder(to), parse_recipients(recipient))


@asynccontextmanager
async def connect(connection: "Connection") -> AsyncIterator[tuple["Session", "Backend"]]:
    """The kubeconfig's own server, unless it takes the gateway to reach all shards. A relay slows bulk work."""
    from proxy.client.backend import Backend
    from vwgate.endpoint import split_server
    from vwgate.kubeconfig import KubeconfigCredentialSource
    from vwgate.ops.session import open_session

    async with open_session(connection) as session:
        url = split_server(connection.load().server).base
        if url == session.url or len(session.shards or ()) > 1:
            yield session, session.backend
        else:
            with closing(Backend(url, KubeconfigCredentialSource(connection, url))) as backend:
                yield session, backend


def readable_size(count: int) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if count >= s), ("kB", 1e3))
    return f"{count / scale:.1f} {unit}"
