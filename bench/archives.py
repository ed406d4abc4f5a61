"""`vwgate backup` and `vwgate restore` against kubectl, on the same objects in the same run."""

import base64
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyrage

from vwgate.sandbox import Sandbox
from vwgate.sandbox.binaries import find_binary

OBJECT_BYTES = 2_700
_OVERHEAD = 450  # of a ConfigMap's JSON, around its data
_TURNS = 3
_CONFIGMAPS = "/api/v1/namespaces/default/configmaps"
# A child's peak memory counts what its parent had when it forked, so a small process starts it.
_MEASURE = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[2], sys.argv[2:]), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - started} {usage.ru_maxrss}")
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


class ArchiveMeasurement(NamedTuple):
    work: str
    ours: Cost
    kubectl: Cost | None


def measure_archives(box: Sandbox, objects: int) -> Iterator[ArchiveMeasurement]:
    commands = _Commands(box, objects)
    source = box.admin.create_workspace("source")
    created = commands.measure(
        commands.kubectl(source, "create", "--validate=false", "-f", commands.manifests(OBJECT_BYTES))
    )
    kinds = subprocess.check_output(commands.kubectl(source, "api-resources", "--verbs=list", "-o", "name"), text=True)
    get_all = commands.kubectl(source, "get", ",".join(kinds.split()), "-A", "-o", "json")
    turns = [(commands.backup("source"), commands.measure(get_all)) for _ in range(_TURNS)]
    yield ArchiveMeasurement("backup", _typical([ours for ours, _ in turns]), _typical([theirs for _, theirs in turns]))
    yield ArchiveMeasurement("restore", commands.restore("source", "copy"), created)

    large = box.admin.create_workspace("large")
    commands.measure(commands.kubectl(large, "create", "--validate=false", "-f", commands.manifests(10 * OBJECT_BYTES)))
    yield ArchiveMeasurement("backup, ten times the bytes", commands.backup("large"), None)
    yield ArchiveMeasurement("restore, ten times the bytes", commands.restore("large", "large-copy"), None)


def _typical(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


class _Commands:
    """Both programs talk straight to the shard, as the same user."""

    def __init__(self, box: Sandbox, objects: int) -> None:
        self._box = box
        self._objects = objects
        self._folder = box.directory / f"archives-{os.urandom(4).hex()}"
        self._folder.mkdir()
        identity = pyrage.x25519.Identity.generate()
        (self._folder / "key").write_text(str(identity))
        self._recipient = str(identity.to_public())

    def manifests(self, size: int) -> str:
        """The data is random, which is the worst case for an archive."""
        noise, path = random.Random(size), self._folder / "objects.json"
        with path.open("w") as file:
            for number in range(self._objects):
                data = {"noise": base64.b64encode(noise.randbytes((size - _OVERHEAD) * 3 // 4)).decode()}
                metadata = {"name": f"object-{number}", "namespace": "default"}
                print(
                    json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}), file=file
                )
        return str(path)

    def kubectl(self, cluster: str, *words: str) -> list[str]:
        kubeconfig = self._box.kubeconfig("admin", f"{self._box.shards[0]}/clusters/{cluster}")
        return [find_binary("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={self._folder}/cache", *words]

    def backup(self, name: str) -> Cost:
        return self._vwgate("backup", f"root:{name}", f"--to={self._folder / name}", f"--recipient={self._recipient}")

    def restore(self, name: str, into: str) -> Cost:
        archive = max((self._folder / name).glob("*/*.age"))
        cost = self._vwgate("restore", str(archive), f"--into=root:{into}", f"--identity={self._folder}/key")
        page = self._box.admin.client.get(f"/clusters/root:{into}{_CONFIGMAPS}?limit=1").json()
        if page["metadata"]["remainingItemCount"] + 1 < self._objects:
            raise RuntimeError(f"root:{into} lacks some objects")
        return cost

    def measure(self, command: Sequence[str]) -> Cost:
        report = self._folder / "cost"
        subprocess.run([sys.executable, "-S", "-c", _MEASURE, report, *command], stdout=subprocess.DEVNULL, check=True)
        seconds, peak = map(float, Path(report).read_text().split())
        return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)

    def _vwgate(self, *words: str) -> Cost:
        return self.measure([sys.executable, "-m", "vwgate", *words, f"--kubeconfig={self._box.admin_kubeconfig}"])
