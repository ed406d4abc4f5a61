"""Types and workspaces for the tests of holds. They are written and read at kcp itself, so no gateway need run."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from proxy.api.decoding import decode
from proxy.api.kcp import BUILT_IN_INITIALIZERS
from tests.support.kcp import CONFIGMAPS, LC, MERGE, TENANCY, at, listed, ok, release, unique
from tests.support.shards import on
from vwgate.sandbox.admin import Admin

KCPS, HOLD, DELETION = "core.kcp.io/logicalcluster", "vwgate/hold", "vwgate/deletion"
RECORD, SIGNATURE, STATUS = "vwgate/record", "vwgate/record-signature", "vwgate/status"
HOLDS, UNIVERSAL = "vwgate/hold-content", "root:universal"
SECRETS = "/api/v1/namespaces/default/secrets"
READ = [{"apiGroups": [""], "resources": ["configmaps", "secrets"], "verbs": ["get", "list"]}]


def eventually(condition, what, timeout=120):
    """As wait_for, but it asks less often, since dozens of tests may be waiting at once."""
    deadline, pause = time.monotonic() + timeout, 0.05
    while True:
        with suppress(httpx.RemoteProtocolError):  # kcp hangs up on a cluster's open requests when it is deleted
            if outcome := condition():
                return outcome
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause := min(pause * 1.5, 0.7))


def metric(client, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples, f"there is no metric {name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Tenancy:
    """`admin` owns each workspace, and is not in system:masters. `controller` may act as each terminator."""

    def __init__(self, box):
        self.box = box
        self.controller, self.master = box.client("user-1"), box.client("shard-admin")
        self._direct = {user: [box.client(user, url) for url in box.shards] for user in ("admin", "shard-admin")}
        self._shard_of = {"root": 0}
        self._sentinel, self._sentinel_held_at, self._sentinel_lock = None, 0.0, threading.Lock()

    def direct(self, cluster, user="admin"):
        """A client of the shard that has this cluster."""
        if cluster not in self._shard_of:
            masters = enumerate(self._direct["shard-admin"])
            self._shard_of[cluster] = next(n for n, one in masters if one.get(cluster_url(cluster)).is_success)
        return self._direct[user][self._shard_of[cluster]]

    def new_type(self, *bases, inside="root", name=None, **options):
        extended = [dict(zip(("path", "name"), base.rsplit(":", 1), strict=True)) for base in bases]
        admin = Admin(self.direct(inside))
        options |= {"extend": {"with": extended}} if bases else {}
        entry = admin.create_type(name or unique(), cluster=inside, **options)
        if options.get("terminator"):
            admin.grant("user-1", entry)
        return entry

    def holder(self, **options):
        return self.new_type(hold=True, terminator=True, **options)

    def annotate(self, entry, value):
        patch = {"metadata": {"annotations": {HOLDS: value}}}
        ok(self.direct(entry.partition(":")[0]).patch(type_url(entry), json=patch, headers=MERGE))

    def delete_type(self, entry):
        ok(self.direct(entry.partition(":")[0]).delete(type_url(entry)))

    def create(self, entry=UNIVERSAL, *, parent="root", **spec):
        document = manifest(unique(), entry, **spec)
        Admin(self.direct(parent)).create(parent, f"{TENANCY}/workspaces", document)
        return self.scheduled(document["metadata"]["name"], parent)

    def scheduled(self, name, parent="root"):
        workspace = WorkspaceHandle(self, parent, name)

        def settled():
            stored = workspace.get()
            status = stored.get("status", {})
            waits = set(status.get("initializers", ())) - BUILT_IN_INITIALIZERS
            return (status.get("phase") == "Ready" or waits) and stored["spec"].get("cluster")

        workspace.cluster = eventually(settled, f"workspace {name}")
        self.direct(workspace.cluster)
        return workspace

    def protected(self, entry, **options):
        """On the stand-in content costs an API server, so there a test shows only that no sweep has begun."""
        workspace = self.create(entry, **options)
        if self.box.kcp:
            workspace.fill()
        workspace.await_protection()
        return workspace

    def held(self, holder, **options):
        workspace = self.protected(holder, **options)
        workspace.delete()
        workspace.await_turn(holder)
        return workspace

    def outwait_a_lift(self):
        """Has the gateway lift a hold that begins after this call. Any lift that was due earlier has come by then."""
        called = time.monotonic()
        with self._sentinel_lock:
            if self._sentinel_held_at > called:  # for a test beside this one
                return
            began = time.monotonic()
            if self._sentinel is None:
                entry = self.new_type(terminator=True)
                self._sentinel = entry, self.create(entry, **on("root") if len(self.box.shards) > 1 else {})
            entry, workspace = self._sentinel
            self.annotate(entry, "true")
            eventually(lambda: workspace.record.get("holders"), "the sentinel's hold")
            self.annotate(entry, None)
            eventually(lambda: not workspace.record, "the sentinel's lift")
            self._sentinel_held_at = began

    @contextmanager
    def gateway_stopped(self):
        self.box.children["gateway"].stop()
        try:
            yield
        finally:
            self.box.children["gateway"].start()
            self.box.await_gateway()


def cluster_url(cluster):
    return f"/clusters/{cluster}{LC}/cluster"


def type_url(entry):
    cluster, _, name = entry.rpartition(":")
    return f"/clusters/{cluster}{TENANCY}/workspacetypes/{name}"


def manifest(name, entry, **spec):
    path, _, type_name = entry.rpartition(":")
    spec["type"] = {"name": type_name, "path": path}
    return {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}, "spec": spec}


@dataclass
class WorkspaceHandle:
    tenancy: Tenancy
    parent: str
    name: str
    cluster: str = ""
    filled: bool = False

    @property
    def url(self):
        return f"/clusters/{self.parent}{TENANCY}/workspaces/{self.name}"

    def get(self):
        return self._read(self.parent, self.url)

    def get_cluster(self):
        return self._read(self.cluster, cluster_url(self.cluster))

    def _read(self, cluster, url):
        response = self.tenancy.direct(cluster, "shard-admin").get(url)
        return None if response.status_code == 404 else decode(response.raise_for_status().content)

    def patch(self, **metadata):
        ok(self.tenancy.direct(self.parent).patch(self.url, json={"metadata": metadata}, headers=MERGE))

    def patch_cluster(self, user="admin", **patch):
        url = cluster_url(self.cluster) + "/status" * ("status" in patch)
        ok(self.tenancy.direct(self.cluster, user).patch(url, json=patch, headers=MERGE))

    def delete(self):
        self.tenancy.direct(self.parent).delete(self.url).raise_for_status()

    def delete_cluster(self):
        ok(self.tenancy.direct(self.cluster, "shard-admin").delete(cluster_url(self.cluster)))

    def fill(self):
        admin = Admin(self.tenancy.direct(self.cluster))
        admin.create(self.cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"of": self.cluster}})
        admin.create(self.cluster, SECRETS, {"metadata": {"name": "ledger"}, "stringData": {"key": "value"}})
        self.filled = True
        return self

    @property
    def finalizers(self):
        return set(self.get()["metadata"].get("finalizers", ()))

    @property
    def record(self):
        return json.loads(self.get()["metadata"]["annotations"].get(RECORD, "{}"))

    @property
    def condition(self):
        """The status and the reason of ContentHeld."""
        conditions = self.get_cluster()["status"].get("conditions", ())
        return next(((c["status"], c["reason"]) for c in conditions if c["type"] == "ContentHeld"), None)

    @property
    def swept(self):
        """kcp's sweep begins with the LogicalCluster's deletion, and never before."""
        cluster = self.get_cluster()
        return cluster is None or "deletionTimestamp" in cluster["metadata"]

    def events(self):
        url = f"/clusters/{self.parent}/api/v1/namespaces/default/events"
        found = ok(
            self.tenancy.direct(self.parent).get(url, params={"fieldSelector": f"involvedObject.name={self.name}"})
        )
        return {event["reason"]: event["type"] for event in found["items"]}

    def logs(self, level):
        lines = self.tenancy.box.children["gateway"].log.read_text().splitlines()
        return [entry for entry in map(json.loads, (x for x in lines if self.cluster in x)) if entry["level"] == level]

    def await_protection(self):
        def protected():
            copied = RECORD in self.get_cluster()["metadata"]["annotations"]
            return copied and self.record and self.finalizers >= {KCPS, DELETION}

        eventually(protected, f"{self.name} to be protected")

    def await_turn(self, terminator, client=None):
        client, url = client or self.tenancy.controller, f"{at(terminator, self.cluster)}{LC}/cluster"
        eventually(lambda: client.get(url).is_success, f"{terminator} to see {self.name}")

    def assert_intact(self, terminator=None):
        """With a terminator, it reads the content as that one."""
        assert not self.swept, f"kcp sweeps {self.name}"
        if terminator:
            client, prefix = self.tenancy.controller, at(terminator, self.cluster)
        else:
            client, prefix = self.tenancy.direct(self.cluster, "shard-admin"), f"/clusters/{self.cluster}"
        if self.filled:
            assert ok(client.get(f"{prefix}{CONFIGMAPS}/ledger"))["data"] == {"of": self.cluster}
            assert ok(client.get(f"{prefix}{SECRETS}/ledger"))["data"] == {"key": "dmFsdWU="}

    def assert_held(self, holder):
        assert not self.swept, f"kcp sweeps {self.name}"
        self.await_turn(holder)
        assert self.cluster in listed(self.tenancy.controller, holder)
        self.assert_intact(holder)

    def release(self, terminator, client=None):
        self.await_turn(terminator, client)
        release(client or self.tenancy.controller, terminator, self.cluster)

    def await_gone(self):
        eventually(lambda: not self.get_cluster() and not self.get(), f"{self.name} to go", 180)

    def finish(self, *holders):
        """Each holder finds the content and releases. Then the deletion ends, and no loss has been reported."""
        for holder in holders:
            self.assert_held(holder)
            self.release(holder)
        self.await_gone()
        assert self.logs("critical") == []
