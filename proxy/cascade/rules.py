"""The rules by which Kubernetes and kcp delete one object of a cluster because of another. No I/O.

They follow the garbage collector, and the controllers of namespaces, CRDs, APIBindings, LogicalClusters, service
account tokens and Endpoints.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from proxy.api.objects import BINDINGS, CLUSTERS, NAMESPACES, Item, ObjectKey, OwnerReference, Resource
from proxy.api.walk import walk
from routing.requestinfo import CRDS

ACCOUNT_NAME = "kubernetes.io/service-account.name"
ACCOUNT_UID = "kubernetes.io/service-account.uid"


class Propagation(IntEnum):
    """What a deletion does to the object's dependents. Each takes at least as much as the one before."""

    Orphan = 1
    Background = 2
    Foreground = 3


@dataclass(frozen=True)
class KnownObjects:
    """Some of a cluster's objects. An owner that is not among them counts as gone."""

    items: Sequence[Item]
    resources: Sequence[Resource]  # the kinds in which owners were looked for
    bound: Mapping[str, Sequence[Resource]] = field(default_factory=dict)  # by the name of their APIBinding
    not_tokens: Collection[str] = ()  # the UIDs of Secrets that name a service account, and are of another type
    unserved: Collection[tuple[str, str]] = ()  # the API versions and kinds by which owners are named in vain


class Cascade(NamedTuple):
    takes: Mapping[str, list[Item]]  # by the UID of the object that takes them
    moot: set[str]  # the UIDs of the targets whose deletion changes nothing


def propagation_of(target: Item, policy: str = "") -> Propagation:
    """A DELETE without a propagationPolicy follows the object's finalizers."""
    if policy in Propagation.__members__:
        return Propagation[policy]
    named = {"orphan": Propagation.Orphan, "foregroundDeletion": Propagation.Foreground}
    return next((named[name] for name in target.meta.finalizers if name in named), Propagation.Background)


def has_effect(target: Item, policy: str) -> bool:
    """A second DELETE of a terminating object can still change what happens to its dependents."""
    return not target.meta.deletion_timestamp or propagation_of(target, policy) > propagation_of(target)


def principal_of(item: Item) -> ObjectKey | None:
    """The object beside it with which a controller deletes it, although it is no owner."""
    resource, meta = str(item.resource), item.meta
    if resource == "secrets" and ACCOUNT_NAME in meta.annotations:
        return ObjectKey("serviceaccounts", meta.namespace, meta.annotations[ACCOUNT_NAME])
    return ObjectKey("services", meta.namespace, meta.name) if resource == "endpoints" else None


def containers_of(item: Item, bound: Mapping[str, Sequence[Resource]]) -> Iterator[ObjectKey]:
    """The objects that take all of a namespace, a kind or a cluster with them. Not all of these need exist."""
    resource = item.resource
    if item.meta.namespace:
        yield ObjectKey(NAMESPACES, "", item.meta.namespace)
    elif str(resource) != CLUSTERS:
        yield ObjectKey(CLUSTERS, "", "cluster")
    if "." in resource.group:
        yield ObjectKey(CRDS, "", str(resource))
    for binding, provided in bound.items():
        if any((one.group, one.plural) == (resource.group, resource.plural) for one in provided):
            yield ObjectKey(BINDINGS, "", binding)


