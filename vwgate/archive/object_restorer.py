"""Creating the objects of one archive in one workspace. An object that is there already is never replaced."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

import msgspec

from authz.patches import MERGE
from proxy.api import kcp
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.inventory import BINDINGS, Resource
from vwgate.archive import rewriting
from vwgate.archive.kinds import LOGICAL_CLUSTERS
from vwgate.archive.ordering import owners_first
from vwgate.archive.progress import ProgressBar
from vwgate.archive.raw_json import joined, same_json
from vwgate.archive.retries import for_each, poll, with_retries
from vwgate.archive.rewriting import Draft, draft_of
from vwgate.archive.verification import Entry, VerifiedArchive

_WRITES_AT_ONCE = 32
_WRITE_SECONDS = 60.0
_SERVED_SECONDS = 10.0  # for the server's caches to learn of an API that it has called ready
_OUTAGE = (401, 429, 502, 503, 504)


class RestoreOutcome(StrEnum):
    CREATED = "created"
    WOULD_CREATE = "to create"
    UNCHANGED = "already there"
    SKIPPED = "skipped"
    DIFFERENT = "different"
    REFUSED = "refused"


@dataclass(kw_only=True)
class RestoreRun:
    """What all workspaces of one restore share."""

    backend: Backend
    progress: ProgressBar
    timeout: float  # for a workspace or an API to become ready
    dry_run: bool
    moved: dict[str, str] = field(default_factory=dict)
    tally: Counter[RestoreOutcome] = field(default_factory=Counter)


class ObjectRestorer:
    def __init__(self, run: RestoreRun, archive: VerifiedArchive, path: str, cluster: str, *, is_new: bool) -> None:
        """In a dry run, a new workspace has no cluster."""
        self.archive = archive
        self.path = path
        self.cluster = cluster
        self.uids: dict[str, str] = {}  # the new UID of each object, by its old one
        self._run = run
        self._is_new = is_new
        self._prefix = kcp.prefix_of(cluster)
        self._probes: defaultdict[Resource, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unserved: dict[Resource, str] = {}  # why, or nothing for one that is served
        self._bindings: dict[tuple[str, str], bytes] = {}
        self._fates: dict[Entry, RestoreOutcome] = {}  # of those that lack an owner so far, and may be reported again
        self._unlinked: dict[Entry, str] = {}  # the same objects, with their names in this workspace

    async def create(self, entries: Sequence[Entry]) -> None:
        for batch in owners_first(entries):
            await for_each(batch, self._restore, _WRITES_AT_ONCE)

    async def find_bindings(self, resource: Resource) -> None:
        """A type's default bindings have generated names, so they are recognised by their export."""
        if self.cluster:
            listing = partial(pager.items, self._run.backend, self._prefix + resource.path(), msgspec.Raw)
            self._bindings = {rewriting.export_of(bytes(raw)): bytes(raw) for raw in await with_retries(listing)}

    async def link_owners(self, *, last: bool) -> None:
        """Adds the references to owners that were created after their dependents."""
        due = [e for e in self._unlinked if last or all(owner in self.uids for owner in e.owners)]
        await for_each(due, self._link, _WRITES_AT_ONCE)

    def link_later(self, entry: Entry, name: str) -> None:
        self._unlinked[entry] = name

    def report(self, entry: Entry, outcome: RestoreOutcome, why: str = "") -> None:
        if earlier := self._fates.get(entry):
            self._run.tally[earlier] -= 1
        else:
            self._run.progress.advance()
        if entry in self._unlinked:
            self._fates[entry] = outcome
        self._run.tally[outcome] += 1
        if why or outcome is RestoreOutcome.WOULD_CREATE:
            self._run.progress.say(f"{outcome}: {self.path} {entry}" + (f": {why}" if why else ""))

    @contextmanager
    def refusals(self, entry: Entry, what: str = "") -> Iterator[None]:
        """A refusal of one object does not stop the others. An outage ends the restore."""
        try:
            yield
        except BackendError as error:
            if error.code in _OUTAGE:
                raise
            self.report(entry, RestoreOutcome.REFUSED, what + error.message[:1000])
        except msgspec.DecodeError as error:
            self.report(entry, RestoreOutcome.REFUSED, f"it is not a valid {entry.resource.kind}: {error}")

    async def _restore(self, entry: Entry) -> None:
        with self.refusals(entry):
            raw = self.archive.content(entry)
            wanted = draft_of(entry.resource, raw, self._run.moved)
            if why := rewriting.reason_to_skip(entry.resource, wanted.meta):
                if str(entry.resource) == LOGICAL_CLUSTERS and self.cluster and (own := await self._get(entry)):
                    self.uids[entry.uid] = rewriting.text_at(own, "metadata", "uid")
                self.report(entry, RestoreOutcome.SKIPPED, why)
                return
            live, created = await self._find(entry, wanted), False
            if live is None and self._run.dry_run:
                self.report(entry, RestoreOutcome.WOULD_CREATE)
                return
            if live is None:
                live, created = await self._post(entry, wanted)
            found = draft_of(entry.resource, live, {})
            self.uids[entry.uid] = found.meta.uid
            different = rewriting.differences(wanted, found)
            if not self._run.dry_run:
                if created or not different:
                    different += await self._complete(entry, wanted, found, live, created=created)
                if rewriting.is_serving(entry.resource, raw):
                    await self._await_api(entry, found.meta.name)
            if different:
                how = "the server changed" if created else "it was there already, and keeps its own"
                self.report(entry, RestoreOutcome.DIFFERENT, f"{how} {', '.join(different)}")
            else:
                self.report(entry, RestoreOutcome.CREATED if created else RestoreOutcome.UNCHANGED)

    async def _find(self, entry: Entry, wanted: Draft) -> bytes | None:
        """Admission runs before a name is found to be taken, so a second run asks first."""
        if str(entry.resource) == BINDINGS and (bound := self._bindings.get(rewriting.export_of(wanted.body([])))):
            return bound
        return None if self._is_new else await self._get(entry)

    async def _get(self, entry: Entry) -> bytes | None:
        try:
            return await with_retries(partial(self._run.backend.call, "GET", self._target(entry, entry.name)))
        except BackendError as error:
            if error.code != 404:
                raise
            return None

    async def _post(self, entry: Entry, wanted: Draft) -> tuple[bytes, bool]:
        await self._await_resource(entry.resource)
        backend, body = self._run.backend, wanted.body(rewriting.relinked(wanted.meta, self.uids))
        request = partial(backend.call, "POST", self._target(entry), body, timeout=_WRITE_SECONDS)
        try:
            # kcp refuses a binding until its cache has the export.
            return await with_retries(request, also=(403,) if str(entry.resource) == BINDINGS else ()), True
        except BackendError as error:
            if error.code not in _OUTAGE and (live := await self._get(entry)):
                return live, False
            raise

    async def _complete(self, entry: Entry, wanted: Draft, found: Draft, live: bytes, *, created: bool) -> list[str]:
        """Writes what a creation cannot carry, also if an earlier run was cut off. Returns what still differs."""
        owners = {owner["uid"] for owner in found.meta.owner_references or ()}
        if any(self.uids.get(owner) not in owners for owner in entry.owners):
            self.link_later(entry, found.meta.name)
        status = wanted.fields.get("status")
        if status is None or same_json(status, found.fields.get("status", b"{}")):
            return []
        if not created and rewriting.has_written_status(live):
            return ["status"]
        try:
            live = await self._patch(self._target(entry, found.meta.name) + "/status", joined({"status": status}))
        except BackendError as error:
            if error.code != 404:  # which means that the status is an ordinary field
                raise BackendError(error.code, f"its status: {error.message}") from None
        written = draft_of(entry.resource, live, {}).fields.get("status", b"{}")
        return [] if same_json(status, written) else ["status"]

    async def _link(self, entry: Entry) -> None:
        target = self._target(entry, self._unlinked[entry])
        meta = draft_of(entry.resource, self.archive.content(entry), {}).meta

        async def add_owners() -> None:
            live = await self._run.backend.call("GET", target)
            present = draft_of(entry.resource, live, {}).meta.owner_references or []
            uids = {owner["uid"] for owner in present}
            if added := [owner for owner in rewriting.relinked(meta, self.uids) if owner["uid"] not in uids]:
                version = rewriting.text_at(live, "metadata", "resourceVersion")
                patch = {"metadata": {"resourceVersion": version, "ownerReferences": present + added}}
                await self._run.backend.call("PATCH", target, patch, content_type=MERGE, timeout=_WRITE_SECONDS)

        with self.refusals(entry, "its owner references: "):
            await with_retries(add_owners, also=(409,))
            lost = [owner for owner in meta.owner_references or () if str(owner.get("uid")) not in self.uids]
            if lost and self._fates.get(entry) is not RestoreOutcome.REFUSED:
                names = ", ".join(f"{owner.get('kind')} {owner.get('name')}" for owner in lost)
                self.report(entry, RestoreOutcome.DIFFERENT, f"it has no reference to {names}, which was not restored")
        del self._unlinked[entry]
        self._fates.pop(entry, None)

    async def _await_api(self, entry: Entry, name: str) -> None:
        request = partial(self._run.backend.call, "GET", self._target(entry, name))
        serving = partial(rewriting.is_serving, entry.resource)
        if not serving(await poll(request, serving, self._run.timeout)):
            raise BackendError(408, f"it was not ready after {self._run.timeout:g} s; its conditions say why")

    async def _await_resource(self, resource: Resource) -> None:
        """Waits once for each resource, so that one that is not served does not cost a wait for each object."""
        async with self._probes[resource]:
            if resource not in self._unserved:
                target = f"{self._prefix}{resource.path()}?limit=1"
                request = partial(self._run.backend.call, "GET", target, accept=kcp.METADATA_LIST)
                try:
                    await poll(request, bool, min(_SERVED_SECONDS, self._run.timeout))
                    self._unserved[resource] = ""
                except BackendError as error:
                    if error.code in _OUTAGE:
                        raise
                    self._unserved[resource] = f"cannot use {resource} in version {resource.version}: {error}"
        if why := self._unserved[resource]:
            raise BackendError(404, why)

    async def _patch(self, target: str, patch: bytes) -> bytes:
        call = self._run.backend.call
        return await with_retries(partial(call, "PATCH", target, patch, content_type=MERGE, timeout=_WRITE_SECONDS))

    def _target(self, entry: Entry, name: str = "") -> str:
        return self._prefix + entry.resource.path(entry.namespace, name)
