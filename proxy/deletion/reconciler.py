"""Takes the steps for one workspace, until the policy has none left."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from proxy.deletion.evidence import LiveReader, WorkspacePair
from proxy.deletion.facts import Evidence
from proxy.deletion.gatherer import Environment, Gatherer
from proxy.deletion.notices import notices
from proxy.deletion.policy import decide
from proxy.deletion.reporter import Reporter
from proxy.deletion.steps import UpdateWorkspace
from proxy.deletion.writer import Writer
from routing.apierrors import unavailable

_MAX_ROUNDS = 24
_EVIDENCE_SECONDS = 1.0  # after which what was read from kcp no longer counts as fresh


class ReconcileResult(NamedTuple):
    objects: WorkspacePair  # as they were last seen
    types: Collection[str]  # on which the decision depends
    look_again: datetime | None = None
    unfinished: bool = False
    used_kcp: bool = False  # the cache alone did not settle it


@dataclass(frozen=True)
class Reconciler:
    environment: Environment
    writer: Writer
    reporter: Reporter

    async def reconcile(self, objects: WorkspacePair, *, protect_only: bool = False) -> ReconcileResult:
        """With `protect_only` it writes only to the Workspace and reads nothing, so no tenant can keep it waiting."""
        live, gatherer = LiveReader(self.environment.lookup), Gatherer(self.environment)
        gathered_at = None
        for number in range(_MAX_ROUNDS):
            facts = await gatherer.facts(objects)
            gathered_at = gathered_at or time.monotonic()
            wanted, look_again = decide(facts)
            if wanted is None:
                return ReconcileResult(objects, facts.types, look_again, used_kcp=number > 0)
            if protect_only and (wanted.evidence or not isinstance(wanted.step, UpdateWorkspace)):
                return ReconcileResult(objects, facts.types, unfinished=True, used_kcp=number > 0)

            if wanted.evidence not in gatherer.evidence:
                if Evidence.OBJECTS in wanted.evidence & ~gatherer.evidence:
                    objects = await live.objects(objects)
                gatherer, gathered_at = Gatherer(self.environment, gatherer.evidence | wanted.evidence), None
                continue
            after = await self.writer.apply(objects, wanted.step)
            for notice in notices(facts, wanted.step):
                self.reporter.report(after or objects, notice)
            objects = after or await live.objects(objects)
            if time.monotonic() - gathered_at > _EVIDENCE_SECONDS:
                gatherer, gathered_at = Gatherer(self.environment), None
        raise unavailable("its objects do not stay as the gateway writes them; look for a mutating webhook on them")
