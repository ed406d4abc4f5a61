"""Lists the metadata of all objects in one cluster."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple, Self

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from routing.apierrors import StatusError
from routing.requestinfo import CRDS
from routing.targets import join_path

BINDINGS = "apibindings.apis.kcp.io"
CLUSTERS = "logicalclusters.core.kcp.io"
NAMESPACES = "namespaces"
EVENTS = ("events", "events.events.k8s.io")


class Resource(NamedTuple):
    group: str
    version: str
    plural: str
    kind: str = ""
    namespaced: bool = False
    aliases: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @classmethod
    def discovered(cls, group_version: str, entry: dict[str, Any]) -> Self:
        group, _, version = group_version.rpartition("/")
        aliases = (entry.get("singularName") or entry["kind"].lower(), *(entry.get("shortNames") or ()))
        return cls(group, version, entry["name"], entry["kind"], entry["namespaced"], aliases)

    def path(self, namespace: str = "", name: str = "") -> str:
        api = ("apis", self.group, self.version) if self.group else ("api", self.version)
        inside = ("namespaces", namespace) if namespace and self.namespaced else ()
        return join_path(*api, *inside, self.plural, *([name] if name else ()))


CRD_RESOURCE = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition")


class OwnerReference(msgspec.Struct, frozen=True, rename="camel"):
    uid: str
    api_version: str = ""
    kind: str = ""
    name: str = ""

    @property
    def group_kind(self) -> tuple[str, str]:
        return self.api_version.rpartition("/")[0], self.kind


class _ManagedFieldsEntry(msgspec.Struct):
    manager: str = ""


class MetaWithOwners(kcp.Meta):
    owner_references: tuple[OwnerReference, ...] = ()
    managed_fields: tuple[_ManagedFieldsEntry, ...] = ()


class Described(msgspec.Struct):
    """Any object, of which only the metadata is decoded."""

    metadata: MetaWithOwners


class ObjectKey(NamedTuple):
    resource: str  # plural.group
    namespace: str
    name: str


class Item(NamedTuple):
    resource: Resource
    meta: MetaWithOwners

    @property
    def key(self) -> ObjectKey:
        return ObjectKey(str(self.resource), self.meta.namespace, self.meta.name)

    def __str__(self) -> str:
        return f"{self.resource}/{self.meta.name}" + (f" in {self.meta.namespace}" if self.meta.namespace else "")


class Inventory(NamedTuple):
    resources: list[Resource]
    items: list[Item]
    unread: dict[str, StatusError]  # what could not be listed and why, by resource or API group
    bound: dict[str, list[Resource]]  # the resources that each APIBinding provides, by its name


class _CrdVersion(msgspec.Struct):
    name: str
    served: bool = False
    storage: bool = False


class _CrdNames(msgspec.Struct):
    plural: str
    kind: str


class _CrdSpec(msgspec.Struct):
    group: str
    scope: str
    names: _CrdNames
    versions: list[_CrdVersion]


class _CrdCondition(msgspec.Struct):
    type: str = ""
    status: str = ""


class _CrdStatus(msgspec.Struct):
    conditions: list[_CrdCondition] | None = None


class Crd(kcp.Object):
    spec: _CrdSpec
    status: _CrdStatus = msgspec.field(default_factory=_CrdStatus)

    @property
    def established(self) -> bool:
        return _CrdCondition("Established", "True") in (self.status.conditions or ())

    @property
    def resource(self) -> Resource:
        """At the version that is stored if that is served, since reading it needs no conversion webhook."""
        spec = self.spec
        version = max(spec.versions, key=lambda version: (version.served, version.storage))
        return Resource(spec.group, version.name, spec.names.plural, spec.names.kind, spec.scope == "Namespaced")


class _BoundResource(msgspec.Struct, rename="camel"):
    resource: str
    group: str = ""
    storage_versions: list[str] | None = None


class _BindingStatus(msgspec.Struct, rename="camel"):
    bound_resources: list[_BoundResource] | None = None
    api_export_cluster_name: str = ""


class ApiBinding(kcp.Object):
    status: _BindingStatus = msgspec.field(default_factory=_BindingStatus)

    @property
    def resources(self) -> list[Resource]:
        return [
            Resource(bound.group, (bound.storage_versions or [""])[-1], bound.resource)
            for bound in self.status.bound_resources or ()
        ]


async def read_item(backend: Backend, cluster: str, resource: Resource, namespace: str, name: str) -> Item:
    answer = await backend.call("GET", kcp.prefix_of(cluster) + resource.path(namespace, name), accept=kcp.METADATA)
    return Item(resource, decode(answer, Described).metadata)


async def item_pages(
    backend: Backend, prefix: str, resource: Resource, namespace: str = "", **query: str
) -> AsyncIterator[list[Item]]:
    path = prefix + resource.path(namespace)
    async for page in pager.pages(backend, path, Described, accept=kcp.METADATA_LIST, limit=2000, **query):
        yield [Item(resource, found.metadata) for found in page.items or ()]


async def list_items(
    backend: Backend, prefix: str, resource: Resource, namespace: str = "", **query: str
) -> list[Item]:
    return [item async for page in item_pages(backend, prefix, resource, namespace, **query) for item in page]


async def discover_version(backend: Backend, prefix: str, group_version: str) -> list[Resource]:
    """The resources of one API version whose objects can be listed and deleted."""
    try:
        answer = await backend.read(
            prefix + join_path("apis" if "/" in group_version else "api", *group_version.split("/", 1))
        )
    except BackendError as error:
        if error.code == 404:
            return []
        raise
    return [
        Resource.discovered(group_version, entry)
        for entry in answer.get("resources") or ()
        if "/" not in entry["name"] and {"list", "delete"} <= set(entry.get("verbs") or ())
    ]


async def discover(backend: Backend, prefix: str) -> tuple[list[Resource], dict[str, StatusError]]:
    """The resources whose objects can be listed and deleted, and the API groups that did not answer."""
    groups = (await backend.read(f"{prefix}/apis"))["groups"]
    # Each group's preferred version comes first, and a resource that only another version has is still found.
    versions = ["v1"] + [v["groupVersion"] for g in groups for v in (g["preferredVersion"], *g["versions"])]
    versions = [*dict.fromkeys(versions)]
    answers = await asyncio.gather(*(discover_version(backend, prefix, v) for v in versions), return_exceptions=True)
    resources: dict[str, Resource] = {}
    unread = {}
    for version, answer in zip(versions, answers, strict=True):
        if isinstance(answer, StatusError):
            unread[version] = answer
        elif isinstance(answer, BaseException):
            raise answer
        else:
            for resource in answer:
                resources.setdefault(str(resource), resource)
    return [*resources.values()], unread


async def served_resources(backend: Backend, prefix: str) -> tuple[list[Resource], dict[str, StatusError]]:
    """As `discover`, with the kinds of the CRDs that discovery does not show yet."""
    (resources, unread), crds = await discover(backend, prefix), await list_items(backend, prefix, CRD_RESOURCE)
    for name in {crd.meta.name for crd in crds} - set(map(str, resources)):
        try:
            resources.append(decode(await backend.call("GET", prefix + CRD_RESOURCE.path(name=name)), Crd).resource)
        except StatusError as error:
            if error.code != 404:
                unread[name] = error
    return [resource for resource in resources if str(resource) not in EVENTS], unread


async def read_bindings(backend: Backend, prefix: str, resources: Iterable[Resource]) -> list[ApiBinding]:
    """The cluster's APIBindings, if they are among the resources that it serves."""
    resource = next((one for one in resources if str(one) == BINDINGS), None)
    return await pager.items(backend, prefix + resource.path(), ApiBinding) if resource else []


