"""What is left in a workspace that can keep kcp from deleting it, and what kcp's own controllers say about that.

kcp deletes the namespaces and other cluster-scoped objects, then the APIBindings, and each of those waits for the
objects under it. A Namespace, a CRD and an APIBinding each report their own trouble, in their own conditions.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import BINDINGS, Described, Item, Resource
from proxy.cascade.inventory import take_inventory
from proxy.client import pager
from proxy.client.backend import Backend
from proxy.client.refusals import ignoring
from proxy.reports.observed_pair import ConditionsStatus, WrittenCondition, clipped
from routing.apierrors import StatusError
from routing.requestinfo import CRDS

WORKSPACES = "workspaces.tenancy.kcp.io"
CLUSTERS = "logicalclusters.core.kcp.io"

_ADMISSION = tuple(
    f"{plural}.admissionregistration.k8s.io"
    for plural in (
        "validatingwebhookconfigurations",
        "mutatingwebhookconfigurations",
        "validatingadmissionpolicybindings",
    )
)
# kcp deletes these last, and does not wait for them.
_CLUSTER_RBAC = ("clusterroles.rbac.authorization.k8s.io", "clusterrolebindings.rbac.authorization.k8s.io")
_TROUBLE = {BINDINGS: ("BindingResourceDeleteSuccess", "False"), CRDS: ("Terminating", "True")}
_MAX_LISTED = 20


class Finalized(msgspec.Struct, rename="camel"):
    """An object that has finalizers."""

    cluster: str
    resource: str
    name: str
    finalizers: tuple[str, ...]
    namespace: str = ""
    deleted: bool = False
    in_spec: bool = False  # they are a Namespace's spec.finalizers


class Complaint(msgspec.Struct):
    """A condition in which the control plane says what it waits for, or why it failed."""

    resource: str
    name: str
    condition: WrittenCondition


class RemainingContent(NamedTuple):
    finalized: list[Finalized]
    complaints: list[Complaint]
    counts: dict[str, int]  # of the objects that kcp has to delete, by resource
    admission: list[str]  # the objects that can make kcp refuse its own requests
    unread: dict[str, StatusError]


class _NamespaceSpec(msgspec.Struct):
    finalizers: tuple[str, ...] | None = None


class _ObjectWithStatus(kcp.Object):
    status: ConditionsStatus = msgspec.field(default_factory=ConditionsStatus)


class _Namespace(_ObjectWithStatus):
    spec: _NamespaceSpec = msgspec.field(default_factory=_NamespaceSpec)


async def read_remaining_content(backend: Backend, cluster: str) -> RemainingContent:
    prefix = kcp.prefix_of(cluster)
    inventory = await take_inventory(backend, prefix)
    unread = inventory.unread
    items = [item for item in inventory.items if str(item.resource) not in (WORKSPACES, CLUSTERS)]
    items += await _events(backend, prefix, inventory.resources, unread)
    finalized = [
        Finalized(cluster, str(resource), meta.name, meta.finalizers, meta.namespace, bool(meta.deletion_timestamp))
        for resource, meta in items
        if meta.finalizers
    ]
    complaints = await _definitions_complaints(backend, prefix, items, unread)
    try:
        for namespace in await pager.items(backend, f"{prefix}/api/v1/namespaces", _Namespace):
            name, deleted = namespace.metadata.name, bool(namespace.metadata.deletion_timestamp)
            if others := tuple(one for one in namespace.spec.finalizers or () if one != "kubernetes"):
                finalized.append(Finalized(cluster, "namespaces", name, others, "", deleted, in_spec=True))
            if deleted:  # each of a Namespace's conditions is true when something is wrong
                wrong = (c for c in namespace.status.conditions or () if c.status == "True")
                complaints += complaints_about("namespaces", name, wrong)
    except StatusError as error:
        unread.setdefault("namespaces", error)
    counts = Counter(str(item.resource) for item in items if str(item.resource) not in _CLUSTER_RBAC)
    admission = [str(item) for item in items if str(item.resource) in _ADMISSION]
    return RemainingContent(finalized, complaints, dict(counts), admission[:_MAX_LISTED], unread)


async def workspace_complaints(backend: Backend, parent: str, name: str) -> list[Complaint]:
    """kcp says here why it cannot schedule a Workspace, and repeats what it last saw on the LogicalCluster."""
    conditions = await _conditions(backend, kcp.tenancy_path(parent, "workspaces", name))
    return complaints_about(WORKSPACES, name, (c for c in conditions if c.status == "False" and c.type != "Ready"))


def complaints_about(resource: str, name: str, conditions: Iterable[WrittenCondition]) -> list[Complaint]:
    return [Complaint(resource, clipped(name), condition.shortened()) for condition in conditions][:_MAX_LISTED]


async def _events(
    backend: Backend, prefix: str, resources: list[Resource], unread: dict[str, StatusError]
) -> list[Item]:
    """An inventory leaves them out, but they can have finalizers too. events.k8s.io shows the core ones again."""
    items: list[Item] = []
    for resource in (one for one in resources if one.plural == "events" and one.group != "events.k8s.io"):
        try:
            async for page in pager.pages(backend, prefix + resource.path(), Described, accept=kcp.METADATA_LIST):
                items += (Item(resource, one.metadata) for one in page.items or () if one.metadata.finalizers)
        except StatusError as error:
            unread[str(resource)] = error
    return items


async def _definitions_complaints(
    backend: Backend, prefix: str, items: list[Item], unread: dict[str, StatusError]
) -> list[Complaint]:
    complaints: list[Complaint] = []
    deleted = [item for item in items if str(item.resource) in _TROUBLE and item.meta.deletion_timestamp]
    for item in deleted[:_MAX_LISTED]:
        resource, name = str(item.resource), item.meta.name
        try:
            conditions = await _conditions(backend, prefix + item.resource.path(name=name))
        except StatusError as error:
            unread[str(item)] = error
        else:
            wrong = (c for c in conditions if (c.type, c.status) == _TROUBLE[resource])
            complaints += complaints_about(resource, name, wrong)
    return complaints


async def _conditions(backend: Backend, path: str) -> tuple[WrittenCondition, ...]:
    with ignoring(404):  # it has just gone
        return decode(await backend.call("GET", path), _ObjectWithStatus).status.conditions or ()
    return ()
