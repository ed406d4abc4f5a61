"""What a reflector writes to."""

from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


class Store(Protocol[T]):
    """`version` is the resourceVersion that the store has reached after the call."""

    def replace(self, items: list[T], version: str) -> None: ...

    def apply(self, item: T, version: str, *, deleted: bool) -> None: ...

    def advance(self, version: str) -> None: ...


class KeyedStore(Generic[T]):
    """A store that is a dictionary. It reports each change as the old and the new item."""

    def __init__(self, key: Callable[[T], Hashable], changed: Callable[[T | None, T | None], None]) -> None:
        self.items: dict[Hashable, T] = {}
        self._key = key
        self._changed = changed

    def replace(self, items: list[T], version: str = "") -> None:
        for key in self.items.keys() - set(map(self._key, items)):
            self._changed(self.items.pop(key), None)
        for item in items:
            self.apply(item, deleted=False)

    def apply(self, item: T, version: str = "", *, deleted: bool) -> None:
        key, new = self._key(item), None if deleted else item
        old = self.items.pop(key, None)
        if not deleted:
            self.items[key] = item
        if old != new:
            self._changed(old, new)

    def advance(self, version: str) -> None:
        """It keeps no history, so a bookmark changes nothing."""
