"""Reads from a request's body whether it could affect a guard. If that is unclear, the answer is that it could."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import msgspec

from authz.patches import APPLY, JSON_PATCH, MERGE
from routing.apierrors import StatusError
from routing.targets import Query, first

_KEY_PREFIX = b"vwgate"
_PROTOBUF = "application/vnd.kubernetes.protobuf"
_TAKES_MOST = "Foreground"
_YAML_ESCAPES = re.compile(rb"[\\!\x00]")  # an escape, a tag or UTF-16 could hide the word "vwgate"
_LABELS_OR_OWNERS = re.compile(rb'"(?:labels|ownerReferences)"|"metadata"\s*:\s*null|service-account\.')
_PROTECTED = re.compile(r"(?:/metadata(?:/(?:labels|annotations)(?:/vwgate.*)?)?)?", re.DOTALL)


class Reach(Enum):
    """The most that a write could do to guards, proposals and approvals."""

    NONE = auto()  # it cannot write or remove a guard, nor write a proposal or an approval
    LABELS = auto()  # it could remove a guard or add an owner, if the object has a guard
    MARKS = auto()  # it could write one of the gateway's labels or annotations


def reach_of(verb: str, content_type: str, body: bytes) -> Reach:
    media_type = content_type.partition(";")[0].strip().lower() or "application/json"
    without_prefix = Reach.NONE if verb == "create" else Reach.LABELS
    if media_type == _PROTOBUF:  # protobuf has no escapes, so searching the bytes is enough
        return Reach.MARKS if _KEY_PREFIX in body else without_prefix
    try:
        document = msgspec.json.decode(body, type=Any)
    except (ValueError, RecursionError):
        plain_yaml = media_type in (APPLY, "application/yaml") and not _YAML_ESCAPES.search(body)
        return without_prefix if plain_yaml and _KEY_PREFIX not in body else Reach.MARKS
    if media_type == JSON_PATCH:
        _refuse_copy_and_move(document)
    # Search the bytes and not the document: Go merges repeated keys, but this decoder keeps only the last of them.
    # The pattern finds escaped letters, which could spell "vwgate".
    if _KEY_PREFIX in body or re.search(rb"\\u00[67]", body):
        return Reach.MARKS
    only_adds = media_type == MERGE and not _LABELS_OR_OWNERS.search(body)
    return Reach.NONE if only_adds and isinstance(document, dict) and b"\\u" not in body else without_prefix


def _refuse_copy_and_move(operations: Any) -> None:
    """Refuses a copy or move onto guarded metadata. Its source could change between the check and the write."""
    for step in operations if isinstance(operations, list) else ():
        if (
            isinstance(step, dict)
            and step.get("op") in ("copy", "move")
            and _PROTECTED.fullmatch(str(step.get("path")))
        ):
            raise StatusError(
                403, "a copy or move onto all labels or annotations could forge an approval; write the values out"
            )


def propagation_policy(query: Query, content_type: str, body: bytes) -> str:
    """A DELETE's policy, or the empty string if it has none. As in Kubernetes, a body overrides the query."""
    if not body:
        if "orphanDependents" in query:
            return "Orphan" if first(query, "orphanDependents") == "true" else "Background"
        return policy_in({"propagationPolicy": first(query, "propagationPolicy") or None})
    try:
        options = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return _TAKES_MOST
    return policy_in(options) if content_type.partition(";")[0].strip() in ("", "application/json") else _TAKES_MOST


def policy_in(delete_options: Mapping[str, Any]) -> str:
    policy, orphan = delete_options.get("propagationPolicy"), delete_options.get("orphanDependents")
    if orphan is not None:
        return "Orphan" if orphan is True else "Background"
    if policy is None:
        return ""
    return str(policy) if policy in ("Orphan", "Background") else _TAKES_MOST
