"""Splits a request's path into kcp's cluster prefix and a Kubernetes path."""

import re
from typing import NamedTuple
from urllib.parse import unquote

_PREFIX = re.compile(r"/clusters/([^/]+)(.*)", re.DOTALL)
_RESOURCE = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/[^/]+(?:/namespaces/[^/]+)?"
    r"/(?P<resource>[^/]+)(?:/(?P<name>[^/]+))?(?:/(?P<subresource>[^/]+))?/?"
)


class ParsedPath(NamedTuple):
    cluster: str  # a name, a path such as root:org, "*", or empty
    rest: str  # still percent-encoded
    group: str = ""
    resource: str = ""
    name: str = ""
    subresource: str = ""


def parse_path(raw: str) -> ParsedPath:
    prefixed = _PREFIX.fullmatch(raw)
    cluster, rest = (unquote(prefixed[1]), prefixed[2] or "/") if prefixed else ("", raw)
    parts = found.groupdict("") if (found := _RESOURCE.fullmatch(rest)) else {}
    return ParsedPath(cluster, rest, **{key: unquote(value) for key, value in parts.items()})
