"""Creating a workspace and its descendants from their archives.

Workspaces may bind each other's APIs, so all of them get their APIs before any gets its content.
"""

import re
from functools import partial
from typing import NamedTuple

import msgspec

from proxy.api import kcp
from proxy.client.backend import BackendError
from routing.apierrors import excerpt
from routing.route import is_cluster
from vwgate.archive.archive_tree import ArchiveTree
from vwgate.archive.catalog import belong_together
from vwgate.archive.kinds import EXPORTS, Doc
from vwgate.archive.object_restorer import ObjectRestorer, RestoreOutcome, RestoreRun
from vwgate.archive.ordering import Tier, by_tier
from vwgate.archive.retries import poll, with_retries
from vwgate.archive.rewriting import RESTORED_ANNOTATION, Draft, draft_of, export_of, text_at
from vwgate.archive.verification import ArchivedMeta, Entry, VerifiedArchive
from vwgate.errors import UserError

_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


class UnusableWorkspaceError(UserError):
    """The workspace to fill cannot be created, or is not one that may be filled."""


class RestoreTarget(NamedTuple):
    """Where a restore puts the top workspace."""

    parent: str
    name: str
    type: str | None  # in place of the archived one
    existing: bool  # whether it may be a workspace that no restore of this cluster made


def parse_placement(into: str, type_name: str | None, *, existing: bool) -> RestoreTarget:
    parent, _, name = into.removeprefix(":").rpartition(":")
    if not (is_cluster(parent) and _NAME.fullmatch(name)):
        raise UserError(f"--into {excerpt(into)} is no path for a new workspace; give one such as root:org:team")
    if type_name is not None and not is_cluster(type_name):
        raise UserError(f"--type {excerpt(type_name)} is no WorkspaceType; give one such as root:universal")
    return RestoreTarget(parent, name, type_name, existing)


class _Opened(NamedTuple):
    cluster: str
    uid: str
    is_new: bool


