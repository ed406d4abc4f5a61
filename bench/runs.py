"""`vwgate backup --all` against a loop of `kubectl get`, and its memory with many workspaces."""

import json
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pyrage

from bench.archives import Cost, measure
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child, free_port

OBJECTS = 100
SAMPLE = 30  # of the workspaces, over which kubectl loops
_CHANGED = 3
_CONFIGMAPS = "/api/v1/namespaces/default/configmaps"


def measure_runs(box: Sandbox, workspaces: int) -> dict[str, float]:
    def fill(number: int) -> str:
        cluster = box.admin.create_workspace(f"team-{number}")
        box.admin.create(cluster, _CONFIGMAPS, {"metadata": {"name": "object-0"}})
        for count in range(1, OBJECTS):
            document = {"metadata": {"name": f"object-{count}"}, "data": {"text": f"{cluster} {count} " * 50}}
            shard.post(f"/clusters/{cluster}{_CONFIGMAPS}", json=document).raise_for_status()
        return cluster

    with box.client("shard-admin", box.shards[0]) as shard, ThreadPoolExecutor(8) as threads:
        clusters = [*threads.map(fill, range(workspaces))]
        wait_for(lambda: psutil.cpu_percent(2) < 25, "the machine to be quiet", 1800)
        return compare_runs(box, clusters)


def compare_runs(box: Sandbox, clusters: Sequence[str]) -> dict[str, float]:
    """Both programs talk straight to the shard, as the same user."""
    folder, sample = box.directory / "runs", clusters[:SAMPLE]
    connection = [f"--kubeconfig={box.admin_kubeconfig}", "--context=shard-base"]
    backup = _backup(folder, *connection)
    kubectl = [find_binary("kubectl"), *connection, f"--cache-dir={folder}/cache"]
    servers = [f"--server={box.shards[0]}/clusters/{cluster}" for cluster in sample]
    kinds = subprocess.check_output([*kubectl, servers[0], "api-resources", "--verbs=list", "-o", "name"], text=True)
    gets = ([*kubectl, server, "get", ",".join(kinds.split()), "-A", "-o", "json"] for server in servers)
    loop = sum(measure(get, folder).seconds for get in gets) * len(clusters) / len(sample)
    first, before = measure(backup, folder), _archives(folder)
    for cluster in clusters[:_CHANGED]:
        box.admin.create(cluster, _CONFIGMAPS, {"metadata": {"generateName": "new-"}})
    second = measure(backup, folder)
    return {
        f"kubectl, s, scaled up from {len(sample)} workspaces": loop,
        "First run, s": first.seconds,
        "Times as fast as kubectl": loop / first.seconds,
        "Archives written": before,
        f"Run after {_CHANGED} have changed, s": second.seconds,
        "Times as fast as the first": first.seconds / second.seconds,
        "Archives written then": _archives(folder) - before,
        "Peak memory, MB": max(first.megabytes, second.megabytes),
    }


def measure_many(folder: Path, workspaces: int, objects: int = 10) -> dict[str, float]:
    port, folder = free_port(), folder / "many"
    cluster = {"name": "fake", "cluster": {"server": f"http://127.0.0.1:{port}"}}
    contexts = [{"name": "fake", "context": {"cluster": "fake"}}]
    backup = _backup(folder, f"--kubeconfig={folder}/kubeconfig")
    (folder / "kubeconfig").write_text(
        json.dumps({"clusters": [cluster], "contexts": contexts, "current-context": "fake"})
    )
    fake = Child("fake", [sys.executable, "-m", "bench.fake_workspaces", port, workspaces, objects], folder)

    def listens() -> bool:
        fake.require_running()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    try:
        wait_for(listens, "the fake shard")
        costs: list[Cost] = [measure(backup, folder) for _ in range(2)]
    finally:
        fake.stop()
    return {
        "First run, s": costs[0].seconds,
        "Second run, s": costs[1].seconds,
        "Archives written": _archives(folder),
        "Peak memory, MB": max(cost.megabytes for cost in costs),
    }


def _backup(folder: Path, *connection: str) -> list[str]:
    folder.mkdir()
    recipient = pyrage.x25519.Identity.generate().to_public()
    return [
        sys.executable,
        "-m",
        "vwgate",
        "backup",
        "--all",
        f"--to={folder}/store",
        f"--recipient={recipient}",
        *connection,
    ]


def _archives(folder: Path) -> int:
    return sum(1 for _ in folder.glob("store/*/*.age"))
