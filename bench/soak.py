"""`make soak`: keeps the gateway busy. Each minute it checks the history, and prints what would show a leak."""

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
from datetime import datetime, timedelta

import psutil
import pyrage
from prometheus_client.parser import text_string_to_metric_families

from authz.patches import MERGE
from bench.history_cost import listed
from bench.ledger import Ledger
from bench.traffic import open_watches
from proxy.api import kcp
from proxy.api.durations import now
from proxy.api.history import Outcome
from proxy.api.records import RECORD_ANNOTATION
from routing.lifecycle import TERMINATING, Audience
from routing.operations import Operation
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
    """Takes whole workspaces through retention, undelete, archiving and restore, past pauses and backup runs."""

    def __init__(self, box: Sandbox, ledger: Ledger) -> None:
        self.ledger, self.master = ledger, box.client("shard-admin")
        self.pausing = threading.Lock()  # a prune is refused during a pause
        self.box, self.store, self.key = box, box.directory / "archives", box.directory / "key.txt"
        identity = pyrage.x25519.Identity.generate()
        self.key.write_text(f"{identity}\n")
        self.recipient = f"--recipient={identity.to_public()}"
        box.admin.create_type("kept", annotations={"vwgate/retain-for": "1d"})
        box.admin.create_type("brief", annotations={"vwgate/retain-for": "2s"})
        rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
        terminator = box.admin.create_type("archived", hold=True, terminator=True, terminatorPermissions=rules)
        box.admin.grant("user-1", terminator)
        self.kept = box.admin.create_workspace("kept", "root:kept")
        flags = (f"--kubeconfig={box.kubeconfig('user-1')}", f"--to={self.store}", self.recipient)
        self.archiver = Child("archiver", [*_VWGATE, "archive", terminator, *flags], box.directory)

    def undeletes(self, _round: int) -> None:
        self._delete("kept", Outcome.UNDELETED)
        self._await_phase(kcp.FROZEN_PHASE)
        self.box.admin.client.post("/vwgate/v1/workspaces/root:kept/undelete").raise_for_status()
        self._await_phase("Ready")

    def retentions(self, number: int) -> None:
        self.box.admin.create_workspace(f"brief-{number}", "root:brief")
        self._delete(f"brief-{number}", Outcome.SWEPT)

    def archives(self, number: int) -> None:
        admin, name = self.box.admin, f"archived-{number}"
        cluster = admin.create_workspace(name, "root:archived")
        admin.create(cluster, _CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"round": str(number)}})
        self._delete(name, Outcome.SWEPT)
        archive = max((self.store / cluster).glob("*.age"))
        flags = (f"--kubeconfig={self.box.gateway_kubeconfig}", f"--identity={self.key}", "--type=root:universal")
        vwgate("restore", archive, f"--into=root:{name}", *flags)
        if admin.client.get(f"/clusters/root:{name}{_CONFIGMAPS}/ledger").json()["data"] != {"round": str(number)}:
            raise RuntimeError(f"{archive} did not bring the ConfigMap back")
        self._delete(name, Outcome.SWEPT)

    def pauses(self, _round: int) -> None:
        with self.pausing:
            self.master.post(Operation.PAUSE.target(), json={"reason": "the soak"}).raise_for_status()
            began = now()
            time.sleep(5)
            self.ledger.pauses.append((began, now()))
            self.master.delete(Operation.RESUME.target()).raise_for_status()

    def runs(self, _round: int) -> None:
        """A run fails if it leaves out a workspace, though workspaces come and go meanwhile."""
        store = self.box.directory / "runs"
        connection = (f"--kubeconfig={self.box.admin_kubeconfig}", "--context=shard-base")
        vwgate("backup", "--all", f"--to={store}", self.recipient, *connection)
        with self.pausing:
            vwgate("archives", "prune", store, "--keep-last=2", "--keep-deleted=2m", "--yes", *connection)

    def check_history(self) -> int:
        """Returns the number of its entries."""
        items = [*listed(self.master)]
        if faults := [*self.ledger.faults(items, now())]:
            raise RuntimeError("the history is wrong:\n" + "\n".join(faults))
        return len(items)

    def _delete(self, name: str, outcome: Outcome) -> None:
        path = kcp.tenancy_path(kcp.ROOT, "workspaces", name)
        wait_for(lambda: self.box.admin.workspace(name)["metadata"].get("annotations", {}).get(RECORD_ANNOTATION), name)
        deleted = self.box.admin.client.delete(path).raise_for_status().json()
        moment = datetime.fromisoformat(deleted["metadata"]["deletionTimestamp"])
        self.ledger.outcomes[deleted["spec"]["cluster"], moment] = outcome
        if outcome is Outcome.SWEPT:
            self.box.admin.wait_until_gone(name, timeout=180)

    def _await_phase(self, phase: str) -> None:
        wait_for(lambda: self.master.get(kcp.cluster_path(self.kept)).json()["status"]["phase"] == phase, phase)


