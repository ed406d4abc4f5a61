"""Deletes the content of a workspace."""

import asyncio
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from vwgate.sandbox.standin.bootstrap import OWN_LABEL
from vwgate.sandbox.standin.rest import ApiError, Doc, RestClient, metadata_accept

_CLUSTER_RBAC = ("clusterroles", "clusterrolebindings")
# The server makes these itself, or nothing here would ever finalize them.
_KEPT = ("apiservices", "endpoints", "events", "ipaddresses", "namespaces", "servicecidrs", "services")


class _StoredObject(NamedTuple):
    resource: str
    path: str
    is_deleted: bool


async def delete_content(server: RestClient) -> bool:
    """Makes one pass, and returns whether it found nothing. As in kcp, cluster RBAC goes after everything else."""
    lists = await asyncio.gather(*(_objects(server, api, resource) for api, resource in await _resources(server)))
    found = [stored for objects in lists for stored in objects]
    for stored in [stored for stored in found if stored.resource not in _CLUSTER_RBAC] or found:
        if not stored.is_deleted:
            with suppress(ApiError):  # the next pass sees what is left
                await server.delete(stored.path)
    return not found


async def _resources(server: RestClient) -> list[tuple[str, str]]:
    """The path of the API and the name of each resource that can be listed and deleted."""
    apis = [("", "/api/v1")]
    for group in (await server.call("GET", "/apis"))["groups"]:
        apis += [(group["name"], f"/apis/{version['groupVersion']}") for version in group["versions"]]
    answers = await asyncio.gather(*(server.find(api) for _, api in apis))
    resources: dict[tuple[str, str], tuple[str, str]] = {}
    for (group, api), answer in zip(apis, answers, strict=True):
        for resource in (answer or {}).get("resources", ()):
            if {"list", "delete"} <= set(resource["verbs"]) and resource["name"] not in _KEPT:
                resources.setdefault((group, resource["name"]), (api, resource["name"]))
    return [*resources.values()]


async def _objects(server: RestClient, api: str, resource: str) -> list[_StoredObject]:
    target = f"{api}/{resource}?labelSelector=!{OWN_LABEL}"
    listed = await server.call("GET", target, accept=metadata_accept("PartialObjectMetadataList"))
    return [
        _StoredObject(resource, _path(api, resource, item["metadata"]), "deletionTimestamp" in item["metadata"])
        for item in listed["items"] or ()
        if item["metadata"].get("namespace") != "kube-system"
    ]


def _path(api: str, resource: str, metadata: Doc) -> str:
    if resource == "workspacetypes":  # kcp deletes them as a collection, which admission policies can tell
        return f"{api}/{resource}?fieldSelector=metadata.name={quote(metadata['name'], safe='')}"
    inside = f"/namespaces/{metadata['namespace']}" if metadata.get("namespace") else ""
    return f"{api}{inside}/{resource}/{quote(metadata['name'], safe='')}"
