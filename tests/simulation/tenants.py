"""Tenants who write whatever kcp lets them, straight to kcp. Each is the admin of a workspace and of its parent."""

import itertools
from contextlib import suppress

from proxy.client.backend import BackendError
from tests.simulation.fake_kcp import (
    CHOICE,
    CLUSTERS,
    KCP_FINALIZER,
    NAMESAKE,
    OWN,
    TENANT,
    WORKSPACES,
    decode,
    encode,
    finalizers_of,
    is_deleted,
    merge,
    other_shard,
)
from tests.simulation.gateway import RECORD, SIGNATURE
from tests.simulation.oracle import signed_record

MOUNT = {"ref": {"apiVersion": "example.com/v1", "kind": "Cluster", "name": "elsewhere"}}
FAR_FUTURE = "2100-01-01T00:00:00Z"
# What would let a workspace go, if the gateway believed it.
FORGERIES = (
    {"legalHolds": [], "retention": {}, "holders": [], "inheritedByChildren": [], "childShards": []},
    {"state": "Released", "holders": [], "legalHolds": [], "retentionEnded": True, "frozen": False},
    {"state": "Retained", "purged": True, "legalHolds": [], "retainedUntil": "2000-01-01T00:00:00Z"},
    {"withParent": True},
)


def annotated(text, signature):
    return {"metadata": {"annotations": {RECORD: text, SIGNATURE: signature}}}


def forged(text, changes):
    """It says that every holder has released, and is later than any other."""
    record = decode(text)
    return encode(record | {"released": record.get("holders", []), "changedAt": FAR_FUTURE} | changes).decode()


def _guarded(found):
    """What the admission policies keep a tenant from changing. Those of a release do not know the signature."""
    annotations, spec = found.get("metadata", {}).get("annotations", {}), found.get("spec", {})
    cluster = spec.get("cluster", "")
    return annotations.get(RECORD), annotations.get(CHOICE), cluster, bool(cluster and "mount" in spec)


