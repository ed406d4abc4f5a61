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


def paste(box, command, *, retries=2, **variables):
    """Runs a printed command in another shell, which has no kubeconfig of its own, and answers yes.

    A command that edits with jq is run again after a Conflict, as the runbook says.
    """
    env = {"KUBECONFIG": "/absent", "KUBECACHEDIR": box.directory / "cache", **variables}
    try:
        return run(["bash", "-o", "pipefail", "-c", command], env=env, input="y\n", cwd="/")
    except AssertionError as failure:
        if not retries or "| jq " not in command or "Error from server (Conflict)" not in str(failure):
            raise
    return paste(box, command, retries=retries - 1, **variables)
