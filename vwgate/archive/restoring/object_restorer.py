"""Restoring the objects of one archive in one workspace."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import msgspec

from proxy.api.objects import BINDINGS
from proxy.client.backend import BackendError
from proxy.client.refusals import ignoring
from proxy.client.retry import is_conflict, with_retries
from proxy.client.tasks import for_each
from vwgate.archive.kinds import Doc
from vwgate.archive.restoring import overwriting, rewriting
from vwgate.archive.restoring.field_managers import is_unfinished, writer_name
from vwgate.archive.restoring.object_writes import OUTAGE, ObjectWrites
from vwgate.archive.restoring.ordering import owners_first
from vwgate.archive.restoring.restore_run import RestoreLine, RestoreOutcome, RestoreRun
from vwgate.archive.restoring.rewriting import Draft, StoredMeta, draft_of, meta_of
from vwgate.archive.restoring.tenant_access import ADMIN_BINDING, admin_binding_name
from vwgate.archive.restoring.workspace_opener import OpenWorkspace
from vwgate.archive.verification import Entry, VerifiedArchive

_WRITES_AT_ONCE = 32
_ALWAYS_SHOWN = (RestoreOutcome.WOULD_CREATE, RestoreOutcome.OVERWRITTEN, RestoreOutcome.WOULD_OVERWRITE)


class ObjectRestorer:
    def __init__(
        self, run: RestoreRun, archive: VerifiedArchive, workspace: OpenWorkspace, *, overwrite: bool, by_kind: bool
    ) -> None:
        self.workspace = workspace
        self.writes = ObjectWrites(run.backend, workspace.cluster, run.timeout)
        self.only_needed: Collection[Entry] = ()  # by the chosen part, so they are left alone if they exist
        self._archive = archive
        self._run = run
        self._overwrite, self._by_kind = overwrite, by_kind
        self._owners = {owner for entry in archive.entries for owner in entry.owners}
        self._uids: dict[str, str] = {}  # the new UID of each living owner, by its old one
        self._bindings: dict[tuple[str, str], str] = {}
        self._fates: dict[Entry, RestoreOutcome] = {}  # of those that lack an owner so far, and may be reported again
        self._unlinked: dict[Entry, str] = {}  # the same objects, with their names in this workspace

    async def create(self, entries: Sequence[Entry]) -> None:
        for batch in owners_first(entries):
            await for_each(batch, self._restore, _WRITES_AT_ONCE)

    async def find_bindings(self) -> None:
        """A type's default bindings have generated names, so they are recognised by their export."""
        binding = next((entry for entry in self._archive.entries if str(entry.resource) == BINDINGS), None)
        if binding and self.workspace.cluster:
            with ignoring(403, 404):  # a part may need none, and any that is needed is then refused by itself
                self._bindings = await self.writes.bindings(binding.resource)

    async def find_owners(self, chosen: Collection[Entry]) -> None:
        """Looks up the owners that are not being restored. One that was made again under its name counts."""
        wanted = {owner for entry in chosen for owner in entry.owners}
        wanted.difference_update(entry.uid for entry in chosen)

        async def find(entry: Entry) -> None:
            name = self._name_of(entry, self._archive.content(entry))
            if live := await self.writes.get(self._target(entry, name)):
                self.found(entry, meta_of(live))

        await for_each((entry for entry in self._archive.entries if entry.uid in wanted), find, _WRITES_AT_ONCE)

    def found(self, entry: Entry, live: StoredMeta) -> None:
        """An owner that is being deleted would take its dependents with it."""
        if entry.uid in self._owners and not live.deletion_timestamp:
            self._uids[entry.uid] = live.uid

    def link_later(self, entry: Entry, name: str) -> None:
        self._unlinked[entry] = name

    async def link_owners(self, *, last: bool) -> None:
        """Adds the references to owners that were created after their dependents."""
        due = [e for e in self._unlinked if last or all(owner in self._uids for owner in e.owners)]
        await for_each(due, self._link, _WRITES_AT_ONCE)

    def report(self, entry: Entry, outcome: RestoreOutcome, why: str = "") -> None:
        if earlier := self._fates.get(entry):
            self._run.tally[earlier] -= 1
        else:
            self._run.progress.advance()
        if entry in self._unlinked:
            self._fates[entry] = outcome
        self._run.tally[outcome] += 1
        if why or outcome in _ALWAYS_SHOWN:
            self._run.note(RestoreLine(outcome, self.workspace.path, entry, why))

    @contextmanager
    def refusals(self, entry: Entry, what: str = "") -> Iterator[None]:
        """A refusal of one object does not stop the others. An outage ends the restore."""
        try:
            yield
        except BackendError as error:
            if error.code in OUTAGE:
                raise
            self.report(entry, RestoreOutcome.REFUSED, what + error.message[:1000])
        except msgspec.DecodeError as error:
            self.report(entry, RestoreOutcome.REFUSED, f"it is not a valid {entry.resource.kind}: {error}")

    async def _restore(self, entry: Entry) -> None:
        with self.refusals(entry):
            raw = self._archive.content(entry)
            wanted = draft_of(entry.resource, raw, self._run.moved)
            if why := rewriting.reason_to_skip(entry.resource, wanted.meta, self._archive.described.cluster):
                return self.report(entry, RestoreOutcome.SKIPPED, why)
            name = wanted.meta.name = self._name_of(entry, raw)
            # Admission runs before a name is found to be taken, so only a new workspace is not asked first.
            asks = not self.workspace.is_new or (str(entry.resource) == BINDINGS and name in self._bindings.values())
            live, created = await self.writes.get(self._target(entry, name)) if asks else None, False
            if live is None and self._run.dry_run:
                return self.report(entry, RestoreOutcome.WOULD_CREATE)
            if live is None:
                owners = rewriting.relinked(wanted.meta, self._uids)
                live, created = await self.writes.create(entry.resource, wanted, owners)
            if rewriting.is_serving(entry.resource, raw) and not self._run.dry_run:
                live = await self.writes.await_api(entry.resource, self._target(entry, name))
            found = draft_of(entry.resource, live, {})
            self.found(entry, found.meta)
            if not created:
                return self.report(entry, *await self._reconcile(entry, wanted, found, live))
            different = rewriting.differences(wanted, found)
            if different := different + await self._complete(entry, wanted, found, live, written=True):
                return self.report(entry, RestoreOutcome.DIFFERENT, f"the server changed {', '.join(different)}")
            return self.report(entry, RestoreOutcome.CREATED)

    def _name_of(self, entry: Entry, raw: bytes) -> str:
        resource = str(entry.resource)
        if resource == BINDINGS:
            export = rewriting.export_of(draft_of(entry.resource, raw, self._run.moved).body([]))
            return self._bindings.get(export, entry.name)
        if (resource, entry.name) == ADMIN_BINDING and self.workspace.is_restored:
            return admin_binding_name(raw, self._archive.described.cluster, self.workspace.creator)
        return entry.name

    async def _reconcile(self, entry: Entry, wanted: Draft, found: Draft, live: bytes) -> tuple[RestoreOutcome, str]:
        """For an object that was there already."""
        if found.meta.deletion_timestamp and not wanted.meta.deletion_timestamp:
            return RestoreOutcome.REFUSED, "it is being deleted; run this again when it is gone"
        if entry in self.only_needed or found.meta.deletion_timestamp:
            return RestoreOutcome.UNCHANGED, ""
        workspace, different = self.workspace, rewriting.differences(wanted, found)
        gives_way = overwriting.is_default(entry) and workspace.is_restored
        gives_way = gives_way and (workspace.is_new or overwriting.only_adds(wanted, found))
        why = self._overwrite and overwriting.reason_to_keep(entry.resource, wanted, found, by_kind=self._by_kind)
        may_replace = gives_way or (self._overwrite and not why)
        if may_replace and (changes := overwriting.changes(entry.resource, wanted, live)):
            if self._run.dry_run:
                return RestoreOutcome.WOULD_OVERWRITE, ", ".join(changes)
            if kept := await self._replace(entry, wanted, live, insist=gives_way and workspace.is_new):
                return RestoreOutcome.DIFFERENT, f"it was overwritten, and keeps its own {', '.join(kept)}"
            return (RestoreOutcome.CREATED, "") if gives_way else (RestoreOutcome.OVERWRITTEN, ", ".join(changes))
        if not (different or self._run.dry_run):
            different = await self._complete(entry, wanted, found, live, written=gives_way and workspace.is_new)
        if different:
            keeps = f"it was there already, and keeps its own {', '.join(different)}"
            return RestoreOutcome.DIFFERENT, f"{keeps}; {why}" if why else keeps
        return RestoreOutcome.UNCHANGED, ""

    async def _replace(self, entry: Entry, wanted: Draft, live: bytes, *, insist: bool) -> list[str]:
        """Returns what still differs. In a new workspace only kcp's controllers compete, so it may insist."""
        target, earlier = self._target(entry, wanted.meta.name), [live]

        async def attempt() -> bytes:
            latest = earlier.pop() if earlier else await self.writes.get(target) or live
            return await self.writes.replace(entry.resource, target, overwriting.replacement(wanted, latest))

        live = await with_retries(attempt, lambda error: insist and is_conflict(error))
        found = draft_of(entry.resource, live, {})
        version = found.meta.resource_version
        return rewriting.differences(wanted, found) + await self._complete(
            entry, wanted, found, live, written=True, version=version
        )

    async def _complete(
        self, entry: Entry, wanted: Draft, found: Draft, live: bytes, *, written: bool, version: str = ""
    ) -> list[str]:
        """Writes what a creation cannot carry, also if an earlier run was cut off. Returns what still differs.

        With `version`, the status is set back even to none, but only on that resourceVersion.
        """
        target, status = self._target(entry, found.meta.name), wanted.fields.get("status")
        differs = (status is not None or bool(version)) and not rewriting.same_status(wanted, found)
        if differs and (written or not any(one.subresource == "status" for one in found.managers)):
            live = await self.writes.set_status(target, status, writer_name(wanted.managers, "status"), version) or live
            found = draft_of(entry.resource, live, {})
            differs = not rewriting.same_status(wanted, found)
        owners = {owner["uid"] for owner in found.meta.owner_references or ()}
        if any(self._uids.get(owner) not in owners for owner in entry.owners):
            self.link_later(entry, found.meta.name)
        if written or is_unfinished(found.managers):
            await self._set_managers(entry, wanted, target, live)
        return ["status"] * differs

    async def _set_managers(self, entry: Entry, wanted: Draft, target: str, live: bytes) -> None:
        owners = {owner: self._uids[owner] for owner in entry.owners if owner in self._uids}
        await self.writes.set_managers(target, live, wanted.managers, owners)

    async def _link(self, entry: Entry) -> None:
        target = self._target(entry, self._unlinked[entry])
        wanted = draft_of(entry.resource, self._archive.content(entry), {})
        with self.refusals(entry, "its owner references: "):
            add = partial(_with_owners, rewriting.relinked(wanted.meta, self._uids))
            live = await self.writes.edit_metadata(target, None, add)
            if is_unfinished(meta_of(live).managed_fields or ()):
                await self._set_managers(entry, wanted, target, live)
            lost = [owner for owner in wanted.meta.owner_references or () if str(owner.get("uid")) not in self._uids]
            if lost and self._fates.get(entry) is not RestoreOutcome.REFUSED:
                names = ", ".join(f"{owner.get('kind')} {owner.get('name')}" for owner in lost)
                self.report(entry, RestoreOutcome.DIFFERENT, f"it has no reference to {names}, which was not restored")
        del self._unlinked[entry]
        self._fates.pop(entry, None)

    def _target(self, entry: Entry, name: str) -> str:
        return self.writes.target(entry.resource, entry.namespace, name)


def _with_owners(owners: list[Doc], live: StoredMeta) -> Doc:
    present = live.owner_references or []
    added = [owner for owner in owners if all(owner["uid"] != one["uid"] for one in present)]
    return {"ownerReferences": present + added} if added else {}
