"""Undelete, purge and legal holds, under /vwgate/v1. The gateway asks kcp who may, and then acts in its own name."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from authz.reviews import AccessReviewer, Action
from proxy.api import kcp
from proxy.api.records import LegalHold, Record, State
from proxy.api.summary import NOT_FROZEN
from proxy.api.tenancy import is_cluster_name
from proxy.cache.lookup import Lookup
from proxy.deletion.editor import RecordEditor
from proxy.deletion.evidence import LocatedPair, cached_objects
from proxy.deletion.gatherer import Gatherer
from proxy.deletion.policy import requests
from proxy.deletion.policy.decision import decide
from proxy.deletion.policy.facts import Evidence, Facts
from proxy.deletion.policy.history_entries import Act
from proxy.handlers.acts import POLL_SECONDS, ActOptions, act_options, json_answer, may, wait_until
from proxy.handlers.history_reader import HistoryReader
from proxy.handlers.pause_switch import PauseSwitch
from proxy.http.call import Call
from routing.apierrors import StatusError, unavailable
from routing.operations import Operation, parse_operation

_TENANCY = kcp.TENANCY[1]
_SETTLE_SECONDS = 20.0
# The step in the history, by the audit log's word for it. A legal hold that is set has its user in the record.
_STEPS = {"undeleted": "undelete", "purged": "purge", "legal-hold-cleared": "legal-hold-cleared"}


class _Target(NamedTuple):
    parent: str  # if the workspace is gone, the last cluster on its path that exists
    name: str  # of the Workspace in that cluster
    objects: LocatedPair | None


@dataclass(frozen=True)
class RecycleBin:
    lookup: Lookup
    editor: RecordEditor
    reviewer: AccessReviewer
    switch: PauseSwitch
    history: HistoryReader

    async def serve(self, call: Call) -> web.StreamResponse:
        operation, workspace = parse_operation(call.route.method, call.route.segments)
        match operation:
            case Operation.LIST_LEGAL_HOLDS:
                await self._require_legal_hold_verb(call)
                return json_answer(200, {"items": self._legal_holds()})
            case Operation.GET_PAUSE:
                return await self.switch.show(call)
            case Operation.PAUSE:
                return await self.switch.pause(call)
            case Operation.RESUME:
                return await self.switch.resume(call)
            case Operation.UNDELETE:
                return await self._undelete(call, workspace, await act_options(call))
            case Operation.PURGE:
                return await self._purge(call, workspace, await act_options(call))
            case Operation.SET_LEGAL_HOLD | Operation.CLEAR_LEGAL_HOLDS:
                return await self._legal_hold(call, workspace, await act_options(call))
        raise AssertionError(f"Inspection answers {operation}")

    async def _undelete(self, call: Call, workspace: str, options: ActOptions) -> web.StreamResponse:
        parent, name, objects = await self._find(workspace)
        if not await self._allows(call, parent, Action("undelete", _TENANCY, "workspaces", name)):
            raise StatusError(
                403,
                f'user "{call.user.name}" may not undelete "{workspace}"; in its parent, grant verb "undelete" on '
                "workspaces.tenancy.kcp.io. If its parent is deleted too, undelete that first",
            )
        if objects is None and (when := await self.history.when_gone(workspace, parent)):
            raise StatusError(404, f'workspace "{workspace}" is gone: {when}; see vwgate history')
        objects = await self._taken_up(_require_found(workspace, objects))
        url = (await (objects.shard or self.lookup.root).backend.credentials.current()).url
        change = partial(_undelete_at, url)
        record = await self._edit(call, "undeleted", workspace, objects, change, options)
        return await self._answer(record, options, partial(self._is_back, record.cluster))

    async def _purge(self, call: Call, workspace: str, options: ActOptions) -> web.StreamResponse:
        parent, name, objects = await self._find(workspace)
        objects = await self._taken_up(objects) if objects else None
        types = sorted(objects.record.retention) if objects and objects.record else []
        for_platform = await self._allows(call, kcp.ROOT, Action("purge", _TENANCY, "workspacetypes"))
        lacking = await self._lacking_grants(call, objects.key if objects else "", types, for_platform=for_platform)
        if lacking or not types:  # only someone who may see the Workspace learns more about it
            sees = await self._allows(call, parent, Action("get", _TENANCY, "workspaces", name))
            if lacking or not (sees or for_platform):
                which = f"WorkspaceType {', '.join(lacking)}" if sees else "each WorkspaceType that retains it"
                raise _may_not_purge(call, workspace, which)

        def change(facts: Facts) -> Record:
            record = requests.purge(facts)
            if not record.retention.keys() <= set(types):
                raise StatusError(409, "the types that retain it have changed; try again")
            if not (types or for_platform):  # the gateway keeps it for a reason of its own
                raise _may_not_purge(call, workspace, "all WorkspaceTypes in root")
            return record

        record = await self._edit(call, "purged", workspace, _require_found(workspace, objects), change, options)
        return await self._answer(record, options, partial(self._has_left_retention, record.cluster))

    async def _lacking_grants(self, call: Call, top: str, types: list[str], *, for_platform: bool) -> list[str]:
        """kcp honours no grant in a frozen workspace.

        So whoever may purge every type in root stands in for one there, and a type in the deleted tree itself follows
        the types outside it.
        """
        tree, lacking = {top, *self.lookup.descendants(top)}, []
        outside = [entry for entry in types if entry.rpartition(":")[0] not in tree]
        for entry in outside or types:
            home, _, name = entry.rpartition(":")
            found = self.lookup.cluster(home)
            closed = found is None or found.deleted or found.phase == kcp.FROZEN_PHASE or home in tree
            purge = Action("purge", _TENANCY, "workspacetypes", name)
            if not (for_platform if closed else await self._allows(call, home, purge)):
                lacking.append(entry)
        return lacking

    async def _legal_hold(self, call: Call, workspace: str, options: ActOptions) -> web.StreamResponse:
        await self._require_legal_hold_verb(call)
        objects = _require_found(workspace, (await self._find(workspace, may_know=True)).objects)
        if call.route.method == "DELETE":
            done, change = "legal-hold-cleared", partial(requests.clear_legal_holds, reason=options.reason)
        elif options.reason.strip():
            hold = LegalHold(options.reason, call.user.attribution, self._now(), options.freeze)
            done, change = "legal-hold-set", partial(requests.set_legal_hold, hold=hold)
        else:
            raise StatusError(422, "a legal hold needs a reason, such as a case number")
        # It must not wait for a shard that only a relative is on.
        record = await self._edit(call, done, workspace, objects, change, options, Evidence.NONE)
        return await self._answer(record, options, partial(self._is_cached, record))

    async def _edit(
        self,
        call: Call,
        done: str,
        workspace: str,
        objects: LocatedPair,
        change: Callable[[Facts], Record],
        options: ActOptions,
        evidence: Evidence = Evidence.ANCESTORS | Evidence.DESCENDANTS | Evidence.PAUSE,
    ) -> Record:
        async def edit() -> Record:
            act = Act(_STEPS[done], call.user.attribution, options.reason) if done in _STEPS else None
            record = await self.editor.edit(objects, change, evidence, dry_run=options.dry_run, act=act)
            if not options.dry_run:
                call.context.notes |= {f"vwgate/{done}": workspace, "vwgate/cluster": record.cluster}
                call.context.notes["vwgate/reason"] = options.reason
            return record

        try:
            return await call.uninterrupted(edit())
        except StatusError as error:
            error.message = f'workspace "{workspace}": {error.message}'
            raise

    async def _answer(self, record: Record, options: ActOptions, visible: Callable[[], bool]) -> web.Response:
        """202 says that the change is stored, and that the controller is still carrying it out."""
        complete = options.dry_run or await self._carried_out(record.cluster, visible)
        latest = record if options.dry_run else cached_objects(self.lookup, record.cluster).record or record
        document = {"path": self._path(latest), "record": msgspec.structs.replace(latest, manifest=None)}
        return json_answer(
            200 if complete else 202, document | {"complete": complete, "warnings": self._unfrozen(latest)}
        )

    def _unfrozen(self, record: Record) -> list[str]:
        below = filter(None, map(self.lookup.cluster, (record.cluster, *self.lookup.descendants(record.cluster))))
        inactive = [cluster.name for cluster in below if record.frozen and cluster.phase == kcp.INACTIVE_PHASE]
        return [f"{self.lookup.path_of(name)}: {NOT_FROZEN}" for name in inactive]

    async def _find(self, workspace: str, *, may_know: bool = False) -> _Target:
        """With `may_know`, the caller has been authorized for all workspaces, and an error says what is there."""
        cluster, names = kcp.split_path(workspace)
        for name in names:
            child = await self.lookup.resolve(f"{cluster}:{name}")
            if child is None or not await wait_until(partial(self._is_at, child, cluster, name), 2):
                if may_know and child and self.lookup.cluster(child):
                    raise StatusError(409, f'the cluster at "{workspace}" does not name that Workspace; see vwgate why')
                return _Target(cluster, name, None)
            cluster = child
        objects = cached_objects(self.lookup, cluster)
        subject = objects.workspace or objects.record
        if objects.cluster and subject is None and (cluster == kcp.ROOT or may_know):
            advice = "a legal hold goes on each of its children" if may_know else "it cannot have been deleted"
            raise StatusError(409, f'no Workspace owns the cluster "{workspace}", so {advice}')
        if subject is None or not subject.parent:
            raise _gone(workspace)
        return _Target(subject.parent, subject.name, objects)

    def _is_at(self, cluster: str, parent: str, name: str) -> bool:
        """A path follows claims, and one may lead to another tenant's cluster."""
        return self.lookup.parent_and_name(cluster) == (parent, name)

    async def _taken_up(self, objects: LocatedPair) -> LocatedPair:
        """A request that follows a DELETE at once waits for the controller to fix the retention."""
        objects = await self.editor.live.objects(objects)
        record = objects.record
        if record and record.state is State.LIVING and (objects.workspace is None or objects.workspace.deleted):
            await wait_until(lambda: self._state(record.cluster) is not State.LIVING, 5)
            return await self.editor.live.objects(objects)
        return objects

    def _now(self) -> datetime:
        return self.editor.environment.times(None).now.replace(microsecond=0)

    def _state(self, cluster: str) -> State | None:
        record = cached_objects(self.lookup, cluster).record
        return record.state if record else None

    def _has_left_retention(self, cluster: str) -> bool:
        return self._state(cluster) is not State.RETAINED

    def _is_back(self, cluster: str) -> bool:
        objects = cached_objects(self.lookup, cluster)
        workspace = objects.workspace
        return bool(workspace and not workspace.deleted and workspace.ready)

    def _is_cached(self, record: Record) -> bool:
        stored = cached_objects(self.lookup, record.cluster).record
        return stored is not None and stored.changed_at >= record.changed_at

    async def _carried_out(self, cluster: str, visible: Callable[[], bool]) -> bool:
        """Waits until the cache shows the change, and the policy has no step left for it or its relatives."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        if not await wait_until(visible, _SETTLE_SECONDS):
            return False
        for key in (cluster, *self.lookup.descendants(cluster), *self.lookup.ancestors(cluster)):
            while decide(await Gatherer(self.editor.environment).facts(cached_objects(self.lookup, key))).next_step:
                if time.monotonic() > deadline:
                    return False
                await asyncio.sleep(POLL_SECONDS)
            await asyncio.sleep(0)
        return True

    def _legal_holds(self) -> list[dict[str, Any]]:
        names = {workspace.key for workspace in self.lookup.workspaces if workspace.record or workspace.unsigned}
        for shard in self.lookup.shards.values():
            if not shard.known:
                raise unavailable(f'shard "{shard.name}" has not been read, so the list would not be whole')
            names.update(*shard.index.recorded_children.values())
        records = filter(None, (cached_objects(self.lookup, name).record for name in sorted(names)))
        return [
            {"path": self._path(record), "cluster": record.cluster, "state": record.state}
            | msgspec.to_builtins(hold)
            | self._reach(record.cluster)
            for record in records
            for hold in record.legal_holds
        ]

    def _reach(self, cluster: str) -> dict[str, list[str]]:
        """Whose archives the hold keeps. A restore gives a workspace a new cluster, and its archives name the old."""
        tree = [cluster, *self.lookup.descendants(cluster)]
        sources = (workspace.restored_from for workspace in filter(None, map(self.lookup.workspaces.get, tree)))
        covers = [name for name in dict.fromkeys((*tree, *sources)) if is_cluster_name(name) and name != kcp.ROOT]
        return {"covers": covers, "ancestors": [*self.lookup.ancestors(cluster)]}

    def _path(self, record: Record) -> str:
        return f"{self.lookup.path_of(record.parent)}:{record.name}"

    async def _require_legal_hold_verb(self, call: Call) -> None:
        if not await self._allows(call, kcp.ROOT, Action("legal-hold", _TENANCY, "workspaces")):
            raise StatusError(
                403,
                f'user "{call.user.name}" may not manage legal holds; in root, grant verb "legal-hold" on '
                "workspaces.tenancy.kcp.io",
            )

    async def _allows(self, call: Call, cluster: str, action: Action) -> bool:
        return await may(self.reviewer, call, cluster, action)


def _may_not_purge(call: Call, workspace: str, which: str) -> StatusError:
    return StatusError(403, f'user "{call.user.name}" may not purge "{workspace}"; that needs verb "purge" on {which}')


def _undelete_at(url: str, facts: Facts) -> Record:
    return requests.undelete(facts, url + kcp.prefix_of(facts.cluster.name if facts.cluster else ""))


def _require_found(workspace: str, objects: LocatedPair | None) -> LocatedPair:
    if objects is None:
        raise _gone(workspace)
    return objects


def _gone(workspace: str) -> StatusError:
    return StatusError(404, f'workspace "{workspace}" is gone, or never existed; vwgate status lists the retained ones')
