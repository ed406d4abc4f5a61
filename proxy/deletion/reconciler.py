"""Takes the steps for one workspace, until the policy has none left."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from proxy.deletion.environment import Environment
from proxy.deletion.evidence import LiveReader, LocatedPair
from proxy.deletion.gatherer import Gatherer
from proxy.deletion.history_writer import HistoryWriter
from proxy.deletion.policy.decision import decide
from proxy.deletion.policy.facts import Evidence, Facts
from proxy.deletion.policy.history_entries import lets_go
from proxy.deletion.policy.notices import LOST, notices
from proxy.deletion.policy.steps import Step, UpdateWorkspace
from proxy.deletion.reporter import Reporter
from proxy.deletion.writer import Writer
from routing.apierrors import StatusError, unavailable

_MAX_ROUNDS = 24
_EVIDENCE_SECONDS = 1.0  # after which what was read from kcp no longer counts as fresh


class ReconcileResult(NamedTuple):
    objects: LocatedPair  # as they were last seen
    types: Collection[str]  # on which the decision depends
    look_again: datetime | None = None
    unfinished: bool = False
    used_kcp: bool = False  # the cache alone did not settle it


@dataclass(frozen=True)
class Reconciler:
    environment: Environment
    writer: Writer
    reporter: Reporter
    history: HistoryWriter | None = None

    async def reconcile(self, objects: LocatedPair, *, protect_only: bool = False) -> ReconcileResult:
        """With `protect_only` it writes only to the Workspace and reads nothing, so no tenant can keep it waiting."""
        live, gatherer = LiveReader(self.environment.lookup), Gatherer(self.environment)
        gathered_at = told = None
        for number in range(_MAX_ROUNDS):
            facts = await gatherer.facts(objects)
            gathered_at = gathered_at or time.monotonic()
            wanted, look_again = decide(facts)
            if wanted is None:
                if self.history and not protect_only:
                    await self.history.before(objects, facts, None)
                return ReconcileResult(objects, facts.types, look_again, used_kcp=number > 0)
            if protect_only and (wanted.evidence or not isinstance(wanted.step, UpdateWorkspace)):
                return ReconcileResult(objects, facts.types, unfinished=True, used_kcp=number > 0)

            if wanted.evidence not in gatherer.evidence:
                if Evidence.OBJECTS in wanted.evidence & ~gatherer.evidence:
                    objects = await live.objects(objects)
                gatherer, gathered_at = Gatherer(self.environment, gatherer.evidence | wanted.evidence), None
                continue
            if self.history and not protect_only and (news := (facts.record, lets_go(facts, wanted.step))) != told:
                await self.history.before(objects, facts, wanted.step)
                # A pause or a legal hold may have come meanwhile. It is not told again, as that may be as slow.
                if wanted.evidence and time.monotonic() - gathered_at > _EVIDENCE_SECONDS:
                    gatherer, gathered_at, told = Gatherer(self.environment), None, news
                    continue
            objects = await self._take(objects, facts, wanted.step) or await live.objects(objects)
            if time.monotonic() - gathered_at > _EVIDENCE_SECONDS:
                gatherer, gathered_at = Gatherer(self.environment), None
        raise unavailable("its objects do not stay as the gateway writes them; look for a mutating webhook on them")

    async def _take(self, objects: LocatedPair, facts: Facts, step: Step) -> LocatedPair | None:
        try:
            after = await self.writer.apply(objects, step)
        except StatusError as error:
            # kcp may have stored it all the same, and then no later look would find a loss to report.
            for notice in notices(facts, step):
                if notice.step == LOST and error.code >= 500:
                    self.reporter.report(objects, notice)
            raise
        for notice in notices(facts, step):
            self.reporter.report(after or objects, notice)
        return after
