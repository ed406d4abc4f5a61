"""Finds the kinds that a cluster has."""

import asyncio
from collections.abc import Iterable, Set
from typing import NamedTuple

from proxy.api.decoding import decode
from proxy.api.objects import BINDINGS, CRD_RESOURCE, ApiBinding, Crd, Resource
from proxy.client import pager
from proxy.client.backend import Backend
from proxy.client.metadata import list_items, read_if_present
from routing.apierrors import StatusError
from routing.requestinfo import CRDS
from routing.targets import join_path

_DELETABLE = frozenset({"list", "delete"})


class ServedKinds(NamedTuple):
    versions: dict[str, list[Resource]]  # of each resource, by plural.group, with the preferred one first
    unread: dict[str, StatusError]  # the API versions and the definitions that did not answer
    bound: dict[str, list[Resource]]  # the resources that each APIBinding provides, by its name

    @property
    def resources(self) -> list[Resource]:
        return [versions[0] for versions in self.versions.values()]


async def discover_version(
    backend: Backend, prefix: str, api_version: str, verbs: Set[str] = _DELETABLE
) -> list[Resource]:
    """The resources of one API version that have these verbs. It raises a 404 if the version is not served."""
    path = join_path("apis" if "/" in api_version else "api", *api_version.split("/", 1))
    answer = await backend.read(prefix + path)
    return [
        Resource.discovered(api_version, entry)
        for entry in answer.get("resources") or ()
        if "/" not in entry["name"] and verbs <= set(entry.get("verbs") or ())
    ]


async def discover(backend: Backend, prefix: str, verbs: Set[str] = _DELETABLE) -> ServedKinds:
    """The resources that have these verbs, as far as discovery shows them."""
    groups = (await backend.read(f"{prefix}/apis"))["groups"]
    listed = ["v1"] + [v["groupVersion"] for g in groups for v in (g["preferredVersion"], *g["versions"])]
    kinds = ServedKinds({}, {}, {})

    async def ask(api_version: str) -> list[Resource]:
        try:
            return await discover_version(backend, prefix, api_version, verbs)
        except StatusError as error:
            if error.code != 404 or is_reserved(api_version.rpartition("/")[0]):
                kinds.unread[api_version] = error
            return []

    for answer in await asyncio.gather(*map(ask, dict.fromkeys(listed))):
        for resource in answer:
            kinds.versions.setdefault(str(resource), []).append(resource)
    return kinds


def is_reserved(group: str) -> bool:
    """Any other group comes and goes with its CRDs or APIBindings, so a 404 for it is no failure."""
    return "." not in group or group.endswith((".k8s.io", ".kcp.io"))


async def served_kinds(backend: Backend, prefix: str) -> ServedKinds:
    """As `discover`, with those of the CRDs and APIBindings. Objects can exist before discovery shows their kind."""
    kinds, defined = await discover(backend, prefix), list[Resource]()
    try:
        for name in {crd.meta.name for crd in await list_items(backend, prefix, CRD_RESOURCE)} - kinds.versions.keys():
            if raw := await read_if_present(backend, prefix + CRD_RESOURCE.path(name=name), name):
                defined.append(decode(raw, Crd).resource)
    except StatusError as error:
        kinds.unread[CRDS] = error
    try:
        kinds.bound.update(await bound_resources(backend, prefix, kinds.resources))
    except StatusError as error:
        kinds.unread[BINDINGS] = error
    for resource in (*defined, *(one for provided in kinds.bound.values() for one in provided if one.version)):
        kinds.versions.setdefault(str(resource), [resource])
    return kinds


async def bound_resources(backend: Backend, prefix: str, resources: Iterable[Resource]) -> dict[str, list[Resource]]:
    """What each of the cluster's APIBindings provides, if those are among the resources that it serves."""
    resource = next((one for one in resources if str(one) == BINDINGS), None)
    bindings = await pager.items(backend, prefix + resource.path(), ApiBinding) if resource else []
    return {binding.metadata.name: binding.resources for binding in bindings}


async def is_unserved(backend: Backend, prefix: str, resource: Resource) -> bool:
    """Whether discovery bears out a 404 for the resource. By itself, that may have come from a proxy on the way."""
    try:
        return str(resource) not in map(str, await discover_version(backend, prefix, resource.api_version))
    except StatusError as error:
        return error.code == 404
