"""Walking over a large part of the cache without making requests wait."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

SLICE = 250

T = TypeVar("T")


async def slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """The items as they are now, a few for each turn of the event loop. The cache may change meanwhile."""
    snapshot = [*items]
    for start in range(0, len(snapshot), SLICE):
        if start:
            await asyncio.sleep(0)
        yield snapshot[start : start + SLICE]
