"""Which clusters have any guard at all, so that a DELETE elsewhere needs no plan.

A guard may be on any kind of object, so each kind has a watch that selects the label. Without guards they are silent.
"""

import asyncio
from collections import Counter
from itertools import count

import msgspec

from authz.guards.graph import GUARD_LABEL
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.client.backend import Backend
from proxy.client.backoff import Backoff
from proxy.client.inventory import Resource, discover
from proxy.client.planner import CLUSTERS
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from routing.apierrors import StatusError

MAX_KINDS = 512  # tenants can define kinds, so past this many every DELETE is planned instead
_WATCH_SECONDS = 60
_DISCOVERY_BACKOFF = Backoff(1.0, 60.0)
_CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")

Key = tuple[str, str]  # a cluster and a UID


class _CrdVersion(msgspec.Struct):
    name: str
    served: bool = False


class _Names(msgspec.Struct):
    plural: str


class _CrdSpec(msgspec.Struct):
    group: str
    names: _Names
    versions: list[_CrdVersion]


class _Definition(kcp.Object):
    spec: _CrdSpec


def _parse_definition(raw: bytes) -> tuple[str, Resource | None]:
    found = decode(raw, _Definition)
    version = next((version.name for version in found.spec.versions if version.served), None)
    return found.metadata.uid, Resource(found.spec.group, version, found.spec.names.plural) if version else None


class LabelIndex:
    """Covers one kcp shard or, if `is_kcp` is false, one plain Kubernetes cluster."""

    def __init__(self, backend: Backend, root: Backend, *, is_kcp: bool = True) -> None:
        self.guarded: Counter[str] = Counter()  # by cluster
        self._backend, self._root, self._is_kcp = backend, root, is_kcp
        self._prefix = kcp.prefix_of("*" if is_kcp else "")
        self._changed = asyncio.Event()
        self._defined: KeyedStore[tuple[str, Resource | None]] = KeyedStore(
            lambda found: found[0], lambda *_: self._changed.set()
        )
        definitions = Collection(self._prefix + _CRDS.path(), watch_seconds=_WATCH_SECONDS)
        self._definitions = Reflector(backend, definitions, _parse_definition, self._defined)
        self._reflectors: dict[str, Reflector[Key]] = {}

    @property
    def complete(self) -> bool:
        return (
            0 < len(self._reflectors) < MAX_KINDS
            and self._definitions.fresh
            and not self._changed.is_set()
            and all(r.fresh or (r.failure and r.failure.code == 404) for r in self._reflectors.values())
        )

    async def run(self) -> None:
        running: dict[str, tuple[asyncio.Task[None], KeyedStore[Key]]] = {}
        built_in = await self._built_in()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._definitions.run())
            while True:
                self._changed.clear()
                kinds = [*built_in, *filter(None, (resource for _, resource in self._defined.items.values()))]
                paths = {
                    self._prefix + kind.path() for kind in kinds if kind.plural != "events" and str(kind) != CLUSTERS
                }
                for path in running.keys() - paths:
                    task, store = running.pop(path)
                    task.cancel()
                    store.replace([])
                    del self._reflectors[path]
                for path in sorted(paths - running.keys())[: MAX_KINDS - len(running)]:
                    store = KeyedStore(lambda key: key, self._count)
                    collection = Collection(path, GUARD_LABEL, metadata_only=True, watch_seconds=_WATCH_SECONDS)
                    self._reflectors[path] = Reflector(self._backend, collection, self._parse, store)
                    running[path] = tasks.create_task(self._reflectors[path].run()), store
                await self._changed.wait()

    async def _built_in(self) -> list[Resource]:
        for failures in count(1):
            try:
                resources, unread = await discover(self._root, kcp.prefix_of(kcp.ROOT if self._is_kcp else ""))
            except StatusError as error:
                resources, unread = [], {"": error}
            if not unread:
                break
            await asyncio.sleep(max(_DISCOVERY_BACKOFF.delay(failures, error) for error in unread.values()))
        return resources

    def _parse(self, raw: bytes) -> Key:
        meta = decode(raw, kcp.Object).metadata
        return meta.cluster if self._is_kcp else "", meta.uid

    def _count(self, old: Key | None, new: Key | None) -> None:
        if new:
            self.guarded[new[0]] += 1
        if old:
            self.guarded[old[0]] -= 1
            if not self.guarded[old[0]]:
                del self.guarded[old[0]]
