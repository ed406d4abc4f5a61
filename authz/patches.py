"""A caller's write to a status subresource, and the object that it would produce."""

import copy
from dataclasses import dataclass
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from authz.documents import MAX_BODY, bounded, from_json, from_yaml
from routing.apierrors import StatusError, excerpt

MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY = "application/apply-patch+yaml"
MAX_OPERATIONS = 10_000

_DECODERS = {
    "patch": {MERGE: from_json, JSON_PATCH: from_json, APPLY: from_yaml},
    "update": {"application/json": from_json, "application/yaml": from_yaml},
}
_TYPE = {"apiVersion": "core.kcp.io/v1alpha1", "kind": "LogicalCluster"}


@dataclass(frozen=True)
class Write:
    media_type: str
    document: Any

    def result(self, current: dict[str, Any]) -> dict[str, Any]:
        if self.media_type == JSON_PATCH:
            produced = _json_patch(current, self.document)
        elif self.media_type in (MERGE, APPLY):  # all lists in the status are atomic, so an apply works like a merge
            produced = merge_patch(current, self.document)
        else:
            produced = self.document
        if not isinstance(produced, dict) or not isinstance(produced.get("metadata") or {}, dict):
            raise StatusError(400, "the write does not produce a LogicalCluster; check the body")
        return produced

    @property
    def names_version(self) -> bool:
        """Whether the caller asked for the write to fail if the object has changed."""
        if self.media_type == JSON_PATCH:
            return any(step["path"] in ("", "/metadata", "/metadata/resourceVersion") for step in self.document)
        metadata = self.document.get("metadata")
        return isinstance(metadata, dict) and bool(metadata.get("resourceVersion"))


def parse_write(verb: str, content_type: str, body: bytes) -> Write:
    media_type = content_type.partition(";")[0].strip().lower() or "application/json"
    decode = _DECODERS[verb].get(media_type)
    if decode is None:
        raise StatusError(
            415,
            f"{excerpt(media_type)} is not supported here; send {' or '.join(_DECODERS[verb])} "
            "(with kubectl patch, pass --type=merge or --type=json)",
        )
    document = decode(body)
    if media_type == JSON_PATCH:
        _check_operations(document)
    elif not isinstance(document, dict):
        raise StatusError(400, "the body must be an object")
    elif media_type != MERGE:
        # Typed clients leave apiVersion and kind out of a PUT.
        stated = {key: document.get(key) or (value if verb == "update" else None) for key, value in _TYPE.items()}
        if stated != _TYPE:
            raise StatusError(400, "the body must have apiVersion core.kcp.io/v1alpha1 and kind LogicalCluster")
    return Write(media_type, document)


def merge_patch(target: Any, patch: Any) -> Any:
    """Applies a JSON merge patch (RFC 7386), without changing `target`."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def _check_operations(document: Any) -> None:
    if isinstance(document, list) and len(document) > MAX_OPERATIONS:
        raise StatusError(413, f"a JSON patch may have {MAX_OPERATIONS} operations; send fewer")
    if not isinstance(document, list) or not all(
        isinstance(step, dict) and isinstance(step.get("op"), str) and isinstance(step.get("path"), str)
        for step in document
    ):
        raise StatusError(400, 'a JSON patch must be a list of objects, each with an "op" and a "path"')


def _json_patch(current: dict[str, Any], operations: list[dict[str, Any]]) -> Any:
    document, copied = copy.deepcopy(current), 0
    for number, step in enumerate(copy.deepcopy(operations)):
        try:
            if step["op"] == "copy":  # each copy can double the document's size, so their total is limited
                copied += len(msgspec.json.encode(jsonpointer.resolve_pointer(document, step["from"])))
                if copied > MAX_BODY // 16:
                    raise StatusError(413, "the JSON patch copies too much; send the values instead")
            document = jsonpatch.apply_patch(document, [step], in_place=True)
        except (
            jsonpatch.JsonPatchException,
            jsonpointer.JsonPointerException,
            LookupError,  # jsonpatch raises built-in errors for operands of the wrong type
            TypeError,
            ValueError,
            AttributeError,
            RecursionError,
        ):
            raise StatusError(
                422,
                f"operation {number} of the JSON patch ({excerpt(step['op'])} at {excerpt(step['path'])}) "
                "does not apply; read the object again and rebuild the patch",
            ) from None
    return bounded(document)
