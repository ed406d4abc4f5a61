"""The versions of a workspace's objects that this replica knows of, and that its cache may still lack."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from proxy.deletion.evidence import LocatedPair

EXPECTATION_SECONDS = 2.0


class Expectations:
    """The events of a replica's own writes arrive one by one, and acting on each would cost a read or a conflict."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[str, tuple[tuple[int, int], float]] = OrderedDict()

    def expect(self, key: str, objects: LocatedPair) -> None:
        self._set(key, _versions(objects))

    @contextmanager
    def cluster_write_after(self, key: str, objects: LocatedPair) -> Iterator[None]:
        """If the block succeeds, the cluster will be written next. The block's own event can come before its end."""
        workspace, cluster = _versions(objects)
        self._set(key, (workspace, cluster + 1))
        try:
            yield
        except BaseException:
            self._by_key.pop(key, None)
            raise

    def satisfied(self, key: str, cached: LocatedPair) -> bool:
        """An expectation lapses, since the write that it waits for may have failed."""
        self._drop_lapsed()
        expected = self._by_key[key][0] if key in self._by_key else (0, 0)
        return not any(0 < version < wanted for version, wanted in zip(_versions(cached), expected, strict=True))

    def _set(self, key: str, versions: tuple[int, int]) -> None:
        self._by_key[key] = versions, time.monotonic()
        self._by_key.move_to_end(key)
        self._drop_lapsed()  # a replica with --no-holds never asks

    def _drop_lapsed(self) -> None:
        while self._by_key and next(iter(self._by_key.values()))[1] + EXPECTATION_SECONDS < time.monotonic():
            self._by_key.popitem(last=False)


def _versions(objects: LocatedPair) -> tuple[int, int]:
    return objects.workspace.version if objects.workspace else 0, objects.cluster.version if objects.cluster else 0
