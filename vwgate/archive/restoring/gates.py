"""Giving a LogicalCluster its archived labels and annotations, among them kcp's required groups and object limit."""

from proxy.api import kcp
from proxy.client.backend import BackendError
from vwgate.archive.kinds import Doc
from vwgate.archive.restoring.object_restorer import ObjectRestorer
from vwgate.archive.restoring.object_writes import OUTAGE
from vwgate.archive.restoring.restore_run import RestoreOutcome, UnusableWorkspaceError
from vwgate.archive.restoring.rewriting import StoredMeta, draft_of, meta_of
from vwgate.archive.restoring.tenant_access import OBJECT_LIMIT, REQUIRED_GROUPS
from vwgate.archive.verification import Entry


def cluster_patch(wanted: StoredMeta, live: StoredMeta, *, replace: bool, inherits: bool) -> Doc:
    """It adds what the live one lacks. Unless it `inherits`, a gate that kcp copied from the parent goes."""
    patch: Doc = {}
    for field in ("labels", "annotations"):
        archived, own = getattr(wanted, field) or {}, getattr(live, field) or {}
        changed = {k: v for k, v in archived.items() if k not in own or (replace and own[k] != v)}
        if not inherits and REQUIRED_GROUPS in own.keys() - archived.keys():
            changed[REQUIRED_GROUPS] = None
        patch |= {field: changed} if changed else {}
    return patch


class ClusterGates:
    def __init__(self, restorer: ObjectRestorer, entry: Entry, raw: bytes, *, overwrite: bool, inherits: bool) -> None:
        self._restorer, self._entry = restorer, entry
        self._wanted = draft_of(entry.resource, raw, {}).meta
        self._replace = overwrite or restorer.workspace.is_new
        self._inherits = inherits or not restorer.workspace.is_new
        self._before = restorer.workspace.logical_cluster

    async def set_first(self) -> None:
        """All but the object limit, which could refuse objects that were admitted once already."""
        annotations = {key: value for key, value in (self._wanted.annotations or {}).items() if key != OBJECT_LIMIT}
        try:
            await self._write(StoredMeta("", labels=self._wanted.labels, annotations=annotations))
        except BackendError as error:
            if error.code in OUTAGE:
                raise
            groups = (meta_of(self._before).annotations or {}).get(REQUIRED_GROUPS)
            if annotations.get(REQUIRED_GROUPS, groups) != groups:
                raise UnusableWorkspaceError(
                    f"cannot set {REQUIRED_GROUPS} on the LogicalCluster of {self._restorer.workspace.path} ({error}), "
                    "so its roles and objects stay out; run this again as a user who may"
                ) from None

    async def set_last(self, *, dry_run: bool) -> None:
        restorer, entry, before = self._restorer, self._entry, meta_of(self._before)
        with restorer.refusals(entry, "its labels and annotations: "):
            if not dry_run:
                await self._write(self._wanted)
            written = _keys(self._patch(self._wanted, before))
            differing = _keys(cluster_patch(self._wanted, before, replace=True, inherits=True))
            if kept := [key for key in differing if key not in written]:
                restorer.report(entry, RestoreOutcome.DIFFERENT, f"it keeps its own {', '.join(kept)}")
            elif written and restorer.workspace.is_new:
                restorer.report(entry, RestoreOutcome.WOULD_CREATE if dry_run else RestoreOutcome.CREATED)
            elif written:
                outcome = RestoreOutcome.WOULD_OVERWRITE if dry_run else RestoreOutcome.OVERWRITTEN
                restorer.report(entry, outcome, ", ".join(written))
            else:
                restorer.report(entry, RestoreOutcome.SKIPPED, "the server makes it")

    def _patch(self, wanted: StoredMeta, live: StoredMeta) -> Doc:
        return cluster_patch(wanted, live, replace=self._replace, inherits=self._inherits)

    async def _write(self, wanted: StoredMeta) -> None:
        target = kcp.cluster_path(self._restorer.workspace.cluster)
        await self._restorer.writes.edit_metadata(target, None, lambda live: self._patch(wanted, live))


def _keys(patch: Doc) -> list[str]:
    return [key for pairs in patch.values() for key in pairs]
