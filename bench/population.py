"""Fills a sandbox with clusters, a tenth of them terminating."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from proxy.api import kcp
from routing.lifecycle import TERMINATING, Audience
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

LISTED = Audience(TERMINATING, "root:listed")  # every cluster has this terminator
RELEASED = Audience(TERMINATING, "root:released")  # every cluster has this one too, until the benchmark releases it
FEW = Audience(TERMINATING, "root:few")  # only the first 1,000 clusters have it, so 100 wait for it at every size
_RULES = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}]


class Population:
    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.count = 0
        self.shards = [box.client("shard-admin", url) for url in box.shards]
        for audience in (LISTED, RELEASED, FEW):
            box.admin.grant(
                "user-1", box.admin.create_type(audience.type_name, terminator=True, terminatorPermissions=_RULES)
            )

    def grow(self, total: int) -> list[str]:
        """Adds clusters until there are `total`, deletes every tenth new one, and returns the names of those."""
        numbers, self.count = range(self.count, total), total
        with ThreadPoolExecutor(8) as threads:
            for _ in threads.map(self._create, numbers):
                pass
            wait_for(lambda: self._phase(total - 1) == "Ready", "the clusters to be ready", 1800)
            self.settle()
            to_delete = [number for number in numbers if number % 10 == 0]
            for number in to_delete:
                self._shard(number).delete(kcp.cluster_path(name(number))).raise_for_status()
        time.sleep(6)  # kcp starts to empty a deleted cluster after five seconds
        self.settle()
        return [name(number) for number in to_delete]

    def settle(self) -> None:
        """Waits until the backend's controllers have stopped using the processor."""
        wait_for(lambda: psutil.cpu_percent(2) < 25, "the machine to be quiet", 1800)

    def _shard(self, number: int) -> Any:
        return self.shards[number % len(self.shards)]

    def _phase(self, number: int) -> str:
        return str(self._shard(number).get(kcp.cluster_path(name(number))).json().get("status", {}).get("phase"))

    def _create(self, number: int) -> None:
        audiences = [LISTED, RELEASED, FEW] if number < 1000 else [LISTED, RELEASED]
        metadata: dict[str, Any] = {
            "name": "cluster",
            "annotations": {kcp.PATH_ANNOTATION: f"root:bench:{name(number)}"},
        }
        if not self.box.kcp:  # the stand-in's controller would add these, at the cost of one write for each cluster
            metadata["labels"] = dict(audience.label for audience in audiences) | {"tenancy.kcp.io/phase": "Ready"}
            metadata["finalizers"] = ["kcp.io/has-terminators"]
        spec = {"terminators": [audience.name for audience in audiences], "directlyDeletable": True}
        document = {"apiVersion": "core.kcp.io/v1alpha1", "kind": "LogicalCluster", "metadata": metadata, "spec": spec}
        collection = kcp.cluster_path(name(number)).removesuffix("/cluster")
        self._shard(number).post(collection, json=document).raise_for_status()


def name(number: int) -> str:
    return f"bench{number:011}"
