"""How a group lists its commands, what it suggests for a word that is none, and how it reports an error."""

import sys
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import click

from routing.apierrors import StatusError
from vwgate.cli.flags import error_code
from vwgate.errors import UserError, printable, without_keys

# Each of these lets data be destroyed. Someone who is looking for another command must not be led to one.
_NEVER_SUGGESTED = {"approve", "archive", "clear", "override", "purge", "release", "resume", "run", "unhold"}
_NEVER_SUGGESTED |= {"erase", "prune"}
_MEANT = {"undo": "undelete", "recover": "undelete", "hold": "legal-hold", "stop": "pause"}


class Commands(click.Group):
    def __init__(self, *, sections: Mapping[str, Sequence[click.Command]] = {}, **attributes: Any) -> None:
        super().__init__(commands=[*chain(*sections.values())], **attributes)
        self._sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in (self._sections or {"Commands": [*self.commands.values()]}).items():
            with formatter.section(title):
                formatter.write_dl([(f"{one.name:{width}}", one.get_short_help_str(sys.maxsize)) for one in commands])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        word, plural = args[0], self.commands.get(f"{args[0]}s")
        if isinstance(plural, click.Group) and plural.commands.keys() & args[1:2] and not ctx.resilient_parsing:
            raise click.UsageError(f"Did you mean '{ctx.command_path} {plural.name} {args[1]}'?", ctx)
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:
            if _MEANT.get(word) in self.commands:
                raise click.NoSuchCommand(
                    word, f"No such command {word!r}. Did you mean {_MEANT[word]!r}?", ctx=ctx
                ) from None
            raise click.NoSuchCommand(word, possibilities=self.commands.keys() - _NEVER_SUGGESTED, ctx=ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if (text := without_keys(error.format_message())) != error.format_message():
                raise click.UsageError(text, error.ctx) from None
            raise
        except (UserError, StatusError) as error:
            click.echo(UserError(error).line(), err=True)
            for note in getattr(error, "__notes__", ()):
                click.echo(printable(note), err=True)
            sys.exit(error_code(ctx))