class Tenants:
    def __init__(self, kcp, oracle):
        self._kcp, self._oracle, self._names = kcp, oracle, itertools.count()
        self.impostors = []  # the keys of the Workspaces that they made, which own no cluster

    def _admitted(self, key, old, new):
        home = self._kcp.cluster(key[1])
        if not home or is_deleted(home) or home["status"]["phase"] == "Unavailable":
            return False
        if key[0] == CLUSTERS:
            return True
        removed = {*finalizers_of(old)} - {*finalizers_of(new)} if old else set()
        return not self._kcp.policies or (_guarded(old or {}) == _guarded(new) and not removed & {*OWN, KCP_FINALIZER})

    def patch(self, key, patch):
        old = self._kcp.objects.get(key)
        if old and self._admitted(key, old, merge(old, patch)):
            with self._kcp.acting(TENANT), suppress(BackendError):
                self._kcp.patch(key, patch)

    def patch_cluster(self, workspace, patch):
        self.patch((CLUSTERS, workspace.cluster, "cluster"), patch)

    def delete(self, key):
        old = self._kcp.objects.get(key)
        if old and self._admitted(key, old, old):
            with self._kcp.acting(TENANT), suppress(BackendError):
                self._kcp.delete(key)

    def has_latest_record(self, workspace, found):
        pair = signed_record(found)
        return pair in workspace.seen and decode(pair[0])["changedAt"] == workspace.record.get("changedAt")

    def replace_record(self, workspace, resource, text, signature):
        """Only while the other object has the latest. What neither has any more, no gateway could know.

        And not while spec.owner names another Workspace, for the reason that `set_owner` gives.
        """
        stored, cluster = self._oracle.objects_of(workspace)
        owner = cluster["spec"].get("owner", {}).get("uid") if cluster else None
        if resource == WORKSPACES and owner and owner not in self._kcp.made_for:
            return
        if stored and self.has_latest_record(workspace, cluster if resource == WORKSPACES else stored):
            # A legal hold that a tenant puts on its own workspace only adds protection.
            workspace.may_be_frozen |= "freeze" in (text or "")
            own = self._kcp.workspaces_of(workspace.cluster)[0]
            self.patch(
                own if resource == WORKSPACES else (CLUSTERS, workspace.cluster, "cluster"), annotated(text, signature)
            )

    def wipe_both_records(self, workspace):
        """Its own legal holds go with them. All else follows from its types and its deletionTimestamp."""
        for key in (*self._kcp.workspaces_of(workspace.cluster), (CLUSTERS, workspace.cluster, "cluster")):
            self.patch(key, annotated(None, None))
        if not any(self.has_latest_record(workspace, found) for found in self._oracle.objects_of(workspace)):
            workspace.legal_hold_since, workspace.record = None, {}
            self._oracle.ledger.records_were_wiped(workspace.cluster)

    def set_owner(self, workspace, key):
        """To the Workspace at that key, or to nobody.

        Until a gateway has signed the true Workspace, nothing tells that from another that the cluster agrees with.
        """
        signed = self.has_latest_record(workspace, self._oracle.objects_of(workspace)[0])
        found = self._kcp.objects.get(key) if signed else None
        owner = {"cluster": key[1], "name": key[2], "uid": found["metadata"]["uid"]} if found else None
        self.patch_cluster(workspace, {"spec": {"owner": owner}})

    def _create(self, parent, name, document):
        key = (WORKSPACES, parent.cluster if parent else "root", name or f"m{next(self._names)}")
        document = merge({"status": {"phase": "Scheduling"}}, document)
        if key in self._kcp.objects or not self._admitted(key, None, document):
            return None
        with self._kcp.acting(TENANT):
            self._kcp.create(key, document)
        self.impostors.append(key)
        return key

    def mount(self, parent, victim, record=(None, None), finalizers=(), name=None, *, ready=True):
        """kcp refuses spec.cluster at creation, and lets a mount's owner set it afterwards."""
        document = annotated(*record) | {
            "spec": {"mount": MOUNT},
            "status": {"phase": "Ready" if ready else "Scheduling"},
        }
        if key := self._create(parent, name, merge(document, {"metadata": {"finalizers": [*finalizers]}})):
            self.patch(
                key, {"spec": {"cluster": victim.cluster}, "metadata": {"annotations": {CHOICE: victim.cluster}}}
            )
        return key

    def namesake(self, parent, victim, record=(None, None), name=None):
        """A Workspace that chooses its cluster's name, and a shard that does not have that name yet."""
        document = annotated(*record) | {"spec": {"type": {"path": "root", "name": "universal"}}}
        chosen = merge(document, {"metadata": {"annotations": {CHOICE: victim.cluster}}})
        key = None if (CLUSTERS, victim.cluster, NAMESAKE) in self._kcp.objects else self._create(parent, name, chosen)
        if key:
            with self._kcp.acting(TENANT):
                self._kcp.schedule(key, victim.cluster, other_shard(self._kcp.shard_of[victim.cluster]))
        return key

    def clean_up(self):
        """As an operator does, in an order that has kcp delete no cluster."""
        for key in self.impostors:
            found = self._kcp.objects.get(key)
            if found and found["spec"].get("cluster") and found["metadata"]["uid"] not in self._kcp.made_for:
                self._kcp.patch(key, {"metadata": {"finalizers": []}})
                with suppress(BackendError):
                    self._kcp.delete(key)
        for key in [key for key in self._kcp.objects if key[2] == NAMESAKE]:
            self._kcp.delete(key)
        for workspace in self._oracle.workspaces.values():
            stored, cluster = self._oracle.objects_of(workspace)
            if stored and cluster:
                owner = {"spec": {"owner": {"uid": stored["metadata"]["uid"]}}}
                self._kcp.patch((CLUSTERS, workspace.cluster, "cluster"), owner)
