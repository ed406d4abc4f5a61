"""What all workspaces of one restore share, and what it has reported."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from proxy.client.backend import Backend
from vwgate.archive.progress import ProgressBar
from vwgate.archive.verification import Entry
from vwgate.errors import UserError


class UnusableWorkspaceError(UserError):
    """The workspace to fill cannot be created, or is not one that may be filled."""


class RestoreOutcome(StrEnum):
    CREATED = "created"
    WOULD_CREATE = "to create"
    OVERWRITTEN = "overwritten"
    WOULD_OVERWRITE = "to overwrite"
    UNCHANGED = "already there"
    SKIPPED = "skipped"
    DIFFERENT = "different"
    REFUSED = "refused"

    @property
    def key(self) -> str:
        """Its name in JSON, such as wouldCreate."""
        first, *rest = self.name.lower().split("_")
        return first + "".join(rest).title()


class RestoreLine(NamedTuple):
    outcome: RestoreOutcome
    workspace: str
    entry: Entry
    reason: str

    def __str__(self) -> str:
        return f"{self.outcome}: {self.workspace} {self.entry}" + (f": {self.reason}" if self.reason else "")

    def document(self) -> dict[str, Any]:
        entry = self.entry
        place = {"workspace": self.workspace, "resource": str(entry.resource), "namespace": entry.namespace}
        return place | {"name": entry.name, "outcome": self.outcome.key, "reason": self.reason}


@dataclass(kw_only=True)
class RestoreRun:
    backend: Backend
    progress: ProgressBar
    timeout: float  # for a workspace or an API to become ready
    dry_run: bool
    quiet: bool = False  # whether lines and warnings are only collected
    moved: dict[str, str] = field(default_factory=dict)  # each new path, cluster and identity hash, by its old one
    rank: dict[str, int] = field(default_factory=dict)  # by old cluster; children of a lower one are created first
    tally: Counter[RestoreOutcome] = field(default_factory=Counter)
    lines: list[RestoreLine] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, line: RestoreLine) -> None:
        self.lines.append(line)
        if not self.quiet:
            self.progress.say(str(line))

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        if not self.quiet:
            self.progress.say(f"warning: {text}")
