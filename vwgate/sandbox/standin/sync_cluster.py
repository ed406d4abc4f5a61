"""kcp's LogicalCluster controllers: the phase, the labels that mirror the status, the finalizers and the sweep."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress

from vwgate.sandbox.standin.deleter import delete_content
from vwgate.sandbox.standin.installation import Installation, stored_at
from vwgate.sandbox.standin.rest import ApiError, Doc
from vwgate.sandbox.standin.wellknown import (
    INACTIVE_ANNOTATIONS,
    PHASE_LABEL,
    ROLES,
    SWEEP_FINALIZER,
    TERMINATOR_FINALIZER,
)

_SWEEP_DELAY_SECONDS = 5.0  # about what kcp's namespace controller waits
_MAX_LABEL_KEY = 63


def is_marked_inactive(cluster: Doc) -> bool:
    return any(cluster["metadata"].get("annotations", {}).get(key) == "true" for key in INACTIVE_ANNOTATIONS)


def _next_status(cluster: Doc) -> Doc:
    """Nothing but a deletion leads out of Unavailable."""
    status = cluster["status"]
    if cluster["metadata"].get("deletionTimestamp"):
        return {"phase": "Terminating" if status.get("terminators") else "Deleting"}
    match status["phase"]:
        case "Scheduling":
            lists = {f"{role}s": cluster["spec"].get(f"{role}s") for role in ROLES}
            return lists | {"phase": "Initializing" if lists["initializers"] else "Ready"}
        case "Initializing" if not status.get("initializers"):
            return {"phase": "Ready"}
        case "Ready" | "Inactive":
            return {"phase": "Inactive" if is_marked_inactive(cluster) else "Ready"}
    return {}


def _next_metadata(cluster: Doc) -> Doc:
    metadata, status = cluster["metadata"], cluster["status"]
    labels: dict[str, str | None] = {PHASE_LABEL: status["phase"]}
    for role in ROLES:
        prefix = f"{role}.internal.kcp.io/"
        labels |= {key: None for key in metadata.get("labels", {}) if key.startswith(prefix)}
        for entry in status.get(f"{role}s", ()):
            digest = hashlib.sha224(entry.encode()).hexdigest()
            labels[(prefix + digest)[:_MAX_LABEL_KEY]] = digest
    finalizers = metadata.get("finalizers", [])
    if not status.get("terminators"):
        finalizers = [name for name in finalizers if name != TERMINATOR_FINALIZER]
    elif TERMINATOR_FINALIZER not in finalizers and not metadata.get("deletionTimestamp"):
        finalizers = [*finalizers, TERMINATOR_FINALIZER]
    return {"labels": labels, "finalizers": finalizers or None}


class ClusterSyncer:
    def __init__(self, kcp: Installation, tasks: asyncio.TaskGroup, enqueue: Callable[[str, str, str], None]) -> None:
        self._kcp = kcp
        self._tasks = tasks
        self._enqueue = enqueue
        self._swept: dict[str, bool] = {}  # False while the cluster's sweep runs

    async def sync(self, name: str, _object_name: str) -> None:
        """Writes the LogicalCluster at most once. That write's event brings it back for the next step."""
        if not (found := self._kcp.locate(name)):
            self._swept.pop(name, None)
            self._kcp.leave(name)
            return
        (shard, cluster), path = found, stored_at(name, "cluster")
        if await shard.server.update(path, cluster, "status", _next_status(cluster)):
            return
        if await shard.server.update(path, cluster, "metadata", _next_metadata(cluster)):
            return
        if (running := self._kcp.running.get(name)) and running.server:
            await self._kcp.bind_lifecycle_groups(name, running.server, cluster)
        finalizers = cluster["metadata"].get("finalizers", ())
        if cluster["metadata"].get("deletionTimestamp") and SWEEP_FINALIZER in finalizers:
            if name not in self._swept:
                self._swept[name] = False
                self._tasks.create_task(self._sweep(name))
            elif self._swept[name]:
                rest = [finalizer for finalizer in finalizers if finalizer != SWEEP_FINALIZER]
                await shard.server.update(path, cluster, "metadata", {"finalizers": rest or None})

    async def _sweep(self, name: str) -> None:
        """As in kcp, it does not wait for terminators. Only objects with a finalizer outlast it."""
        await asyncio.sleep(_SWEEP_DELAY_SECONDS)
        while name in self._kcp.running:
            with suppress(ApiError):
                if await delete_content(await self._kcp.server_of(name)):
                    break
            await asyncio.sleep(0.5)
        self._swept[name] = True
        self._enqueue("LogicalCluster", name, "cluster")
