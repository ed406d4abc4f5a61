"""A progress bar, which is drawn only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vwgate.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress


class ProgressBar:
    def __init__(self, bar: "Progress | None" = None) -> None:
        self._bar = bar

    def begin(self, text: str, total: int | None = None) -> None:
        if self._bar:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(printable(text)[:60], total=total)

    def advance(self, count: int = 1) -> None:
        if self._bar:
            self._bar.advance(self._bar.task_ids[0], count)

    def say(self, line: str) -> None:
        """Prints a line of the command's output, above the bar."""
        print(printable(line), flush=True)


@contextmanager
def terminal_progress() -> Iterator[ProgressBar]:
    if not sys.stderr.isatty():
        yield ProgressBar()
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield ProgressBar(bar)
