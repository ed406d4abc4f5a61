"""Decoding the JSON of an object that a tenant may have written.

kcp stores objects that nest 10,000 levels deep, which is more than Python can decode. The gateway never reads a field
that deep, so it drops those levels and reads the rest.
"""

import re
from typing import Any, TypeVar, overload

import msgspec

MAX_DEPTH = 64

# The closing quote is optional, or a string that never ends would be scanned again from each quote inside it.
_STRING_OR_BRACKET = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|([\[{])|([\]}])')

T = TypeVar("T")


@overload
def decode(raw: bytes) -> Any: ...
@overload
def decode(raw: bytes, kind: type[T]) -> T: ...
def decode(raw: bytes, kind: Any = Any) -> Any:
    """Whatever the bytes are, the only error is msgspec.DecodeError. Levels that are dropped are not validated."""
    try:
        try:
            return msgspec.json.decode(raw, type=kind)
        except RecursionError:
            return msgspec.json.decode(prune(raw), type=kind)
    except UnicodeDecodeError:
        raise msgspec.DecodeError("JSON is malformed: a string is not UTF-8") from None


def prune(raw: bytes) -> bytes:
    """The same JSON, with every object and array at MAX_DEPTH emptied."""
    if raw.count(b"{") + raw.count(b"[") <= MAX_DEPTH:
        return raw
    kept, depth, start = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(raw):
        if token.lastindex == 1:
            depth += 1
            if depth == MAX_DEPTH:
                kept.append(raw[start : token.end()])
                start = len(raw)
        elif token.lastindex == 2:
            if depth == MAX_DEPTH:
                start = token.start()
            depth -= 1
    return b"".join([*kept, raw[start:]])
