"""Restoring a workspace and its descendants from their archives.

Workspaces may bind each other's APIs, so all of them get their APIs before any gets its content.
"""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from proxy.api import kcp
from proxy.client.backend import BackendError
from proxy.client.served_kinds import discover
from proxy.client.tasks import for_each
from routing.apierrors import excerpt
from routing.route import is_cluster
from vwgate.archive.kinds import EXPORTS
from vwgate.archive.layout import damaged
from vwgate.archive.restoring import workspace_opener as opener
from vwgate.archive.restoring.archive_tree import ArchiveTree
from vwgate.archive.restoring.archived_workspace import archived_cluster, lost_state, workspace_draft
from vwgate.archive.restoring.gates import ClusterGates
from vwgate.archive.restoring.object_restorer import ObjectRestorer
from vwgate.archive.restoring.ordering import Tier, by_tier
from vwgate.archive.restoring.restore_run import RestoreOutcome, RestoreRun, UnusableWorkspaceError
from vwgate.archive.restoring.rewriting import Draft, draft_of, export_of, meta_of, text_at
from vwgate.archive.restoring.selection import ArchivePart, needed_by
from vwgate.archive.restoring.workspace_opener import OpenWorkspace
from vwgate.archive.store.catalog import belong_together
from vwgate.archive.verification import Entry, VerifiedArchive
from vwgate.errors import UserError

_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_WORKSPACES_AT_ONCE = 8


class RestoreTarget(NamedTuple):
    """Where a restore puts the top workspace, and what it may do there."""

    path: str  # or root, or the name of a cluster that exists
    type: str | None = None  # in place of the archived one
    existing: bool = False  # whether it may be a workspace that no restore of this cluster made
    overwrite: bool = False
    top_only: bool = False  # whether those two leave out its descendants
    part: ArchivePart = ArchivePart()
    holds_follow: bool = False  # whether the caller sets the legal holds again
    ask: Callable[[str], None] | None = None  # raises unless the user agrees to fill another tenant's workspace

    def check(self) -> None:
        if not (is_cluster(self.path) and _NAME.fullmatch(self.path.rpartition(":")[2])):
            raise UserError(
                f"--into {excerpt(self.path)} is no path for a new workspace; give one such as root:org:team"
            )
        if self.type is not None and not is_cluster(self.type):
            raise UserError(f"--type {excerpt(self.type)} is no WorkspaceType; give one such as root:universal")
        if not (self.part.is_whole or self.existing):
            raise UserError("-n, --only and -l restore into a living workspace; pass --existing too")


class _Started(NamedTuple):
    restorer: ObjectRestorer
    tiers: dict[Tier, list[Entry]]
    gates: ClusterGates | None


async def restore_tree(run: RestoreRun, tree: ArchiveTree, target: RestoreTarget) -> str:
    """Returns the top workspace's cluster, which a new one lacks in a dry run."""
    try:
        return await _TreeRestorer(run, target).restore(tree)
    except msgspec.DecodeError as error:
        raise damaged(f"the archive has an object that no server would take ({error})") from None


