"""The filter chain: the steps that every request passes, in order."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from functools import partial

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from authz.authentication import Authenticator, webhook_caller
from authz.impersonation import wanted_user
from authz.oidc import OidcIssuer
from authz.reviews import Action, TokenReviewer
from authz.users import User
from proxy.client.backend import BackendError
from proxy.delegation import fetch_json
from proxy.handlers import rendering
from proxy.handlers.discovery import missing, unsupported
from proxy.handlers.impersonator import Impersonator
from proxy.http.call import Call, RequestContext
from proxy.http.limits import Limits
from proxy.http.listener import check_head, error_response, mark_authenticated
from proxy.http.supervisor import Supervisor
from proxy.http.tls import ServingTls, read_secret
from proxy.settings import Settings
from proxy.wiring import Components
from routing.apierrors import DiscoveryError, StatusError, unavailable
from routing.route import Kind, Route, parse_route
from routing.upgrades import upgrade_of

_CLIENT_LEFT = 499

log = structlog.get_logger()


class Chain:
    def __init__(self, settings: Settings, components: Components, limits: Limits, tls: ServingTls) -> None:
        self.stopping = False
        self.supervisor = Supervisor(self._recheck)
        self._components, self._limits, self._tls, self._timeout = components, limits, tls, settings.request_timeout
        oidc = OidcIssuer(settings.oidc, partial(fetch_json, settings.oidc_ca_file)) if settings.oidc else None
        self._authenticator = Authenticator(
            TokenReviewer(components.reviews), settings.front_proxy, oidc, settings.drop_groups
        )
        self._impersonator = Impersonator(components.reviewer, components.lookup, settings.drop_groups)
        self._webhook_secret_file = settings.webhook_secret_file
        self._log = log.bind()
        self._handlers = {**components.handlers, Kind.METRICS: self._serve_metrics}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """The one place where a refusal becomes a Status, and where the outcome is recorded."""
        context, code = RequestContext(request), _CLIENT_LEFT
        try:
            try:
                response = await self._filter(context)
            except BackendError as error:
                response = await _fail(context, unavailable(f"the backend refused the gateway: {error.message}"))
            except StatusError as error:
                response = await _fail(context, error)
            except Exception as error:
                if not (isinstance(error, ConnectionError) and context.stream):
                    log.exception("request failed", id=context.id)
                response = await _fail(
                    context, StatusError(500, f"internal error; look for {context.id} in the gateway's log")
                )
            if context.stream is None:
                context.stamp(response)
            # Whatever follows a refused upgrade is not read as a request.
            if context.upgrade or (self.stopping and context.stream is None):
                response.force_close()
            code = response.status
            return response
        finally:
            self._record(context, context.stream.status if context.stream else code)

    async def _filter(self, context: RequestContext) -> web.StreamResponse:
        """Each step refuses by raising. They share one coroutine, because each further one would slow every request."""
        request = context.request
        check_head(request)
        context.route = route = parse_route(
            request.method, request.raw_path, ",".join(request.headers.getall("Accept", ()))
        )
        if "Upgrade" in request.headers:
            context.upgrade = upgrade_of(route, request.headers.getall("Connection", ()), request.headers["Upgrade"])
        if route.kind is Kind.PROBE:  # the only requests that need no credential
            return self._probe(*filter(None, route.segments))
        self._require_ready()
        context.user = user = await self._identify(request, route)
        mark_authenticated(request)
        call = Call(context, route, user, self._timeout)
        # The limits come after authentication, because they count by the real caller. The supervisor then sets the
        # request's deadline, and ends a stream if its caller loses access.
        with self._limits.admit(call), self.supervisor.supervise(call):
            if wanted := wanted_user(request.headers):
                context.user = call.user = user = await self._impersonator.user(user, wanted, route)
            if route.audience:
                await self._components.reviewer.require(user, route.audience)
            return await self._handlers.get(route.kind, _refuse)(call)

    def _probe(self, name: str, check: str = "") -> web.Response:
        if name == "readyz" and self.stopping:
            raise unavailable("the gateway is shutting down; use another replica")
        if name != "livez":
            self._require_ready()
        if check and not self._components.holds_current():
            raise unavailable("a watch that holds depend on is failing; see vwgate doctor")
        return web.Response(text="ok")

    def _require_ready(self) -> None:
        if not self._components.ready.is_set():
            raise unavailable("the gateway is still reading the shards; try again shortly")

    async def _identify(self, request: web.BaseRequest, route: Route) -> User:
        if route.kind is Kind.ADMISSION and route.segments[2:]:
            return webhook_caller(route.segments[2], read_secret(self._webhook_secret_file))
        return await self._authenticator.user(request.headers, self._tls.peer(request))

    async def _recheck(self, call: Call) -> None:
        user = await self._identify(call.request, call.route)
        if wanted := wanted_user(call.request.headers):
            if call.user.impersonator is None:
                return  # its first reviews are still under way
            user = await self._impersonator.user(user, wanted, call.route)
        if user != call.user:
            raise StatusError(401, "Unauthorized: the caller's identity has changed; send the request again")
        if call.route.audience:
            await self._components.reviewer.require(user, call.route.audience)

    async def _serve_metrics(self, call: Call) -> web.StreamResponse:
        if not await self._components.reviewer.allows(call.user, self._components.home, Action("get", path="/metrics")):
            raise StatusError(403, 'metrics need verb "get" on the non-resource URL "/metrics"; grant it in root')
        body = await self._components.metrics.scrape()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def _record(self, context: RequestContext, code: int) -> None:
        route, seconds = context.route, time.monotonic() - context.started
        kind = route.kind if route else "invalid"
        self._components.metrics.observe(kind, code, None if context.is_watch or code == 101 else seconds)
        if kind is Kind.PROBE:
            return
        self._components.audit.request(context, code)
        level = logging.INFO if code >= 400 or context.notes else logging.DEBUG
        if self._log.is_enabled_for(level):
            self._log.log(
                level,
                "request",
                id=context.id,
                method=context.request.method,
                path=context.loggable_path[:1024],
                user=context.user.attribution if context.user else None,
                code=code,
                seconds=round(seconds, 4),
                **context.notes,
            )


async def _refuse(call: Call) -> web.StreamResponse:
    if not call.route.audience:
        raise StatusError(404, "this path is not served with the flags that the gateway has; see vwgate serve --help")
    raise unsupported(call.route) if call.route.kind is Kind.UNSUPPORTED else missing(call.route)


async def _fail(context: RequestContext, error: StatusError) -> web.StreamResponse:
    if context.stream is None:
        response = error_response(error)
        if isinstance(error, DiscoveryError):
            response.headers["Warning"] = f"299 - {json.dumps(error.message)}"
        return response
    # A watch can be ended cleanly, because its client resumes it. Any other stream is cut, so that the client cannot
    # take a part of the answer for all of it.
    with suppress(TimeoutError, ConnectionError):
        if context.is_watch:
            async with asyncio.timeout(0.1):
                if context.route and context.route.kind is Kind.WATCH and error.code != 503:
                    await context.stream.write(rendering.error_frame(error))
                await context.stream.write_eof()
            return context.stream
    context.abort()
    return context.stream
