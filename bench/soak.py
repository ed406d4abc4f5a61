"""`make soak`: keeps the gateway busy, and prints its memory, tasks and file descriptors each minute to show leaks."""

import argparse
import itertools
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from prometheus_client.parser import text_string_to_metric_families

from authz.patches import MERGE
from bench.traffic import open_watches
from proxy.api import kcp
from routing.lifecycle import TERMINATING, Audience
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

_GAUGES = ("process_resident_memory_bytes", "vwgate_tasks", "process_open_fds")


class Churn:
    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.audience = Audience(TERMINATING, box.admin.create_type("soak", terminator=True))
        box.admin.grant("user-1", self.audience.name)
        self.master, self.controller = box.client("shard-admin"), box.client("user-1")

    def watchers(self, _round: int) -> None:
        """Opens fifty watches, and closes them without reading their events."""
        with ExitStack() as stack:
            for path in (self.audience.prefix + kcp.ALL_CLUSTERS, "/clusters/root/api/v1/namespaces"):
                open_watches(stack, self.box, "shard-admin", f"{self.box.gateway}{path}?watch=1&resourceVersion=0", 25)
            time.sleep(1)

    def callers(self, number: int) -> None:
        """Calls with a new connection, a new bad token and a new terminator name, so that each cache gets a new key."""
        with self.box.client("user-1") as client:
            answers = (
                client.get(self.audience.prefix + kcp.ALL_CLUSTERS),
                client.get("/version", headers={"Authorization": f"Bearer bad-{number}"}),
                client.get(f"{self.audience.prefix}{number}{kcp.ALL_CLUSTERS}"),
            )
        if (codes := [answer.status_code for answer in answers]) != [200, 401, 403]:
            raise RuntimeError(f"the answers were {codes}")

    def clusters(self, number: int) -> None:
        path = kcp.cluster_path(f"soak{number:012}")
        spec = {"terminators": [self.audience.name], "directlyDeletable": True}
        document = {
            "apiVersion": "core.kcp.io/v1alpha1",
            "kind": "LogicalCluster",
            "metadata": {"name": "cluster"},
            "spec": spec,
        }
        self.master.post(path.removesuffix("/cluster"), json=document).raise_for_status()
        wait_for(lambda: "kcp.io/has-terminators" in self.master.get(path).text, "the cluster")
        self.master.delete(path).raise_for_status()
        release = {"status": {"terminators": []}}
        self.controller.patch(
            f"{self.audience.prefix}{path}/status", json=release, headers={"Content-Type": MERGE}
        ).raise_for_status()

    def gauges(self) -> list[float]:
        families = text_string_to_metric_families(self.master.get("/metrics").text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return [values[name] for name in _GAUGES]


def repeat(step: Callable[[int], None], numbers: itertools.count, stop: threading.Event) -> None:
    while not stop.wait(0.02):
        step(next(numbers))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory(prefix="vwgate-soak-") as folder, Sandbox(folder) as box:
        churn = Churn(box)
        steps = {step: itertools.count() for step in (churn.watchers, churn.callers, churn.clusters)}
        print("| Minute | Memory, MB | Tasks | Descriptors |\n| --- | --- | --- | --- |")
        for minute in range(1, minutes + 1):
            stop = threading.Event()
            with ThreadPoolExecutor(len(steps)) as threads:
                running = [threads.submit(repeat, step, numbers, stop) for step, numbers in steps.items()]
                try:
                    time.sleep(60)
                finally:
                    stop.set()
            for future in running:
                future.result()
            time.sleep(1)  # let the last requests finish, so that the reading shows only what they left behind
            memory, tasks, descriptors = churn.gauges()
            print(f"| {minute} | {memory / 1e6:.1f} | {tasks:.0f} | {descriptors:.0f} |", flush=True)
        watchers, callers, clusters = map(next, steps.values())
        print(f"\n{watchers * 50:,} watches, {callers:,} new callers and {clusters:,} releases.")


if __name__ == "__main__":
    main()
