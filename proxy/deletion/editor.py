"""Changes a record at a caller's request. The controller does all that follows from the change."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from proxy.api.records import Record, State
from proxy.client.backend import BackendError
from proxy.client.backoff import Backoff
from proxy.client.retry import is_conflict, with_retries
from proxy.deletion.environment import Environment
from proxy.deletion.evidence import LiveReader, LocatedPair
from proxy.deletion.gatherer import Gatherer
from proxy.deletion.history_writer import HistoryWriter
from proxy.deletion.policy import requests
from proxy.deletion.policy.decision import awaited_copy
from proxy.deletion.policy.facts import Evidence, Facts
from proxy.deletion.policy.finalizers import protected
from proxy.deletion.policy.history_entries import Act, hold_set_again
from proxy.deletion.policy.manifests import manifest_of
from proxy.deletion.policy.steps import CreateWorkspace, Step, UpdateCopy, UpdateWorkspace
from proxy.deletion.policy.transitions import changed
from proxy.deletion.writer import Writer
from routing.apierrors import StatusError, unavailable

_ATTEMPTS = 20
_COPY_SECONDS = 1.0  # for which an unsigned record is awaited; a tenant may go on forging them
_BACKOFF = Backoff(0.005, 0.2)


@dataclass(frozen=True)
class RecordEditor:
    environment: Environment
    writer: Writer
    history: HistoryWriter | None = None

    @property
    def live(self) -> LiveReader:
        return LiveReader(self.environment.lookup)

    async def release(self, known: LocatedPair, terminator: str, act: Act | None = None) -> Record:
        """The cluster in `known` has just been read. The Workspace may be cached, as the write is conditional on it."""
        change = partial(requests.release, terminator=terminator)
        if known.workspace and known.workspace.record:
            with suppress(StatusError):  # a refusal may come from a stale Workspace, so it is decided again below
                facts = await Gatherer(self.environment).facts(known, with_descendants=True)
                if (wanted := change(facts)) != facts.record:
                    record = await self._with_act(known, facts, changed(facts.record, wanted, facts.now), act)
                    # The caller writes the status next. The controller would make the same write, and race with it.
                    with self.environment.expectations.cluster_write_after(known.workspace.key, known):
                        await self.writer.apply(known, _step(facts, record))
                    return record
        return await self.edit(known, change, Evidence.NONE, act=act)

    async def edit(
        self,
        known: LocatedPair,
        change: Callable[[Facts], Record],
        evidence: Evidence,
        *,
        dry_run: bool = False,
        act: Act | None = None,
    ) -> Record:
        """Applies `change` to the objects as they are now, and again if they change before the write."""
        patience = time.monotonic() + _COPY_SECONDS

        async def attempt() -> Record:
            objects = await self.live.objects(known)
            if objects.workspace and objects.workspace.unreadable:
                raise StatusError(409, f"{objects.workspace.unreadable}; see vwgate why")
            if not (objects.workspace.cluster if objects.workspace else objects.record):
                raise StatusError(404, "the workspace is gone")
            facts = await Gatherer(self.environment, evidence).facts(objects, with_descendants=True)
            if awaited_copy(facts) and time.monotonic() < patience:
                raise BackendError(409, "a replica of an earlier release is writing its record")
            wanted = change(facts)
            if wanted == facts.record:
                return wanted
            record = changed(facts.record, wanted, facts.now)
            if record.state is State.UNDELETING:
                await self._check_creation(objects, record)
            if not dry_run:
                record = await self._with_act(objects, facts, record, act)
                step = _step(facts, record)
                await self.writer.apply(objects, step)
                if self.history and facts.swept:  # it may be gone before the controller looks
                    await self.history.before(objects, facts, step)
            return record

        try:
            return await with_retries(attempt, is_conflict, attempts=_ATTEMPTS, backoff=_BACKOFF)
        except BackendError as error:
            if is_conflict(error):
                raise unavailable("the workspace keeps changing; try again shortly") from None
            raise

    async def _with_act(self, objects: LocatedPair, facts: Facts, record: Record, act: Act | None) -> Record:
        act = act or hold_set_again(facts.record, record)
        return await self.history.with_act(objects, facts, record, act) if self.history and act else record

    async def _check_creation(self, objects: LocatedPair, record: Record) -> None:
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
    return UpdateWorkspace(protected(workspace) if facts.living else workspace.finalizers, record)
