"""Flags and flag types that several commands share."""

from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar

import click

from vwgate.errors import UserError, printable

if TYPE_CHECKING:
    from datetime import datetime

    from routing.lifecycle import Audience

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False)
NO_ANSWER = 2
_ERROR_CODE = "vwgate.error_code"


class Duration(click.ParamType[float]):
    """Go's durations, and days."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from proxy.api.durations import parse_duration

        duration = parse_duration(str(value))
        if duration is None:
            self.fail(f"{value!r} is not a duration; give a unit, as in 30s, 5m, 1h30m or 2d", param, ctx)
        return duration.total_seconds()


class TimeOrAge(click.ParamType["datetime"]):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> "datetime":
        from contextlib import suppress
        from datetime import datetime

        from proxy.api.durations import now, parse_duration

        with suppress(ValueError):
            age = parse_duration(value)
            if (moment := datetime.fromisoformat(value.upper()) if age is None else now() - age).tzinfo:
                return moment
        raise click.BadParameter(f"{value!r} is no time with a zone, as in 2026-03-01T12:00:00Z, and no age, as in 2h")


def pairs(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if bad := [value for value in values if not all(value.partition("="))]:
        raise click.BadParameter(f"write {bad[0]!r} as NAME=VALUE")
    return {name: value for name, _, value in (pair.partition("=") for pair in values)}


def words(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """A list as kube-apiserver takes it: repeated, with commas, or both."""
    return tuple(word.strip() for value in values for word in value.split(",") if word.strip())


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


kubeconfig_flags = options(
    click.option(
        "--kubeconfig",
        type=click.Path(dir_okay=False),
        help="The kubeconfig to use, in place of KUBECONFIG or ~/.kube/config.",
    ),
    click.option("--context", metavar="NAME", help="The kubeconfig's context to use."),
)

_CONNECTION = ("kubeconfig", "context", "server", "token", "certificate_authority", "as_user", "as_groups")


def examples(*lines: str) -> str:
    """An epilog, which click does not wrap."""
    return "\n".join(["\b", "Examples:", *(f"  vwgate {line}" for line in lines)])


def output_flag(*more: str) -> Callable[[F], F]:
    return click.option("-o", "--output", type=click.Choice(["json", "yaml", *more]), help="The output format.")


def exit_code_flag(when: str) -> Callable[[F], F]:
    """As in `git diff`. The command takes `exit_code`, prints its answer, and then calls `sys.exit(1)` if both hold."""

    def remember(ctx: click.Context, _param: click.Parameter, given: bool) -> bool:
        if given:
            ctx.meta[_ERROR_CODE] = NO_ANSWER
        return given

    text = f"Exit with 1 if {when}, with 0 if not, and with {NO_ANSWER} if it cannot tell."
    return click.option("--exit-code", is_flag=True, callback=remember, help=text)


def answers_by_exit_code(command: Callable[..., Any]) -> Callable[..., Any]:
    """For a command that always behaves as others do with --exit-code."""

    @wraps(command)
    def run(**flags: Any) -> Any:
        click.get_current_context().meta[_ERROR_CODE] = NO_ANSWER
        return command(**flags)

    return run


def error_code(ctx: click.Context) -> int:
    """With --exit-code, 1 is an answer, and a script must be able to tell an error from it."""
    return int(ctx.meta.get(_ERROR_CODE, 1))


yes_flag = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
dry_run_flag = click.option("--dry-run", is_flag=True, help="Check that it would work, and change nothing.")
reason_flag = click.option("--reason", default="", help="Why, for the gateway's audit log.")
change_flags = options(yes_flag, dry_run_flag, output_flag())
initializer_flag = click.option("--initializer", is_flag=True, help="The name is an initializer's.")
audience_flags = options(
    click.option("--terminator", metavar="CLUSTER:TYPE", help="A terminator, such as root:archive."),
    click.option("--initializer", metavar="CLUSTER:TYPE", help="An initializer, in place of a terminator."),
)


def controller_flags(concurrency: int, timeout: str, job: str) -> Callable[[F], F]:
    def positive(_ctx: click.Context, _param: click.Parameter, seconds: float) -> float:
        if seconds <= 0:
            raise UserError("--timeout must be more than 0s")
        return seconds

    shown = partial(click.option, show_default=True)
    return options(
        shown(
            "--concurrency",
            default=concurrency,
            type=click.IntRange(min=1),
            metavar="N",
            help=f"How many {job}s at once.",
        ),
        shown("--timeout", default=timeout, type=Duration(), callback=positive, help=f"When one {job} is given up."),
        click.option("--once", is_flag=True, help="Try those that wait now, then exit: with 0 if all were released."),
    )


def audience_of(terminator: str | None, initializer: str | None) -> "Audience | None":
    from routing.lifecycle import INITIALIZING, TERMINATING
    from vwgate.endpoint import parse_audience

    if terminator is not None and initializer is not None:
        raise UserError("pass --terminator or --initializer, not both")
    if terminator is not None:
        return parse_audience(TERMINATING, terminator)
    return None if initializer is None else parse_audience(INITIALIZING, initializer)


def _not_empty(_ctx: click.Context, _param: click.Parameter, user: str | None) -> str | None:
    """An unset shell variable must not make a command act with the caller's own rights."""
    if user == "":
        raise click.BadParameter("give a user's name, or leave the flag out")
    return user


def connected(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds kubectl's connection flags, hands them to the command as one Connection, and runs it if it is async."""

    @options(
        kubeconfig_flags,
        click.option("-s", "--server", metavar="URL", help="The gateway's or kcp's address."),
        click.option("--token", help="A bearer token, in place of the kubeconfig's user."),
        click.option("--certificate-authority", type=FILE, help="The CA that signed the server's certificate."),
        click.option("--as", "as_user", metavar="USER", callback=_not_empty, help="A user to impersonate."),
        click.option("--as-group", "as_groups", metavar="GROUP", multiple=True, help="A group to impersonate too."),
    )
    @wraps(command)
    def run(**flags: Any) -> None:
        import asyncio

        from vwgate.kubeconfig import Connection
        from vwgate.logs import configure_logging

        configure_logging()
        outcome = command(Connection(**{name: flags.pop(name) for name in _CONNECTION}), **flags)
        if outcome is not None:
            asyncio.run(outcome)

    return run


def confirm(question: str, *, yes: bool) -> None:
    try:
        if yes or click.confirm(printable(question), err=True):
            return
    except click.Abort:
        click.echo(err=True)
    raise UserError("nothing was changed; answer y, or pass --yes")
