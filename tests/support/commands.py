"""Runs a command in this process, which saves the second that Python takes to start."""

import json
from unittest.mock import patch

from click.testing import CliRunner

from tests.support.kcp import run
from vwgate.cli import main


def invoke(kubeconfig, *words, code=0):
    with patch("vwgate.logs.configure_logging"):  # it would keep the runner's stream after that has closed
        result = CliRunner().invoke(
            main, [*map(str, words)], env={"KUBECONFIG": str(kubeconfig)}, catch_exceptions=False
        )
    assert code in (None, result.exit_code), result.output
    return result


def why_nodes(kubeconfig, *words):
    def walk(node):
        yield node
        for child in node.get("children", ()):
            yield from walk(child)

    return [*walk(json.loads(invoke(kubeconfig, "why", *words, "-o", "json").stdout))]


def paste(box, command, **variables):
    """Runs a printed command in another shell, which has no kubeconfig of its own, and answers yes."""
    env = {"KUBECONFIG": "/absent", "KUBECACHEDIR": box.directory / "cache", **variables}
    return run(["bash", "-o", "pipefail", "-c", command], env=env, input="y\n", cwd="/")
