"""`vwgate backup`, `restore` and `diff` against kubectl, on the same objects in the same run."""

import asyncio
import base64
import json
import os
import random
import statistics
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pyrage

from proxy.api.durations import now
from proxy.api.objects import Resource
from vwgate.archive.encryption import encrypt
from vwgate.archive.layout import Manifest
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.store.catalog import publish
from vwgate.archive.store.folder import Folder
from vwgate.archive.tarball import Packer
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


def measure_restores(box: Sandbox, objects: int) -> dict[str, float]:
    commands = _Commands(box, objects)
    source = box.admin.create_workspace("source")
    manifests = commands.manifests(OBJECT_BYTES)
    created = commands.measure(commands.kubectl(source, "create", "--validate=false", "-f", manifests))
    commands.backup("source")
    whole = commands.restore("source", "copy")
    one = _typical([commands.restore_one("source", "copy") for _ in range(_TURNS)])
    commands.pack("applied", "Apply")
    applied = commands.restore("applied", "applied")
    return {
        "kubectl create, s": created.seconds,
        "Whole restore, s": whole.seconds,
        "Times as fast as kubectl": created.seconds / whole.seconds,
        "Whole restore of server-side applied objects, s": applied.seconds,
        "Times as fast as kubectl create": created.seconds / applied.seconds,
        "One object, s": one.seconds,
        "Whole restore, in times that": whole.seconds / one.seconds,
        "diff, s": commands.diff("source", "copy").seconds,
    }


def measure_large_restore(box: Sandbox, objects: int) -> dict[str, float]:
    commands = _Commands(box, objects)
    commands.pack("large", "Update")
    costs = {"restore": commands.restore("large", "large"), "diff": commands.diff("large", "large")}
    return {
        f"{work}, {unit}": value for work, cost in costs.items() for unit, value in zip(("s", "MB"), cost, strict=True)
    }


def measure(command: Sequence[str], folder: Path) -> Cost:
    report = folder / "cost"
    subprocess.run([sys.executable, "-S", "-c", _MEASURE, report, *command], stdout=subprocess.DEVNULL, check=True)
    seconds, peak = map(float, Path(report).read_text().split())
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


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
        self._recipient = identity.to_public()

    def manifests(self, size: int) -> str:
        with (path := self._folder / "objects.json").open("w") as file:
            file.writelines(f"{document}\n" for document in self._documents(size, dict))
        return str(path)

    def _documents(self, size: int, more: Callable[[], dict[str, object]]) -> Iterator[str]:
        """The data is random, which is the worst case for an archive."""
        noise = random.Random(size)
        for number in range(self._objects):
            data = {"noise": base64.b64encode(noise.randbytes((size - _OVERHEAD) * 3 // 4)).decode()}
            metadata = {"name": f"object-{number}", "namespace": "default"} | more()
            yield json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})

    def pack(self, name: str, operation: str) -> None:
        """The archive of a workspace that kubectl would take too long to fill. Its objects have one field manager."""
        fields = {"f:data": {"f:noise": {}} | ({".": {}} if operation == "Update" else {})}
        manager = {"manager": "tool", "operation": operation, "apiVersion": "v1", "fieldsType": "FieldsV1"}
        managers = [manager | {"fieldsV1": fields}]
        documents = self._documents(OBJECT_BYTES, lambda: {"uid": str(uuid.uuid4()), "managedFields": managers})
        place = {"cluster": name, "path": f"root:{name}", "parent": "root", "type": "root:universal"}
        times = {"started_at": now(), "finished_at": now(), "deleted_at": None}
        with closing(TemporaryStream()) as plain, closing(TemporaryStream()) as content:
            packer = Packer(plain, 0)
            for document in documents:
                packer.add(Resource("", "v1", "configmaps", "ConfigMap"), [document.encode()])
            index = packer.finish(**place, **times, revision="1", series="bench")
            encrypt(plain, content, [self._recipient])
            stored = {"size": content.size, "sha256": content.digest.hexdigest(), "tar_size": packer.tar_size}
            manifest = Manifest(**index.described(), **stored, encrypted=True)
            asyncio.run(publish(Folder(str(self._folder / name)), content, manifest))

    def kubectl(self, cluster: str, *words: str) -> list[str]:
        kubeconfig = self._box.kubeconfig("admin", f"{self._box.shards[0]}/clusters/{cluster}")
        return [find_binary("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={self._folder}/cache", *words]

    def backup(self, name: str) -> Cost:
        return self._vwgate("backup", f"root:{name}", f"--to={self._folder / name}", f"--recipient={self._recipient}")

    def restore(self, name: str, into: str) -> Cost:
        cost = self._vwgate("restore", *self._archive(name), f"--into=root:{into}")
        page = self._box.admin.client.get(f"/clusters/root:{into}{_CONFIGMAPS}?limit=1").json()
        if page["metadata"]["remainingItemCount"] + 1 < self._objects:
            raise RuntimeError(f"root:{into} lacks some objects")
        return cost

    def restore_one(self, name: str, into: str) -> Cost:
        client, lost = self._box.admin.client, f"/clusters/root:{into}{_CONFIGMAPS}/object-{self._objects // 2}"
        client.delete(lost).raise_for_status()
        only = f"--only=cm/{lost.rpartition('/')[2]}"
        cost = self._vwgate("restore", *self._archive(name), f"--into=root:{into}", "--existing", only)
        client.get(lost).raise_for_status()
        return cost

    def diff(self, name: str, against: str) -> Cost:
        """It fails if a ConfigMap differs."""
        return self._vwgate("diff", *self._archive(name), f"--against=root:{against}", "--only=configmaps")

    def _archive(self, name: str) -> tuple[str, str]:
        return str(max((self._folder / name).glob("*/*.age"))), f"--identity={self._folder}/key"

    def measure(self, command: Sequence[str]) -> Cost:
        return measure(command, self._folder)

    def _vwgate(self, *words: str) -> Cost:
        return self.measure([sys.executable, "-m", "vwgate", *words, f"--kubeconfig={self._box.admin_kubeconfig}"])
