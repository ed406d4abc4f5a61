"""Watches over open requests, and ends one when its time or its access does."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import structlog
from aiohttp import web

from proxy.backend import BackendError
from proxy.calls import Call, Handler
from routing.errors import StatusError, unavailable

_SWEEP_SECONDS = 0.25
_RECHECK_SECONDS = 5.0
# A stream outlives failing reviews for this long. With the 10 s for which an allow is cached, that stays under 30 s.
_UNVERIFIED_SECONDS = 15.0
_CONTENT_CHECK_SECONDS = 0.5  # with a sweep before and after it, that stays under 1 s

log = structlog.get_logger()


@dataclass(slots=True)
class _Lease:
    verified: float
    tried: float
    checking_content: bool = False


class Warden:
    def __init__(self, recheck: Callable[[Call], Awaitable[None]]) -> None:
        self.calls: dict[Call, _Lease] = {}
        self.ending_watches = False
        self._recheck = recheck

    async def supervise(self, handler: Handler, call: Call) -> web.StreamResponse:
        call.deadline = call.started + call.timeout
        try:
            async with asyncio.timeout(None) as call.scope:
                self.calls[call] = _Lease(call.started, call.started)
                try:
                    return await handler(call)
                finally:
                    del self.calls[call]
        except TimeoutError:
            raise call.ended_by or _timed_out(call) from None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                now = time.monotonic()
                for call, lease in self.calls.items():
                    if self.ending_watches and call.is_watch:
                        call.end(unavailable("the gateway is shutting down; watch again"))
                    elif now > call.deadline:
                        call.end(_timed_out(call))
                    elif call.stream and now - lease.verified > _UNVERIFIED_SECONDS:
                        call.end(_unconfirmed())
                    elif now - lease.tried > _RECHECK_SECONDS:
                        lease.tried = now
                        tasks.create_task(self._check_grant(call, lease))
                    if call.content_check and not lease.checking_content and now - call.started > _SWEEP_SECONDS:
                        lease.checking_content = True
                        tasks.create_task(self._check_content(call, lease))

    async def _check_grant(self, call: Call, lease: _Lease) -> None:
        failure = await _failure_of(self._recheck(call), call.timeout)
        if failure is None:
            lease.verified = time.monotonic()
        elif failure.code in (401, 403):
            self._end(call, failure)

    async def _check_content(self, call: Call, lease: _Lease) -> None:
        assert call.content_check is not None
        # The short bound is for streams. A request that still waits for its answer has a deadline of its own.
        if failure := await _failure_of(call.content_check(), _CONTENT_CHECK_SECONDS if call.stream else call.timeout):
            self._end(call, failure)
        lease.checking_content = False

    def _end(self, call: Call, reason: StatusError) -> None:
        if call in self.calls:
            call.end(reason)


async def _failure_of(check: Awaitable[None], timeout: float) -> StatusError | None:
    try:
        async with asyncio.timeout(timeout):
            await check
    except StatusError as error:
        return unavailable(error.message) if isinstance(error, BackendError) else error
    except Exception as error:  # one request's trouble may end that request, and never the warden
        if not isinstance(error, TimeoutError):
            log.exception("a check of an open request failed")
        return _unconfirmed()
    return None


def _unconfirmed() -> StatusError:
    return unavailable("the caller's access could not be confirmed; try again shortly")


def _timed_out(call: Call) -> StatusError:
    return StatusError(504, f"the request made no progress for {call.timeout:g} s; try again, or ask for less")
