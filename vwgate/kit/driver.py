"""Runs one job for every workspace that waits at one endpoint, and releases each when its job has succeeded."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import structlog

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.history import Archive
from proxy.client.backoff import Backoff
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from proxy.client.timeouts import RequestTimeout
from proxy.client.workqueue import WorkQueue
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING
from routing.targets import join_path
from vwgate.endpoint import Doc, Endpoint, NotWaitingError, cluster_of
from vwgate.errors import UserError
from vwgate.kit.retry_after import RetryAfter, requested_retry
from vwgate.kit.workspace import Workspace, deletion_time

Job = Callable[[Workspace], Awaitable[object]]

_REFUSED_SECONDS = 6.0  # a little longer than the gateway caches a denial
# A tenant can make the path 256 KB long, and Linux starts no program that has a variable of over 128 KB.
_MAX_PATH = 4096
_MAX_LOGGED = 1000

log = structlog.get_logger()


class _Sighting(NamedTuple):
    """All that is kept of a watched LogicalCluster."""

    cluster: str
    waits: bool


class _AttemptResult(Enum):
    RELEASED = auto()
    NOT_WAITING = auto()  # it was released by someone else, or is gone
    UNFINISHED = auto()


@dataclass
class _Run:
    uid: str
    succeeded: bool = False
    reason: str = ""  # for its release


class Driver:
    """`slots` limits the runs, and may be shared between drivers. After `stop`, runs go on but no new one starts."""

    def __init__(
        self,
        endpoint: Endpoint,
        job: Job,
        *,
        base_url: str,
        timeout: float,
        backoff: Backoff,
        slots: asyncio.Semaphore,
        stop: asyncio.Event,
    ) -> None:
        self._endpoint = endpoint
        self._job = job
        self._base_url = base_url
        self._timeout = timeout
        self._slots = slots
        self._stop = stop
        self._queue: WorkQueue[str] = WorkQueue(backoff)
        self._waiting: set[str] = set()  # as the watch last saw them
        # The latest run for each cluster, while the cluster waits without a break. After a success, only a failed
        # release is repeated.
        self._runs: dict[str, _Run] = {}

    async def once(self) -> bool:
        """Tries each workspace that waits now. True if none of them is left waiting."""

        async def attempt(cluster: str) -> bool:
            async with self._slots:
                outcome = _AttemptResult.UNFINISHED if self._stop.is_set() else await self._attempt(cluster)
            return outcome in (_AttemptResult.RELEASED, _AttemptResult.NOT_WAITING)

        documents = await self._endpoint.listed()
        async with asyncio.TaskGroup() as tasks:
            attempts = [tasks.create_task(attempt(cluster_of(document))) for document in documents]
        return all(task.result() for task in attempts)

    async def run(self) -> None:
        give_up = time.monotonic() + _REFUSED_SECONDS

        def failed(error: StatusError) -> None:
            """Once a list has worked, a refusal is an outage to wait out."""
            if error.code in (401, 403, 404) and not reflector.synced.is_set() and time.monotonic() > give_up:
                raise UserError(f"cannot list the workspaces of {self._endpoint.audience}: {error}") from None

        store: KeyedStore[_Sighting] = KeyedStore(lambda sighting: sighting.cluster, self._changed)
        collection = Collection(self._endpoint.path, watch_seconds=60, longest_backoff=2)
        reflector = Reflector(
            self._endpoint.backend, collection, self._parse, store, key_of=lambda found: found.cluster, failed=failed
        )
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(reflector.run())
            dispatching = tasks.create_task(self._dispatch(reflector.synced, tasks))
            await self._stop.wait()
            watching.cancel()
            dispatching.cancel()

    def _parse(self, raw: bytes) -> _Sighting:
        document = decode(raw)
        return _Sighting(cluster_of(document), self._endpoint.waits(document))

    def _changed(self, old: _Sighting | None, new: _Sighting | None) -> None:
        if new and new.waits:
            self._waiting.add(new.cluster)
            self._queue.add_unless_delayed(new.cluster)
        elif old and old.waits:  # its backoff stays, or a tenant could reset that by removing the entry
            self._waiting.remove(old.cluster)
            self._runs.pop(old.cluster, None)

    async def _dispatch(self, synced: asyncio.Event, tasks: asyncio.TaskGroup) -> None:
        await synced.wait()
        audience = self._endpoint.audience
        log.info("watching", **{audience.lifecycle.role: audience.name}, waiting=len(self._waiting))
        while True:
            cluster = await self._queue.get()
            await self._slots.acquire()
            tasks.create_task(self._process(cluster))

    async def _process(self, cluster: str) -> None:
        """A cluster leaves the queue only when the watch agrees that it no longer waits.

        It may stop waiting and wait again between two lists, and then no event says so.
        """
        try:
            if cluster not in self._waiting or self._stop.is_set():
                self._queue.forget(cluster)
                self._runs.pop(cluster, None)
                return
            outcome = await self._attempt(cluster)
            if isinstance(outcome, RetryAfter):
                self._queue.add_after(cluster, outcome.seconds)
                return
            if outcome is _AttemptResult.RELEASED:
                self._queue.forget(cluster)
            self._queue.add_rate_limited(cluster, outcome if isinstance(outcome, BaseException) else None)
        finally:
            self._queue.done(cluster)
            self._slots.release()

    async def _attempt(self, cluster: str) -> _AttemptResult | BaseException:
        """Logs what came of it, and returns a failure as a value."""
        try:
            document = await self._endpoint.get(cluster)
            if document is None:
                self._runs.pop(cluster, None)
                return _AttemptResult.NOT_WAITING
            workspace, uid = await self._workspace(cluster, document), document["metadata"]["uid"]
            run = self._runs.get(cluster)
            if not (run and run.succeeded and run.uid == uid):
                self._runs[cluster] = run = _Run(uid)
                if (failure := await self._run_job(workspace, run)) is not None:
                    return _report(cluster, failure)
                run.succeeded = True
            if cluster not in self._runs:
                # Meanwhile its content was closed to the job, which may have taken that for "nothing to do".
                log.info("stopped waiting during the run; nothing was released", cluster=cluster)
                return _AttemptResult.UNFINISHED
            await self._endpoint.release(cluster, uid=uid, reason=run.reason)
        except NotWaitingError:
            self._runs.pop(cluster, None)
            log.info("no longer waits; nothing was released", cluster=cluster)
            return _AttemptResult.NOT_WAITING
        except Exception as error:  # noqa: BLE001  one workspace's trouble must not stop the others
            return _report(cluster, error)
        self._runs.pop(cluster, None)
        log.info("released", cluster=cluster, path=_shorten(workspace.path, _MAX_LOGGED))
        return _AttemptResult.RELEASED

    async def _run_job(self, workspace: Workspace, run: _Run) -> BaseException | None:
        """The job has a task of its own, so that a cancellation of its making is not mistaken for the driver's."""

        async def failure_of_job() -> BaseException | None:
            try:
                # Only the archiver returns this. What any other handler returns is ignored, and may be a secret.
                if isinstance(result := await self._job(workspace), Archive):
                    run.reason = result.as_reason()
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # noqa: BLE001  also CancelledError, SystemExit and groups of them
                return error
            return None

        try:
            async with RequestTimeout(self._timeout), asyncio.TaskGroup() as tasks:
                task = tasks.create_task(failure_of_job())
        except TimeoutError:
            return UserError(f"timed out after {self._timeout:g} s")
        return UserError("the handler's task was cancelled") if task.cancelled() else task.result()

    async def _workspace(self, cluster: str, document: Doc) -> Workspace:
        audience, metadata = self._endpoint.audience, await self._endpoint.workspace(cluster)
        return Workspace(
            cluster=cluster,
            path=_shorten(document["metadata"]["annotations"].get(kcp.PATH_ANNOTATION, cluster), _MAX_PATH),
            object=document,
            server=self._base_url + audience.prefix + join_path("clusters", cluster),
            deletion_timestamp=deletion_time(document) if audience.lifecycle is TERMINATING else None,
            labels=metadata.labels,
            annotations=metadata.annotations,
        )


def _report(cluster: str, error: BaseException) -> BaseException:
    if retry := requested_retry(error):
        log.info("not yet", cluster=cluster, reason=_shorten(str(retry.reason), _MAX_LOGGED), seconds=retry.seconds)
        return retry
    expected = isinstance(error, StatusError | UserError)
    why = str(error) if expected else "".join(traceback.format_exception_only(error)).strip()
    # As text, since structlog's default way to show an exception includes its frames' locals, and so the token.
    trace = {} if expected else {"exception": "".join(traceback.format_exception(error)).rstrip()}
    log.error("failed; nothing was released", cluster=cluster, error=_shorten(why, _MAX_LOGGED), **trace)
    return error


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
