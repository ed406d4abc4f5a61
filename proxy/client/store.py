"""What a reflector writes to."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Store(Protocol[T]):
    """`version` is the resourceVersion that the store has reached after the call."""

    def key(self, item: T, /) -> Hashable: ...

    def get(self, key: Any, /) -> T | None: ...

    def values(self) -> Iterable[T]: ...

    def has(self, item: T) -> bool:
        """Whether storing it would change nothing."""

    def replace(self, items: list[T], version: str, among: Iterable[T] | None = None) -> None:
        """Stores the items, and removes those of `among` that they lack. By default that is all that is stored."""

    def apply(self, item: T, version: str, *, deleted: bool) -> None: ...

    def advance(self, version: str) -> None: ...


class EventStore(Store[T]):
    """A store that keeps no history, so a list is only a series of events to it, and a bookmark nothing."""

    def replace(self, items: list[T], version: str = "", among: Iterable[T] | None = None) -> None:
        for item in missing(self.values() if among is None else among, items, self.key):
            self.apply(item, version, deleted=True)
        for item in items:
            self.apply(item, version, deleted=False)

    def advance(self, version: str) -> None:
        return


def missing(before: Iterable[T], after: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    remaining = set(map(key, after))
    return [item for item in before if key(item) not in remaining]


class KeyedStore(EventStore[T]):
    """A store that is a dictionary. It reports each change as the old and the new item."""

    def __init__(self, key: Callable[[T], Hashable], changed: Callable[[T | None, T | None], None]) -> None:
        self.items: dict[Hashable, T] = {}
        self._key = key
        self._changed = changed

    def key(self, item: T) -> Hashable:
        return self._key(item)

    def get(self, key: Hashable) -> T | None:
        return self.items.get(key)

    def values(self) -> Iterable[T]:
        return self.items.values()

    def has(self, item: T) -> bool:
        return self.get(self._key(item)) == item

    def apply(self, item: T, version: str = "", *, deleted: bool) -> None:
        key, new = self._key(item), None if deleted else item
        old = self.items.pop(key, None)
        if not deleted:
            self.items[key] = item
        if old != new:
            self._changed(old, new)
