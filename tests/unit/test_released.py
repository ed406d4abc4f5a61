"""What the last release offers is still there. Additions pass; removals and changed defaults fail.

Metrics, JSON output and stored names need a server, so tests/e2e/test_compatibility.py checks those.
"""

import inspect
import pkgutil
import subprocess
import sys
import tomllib
from functools import reduce
from pathlib import Path

import pytest
import yaml

import vwgate
from tests.support.released import RELEASED, changes, describe, signature_changes
from vwgate.sandbox import Sandbox

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MAIN = pkgutil.resolve_name(PROJECT["scripts"]["vwgate"])


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_arguments_flags_and_defaults(name):
    command = reduce(lambda group, word: group.commands[word], name.removeprefix("vwgate").split(), MAIN)
    released, current = RELEASED["commands"][name], describe(command)
    assert changes(released, current) == []
    assert [added for added in current.keys() - released.keys() if current[added]["required"]] == []


@pytest.mark.parametrize(
    ("words", "code"),
    [
        pytest.param(["--version"], 0, id="success"),
        pytest.param(["-h"], 0, id="short-help"),
        pytest.param(["why", "Not/A/Name"], 1, id="error"),
        pytest.param(["why"], 2, id="usage"),
    ],
)
def test_exit_codes(words, code):
    assert subprocess.run([sys.executable, "-m", "vwgate", *words], capture_output=True).returncode == code


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_function_or_class_keeps_its_signature(name):
    assert signature_changes(RELEASED["signatures"][name], pkgutil.resolve_name(name)) == []


def test_the_library_keeps_its_names_and_attributes():
    assert {"Connection", "Controller", "RetryAfter", "UserError", "Workspace"} <= set(vwgate.__all__)
    assert issubclass(vwgate.UserError, Exception)
    assert inspect.iscoroutinefunction(vwgate.Controller.serve)
    attributes = {"cluster": "c1", "path": "root:a", "object": {"kind": "LogicalCluster"}, "server": "https://a"}
    workspace = vwgate.Workspace(**attributes)
    assert {name: getattr(workspace, name) for name in attributes} == attributes


def test_the_fixture_keeps_its_name_and_attributes(tmp_path):
    plugins = map(pkgutil.resolve_name, PROJECT["entry-points"]["pytest11"].values())
    assert any(hasattr(plugin, "vwgate_sandbox") for plugin in plugins)
    sandbox = Sandbox(tmp_path, kcp="")
    assert [name for name in ("gateway", "shards", "ca", "tokens") if not hasattr(sandbox, name)] == []


@pytest.mark.parametrize("release", ["chart values", "chart values of 2b9f45a"])
def test_the_chart_keeps_its_values(release):
    assert changes(RELEASED[release], yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())) == []


@pytest.mark.parametrize(
    ("current", "compatible"),
    [
        pytest.param({"a": {"default": 1, "choices": {"x"}}}, True, id="same"),
        pytest.param({"a": {"default": 1, "choices": {"x", "y"}, "more": 2}, "b": 3}, True, id="additions"),
        pytest.param({}, False, id="removed"),
        pytest.param({"a": {"default": 2, "choices": {"x"}}}, False, id="changed-default"),
        pytest.param({"a": {"default": 1, "choices": {"y"}}}, False, id="removed-choice"),
    ],
)
def test_the_comparison_of_records(current, compatible):
    assert (changes({"a": {"default": 1, "choices": {"x"}}}, current) == []) is compatible


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        pytest.param(lambda a, b=1, *, c=2: None, True, id="same"),
        pytest.param(lambda a=0, b=1, d=3, c=2, **more: None, True, id="additions"),
        pytest.param(lambda a, b=1: None, False, id="removed"),
        pytest.param(lambda a, b=1, *, c=3: None, False, id="changed-default"),
        pytest.param(lambda a, b, *, c=2: None, False, id="now-required"),
        pytest.param(lambda a, d=3, b=1, *, c=2: None, False, id="moved"),
        pytest.param(lambda a, *, b=1, c=2: None, False, id="now-keyword-only"),
        pytest.param(lambda a, b=1, *, c=2, d: None, False, id="new-and-required"),
    ],
)
def test_the_comparison_of_signatures(function, compatible):
    assert (signature_changes("a, b=1, *, c=2", function) == []) is compatible
