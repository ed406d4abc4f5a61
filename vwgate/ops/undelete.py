"""Undeletes any number of workspaces, each after those above it."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from proxy.api import kcp
from proxy.client.retry import is_temporary, with_retries
from proxy.client.tasks import for_each
from proxy.reports.directory import Directory
from proxy.reports.status_row import Progress
from routing.apierrors import StatusError
from routing.operations import Operation
from vwgate.errors import UserError
from vwgate.ops.bin_requests import Answer, send
from vwgate.ops.session import Session
from vwgate.ops.status import all_waiting, own_deletions
from vwgate.ops.workspace_names import find_workspace

_AT_ONCE = 8
_NOT_YET_ENDED = (Progress.PENDING, Progress.RETAINED, Progress.UNDELETING)


@dataclass
class Undeletion:
    name: str  # by which the gateway is asked
    path: str
    planned: Answer | None = None  # to a dry run, which cannot be made while a workspace above it is deleted
    answer: Answer | None = None
    error: str = ""
    not_found: bool = False

    @property
    def depth(self) -> int:
        return self.path.count(":")


async def named(session: Session, texts: Iterable[str]) -> list[Undeletion]:
    found = {}
    for text in texts:
        try:
            name = await find_workspace(session, text)
            found[name] = Undeletion(name, await _readable_path(session, name))
        except (UserError, StatusError) as error:
            found[text] = Undeletion(text, text, error=str(error))
    return [*found.values()]


async def deleted_since(
    session: Session, seconds: float, under: str | None, warn: Callable[[str], None]
) -> list[Undeletion]:
    """Those that may still come back. `warn` is told about the rest."""
    top = None if under is None else await find_workspace(session, under)
    if found := await all_waiting(session):
        if top:
            prefix = f"{await _readable_path(session, top)}:"
            found.items = [row for row in found.items if f"{row.path}:".startswith(prefix)]
    else:
        found = await own_deletions(session, top or session.cluster or kcp.ROOT, recursive=True)
    recent = [row for row in found.items if row.age_seconds <= seconds and row.state is not Progress.INITIALIZING]
    for what in found.unseen:
        warn(f"Not seen: {what}")
    undeletions = []
    for row in recent:
        if row.state in _NOT_YET_ENDED and not row.purged:
            undeletions.append(Undeletion(row.address, row.path))
        else:
            warn(f"Not retained, so it cannot come back: {row.path} ({row.state})")
    if not undeletions:
        warn("No retained workspace was deleted in that time.")
    return undeletions


async def check(session: Session, undeletions: list[Undeletion], reason: str) -> None:
    """Sorts them, and notes which the gateway would refuse."""
    returning: set[str] = set()

    async def dry_run(one: Undeletion) -> None:
        names = one.path.split(":")
        if returning.isdisjoint(":".join(names[:depth]) for depth in range(1, len(names))):
            one.planned = await send(session, Operation.UNDELETE, one.name, dryRun=True, reason=reason)
        returning.add(one.path)

    undeletions.sort(key=lambda one: (one.depth, one.path))
    await _parents_first(undeletions, dry_run)


async def carry_out(
    session: Session, undeletions: list[Undeletion], reason: str, done: Callable[[Undeletion], None]
) -> None:
    async def undelete(one: Undeletion) -> None:
        request = partial(send, session, Operation.UNDELETE, one.name, reason=reason)
        # kcp decides in the parent who may undelete, and takes a moment to see that the parent has thawed.
        one.answer = await with_retries(request, partial(is_temporary, also=() if one.planned else (403,)))
        done(one)

    await _parents_first(undeletions, undelete)


async def _parents_first(undeletions: list[Undeletion], step: Callable[[Undeletion], Awaitable[None]]) -> None:
    async def attempt(one: Undeletion) -> None:
        try:
            await step(one)
        except StatusError as error:
            one.error, one.not_found = error.message, error.code == 404

    for _, level in groupby(undeletions, lambda one: one.depth):
        await for_each([one for one in level if not one.error], attempt, _AT_ONCE)


async def _readable_path(session: Session, name: str) -> str:
    """From root, as far as this user can find out."""
    top, names = kcp.split_path(name)
    if top != kcp.ROOT:
        with suppress(StatusError):
            found = await session.diagnosis(top)
            top = found.status.path if found else await Directory(session.backend).path_of(top)
    return ":".join([top, *names])
