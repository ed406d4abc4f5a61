"""One copy of a short value that thousands of objects repeat.

sys.intern is no use for what tenants write, since Python 3.12 never frees an interned string.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

_MAX_CHARACTERS = 1024
_MAX_NAMES = 16

T = TypeVar("T", str, tuple[str, ...])


def shared(value: T) -> T:
    if isinstance(value, str):
        short = len(value) <= _MAX_CHARACTERS
    else:
        short = len(value) <= _MAX_NAMES and sum(map(len, value)) <= _MAX_CHARACTERS
    found: T = first_copy(value) if short else value
    return found


def reuse(text: str, kept: str | None) -> str:
    """`kept` if it is the same text, since that is in memory anyway."""
    return kept if kept == text else text


# For a value that the caller knows to be small.
first_copy: Callable[[Any], Any] = lru_cache(maxsize=2048)(lambda value: value)
