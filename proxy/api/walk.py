"""The one walk over links that tenants can write, such as Workspaces and owner references. It cannot loop."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")


def _itself(node: Hashable) -> Hashable:
    return node


class Frontier(Generic[T]):
    """A queue that takes each key once, and that may grow while a loop reads it. For a walk that awaits its links."""

    def __init__(self, starts: Iterable[T], key: Callable[[T], Hashable] = _itself) -> None:
        self._key = key
        self._seen: set[Hashable] = set()
        self._waiting: deque[T] = deque()
        self.extend(starts)

    def extend(self, nodes: Iterable[T]) -> None:
        for node in nodes:
            if (key := self._key(node)) not in self._seen:
                self._seen.add(key)
                self._waiting.append(node)

    def take(self, most: int) -> list[T]:
        """The next few, for a walk that follows their links at the same time."""
        return [*islice(self, most)]

    def __iter__(self) -> Iterator[T]:
        while self._waiting:
            yield self._waiting.popleft()


def walk(starts: Iterable[T], links: Callable[[T], Iterable[T]], key: Callable[[T], Hashable] = _itself) -> Iterator[T]:
    """The starts and all that their links lead to, nearest first, each once."""
    frontier = Frontier(starts, key)
    for node in frontier:
        yield node
        frontier.extend(links(node))
