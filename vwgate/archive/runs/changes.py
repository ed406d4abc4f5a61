"""The fingerprint of each cluster on a shard, from one wildcard list of metadata for each kind."""

import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import BINDINGS, ApiBinding, Crd, Resource
from proxy.client.refusals import ignoring
from proxy.client.served_kinds import discover, is_reserved
from proxy.client.tasks import for_each
from routing.apierrors import StatusError
from routing.requestinfo import CRDS
from vwgate.archive import kinds
from vwgate.archive.backup import Shortcut
from vwgate.archive.fingerprint import Stamped
from vwgate.archive.runs.shard_listing import ShardAccess
from vwgate.archive.snapshot import Snapshot, current_revision
from vwgate.errors import UserError

_LISTS_AT_ONCE = 4
_SAMPLES = 3
# A Table's rows have the metadata too. For a built-in kind, kcp answers a wildcard list of PartialObjectMetadata by
# writing an annotation into the objects in its watch cache, without a lock, and tenants then see it.
_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1,application/json"
_UNREADABLE = (StatusError, UserError, msgspec.DecodeError)

T = TypeVar("T")


class ShardContent:
    """Until it has been read, and if that fails, every cluster is in doubt."""

    def __init__(self, access: ShardAccess) -> None:
        self._backend, self._prefix = access
        self._revision = ""  # of every list, or empty if each was the most recent
        self._built_in: dict[str, list[Resource]] = {}
        self._complete = False
        self._in_doubt: set[str] = set()
        self._sums: Counter[str] = Counter()
        self._kinds: defaultdict[str, set[str]] = defaultdict(set)

    def fingerprint(self, cluster: str) -> int | None:
        return self._sums[cluster] if self._complete and cluster not in self._in_doubt else None

    def shortcut(self, cluster: str) -> Shortcut | None:
        if not (self._revision and self.fingerprint(cluster)):
            return None
        present = self._kinds[cluster]
        discovered = self._built_in if present <= self._built_in.keys() else None
        return Shortcut(self._revision, lambda resource: str(resource) in present, discovered)

    async def read(self, clusters: Sequence[str]) -> None:
        """Every cluster has the shard's built-in kinds, so any of `clusters` will do to discover those."""
        with suppress(*_UNREADABLE):
            served = await self._discover(clusters)
            try:
                await self._list(served)
            except UserError:  # as when the lists outlast their revision. The most recent ones still show each change
                self._revision = ""
                await self._list(served)
            self._complete = True

    async def _list(self, served: dict[str, list[Resource]]) -> None:
        self._sums.clear()
        defined, users = await self._definitions(served)

        async def add(resource: Resource) -> None:
            name = sys.intern(str(resource))
            try:
                is_custom = name not in served or await self._is_custom(resource, name in defined)
                async for found in self._objects(resource, Stamped, kcp.METADATA_LIST if is_custom else _TABLE):
                    self._sums[cluster := found.cluster] += found.term
                    self._kinds[cluster].add(name)
            except _UNREADABLE:
                if name in served:
                    raise
                self._in_doubt |= users[name]

        resources = defined | {name: versions[0] for name, versions in served.items()}
        await for_each(resources.values(), add, _LISTS_AT_ONCE)
        self._built_in = {name: versions for name, versions in served.items() if name not in defined}

    async def _discover(self, clusters: Sequence[str]) -> dict[str, list[Resource]]:
        for prefix in (self._prefix + kcp.prefix_of(cluster) for cluster in clusters[:_SAMPLES]):
            with suppress(StatusError):
                found = await discover(self._backend, prefix, {"list", "watch"})
                if not found.unread:
                    kinds.require_complete(found.versions)
                    self._revision = await current_revision(self._backend, prefix)
                    return {name: known for name, known in found.versions.items() if is_reserved(known[0].group)}
        raise UserError("no cluster shows all of its kinds")

    async def _definitions(self, served: dict[str, list[Resource]]) -> tuple[dict[str, Resource], dict[str, set[str]]]:
        """The resources that CRDs and APIBindings add, and the clusters that have each."""
        defined, users = dict[str, Resource](), defaultdict[str, set[str]](set)
        if BINDINGS in served:
            async for binding in self._objects(served[BINDINGS][0], ApiBinding, "application/json"):
                for resource in filter(lambda bound: bound.version, binding.resources):
                    defined[str(resource)] = resource
                    users[str(resource)].add(binding.metadata.cluster)
        crds = served[CRDS][0]
        async for crd in self._objects(crds, kcp.Object, _TABLE):
            name, cluster = crd.metadata.name, crd.metadata.cluster
            users[name].add(cluster)
            try:
                if not (name in defined or cluster.startswith("system:")):
                    target = self._prefix + kcp.prefix_of(cluster) + crds.path(name=name)
                    defined[name] = decode(await self._backend.call("GET", target), Crd).resource
            except _UNREADABLE:
                self._in_doubt.add(cluster)
        return defined, users

    async def _is_custom(self, resource: Resource, is_defined: bool) -> bool:
        """A tenant's CRD can have a built-in kind's name. kcp lists a custom kind across clusters only as metadata."""
        if resource.group.endswith(".kcp.io") or not is_defined:
            return resource.group.endswith(".kcp.io")
        with ignoring(404):
            target = f"{self._prefix}{kcp.prefix_of('*')}{resource.path()}?limit=1"
            return not await self._backend.call("GET", target, accept=_TABLE)
        return True

    async def _objects(self, resource: Resource, kind: type[T], accept: str) -> AsyncIterator[T]:
        async for page in Snapshot(self._backend, self._prefix + kcp.prefix_of("*"), self._revision).pages(
            resource, accept
        ):
            for raw in page:
                yield decode(raw, kind)
