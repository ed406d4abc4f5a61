"""What a test does to a sandbox as kcp's admin. Each call returns once its effect is in place."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx

from authz.reviews import lifecycle_action
from proxy.api import kcp
from proxy.api.tenancy import HOLD_ANNOTATION, HOLD_FINALIZER
from routing.lifecycle import INITIALIZING, TERMINATING, Audience
from routing.targets import join_path
from vwgate.endpoint import Doc, cluster_of
from vwgate.rbac import controller_rbac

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
            self.client.post(f"/clusters/{cluster}/api/v1/namespaces", json={"metadata": {"name": inside[1]}})
        deadline = time.monotonic() + 30
        while True:
            response = self.client.post(f"/clusters/{cluster}{collection}", json=document)
            # kcp's own caches take a moment to learn of a new type, workspace or namespace.
            if response.status_code not in (403, 404) or time.monotonic() > deadline:
                return dict(_checked(response).json())
            time.sleep(0.1)

    def create_type(self, name: str, *, cluster: str = kcp.ROOT, hold: bool = False, **spec: Any) -> str:
        """Returns the name of its terminator and initializer. `spec` is the type's, as in terminator=True."""
        metadata = {"name": name, "annotations": {HOLD_ANNOTATION: "true"} if hold else {}}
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
            _checked(self.client.put(path, json=document))
        review = {"spec": {"user": user, "groups": ["system:authenticated"], **lifecycle_action(audience).attributes()}}
        reviews = f"{prefix}/authorization.k8s.io/v1/subjectaccessreviews"
        wait_for(lambda: _checked(self.client.post(reviews, json=review)).json()["status"]["allowed"], "the grant")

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
        if any(map(self._holds, workspace["status"].get("terminators", ()))):
            wait_for(
                lambda: HOLD_FINALIZER in (self.workspace(name, parent=parent) or workspace)["metadata"]["finalizers"],
                "its hold",
            )
        return str(workspace["spec"]["cluster"])

    def workspace(self, name: str, *, parent: str = kcp.ROOT) -> Doc | None:
        response = self.client.get(kcp.tenancy_path(parent, "workspaces", name))
        return None if response.status_code == 404 else dict(_checked(response).json())

    def delete_workspace(self, name: str, *, parent: str = kcp.ROOT) -> None:
        _checked(self.client.delete(kcp.tenancy_path(parent, "workspaces", name)))

    def wait_until_gone(self, name: str, *, parent: str = kcp.ROOT, timeout: float = 60.0) -> None:
        wait_for(lambda: self.workspace(name, parent=parent) is None, f"workspace {name} to go", timeout)

    def _holds(self, terminator: str) -> bool:
        cluster, _, name = terminator.rpartition(":")
        found = _checked(self.client.get(kcp.tenancy_path(cluster, "workspacetypes", name))).json()
        return bool(found["metadata"].get("annotations", {}).get(HOLD_ANNOTATION) == "true")


def _tenancy(kind: str, metadata: Doc, spec: Doc) -> Doc:
    return {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        request = response.request
        raise httpx.HTTPStatusError(
            f"{request.method} {request.url.path}: {response.text}", request=request, response=response
        )
    return response
