"""Undelete, purge and legal holds, under /vwgate/v1. The gateway asks kcp who may, and then acts in its own name."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from authz.documents import from_json
from authz.reviews import AccessReviewer, Action
from authz.users import MASTERS
from proxy.api import kcp
from proxy.api.durations import now
from proxy.api.records import LegalHold, Record, State
from proxy.cache.lookup import Lookup
from proxy.deletion import requests
from proxy.deletion.editor import RecordEditor
from proxy.deletion.evidence import WorkspacePair, cached_objects
from proxy.deletion.facts import Evidence, Facts
from proxy.deletion.gatherer import Gatherer
from proxy.deletion.policy import decide
from proxy.http.call import JSON, Call
from routing.apierrors import StatusError, excerpt, unavailable
from routing.route import is_cluster

_TENANCY = kcp.TENANCY[1]
_MAX_REASON = 512
_SETTLE_SECONDS = 20.0
_POLL_SECONDS = 0.02


class _Options(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    reason: str = ""
    freeze: bool = False
    dry_run: bool = False


class _Target(NamedTuple):
    parent: str  # if the workspace is gone, the last cluster on its path that exists
    name: str  # of the Workspace in that cluster
    objects: WorkspacePair | None


@dataclass(frozen=True)
class RecycleBin:
    lookup: Lookup
    editor: RecordEditor
    reviewer: AccessReviewer

    async def serve(self, call: Call) -> web.StreamResponse:
        match call.route.method, call.route.segments[2:]:
            case "GET", ("legalholds",):
                await self._require_legal_hold_verb(call)
                return _json(200, {"items": self._legal_holds()})
            case "POST", ("workspaces", workspace, "undelete"):
                return await self._undelete(call, workspace, await _options(call))
            case "POST", ("workspaces", workspace, "purge"):
                return await self._purge(call, workspace, await _options(call))
            case (("POST" | "DELETE"), ("workspaces", workspace, "legalholds")):
                return await self._legal_hold(call, workspace, await _options(call))
        raise StatusError(404, f"the gateway serves no {call.route.method} here; docs/routes.md lists its own paths")

    async def _undelete(self, call: Call, workspace: str, options: _Options) -> web.StreamResponse:
        parent, name, objects = await self._find(workspace)
        if not await self._allows(call, parent, Action("undelete", _TENANCY, "workspaces", name)):
            raise StatusError(
                403,
                f'user "{call.user.name}" may not undelete "{workspace}"; in its parent, grant verb "undelete" on '
                "workspaces.tenancy.kcp.io. If its parent is deleted too, undelete that first",
            )
        objects = await self._taken_up(_require_found(workspace, objects))
        url = (await (objects.shard or self.lookup.root).backend.credentials.current()).url
        change = partial(_undelete_at, url)
        record = await self._edit(call, "undeleted", workspace, objects, change, options)
        return await self._answer(record, options, partial(self._is_back, record.cluster))

    async def _purge(self, call: Call, workspace: str, options: _Options) -> web.StreamResponse:
        parent, name, objects = await self._find(workspace)
        objects = await self._taken_up(objects) if objects else None
        types = sorted(objects.record.retention) if objects and objects.record else []
        lacking = [entry for entry in types if not await self._may_purge(call, entry)]
        if lacking or not types:  # only someone who may see the Workspace learns more about it
            which = f"WorkspaceType {', '.join(lacking)}"
            sees = await self._allows(call, parent, Action("get", _TENANCY, "workspaces", name))
            if lacking or not sees:
                raise StatusError(
                    403,
                    f'user "{call.user.name}" may not purge "{workspace}"; that needs verb "purge" on '
                    f"{which if sees else 'each WorkspaceType that retains it'}",
                )

        def change(facts: Facts) -> Record:
            record = requests.purge(facts)
            if not record.retention.keys() <= set(types):
                raise StatusError(409, "the types that retain it have changed; try again")
            return record

        record = await self._edit(call, "purged", workspace, _require_found(workspace, objects), change, options)
        return await self._answer(record, options, partial(self._has_left_retention, record.cluster))

    async def _legal_hold(self, call: Call, workspace: str, options: _Options) -> web.StreamResponse:
        await self._require_legal_hold_verb(call)
        objects = _require_found(workspace, (await self._find(workspace)).objects)
        if call.route.method == "DELETE":
            done, change = "legal-hold-cleared", partial(requests.clear_legal_holds, reason=options.reason)
        elif options.reason.strip():
            hold = LegalHold(options.reason, call.user.name, now().replace(microsecond=0), options.freeze)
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
        objects: WorkspacePair,
        change: Callable[[Facts], Record],
        options: _Options,
        evidence: Evidence = Evidence.ANCESTORS | Evidence.DESCENDANTS,
    ) -> Record:
        async def edit() -> Record:
            record = await self.editor.edit(objects, change, evidence, dry_run=options.dry_run)
            if not options.dry_run:
                call.context.notes |= {f"vwgate/{done}": workspace, "vwgate/cluster": record.cluster}
                call.context.notes["vwgate/reason"] = options.reason
            return record

        try:
            return await call.uninterrupted(edit())
        except StatusError as error:
            error.message = f'workspace "{workspace}": {error.message}'
            raise

    async def _answer(self, record: Record, options: _Options, visible: Callable[[], bool]) -> web.Response:
        """202 says that the change is stored, and that the controller is still carrying it out."""
        complete = options.dry_run or await self._carried_out(record.cluster, visible)
        latest = record if options.dry_run else cached_objects(self.lookup, record.cluster).record or record
        document = {"path": self._path(latest), "record": msgspec.structs.replace(latest, manifest=None)}
        return _json(200 if complete else 202, document | {"complete": complete})

    async def _find(self, workspace: str) -> _Target:
        if not is_cluster(workspace):
            raise StatusError(400, f"{excerpt(workspace)} is no workspace; give a path or a cluster name")
        cluster, names = kcp.split_path(workspace)
        for name in names:
            child = await self.lookup.resolve(f"{cluster}:{name}")
            if child is None:
                return _Target(cluster, name, None)
            cluster = child
        await _wait_until(lambda: not names or cached_objects(self.lookup, cluster) != WorkspacePair(), 2)
        objects = cached_objects(self.lookup, cluster)
        subject = objects.workspace or objects.record
        if subject is None or not subject.parent:
            raise _gone(workspace)
        return _Target(subject.parent, subject.name, objects)

    async def _taken_up(self, objects: WorkspacePair) -> WorkspacePair:
        """A request that follows a DELETE at once waits for the controller to fix the retention."""
        objects = await self.editor.live.objects(objects)
        record = objects.record
        if record and record.state is State.LIVING and (objects.workspace is None or objects.workspace.deleted):
            await _wait_until(lambda: self._state(record.cluster) is not State.LIVING, 5)
            return await self.editor.live.objects(objects)
        return objects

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
        if not await _wait_until(visible, _SETTLE_SECONDS):
            return False
        for key in (cluster, *self.lookup.descendants(cluster), *self.lookup.ancestors(cluster)):
            while decide(await Gatherer(self.editor.environment).facts(cached_objects(self.lookup, key))).next_step:
                if time.monotonic() > deadline:
                    return False
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.sleep(0)
        return True

    def _legal_holds(self) -> list[dict[str, Any]]:
        names = {workspace.key for workspace in self.lookup.workspaces if workspace.record}
        for shard in self.lookup.shards.values():
            if not shard.known:
                raise unavailable(f'shard "{shard.name}" has not been read, so the list would not be whole')
            names.update(*shard.index.recorded_children.values())
        records = filter(None, (cached_objects(self.lookup, name).record for name in sorted(names)))
        return [
            {"path": self._path(record), "cluster": record.cluster, "state": record.state} | msgspec.to_builtins(hold)
            for record in records
            for hold in record.legal_holds
        ]

    def _path(self, record: Record) -> str:
        return f"{self.lookup.path_of(record.parent)}:{record.name}"

    async def _require_legal_hold_verb(self, call: Call) -> None:
        if not await self._allows(call, kcp.ROOT, Action("legal-hold", _TENANCY, "workspaces")):
            raise StatusError(
                403,
                f'user "{call.user.name}" may not manage legal holds; in root, grant verb "legal-hold" on '
                "workspaces.tenancy.kcp.io",
            )

    async def _may_purge(self, call: Call, entry: str) -> bool:
        cluster, _, name = entry.rpartition(":")
        return await self._allows(call, cluster, Action("purge", _TENANCY, "workspacetypes", name))

    async def _allows(self, call: Call, cluster: str, action: Action) -> bool:
        """Never from the cache of reviews, since these acts are rare and cannot be taken back."""
        return MASTERS in call.user.groups or await self.reviewer.allows_now(call.user, cluster, action)


def _undelete_at(url: str, facts: Facts) -> Record:
    return requests.undelete(facts, url + kcp.prefix_of(facts.cluster.name if facts.cluster else ""))


async def _options(call: Call) -> _Options:
    try:
        options = msgspec.convert(from_json(await call.body() or b"{}"), _Options)
    except msgspec.ValidationError as error:
        raise StatusError(400, f"the body may have reason, freeze and dryRun: {error}") from None
    if len(options.reason) > _MAX_REASON:
        raise StatusError(422, f"a reason may have {_MAX_REASON} characters; give a shorter one")
    options.dry_run |= "dryRun" in call.route.query
    return options


def _require_found(workspace: str, objects: WorkspacePair | None) -> WorkspacePair:
    if objects is None:
        raise _gone(workspace)
    return objects


def _gone(workspace: str) -> StatusError:
    return StatusError(404, f'workspace "{workspace}" is gone, or never existed; vwgate status lists the retained ones')


async def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True


def _json(status: int, document: object) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(document), headers=JSON)
