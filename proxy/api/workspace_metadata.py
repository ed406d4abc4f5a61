"""What a terminator may know of the Workspace whose cluster it sees, and what an archive keeps of it."""

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.records import RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION

_OF_THE_GATEWAY = (RECORD_ANNOTATION, SIGNATURE_ANNOTATION, STATUS_ANNOTATION)


class WorkspaceMetadata(msgspec.Struct, frozen=True):
    """All empty for a cluster that no Workspace speaks for."""

    path: str = ""  # from the names of the Workspaces, so no tenant can edit it
    parent: str = ""  # the cluster that has the Workspace
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


def metadata_of(workspace: bytes, path: str) -> WorkspaceMetadata:
    meta = decode(workspace, kcp.Object).metadata
    annotations = {key: value for key, value in meta.annotations.items() if key not in _OF_THE_GATEWAY}
    return WorkspaceMetadata(path, meta.cluster, meta.labels, annotations)
