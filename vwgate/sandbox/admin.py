"""What a test does to a sandbox as kcp's admin. Each call returns once its effect is in place."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import httpx

from authz.reviews import lifecycle_action
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.records import RECORD_ANNOTATION
from proxy.api.tenancy import HOLD_ANNOTATION, parse_type
from proxy.client.backend import retry_after_details
from routing.lifecycle import INITIALIZING, TERMINATING, Audience
from routing.targets import join_path
from vwgate.endpoint import Doc, cluster_of
from vwgate.rbac import controller_rbac

_MAX_RETRIES = 10

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 60.0) -> T:
    deadline = time.monotonic() + timeout
    while not (outcome := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(0.05)
    return outcome


class Admin:
    def __init__(self, client: httpx.Client) -> None:
        self.client = client

    def create(self, cluster: str, collection: str, document: Doc) -> Doc:
        """Creates any object, such as one in /api/v1/namespaces/default/configmaps, and its namespace if need be."""
        if inside := re.search(r"/namespaces/([^/]+)/", collection):  # in kcp, only some types get a default one
            self._send("POST", f"/clusters/{cluster}/api/v1/namespaces", {"metadata": {"name": inside[1]}})
        deadline = time.monotonic() + 30
        while True:
            response = self._send("POST", f"/clusters/{cluster}{collection}", document)
            # kcp's own caches take a moment to learn of a new type, workspace or namespace.
            if response.status_code not in (403, 404) or time.monotonic() > deadline:
                return dict(_checked(response).json())
            time.sleep(0.1)

    def create_type(
        self,
        name: str,
        *,
        cluster: str = kcp.ROOT,
        hold: bool = False,
        annotations: Mapping[str, str] | None = None,
        **spec: Any,
    ) -> str:
        """Returns the name of its terminator and initializer. `spec` is the type's, as in terminator=True."""
        metadata = {"name": name, "annotations": {**({HOLD_ANNOTATION: "true"} if hold else {}), **(annotations or {})}}
        created = self.create(
            cluster, join_path(*kcp.TENANCY, "workspacetypes"), _tenancy("WorkspaceType", metadata, spec)
        )
        return f"{cluster_of(created)}:{name}"

    def grant(self, user: str, name: str, *, initializer: bool = False) -> None:
        """Lets a user act as the controller of a terminator or an initializer."""
        audience = Audience(INITIALIZING if initializer else TERMINATING, name)
        prefix = join_path("clusters", audience.type_cluster, "apis")
        for document in controller_rbac(audience, user):
            path = (
                prefix
                + "/rbac.authorization.k8s.io/v1"
                + join_path(f"{document['kind'].lower()}s", document["metadata"]["name"])
            )
            _checked(self._send("PUT", path, document))
        review = {"spec": {"user": user, "groups": ["system:authenticated"], **lifecycle_action(audience).attributes()}}
        reviews = f"{prefix}/authorization.k8s.io/v1/subjectaccessreviews"
        wait_for(lambda: _checked(self._send("POST", reviews, review)).json()["status"]["allowed"], "the grant")

    def create_workspace(
        self, name: str, type_name: str = "root:universal", *, parent: str = kcp.ROOT, **spec: Any
    ) -> str:
        """Returns its cluster's name, once it is Ready or waits for an initializer, and has any hold in place."""
        path, _, type_name = type_name.rpartition(":")
        spec["type"] = {"name": type_name, "path": path or parent}
        self.create(parent, join_path(*kcp.TENANCY, "workspaces"), _tenancy("Workspace", {"name": name}, spec))

        def settled() -> Doc | None:
            workspace = self.workspace(name, parent=parent) or {}
            status = workspace.get("status", {})
            waits = set(status.get("initializers", ())) - kcp.BUILT_IN_INITIALIZERS
            ready = (status.get("phase") == "Ready" or waits) and workspace["spec"].get("cluster")
            return workspace if ready else None

        workspace = wait_for(settled, f"workspace {name}")
        if self._protects(spec["type"]["path"], type_name, set()):
            wait_for(lambda: self._is_protected(name, parent), "its hold")
        return str(workspace["spec"]["cluster"])

    def workspace(self, name: str, *, parent: str = kcp.ROOT) -> Doc | None:
        response = self._send("GET", kcp.tenancy_path(parent, "workspaces", name))
        return None if response.status_code == 404 else dict(_checked(response).json())

    def delete_workspace(self, name: str, *, parent: str = kcp.ROOT) -> None:
        _checked(self._send("DELETE", kcp.tenancy_path(parent, "workspaces", name)))

    def wait_until_gone(self, name: str, *, parent: str = kcp.ROOT, timeout: float = 60.0) -> None:
        wait_for(lambda: self.workspace(name, parent=parent) is None, f"workspace {name} to go", timeout)

    def _send(self, method: str, path: str, document: Doc | None = None) -> httpx.Response:
        """Like client-go, it follows Retry-After. A gateway that has just started, or is busy, answers with that."""
        for _ in range(_MAX_RETRIES):
            response = self.client.request(method, path, json=document)
            if not (details := retry_after_details(response.headers.get("Retry-After", ""))):
                break
            time.sleep(details["retryAfterSeconds"])
        return response

    def _protects(self, path: str, name: str, seen: set[tuple[str, str]]) -> bool:
        """Whether the type, or one that it extends, holds or retains."""
        seen.add((path, name))
        raw = _checked(self._send("GET", kcp.tenancy_path(path, "workspacetypes", name))).content
        known = parse_type(raw)
        if known.retain_annotation not in (None, "0") or (known.holds and decode(raw)["spec"].get("terminator")):
            return True
        return any(self._protects(*base, seen) for base in known.extends if base not in seen)

    def _is_protected(self, name: str, parent: str) -> bool:
        """Whether the Workspace, its cluster and all Workspaces above it have the gateway's record."""
        while workspace := self.workspace(name, parent=parent):
            cluster = _checked(self._send("GET", kcp.cluster_path(workspace["spec"]["cluster"]))).json()
            if not all(RECORD_ANNOTATION in one["metadata"]["annotations"] for one in (workspace, cluster)):
                return False
            owner = _checked(self._send("GET", kcp.cluster_path(parent))).json().get("spec", {}).get("owner")
            if not owner:
                return True
            name, parent = owner["name"], owner["cluster"]
        return False


def _tenancy(kind: str, metadata: Doc, spec: Doc) -> Doc:
    return {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        request = response.request
        raise httpx.HTTPStatusError(
            f"{request.method} {request.url.path}: {response.text}", request=request, response=response
        )
    return response
