"""What `why` and `undelete` say of a workspace that is gone: when it went, and the commands that restore it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from proxy.api import kcp
from proxy.api.durations import timestamp
from proxy.api.history import GATEWAY_USER, Archive, HistoryItem, Outcome, Step
from proxy.client.refusals import ignoring
from proxy.reports.status_row import Progress, Row
from routing.apierrors import StatusError
from routing.route import is_cluster
from vwgate.archive.layout import ENCRYPTED_SUFFIX, written_for
from vwgate.errors import UserError
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.history_pages import read_history
from vwgate.ops.history_table import delete_step
from vwgate.ops.session import Session

_MAX_ANCESTORS = 16
_STORES = ("/", "s3://", "gs://", "az://")
# Without its variable, the shell stops and says so.
_IDENTITY_FLAG = '--identity="${IDENTITY:?set it to the file that has your private key}"'
_INTO_FLAG = '--into="${INTO:?set it to a path for the restored workspace}"'


class Loss(NamedTuple):
    """One cluster that is gone."""

    item: HistoryItem
    successor: Row | None = None  # the workspace that has its path now


async def explain_gone(session: Session, name: str) -> list[str]:
    """Lines of text. There are none if it exists, if the history does not know it, or if this user cannot read that."""
    with suppress(StatusError, UserError):
        gateway = await session.require_gateway()
        items = (await read_history(gateway, name)).items
        # After an undelete it went in some way that left no history, so nothing is known of that.
        if not items or items[-1].outcome is Outcome.UNDELETED or await living(session, name):
            return []
        losses = [Loss(items[-1], await living(session, items[-1].path))]
        while len(losses) <= _MAX_ANCESTORS and not losses[0].successor:
            above = losses[0].item.path.rpartition(":")[0]
            if above in ("", kcp.ROOT) or not is_cluster(above):
                break
            if not (parent := parent_among((await read_history(gateway, above)).items, losses[0].item)):
                break
            losses.insert(0, Loss(parent, await living(session, above)))
        told = [*account(losses, session.lines)]
        if earlier := {item.cluster for item in items} - {items[-1].cluster}:
            told += [f"Other clusters have had this path ({len(earlier)}). Give why the name of one from:"]
            told += [f"  $ {session.lines.vwgate('history', name)}"]
        return told
    return []


async def living(session: Session, name: str) -> Row | None:
    with ignoring(404):
        found = await session.diagnosis(name) if is_cluster(name) else None
        return found.status if found else None
    return None


def parent_among(items: Sequence[HistoryItem], child: HistoryItem) -> HistoryItem | None:
    """The deletion that ended a child's parent, among those of the parent's path, oldest first."""
    ended = [item for item in items if item.outcome is not Outcome.UNDELETED]
    if _went_with_parent(child):
        return next((item for item in reversed(ended) if item.deleted_at <= child.deleted_at), None)
    return next((item for item in ended if any(step.at >= child.deleted_at for step in item.steps)), None)


def account(losses: Sequence[Loss], lines: CommandLines) -> Iterator[str]:
    """Each loss is the parent of the next, and the last is the one that was asked for."""
    stores: set[str] = set()  # from which a command above restores the children too
    for loss in losses:
        item, successor = loss
        yield _sentence(item)
        if successor and loss is not losses[-1]:
            state = "" if successor.state is Progress.LIVING else f", which is {successor.state}"
            yield f"  Its path is now that of cluster {successor.cluster}{state}. Check that this is the same tenant's."
            continue
        if successor:
            yield f"  Its path is now that of cluster {successor.cluster}, so a restore needs another."
        above, stores = stores if _went_with_parent(item) else set(), set()
        named = [(step, step.archive) for step in sorted(item.steps, key=_may_be_tenants) if step.archive]
        for step, archive in named:
            doubt = ", whose type is not in root and so may be a tenant's," if _may_be_tenants(step) else ""
            yield f"  Terminator {step.terminator}{doubt} named its archive: {archive.url} (sha256:{archive.sha256})"
            if (store := _store_of(archive, item.cluster)) is None:
                yield "  That is not a URL that vwgate archive gives to this cluster, so there is no command for it."
                continue
            stores.add(store)
            if store in above:
                yield "  The restore of its parent brings it back too."
            else:
                yield f"  $ {_restore_line(loss, archive, lines)}"
        if not named:
            yield "  No release names an archive." + ("" if loss is losses[-1] else " Create it again first.")


def _sentence(item: HistoryItem) -> str:
    step = delete_step(item)
    who = " with its parent" if _went_with_parent(item) else f" by {step.by}" if step.by else ""
    lift = next((step.at for step in item.steps if step.step == "lift"), None)
    swept = f", and left to kcp to sweep at {timestamp(lift)}" if lift else ""
    end = ", and kcp swept it before its release" if item.outcome is Outcome.LOST else swept
    return f"{item.path} ({item.cluster}) was deleted at {timestamp(item.deleted_at)}{who}{end}."


def _restore_line(loss: Loss, archive: Archive, lines: CommandLines) -> str:
    is_free = not loss.successor and is_cluster(loss.item.path) and loss.item.path.startswith(f"{kcp.ROOT}:")
    into = [f"--into={loss.item.path}"] if is_free else []
    unknown = [*(() if into else [_INTO_FLAG]), *([_IDENTITY_FLAG] if archive.url.endswith(ENCRYPTED_SUFFIX) else ())]
    return " ".join([lines.vwgate("restore", archive.url, *into, "--recursive"), *unknown])


def _store_of(archive: Archive, cluster: str) -> str | None:
    """A tenant's terminator could name a flag, or another tenant's archive, for an operator to restore to its path."""
    store, *key = archive.url.rsplit("/", 2)
    is_own = archive.url.startswith(_STORES) and written_for("/".join(key)) == cluster
    return store if is_own else None


def _may_be_tenants(step: Step) -> bool:
    return step.terminator.rpartition(":")[0] != kcp.ROOT


def _went_with_parent(item: HistoryItem) -> bool:
    return delete_step(item).by == GATEWAY_USER
