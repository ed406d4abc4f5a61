"""The columns that `status` prints. No I/O."""

from collections.abc import Iterable, Iterator

from proxy.api.durations import short_duration
from proxy.reports.observed_pair import clipped
from proxy.reports.status_row import Progress, Row
from vwgate.errors import printable

_FIRST = ("PATH", "CLUSTER", "PHASE", "AGE", "WAITING FOR", "CONTENT HELD FOR")
_MAX_NAMES = 4
_MAX_CELL = 100
_MAX_NOTE = 200
_WAITS = {
    Progress.PENDING: "(gateway)",
    Progress.UNREADABLE: "(record)",
    Progress.UNDELETING: "(undelete)",
    Progress.WAITING_FOR_CHILDREN: "(children)",
}


def header(*, wide: bool) -> tuple[str, ...]:
    """Later releases add columns at the end, so that scripts find the earlier ones in their places."""
    return (*_FIRST, *(("SHARD", "SINCE") if wide else ()), "STATE", "NOTE")


def cells(row: Row, *, wide: bool) -> list[str]:
    held_for = _some(map(row.readable, row.content_held_for))
    first = (row.path, row.cluster, row.phase, short_duration(row.age_seconds), _some(_waiting_for(row)), held_for)
    # The path of a deep workspace is cut too, and the next column has a name that commands accept.
    narrow = [clipped(printable(cell), _MAX_CELL) for cell in (*first, *((row.shard, row.since) if wide else ()))]
    return [*narrow, row.state.value, clipped(printable("; ".join(_notes(row))), _MAX_NOTE)]


def _waiting_for(row: Row) -> Iterator[str]:
    if row.state is Progress.RETAINED:
        yield "(legal-hold)" if row.under_legal_hold else "(retention)" if row.retained_by else "(resume)"
        return
    if row.state in _WAITS:
        yield _WAITS[row.state]
    yield from map(row.readable, row.terminators or row.initializers)
    yield from row.finalizers
    if row.sweeping and not row.terminators:
        yield "(content)"


def _notes(row: Row) -> Iterator[str]:
    if row.state is Progress.LOST:
        yield "content was swept before its release"
    if row.unconfirmed:
        yield "its cluster is unconfirmed; see vwgate why"
    if row.forced_away:
        yield "its Workspace was removed by force"
    if overdue := [turn.path for turn in row.turns if turn.overdue]:
        yield f"overdue: {_some(overdue)}"
    if row.under_legal_hold:
        yield f"legal hold: {_some(hold.reason for hold in row.legal_holds) or 'on a related workspace'}"
    if row.state is Progress.RETAINED and row.retained_by and not row.purged:
        yield f"until {row.retained_until or 'corrected'} by {_some(one.path for one in row.retained_by)}"
    if row.postponed:
        yield "postponed"
    if row.state is Progress.HELD and (later := [turn.path for turn in row.turns if turn.turn == "later"]):
        now = _some(turn.path for turn in row.turns if turn.turn == "now")
        yield f"turn of {now or 'nobody'}, then {_some(later)}"
    if deadlines := [turn.deadline for turn in row.turns if turn.deadline and not turn.overdue]:
        yield f"deadline {min(deadlines)}"
    if row.skipped:
        yield f"skipped: {_some(map(row.readable, row.skipped))}"
    yield from row.problems
    yield from (f"{condition['type']}={condition['status']}" for condition in row.conditions)


def _some(names: Iterable[str]) -> str:
    listed = [*names]
    shown = listed[:_MAX_NAMES]
    while len(shown) > 1 and len(",".join(shown)) > _MAX_CELL - 10:
        shown.pop()
    return ",".join([*shown, *([f"+{len(listed) - len(shown)}"] if len(shown) < len(listed) else ())])