class Restorer:
    def __init__(self, run: RestoreRun, tree: ArchiveTree, placement: RestoreTarget) -> None:
        self._run = run
        self._tree = tree
        self._placement = placement
        self._unopened: set[str] = (
            set()
        )  # old paths and cluster names of the workspaces whose exports are still to come
        self._started: list[tuple[ObjectRestorer, dict[Tier, list[Entry]]]] = []

    async def restore(self) -> None:
        run, tree, placement = self._run, self._tree, self._placement
        path = f"{placement.parent}:{placement.name}"
        members = [*tree.walk(path)]
        for new_path, archive in reversed(members):  # a descendant cannot take over an ancestor's old path
            run.moved |= dict.fromkeys((archive.stored.manifest.path, archive.stored.manifest.cluster), new_path)
        run.moved.pop("", None)
        self._unopened = {*run.moved}
        run.progress.begin(f"Restoring {path}", sum(len(archive.entries) for _, archive in members))
        top = _top_workspace(placement, tree.archive.stored.manifest.type)
        try:
            opened = await self._open(placement.parent, path, top, tree.archive, is_top=True)
        except BackendError as error:
            if error.is_temporary:
                raise
            raise UnusableWorkspaceError(
                f"cannot create {path} ({error}); check that {placement.parent} exists and that you may create "
                "workspaces of this type in it, or choose another with --type"
            ) from None
        await self._start(tree, path, opened)
        for tier in (Tier.BINDINGS, Tier.CONTENT):
            for restorer, tiers in self._started:
                await restorer.create(tiers[tier])
        for restorer, tiers in reversed(self._started):
            await restorer.link_owners(last=False)
            for tier in (Tier.QUOTAS, Tier.WEBHOOKS, Tier.POLICIES):
                await restorer.create(tiers[tier])
            await restorer.link_owners(last=True)

    async def _start(self, tree: ArchiveTree, path: str, opened: _Opened) -> None:
        """Restores what content and children depend on, and then does the same in each child."""
        archive, manifest = tree.archive, tree.archive.stored.manifest
        self._run.moved[manifest.cluster] = opened.cluster or path
        self._unopened -= {manifest.path, manifest.cluster}
        restorer = ObjectRestorer(self._run, archive, path, opened.cluster, is_new=opened.is_new)
        tiers = by_tier(archive.entries, _identity_secrets(archive), archive.children)
        self._started.append((restorer, tiers))
        for tier in (Tier.NAMESPACES, Tier.IDENTITIES, Tier.SCHEMAS, Tier.EXPORTS):
            await restorer.create(tiers[tier])
        if bindings := tiers[Tier.BINDINGS]:
            await restorer.find_bindings(bindings[0].resource)
            tiers[Tier.BINDINGS] = [e for e in bindings if export_of(archive.content(e))[0] in self._unopened]
            await restorer.create([entry for entry in bindings if entry not in tiers[Tier.BINDINGS]])
        for tier in (Tier.ROLES, Tier.GRANTS, Tier.TYPES):
            await restorer.create(tiers[tier])
        for entry in tiers[Tier.CHILDREN]:
            await self._start_child(restorer, tree, entry)

    async def _start_child(self, parent: ObjectRestorer, tree: ArchiveTree, entry: Entry) -> None:
        cluster, path = tree.archive.children[entry.name], f"{parent.path}:{entry.name}"
        if tree.children is None:
            parent.report(entry, RestoreOutcome.SKIPPED, f"it is a child, with the cluster {cluster}; pass --recursive")
            return
        if (child := tree.children[entry.name]) is None:
            parent.report(entry, RestoreOutcome.REFUSED, f"the store has no complete archive of its cluster {cluster}")
            return
        opened = None
        with parent.refusals(entry):
            wanted = draft_of(entry.resource, tree.archive.content(entry), self._run.moved)
            try:
                opened = await self._open(parent.cluster, path, wanted, child.archive, is_top=False)
            except UnusableWorkspaceError as error:
                parent.report(entry, RestoreOutcome.REFUSED, str(error))
        if opened is None:
            return
        parent.uids[entry.uid] = opened.uid
        if entry.owners and not self._run.dry_run:
            parent.link_later(entry, entry.name)
        new = RestoreOutcome.WOULD_CREATE if self._run.dry_run else RestoreOutcome.CREATED
        parent.report(entry, new if opened.is_new else RestoreOutcome.UNCHANGED)
        if not belong_together(tree.archive.stored.manifest, child.archive.stored.manifest):
            self._run.progress.say(
                f"warning: {path} was not archived with its parent; using {child.archive.stored.url}"
            )
        await self._start(child, path, opened)

    async def _open(self, parent: str, path: str, wanted: Draft, archive: VerifiedArchive, *, is_top: bool) -> _Opened:
        """Creates the Workspace unless it is there, and waits until it can be used."""
        run, source = self._run, archive.stored.manifest.cluster
        if not parent:
            return _Opened("", "", is_new=True)
        read = partial(run.backend.read, kcp.tenancy_path(parent, "workspaces", wanted.meta.name))
        try:
            found = await with_retries(read)
        except BackendError as error:
            if error.code != 404:
                raise
            found = None
        if found:
            _check_fillable(found, path, source, existing=self._placement.existing)
        elif is_top or not run.dry_run:  # a child's type may be one that a dry run has not created
            wanted.meta.annotations = (wanted.meta.annotations or {}) | {RESTORED_ANNOTATION: source}
            target = kcp.tenancy_path(parent, "workspaces") + "?dryRun=All" * run.dry_run
            # kcp refuses a child until its cache has the type that was restored a moment ago.
            await with_retries(
                partial(run.backend.call, "POST", target, wanted.body([])), also=() if is_top else (403,)
            )
        if run.dry_run and not found:
            return _Opened("", "", is_new=True)
        workspace = await poll(read, _is_ready, run.timeout)
        if not _is_ready(workspace):
            status = workspace.get("status", {})
            waits = ", ".join(status.get("initializers") or ["kcp"])
            raise UnusableWorkspaceError(
                f"{path} is in phase {status.get('phase')} after {run.timeout:g} s, and waits for {waits}; "
                "run this again when it is Ready, or with a longer --timeout"
            )
        cluster = workspace["spec"]["cluster"]
        await poll(partial(run.backend.read, f"{kcp.prefix_of(cluster)}/api/v1/namespaces?limit=1"), bool, run.timeout)
        return _Opened(cluster, workspace["metadata"]["uid"], is_new=not found)


def _top_workspace(placement: RestoreTarget, archived_type: str) -> Draft:
    """Its own Workspace was in the parent, so the archive does not have it."""
    path, _, name = (placement.type or archived_type).rpartition(":")
    spec = {"type": {"name": name} | ({"path": path} if path else {})} if name else {}
    fields = {"apiVersion": "/".join(kcp.TENANCY[1:]), "kind": "Workspace", "spec": spec}
    return Draft(ArchivedMeta(placement.name), {key: msgspec.json.encode(value) for key, value in fields.items()})


def _check_fillable(workspace: Doc, path: str, source: str, *, existing: bool) -> None:
    meta = workspace["metadata"]
    if meta.get("deletionTimestamp"):
        raise UnusableWorkspaceError(f"{path} is being deleted; wait until it is gone, or choose another path")
    if "mount" in workspace["spec"]:
        raise UnusableWorkspaceError(f"{path} is a mount; choose another path")
    if not existing and meta.get("annotations", {}).get(RESTORED_ANNOTATION) != source:
        raise UnusableWorkspaceError(
            f"{path} exists, and is no earlier restore of this workspace; choose another path, "
            "or pass --existing to add what it lacks"
        )


def _is_ready(workspace: Doc) -> bool:
    return workspace.get("status", {}).get("phase") == "Ready" and bool(workspace["spec"].get("cluster"))


def _identity_secrets(archive: VerifiedArchive) -> set[tuple[str, str]]:
    exports = (archive.content(entry) for entry in archive.entries if str(entry.resource) == EXPORTS)
    reference = ("spec", "identity", "secretRef")
    return {(text_at(raw, *reference, "namespace"), text_at(raw, *reference, "name")) for raw in exports}
