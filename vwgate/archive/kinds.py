"""Which resources a workspace had at a revision, and in which version each is read. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

from proxy.client.inventory import BINDINGS, Resource
from routing.requestinfo import CRDS
from vwgate.errors import UserError

Doc = dict[str, Any]

EXPORTS = "apiexports.apis.kcp.io"
LOGICAL_CLUSTERS = "logicalclusters.core.kcp.io"
WORKSPACES = "workspaces.tenancy.kcp.io"
WORKSPACE_TYPES = "workspacetypes.tenancy.kcp.io"

# The gateway answers discovery itself if kcp refuses to, and then shows next to nothing.
_ALWAYS_SERVED = ("namespaces", "secrets", "clusterroles.rbac.authorization.k8s.io", CRDS)


def group_versions(groups: Iterable[Doc]) -> list[str]:
    """Each group's preferred version comes first."""
    versions = (version for group in groups for version in (group["preferredVersion"], *group["versions"]))
    return [*dict.fromkeys(["v1", *(version["groupVersion"] for version in versions)])]


def listable(answers: Mapping[str, Doc]) -> dict[str, list[Resource]]:
    """Every version of each resource that can be listed, from the discovery of each group version."""
    found: dict[str, list[Resource]] = {}
    for group_version, answer in answers.items():
        for entry in answer.get("resources") or ():
            if "/" not in entry["name"] and "list" in (entry.get("verbs") or ()):
                resource = Resource.discovered(group_version, entry)
                found.setdefault(str(resource), []).append(resource)
    if missing := [name for name in _ALWAYS_SERVED if name not in found]:
        raise UserError(f"discovery does not show {missing[0]}, so it cannot be complete; check the server's URL")
    return found


def defined_by(definer: Resource, document: Doc, discovered: Mapping[str, list[Resource]]) -> list[Resource]:
    """What a CRD or an APIBinding serves, which discovery shows only seconds later.

    The storage version comes first, since reading it loses no field and needs no conversion webhook.
    """
    if str(definer) == BINDINGS:
        return [_bound(bound, discovered) for bound in document.get("status", {}).get("boundResources") or ()]
    if not (has_condition(document, "Established") or has_condition(document, "NamesAccepted")):
        return []
    spec = document["spec"]
    served = sorted((v for v in spec["versions"] if v.get("served")), key=lambda v: not v.get("storage"))
    if not served:
        raise UserError(
            f"CRD {document['metadata']['name']} serves no version, so its objects cannot be read; "
            "serve one, or delete the CRD"
        )
    return [Resource(spec["group"], served[0]["name"], spec["names"]["plural"], spec["names"]["kind"])]


def _bound(bound: Doc, discovered: Mapping[str, list[Resource]]) -> Resource:
    stored = Resource(bound.get("group", ""), (bound.get("storageVersions") or [""])[-1], bound["resource"])
    served = discovered.get(str(stored), [stored])
    return next((resource for resource in served if resource.version == stored.version), served[0])


def has_condition(document: Doc, name: str) -> bool:
    conditions = (document.get("status") or {}).get("conditions") or ()
    return any((condition.get("type"), condition.get("status")) == (name, "True") for condition in conditions)
