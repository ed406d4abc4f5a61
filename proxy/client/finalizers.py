"""Writing the hold finalizer."""

from authz.patches import MERGE
from proxy.api.records import HOLD_FINALIZER
from proxy.api.tenancy import WorkspaceInfo
from proxy.client.backend import Backend


async def set_finalizer(backend: Backend, workspace: WorkspaceInfo, *, present: bool) -> None:
    finalizers = [name for name in workspace.finalizers if name != HOLD_FINALIZER] + [HOLD_FINALIZER] * present
    patch = {"metadata": {"resourceVersion": str(workspace.version), "finalizers": finalizers}}
    await backend.call("PATCH", workspace.path, patch, content_type=MERGE)
