"""What --help shows, and what a typo is answered with."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from tests.support.reference import commands
from vwgate.cli import main

COMMANDS = dict(commands(main))


def output(line):
    return CliRunner().invoke(main, line.split(), prog_name="vwgate").output


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_listed_with_its_whole_summary(name):
    group, _, word = name.rpartition(" ")
    summary = re.match(r".*?\.(?=\s|$)", " ".join(COMMANDS[name].help.split()))[0]
    assert f" {word} {summary}" in " ".join(output(f"{group} --help").split())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_s_help_has_examples_that_it_can_parse(name):
    examples = output(f"{name} --help").partition("Examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        command, (_, *words) = main, shlex.split(re.split(r" [|>] ", example)[0])
        assert " ".join(words).startswith(name)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        given, surplus, _ = command.make_parser(click.Context(command)).parse_args(words)
        assert surplus == []
        assert [
            one.name for one in command.params if one.required and not isinstance(given.get(one.name), str | tuple)
        ] == []


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        ("undo", ["undelete"]),
        ("hold", ["legal-hold"]),
        ("stauts", ["status"]),
        ("unhlod", []),
        ("prune", ["pause"]),
        ("purg", []),
        ("relase", ["restore"]),
        ("legal-hold clean", []),
        ("legal-hold lst", ["list", "set"]),
        ("archive list ./store -o json", ["vwgate archives list"]),
        ("archive verify ./store", ["vwgate archives verify"]),
    ],
)
def test_a_typo_never_leads_to_a_destructive_command(typed, suggested):
    found = re.findall(r"'([^']+)'", output(typed).partition("Did you mean")[2])
    assert found == suggested