def vwgate(*words: object) -> None:
    done = subprocess.run([*_VWGATE, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"vwgate {words[0]} failed:\n{done.stdout}{done.stderr}")


def repeat(step: Callable[[int], None], numbers: itertools.count, rest: float, stop: threading.Event) -> None:
    while not stop.is_set():
        step(next(numbers))
        stop.wait(rest)


def soak(churn: Churn, deletions: Deletions, minutes: int) -> None:
    rests = {  # in seconds, after each round
        churn.watchers: 4,
        churn.callers: 1,
        churn.clusters: 2,
        deletions.undeletes: 5,
        deletions.retentions: 10,
        deletions.archives: 20,
        deletions.pauses: 20,
        deletions.runs: 30,
    }
    steps, archiver = {step: itertools.count() for step in rests}, psutil.Process(deletions.archiver.process.pid)
    print("| Minute | Memory, MB | Tasks | Descriptors | The archiver's memory, MB | History entries |")
    print("| --- " * 6 + "|")
    started = time.monotonic()
    for minute in range(1, minutes + 1):
        stop = threading.Event()
        with ThreadPoolExecutor(len(steps)) as threads:
            running = [threads.submit(repeat, step, steps[step], rest, stop) for step, rest in rests.items()]
            try:
                time.sleep(max(started + 60 * minute - time.monotonic(), 1))
            finally:
                stop.set()
        for future in running:
            future.result()
        time.sleep(1)  # let the last requests finish, so that the reading shows only what they left behind
        memory, tasks, descriptors = churn.gauges()
        cells = f"{memory / 1e6:.1f} | {tasks:.0f} | {descriptors:.0f} | {archiver.memory_info().rss / 1e6:.1f}"
        print(f"| {minute} | {cells} | {(entries := deletions.check_history())} |", flush=True)
    watchers, callers, clusters, undeletes, retentions, archives, pauses, runs = map(next, steps.values())
    made, found = len(deletions.ledger.outcomes), len(deletions.ledger.found)
    print(f"\n{watchers * 50:,} watches, {callers:,} new callers, {clusters:,} releases, {undeletes:,} undeletes,")
    print(f"{retentions:,} retentions that ended, {archives:,} workspaces archived and restored, {pauses:,} pauses,")
    print(
        f"and {runs:,} runs. Of {made:,} deletions, {found:,} were seen in the history, and {made - entries:,} expired."
    )
    if entries == made:
        raise RuntimeError("nothing in the history has expired")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    minutes = parser.parse_args().minutes
    ledger = Ledger(timedelta(minutes=minutes) / 6, "admin")
    flags = ("--history", f"--history-ttl={ledger.ttl.total_seconds():.0f}s")
    with tempfile.TemporaryDirectory(prefix="vwgate-soak-") as folder, Sandbox(folder, serve_flags=flags) as box:
        deletions = Deletions(box, ledger)
        try:
            soak(Churn(box), deletions, minutes)
        finally:
            deletions.archiver.stop()


if __name__ == "__main__":
    main()
