"""Workspaces that a test deletes, retains and undeletes, and what the gateway tells about them."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx
from prometheus_client.parser import text_string_to_metric_families

from proxy.api.records import parse_record
from tests.support.kcp import LC, MERGE, RBAC, TENANCY, ok, unique
from tests.support.shards import on
from vwgate.sandbox.admin import wait_for

UNIVERSAL = "root:universal"


def sleep_until(moment):
    time.sleep(max(0, (moment - datetime.now(UTC)).total_seconds()))


class Platform:
    """A sandbox as its operator uses it. With several shards, each workspace is on another shard than its parent."""

    def __init__(self, box):
        self.box = box
        self.clients = {user: box.client(user) for user in box.tokens}
        self.master, self.admin = self.clients["shard-admin"], self.clients["admin"]
        self.root = Workspace(self, None, "root", "root", 0)
        self._grants = []

    def close(self):
        """Other modules share the sandbox, and a legal hold that is left would stop their `unhold`."""
        for cluster in {hold["cluster"] for hold in ok(self.master.get("/vwgate/v1/legalholds"))["items"]}:
            ok(self.master.delete(f"/vwgate/v1/workspaces/{cluster}/legalholds"))
        for url in self._grants:
            self.master.delete(url)
        for client in self.clients.values():
            client.close()

    @contextmanager
    def through(self, replica):
        """For a while, every request goes to another replica."""
        usual = self.clients, self.master, self.admin, self.box.admin.client
        self.clients = {user: replica.client(user) for user in self.box.tokens}
        self.master, self.admin = self.clients["shard-admin"], self.clients["admin"]
        self.box.admin.client = self.admin
        try:
            yield
        finally:
            self.clients, self.master, self.admin, self.box.admin.client = usual

    def new_type(self, *extends, terminator=False, **policy):
        """new_type(retain_for="1h") has vwgate/retain-for: 1h. user-1 may act as its terminator."""
        annotations = {f"vwgate/{key.replace('_', '-')}": value for key, value in policy.items()}
        bases = [{"path": "root", "name": entry.removeprefix("root:")} for entry in extends]
        spec = {"extend": {"with": bases}} if bases else {}
        if terminator:
            rules = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list"]}]
            spec |= {"terminator": True, "terminatorPermissions": rules}
        entry = self.box.admin.create_type(unique(), annotations=annotations, **spec)
        if terminator:
            self.box.admin.grant("user-1", entry)
        return entry

    def new_holder(self, **policy):
        return self.new_type(terminator=True, hold_content="true", **policy)

    def outwait_a_sweep(self, retain_for="2s"):
        """Has kcp sweep a workspace that is deleted now, and retained so long. Any earlier end has come by then."""
        sentinel = self.root.child(self.new_type(retain_for=retain_for))
        sentinel.delete()
        sentinel.await_swept()

    def annotate(self, entry, **policy):
        annotations = {f"vwgate/{key.replace('_', '-')}": value for key, value in policy.items()}
        ok(self.admin.patch(type_url(entry), json={"metadata": {"annotations": annotations}}, headers=MERGE))

    def allow(self, user, cluster, verb, resource, *names):
        """A grant on a resource of tenancy.kcp.io, or on everything if that is "*". It ends with the module."""
        group, name = "*" if resource == "*" else "tenancy.kcp.io", unique()
        rules = [
            {"apiGroups": [group], "resources": [resource], "verbs": [verb], "resourceNames": names},
            {"nonResourceURLs": ["/"], "verbs": ["access"]},
        ]
        binding = {"roleRef": {"kind": "ClusterRole", "name": name}, "subjects": [{"kind": "User", "name": user}]}
        for kind, fields in (("clusterroles", {"rules": rules}), ("clusterrolebindings", binding)):
            self.box.admin.create(cluster, f"{RBAC}/{kind}", {"metadata": {"name": name}} | fields)
            if cluster == "root":
                self._grants.append(f"/clusters/root{RBAC}/{kind}/{name}")
        attributes = {"group": group, "resource": resource, "verb": verb, "name": names[0] if names else ""}
        review = {"spec": {"user": user, "groups": ["system:authenticated"], "resourceAttributes": attributes}}
        reviews = f"/clusters/{cluster}/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_for(lambda: ok(self.admin.post(reviews, json=review))["status"]["allowed"], "the grant")

    def metric(self, name, /, **labels):
        families = text_string_to_metric_families(self.master.get("/metrics").text)
        return sum(s.value for family in families for s in family.samples if (s.name, s.labels) == (name, labels))


def type_url(entry):
    return f"/clusters/root{TENANCY}/workspacetypes/{entry.removeprefix('root:')}"


@dataclass
class Workspace:
    platform: Platform
    parent: "Workspace | None"
    name: str
    cluster: str
    depth: int

    @property
    def path(self):
        return f"{self.parent.path}:{self.name}" if self.parent else self.name

    @property
    def collection(self):
        """The URL of its children's Workspaces."""
        return f"/clusters/{self.cluster}{TENANCY}/workspaces"

    @property
    def url(self):
        return f"{self.parent.collection}/{self.name}"

    @property
    def cluster_url(self):
        return f"/clusters/{self.cluster}{LC}/cluster"

    @property
    def url_by_path(self):
        return f"/clusters/{self.path}{LC}/cluster"

    def child(self, entry=UNIVERSAL, name=None):
        box, name, depth = self.platform.box, name or unique(), self.depth + 1
        shard = box.shard_names[depth % len(box.shard_names)]
        placed = on(shard) if len(box.shards) > 1 else {}
        cluster = box.admin.create_workspace(name, entry, parent=self.cluster, **placed)
        return Workspace(self.platform, self, name, cluster, depth)

    def object(self):
        return self._read(self.url)

    def logical_cluster(self):
        return self._read(self.cluster_url)

    def record(self):
        """From the Workspace, or from the LogicalCluster while there is none."""
        for read in (self.object, self.logical_cluster):
            if (found := read()) and (record := parse_record(found["metadata"]["annotations"], self.cluster)):
                return record
        return None

    def deletion_time(self):
        return datetime.fromisoformat(self.object()["metadata"]["deletionTimestamp"])

    def conditions(self):
        return {found["type"]: found for found in self.logical_cluster()["status"].get("conditions", ())}

    def is_frozen(self):
        response = self.platform.admin.get(self.cluster_url)
        assert response.status_code in (200, 403), response.text
        return response.status_code == 403

    def is_swept(self):
        found = self.logical_cluster()
        return found is None or "deletionTimestamp" in found["metadata"]

    def delete(self, user="admin"):
        response = self.platform.clients[user].delete(self.url)
        ok(response)
        return response

    def retain(self):
        """Deletes it, and returns its record once it is retained."""
        self.delete()
        return self.await_state("Retained")

    def undelete(self, user="admin", **options):
        return self._ask("POST", "undelete", user, options)

    def purge(self, user="admin", **options):
        return self._ask("POST", "purge", user, options)

    def set_hold(self, reason="case 1", user="admin", **options):
        return self._ask("POST", "legalholds", user, {"reason": reason} | options)

    def clear_hold(self, reason="", user="admin"):
        return self._ask("DELETE", "legalholds", user, {"reason": reason})

    def await_record(self, condition, what):
        try:
            return wait_for(lambda: (record := self.record()) and condition(record) and record, f"{self.path}: {what}")
        except TimeoutError as error:
            error.add_note(f"its record is {self.record()}")
            raise

    def await_state(self, state):
        return self.await_record(lambda record: record.state == state, state)

    def await_frozen(self, frozen=True):
        wait_for(lambda: self.is_frozen() is frozen, f"{self.path} to be {'frozen' if frozen else 'thawed'}")

    def await_swept(self):
        wait_for(self.is_swept, f"kcp to sweep {self.path}", 120)

    def await_gone(self):
        wait_for(lambda: not (self.logical_cluster() or self.object()), f"{self.path} to go", 180)

    def await_back(self):
        """It lives, its Workspace and its cluster name each other, and it answers under its path."""

        def is_back():
            found, owner = self.object(), self.logical_cluster()["spec"]["owner"]
            return (
                found
                and "deletionTimestamp" not in found["metadata"]
                and (found["spec"]["cluster"], found.get("status", {}).get("phase")) == (self.cluster, "Ready")
                and (owner["name"], owner["uid"]) == (self.name, found["metadata"]["uid"])
                and self.cluster in self.platform.admin.get(self.url_by_path).text
                and not self.is_frozen()
            )

        try:
            wait_for(is_back, f"{self.path} to be back")
        except TimeoutError as error:
            error.add_note(f"its Workspace is {self.object()}\nits LogicalCluster is {self.logical_cluster()}")
            raise

    def await_event(self, reason):
        url = f"/clusters/{self.parent.cluster}/api/v1/namespaces/default/events"
        query = {"fieldSelector": f"involvedObject.name={self.name},reason={reason}"}
        return wait_for(lambda: ok(self.platform.master.get(url, params=query))["items"], f"the Event {reason}")[0]

    def await_audit(self, key, value=None):
        """Its first audit event with the annotation vwgate/<key>."""

        def found():
            lines = (self.platform.box.directory / "audit.log").read_text().split("\n")[:-1]
            for event in (json.loads(line) for line in lines if self.cluster in line):
                notes = event["annotations"]
                noted = notes.get(f"vwgate/{key}")
                about = notes.get("vwgate/cluster") or notes.get("vwgate/deleted-cluster")
                if about == self.cluster and noted and value in (None, noted):
                    return event
            return None

        return wait_for(found, f"vwgate/{key} in the audit log")

    def _ask(self, method, action, user, options):
        """`user` is a name, or a client of another replica."""
        client = self.platform.clients[user] if isinstance(user, str) else user
        return client.request(method, f"/vwgate/v1/workspaces/{self.path}/{action}", json=options)

    def _read(self, url):
        def answered():
            try:
                response = self.platform.master.get(url)
            except httpx.RemoteProtocolError:
                return None
            return response.status_code < 500 and response  # kcp hangs up on a cluster's requests as it deletes it

        response = wait_for(answered, url)
        return None if response.status_code == 404 else ok(response)