class _TreeRestorer:
    def __init__(self, run: RestoreRun, target: RestoreTarget) -> None:
        self._run = run
        self._target = target
        self._old_clusters: dict[str, str] = {}  # of the tree, by their old paths and names
        self._exporting: set[str] = set()  # those whose APIExports are in place
        self._children: defaultdict[int, list[Callable[[], Awaitable[None]]]] = defaultdict(list)  # to start, by rank
        self._started: list[_Started] = []

    async def restore(self, tree: ArchiveTree) -> str:
        run, path = self._run, self._target.path
        # A descendant's old path follows from the top's, since its own is its tenant's to edit.
        for (old, archive), (new, _) in zip(tree.walk(tree.archive.described.path), tree.walk(path), strict=True):
            names = {old, archive.described.cluster} - {kcp.ROOT}
            run.moved |= dict.fromkeys(names, new)
            self._old_clusters |= dict.fromkeys(names, archive.described.cluster)
        top = await self._open_top(tree.archive)
        chosen = await self._choose(tree.archive, top)
        below = sum(len(archive.entries) for _, archive in tree.walk(path)) - len(tree.archive.entries)
        run.progress.begin(f"Restoring {path}", len(chosen) + below)
        await self._start(tree, top, chosen)
        while self._children:
            await for_each(self._children.pop(min(self._children)), lambda start: start(), _WORKSPACES_AT_ONCE)
        for tier in (Tier.BINDINGS, Tier.CONTENT):
            for restorer, tiers, _ in self._started:
                await restorer.create(tiers[tier])
        for restorer, tiers, gates in reversed(self._started):
            await restorer.link_owners(last=False)
            for tier in (Tier.QUOTAS, Tier.WEBHOOKS, Tier.POLICIES):
                await restorer.create(tiers[tier])
            await restorer.link_owners(last=True)
            if gates:
                await gates.set_last(dry_run=run.dry_run)
        return top.cluster

    async def _open_top(self, archive: VerifiedArchive) -> OpenWorkspace:
        path, old = self._target.path, archive.described
        parent, _, name = path.rpartition(":")
        wanted = workspace_draft(old, name, self._target.type or old.type)
        try:
            top = await self._open(parent, path, wanted, archive, is_top=True)
        except BackendError as error:
            if error.is_temporary:
                raise
            if not (parent and self._target.part.is_whole):
                raise UnusableWorkspaceError(f"cannot use {path} ({error}); check its path and your rights") from None
            raise UnusableWorkspaceError(
                f"cannot create {path} ({error}); check that {parent} exists and that you may create "
                "workspaces of this type in it, or choose another with --type"
            ) from None
        if top.is_new and not (old.confirmed or self._target.type):
            self._run.warn(f"{path} gets the type {old.type}, which its tenant could have edited; --type sets another")
        return top

    async def _choose(self, archive: VerifiedArchive, top: OpenWorkspace) -> list[Entry]:
        part = self._target.part
        with suppress(UserError):
            return part.of(archive)
        # Only the server knows the short names of bound APIs.
        return part.of(archive, (await discover(self._run.backend, kcp.prefix_of(top.cluster))).resources)

    async def _start(self, tree: ArchiveTree, workspace: OpenWorkspace, chosen: list[Entry]) -> None:
        """Restores what content and children depend on, and queues the children."""
        run, target, archive, old = self._run, self._target, tree.archive, tree.archive.described
        if old.cluster != kcp.ROOT:
            run.moved[old.cluster] = workspace.cluster or workspace.path
        overwrite = target.overwrite and (workspace.path == target.path or not target.top_only)
        restorer = ObjectRestorer(run, archive, workspace, overwrite=overwrite, by_kind=bool(target.part.only))
        await restorer.find_bindings()
        if not target.part.is_whole:
            restorer.only_needed = {*needed_by(chosen, archive)}
            chosen = [*chosen, *restorer.only_needed]
        elif workspace.cluster != old.cluster:
            for text in lost_state(old, archived_cluster(archive), workspace.path, holds_follow=target.holds_follow):
                run.warn(text)
        tiers, gates = by_tier(chosen, _identity_secrets(archive), archive.children), None
        if not workspace.is_new:
            await restorer.find_owners([one for tier in Tier if tier is not Tier.CHILDREN for one in tiers[tier]])
        for entry in tiers[Tier.CLUSTER][:1]:
            restorer.found(entry, meta_of(workspace.logical_cluster))
            inherits = workspace.path == target.path != old.path  # from a parent that it did not have
            gates = ClusterGates(restorer, entry, archive.content(entry), overwrite=overwrite, inherits=inherits)
            if not run.dry_run:
                await gates.set_first()
        self._started.append(_Started(restorer, tiers, gates))
        for tier in (Tier.NAMESPACES, Tier.IDENTITIES, Tier.SCHEMAS, Tier.EXPORTS):
            await restorer.create(tiers[tier])
        self._exporting.add(old.cluster)
        bindings = tiers[Tier.BINDINGS]
        tiers[Tier.BINDINGS] = [entry for entry in bindings if self._is_to_come(export_of(archive.content(entry))[0])]
        await restorer.create([entry for entry in bindings if entry not in tiers[Tier.BINDINGS]])
        for tier in (Tier.ROLES, Tier.GRANTS, Tier.TYPES):
            await restorer.create(tiers[tier])
        for entry in tiers[Tier.CHILDREN]:
            rank = run.rank.get(archive.children[entry.name], 0)
            self._children[rank].append(partial(self._start_child, restorer, tree, entry))

    def _is_to_come(self, provider: str) -> bool:
        return provider in self._old_clusters and self._old_clusters[provider] not in self._exporting

    async def _start_child(self, parent: ObjectRestorer, tree: ArchiveTree, entry: Entry) -> None:
        run, above = self._run, parent.workspace
        cluster, path = tree.archive.children[entry.name], f"{above.path}:{entry.name}"
        if tree.children is None:
            parent.report(entry, RestoreOutcome.SKIPPED, f"it is a child, with the cluster {cluster}; pass --recursive")
            return
        if entry.name not in tree.children:
            return
        if (child := tree.children[entry.name]) is None:
            parent.report(entry, RestoreOutcome.REFUSED, f"the store has no complete archive of its cluster {cluster}")
            return
        own, of_child = tree.archive.stored.manifest, child.archive.stored.manifest
        with parent.refusals(entry):
            wanted = draft_of(entry.resource, tree.archive.content(entry), run.moved)
            try:
                opened = await self._open(above.cluster, path, wanted, child.archive, is_top=False)
                if not (belong_together(own, of_child) or (own.in_run and of_child.in_run)):
                    run.warn(f"{path} was not archived with its parent; using {child.archive.stored.url}")
                await self._start(child, opened, child.archive.entries)
            except UnusableWorkspaceError as error:
                parent.report(entry, RestoreOutcome.REFUSED, str(error))
                return
            if opened.own:
                parent.found(entry, meta_of(opened.own))
            if entry.owners and not run.dry_run:
                parent.link_later(entry, entry.name)
            new = RestoreOutcome.WOULD_CREATE if run.dry_run else RestoreOutcome.CREATED
            parent.report(entry, new if opened.is_new else RestoreOutcome.UNCHANGED)

    async def _open(
        self, parent: str, path: str, wanted: Draft, archive: VerifiedArchive, *, is_top: bool
    ) -> OpenWorkspace:
        """Creates the Workspace unless it is there, and waits until it can be used."""
        run, target, old = self._run, self._target, archive.described
        if not (parent or is_top):
            return OpenWorkspace(path)
        found = await opener.find_workspace_at(run, parent, path, old.cluster, existing=target.existing)
        if found is None and not target.part.is_whole:
            raise UnusableWorkspaceError(f"{path} does not exist; check its path, or restore the whole workspace")
        if found is None:
            found = await opener.create_workspace(run, parent, path, wanted, archive, is_top=is_top)
        elif not await opener.is_earlier_restore(run.backend, found, archive):
            if not target.existing or (target.top_only and not is_top):
                raise UnusableWorkspaceError(
                    f"{path} exists, and is no earlier restore of this workspace; choose another path, "
                    "or pass --existing to add what it lacks"
                )
            if found.cluster != old.cluster:
                run.warn(
                    f"the archive is of {old.path} (cluster {old.cluster}), and {path} is another workspace (cluster "
                    f"{found.cluster}), whose users will be able to read what is restored there, Secrets included"
                )
                if target.ask and not run.dry_run:
                    target.ask(f"Restore into {path} all the same?")
        await opener.finish_workspace(run, parent, found, wanted)
        return found


def _identity_secrets(archive: VerifiedArchive) -> set[tuple[str, str]]:
    exports = (archive.content(entry) for entry in archive.entries if str(entry.resource) == EXPORTS)
    reference = ("spec", "identity", "secretRef")
    return {(text_at(raw, *reference, "namespace"), text_at(raw, *reference, "name")) for raw in exports}
