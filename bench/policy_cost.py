"""Measures what the admission policies cost the real kcp that VWGATE_KCP names, with no gateway running."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from authz.patches import MERGE
from proxy.api import kcp
from vwgate.endpoint import Doc
from vwgate.ops.policies import documents
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

_ADMISSION = "admissionregistration.k8s.io/v1"
_OURS, _KCPS = "vwgate/deletion", "core.kcp.io/logicalcluster"
_REQUESTS = "authenticated_user_requests"
_CREATIONS = 20
_SETTLE_SECONDS = 15
_COLUMNS = (
    "Policies",
    "Idle processor, ms/s",
    "Own requests, /s",
    "Live heap, MB",
    "Resident, MB",
    "POST a Workspace, ms",
    "Until Ready, ms",
)


def mutating_policy() -> list[Doc]:
    """The other design. It comes on top of the shipped policies, which older Workspaces would still need."""
    rule = {
        "apiGroups": ["tenancy.kcp.io"],
        "apiVersions": ["*"],
        "resources": ["workspaces"],
        "operations": ["CREATE"],
    }
    finalizers = f"object.metadata.?finalizers.orValue([]) + ['{_OURS}']"
    add = f"[JSONPatch{{op: 'add', path: '/metadata/finalizers', value: {finalizers}}}]"
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": add}}],
    }
    return [
        {"apiVersion": _ADMISSION, "kind": kind, "metadata": {"name": "add-finalizer"}, "spec": spec}
        for kind, spec in (
            ("MutatingAdmissionPolicy", policy),
            ("MutatingAdmissionPolicyBinding", {"policyName": "add-finalizer"}),
        )
    ]


def workspace(name: str, **spec: object) -> Doc:
    return {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}, "spec": spec}


class Shard:
    def __init__(self, box: Sandbox) -> None:
        box.children["gateway"].stop()
        self.admin = box.admin
        self.admin.client.base_url = httpx.URL(box.shards[0])
        self.master = box.client("shard-admin", box.shards[0])
        self.process = psutil.Process(box.children["backend"].process.pid)

    def create_parent(self, number: int) -> str:
        """Its child is a mount, which passes the same admission and adds no cluster to the figures."""
        parent = self.admin.create_workspace(f"parent-{number}")
        child = workspace("child", mount={"ref": {"apiVersion": "example.com/v1", "kind": "Remote", "name": "far"}})
        self.admin.create(parent, "/apis/tenancy.kcp.io/v1alpha1/workspaces", child)
        return parent

    def install(self, policies: Iterable[Doc]) -> None:
        for document in policies:
            plural = re.sub("y$", "ie", document["kind"].lower()) + "s"
            self.admin.create(kcp.ROOT, f"/apis/{_ADMISSION}/{plural}", document)

    def write_in(self, parent: str) -> None:
        """kcp loads root's policies once for each parent, at the first write there."""
        path = kcp.tenancy_path(parent, "workspaces", "child")
        wait_for(lambda: self._patch(path, labels={"written": str(time.time_ns())}).is_success, "a write")

    def idle(self, seconds: int) -> tuple[float, float]:
        """Milliseconds of processor time, and requests from kcp to itself, in a second."""
        requests = self._metric(_REQUESTS) + 1  # the second reading counts itself
        began, used = time.monotonic(), sum(self.process.cpu_times()[:2])
        time.sleep(seconds)
        used = sum(self.process.cpu_times()[:2]) - used
        elapsed = time.monotonic() - began
        return used / elapsed * 1000, (self._metric(_REQUESTS) - requests) / elapsed

    def memory(self) -> tuple[float, float]:
        self.master.get("/debug/pprof/heap?gc=1").raise_for_status()  # collects the garbage
        return self._metric("go_gc_heap_live_bytes") / 1e6, self.process.memory_info().rss / 1e6

    def creation(self, parent: str) -> tuple[float, float]:
        """Medians, in milliseconds. The workspaces are deleted again, so that each row has the same number."""
        names = [f"timed-{number}" for number in range(_CREATIONS)]
        posted, ready = zip(*(self._create(parent, name) for name in names), strict=True)
        for name in names:
            path = kcp.tenancy_path(parent, "workspaces", name)
            self._patch(path, finalizers=[_KCPS, _OURS]).raise_for_status()
            self.admin.delete_workspace(name, parent=parent)
            self._patch(path, finalizers=[_KCPS]).raise_for_status()
        for name in names:
            self.admin.wait_until_gone(name, parent=parent, timeout=300)
        return statistics.median(posted) * 1000, statistics.median(ready) * 1000

    def _create(self, parent: str, name: str) -> tuple[float, float]:
        document, began = workspace(name, type={"name": "universal", "path": kcp.ROOT}), time.monotonic()
        self.admin.create(parent, "/apis/tenancy.kcp.io/v1alpha1/workspaces", document)
        posted = time.monotonic() - began
        wait_for(
            lambda: (self.admin.workspace(name, parent=parent) or {}).get("status", {}).get("phase") == "Ready", name
        )
        return posted, time.monotonic() - began

    def _patch(self, path: str, **metadata: object) -> httpx.Response:
        return self.master.patch(path, json={"metadata": metadata}, headers={"Content-Type": MERGE})

    def _metric(self, name: str) -> float:
        lines = [line for line in self.master.get("/metrics").text.splitlines() if line.startswith(name)]
        if not lines:
            raise RuntimeError(f"this kcp has no metric {name}")
        return sum(s.value for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.policy_cost", description=__doc__)
    parser.add_argument("--parents", type=int, default=200)
    parser.add_argument("--idle-seconds", type=int, default=120, help="Go collects garbage every 120 s when idle.")
    flags = parser.parse_args()
    if not os.environ.get("VWGATE_KCP"):
        parser.error("set VWGATE_KCP to the path of a kcp binary")
    if flags.parents < 1 or flags.idle_seconds < 1:
        parser.error("--parents and --idle-seconds must be at least 1")
    with (
        tempfile.TemporaryDirectory(prefix="vwgate-policies-") as folder,
        Sandbox(folder, serve_flags=["--no-holds"]) as box,
        ThreadPoolExecutor(8) as threads,
    ):
        shard = Shard(box)
        parents = list(threads.map(shard.create_parent, range(flags.parents)))
        print("|", " | ".join(_COLUMNS), "|\n" + "| --- " * len(_COLUMNS) + "|", flush=True)
        for design, policies in (("none", []), ("validating", documents()), ("also mutating", mutating_policy())):
            shard.install(policies)
            time.sleep(2)  # they reach admission through the cache server
            list(threads.map(shard.write_in, parents))
            time.sleep(_SETTLE_SECONDS)
            figures = (*shard.idle(flags.idle_seconds), *shard.memory(), *shard.creation(parents[0]))
            print(f"| {design} |", " | ".join(f"{figure:,.1f}" for figure in figures), "|", flush=True)


if __name__ == "__main__":
    main()
