"""Requests that go on to the backend: a waiting workspace's content, its discovery, and everything passed through."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from aiohttp import web
from cachetools import LRUCache

from authz.content_rules import Rule, content_user, lifecycle_user, rules_allow
from authz.patches import APPLY
from authz.reviews import AccessReviewer, Action
from authz.users import User
from proxy.api import kcp
from proxy.cache.lookup import Located, Lookup, visible_cluster
from proxy.client.backend import Backend, BackendError
from proxy.client.backoff import Backoff, retry_after
from proxy.handlers import relay
from proxy.handlers.dead_ends import dead_end
from proxy.handlers.discovery import Discovery
from proxy.handlers.list import audience_of
from proxy.http.call import Call, Inspector
from routing.apierrors import StatusError, unavailable
from routing.lifecycle import LIFECYCLE_PHASES, Audience
from routing.route import WILDCARD, Route
from routing.targets import join_path

_PHASE_SECONDS = 5.0
_PHASE_BACKOFF = Backoff(0.02, 0.5)


class Content:
    def __init__(
        self, lookup: Lookup, reviewer: AccessReviewer, discovery: Discovery, screens: Sequence[relay.Screen]
    ) -> None:
        self._screens = screens
        self._lookup = lookup
        self._reviewer = reviewer
        self._discovery = discovery
        self._honoured: LRUCache[tuple[str, Audience], bool] = LRUCache(4096)

    async def reach(self, call: Call) -> web.StreamResponse:
        name = await self._lookup.resolve(call.route.cluster)
        found, user, rules = await self._decide(call.route, call.user, name)
        if rules:
            await self._await_phase(call.route, found, user)
            if call.route.info.verb in ("patch", "update"):
                await self._check_creation(call, found, user, rules)
        # If this held the call, the cycle would keep each request in memory until the next garbage collection.
        call.content_check = partial(self._recheck, call.route, call.user, name, user)
        return await self._relay(call, found.shard.backend, found.cluster.name, user)

    async def discover(self, call: Call) -> web.StreamResponse:
        """Serves discovery as the lifecycle group, also for a type that has no content rules.

        kcp deletes the workspace's RBAC soon after its deletion, and from then on a request as the owner would get 403.
        """
        route, audience = call.route, audience_of(call.route)
        name = None if route.cluster == WILDCARD else await self._lookup.resolve(route.cluster)
        if found := await visible_cluster(self._lookup.scope(route.shard), name, audience, cached=True):
            user = lifecycle_user(call.user, audience)
            await self._await_phase(route, found, user)
            response = await relay.send(call, found.shard.backend, found.cluster.name, user)
            # A kcp that has no lifecycle groups answers 403. The gateway then answers by itself.
            if response.status != 403:
                return await relay.answer(call, found.shard.backend, response)
            response.close()
        return await self._discovery.answer(route, call.request.headers.get("User-Agent", ""))

    async def pass_through(self, call: Call) -> web.StreamResponse:
        route, lookup = call.route, self._lookup
        if not route.cluster and route.segments[:1] != ("services",) and (home := call.user.real.account_cluster):
            # kcp reads this from the token, which is not sent on. The screens must see the cluster that kcp will.
            call.route = call.context.route = route = replace(route, cluster=home)
        name, missing = await lookup.follow(route.cluster)
        if missing:
            raise await dead_end(lookup, self._reviewer, call.user, route, name, missing)
        if route.shard:
            shard = lookup.scope(route.shard)[route.shard]
        elif name == WILDCARD and len(lookup.shards) > 1 and route.info.resource:
            raise StatusError(400, "a wildcard reaches one shard only; choose it with /shards/<name>/clusters/*")
        else:
            shard = (await lookup.shard_of(name) if name not in ("", WILDCARD) else None) or lookup.root
        return await self._relay(call, shard.backend, name, call.user)

    async def _relay(self, call: Call, backend: Backend, cluster: str, user: User) -> web.StreamResponse:
        inspectors = []
        if call.route.method != "GET":
            inspectors = [found for screen in self._screens if (found := await screen(call, backend, cluster, user))]
        if call.route.method == "DELETE" and call.route.info.resource.startswith("workspaces"):
            return await call.uninterrupted(_relay_delete(call, backend, cluster, user, inspectors))
        return await relay.answer(call, backend, await relay.send(call, backend, cluster, user, inspectors))

    async def _visible(self, route: Route, name: str | None) -> Located:
        found = await visible_cluster(self._lookup.scope(route.shard), name, audience_of(route), cached=True)
        if found is None:
            raise StatusError(
                403,
                f'{route.audience} cannot access this workspace: cluster "{route.cluster}" does not wait for it; '
                "list logicalclusters to see those that do",
            )
        return found

    async def _decide(self, route: Route, caller: User, name: str | None) -> tuple[Located, User, tuple[Rule, ...]]:
        audience = audience_of(route)
        found = await self._visible(route, name)
        # kcp's built-in initializers, such as system:apibindings, have no type and act as the owner.
        built_in = audience.type_cluster == "system"
        rules = () if built_in else (await self._lookup.current_type(audience)).rules(audience.lifecycle)
        return found, content_user(caller, audience, rules, found.cluster.shown.owner, route.info), rules

    async def _recheck(self, route: Route, caller: User, name: str | None, user: User) -> None:
        if (await self._decide(route, caller, name))[1] != user:
            raise StatusError(403, "the type's content rules have changed; send the request again")

    async def _await_phase(self, route: Route, found: Located, user: User) -> None:
        """kcp honours a lifecycle group only once its authorizer has seen the phase follow the deletion."""
        key = (found.cluster.name, audience_of(route))
        deadline = found.cluster.shown.seen + _PHASE_SECONDS
        if key in self._honoured or (time.monotonic() > deadline and found.cluster.phase in LIFECYCLE_PHASES):
            return
        attempts = 0
        while not await self._group_in_force(user, found.cluster.name):
            if time.monotonic() > deadline:
                if found.cluster.phase in LIFECYCLE_PHASES or not route.info.resource:
                    return
                raise unavailable(f'cluster "{found.cluster.name}" is still in phase {found.cluster.phase}; try again')
            await asyncio.sleep(_PHASE_BACKOFF.delay(attempts := attempts + 1))
            found = await self._visible(route, found.cluster.name)
        self._honoured[key] = True

    async def _group_in_force(self, user: User, cluster: str) -> bool:
        try:
            # No RBAC rule short of "*" names this verb, so an allow can only come from the group.
            return await self._reviewer.allows_now(user, cluster, Action("vwgate-probe", path="/"))
        except StatusError as error:
            if seconds := retry_after(error):
                raise StatusError(503, error.message, {"retryAfterSeconds": int(seconds)}) from error
            return False  # this only decides how long to wait; the backend still judges the request

    async def _check_creation(self, call: Call, found: Located, user: User, rules: tuple[Rule, ...]) -> None:
        """Refuses an apply or a PUT that would create an object, unless a content rule allows `create`.

        kcp makes that check for ordinary users, but it allows the lifecycle group everything.
        """
        info = call.route.info
        applies = info.verb == "patch"
        if applies and not any(APPLY in value.lower() for value in call.request.headers.getall("Content-Type", ())):
            return
        if info.subresource or rules_allow(rules, replace(info, verb="create")):
            return
        try:
            target = join_path("clusters", found.cluster.name, *call.route.segments)
            await found.shard.backend.call("GET", target, accept=kcp.METADATA, user=user)
        except BackendError as error:
            if error.code != 404:
                raise
            if applies:
                raise StatusError(
                    403, f"this would create an object, and no rule of {call.route.audience} allows create"
                ) from None
            raise StatusError(404, error.message, error.details) from None


async def _relay_delete(
    call: Call, backend: Backend, cluster: str, user: User, inspectors: Sequence[Inspector]
) -> web.StreamResponse:
    """It waits for kcp's answer even if the caller has left, or hanging up would hide who deleted a workspace."""
    async with asyncio.timeout(call.timeout + 1):  # the supervisor's comes first, and gives the answer
        response = await relay.send(call, backend, cluster, user, inspectors)
        if response.status < 300 and call.context.on_success:
            call.context.on_success()
        return await relay.answer(call, backend, response)
