"""The columns that `history` prints. No I/O."""

from proxy.api.durations import timestamp
from proxy.api.history import HistoryItem, Step
from proxy.reports.observed_pair import clipped
from vwgate.errors import printable

DELETION_HEADER = ("PATH", "CLUSTER", "TYPE", "DELETED", "BY", "OUTCOME", "ARCHIVED BY")
STEP_HEADER = ("AT", "STEP", "TERMINATOR", "BY", "REASON")

_UNKNOWN = "<unknown>"
_MAX_CELL = 100


def delete_step(item: HistoryItem) -> Step:
    return next((step for step in item.steps if step.step == "delete"), Step(item.deleted_at, "delete"))


def deletion_cells(item: HistoryItem) -> list[str]:
    """One tenant's long text would widen every row, so it is cut. The steps have all of it."""
    archivers = ",".join(step.terminator for step in item.steps if step.archive)
    deleted = (timestamp(item.deleted_at), delete_step(item).by or _UNKNOWN)
    cells = (item.path, item.cluster, item.type, *deleted, item.outcome or "", archivers)
    return [clipped(printable(cell), _MAX_CELL) for cell in cells]


def step_cells(step: Step) -> list[str]:
    return [timestamp(step.at), step.step, step.terminator, step.by or _UNKNOWN, step.reason]
