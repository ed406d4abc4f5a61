"""What an archive tells of the workspace itself, whose Workspace was in the parent. No I/O."""

from contextlib import suppress

import msgspec

from proxy.api import kcp, records
from proxy.api.durations import timestamp
from proxy.api.objects import Resource
from routing.apierrors import excerpt
from vwgate.archive.kinds import LOGICAL_CLUSTERS, Doc
from vwgate.archive.layout import ArchiveIndex
from vwgate.archive.restoring.rewriting import Draft, draft_of, meta_of
from vwgate.archive.verification import VerifiedArchive

NO_CLUSTER = b'{"metadata":{"name":"cluster"}}'

_WORKSPACE = Resource(*kcp.TENANCY[1:], "workspaces", "Workspace")


def archived_cluster(archive: VerifiedArchive) -> bytes:
    own = (archive.content(entry) for entry in archive.entries if str(entry.resource) == LOGICAL_CLUSTERS)
    return next(own, NO_CLUSTER)


def workspace_draft(old: ArchiveIndex, name: str, type_name: str) -> Draft:
    path, _, type_name = type_name.rpartition(":")
    spec: Doc = {"type": {"name": type_name} | ({"path": path} if path else {})} if type_name else {}
    spec |= {"location": old.location} if old.location else {}
    meta = {"name": name, "labels": old.labels, "annotations": old.annotations, "managedFields": old.managed_fields}
    return draft_of(_WORKSPACE, msgspec.json.encode({"metadata": meta, "spec": spec}), {})


def lost_state(old: ArchiveIndex, logical_cluster: bytes, path: str, *, holds_follow: bool) -> list[str]:
    """A warning for a deletion and one for legal holds. An older index has neither, and the copy of the record has."""
    record, warnings = None, []
    with suppress(records.UnreadableRecordError):
        record = records.parse_record(meta_of(logical_cluster).annotations or {}, old.cluster)
    # Whoever restores the archiver's archive knows of the deletion.
    if old.series and (deleted := old.deleted_at or (record and record.deleted_at)):
        warnings.append(f"{old.path} had been deleted at {timestamp(deleted)}, and comes back living as {path}")
    reasons = [hold.reason for hold in old.legal_holds or (record.legal_holds if record else ())]
    if reasons and not holds_follow:
        warnings.append(
            f"{old.path} was under a legal hold ({', '.join(map(excerpt, reasons))}), which is not restored; "
            f"to set it again, run vwgate legal-hold set {path}"
        )
    return warnings
