"""Printing in kubectl's manner: plain columns, JSON or YAML, and colour only on a terminal."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import click
import msgspec
import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vwgate.errors import printable

_STYLES = {
    "workspace": "bold",
    "ok": "green",
    **dict.fromkeys(("hold", "retention", "legal-hold", "frozen"), "cyan"),
    **dict.fromkeys(("unseen", "warn", "problem"), "yellow"),
    **dict.fromkeys(("fail", "lost"), "red"),
}
_MAX_LINE = 800  # of a tree, once control characters have been written out


class Branch(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def text(self) -> str: ...
    @property
    def command(self) -> str: ...
    @property
    def children(self) -> Sequence["Branch"]: ...


def styled(text: object, kind: str = "") -> Text:
    return Text(printable(text), style=_STYLES.get(kind, ""))


def show(*parts: Text | str) -> None:
    _console().print(Text.assemble(*parts), soft_wrap=True)


def warn(text: str) -> None:
    click.echo(printable(text), err=True)


def dry_run_note(dry_run: bool) -> str:
    return " (dry run)" if dry_run else ""


def show_data(data: Any, form: str | None) -> bool:
    """Prints the data if the user asked for a machine's format."""
    if form == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(data)))
    elif form == "yaml":
        click.echo(yaml.safe_dump(msgspec.to_builtins(data), sort_keys=False), nl=False)
    return form in ("json", "yaml")


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=None, pad_edge=False, padding=(0, 3, 0, 0))
    for row in rows:
        table.add_row(*(styled(cell or "<none>") for cell in row))
    console = _console()
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def show_tree(node: Branch, first: str = "", rest: str = "") -> None:
    """Commands are never wrapped, so that they can be pasted."""
    text = styled(node.text, node.kind)
    text.truncate(_MAX_LINE, overflow="ellipsis")
    show(first, text)
    if node.command:
        show(rest + ("│ " if node.children else "  "), Text(f"$ {printable(node.command)}", style="dim"))
    for number, child in enumerate(node.children, 1):
        branch, trunk = ("└── ", "    ") if number == len(node.children) else ("├── ", "│   ")
        show_tree(child, rest + branch, rest + trunk)


def _console() -> Console:
    return Console(width=100_000, highlight=False, force_terminal=sys.stdout.isatty())
