"""Splits and builds a request's path and query, in such a way that the gateway and the backend read them alike."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote, unquote_plus

from routing.apierrors import StatusError, excerpt

Query = Mapping[str, tuple[str, ...]]

_TARGET = re.compile(r'/[!"$-~]*')  # printable ASCII, without a fragment
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
_PLAIN = re.compile(r"[A-Za-z0-9._~:*@/-]*")


def split_target(target: str) -> tuple[list[str], str]:
    """The decoded path segments and the raw query. A trailing slash gives an empty last segment."""
    if not _TARGET.fullmatch(target):
        raise StatusError(400, "the request target must be a path of printable ASCII; percent-encode the rest")
    path, _, query = target.partition("?")
    segments = _decoded(path) if "%" in path else path[1:].split("/")
    if "" in segments[:-1] or "." in segments or ".." in segments:
        raise ambiguous(path, "empty or dot segments")
    return segments, query


def _decoded(path: str) -> list[str]:
    try:
        segments = [unquote(segment, errors="strict") for segment in path[1:].split("/")]
    except UnicodeDecodeError:
        raise ambiguous(path, "bytes that are not UTF-8") from None
    if any("/" in segment or "%" in segment for segment in segments):  # Kubernetes allows neither in a name
        raise ambiguous(path, "encoded slashes and percent signs")
    return segments


def ambiguous(path: str, fault: str) -> StatusError:
    return StatusError(400, f"the path {excerpt(path)} is ambiguous; send it without {fault}")


def join_path(*segments: str) -> str:
    """Builds a path for the backend. Special characters are percent-encoded, so no segment can turn into two."""
    path = "/" + "/".join(segments)
    if _PLAIN.fullmatch(path) and path.count("/") == max(len(segments), 1):
        return path
    return "".join("/" + quote(segment, safe=":*@") for segment in segments)


def parse_query(query: str) -> Query:
    """Reads a query as Go does, which drops a pair that has a semicolon or a broken escape."""
    values: dict[str, list[str]] = {}
    for pair in _readable(query.split("&")):
        key, _, value = pair.partition("=")
        values.setdefault(unquote_plus(key), []).append(unquote_plus(value))
    return {key: tuple(found) for key, found in values.items()}


def _readable(pairs: Iterable[str]) -> Iterable[str]:
    return (pair for pair in pairs if pair and ";" not in pair and not _BAD_ESCAPE.search(pair))


def first(query: Query, key: str) -> str:
    return query.get(key, ("",))[0]


def flag(query: Query, key: str) -> bool:
    """Reads a boolean parameter as Kubernetes does: `0` and `false` are false, and all else is true, even `?watch=`."""
    if key not in query:
        return False
    value = first(query, key)
    if not value.isascii():  # some Go code takes "false" with a long s (U+017F) for false, and some does not
        raise StatusError(400, f"{key} must be true or false, not {excerpt(value)}")
    return value.lower() not in ("0", "false")
