"""Writes docs/reference/flags.md from the commands themselves."""

import click

from vwgate.cli import main

_SHARED = ("kubeconfig", "context", "server", "token", "certificate_authority")


def table(options, context):
    rows = [option.get_help_record(context) for option in options]
    cells = [(flag.replace("|", "\\|"), text.replace("  [", " [")) for flag, text in rows]
    return (
        ["| Flag | Meaning |", "| --- | --- |", *(f"| `{flag}` | {text} |" for flag, text in cells), ""] if rows else []
    )


def commands(group, prefix=""):
    """Each command with its full name, a group before its subcommands."""
    for name, command in sorted(group.commands.items()):
        yield prefix + name, command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")


def reference():
    status = main.commands["status"]
    lines = ["# Commands and flags", "", "Commands that talk to a server take kubectl's connection flags:", ""]
    lines += table([option for option in status.params if option.name in _SHARED], click.Context(status))
    for name, command in commands(main):
        context = click.Context(command, info_name=name, **command.context_settings)
        shared = _SHARED if {*_SHARED} <= {option.name for option in command.params} else ()
        usage = " ".join(["vwgate", name, *command.collect_usage_pieces(context)[1:]])
        lines += [f"## `{usage}`", "", command.get_short_help_str(limit=200), ""]
        lines += table([o for o in command.params if isinstance(o, click.Option) and o.name not in shared], context)
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
