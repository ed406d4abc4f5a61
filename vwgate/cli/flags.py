"""Flags and flag types that several commands share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False)
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = r"([0-9]+(?:\.[0-9]+)?)(ms|s|m|h|d)"


class Duration(click.ParamType[float]):
    """Go's durations, and days."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if value != "0" and not re.fullmatch(f"(?:{_TERM})+", str(value)):
            self.fail(f"{value!r} is not a duration; give a unit, as in 30s, 5m, 1h30m or 2d", param, ctx)
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, str(value)))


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
