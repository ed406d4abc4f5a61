"""Giving an object's fields back to their managers, on which server-side apply and Helm rely. No I/O.

A write takes every field that it sets, whatever managedFields it carries. So the managers need a later write that
changes nothing else, unless the first write could go by the one name that the archive has.
"""

from collections.abc import Mapping, Sequence

import msgspec

from vwgate.archive.raw_json import same_json

OWN_MANAGER = "vwgate-restore"  # an object that still has it is one that a restore has not finished
# The server reads an apply as YAML, takes a null for "unset", and rewrites kubectl's annotation.
_NOT_APPLIED = (b"null", b"\\ud", b"\\uD", b"last-applied-configuration")


class FieldManager(msgspec.Struct, rename="camel", omit_defaults=True):
    manager: str = ""
    operation: str = ""
    subresource: str = ""
    api_version: str = ""
    time: str | None = None
    fields_type: str = ""
    fields_v1: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"{}"))

    @property
    def key(self) -> tuple[str, str, str, str]:
        """What the server tells managers apart by."""
        return self.manager, self.operation, self.subresource, self.api_version * (self.operation != "Apply")


def writer_name(archived: Sequence[FieldManager], subresource: str = "") -> str:
    """The fieldManager for a write of the whole object, or of its status."""
    match [one for one in archived if one.subresource == subresource]:
        case [only] if only.operation == "Update" and only.manager:
            return only.manager
    return OWN_MANAGER


def applier_name(archived: Sequence[FieldManager], body: bytes) -> str:
    """The one manager that applied the object, if applying this body as that manager stores it as a POST would."""
    match [one for one in archived if not one.subresource]:
        case [only] if only.operation == "Apply" and body.isascii() and not any(text in body for text in _NOT_APPLIED):
            return only.manager
    return ""


def is_unfinished(live: Sequence[FieldManager]) -> bool:
    return any(one.manager == OWN_MANAGER for one in live)


def managers_to_write(
    archived: Sequence[FieldManager], live: Sequence[FieldManager], owners: Mapping[str, str]
) -> list[FieldManager] | None:
    """None if the live ones are right. Whoever else has written to the object keeps their fields.

    `owners` has the new UIDs of its owners by their old ones, since an owner reference is managed by its UID.
    """
    wanted = {one.key: one for one in live if one.manager != OWN_MANAGER}
    for one in archived:
        fields = bytes(one.fields_v1)
        for old, new in owners.items():
            fields = fields.replace(_uid_key(old), _uid_key(new))
        wanted[one.key] = msgspec.structs.replace(one, fields_v1=msgspec.Raw(fields))
    if len(live) == len(wanted) and all(
        one.key in wanted and same_json(bytes(one.fields_v1), bytes(wanted[one.key].fields_v1)) for one in live
    ):
        return None
    return [*wanted.values()]


def _uid_key(uid: str) -> bytes:
    return msgspec.json.encode(f'k:{{"uid":"{uid}"}}')
