"""`make soak`: keeps the gateway busy, and prints its memory, tasks and file descriptors each minute to show leaks."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pyrage
from prometheus_client.parser import text_string_to_metric_families

from authz.patches import MERGE
from bench.traffic import open_watches
from proxy.api import kcp
from routing.lifecycle import TERMINATING, Audience
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.processes import Child

_GAUGES = ("process_resident_memory_bytes", "vwgate_tasks", "process_open_fds")
_CONFIGMAPS = "/api/v1/namespaces/default/configmaps"
_VWGATE = (sys.executable, "-m", "vwgate")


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


class Deletions:
    """Takes whole workspaces through retention, undelete, archiving and restore."""

    def __init__(self, box: Sandbox) -> None:
        self.box, self.store, self.key = box, box.directory / "archives", box.directory / "key.txt"
        identity = pyrage.x25519.Identity.generate()
        self.key.write_text(f"{identity}\n")
        box.admin.create_type("kept", annotations={"vwgate/retain-for": "1d"})
        box.admin.create_type("brief", annotations={"vwgate/retain-for": "2s"})
        rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
        terminator = box.admin.create_type("archived", hold=True, terminator=True, terminatorPermissions=rules)
        box.admin.grant("user-1", terminator)
        self.kept = box.admin.create_workspace("kept", "root:kept")
        flags = (
            f"--kubeconfig={box.kubeconfig('user-1')}",
            f"--to={self.store}",
            f"--recipient={identity.to_public()}",
        )
        self.archiver = Child("archiver", [*_VWGATE, "archive", terminator, *flags], box.directory)

    def undeletes(self, _round: int) -> None:
        self.box.admin.delete_workspace("kept")
        self._await_phase(kcp.FROZEN_PHASE)
        self.box.admin.client.post("/vwgate/v1/workspaces/root:kept/undelete").raise_for_status()
        self._await_phase("Ready")
        time.sleep(1)

    def retentions(self, number: int) -> None:
        self.box.admin.create_workspace(f"brief-{number}", "root:brief")
        self.box.admin.delete_workspace(f"brief-{number}")
        self.box.admin.wait_until_gone(f"brief-{number}", timeout=180)

    def archives(self, number: int) -> None:
        admin, name = self.box.admin, f"archived-{number}"
        cluster = admin.create_workspace(name, "root:archived")
        admin.create(cluster, _CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"round": str(number)}})
        admin.delete_workspace(name)
        admin.wait_until_gone(name, timeout=180)
        archive = max((self.store / cluster).glob("*.age"))
        flags = (f"--kubeconfig={self.box.gateway_kubeconfig}", f"--identity={self.key}", "--type=root:universal")
        subprocess.run([*_VWGATE, "restore", archive, f"--into=root:{name}", *flags], check=True, capture_output=True)
        if admin.client.get(f"/clusters/root:{name}{_CONFIGMAPS}/ledger").json()["data"] != {"round": str(number)}:
            raise RuntimeError(f"{archive} did not bring the ConfigMap back")
        admin.delete_workspace(name)

    def _await_phase(self, phase: str) -> None:
        with self.box.client("shard-admin") as master:
            wait_for(lambda: master.get(kcp.cluster_path(self.kept)).json()["status"]["phase"] == phase, phase)


def repeat(step: Callable[[int], None], numbers: itertools.count, stop: threading.Event) -> None:
    while not stop.wait(0.1):
        step(next(numbers))


def soak(churn: Churn, deletions: Deletions, minutes: int) -> None:
    work = (
        churn.watchers,
        churn.callers,
        churn.clusters,
        deletions.undeletes,
        deletions.retentions,
        deletions.archives,
    )
    steps, archiver = {step: itertools.count() for step in work}, psutil.Process(deletions.archiver.process.pid)
    print("| Minute | Memory, MB | Tasks | Descriptors | The archiver's memory, MB |\n| --- | --- | --- | --- | --- |")
    started = time.monotonic()
    for minute in range(1, minutes + 1):
        stop = threading.Event()
        with ThreadPoolExecutor(len(steps)) as threads:
            running = [threads.submit(repeat, step, numbers, stop) for step, numbers in steps.items()]
            try:
                time.sleep(max(started + 60 * minute - time.monotonic(), 1))
            finally:
                stop.set()
        for future in running:
            future.result()
        time.sleep(1)  # let the last requests finish, so that the reading shows only what they left behind
        memory, tasks, descriptors = churn.gauges()
        cells = f"{memory / 1e6:.1f} | {tasks:.0f} | {descriptors:.0f} | {archiver.memory_info().rss / 1e6:.1f}"
        print(f"| {minute} | {cells} |", flush=True)
    watchers, callers, clusters, undeletes, retentions, archives = map(next, steps.values())
    print(f"\n{watchers * 50:,} watches, {callers:,} new callers, {clusters:,} releases, {undeletes:,} undeletes,")
    print(f"{retentions:,} retentions that ended, and {archives:,} workspaces archived and restored.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory(prefix="vwgate-soak-") as folder, Sandbox(folder) as box:
        deletions = Deletions(box)
        try:
            soak(Churn(box), deletions, minutes)
        finally:
            deletions.archiver.stop()


if __name__ == "__main__":
    main()
