"""Decorate a function, and it is run for each workspace that waits for your terminator or initializer."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import structlog
from kubernetes_asyncio.client import ApiClient, ApiException

from proxy.client.backend import Backend, BackendError, retry_after_details
from proxy.client.backoff import Backoff
from proxy.client.retry import outlast_outage
from proxy.client.tasks import stop_on_signal, unless_stopped
from routing.apierrors import StatusError
from routing.lifecycle import INITIALIZING, TERMINATING, Audience, Lifecycle
from vwgate.endpoint import Endpoint, by_cluster_name, parse_audience
from vwgate.errors import UserError
from vwgate.kit.api_client import open_api
from vwgate.kit.driver import Driver
from vwgate.kit.gateway_url import await_gateway, find_gateway
from vwgate.kit.workspace import Workspace
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource
from vwgate.logs import configure_logging

Handler = Callable[[Workspace, ApiClient], Awaitable[object]]
H = TypeVar("H", bound=Handler)


log = structlog.get_logger()


class Controller:
    """Delivery is at least once: after a crash, a timeout or an error, a handler runs again for the same workspace.

    Times are in seconds. `timeout` bounds one run, and `grace` is how long runs may go on after a stop.
    """

    def __init__(
        self,
        connection: Connection | None = None,
        *,
        concurrency: int = 8,
        timeout: float = 600.0,
        backoff: float = 1.0,
        max_backoff: float = 60.0,
        grace: float = 25.0,
    ) -> None:
        if min(concurrency, timeout, backoff, max_backoff) <= 0:
            raise ValueError("concurrency, timeout, backoff and max_backoff must be more than 0")
        self._connection = connection or Connection()
        self._concurrency = concurrency
        self._timeout = timeout
        self._backoff = Backoff(backoff, max_backoff)
        self._grace = grace
        self._handlers: dict[Audience, Handler] = {}

    def terminator(self, name: str) -> Callable[[H], H]:
        """The function runs for each deleted workspace that waits for `name`, which is released when it returns."""
        return self._register(TERMINATING, name)

    def initializer(self, name: str) -> Callable[[H], H]:
        """The function runs for each new workspace that waits for `name`, which is released when it returns."""
        return self._register(INITIALIZING, name)

    def run(self, *, once: bool = False) -> None:
        """A program's main loop, until SIGTERM or Ctrl-C. With `once`, it tries those that wait now and ends."""

        async def main() -> None:
            await self.serve(stop_on_signal(), once=once)

        if not structlog.is_configured():
            configure_logging()
        try:
            asyncio.run(main())
        except UserError as error:
            sys.exit(error.line())

    async def serve(self, stop: asyncio.Event | None = None, *, once: bool = False) -> None:
        """The same inside a running event loop, until `stop` is set. It raises UserError where `run` would exit."""
        if not self._handlers:
            raise UserError("the controller has no handler; decorate one with @controller.terminator(NAME)")
        try:
            await self._serve(stop or asyncio.Event(), once=once)
        except* (UserError, StatusError) as errors:
            error: BaseException = errors
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise UserError(str(error)) from None

    async def _serve(self, stop: asyncio.Event, *, once: bool) -> None:
        connection, audiences = self._connection, [*self._handlers]
        # A person may take minutes to sign in, and a stop must not wait for that.
        if not await unless_stopped(KubeconfigCredentialSource(connection).current(), stop):
            if once:
                raise UserError("stopped before the sign-in had ended; nothing was released")
            return
        url = await (find_gateway(connection, audiences) if once else await_gateway(connection, audiences, stop))
        if url is None:
            return
        credentials = KubeconfigCredentialSource(connection, url.base)
        with closing(Backend(url.base, credentials)) as backend:
            await self._drive(backend, url.base, credentials, stop, once=once)
        if once and url.shortfall:
            raise UserError(url.shortfall)

    async def _drive(
        self, backend: Backend, base: str, credentials: KubeconfigCredentialSource, stop: asyncio.Event, *, once: bool
    ) -> None:
        slots = asyncio.Semaphore(self._concurrency)
        handlers = await self._look_up_names(backend) if once else await self._wait_for_names(backend, stop)
        if not handlers:
            return
        drivers = [
            Driver(
                Endpoint(backend, audience),
                partial(_call, handler, credentials),
                base_url=base,
                timeout=self._timeout,
                backoff=self._backoff,
                slots=slots,
                stop=stop,
            )
            for audience, handler in handlers.items()
        ]
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(driver.once() if once else driver.run()) for driver in drivers]
            cutting_off = tasks.create_task(self._cut_off(stop, running))
            await asyncio.wait(running)
            cutting_off.cancel()
        if once and not all(not task.cancelled() and task.result() for task in running):
            raise UserError("some workspaces were not released; the log above says why")

    async def _look_up_names(self, backend: Backend) -> dict[Audience, Handler]:
        """The handlers, by the names that kcp writes in a LogicalCluster."""
        handlers: dict[Audience, Handler] = {}
        for written, handler in self._handlers.items():
            audience = await by_cluster_name(backend, written)
            if audience in handlers:
                raise UserError(f"{audience} has two handlers, under different names; remove one")
            handlers[audience] = handler
        return handlers

    async def _wait_for_names(self, backend: Backend, stop: asyncio.Event) -> dict[Audience, Handler]:
        """The same, but it waits out an outage. Empty if the controller is stopped first."""
        handlers = await outlast_outage(
            lambda: self._look_up_names(backend),
            stop,
            lambda error: log.warning("cannot look up a type's workspace; trying again", error=error.message),
        )
        return handlers or {}

    async def _cut_off(self, stop: asyncio.Event, running: list[asyncio.Task[bool | None]]) -> None:
        await stop.wait()
        await asyncio.sleep(self._grace)
        for task in running:
            task.cancel()

    def _register(self, lifecycle: Lifecycle, name: str) -> Callable[[H], H]:
        audience = parse_audience(lifecycle, name)

        def register(handler: H) -> H:
            is_async: bool = inspect.iscoroutinefunction(handler)
            if not is_async:
                raise TypeError(f"the handler of {audience} must be an async def")
            if audience in self._handlers:
                raise ValueError(f"{audience} has a handler already; a second would race it to the release")
            self._handlers[audience] = handler
            return handler

        return register


async def _call(handler: Handler, credentials: KubeconfigCredentialSource, workspace: Workspace) -> object:
    async with open_api(credentials, workspace.server) as api:
        try:
            return await handler(workspace, api)
        except ApiException as error:
            headers: Any = error.headers or {}
            if details := retry_after_details(headers.get("Retry-After", "")):
                raise BackendError(
                    error.status, f"the server answered {error.status} {error.reason}", details
                ) from error
            raise
