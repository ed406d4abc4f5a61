"""What a handler is told about the workspace that waits for it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Workspace:
    cluster: str
    """Its unique name. Use this one as a key, or in a file name."""

    path: str
    """Its readable path, such as root:org:team. The tenant can edit it, so it is only for showing, and cut if huge."""

    object: dict[str, Any] = field(repr=False)
    """Its LogicalCluster, read just before the handler was called."""

    server: str
    """The URL of its content."""

    deletion_timestamp: datetime | None = None
    """When it was deleted, with a time zone. None for an initializer's workspace."""

    labels: dict[str, str] = field(default_factory=dict, repr=False)
    """Those of its Workspace, which is in the parent. Empty for an initializer, and if it has no Workspace."""

    annotations: dict[str, str] = field(default_factory=dict, repr=False)
    """Likewise, without the gateway's record."""


def deletion_time(document: dict[str, Any]) -> datetime | None:
    try:
        moment = datetime.fromisoformat(document["metadata"]["deletionTimestamp"])
    except (KeyError, TypeError, ValueError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
