"""Reads, sets and ends the pause of all deletions."""

from contextlib import suppress
from datetime import datetime

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import seconds_since, timestamp
from proxy.api.logicalcluster import parse_cluster
from proxy.client.backend import BackendError
from proxy.client.metadata import read_if_present
from proxy.reports.observed_pair import clipped
from proxy.reports.status_row import Progress, Row
from routing.apierrors import StatusError
from routing.operations import Operation
from vwgate.errors import UserError
from vwgate.ops.session import Session
from vwgate.ops.status import all_waiting


class PauseState(msgspec.Struct, rename="camel"):
    paused: bool = False
    replica_paused: bool = False  # the replica that answered runs with --paused
    # Only operators are told these.
    reason: str = ""
    by: str = ""
    at: datetime | None = None

    def __str__(self) -> str:
        details = f' by {clipped(self.by)} since {timestamp(self.at)}, for "{self.reason}"' if self.at else ""
        return f"deletions are paused{details}" + (", at a replica that runs with --paused" * self.replica_paused)

    @property
    def remedy(self) -> str:
        restart = "restart that replica without --paused"
        if self.replica_paused:
            return f"{restart}, and run vwgate resume" if self.at else restart
        return "vwgate resume lets them go on"


async def current_pause(session: Session) -> PauseState:
    """As far as this user can find out. An earlier release has no such route, and neither has --no-holds."""
    with suppress(StatusError):
        if answer := await session.inspect(Operation.GET_PAUSE):
            return decode(answer, PauseState)
        return await stored_pause(session)
    return PauseState()


async def stored_pause(session: Session) -> PauseState:
    """From kcp, which shows it only to system:masters."""
    raw = await read_if_present(session.root_shard, kcp.cluster_path(kcp.SHARD_CLUSTER), "cluster")
    pause = parse_cluster(raw, None).pause if raw else None
    return PauseState(paused=True, reason=pause.reason, by=pause.by, at=pause.at) if pause else PauseState()


async def switch(session: Session, operation: Operation, reason: str, *, dry_run: bool) -> PauseState:
    gateway = await session.require_gateway()
    try:
        answer = await gateway.call(operation.method, operation.target(), {"reason": reason, "dryRun": dry_run})
    except BackendError as error:
        if error.code == 404:
            raise UserError("this gateway has no pause; upgrade it, or ask one that runs without --no-holds") from None
        raise
    return decode(answer, PauseState)


async def count_waiting(session: Session) -> int | None:
    """How many deletions the pause holds up. None if this user cannot see all of them."""
    with suppress(StatusError):
        if (found := await all_waiting(session)) and not found.failed:
            return sum(map(waits_for_resume, found.items))
    return None


def waits_for_resume(row: Row) -> bool:
    if row.under_legal_hold or row.unconfirmed:
        return False
    if row.state is Progress.RETAINED:
        return row.purged or (seconds_since(row.retained_until) > 0 if row.retained_until else not row.retained_by)
    return row.state in (Progress.PENDING, Progress.HELD, Progress.WAITING_FOR_CHILDREN)
