"""The switch that stops all destruction. It is stored in kcp, so every replica obeys it."""

from dataclasses import dataclass

import msgspec
from aiohttp import web

from authz.patches import MERGE
from authz.reviews import AccessReviewer, Action
from proxy.api import kcp
from proxy.api.stored_pause import Pause, pause_patch
from proxy.deletion.environment import Environment
from proxy.handlers.acts import act_options, json_answer, may, wait_until
from proxy.http.call import Call
from routing.apierrors import StatusError

_PAUSE, _INSPECT = (Action(verb, kcp.TENANCY[1], "workspaces") for verb in ("pause", "inspect"))


@dataclass(frozen=True)
class PauseSwitch:
    environment: Environment
    reviewer: AccessReviewer

    async def show(self, call: Call) -> web.StreamResponse:
        """Any tenant may learn why its deletion waits. The reason is for operators."""
        verdicts = [await self.reviewer.allows(call.user, kcp.ROOT, action) for action in (_INSPECT, _PAUSE)]
        return self._answer(self.environment.lookup.pause, with_details=any(verdicts))

    async def pause(self, call: Call) -> web.StreamResponse:
        options = await act_options(call)
        pause = Pause(options.reason, call.user.attribution, self.environment.times(None).now.replace(microsecond=0))
        await self._authorize(call)
        if not options.reason.strip():
            raise StatusError(422, "a pause needs a reason, for whoever will wonder why nothing is deleted")
        return await self._store(call, pause, "vwgate/paused", options.reason, dry_run=options.dry_run)

    async def resume(self, call: Call) -> web.StreamResponse:
        options = await act_options(call)
        await self._authorize(call)
        return await self._store(call, None, "vwgate/resumed", options.reason, dry_run=options.dry_run)

    async def _store(self, call: Call, pause: Pause | None, note: str, reason: str, *, dry_run: bool) -> web.Response:
        root = self.environment.lookup.root

        async def write() -> None:
            await root.backend.call(
                "PATCH", kcp.cluster_path(kcp.SHARD_CLUSTER), pause_patch(pause), content_type=MERGE
            )
            call.context.notes |= {note: "true", "vwgate/reason": reason}

        if not dry_run:
            await call.uninterrupted(write())
            await wait_until(lambda: self.environment.lookup.pause == pause, 2)
        return self._answer(pause, with_details=True)

    async def _authorize(self, call: Call) -> None:
        if not await may(self.reviewer, call, kcp.ROOT, _PAUSE):
            raise StatusError(
                403,
                f'user "{call.user.name}" may not pause or resume deletions; in root, grant verb "pause" on '
                "workspaces.tenancy.kcp.io",
            )

    def _answer(self, pause: Pause | None, *, with_details: bool) -> web.Response:
        alone = self.environment.paused
        details = msgspec.to_builtins(pause) if pause and with_details else {}
        return json_answer(200, {"paused": alone or pause is not None, "replicaPaused": alone} | details)
