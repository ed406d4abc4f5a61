"""Ends an open request when it passes its deadline, or when its caller loses access."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from proxy.client.backend import BackendError
from proxy.http.call import Call
from routing.apierrors import StatusError, unavailable

_SWEEP_SECONDS = 0.25
_RECHECK_SECONDS = 5.0
# A stream outlives failing reviews for this long. With the 10 s for which an allow is cached, that stays under 30 s.
_UNVERIFIED_SECONDS = 15.0
_CONTENT_CHECK_SECONDS = 0.5  # with a sweep before and after it, that stays under 1 s

log = structlog.get_logger()


class _Supervised:
    """A `with` block that the supervisor can end. It cancels the block's task, and the block raises the reason."""

    __slots__ = ("_open", "_reason", "_task", "call", "checking_content", "tried", "verified")

    def __init__(self, open_requests: set["_Supervised"], call: Call) -> None:
        self.call = call
        self.verified = self.tried = call.started
        self.checking_content = False
        self._open = open_requests
        self._reason: StatusError | None = None
        task = asyncio.current_task()
        assert task is not None
        self._task = task

    def __enter__(self) -> None:
        self._open.add(self)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._open.remove(self)
        # If the client's leaving has cancelled the task as well, that cancellation goes on.
        if self._reason and not self._task.uncancel() and isinstance(error, asyncio.CancelledError):
            raise self._reason from None
        if isinstance(error, TimeoutError):
            raise _timed_out(self.call) from None

    def end(self, reason: StatusError) -> None:
        if self._reason is None and self in self._open:
            self._reason = reason
            self._task.cancel()


class Supervisor:
    def __init__(self, recheck: Callable[[Call], Awaitable[None]]) -> None:
        self.ending_watches = False
        self._open: set[_Supervised] = set()
        self._recheck = recheck

    def supervise(self, call: Call) -> _Supervised:
        call.deadline = call.started + call.timeout
        return _Supervised(self._open, call)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                now = time.monotonic()
                for request in self._open:
                    call = request.call
                    if self.ending_watches and call.is_watch:
                        request.end(unavailable("the gateway is shutting down; watch again"))
                    elif now > call.deadline:
                        request.end(_timed_out(call))
                    elif call.stream and now - request.verified > _UNVERIFIED_SECONDS:
                        request.end(_unconfirmed())
                    elif now - request.tried > _RECHECK_SECONDS:
                        request.tried = now
                        tasks.create_task(self._check_grant(request))
                    if call.content_check and not request.checking_content and now - call.started > _SWEEP_SECONDS:
                        request.checking_content = True
                        tasks.create_task(_check_content(request))

    async def _check_grant(self, request: _Supervised) -> None:
        asked = time.monotonic()  # a slow answer says nothing about the time since
        failure = await _failure_of(self._recheck(request.call), request.call.timeout)
        if failure is None:
            request.verified = max(request.verified, asked)
        elif failure.code in (401, 403):
            request.end(failure)


async def _check_content(request: _Supervised) -> None:
    call = request.call
    assert call.content_check is not None
    # The short bound is for streams. A request that still waits for its answer has a deadline of its own.
    if failure := await _failure_of(call.content_check(), _CONTENT_CHECK_SECONDS if call.stream else call.timeout):
        request.end(failure)
    request.checking_content = False


async def _failure_of(check: Awaitable[None], timeout: float) -> StatusError | None:
    try:
        async with asyncio.timeout(timeout):
            await check
    except StatusError as error:
        return unavailable(error.message) if isinstance(error, BackendError) else error
    except Exception as error:  # one request's trouble may end that request, and never the supervisor
        if not isinstance(error, TimeoutError):
            log.exception("a check of an open request failed")
        return _unconfirmed()
    return None


def _unconfirmed() -> StatusError:
    return unavailable("the caller's access could not be confirmed; try again shortly")


def _timed_out(call: Call) -> StatusError:
    return StatusError(504, f"the request made no progress for {call.timeout:g} s; try again, or ask for less")
