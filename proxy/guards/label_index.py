"""The guarded objects of one shard, and the kinds that each of its clusters has.

A guard may be on any kind of object, so each kind has a watch that selects the label. Without guards they are silent.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from authz.guards.graph import GUARD_LABEL
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import CRD_RESOURCE, EVENTS, Crd, Described, Item, Resource
from proxy.cascade.rules import ACCOUNT_NAME, ACCOUNT_UID
from proxy.client.backend import Backend, BackendError
from proxy.client.backoff import Backoff
from proxy.client.served_kinds import discover
from proxy.client.store import KeyedStore
from proxy.guards.long_watch import LongWatch
from routing.apierrors import StatusError

MAX_KINDS = 1024  # tenants can define kinds, and each watch takes a connection
EVERYWHERE = "*"  # in place of a cluster's name, for the kinds that any cluster may have
_DISCOVERY_BACKOFF = Backoff(1.0, 60.0)
_BROKEN_SECONDS = 30.0  # a new CRD or a busy server recovers sooner
_REDISCOVERY_SECONDS = 60.0  # on plain Kubernetes, where an APIService can add kinds


class _Definition(NamedTuple):
    uid: str
    cluster: str
    resource: Resource | None  # None until it is established


class _Guarded(NamedTuple):
    cluster: str
    item: Item


class _Feed(NamedTuple):
    watch: LongWatch[_Guarded]
    store: KeyedStore[_Guarded]
    task: asyncio.Task[None]
    by_crd: bool


class LabelIndex:
    """Covers one kcp shard or, if `is_kcp` is false, one plain Kubernetes cluster."""

    def __init__(self, backend: Backend, root: Backend, *, is_kcp: bool = True) -> None:
        self._undiscovered: dict[str, StatusError] = {}  # API versions that have never said which kinds they have
        self._backend, self._root, self._is_kcp = backend, root, is_kcp
        self._prefix = kcp.prefix_of(EVERYWHERE if is_kcp else "")
        self._guards: dict[str, dict[tuple[Resource, str], Item]] = {}  # by cluster, and then by feed and UID
        self._built_in: list[Resource] = []
        self._defined: dict[str, Counter[Resource]] = {}  # by cluster
        self._feeds: dict[Resource, _Feed] = {}
        self._changed = asyncio.Event()
        definitions: KeyedStore[_Definition] = KeyedStore(lambda found: found.uid, self._redefine)
        self._crds = LongWatch(backend, self._prefix + CRD_RESOURCE.path(), self._parse_definition, definitions)

    @property
    def knows_kinds(self) -> bool:
        return bool(self._built_in) and self._crds.fresh and self._undiscovered.keys() == self.dead_apis

    @property
    def dead_apis(self) -> set[str]:
        """The versions whose APIService has never been available. kcp has no APIServices."""
        failures = {} if self._is_kcp else self._undiscovered
        return {name for name, error in failures.items() if isinstance(error, BackendError) and error.code == 503}

    @property
    def has_listed_kinds(self) -> bool:
        return self._crds.has_listed

    @property
    def guarded_clusters(self) -> Iterable[str]:
        return self._guards.keys()

    def guards(self, cluster: str) -> Iterable[Item]:
        """As they were last seen."""
        return self._guards.get(cluster, {}).values()

    def resources(self, cluster: str) -> list[Resource]:
        """The kinds that the cluster has, and those that it could have by an APIBinding."""
        return [*dict.fromkeys([*self._defined.get(cluster, ()), *self._built_in, *self._defined.get(EVERYWHERE, ())])]

    def unwatched(self, cluster: str) -> list[Resource]:
        """Those of the cluster's kinds in which there may be guards that this index has not seen."""
        return [resource for resource in self.resources(cluster) if not self._is_watched(resource)]

    def has_listed(self, resource: Resource) -> bool:
        feed = self._feeds.get(_watched_as(resource))
        return feed is not None and feed.watch.has_listed

    def is_broken(self, resource: Resource) -> bool:
        """Whether it is a CRD's, and has been unreadable for long, as when its conversion webhook is down."""
        feed = self._feeds.get(_watched_as(resource))
        return feed is not None and feed.by_crd and feed.watch.failing_seconds > _BROKEN_SECONDS

    def unwatched_clusters(self) -> Iterator[str]:
        """Those that have an unwatched kind. One of them may be EVERYWHERE."""
        if not self.knows_kinds or not all(map(self._is_watched, self._built_in)):
            yield EVERYWHERE
        elif len(self._feeds) >= MAX_KINDS or self._changed.is_set() or not all(map(self._is_watched, self._feeds)):
            yield from (name for name, own in self._defined.items() if not all(map(self._is_watched, own)))

    def _is_watched(self, resource: Resource) -> bool:
        feed = self._feeds.get(_watched_as(resource))
        if feed is None:
            return str(resource) in EVENTS
        return feed.watch.fresh or not (feed.watch.served or feed.by_crd or self._changed.is_set())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._crds.run())
            await self._crds.settled.wait()
            tasks.create_task(self._discover())
            while True:
                await self._changed.wait()
                self._changed.clear()
                self._follow_kinds(tasks)

    def _follow_kinds(self, tasks: asyncio.TaskGroup) -> None:
        shared_first = sorted(self._defined, key=lambda cluster: cluster != EVERYWHERE)
        by_crd = dict.fromkeys(_watched_as(one) for cluster in shared_first for one in self._defined[cluster])
        wanted = dict.fromkeys(_watched_as(one) for one in self._built_in if str(one) not in EVENTS) | by_crd
        for resource, feed in [*self._feeds.items()]:
            # The watch of a kind that was not served may be in a long wait, so it starts anew when a CRD serves it.
            if resource not in wanted or (resource in by_crd and not feed.by_crd and not feed.watch.served):
                feed.task.cancel()
                feed.store.replace([])
                del self._feeds[resource]
            else:
                self._feeds[resource] = feed._replace(by_crd=resource in by_crd)
        for resource in [one for one in wanted if one not in self._feeds][: MAX_KINDS - len(self._feeds)]:
            store: KeyedStore[_Guarded] = KeyedStore(lambda found: found.item.meta.uid, partial(self._file, resource))
            parse = partial(self._parse_guarded, resource)
            watch = LongWatch(self._backend, self._prefix + resource.path(), parse, store, GUARD_LABEL)
            self._feeds[resource] = _Feed(watch, store, tasks.create_task(watch.run()), resource in by_crd)

    async def _discover(self) -> None:
        failures = 0
        while True:
            try:
                kinds = await discover(self._root, kcp.prefix_of(kcp.ROOT if self._is_kcp else ""))
            except StatusError as error:
                unread = {"": error}
            else:
                unread = kinds.unread
                kept = [one for one in self._built_in if one.api_version in unread]
                self._undiscovered = {name: unread[name] for name in unread.keys() - {one.api_version for one in kept}}
                own = {str(one) for one in self._defined.get(kcp.ROOT if self._is_kcp else "", ())}
                self._built_in = [one for one in (*kinds.resources, *kept) if str(one) not in own]
                self._changed.set()
            if self._is_kcp and not unread:
                return
            failures = failures + 1 if unread else 0
            delays = (_DISCOVERY_BACKOFF.delay(failures, error) for error in unread.values())
            await asyncio.sleep(max(delays, default=_REDISCOVERY_SECONDS))

    def _parse_definition(self, raw: bytes) -> _Definition:
        crd = decode(raw, Crd)
        # kcp keeps its own CRDs, and those that APIBindings provide, in system clusters.
        cluster = EVERYWHERE if self._cluster_of(crd.metadata).startswith("system:") else self._cluster_of(crd.metadata)
        return _Definition(crd.metadata.uid, cluster, crd.resource if crd.established else None)

    def _parse_guarded(self, resource: Resource, raw: bytes) -> _Guarded:
        meta = decode(raw, Described).metadata
        needed = msgspec.structs.replace(
            meta,
            resource_version="0",
            labels={GUARD_LABEL: meta.labels.get(GUARD_LABEL, "")},
            annotations={key: meta.annotations[key] for key in (ACCOUNT_NAME, ACCOUNT_UID) if key in meta.annotations},
            managed_fields=(),
        )
        return _Guarded(self._cluster_of(meta), Item(resource._replace(namespaced=bool(meta.namespace)), needed))

    def _cluster_of(self, meta: kcp.Meta) -> str:
        return meta.cluster if self._is_kcp else ""

    def _redefine(self, old: _Definition | None, new: _Definition | None) -> None:
        if new and new.resource:
            self._defined.setdefault(new.cluster, Counter())[new.resource] += 1
        if old and old.resource:
            self._defined[old.cluster] -= Counter([old.resource])
            if not self._defined[old.cluster]:
                del self._defined[old.cluster]
        self._changed.set()

    def _file(self, resource: Resource, old: _Guarded | None, new: _Guarded | None) -> None:
        if old:
            del self._guards[old.cluster][resource, old.item.meta.uid]
            if not self._guards[old.cluster]:
                del self._guards[old.cluster]
        if new:
            self._guards.setdefault(new.cluster, {})[resource, new.item.meta.uid] = new.item


def _watched_as(resource: Resource) -> Resource:
    """Only what goes into the path, so that the clusters that define the same path share one watch."""
    return Resource(resource.group, resource.version, resource.plural)
