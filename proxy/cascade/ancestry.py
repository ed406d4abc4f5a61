"""Reads upward from some objects of a cluster to everything whose deletion could take them."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from proxy.api import kcp
from proxy.api.objects import Item, MetaWithOwners, ObjectKey, OwnerReference, Resource
from proxy.cascade.rules import KnownObjects, containers_of, principal_of
from proxy.client.backend import Backend, BackendError
from proxy.client.metadata import list_items, read_item
from proxy.client.served_kinds import bound_resources, discover_version
from routing.apierrors import StatusError

_MAX_GETS = 3  # for more objects of one kind in one namespace, that kind is listed
_PARALLEL = 8


async def known_objects(
    backend: Backend, prefix: str, items: list[Item], resources: list[Resource], bound: Mapping[str, list[Resource]]
) -> KnownObjects:
    """The items, with what the rules need to know of them and their metadata does not show."""
    not_tokens = await _secrets_of_other_types(backend, prefix, items)
    return KnownObjects(items, resources, bound, not_tokens, await _unserved_owners(backend, prefix, items))


async def _unserved_owners(backend: Backend, prefix: str, items: Iterable[Item]) -> set[tuple[str, str]]:
    """A reference in a version that is not served keeps nothing. That matters only beside another owner."""
    owners = (one for item in items if len(item.meta.owner_references) > 1 for one in item.meta.owner_references)
    unserved = {(owner.api_version, owner.kind) for owner in owners if owner.api_version != "v1"}
    for version in filter(is_api_version, {version for version, _ in unserved}):
        with suppress(StatusError):  # then none of its kinds keeps anything
            unserved -= {(version, one.kind) for one in await discover_version(backend, prefix, version)}
    return unserved


async def _secrets_of_other_types(backend: Backend, prefix: str, items: Iterable[Item]) -> set[str]:
    """The UIDs of the Secrets that name a service account and are not its token. Metadata does not show the type."""
    secrets = [item for item in items if str(item.resource) == "secrets" and principal_of(item)]
    namespaces = {secret.meta.namespace for secret in secrets}
    if secrets:
        with suppress(StatusError):  # then they all count as tokens
            others = await list_items(
                backend,
                prefix,
                secrets[0].resource,
                namespaces.pop() if len(namespaces) == 1 else "",
                fieldSelector="type!=kubernetes.io/service-account-token",
            )
            return {other.meta.uid for other in others}
    return set()


class Ancestry:
    """It reads each object once. One that cannot be read is given by its name alone, and is noted in `unread`."""

    def __init__(self, backend: Backend, cluster: str, resources: Iterable[Resource]) -> None:
        """Where `resources` has several versions of a kind, the first that the cluster serves is used."""
        self.unread: dict[ObjectKey, str] = {}  # the API that failed
        self._bound: dict[str, list[Resource]] | None = None
        self._backend, self._cluster, self._prefix = backend, cluster, kcp.prefix_of(cluster)
        self._by_name: dict[str, list[Resource]] = defaultdict(list)
        self._by_kind: dict[tuple[str, str], list[Resource]] = defaultdict(list)
        self._found: dict[ObjectKey, Item | None] = {}
        self._discovered: dict[str, bool] = {}  # by API version, whether it answered
        self._slots = asyncio.Semaphore(_PARALLEL)
        self._learn(resources)

    def remember(self, items: Iterable[Item]) -> None:
        """Objects that have just been read."""
        self._found |= {item.key: item for item in items}

    async def current(self, items: Collection[Item]) -> list[Item]:
        """Those that still exist, as they are now. One that cannot be read stays as it was given."""
        await self._fetch({item.key for item in items})
        self.remember(item for item in items if item.key not in self._found)
        return [found for item in items if (found := self._found[item.key])]

    async def within_namespace(self, starts: Collection[Item]) -> KnownObjects:
        """The objects, and those above them in their own namespaces."""
        return KnownObjects(await self._climb(starts, None), self._resources())

    async def whole(self, starts: Collection[Item]) -> KnownObjects:
        """The objects, and all that are above them in the cluster."""
        if self._bound is None:
            self._bound = await bound_resources(self._backend, self._prefix, self._resources())
        items = await self._climb(starts, self._bound)
        return await known_objects(self._backend, self._prefix, items, self._resources(), self._bound)

    async def _climb(self, starts: Collection[Item], bound: Mapping[str, Sequence[Resource]] | None) -> list[Item]:
        seen: dict[ObjectKey, Item | None] = {item.key: item for item in starts}
        level = [*starts]
        while level:
            references = [(item, reference) for item in level for reference in item.meta.owner_references]
            for version in {one.api_version for _, one in references if one.group_kind not in self._by_kind}:
                await self._discover(version)
            wanted = {key: "" for item in level for key in self._others_above(item, bound)}
            wanted |= {key: one.uid for item, one in references for key in self._owner_keys(item, one)}
            wanted = {k: uid for k, uid in wanted.items() if k not in seen and (k.namespace or bound is not None)}
            await self._fetch(wanted)
            seen |= {key: self._found.get(key) or self._placeholder(key, uid) for key, uid in wanted.items()}
            level = [found for key in wanted if (found := seen[key])]
        return [item for item in seen.values() if item]

    def _others_above(self, item: Item, bound: Mapping[str, Sequence[Resource]] | None) -> Iterator[ObjectKey]:
        if principal := principal_of(item):
            yield principal
        if bound is not None:
            yield from containers_of(item, bound)

    def _owner_keys(self, item: Item, reference: OwnerReference) -> Iterator[ObjectKey]:
        if not is_path_segment(reference.name):
            return
        if reference.group_kind not in self._by_kind and not self._discovered[reference.api_version]:
            key = ObjectKey(f"{reference.kind}.{reference.api_version}", item.meta.namespace, reference.name)
            self.unread[key] = reference.api_version
            yield key
        for resource in self._by_kind.get(reference.group_kind, ()):
            if item.meta.namespace or not resource.namespaced:
                yield ObjectKey(str(resource), item.meta.namespace if resource.namespaced else "", reference.name)

    def _placeholder(self, key: ObjectKey, uid: str) -> Item | None:
        if key not in self.unread:
            return None
        plural, _, group = key.resource.partition(".")
        meta = MetaWithOwners(key.name, key.namespace, uid or "/".join(key))
        return Item(Resource(group, "", plural), meta)

    async def _discover(self, api_version: str) -> None:
        if api_version not in self._discovered:
            self._discovered[api_version] = True
            try:
                if is_api_version(api_version):
                    self._learn(await discover_version(self._backend, self._prefix, api_version))
            except StatusError as error:
                self._discovered[api_version] = error.code == 404

    def _learn(self, resources: Iterable[Resource]) -> None:
        for resource in resources:
            self._by_name[str(resource)].append(resource)
            self._by_kind[resource.group, resource.kind].append(resource)

    def _resources(self) -> list[Resource]:
        return [resource for alike in self._by_kind.values() for resource in alike]

    async def _fetch(self, keys: Iterable[ObjectKey]) -> None:
        names: dict[tuple[str, str], set[str]] = defaultdict(set)
        for key in keys:
            if key not in self._found and key not in self.unread and is_path_segment(key.name):
                names[key.resource, key.namespace].add(key.name)
        await asyncio.gather(*(self._fetch_kind(*place, wanted) for place, wanted in names.items()))

    async def _fetch_kind(self, name: str, namespace: str, wanted: Collection[str]) -> None:
        """A kind that is served in no version may still have objects, so they count as unread and not as gone."""
        for resource in self._by_name.get(name, ()):
            try:
                async with self._slots:
                    found = {item.meta.name: item for item in await self._read(resource, namespace, wanted)}
            except StatusError as error:
                if error.code != 404:
                    break
            else:
                self._found |= {ObjectKey(name, namespace, one): found.get(one) for one in wanted}
                return
        if name in self._by_name:
            self.unread |= {ObjectKey(name, namespace, one): name for one in wanted}

    async def _read(self, resource: Resource, namespace: str, names: Collection[str]) -> list[Item]:
        if len(names) > _MAX_GETS:
            return await list_items(self._backend, self._prefix, resource, namespace)
        found = []
        for name in names:
            try:
                found.append(await read_item(self._backend, self._cluster, resource, namespace, name))
            except BackendError as error:
                if not error.names(name):
                    raise
        return found


def is_api_version(text: str) -> bool:
    return all(map(is_path_segment, text.split("/", 1)))


def is_path_segment(name: str) -> bool:
    """Kubernetes gives no object a name that fails this, but a reference to one can be any text."""
    return name not in ("", ".", "..") and "/" not in name and "%" not in name
