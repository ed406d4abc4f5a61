"""The record of what the last release offers, and the comparison with what the code offers now."""

import inspect
import re
from pathlib import Path

import click
import yaml

RELEASED = yaml.safe_load((Path(__file__).parents[1] / "unit/released.yaml").read_text())

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def changes(released, current, path=""):
    """What has been removed or changed.

    Mappings and sets may grow, what was required may become optional, and an argument may take more values.
    """
    if isinstance(released, dict) and isinstance(current, dict):
        found = [f"{path}/{key} is gone" for key in released if key not in current]
        for key in (key for key in released if key in current):
            found += changes(released[key], current[key], f"{path}/{key}")
        return found
    if isinstance(released, set) and isinstance(current, set):
        return [f"{path}/{member} is gone" for member in sorted(released - current)]
    if path.endswith("/required") and current is False:
        return []
    if re.search("argument [0-9]/takes$", path) and current == "many":
        return []
    return [] if released == current else [f"{path} was {released!r}, and is now {current!r}"]


def signature_changes(parameters, function):
    """Why a call that fits the released parameters, written as in a `def`, could now fail or mean something else."""
    released = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    current = inspect.signature(function).parameters
    positions = {name: n for n, (name, now) in enumerate(current.items()) if now.kind is now.POSITIONAL_OR_KEYWORD}
    found = []
    for position, (name, old) in enumerate(released.items()):
        now = current.get(name)
        if now is None:
            found.append(f"{name} is gone")
        elif old.default is not old.empty and now.default != old.default:
            found.append(f"{name} has another default")
        elif old.kind is old.POSITIONAL_OR_KEYWORD and positions.get(name) != position:
            found.append(f"{name} has moved")
        elif now.kind is not old.kind and (old.kind in _VARIADIC or name not in positions):
            found.append(f"{name} is passed in another way")
    return found + [
        f"{name} is new and required"
        for name, now in current.items()
        if name not in released and now.default is now.empty and now.kind not in _VARIADIC
    ]


def describe(command):
    """A click command's flags by each of their spellings, and its arguments by their positions."""
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    described = {f"argument {n}": _describe_parameter(argument) for n, argument in enumerate(arguments, 1)}
    return described | {spelling: _describe_parameter(option) for option in options for spelling in option.opts}


def _describe_parameter(parameter):
    info = parameter.to_info_dict()
    count = "many" if parameter.multiple or parameter.nargs == -1 else "one"
    takes = "nothing" if info.get("is_flag") else count
    described = {"takes": takes, "default": info["default"], "required": parameter.required}
    if isinstance(parameter.type, click.Choice):
        described["choices"] = set(parameter.type.choices)
    return described


def fields(document, prefix=""):
    """The JSON type of each field in a document, by a name such as items[].path."""
    found = {}
    if isinstance(document, list):
        for item in document:
            found |= fields(item, f"{prefix}[]")
    elif isinstance(document, dict):
        for key, value in document.items():
            name = f"{prefix}.{key}" if prefix else key
            found |= {name: type(value).__name__} | fields(value, name)
    return found
