"""Two states of one object as `kubectl diff` shows them. No I/O."""

import difflib
from typing import Any

import yaml
from msgspec.structs import replace

from proxy.api.decoding import MAX_DEPTH, decode, prune
from vwgate.archive.kinds import Doc
from vwgate.archive.restoring.rewriting import Draft
from vwgate.errors import printable


class _BlockDumper(yaml.SafeDumper):
    """Writes a text of several lines as those lines, so that a change shows as one of them."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def comparable(draft: Draft) -> bytes:
    """Owners are known by their names, since a restored one has a new UID."""
    owners = [{key: value for key, value in one.items() if key != "uid"} for one in draft.meta.owner_references or ()]
    fields = {name: value for name, value in draft.fields.items() if (name, value) != ("status", b"{}")}
    meta = replace(draft.meta, uid="", resource_version="", managed_fields=None, owner_references=owners or None)
    return Draft(meta, fields).whole()


def unified_diff(name: str, before: bytes | None, after: bytes | None, *, is_secret: bool) -> str:
    old, new = (decode(prune(raw or b"{}"), Doc) for raw in (before, after))
    if is_secret:
        _mask(old, new)
    names = f"archive/{name}", f"live/{name}"
    lines = [*difflib.unified_diff(_yaml(old), _yaml(new), *names, lineterm="")]
    unseen = [f"# They differ only more than {MAX_DEPTH} levels deep."]
    return "\n".join(map(printable, [f"diff -u -N {' '.join(names)}", *(lines or unseen)]))


def _yaml(document: Doc) -> list[str]:
    text = yaml.dump(document, Dumper=_BlockDumper, allow_unicode=True, width=2**30) if document else ""
    return text.split("\n")[:-1]


def _mask(old: Doc, new: Doc) -> None:
    """kubectl, and tools like it, keep a copy of the whole Secret in an annotation."""
    pairs = [secret.get("metadata", {}).get("annotations", {}) for secret in (old, new)]
    copies = {key for one in pairs for key, value in one.items() if "{" in value}
    _mask_keys(*pairs, keys=copies)
    for field in ("data", "stringData"):
        one, other = (secret.get(field) or {} for secret in (old, new))
        _mask_keys(one, other, keys={*one, *other})


def _mask_keys(*pair: dict[str, Any], keys: set[str]) -> None:
    for key in keys:
        changed = all(key in side for side in pair) and pair[0][key] != pair[1][key]
        for side, when in zip(pair, (" (before)", " (after)"), strict=True):
            if key in side:
                side[key] = "***" + when * changed
