"""`vwgate sandbox` and `vwgate demo`."""

import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from vwgate.cli.flags import examples
from vwgate.errors import UserError

_kcp_flag = click.option(
    "--kcp", metavar="PATH", help="Run this kcp binary in place of the stand-in. VWGATE_KCP does the same."
)


@contextmanager
def _sandbox_extra() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as it does after Ctrl-C
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f'{error.name} is missing; install vwgate with its extra, as in pip install ".[sandbox]"'
        ) from None
    except OSError as error:
        raise UserError(str(error)) from None


@click.command(epilog=examples("sandbox --shards 2 -- --log-level debug"))
@click.option(
    "--dir",
    "directory",
    default="sandbox",
    show_default=True,
    type=click.Path(file_okay=False),
    help="Where its files go.",
)
@_kcp_flag
@click.option(
    "--shards",
    default=1,
    show_default=True,
    type=click.IntRange(1, 16),
    metavar="N",
    help="How many shards. More than one of a real kcp needs kcp-front-proxy and cache-server beside it.",
)
@click.argument("serve_flags", nargs=-1, metavar="[-- SERVE-FLAGS]")
def sandbox(directory: str, kcp: str | None, shards: int, serve_flags: tuple[str, ...]) -> None:
    """Run a backend and a gateway on loopback, until interrupted.

    The gateway runs with --history, unless SERVE-FLAGS has --no-holds or --webhook-only.
    """
    if {"--no-holds", "--webhook-only"}.isdisjoint(serve_flags):
        serve_flags = ("--history", *serve_flags)
    with _sandbox_extra(), suppress(KeyboardInterrupt):
        from vwgate.sandbox import Sandbox
        from vwgate.sandbox.binaries import find_binary

        kubectl = shlex.quote(find_binary("kubectl"))
        with Sandbox(directory, kcp=kcp, shards=shards, serve_flags=serve_flags) as box:
            click.echo(
                f"The gateway is at {box.gateway}, in front of {'kcp' if box.kcp else 'the stand-in'}. "
                f"Its facts are in {box.directory / 'sandbox.json'}. Try:\n\n"
                f"  export KUBECONFIG={shlex.quote(str(box.gateway_kubeconfig))}\n"
                f"  {kubectl} get workspacetypes\n"
                f"  {kubectl} --server {box.virtual_url('root:archive')} get logicalclusters\n\n"
                "Stop it with Ctrl-C."
            )
            while True:
                time.sleep(0.5)
                for child in box.children.values():
                    child.require_running()


@click.command(epilog=examples("demo"))
@_kcp_flag
def demo(kcp: str | None) -> None:
    """Show the whole job in a sandbox, checking each step."""
    with _sandbox_extra():
        from vwgate.demo import run_demo

        run_demo(kcp)
