"""The routes for operators, under /vwgate/v1. The gateway and the commands both take them from this table."""

from collections.abc import Sequence
from enum import Enum

from routing.apierrors import StatusError, excerpt
from routing.route import is_cluster
from routing.targets import join_path

_WORKSPACE = "<workspace>"


class Operation(Enum):
    STATUS = "GET", "workspaces"
    WHY = "GET", "workspaces", _WORKSPACE
    UNDELETE = "POST", "workspaces", _WORKSPACE, "undelete"
    PURGE = "POST", "workspaces", _WORKSPACE, "purge"
    SET_LEGAL_HOLD = "POST", "workspaces", _WORKSPACE, "legalholds"
    CLEAR_LEGAL_HOLDS = "DELETE", "workspaces", _WORKSPACE, "legalholds"
    LIST_LEGAL_HOLDS = "GET", "legalholds"
    HISTORY = "GET", "history"
    GET_PAUSE = "GET", "pause"
    PAUSE = "POST", "pause"
    RESUME = "DELETE", "pause"

    def __init__(self, method: str, *segments: str) -> None:
        self.method, self._segments = method, segments

    def segments(self, workspace: str) -> tuple[str, ...]:
        return ("vwgate", "v1", *(workspace if segment == _WORKSPACE else segment for segment in self._segments))

    def target(self, workspace: str = "") -> str:
        return join_path(*self.segments(workspace))


def parse_operation(method: str, segments: Sequence[str]) -> tuple[Operation, str]:
    """What a request asks for, and the workspace that it names, if any."""
    workspace = segments[3] if len(segments) > 3 else ""
    for operation in Operation:
        if (operation.method, operation.segments(workspace)) == (method, tuple(segments)):
            if len(segments) > 3 and not is_cluster(workspace):
                raise StatusError(400, f"{excerpt(workspace)} is no workspace; give a path or a cluster name")
            return operation, workspace
    raise StatusError(404, f"the gateway serves no {method} here; docs/reference/routes.md lists its own paths")
