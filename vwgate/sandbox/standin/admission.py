"""kcp's admission of Workspaces and WorkspaceTypes, which each workspace's server calls as a webhook."""

import base64
import json

from vwgate.sandbox.standin.installation import Installation
from vwgate.sandbox.standin.rest import ApiError, Doc
from vwgate.sandbox.standin.wellknown import (
    CLUSTER_ANNOTATION,
    MASTERS,
    OWNER_ANNOTATION,
    PATH_ANNOTATION,
    ROOT,
    TYPES,
)


def admit(kcp: Installation, cluster: str, review: Doc) -> Doc:
    request = review["request"]
    if problem := _problem(request):
        response = {"allowed": False, "status": ApiError(403, problem).status()}
    else:
        patch = json.dumps(_defaults(kcp, cluster, request)).encode()
        response = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}
    return {"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response | {"uid": request["uid"]}}


def _is_master(request: Doc) -> bool:
    return MASTERS in request["userInfo"].get("groups", ())


def _problem(request: Doc) -> str | None:
    if request["kind"]["kind"] != "Workspace" or _is_master(request):
        return None
    new, old = ((request.get(key) or {}).get("spec") or {} for key in ("object", "oldObject"))
    for field in ("cluster", "URL"):
        if new.get(field) != old.get(field) and (old.get(field) or "mount" not in old):
            return f"only {MASTERS} may set or change spec.{field}"
    if old and new.get("type") != old.get("type"):
        return "spec.type cannot be changed"
    return None


def _defaults(kcp: Installation, cluster: str, request: Doc) -> list[Doc]:
    annotations = (request["object"]["metadata"].get("annotations") or {}) | {CLUSTER_ANNOTATION: cluster}
    spec = request["object"].get("spec") or {}
    if request["kind"]["kind"] == "WorkspaceType":
        annotations[PATH_ANNOTATION] = kcp.path_of(cluster)
    elif request["operation"] == "CREATE" and "mount" not in spec:
        reference = spec.setdefault("type", {"name": "universal", "path": ROOT})
        if not reference.get("path"):
            reference["path"] = kcp.path_of(cluster) if kcp.tenancy(TYPES, cluster, reference.get("name")) else ROOT
        if not _is_master(request):
            annotations[OWNER_ANNOTATION] = json.dumps(request["userInfo"])
    return [
        {"op": "add", "path": "/metadata/annotations", "value": annotations},
        {"op": "add", "path": "/spec", "value": spec},
    ]
