"""Lists the metadata of all objects in one cluster."""

import asyncio
from typing import Any, NamedTuple, Self

import msgspec

from proxy.api import kcp
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from routing.apierrors import StatusError
from routing.requestinfo import CRDS
from routing.targets import join_path

BINDINGS = "apibindings.apis.kcp.io"


class Resource(NamedTuple):
    group: str
    version: str
    plural: str
    kind: str = ""
    namespaced: bool = False
    aliases: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @classmethod
    def discovered(cls, group_version: str, entry: dict[str, Any]) -> Self:
        group, _, version = group_version.rpartition("/")
        aliases = (entry.get("singularName") or entry["kind"].lower(), *(entry.get("shortNames") or ()))
        return cls(group, version, entry["name"], entry["kind"], entry["namespaced"], aliases)

    def path(self, namespace: str = "", name: str = "") -> str:
        api = ("apis", self.group, self.version) if self.group else ("api", self.version)
        inside = ("namespaces", namespace) if namespace and self.namespaced else ()
        return join_path(*api, *inside, self.plural, *([name] if name else ()))


class OwnerReference(msgspec.Struct, frozen=True, rename="camel"):
    uid: str
    api_version: str = ""
    kind: str = ""
    name: str = ""


class _ManagedFieldsEntry(msgspec.Struct):
    manager: str = ""


class MetaWithOwners(kcp.Meta):
    owner_references: tuple[OwnerReference, ...] = ()
    managed_fields: tuple[_ManagedFieldsEntry, ...] = ()


class Described(msgspec.Struct):
    """Any object, of which only the metadata is decoded."""

    metadata: MetaWithOwners


class Item(NamedTuple):
    resource: Resource
    meta: MetaWithOwners

    def __str__(self) -> str:
        return f"{self.resource}/{self.meta.name}" + (f" in {self.meta.namespace}" if self.meta.namespace else "")


class Inventory(NamedTuple):
    resources: list[Resource]
    items: list[Item]
    unread: dict[str, StatusError]  # what could not be listed and why, by resource or API group
    bound: dict[str, list[Resource]]  # the resources that each APIBinding provides, by its name


async def discover(backend: Backend, prefix: str) -> tuple[list[Resource], dict[str, StatusError]]:
    """The resources whose objects can be listed and deleted, and the API groups that did not answer."""
    groups = (await backend.read(f"{prefix}/apis"))["groups"]
    # Each group's preferred version comes first, and a resource that only another version has is still found.
    versions = ["v1"] + [v["groupVersion"] for g in groups for v in (g["preferredVersion"], *g["versions"])]
    versions = [*dict.fromkeys(versions)]
    answers = await asyncio.gather(
        *(backend.read(prefix + join_path("apis" if "/" in v else "api", *v.split("/"))) for v in versions),
        return_exceptions=True,
    )
    resources: dict[str, Resource] = {}
    unread = {}
    for version, answer in zip(versions, answers, strict=True):
        if isinstance(answer, StatusError):
            if answer.code != 404:
                unread[version] = answer
        elif isinstance(answer, BaseException):
            raise answer
        else:
            for entry in answer.get("resources") or ():
                if "/" not in entry["name"] and {"list", "delete"} <= set(entry.get("verbs") or ()):
                    resource = Resource.discovered(version, entry)
                    resources.setdefault(str(resource), resource)
    return [*resources.values()], unread


def _defined_by(document: dict[str, Any]) -> list[Resource]:
    """The resources that a CRD defines, or that an APIBinding provides."""
    spec, status = document.get("spec", {}), document.get("status", {})
    served = [version["name"] for version in spec.get("versions", ()) if version.get("served")]
    if served:
        names = spec["names"]
        return [Resource(spec["group"], served[0], names["plural"], names["kind"], spec["scope"] == "Namespaced")]
    return [
        Resource(bound.get("group", ""), (bound.get("storageVersions") or [""])[-1], bound["resource"])
        for bound in status.get("boundResources") or ()
    ]


async def take_inventory(backend: Backend, prefix: str, namespace: str = "") -> Inventory:
    """Lists all objects except events. With a namespace, the objects in other namespaces are left out."""
    resources, unread = await discover(backend, prefix)
    items: list[Item] = []
    slots = asyncio.Semaphore(16)

    async def read(resource: Resource) -> None:
        try:
            async with slots:
                path = prefix + resource.path(namespace)
                async for page in pager.pages(backend, path, Described, accept=kcp.METADATA_LIST, limit=2000):
                    items.extend(Item(resource, found.metadata) for found in page.items or ())
        except StatusError as error:
            if not (isinstance(error, BackendError) and error.code == 404):  # the API has just been removed
                unread[str(resource)] = error

    await asyncio.gather(*(read(r) for r in resources if r.plural != "events"))
    # Objects of a new kind can exist seconds before kcp's discovery shows it, so CRDs and APIBindings are read too.
    known = {str(resource) for resource in resources}
    definitions = [
        i for i in items if str(i.resource) == BINDINGS or (str(i.resource) == CRDS and i.meta.name not in known)
    ]
    bound = {}
    for definition in definitions:
        try:
            defined = _defined_by(await backend.read(prefix + definition.resource.path(name=definition.meta.name)))
        except StatusError as error:
            defined = []
            if error.code != 404:
                unread[str(definition)] = error
        if str(definition.resource) == BINDINGS:
            bound[definition.meta.name] = defined
        await asyncio.gather(
            *(read(resource) for resource in defined if resource.version and str(resource) not in known)
        )
    items.sort(key=lambda item: (str(item.resource), item.meta.namespace, item.meta.name))
    return Inventory(resources, items, unread, bound)
