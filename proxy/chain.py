"""The filter chain: every request's whole way through the gateway."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from authz.authentication import Authenticator, refuse_impersonation, webhook_caller
from authz.oidc import OidcIssuer
from authz.reviews import Action, TokenReviewer
from authz.users import User
from proxy.client.backend import BackendError
from proxy.delegation import fetch_json
from proxy.handlers import rendering
from proxy.handlers.discovery import missing, unsupported
from proxy.http.call import Call
from proxy.http.limits import Limits
from proxy.http.listener import check_head, error_response
from proxy.http.supervisor import Supervisor
from proxy.http.tls import ServingTls, read_secret
from proxy.settings import Settings
from proxy.wiring import Components
from routing.apierrors import StatusError, unavailable
from routing.route import Kind, parse_route

_CLIENT_LEFT = 499

log = structlog.get_logger()


class Chain:
    def __init__(self, settings: Settings, components: Components, limits: Limits, tls: ServingTls) -> None:
        self.stopping = False
        self.supervisor = Supervisor(self._recheck)
        self._components, self._limits, self._tls, self._timeout = components, limits, tls, settings.request_timeout
        oidc = OidcIssuer(settings.oidc, partial(fetch_json, settings.oidc_ca_file)) if settings.oidc else None
        self._authenticator = Authenticator(TokenReviewer(components.reviews), settings.front_proxy, oidc)
        self._webhook_secret_file = settings.webhook_secret_file
        self._log = log.bind()
        self._handlers = {**components.handlers, Kind.METRICS: self._serve_metrics}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """The one place where a refusal becomes a Status, and where the outcome is recorded."""
        call, code = Call(request, self._timeout), _CLIENT_LEFT
        try:
            try:
                response = await self._filter(call)
            except BackendError as error:
                response = await _fail(call, unavailable(f"the backend refused the gateway: {error.message}"))
            except StatusError as error:
                response = await _fail(call, error)
            except Exception as error:
                if not (isinstance(error, ConnectionError) and call.stream):
                    log.exception("request failed", id=call.id)
                response = await _fail(
                    call, StatusError(500, f"internal error; look for {call.id} in the gateway's log")
                )
            if call.stream is None:
                call.stamp(response)
                if self.stopping:
                    response.force_close()
            code = response.status
            return response
        finally:
            self._record(call, call.stream.status if call.stream else code)

    async def _filter(self, call: Call) -> web.StreamResponse:
        """Each step refuses by raising. They share one coroutine, since a request pays for each that it waits in."""
        request = call.request
        check_head(request)
        call.route = route = parse_route(
            request.method, request.raw_path, ",".join(request.headers.getall("Accept", ()))
        )
        if route.kind is Kind.PROBE:  # the only requests that need no credential
            return self._probe(route.segments[0])
        self._require_ready()
        call.user = await self._identify(call)
        refuse_impersonation(request.headers)
        # The first needs the user. The second sets the deadline, and ends a stream when its access ends.
        with self._limits.admit(call), self.supervisor.supervise(call):
            if route.audience:
                await self._components.reviewer.require(call.user, route.audience)
            return await self._handlers.get(route.kind, _refuse)(call)

    def _probe(self, name: str) -> web.Response:
        if name == "readyz" and self.stopping:
            raise unavailable("the gateway is shutting down; use another replica")
        if name != "livez":
            self._require_ready()
        return web.Response(text="ok")

    def _require_ready(self) -> None:
        if not self._components.ready():
            raise unavailable("the gateway is still reading the shards; try again shortly")

    async def _identify(self, call: Call) -> User:
        if call.route.kind is Kind.ADMISSION and call.route.segments[2:]:
            return webhook_caller(call.route.segments[2], read_secret(self._webhook_secret_file))
        return await self._authenticator.user(call.request.headers, self._tls.peer(call.request))

    async def _recheck(self, call: Call) -> None:
        user = await self._identify(call)
        if user != call.user:
            raise StatusError(401, "Unauthorized: the caller's identity has changed; send the request again")
        if call.route.audience:
            await self._components.reviewer.require(user, call.route.audience)

    async def _serve_metrics(self, call: Call) -> web.StreamResponse:
        if not await self._components.reviewer.allows(call.user, self._components.home, Action("get", path="/metrics")):
            raise StatusError(403, 'metrics need verb "get" on the non-resource URL "/metrics"; grant it in root')
        body = generate_latest(self._components.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def _record(self, call: Call, code: int) -> None:
        route, seconds = getattr(call, "route", None), time.monotonic() - call.started
        kind = route.kind if route else "invalid"
        self._components.metrics.observe(kind, code, None if route and call.is_watch else seconds)
        if kind is Kind.PROBE:
            return
        self._components.audit.call(call, code)
        level = logging.INFO if code >= 400 or call.notes else logging.DEBUG
        if self._log.is_enabled_for(level):
            self._log.log(
                level,
                "request",
                id=call.id,
                method=call.request.method,
                path=call.loggable_path[:1024],
                user=call.user.name if hasattr(call, "user") else None,
                code=code,
                seconds=round(seconds, 4),
                **call.notes,
            )


async def _refuse(call: Call) -> web.StreamResponse:
    if not call.route.audience:
        raise StatusError(404, "this path is not served with the flags that the gateway has; see vwgate serve --help")
    raise unsupported(call.route) if call.route.kind is Kind.UNSUPPORTED else missing(call.route)


async def _fail(call: Call, error: StatusError) -> web.StreamResponse:
    if call.stream is None:
        response = error_response(error)
        if "Upgrade" in call.request.headers:
            response.force_close()  # whatever follows a refused upgrade is not read as a request
        return response
    # A watch may end at any event, and its client comes back. Any other stream that ends early must look broken.
    with suppress(TimeoutError, ConnectionError):
        if call.is_watch:
            async with asyncio.timeout(0.1):
                if call.route.kind is Kind.WATCH and error.code != 503:
                    await call.stream.write(rendering.error_frame(error))
                await call.stream.write_eof()
            return call.stream
    call.abort()
    return call.stream