class Dependencies:
    """Which of the objects depend on which."""

    def __init__(self, objects: KnownObjects) -> None:
        self._items = {item.meta.uid: item for item in objects.items}
        self._kinds = {(resource.group, resource.kind): resource for resource in reversed(objects.resources)}
        self._unserved = objects.unserved
        self._containers: dict[str, list[Item]] = {}
        self._principals: dict[str, Item] = {}
        self._dependents: dict[str, list[Item]] = defaultdict(list)
        by_key = {item.key: item for item in self._items.values()}
        alike: dict[tuple[Resource, str], list[Item]] = {}
        for uid, item in self._items.items():
            if (place := (item.resource, item.meta.namespace)) not in alike:
                alike[place] = [by_key[key] for key in containers_of(item, objects.bound) if key in by_key]
            causes = self._containers[uid] = alike[place]
            principal = by_key.get(key) if (key := principal_of(item)) and uid not in objects.not_tokens else None
            if principal and (item.meta.annotations.get(ACCOUNT_UID) or principal.meta.uid) == principal.meta.uid:
                self._principals[uid] = principal
                causes = [*causes, principal]
            for cause in (*causes, *self._owners(item)):
                self._dependents[cause.meta.uid].append(item)

    def below(self, tops: Iterable[Item]) -> list[Item]:
        """These objects and all that depend on them, whether or not another owner would keep them."""
        return [*walk(tops, lambda item: self._dependents.get(item.meta.uid, ()), lambda item: item.meta.uid)]

    def cascade(self, targets: Sequence[Item], policy: str) -> Cascade:
        """What deleting the targets would take, at once or when the last finalizer in the way has been removed."""
        under_way = self._under_way()
        going = self._spread(under_way | {target.meta.uid: propagation_of(target, policy) for target in targets})
        takes: dict[str, list[Item]] = defaultdict(list)
        for uid, item in self._items.items():
            if uid in going:
                for cause in {cause.meta.uid for cause in self._causes(item, going)}:
                    takes[cause].append(item)
        moot = {target.meta.uid for target in targets if self._goes_anyway(target)}
        repeated = {target.meta.uid for target in targets if target.meta.deletion_timestamp}
        if repeated:
            before = self._spread(under_way)
            for target in targets:
                if target.meta.uid in repeated and all(
                    item.meta.uid in before or item.meta.uid not in going for item in self.below([target])
                ):
                    moot.add(target.meta.uid)
        return Cascade(takes, moot)

    def is_going(self, item: Item) -> bool:
        return item.meta.uid in self._spread(self._under_way())

    def _under_way(self) -> dict[str, Propagation]:
        return {uid: propagation_of(item) for uid, item in self._items.items() if item.meta.deletion_timestamp}

    def _spread(self, deleted: Mapping[str, Propagation]) -> dict[str, Propagation]:
        """All that goes because of the deleted objects. Objects that own each other keep each other."""
        going, waiting = dict(deleted), deque(self._items.values())
        while waiting:
            item = waiting.popleft()
            if (uid := item.meta.uid) not in deleted and (how := self._fate(item, going)) and how > going.get(uid, 0):
                going[uid] = how
                waiting += self._dependents.get(uid, ())
        return going

    def _fate(self, item: Item, going: Mapping[str, Propagation]) -> Propagation | None:
        ways = []
        if self._swept_by(item, going):
            ways.append(max(propagation_of(item), Propagation.Background))
        if self._is_collected(item, going):
            awaited = any(going.get(owner.meta.uid) is Propagation.Foreground for owner in self._owners(item))
            # Under an owner that waits for it, the garbage collector ignores an object's own `orphan` finalizer.
            ways.append(Propagation.Foreground if awaited else propagation_of(item))
        return max(ways, default=None)

    def _causes(self, item: Item, going: Mapping[str, Propagation]) -> list[Item]:
        owners = self._owners(item) if self._is_collected(item, going) else []
        return self._swept_by(item, going) + [owner for owner in owners if owner.meta.uid in going]

    def _swept_by(self, item: Item, going: Mapping[str, Propagation]) -> list[Item]:
        causes = (*self._containers[item.meta.uid], self._principals.get(item.meta.uid))
        return [cause for cause in causes if cause and cause.meta.uid in going]

    def _is_collected(self, item: Item, going: Mapping[str, Propagation]) -> bool:
        """An owner that orphans the object only takes itself off the list, and so leaves it to the other owners."""
        taken = False
        for reference in item.meta.owner_references:
            owner = self._owner(item, reference)
            if self._is_misplaced(item, reference):
                return False
            if owner is None or owner.meta.uid in going:
                taken |= owner is None or going[owner.meta.uid] is not Propagation.Orphan
            elif (reference.api_version, reference.kind) not in self._unserved:  # the collector takes such for gone
                return False
        return taken

    def _goes_anyway(self, target: Item) -> bool:
        """Whether a controller is about to delete it. Those controllers must not be refused, whoever they run as."""
        if any(container.meta.deletion_timestamp for container in self._containers.get(target.meta.uid, ())):
            return True
        references = target.meta.owner_references
        known = all(one.group_kind in self._kinds and not self._is_misplaced(target, one) for one in references)
        return bool(references and known) and all(
            owner.meta.deletion_timestamp and propagation_of(owner) is Propagation.Foreground
            for owner in self._owners(target)
        )

    def _owners(self, item: Item) -> list[Item]:
        return [owner for reference in item.meta.owner_references if (owner := self._owner(item, reference))]

    def _owner(self, item: Item, reference: OwnerReference) -> Item | None:
        owner = self._items.get(reference.uid)
        return owner if owner and owner.meta.namespace in ("", item.meta.namespace) else None

    def _is_misplaced(self, item: Item, reference: OwnerReference) -> bool:
        """The garbage collector never deletes a cluster-scoped object that names a namespaced owner."""
        kind = self._kinds.get(reference.group_kind)
        return bool(kind and kind.namespaced and not item.meta.namespace)
