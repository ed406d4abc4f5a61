"""`restore --all`: every workspace of a run, under its old path, with its legal holds."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import msgspec

from proxy.api import kcp
from proxy.api.durations import timestamp
from proxy.api.tenancy import RESTORED_ANNOTATION
from proxy.client import pager
from proxy.client.retry import with_retries
from routing.apierrors import StatusError, excerpt
from routing.operations import Operation
from vwgate.archive.encryption import PrivateKeys
from vwgate.archive.kinds import EXPORTS, WORKSPACE_TYPES
from vwgate.archive.layout import is_within
from vwgate.archive.progress import ProgressBar
from vwgate.archive.restoring.archive_tree import ArchiveTree
from vwgate.archive.restoring.restore import RestoreTarget, restore_tree
from vwgate.archive.restoring.restore_run import RestoreRun, UnusableWorkspaceError
from vwgate.archive.restoring.rewriting import text_at
from vwgate.archive.runs.restore_order import needs_of, ranks
from vwgate.archive.spool import Spool
from vwgate.archive.store.catalog import stored_at
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.run_catalog import BackupRun, RunEntry, last_run
from vwgate.archive.verification import VerifiedArchive, verify
from vwgate.errors import UserError
from vwgate.ops.bin_requests import send
from vwgate.ops.session import Session

_IDENTITY = ("status", "identityHash")


@dataclass
class Rebuild:
    """Call `verify`, and then `restore`."""

    catalogue: BackupRun
    deleted: dict[str, RunEntry] = field(default_factory=dict)  # by cluster
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)  # a path for each legal hold that was set again
    _trees: dict[str, ArchiveTree] = field(default_factory=dict)  # by cluster, each after its parent
    _tops: list[RunEntry] = field(default_factory=list)

    @classmethod
    async def of(cls, folder: Folder, at: datetime | None) -> "Rebuild":
        """A run of some types has neither root nor the providers, so one of everything is taken if there is one."""
        latest = await last_run(folder, at)
        if latest is None:
            advice = "give a later --at" if at and await last_run(folder) else "give the --to of `vwgate backup --all`"
            raise UserError(f"{folder.url} has no run{f' from before {timestamp(at)}' if at else ''}; {advice}")
        whole = (await last_run(folder, at, types=[]) if latest.types else None) or latest
        newer = f"a run of {', '.join(latest.types)} is newer; restore those workspaces with --workspace afterwards"
        return cls(whole, warnings=[newer] * (whole is not latest) + [f"that run: {error}" for error in whole.errors])

    async def verify(self, folder: Folder, identities: PrivateKeys, spool: Spool, progress: ProgressBar) -> None:
        """One archive that is damaged costs its workspace and those below it, and no other."""
        entries = {entry.cluster: entry for entry in self.catalogue.workspaces}
        progress.begin("Verifying", len(entries))
        for entry in sorted(entries.values(), key=lambda entry: (entry.path.count(":"), entry.path)):
            parent, above = entries.get(entry.parent), self._trees.get(entry.parent)
            name = entry.path.rpartition(":")[2]
            is_child = above is not None and above.archive.children.get(name) == entry.cluster
            progress.advance()
            # Its parent's archive has no such Workspace, and is not too old to have one.
            if (
                entry.deleted_at
                or entry.parent in self.deleted
                or (parent and above and not (is_child or parent.error))
            ):
                self.deleted[entry.cluster] = entry
                continue
            try:
                if parent and not above:
                    raise UserError("its parent cannot be restored")
                tree = self._trees[entry.cluster] = ArchiveTree(
                    await self._verified(entry, folder, identities, spool), {}
                )
            except UserError as error:
                if entry.cluster == kcp.ROOT:
                    raise
                self.failures.append(f"{entry.path}: {error}")
                continue
            if is_child and above and above.children is not None:
                above.children[name] = tree
            else:
                self._tops.append(entry)
        for cluster, tree in self._trees.items():
            for name in (name for name, child in tree.archive.children.items() if child not in entries):
                self.warnings.append(f"{entries[cluster].path}:{name} is not in the run, so it stays out")

    async def _verified(
        self, entry: RunEntry, folder: Folder, identities: PrivateKeys, spool: Spool
    ) -> VerifiedArchive:
        if not is_within(entry.path, kcp.ROOT):
            raise UserError(f"it has no path below root; restore it with --workspace {entry.cluster} and --into")
        if not entry.archive:
            raise UserError(f"no run could archive it: {entry.error}")
        archive = await verify(await stored_at(folder, entry.archive), identities, spool)
        if archive.described.cluster != entry.cluster:
            raise UserError(f"{archive.stored.url} is of another cluster; the store was altered")
        if entry.error:
            since = timestamp(entry.checked_at or archive.described.started_at)
            self.warnings.append(f"{entry.path} failed in that run, and comes back as it was at {since}")
        return archive

    async def restore(self, run: RestoreRun, session: Session, *, existing: bool) -> None:
        is_new = await self._check_root(run, existing=existing)
        run.moved |= await self._new_identities(run)
        types = {
            (cluster, entry.name): needs_of(tree.archive.content(entry), cluster)
            for cluster, tree in self._trees.items()
            for entry in tree.archive.entries
            if str(entry.resource) == WORKSPACE_TYPES
        }
        run.rank = ranks([entry for entry in self.catalogue.workspaces if entry.cluster in self._trees], types)
        for top in sorted(self._tops, key=lambda entry: run.rank[entry.cluster]):
            is_root = top.cluster == kcp.ROOT
            # What kcp has put in a new root gives way to the archive, as the annotations of its own types must.
            target = RestoreTarget(
                top.path,
                top.type or None,
                existing=existing or is_root,
                overwrite=is_root and is_new,
                top_only=not existing,
                holds_follow=True,
            )
            try:
                await restore_tree(run, self._trees[top.cluster], target)
            except UnusableWorkspaceError as error:
                self.failures.append(f"{top.path}: {error}")
        await self._set_legal_holds(run, session)

    async def _check_root(self, run: RestoreRun, *, existing: bool) -> bool:
        """Whether root has no workspaces yet. A wrong --context must not pour one kcp's RBAC into another."""
        if kcp.ROOT not in self._trees:
            return False
        listed = await with_retries(
            partial(pager.items, run.backend, kcp.tenancy_path(kcp.ROOT, "workspaces"), kcp.Object)
        )
        known = {entry.cluster for entry in self.catalogue.workspaces}
        others = [one.metadata.name for one in listed if one.metadata.annotations.get(RESTORED_ANNOTATION) not in known]
        if others and not existing:
            raise UserError(
                f"this kcp is not new: it has root:{others[0]}, which no restore of this run made; check --context. "
                "To add what it lacks, pass --existing, or restore one workspace with --workspace"
            )
        return not (listed or existing)

    async def _new_identities(self, run: RestoreRun) -> dict[str, str]:
        """A new kcp gives its own APIExports new identities, and each permission claim on them names the old ones."""
        archive = self._trees[kcp.ROOT].archive if kcp.ROOT in self._trees else None
        exports = [entry for entry in archive.entries if str(entry.resource) == EXPORTS] if archive else []
        if not (archive and exports):
            return {}
        path = kcp.prefix_of(kcp.ROOT) + exports[0].resource.path("")
        listed = map(bytes, await with_retries(partial(pager.items, run.backend, path, msgspec.Raw)))
        new = {text_at(raw, "metadata", "name"): text_at(raw, *_IDENTITY) for raw in listed}
        old = {entry.name: text_at(archive.content(entry), *_IDENTITY) for entry in exports}
        return {old[name]: new[name] for name in old if old[name] and new.get(name)}

    async def _set_legal_holds(self, run: RestoreRun, session: Session) -> None:
        """Last, since a hold may freeze its workspace."""
        for entry in self.catalogue.workspaces:
            tree, cluster = self._trees.get(entry.cluster), run.moved.get(entry.cluster, entry.path)
            if not (tree and (run.dry_run or kcp.is_name(cluster))) or cluster == entry.cluster:
                continue  # it was not restored, or is the living original, whose holds may have been cleared since
            for hold in tree.archive.described.legal_holds:
                try:
                    if not run.dry_run:
                        await send(session, Operation.SET_LEGAL_HOLD, cluster, reason=hold.reason, freeze=hold.freeze)
                except (UserError, StatusError) as error:
                    self.failures.append(f"{entry.path}: its legal hold {excerpt(hold.reason)} is not set: {error}")
                else:
                    self.held.append(entry.path)
