"""Printing in kubectl's manner: plain columns, JSON or YAML, and colour only on a terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import click
import msgspec
import yaml
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from vwgate.errors import printable

_STYLES = {
    "workspace": "bold",
    "ok": "green",
    **dict.fromkeys(("hold", "retention", "legal-hold", "frozen"), "cyan"),
    **dict.fromkeys(("unseen", "warn", "problem", "unconfirmed", "paused", "postponed"), "yellow"),
    **dict.fromkeys(("fail", "lost"), "red"),
}
_UNESCAPED = re.compile(r"[^\n -~]")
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
        click.echo(_UNESCAPED.sub(_escaped, msgspec.json.format(msgspec.json.encode(data)).decode()))
    elif form == "yaml":
        click.echo(yaml.safe_dump(msgspec.to_builtins(data), sort_keys=False), nl=False)
    return form in ("json", "yaml")


def _escaped(found: re.Match[str]) -> str:
    """JSON must escape only the first 32 control characters, and a terminal acts on others too."""
    return found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1]


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, *([printable(cell or "<none>") for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) + 3 for column in zip(*lines, strict=True)]
    for line in lines:
        text = "".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        click.echo(click.style(text, bold=True) if line is header else text)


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
