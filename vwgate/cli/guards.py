"""The commands for deletion guards: preview, propose, approve, reject, proposals and override."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from vwgate.cli.flags import Duration, connected, examples, exit_code_flag, options, output_flag
from vwgate.errors import UserError, printable

if TYPE_CHECKING:
    from proxy.api.objects import Item
    from vwgate.kubeconfig import Connection
    from vwgate.ops.guards import GuardClient, Preview

_MAX_OVERRIDE_SECONDS = 86400
_MAX_APPROVAL_SECONDS = 365 * 86400


def _kind_and_name(ctx: click.Context, _param: click.Parameter, name: str | None) -> str | None:
    """kubectl takes `KIND NAME` or `KIND/NAME`."""
    if ctx.resilient_parsing:
        return name
    ctx.params["kind"], *attached = ctx.params["kind"].split("/")
    names = attached if name is None else [*attached, name]
    if len(names) != 1:
        raise click.UsageError("name one object, as KIND NAME or as KIND/NAME", ctx)
    return names[0]


_workspace_flag = click.option("--workspace", help="The workspace to look in, in place of the kubeconfig's.")


def _on_object(command: Callable[..., Awaitable[None]]) -> Callable[..., Any]:
    """Adds the flags that name an object, and hands the command a client and that object."""

    @options(
        click.argument("kind", is_eager=True),
        click.argument("name", required=False, callback=_kind_and_name),
        click.option("-n", "--namespace", help="The object's namespace, in place of the kubeconfig's."),
        _workspace_flag,
    )
    @connected
    @wraps(command)
    async def run(
        connection: "Connection", kind: str, name: str, namespace: str | None, workspace: str | None, **flags: Any
    ) -> None:
        async with _guard_client(connection, workspace) as guards:
            await command(guards, await guards.find(kind, name, namespace), **flags)

    return run


@asynccontextmanager
async def _guard_client(connection: "Connection", workspace: str | None) -> AsyncIterator["GuardClient"]:
    from vwgate.ops.guards import GuardClient
    from vwgate.ops.session import open_session

    async with open_session(connection) as session:
        yield await GuardClient.open(session, workspace)


@click.command(epilog=examples("preview namespace shop"))
@click.option(
    "--cascade",
    default="background",
    type=click.Choice(["background", "foreground", "orphan"]),
    help="As for kubectl delete.",
)
@click.option(
    "--cascade-group",
    multiple=True,
    metavar="GROUP",
    help="The gateway's --cascade-group, for the verdicts in the tree.",
)
@output_flag()
@exit_code_flag("the server would refuse the delete")
@_on_object
async def preview(
    guards: "GuardClient",
    target: "Item",
    cascade: str,
    cascade_group: tuple[str, ...],
    output: str | None,
    exit_code: bool,
) -> None:
    """Show all that a delete would take, and each guard's verdict. It changes nothing."""
    from vwgate.cli.output import show_data

    found = await guards.preview(target, cascade_group, cascade.capitalize())
    if not show_data(found, output):
        _show_preview(found)
    if exit_code and found.refused:
        sys.exit(1)


def _show_preview(found: "Preview") -> None:
    from vwgate.cli.output import show, show_tree, styled

    show_tree(found.tree)
    counts = ", ".join(f"{count} {resource}" for resource, count in found.counts.items())
    show("\n", styled(f"{sum(found.counts.values())} objects in all: {counts}"))
    if found.terminators:
        show(styled(f"Terminators that would run: {', '.join(found.terminators)}"))
    if found.unseen:
        show(styled(f"Not seen, so there may be more: {', '.join(found.unseen)}", "unseen"))
    show(styled(found.answer, "fail" if found.refused else "ok"))


@click.command(epilog=examples("propose namespace shop --reason 'the shop has closed'"))
@click.option("--reason", default="", help="Why, for those who approve.")
@_on_object
async def propose(guards: "GuardClient", target: "Item", reason: str) -> None:
    """Propose to delete an object that needs approval, or that would take one with it."""
    await guards.propose(target, reason)
    click.echo(printable(f"{target} proposed for deletion; someone else must now run vwgate approve"))


@click.command(epilog=examples("approve namespace shop --expires-in 30m"))
@click.option("--expires-in", default="1h", show_default=True, type=Duration(), help="How long the approval lasts.")
@_on_object
async def approve(guards: "GuardClient", target: "Item", expires_in: float) -> None:
    """Approve someone else's proposal, with all the guarded objects that it would take now."""
    from vwgate.cli.output import warn

    if not 1 <= expires_in <= _MAX_APPROVAL_SECONDS:
        raise UserError("--expires-in must be from 1s to 365d")
    approval, unread = await guards.approve(target, expires_in)
    click.echo(
        printable(f"{target} approved until {approval.expires:%Y-%m-%d %H:%M:%S} UTC; anyone but you may now delete it")
    )
    if unread:
        warn(f"Guards in what you may not list are not covered: {', '.join(unread)}")


@click.command(epilog=examples("reject namespace shop"))
@_on_object
async def reject(guards: "GuardClient", target: "Item") -> None:
    """Reject a proposal, which also voids its approval."""
    await guards.reject(target)
    click.echo(printable(f"{target}: the proposal is rejected"))


@click.command(epilog=examples("override namespace shop --reason 'incident 12'"))
@click.option("--reason", required=True, help="Why, for the gateway's audit log.")
@click.option("--expires-in", default="10m", show_default=True, type=Duration(), help="How long the override lasts.")
@_on_object
async def override(guards: "GuardClient", target: "Item", reason: str, expires_in: float) -> None:
    """Let yourself delete an object past all guards. It needs the verb override-guards in root."""
    if not 1 <= expires_in <= _MAX_OVERRIDE_SECONDS:
        raise UserError("--expires-in must be from 1s to 1d")
    written = await guards.override(target, reason, expires_in)
    click.echo(printable(f"{target}: until {written.expires:%Y-%m-%d %H:%M:%S} UTC, you may delete it past any guard"))


@click.command(epilog=examples("proposals -A"))
@_workspace_flag
@click.option("-A", "--all-workspaces", is_flag=True, help="Look in every workspace that you can reach.")
@output_flag()
@connected
async def proposals(connection: "Connection", workspace: str | None, all_workspaces: bool, output: str | None) -> None:
    """List the pending proposals in a workspace, or in all."""
    from proxy.api.durations import seconds_since, short_duration
    from vwgate.cli.output import show_data, show_table, warn

    if workspace and all_workspaces:
        raise click.UsageError("give --workspace or --all-workspaces, not both")
    async with _guard_client(connection, workspace) as guards:
        pending, unseen = await guards.pending(everywhere=all_workspaces)
    if show_data({"items": pending, "unseen": unseen}, output):
        return
    if pending:
        rows = (
            (
                *((p.cluster, p.path) if all_workspaces else ()),
                p.object,
                p.state,
                p.proposed_by,
                p.approved_by,
                short_duration(seconds_since(p.proposed_at.isoformat())),
                p.reason,
            )
            for p in pending
        )
        where = ("CLUSTER", "PATH") if all_workspaces else ()
        show_table((*where, "OBJECT", "STATE", "PROPOSED BY", "APPROVED BY", "AGE", "REASON"), rows)
    else:
        warn("No proposal is pending.")
    if unseen:
        warn(f"Not seen: {', '.join(unseen)}")
