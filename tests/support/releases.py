"""Replicas of two releases side by side, with a count of what each writes. The earlier one comes from git's history."""

import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.kcp import LIFT_DELAY
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from tests.support.tenancy import eventually

ROOT = Path(__file__).parents[2]
QUIET_SECONDS = 2 * LIFT_DELAY + 1  # longer than either release waits before it takes a step
MAX_WRITES = 60  # of both replicas in a workspace's whole life, with those that lose a conflict. About 30 are usual.


def check_out(commit, folder):
    done = subprocess.run(["git", "archive", f"--output={folder}/tar", commit], cwd=ROOT)
    assert done.returncode == 0, f"this test needs commit {commit}; in a shallow clone, run git fetch --unshallow"
    subprocess.run(["tar", "-xf", "tar"], cwd=folder, check=True)
    return folder


@contextmanager
def observed_replica(box, *flags, source=None):
    with closing(Saboteur(box)) as saboteur, Replica(box, *flags, backend=saboteur.url, source=source) as replica:
        yield SimpleNamespace(replica=replica, saboteur=saboteur, controller=replica.client("user-1"))


def writes(workspace, *replicas):
    """How many each has tried."""
    targets = (workspace.url, f"/clusters/{workspace.cluster}/apis/core.kcp.io/")
    return [
        sum(seen.method != "GET" and seen.target.startswith(targets) for seen in [*one.saboteur.seen])
        for one in replicas
    ]


def await_rest(replicas, workspaces):
    def counts():
        return [sum(writes(workspace, *replicas)) for workspace in workspaces]

    def quiet():
        before = counts()
        assert max(before) <= MAX_WRITES, f"the replicas undo each other's writes: {before}"
        time.sleep(QUIET_SECONDS)
        return counts() == before

    eventually(quiet, "the writes to end")
