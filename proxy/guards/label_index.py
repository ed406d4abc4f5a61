"""Which clusters have any guard at all, so that a DELETE elsewhere needs no plan.

A guard may be on any kind of object, so each kind has a watch that selects the label. Without guards they are silent.
"""

import asyncio
from collections import Counter
from contextlib import suppress

import msgspec

from authz.guards.graph import GUARD_LABEL
from proxy.api import kcp
from proxy.client.backend import Backend
from proxy.client.inventory import Resource, discover
from proxy.client.planner import CLUSTERS
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from routing.apierrors import StatusError

MAX_KINDS = 512  # tenants can define kinds, so past this many every DELETE is planned instead
_WATCH_SECONDS = 60
_CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")

Key = tuple[str, str]  # a cluster and a UID


class _Version(msgspec.Struct):
    name: str
    served: bool = False


class _Names(msgspec.Struct):
    plural: str


class _Spec(msgspec.Struct):
    group: str
    names: _Names
    versions: list[_Version]


class _Definition(kcp.Object):
    spec: _Spec


def _parse_definition(raw: bytes) -> tuple[str, Resource | None]:
    found = msgspec.json.decode(raw, type=_Definition)
    version = next((version.name for version in found.spec.versions if version.served), None)
    return found.metadata.uid, Resource(found.spec.group, version, found.spec.names.plural) if version else None


class LabelIndex:
    """Of one shard, or with `is_kcp` false of one plain Kubernetes cluster."""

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
        self._feeds: dict[str, Reflector[Key]] = {}

    @property
    def complete(self) -> bool:
        return (
            0 < len(self._feeds) < MAX_KINDS
            and self._definitions.fresh
            and not self._changed.is_set()
            and all(feed.fresh or (feed.failure and feed.failure.code == 404) for feed in self._feeds.values())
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
                    task, table = running.pop(path)
                    task.cancel()
                    table.replace([])
                    del self._feeds[path]
                for path in sorted(paths - running.keys())[: MAX_KINDS - len(running)]:
                    table = KeyedStore(lambda key: key, self._count)
                    collection = Collection(path, GUARD_LABEL, metadata_only=True, watch_seconds=_WATCH_SECONDS)
                    self._feeds[path] = Reflector(self._backend, collection, self._digest, table)
                    running[path] = tasks.create_task(self._feeds[path].run()), table
                await self._changed.wait()

    async def _built_in(self) -> list[Resource]:
        while True:
            with suppress(StatusError):
                resources, unread = await discover(self._root, kcp.prefix_of(kcp.ROOT if self._is_kcp else ""))
                if not unread:
                    return resources
            await asyncio.sleep(2)

    def _digest(self, raw: bytes) -> Key:
        meta = msgspec.json.decode(raw, type=kcp.Object).metadata
        return meta.cluster if self._is_kcp else "", meta.uid

    def _count(self, old: Key | None, new: Key | None) -> None:
        if new:
            self.guarded[new[0]] += 1
        if old:
            self.guarded[old[0]] -= 1
            if not self.guarded[old[0]]:
                del self.guarded[old[0]]
