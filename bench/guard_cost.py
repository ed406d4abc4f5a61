"""Counts the requests that one gateway sends to kcp: for a delete that no guard concerns, and while nothing happens."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from urllib.parse import parse_qs

import httpx

from proxy.api import kcp
from proxy.api.tenancy import RETAIN_ANNOTATION
from tests.support.guards import APPROVAL, crd, owned_by
from tests.support.kcp import CONFIGMAPS, ok, unique
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import Admin, wait_for
from vwgate.sandbox.standin.bootstrap import CRDS

_DELETES = 5
_IDLE_SECONDS = 120
_SETTLE_SECONDS = 10
_NAMESPACE = "/api/v1/namespaces/default"


class CountedGateway:
    """All its requests pass through a proxy that records them. Objects are set up at kcp itself."""

    def __init__(self, box: Sandbox, proxy: Saboteur, replica: Replica) -> None:
        self._proxy, self._client = proxy, replica.client("admin")
        self._admin = Admin(box.client("admin", box.shards[0]))
        self._master = box.client("shard-admin", box.shards[0])
        self._plurals: list[str] = []
        self._cluster = self._admin.create_workspace("measured")
        self._retained = self._retain("retained")

    def grow(self, crds: int) -> None:
        """Defines kinds in the measured workspace until it has this many."""
        while len(self._plurals) < crds:
            self._plurals.append(f"{unique()}s")
            self._admin.create(self._cluster, CRDS, crd(self._plurals[-1], "Namespaced"))

        def all_watched() -> bool:
            return {path.rpartition("/")[2] for path, _ in self._open_watches()} >= {"configmaps", *self._plurals}

        def settled() -> bool:
            """kcp refuses the watches of a new kind at first, and the gateway lists that kind meanwhile."""
            self._proxy.seen.clear()
            time.sleep(_SETTLE_SECONDS)
            return not any("labelSelector" in seen.target for seen in [*self._proxy.seen])

        wait_for(lambda: all_watched() and settled(), "a watch of each kind", 900)

    def delete_costs(self) -> dict[str, float]:
        costs = {"no guard": self._delete_cost()}
        sibling = self._admin.create_workspace(name := unique())
        with self._guard(sibling, CONFIGMAPS, kcp.tenancy_path(kcp.ROOT, "workspaces", name)):
            costs["a guard in a sibling workspace"] = self._delete_cost()
        here, elsewhere = kcp.prefix_of(self._cluster), "/api/v1/namespaces/elsewhere"
        with self._guard(self._cluster, f"{elsewhere}/configmaps", here + elsewhere):
            costs["a guard in another namespace"] = self._delete_cost()
        namespace = f"/api/v1/namespaces/{unique()}"
        with self._guard(self._cluster, f"{namespace}/configmaps", here + namespace):
            costs["a guard in its namespace"] = self._delete_cost(namespace)
        owner = self._admin.create(self._cluster, CONFIGMAPS, {"metadata": {"name": (name := unique())}})
        with self._guard(self._cluster, CONFIGMAPS, f"{here}{CONFIGMAPS}/{name}", ownerReferences=owned_by(owner)):
            costs["a guard in its namespace, on an object that another owns"] = self._delete_cost()
        return costs

    def idle_costs(self) -> dict[str, float]:
        """A watch that outlasts the measurement is counted too, as one request in its timeoutSeconds."""
        self._proxy.seen.clear()
        started = time.monotonic()
        time.sleep(_IDLE_SECONDS)
        seen, elapsed = [*self._proxy.seen], time.monotonic() - started
        renewals = sum(1 / seconds for _, seconds in self._open_watches() if seconds > _IDLE_SECONDS)
        return {
            "requests a second, counted": len(seen) / elapsed,
            "requests a second, with the renewals of long watches": len(seen) / elapsed + renewals,
            "requests for a retained workspace": sum(any(n in one.target for n in self._retained) for one in seen),
        }

    def _delete_cost(self, namespace: str = _NAMESPACE) -> int:
        """The most of a few deletes, the DELETE itself included. Watches go on regardless, and are left out."""
        costs = []
        for _ in range(_DELETES):
            self._admin.create(self._cluster, f"{namespace}/configmaps", {"metadata": {"name": (name := unique())}})
            url = f"{kcp.prefix_of(self._cluster)}{namespace}/configmaps/{name}"
            ok(self._client.get(url))  # so that the caller's token has been reviewed
            self._proxy.seen.clear()
            ok(self._client.delete(url))
            costs.append(sum("watch=true" not in seen.target for seen in [*self._proxy.seen]))
        return max(costs)

    @contextmanager
    def _guard(self, cluster: str, collection: str, above: str, **metadata: object) -> Iterator[None]:
        """Waits until the gateway knows of the guard, which is when it refuses to delete the object above it."""

        def probe() -> httpx.Response:
            return self._client.delete(above, params={"dryRun": "All"})

        self._admin.create(cluster, collection, {"metadata": {"name": "guarded", "labels": APPROVAL, **metadata}})
        wait_for(lambda: "only with approval" in probe().text, "the guard")
        yield
        ok(self._master.delete(f"{kcp.prefix_of(cluster)}{collection}/guarded"))
        wait_for(lambda: probe().is_success, "the guard to go")

    def _retain(self, name: str) -> tuple[str, str]:
        type_name = self._admin.create_type(name, annotations={RETAIN_ANNOTATION: "1d"})
        cluster = self._admin.create_workspace(name, type_name)
        self._admin.delete_workspace(name)
        wait_for(
            lambda: ok(self._master.get(kcp.cluster_path(cluster)))["status"]["phase"] == kcp.FROZEN_PHASE, "retention"
        )
        return cluster, name

    def _open_watches(self) -> Iterator[tuple[str, int]]:
        for seen in [*self._proxy.open.values()]:
            path, _, query = seen.target.partition("?")
            if "watch=true" in query:
                yield path, int(parse_qs(query)["timeoutSeconds"][0])


def measure_guards(box: Sandbox) -> Iterator[tuple[str, Mapping[str, Mapping[str, float]]]]:
    """Gives each table's title and its columns."""
    box.children["gateway"].stop()
    with closing(Saboteur(box)) as proxy, Replica(box, backend=proxy.url) as replica:
        gateway = CountedGateway(box, proxy, replica)
        gateway.grow(0)
        idle, deletes = {"0 CRDs": gateway.idle_costs()}, {"0 CRDs": gateway.delete_costs()}
        gateway.grow(100)
        deletes["100 CRDs"] = gateway.delete_costs()
        yield "Requests for the delete of an unguarded ConfigMap", deletes
        gateway.grow(500)
        idle["500 CRDs"] = gateway.idle_costs()
        yield f"Requests in {_IDLE_SECONDS} idle seconds, from one replica to one shard", idle
        replica.child.stop()
        wait_for(lambda: not proxy.open, "the watches to end")
