"""Decoding a caller's JSON or YAML body within fixed limits."""

from typing import Any

import msgspec
import yaml

from routing.apierrors import StatusError

MAX_BODY = 3 * 1024 * 1024
MAX_DEPTH = 100
MAX_NODES = 100_000


def from_json(body: bytes) -> Any:
    try:
        return bounded(msgspec.json.decode(body))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise StatusError(400, f"the body is not valid JSON: {error}") from None


def from_yaml(body: bytes) -> Any:
    try:
        _check_events(body)
        return msgspec.json.decode(msgspec.json.encode(yaml.load(body, _Loader)))
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        # PyYAML raises built-in errors when a tag does not fit its value, as in `!!int x`.
        raise StatusError(400, f"the body is not valid YAML: {' '.join(str(error).split())[:200]}") from None


def bounded(document: Any) -> Any:
    """Returns the document, or raises 413 if it is nested too deeply or has too many values."""
    level, nodes = [document], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [node for node in level if isinstance(node, dict | list)]
        if not containers:
            return document
        nodes += sum(map(len, containers))
        if nodes > MAX_NODES:
            raise _too_large()
        level = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
    raise _too_deep()


def _check_events(body: bytes) -> None:
    depth = 0
    for nodes, event in enumerate(yaml.parse(body, _Loader)):
        if isinstance(event, yaml.AliasEvent):
            raise StatusError(400, "YAML aliases are not accepted; write the values out")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise _too_deep()
        if nodes > MAX_NODES:
            raise _too_large()


class _Loader(yaml.CSafeLoader):
    """Leaves timestamps as strings, as Kubernetes does. PyYAML would turn them into datetimes."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)


def _too_deep() -> StatusError:
    return StatusError(413, f"the body nests more than {MAX_DEPTH} levels deep; send a flatter one")


def _too_large() -> StatusError:
    return StatusError(413, f"the body has more than {MAX_NODES} values; send only what should change")
