"""The commands for deletion guards: preview, propose, approve, reject, proposals and override."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import click

from vwgate.cli.flags import Duration, connected, exit_code_flag, options, output_flag
from vwgate.errors import UserError, printable

if TYPE_CHECKING:
    from vwgate.kubeconfig import Connection
    from vwgate.ops.guard_client import GuardClient, Preview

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
_object_flags = options(
    click.argument("kind", is_eager=True),
    click.argument("name", required=False, callback=_kind_and_name),
    click.option("-n", "--namespace", help="The object's namespace, in place of the kubeconfig's."),
    _workspace_flag,
)


@asynccontextmanager
async def _guard_client(connection: "Connection", workspace: str | None) -> AsyncIterator["GuardClient"]:
    from vwgate.ops.guard_client import GuardClient
    from vwgate.ops.session import open_session

    async with open_session(connection) as session:
        yield await GuardClient.open(session, workspace)


@click.command()
@_object_flags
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
@connected
async def preview(
    connection: "Connection",
    kind: str,
    name: str,
    namespace: str | None,
    workspace: str | None,
    cascade: str,
    cascade_group: tuple[str, ...],
    output: str | None,
    exit_code: bool,
) -> None:
    """Show all that a delete would take, and each guard's verdict. It changes nothing."""
    from vwgate.cli.output import show_data

    async with _guard_client(connection, workspace) as guards:
        found = await guards.preview(await guards.find(kind, name, namespace), cascade_group, cascade.capitalize())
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


@click.command()
@_object_flags
@click.option("--reason", default="", help="Why, for those who approve.")
@connected
async def propose(
    connection: "Connection", kind: str, name: str, namespace: str | None, workspace: str | None, reason: str
) -> None:
    """Propose to delete an object that needs approval, or that would take one with it."""
    async with _guard_client(connection, workspace) as guards:
        await guards.propose(target := await guards.find(kind, name, namespace), reason)
    click.echo(printable(f"{target} proposed for deletion; someone else must now run vwgate approve"))


@click.command()
@_object_flags
@click.option("--expires-in", default="1h", show_default=True, type=Duration(), help="How long the approval lasts.")
@connected
async def approve(
    connection: "Connection", kind: str, name: str, namespace: str | None, workspace: str | None, expires_in: float
) -> None:
    """Approve someone else's proposal, with all the guarded objects that it would take now."""
    from vwgate.cli.output import warn

    if not 1 <= expires_in <= _MAX_APPROVAL_SECONDS:
        raise UserError("--expires-in must be from 1s to 365d")
    async with _guard_client(connection, workspace) as guards:
        approval, unread = await guards.approve(target := await guards.find(kind, name, namespace), expires_in)
    click.echo(
        printable(f"{target} approved until {approval.expires:%Y-%m-%d %H:%M:%S} UTC; anyone but you may now delete it")
    )
    if unread:
        warn(f"Guards in what you may not list are not covered: {', '.join(unread)}")


@click.command()
@_object_flags
@connected
async def reject(connection: "Connection", kind: str, name: str, namespace: str | None, workspace: str | None) -> None:
    """Reject a proposal, which also voids its approval."""
    async with _guard_client(connection, workspace) as guards:
        await guards.reject(target := await guards.find(kind, name, namespace))
    click.echo(printable(f"{target}: the proposal is rejected"))


@click.command()
@_object_flags
@click.option("--reason", required=True, help="Why, for the gateway's audit log.")
@click.option("--expires-in", default="10m", show_default=True, type=Duration(), help="How long the override lasts.")
@connected
async def override(
    connection: "Connection",
    kind: str,
    name: str,
    namespace: str | None,
    workspace: str | None,
    reason: str,
    expires_in: float,
) -> None:
    """Let yourself delete an object past all guards. It needs the verb override-guards in root."""
    if not 1 <= expires_in <= _MAX_OVERRIDE_SECONDS:
        raise UserError("--expires-in must be from 1s to 1d")
    async with _guard_client(connection, workspace) as guards:
        written = await guards.override(target := await guards.find(kind, name, namespace), reason, expires_in)
    click.echo(printable(f"{target}: until {written.expires:%Y-%m-%d %H:%M:%S} UTC, you may delete it past any guard"))


@click.command()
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


COMMANDS = (preview, propose, approve, reject, proposals, override)
