"""Taking JSON apart one level at a time, without changing a byte of the parts, however deep they nest."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

_TOKEN = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|([\[{])|([\]}])')


def fields_of(raw: bytes) -> dict[str, bytes]:
    """The fields of an object. Anything else raises msgspec.DecodeError."""
    found, nested = _one_level(raw, dict[str, msgspec.Raw])
    return {name: _whole(value, nested) for name, value in found.items()}


def elements_of(raw: bytes) -> list[bytes]:
    """The elements of an array. Go writes an empty one as null."""
    found, nested = _one_level(raw, list[msgspec.Raw] | None)
    return [_whole(value, nested) for value in found or ()]


def joined(fields: Mapping[str, bytes]) -> bytes:
    return msgspec.json.encode({name: msgspec.Raw(value) for name, value in fields.items()})


def same_json(one: bytes, other: bytes) -> bool:
    """Values too deep to decode are the same only if their bytes are, as they are when one server wrote both."""
    try:
        return one == other or bool(msgspec.json.decode(one) == msgspec.json.decode(other))
    except (RecursionError, ValueError):
        return False


def _one_level(raw: bytes, kind: Any) -> tuple[Any, list[bytes]]:
    try:
        try:
            return msgspec.json.decode(raw, type=kind), []
        except RecursionError:
            outline, nested = _outline(raw)
            return msgspec.json.decode(outline, type=kind), nested
    except UnicodeDecodeError:
        raise msgspec.DecodeError("JSON is malformed: a name is not UTF-8") from None


def _outline(raw: bytes) -> tuple[bytes, list[bytes]]:
    """The top level with `[n]` in place of its nth object or array, and those objects and arrays."""
    outline: list[bytes] = []
    nested: list[bytes] = []
    depth = start = 0
    for token in _TOKEN.finditer(raw):
        if token.lastindex == 1:
            depth += 1
            if depth == 2:
                outline += (raw[start : token.start()], b"[%d]" % len(nested))
                start = token.start()
        elif token.lastindex == 2:
            depth -= 1
            if depth == 1:
                nested.append(raw[start : token.end()])
                start = token.end()
    if depth:
        raise msgspec.DecodeError("JSON is malformed: its brackets do not match")
    return b"".join([*outline, raw[start:]]), nested


def _whole(value: msgspec.Raw, nested: list[bytes]) -> bytes:
    raw = bytes(value)
    return nested[int(raw[1:-1])] if nested and raw.startswith(b"[") else raw
