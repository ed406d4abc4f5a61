"""What a request's body means for the guards. Where a body cannot be read for sure, the careful answer is given."""

import re
from enum import Enum, auto
from typing import Any

import msgspec

from authz.patches import APPLY, JSON_PATCH, MERGE
from routing.apierrors import StatusError
from routing.targets import Query, first

_MARK = b"vwgate"
_PROTOBUF = "application/vnd.kubernetes.protobuf"
_YAML_SPELLING = re.compile(rb"[\\!\x00]")  # an escape, a tag or UTF-16 could spell the mark another way
_PROTECTED = re.compile(r"(?:/metadata(?:/(?:labels|annotations)(?:/vwgate.*)?)?)?", re.DOTALL)


class Reach(Enum):
    NONE = auto()  # it can neither write a guard or a record, nor remove a guard
    LABELS = auto()  # it could remove a guard or add an owner, if the object has a guard
    MARKS = auto()  # it could write one of the gateway's labels or annotations


def reach_of(verb: str, content_type: str, body: bytes) -> Reach:
    media_type = content_type.partition(";")[0].strip().lower() or "application/json"
    whole = Reach.NONE if verb == "create" else Reach.LABELS
    if media_type == _PROTOBUF:  # its strings are plain bytes
        return Reach.MARKS if _MARK in body else whole
    try:
        document = msgspec.json.decode(body, type=Any)
    except (ValueError, RecursionError):
        plain_yaml = media_type in (APPLY, "application/yaml") and not _YAML_SPELLING.search(body)
        return whole if plain_yaml and _MARK not in body else Reach.MARKS
    if media_type == JSON_PATCH:
        _refuse_indirection(document)
    # An escape could spell the mark, and Go merges repeated keys where this decoder keeps only the last.
    if _MARK in body or re.search(rb"\\u00[67]", body):
        return Reach.MARKS
    only_adds = media_type == MERGE and not re.search(rb'"(?:labels|ownerReferences)"|"metadata"\s*:\s*null', body)
    return Reach.NONE if only_adds and isinstance(document, dict) and b"\\u" not in body else whole


def _refuse_indirection(operations: Any) -> None:
    """What a copy writes depends on the object, which could change between the check and the write."""
    for step in operations if isinstance(operations, list) else ():
        if (
            isinstance(step, dict)
            and step.get("op") in ("copy", "move")
            and _PROTECTED.fullmatch(str(step.get("path")))
        ):
            raise StatusError(
                403, "a copy or move onto all labels or annotations could forge an approval; write the values out"
            )


def orphans(query: Query, content_type: str, body: bytes) -> bool:
    """Whether a DELETE leaves its target's dependents. As in Kubernetes, a body overrides the query."""
    if not body:
        if "orphanDependents" in query:
            return first(query, "orphanDependents") == "true"
        return first(query, "propagationPolicy") == "Orphan"
    try:
        options = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return False
    is_json = content_type.partition(";")[0].strip() in ("", "application/json")
    return is_json and options_orphan(options)


def options_orphan(delete_options: dict[str, Any]) -> bool:
    return delete_options.get("propagationPolicy") == "Orphan" or delete_options.get("orphanDependents") is True
