"""Changes a record at a caller's request. The controller does all that follows from the change."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from proxy.api.records import Record, State
from proxy.client.backend import BackendError
from proxy.client.backoff import Backoff
from proxy.deletion import requests
from proxy.deletion.evidence import LiveReader, WorkspacePair
from proxy.deletion.facts import Evidence, Facts
from proxy.deletion.gatherer import Environment, Gatherer
from proxy.deletion.manifests import manifest_of
from proxy.deletion.policy import protected_finalizers
from proxy.deletion.steps import CreateWorkspace, Step, UpdateCopy, UpdateWorkspace
from proxy.deletion.transitions import changed
from proxy.deletion.writer import Writer
from routing.apierrors import StatusError, unavailable

_ATTEMPTS = 20
_BACKOFF = Backoff(0.005, 0.2)


@dataclass(frozen=True)
class RecordEditor:
    environment: Environment
    writer: Writer

    @property
    def live(self) -> LiveReader:
        return LiveReader(self.environment.lookup)

    async def release(self, known: WorkspacePair, terminator: str) -> Record:
        """The cluster in `known` has just been read. The Workspace may be cached, as the write is conditional on it."""
        change = partial(requests.release, terminator=terminator)
        if known.workspace and not known.workspace.unreadable:
            with suppress(StatusError):  # a refusal may come from a stale Workspace, so it is decided again below
                facts = await Gatherer(self.environment).facts(known, with_descendants=True)
                if (wanted := change(facts)) != facts.record:
                    record = changed(facts.record, wanted, facts.now)
                    # The caller writes the status next. The controller would make the same write, and race with it.
                    with self.environment.expectations.cluster_write_after(known.workspace.key, known):
                        await self.writer.apply(known, _step(facts, record))
                    return record
        return await self.edit(known, change, Evidence.NONE)

    async def edit(
        self, known: WorkspacePair, change: Callable[[Facts], Record], evidence: Evidence, *, dry_run: bool = False
    ) -> Record:
        """Applies `change` to the objects as they are now, and again if they change before the write."""
        for attempt in range(1, _ATTEMPTS + 1):
            objects = await self.live.objects(known)
            if objects.workspace and objects.workspace.unreadable:
                raise StatusError(409, f"{objects.workspace.unreadable}; see vwgate why")
            if objects.workspace is None and objects.record is None:
                raise StatusError(404, "the workspace is gone")
            facts = await Gatherer(self.environment, evidence).facts(objects, with_descendants=True)
            wanted = change(facts)
            if wanted == facts.record:
                return wanted
            record = changed(facts.record, wanted, facts.now)
            if record.state is State.UNDELETING:
                await self._check_creation(objects, record)
            try:
                if not dry_run:
                    await self.writer.apply(objects, _step(facts, record))
                return record
            except BackendError as error:
                if error.code not in (404, 409):
                    raise
            await asyncio.sleep(_BACKOFF.delay(attempt))
        raise unavailable("the workspace keeps changing; try again shortly")

    async def _check_creation(self, objects: WorkspacePair, record: Record) -> None:
        """An undelete removes the Workspace before it creates it again, so it first asks whether kcp would let it."""
        manifest = record.manifest or manifest_of(objects.raw_workspace)
        try:
            await self.writer.create(objects, CreateWorkspace(manifest, replace(record, manifest=None)), "?dryRun=All")
        except BackendError as error:
            if error.code in (400, 403, 404, 422):
                raise StatusError(
                    409, f"kcp would refuse to create its Workspace again, so nothing was changed: {error.message}"
                ) from None
            if error.code != 409:  # which comes after admission, and says only that the name is in use
                raise


def _step(facts: Facts, record: Record) -> Step:
    workspace = facts.workspace
    if workspace is None:
        return UpdateCopy(record)
    return UpdateWorkspace(protected_finalizers(workspace) if facts.living else workspace.finalizers, record)
