"""Random graphs of owners, finalizers and guards, with kcp's own controllers as the judge of what a delete takes."""

import random
from collections import Counter
from typing import NamedTuple

import pytest

from tests.support.guards import APPROVAL, owned_by
from tests.support.kcp import MERGE, RBAC, TENANCY, ok, unique
from vwgate.sandbox.admin import wait_for

pytestmark = pytest.mark.real_kcp

SEEDS = range(16)
SIZE = 12
KINDS = ("configmaps", "secrets", "serviceaccounts", "clusterroles")
LINGER = "example.com/linger"
ACCOUNT = "kubernetes.io/service-account.name"


class Node(NamedTuple):
    kind: str
    owners: dict[int, bool]  # whether it blocks that owner's deletion in the foreground
    account: int | None  # the service account whose token it is
    lingers: bool
    guarded: bool


def random_graph(rng):
    kinds, nodes = rng.choices(KINDS, (3, 3, 2, 1), k=SIZE), []
    guarded = rng.sample(range(SIZE // 3, SIZE), 2)
    for number, kind in enumerate(kinds):
        others = range(number) if rng.random() < 0.85 else {*range(SIZE)} - {number}  # the second can make a cycle
        possible = [other for other in others if kind != "clusterroles" or kinds[other] == kind]
        owners = rng.sample(possible, min(len(possible), rng.choice((0, 1, 1, 1, 1, 2, 2, 3))))
        accounts = [other for other in range(number) if kinds[other] == "serviceaccounts"]
        account = rng.choice(accounts) if kind == "secrets" and accounts and rng.random() < 0.6 else None
        nodes.append(
            Node(kind, {owner: rng.random() < 0.5 for owner in owners}, account, rng.random() < 0.4, number in guarded)
        )
    return nodes


class Graph:
    """The nodes as objects in a namespace of their own. Only the deletes under test go through the gateway."""

    def __init__(self, direct, nodes, *, guards):
        self.direct, self.nodes, self.namespace = direct, nodes, unique()
        ok(direct.post("/api/v1/namespaces", json={"metadata": {"name": self.namespace}}))
        created = [self._create(number, node) for number, node in enumerate(nodes)]
        for number, node in enumerate(nodes):
            references = [
                owned_by(created[owner])[0] | {"blockOwnerDeletion": blocks} for owner, blocks in node.owners.items()
            ]
            labels = APPROVAL if guards and node.guarded else {}
            self._patch(number, ownerReferences=references, labels=labels)
        # Each kind has one watch, so once this is collected, the garbage collector has seen all before it.
        gone = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "name": "gone", "uid": unique()}
        orphans = [self._marker(kind, ownerReferences=[gone]) for kind in KINDS]
        wait_for(lambda: all(direct.get(url).status_code == 404 for url in orphans), "the garbage collector")

    def await_guards(self, gateway):
        """In the same way, the gateway has seen all guards once it has seen a later one of each kind."""
        for kind in KINDS:
            owner = self._marker("clusterroles")
            marker = self._marker(kind, labels=APPROVAL, ownerReferences=owned_by(ok(self.direct.get(owner))))
            wait_for(lambda owner=owner: gateway.delete(f"{owner}?dryRun=All").status_code == 403, "the guard")
            ok(self.direct.delete(marker))

    def delete(self, client, number, policy):
        response = client.request("DELETE", self._url(number), json={"propagationPolicy": policy})
        wait_for(self._is_at_rest, "kcp's controllers")
        return response

    def remove_finalizers(self):
        while lingering := [n for n, meta in self._read().items() if LINGER in meta.get("finalizers", ())]:
            meta = self._read().get(lingering[0], {"finalizers": [], "resourceVersion": "1"})
            rest = [name for name in meta.get("finalizers", ()) if name != LINGER]
            patch = {"metadata": {"finalizers": rest, "resourceVersion": meta["resourceVersion"]}}
            assert self.direct.patch(self._url(lingering[0]), json=patch, headers=MERGE).status_code in (200, 404, 409)
        wait_for(self._is_at_rest, "kcp's controllers")

    def state(self):
        """For each object that is left, whether it is terminating, and its owners' numbers."""
        return {
            number: (
                "deletionTimestamp" in meta,
                {one["name"].removeprefix(f"{self.namespace}-") for one in meta.get("ownerReferences", ())},
            )
            for number, meta in self._read().items()
        }

    def taken(self):
        living = {number for number, meta in self._read().items() if "deletionTimestamp" not in meta}
        return {*range(SIZE)} - living

    def _collection(self, kind):
        return f"{RBAC}/{kind}" if kind == "clusterroles" else f"/api/v1/namespaces/{self.namespace}/{kind}"

    def _url(self, number):
        return f"{self._collection(self.nodes[number].kind)}/{self.namespace}-{number}"

    def _create(self, number, node):
        metadata = {"name": f"{self.namespace}-{number}", "labels": {self.namespace: str(number)}}
        document = {"metadata": metadata | {"finalizers": [LINGER] * node.lingers}}
        if node.account is not None:
            document["metadata"]["annotations"] = {ACCOUNT: f"{self.namespace}-{node.account}"}
            document["type"] = "kubernetes.io/service-account-token"
        return ok(self.direct.post(self._collection(node.kind), json=document))

    def _patch(self, number, **metadata):
        ok(self.direct.patch(self._url(number), json={"metadata": metadata}, headers=MERGE))

    def _marker(self, kind, **metadata):
        ok(self.direct.post(self._collection(kind), json={"metadata": {"name": (name := unique()), **metadata}}))
        return f"{self._collection(kind)}/{name}"

    def _read(self):
        """All kinds at one revision."""
        query, found = {"labelSelector": self.namespace}, {}
        for kind in KINDS:
            listed = ok(self.direct.get(self._collection(kind), params=query))
            query |= {"resourceVersion": listed["metadata"]["resourceVersion"], "resourceVersionMatch": "Exact"}
            found |= {int(item["metadata"]["labels"][self.namespace]): item["metadata"] for item in listed["items"]}
        return found

    def _is_at_rest(self):
        """Whether no controller has a step left to take. This does not say what the steps are."""
        objects = self._read()
        terminating = {meta["uid"]: meta["finalizers"] for meta in objects.values() if "deletionTimestamp" in meta}
        waiting = {uid for uid, finalizers in terminating.items() if "foregroundDeletion" in finalizers}
        solid = {meta["uid"] for meta in objects.values()} - waiting
        references = [(meta["uid"], one) for meta in objects.values() for one in meta.get("ownerReferences", ())]
        tokens = [n for n, meta in objects.items() if ACCOUNT in meta.get("annotations", {})]
        return (
            not any("orphan" in finalizers for finalizers in terminating.values())
            and waiting <= {one["uid"] for _, one in references if one["blockOwnerDeletion"]}
            and all(uid in terminating or one["uid"] in solid for uid, one in references)
            and all(objects[n]["uid"] in terminating or self.nodes[n].account in objects for n in tokens)
        )


def test_no_guarded_object_is_collected_and_no_harmless_delete_is_refused(box):
    cluster, outcomes = box.admin.create_workspace(name := unique()), Counter()
    direct, gateway = (box.client("admin", f"{server}/clusters/{cluster}") for server in (box.shards[0], box.gateway))
    for seed in SEEDS:
        rng = random.Random(seed)
        nodes, allowed = random_graph(rng), []
        guarded = {number for number, node in enumerate(nodes) if node.guarded}
        graph = Graph(direct, nodes, guards=True)
        graph.await_guards(gateway)
        owners_first = sorted(range(SIZE), key=lambda number: number + rng.uniform(0, SIZE / 2))
        for number in [*owners_first, *rng.sample(range(SIZE), 3)]:
            step = number, rng.choice(("Background", "Background", "Foreground", "Foreground", "Orphan"))
            response = graph.delete(gateway, *step)
            assert response.status_code in (200, 202, 403, 404), response.text
            if response.is_success:
                allowed.append(step)
                outcomes["allowed"] += 1
            elif response.status_code == 403 and number not in guarded:
                twin = Graph(direct, nodes, guards=False)
                for earlier in allowed:
                    twin.delete(direct, *earlier)
                if twin.state() != graph.state():
                    continue  # the collector may finish a foreground deletion before it looks at the dependents
                twin.delete(direct, *step)
                twin.remove_finalizers()
                assert twin.taken() & guarded, f"seed {seed}: after {allowed}, {step} was refused in {nodes}"
                outcomes["refused"] += 1
        graph.remove_finalizers()
        assert not graph.taken() & guarded, f"seed {seed}: {allowed} took a guarded object of {nodes}"
        outcomes["collected"] += len(graph.taken() - {number for number, _ in allowed})
    assert min(outcomes[key] for key in ("allowed", "refused", "collected")) >= len(SEEDS) // 2, outcomes
    ok(box.client("admin", box.shards[0]).delete(f"/clusters/root{TENANCY}/workspaces/{name}"))