async def take_inventory(backend: Backend, prefix: str, namespace: str = "") -> Inventory:
    """Lists all objects except events. With a namespace, the objects in other namespaces are left out."""
    resources, unread = await discover(backend, prefix)
    items: list[Item] = []
    slots = asyncio.Semaphore(16)

    async def read(resource: Resource) -> None:
        try:
            async with slots:
                items.extend(await list_items(backend, prefix, resource, namespace))
        except StatusError as error:
            if not (isinstance(error, BackendError) and error.code == 404):  # the API has just been removed
                unread[str(resource)] = error

    await asyncio.gather(*(read(resource) for resource in resources if str(resource) not in EVENTS))
    # Objects of a new kind can exist seconds before kcp's discovery shows it, so CRDs and APIBindings are read too.
    known = {str(resource) for resource in resources}
    definitions = [
        i for i in items if str(i.resource) == BINDINGS or (str(i.resource) == CRDS and i.meta.name not in known)
    ]
    bound = {}
    for definition in definitions:
        try:
            raw = await backend.call("GET", prefix + definition.resource.path(name=definition.meta.name))
        except StatusError as error:
            if error.code != 404:
                unread[str(definition)] = error
            continue
        if str(definition.resource) == BINDINGS:
            defined = bound[definition.meta.name] = decode(raw, ApiBinding).resources
        else:
            defined = [decode(raw, Crd).resource]
        await asyncio.gather(
            *(read(resource) for resource in defined if resource.version and str(resource) not in known)
        )
    items.sort(key=lambda item: item.key)
    return Inventory(resources, items, unread, bound)
