"""Which resources a workspace had at a revision, and in which version each is read. No I/O."""

from collections.abc import Mapping
from typing import Any

from proxy.api.decoding import decode
from proxy.api.objects import BINDINGS, ApiBinding, Crd, Resource
from proxy.client.served_kinds import is_reserved
from routing.requestinfo import CRDS
from vwgate.errors import UserError

Doc = dict[str, Any]

EXPORTS = "apiexports.apis.kcp.io"
LOGICAL_CLUSTERS = "logicalclusters.core.kcp.io"
WORKSPACES = "workspaces.tenancy.kcp.io"
WORKSPACE_TYPES = "workspacetypes.tenancy.kcp.io"

# The gateway answers discovery itself if kcp refuses to, and then shows next to nothing.
_ALWAYS_SERVED = ("namespaces", "secrets", "clusterroles.rbac.authorization.k8s.io", CRDS)


def owner_of(logical_cluster: Doc) -> tuple[str, str]:
    """The cluster and the name of its Workspace. Any Workspace can claim a cluster; this is the cluster's consent."""
    owner = logical_cluster.get("spec", {}).get("owner") or {}
    return str(owner.get("cluster", "")), str(owner.get("name", ""))


def require_complete(discovered: Mapping[str, list[Resource]]) -> None:
    if missing := [name for name in _ALWAYS_SERVED if name not in discovered]:
        raise UserError(f"discovery does not show {missing[0]}, so it cannot be complete; check the server's URL")


def defined_by(definer: Resource, raw: bytes, discovered: Mapping[str, list[Resource]]) -> list[Resource]:
    """What a CRD or an APIBinding serves, which discovery shows only seconds later.

    The storage version comes first, since reading it loses no field and needs no conversion webhook.
    """
    if str(definer) == BINDINGS:
        return [_as_served(stored, discovered) for stored in decode(raw, ApiBinding).resources]
    crd = decode(raw, Crd)
    if not (crd.established or crd.has_condition("NamesAccepted")):
        return []
    if not crd.served:
        raise UserError(
            f"CRD {crd.metadata.name} serves no version, so its objects cannot be read; serve one, or delete the CRD"
        )
    return [crd.resource]


def is_stored(resource: Resource) -> bool:
    """A binding gives no storage version for what kcp serves from elsewhere, such as a provider's cached resource."""
    return bool(resource.version) or is_reserved(resource.group)  # no binding can take the place of a built-in kind


def _as_served(stored: Resource, discovered: Mapping[str, list[Resource]]) -> Resource:
    served = discovered.get(str(stored), [stored]) if is_stored(stored) else [stored]
    return next((resource for resource in served if resource.version == stored.version), served[0])
