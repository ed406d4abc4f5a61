"""The verb and resource of a request inside one cluster, read as a Kubernetes API server reads them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from routing.apierrors import StatusError
from routing.selectors import parse_field_selector
from routing.targets import Query, first, flag

CRDS = "customresourcedefinitions.apiextensions.k8s.io"

_VERBS = {"GET": "get", "HEAD": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


@dataclass(frozen=True, slots=True)
class RequestInfo:
    verb: str
    path: str
    group: str = ""
    version: str = ""
    namespace: str = ""
    resource: str = ""  # empty for a request that is not for a resource
    name: str = ""
    subresource: str = ""
    selected_name: str = ""  # from a list's fieldSelector metadata.name=x, which RBAC matches against resourceNames
    surplus: bool = False  # the path goes on after the subresource


def request_info(method: str, segments: Sequence[str], query: Query) -> RequestInfo:
    path = "/" + "/".join(segments)
    match [segment for segment in segments if segment]:
        case ["api", version, *parts] if parts:
            group = ""
        case ["apis", group, version, *parts] if parts:
            pass
        case _:
            return RequestInfo(method.lower(), path)

    verb = _VERBS.get(method, "")
    if parts[0] in ("watch", "proxy"):
        verb, *parts = parts
        if not parts or (verb == "watch" and method != "GET"):
            raise StatusError(400, f"/{verb}/ in a path needs GET and a resource after it")
    namespace = parts[1] if parts[0] == "namespaces" and len(parts) > 1 else ""
    if namespace and len(parts) > 2 and parts[2] not in ("status", "finalize"):
        parts = parts[2:]
    resource, name, subresource = (*parts, "", "")[:3]

    selected_name = ""
    if not name and verb == "get":
        verb = "watch" if flag(query, "watch") else "list"
        selected_name = _selected_name(first(query, "fieldSelector"))
    elif not name and verb == "delete":
        verb = "deletecollection"
    elif verb == "proxy":
        subresource = ""
    return RequestInfo(
        verb, path, group, version, namespace, resource, name, subresource, selected_name, len(parts) > 3
    )


def access_denied(user: str, info: RequestInfo) -> StatusError:
    """kcp's refusal of a user who may not enter a workspace, in its words."""
    who = f"User {_quoted(user)} cannot {info.verb}"
    if not info.resource:
        return StatusError(403, f"forbidden: {who} path {_quoted(info.path)}: access denied")
    name = info.name or info.selected_name
    subject = ".".join(filter(None, (info.resource, info.group))) + (f" {_quoted(name)}" if name else "")
    resource = "/".join(filter(None, (info.resource, info.subresource)))
    scope = f"in the namespace {_quoted(info.namespace)}" if info.namespace else "at the cluster scope"
    what = f"resource {_quoted(resource)} in API group {_quoted(info.group)} {scope}"
    details = {key: value for key, value in (("name", name), ("group", info.group), ("kind", info.resource)) if value}
    return StatusError(403, f"{subject} is forbidden: {who} {what}: access denied", details)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _selected_name(field_selector: str) -> str:
    try:
        selector = parse_field_selector(field_selector)
    except StatusError:
        return ""  # the server that handles the list will refuse the selector
    return next((r.values[0] for r in selector if r.key == "metadata.name" and r.operator == "in"), "")
