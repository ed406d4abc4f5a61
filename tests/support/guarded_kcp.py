"""A kcp in memory whose objects never change, with the gateway's real cache, guards, relay filter and webhook."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

from authz.authentication import WEBHOOK_CALLER
from authz.reviews import AccessReviewer
from authz.users import MASTERS, User
from proxy.api.objects import CRD_RESOURCE, WORKSPACES, Resource
from proxy.api.tenancy import TenancyIdentity
from proxy.cache.fleet import Fleet
from proxy.guards.enforcement import Admission
from proxy.guards.relay_filter import RelayFilter
from proxy.guards.topology import READER, KcpTopology
from proxy.guards.webhook import Webhook
from routing.apierrors import StatusError
from routing.route import parse_route
from tests.support.clock import settle
from tests.support.wire import MemoryServer

NAMESPACE = Resource("", "v1", "namespaces", "Namespace")
CONFIGMAP = Resource("", "v1", "configmaps", "ConfigMap", True)
SECRET = Resource("", "v1", "secrets", "Secret", True)
ACCOUNT = Resource("", "v1", "serviceaccounts", "ServiceAccount", True)
ROLE = Resource("rbac.authorization.k8s.io", "v1", "clusterroles", "ClusterRole")
CLUSTER = Resource("core.kcp.io", "v1alpha1", "logicalclusters", "LogicalCluster")
BINDING = Resource("apis.kcp.io", "v1alpha1", "apibindings", "APIBinding")
WORKSPACE = WORKSPACES._replace(kind="Workspace")
WIDGET = Resource("example.com", "v1", "widgets", "Widget", True)
CRD = CRD_RESOURCE
_BUILT_IN = (NAMESPACE, CONFIGMAP, SECRET, ACCOUNT, ROLE, CLUSTER, BINDING, WORKSPACE, CRD)
_ONLY_FOR_THE_CACHE = (
    Resource("core.kcp.io", "v1alpha1", "shards"),
    Resource("tenancy.kcp.io", "v1alpha1", "workspacetypes"),
)

ADMIN = User("admin", groups=(MASTERS,))


class Stored(SimpleNamespace):
    """`cluster`, `resource` and `document`."""

    @property
    def meta(self):
        return self.document["metadata"]

    @property
    def path(self):
        return f"/clusters/{self.cluster}{self.resource.path(self.meta.get('namespace', ''), self.meta['name'])}"

    def reference(self, **changes):
        names = {"apiVersion": self.resource.api_version, "kind": self.resource.kind}
        return names | {"name": self.meta["name"], "uid": self.meta["uid"]} | changes


class GuardedKcp(MemoryServer):
    """`fault` is offered each request that the guards send. It may answer one, or not at all, and return True."""

    def __init__(self):
        super().__init__(self._answer)
        self.objects, self.defined, self.watches = [], {}, []
        self.fault = lambda exchange: False
        self.granted = set()  # the verbs that RBAC gives everyone
        self.add("root", CLUSTER, "cluster")

    def add(self, cluster, resource, name, guard=None, owners=(), namespace="default", fields=None, **metadata):
        metadata |= {"name": name, "uid": f"uid-{len(self.objects)}", "resourceVersion": "1"}
        metadata["annotations"] = {"kcp.io/cluster": cluster, **metadata.get("annotations", {})}
        metadata["labels"] = {"vwgate/guard": guard} if guard else {}
        metadata["ownerReferences"] = [owner if isinstance(owner, dict) else owner.reference() for owner in owners]
        metadata |= {"namespace": namespace} if resource.namespaced else {}
        self.objects.append(
            Stored(cluster=cluster, resource=resource, document={"metadata": metadata, **(fields or {})})
        )
        return self.objects[-1]

    def workspace(self, parent, name, *, shard="root", **options):
        """Its cluster has the same name. Nobody serves one on another shard than root."""
        spec, annotations = {"cluster": name, "type": {"name": "universal"}}, {"core.kcp.io/shard": shard}
        workspace = self.add(parent, WORKSPACE, name, fields={"spec": spec}, annotations=annotations, **options)
        if shard == "root":
            owner = {"cluster": parent, "name": name, "uid": workspace.meta["uid"]}
            workspace.own = self.add(name, CLUSTER, "cluster", fields={"spec": {"owner": owner}})
            workspace.namespace = self.add(name, NAMESPACE, "default")
        return workspace

    def mount(self, parent, name, claim, **options):
        return self.add(parent, WORKSPACE, name, fields={"spec": {"cluster": claim, "mount": {}}}, **options)

    def define(self, cluster, resource=WIDGET, *, served=True, bound=False):
        """The CRD of the resource, or else the APIBinding that provides it."""
        spec = {
            "group": resource.group,
            "scope": "Namespaced",
            "names": {"plural": resource.plural, "kind": resource.kind},
        }
        spec["versions"] = [{"name": resource.version, "served": served, "storage": True}]
        fields = {"spec": spec, "status": {"conditions": [{"type": "Established", "status": "True"}]}}
        crd = self.add("system:bound-crds" if bound else cluster, CRD, str(resource), fields=fields)
        self.defined.setdefault(cluster, []).extend([resource] * served)
        provided = {"group": resource.group, "resource": resource.plural, "storageVersions": [resource.version]}
        return self.add(cluster, BINDING, "api", fields={"status": {"boundResources": [provided]}}) if bound else crd

    def cut_watches(self):
        for exchange in self.watches:
            exchange.reset()

    async def access_review(self, cluster, spec):
        return {"allowed": spec["resourceAttributes"]["verb"] in self.granted}

    async def _answer(self, exchange):
        from_guards = exchange.headers.get("Impersonate-User") == READER.name
        if from_guards and self.fault(exchange):
            return None
        if exchange.method == "DELETE":  # the dry run that has kcp authorize the caller
            return exchange.refuse(422)
        if exchange.method == "PATCH":  # a dry run, whose body stands for the whole result
            return exchange.reply(200, exchange.body)
        if "watch" not in exchange.query:
            return exchange.reply(*self._read(exchange))
        self.watches += [exchange] * from_guards
        exchange.start()
        await asyncio.sleep(int(exchange.query["timeoutSeconds"]))
        return exchange.end()

    def _read(self, exchange):
        _, _, cluster, *rest = exchange.path.split("/")
        path = "/" + "/".join(rest)
        defined = [r for name, own in self.defined.items() if cluster in ("*", name) for r in own]
        served = [*_BUILT_IN, *defined]
        if path == "/apis":
            versions = [{"groupVersion": version} for version in {r.api_version: 0 for r in served if r.group}]
            return 200, {"groups": [{"preferredVersion": version, "versions": [version]} for version in versions]}
        if here := [r for r in served if r.path().rpartition("/")[0] == path]:
            verbs = {"verbs": ["list", "delete"]}
            return 200, {
                "resources": [{"name": r.plural, "kind": r.kind, "namespaced": r.namespaced} | verbs for r in here]
            }
        namespace = rest[rest.index("namespaces") + 1] if "namespaces" in rest[:-2] else ""
        for resource in (*served, *_ONLY_FOR_THE_CACHE):
            found = [
                one.document
                for one in self.objects
                if str(one.resource) == str(resource)
                and cluster in ("*", one.cluster)
                and namespace in ("", one.meta.get("namespace"))
                and exchange.query.get("labelSelector", "") in ("", *one.meta["labels"])
                and "fieldSelector" not in exchange.query  # which asks for the Secrets that are no tokens
            ]
            if path == resource.path(namespace):
                return 200, {"metadata": {"resourceVersion": "1"}, "items": found}
            if path == resource.path(namespace, rest[-1]):
                named = [document for document in found if document["metadata"]["name"] == rest[-1]]
                return (200, named[0]) if named else (404, {"message": "not found", "details": {"name": rest[-1]}})
        return 404, b"404 page not found"


class Gateway:
    """Each method returns the refusal, or None if the request may go on to kcp."""

    def __init__(self, kcp, fleet, topology):
        self.admission = Admission(topology, AccessReviewer(kcp), ["cascaders"])
        self._kcp, self._filter = kcp, RelayFilter(self.admission, fleet.lookup)

    async def relay(self, target, user=ADMIN, method="DELETE", body=b""):
        path = target if isinstance(target, str) else target.path
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        call = SimpleNamespace(route=parse_route(method, path), request=SimpleNamespace(headers=headers))
        self.notes = {}
        call.context = self
        check = await self._filter.screen(call, self._kcp.backend, call.route.cluster, user)
        try:
            return await check(body) if check else None
        except StatusError as error:
            return error

    async def webhook(self, target):
        """As kcp calls it: with only the URL's secret."""
        group, version, plural, *_ = target.resource
        request = {"uid": "1", "operation": "DELETE", "userInfo": {"username": "admin"}, "oldObject": target.document}
        request["resource"] = {"group": group, "version": version, "resource": plural}

        async def body():
            return json.dumps({"request": request}).encode()

        call = SimpleNamespace(user=WEBHOOK_CALLER, route=SimpleNamespace(method="POST"), body=body)
        response = json.loads((await Webhook(self.admission, ()).review(call)).body)["response"]
        return None if response["allowed"] else StatusError(response["status"]["code"], response["status"]["message"])


@asynccontextmanager
async def gateway_of(kcp, *, indexed=True):
    """Its cache has read kcp. Unless it is `indexed`, the watches of the guards' label have not started."""
    fleet = Fleet(kcp, "root", TenancyIdentity("", b"key"), {})
    topology = KcpTopology(fleet.lookup, fleet.ready)
    fleet.subscriptions.handlers.append(topology)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(fleet.run([topology.index_labels] * indexed))
        await settle()
        assert fleet.ready.is_set()
        yield Gateway(kcp, fleet, topology)
        running.cancel()
