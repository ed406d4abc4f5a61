"""Runs one job for every workspace that waits at one endpoint, and releases each when its job has succeeded."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from proxy.api import kcp
from routing.apierrors import StatusError
from routing.targets import join_path
from vwgate.endpoint import Doc, Endpoint, cluster_of
from vwgate.errors import UserError
from vwgate.kit.workspace import Workspace

Job = Callable[[Workspace], Awaitable[object]]

_REFUSED_SECONDS = 6.0  # a little longer than the gateway caches a denial

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Pace:
    timeout: float
    backoff: float
    max_backoff: float

    def delay(self, failures: int) -> float:
        return min(self.backoff * 2.0 ** min(max(failures - 1, 0), 32), self.max_backoff) * random.uniform(0.8, 1)


@dataclass
class Driver:
    endpoint: Endpoint
    base_url: str
    job: Job
    pace: Pace
    slots: asyncio.Semaphore
    stop: asyncio.Event
    _waiting: set[str] = field(default_factory=set)
    _driven: set[str] = field(default_factory=set)
    _finished: set[str] = field(default_factory=set)  # their jobs have succeeded, and only the release is left

    async def once(self) -> bool:
        """Tries each workspace that waits now. True if all were released."""
        documents, _ = await self.endpoint.listed()
        return all(await asyncio.gather(*(self._attempt(cluster_of(document)) for document in documents)))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(self._follow(tasks))
            await self.stop.wait()
            following.cancel()

    async def _follow(self, tasks: asyncio.TaskGroup) -> None:
        give_up = time.monotonic() + _REFUSED_SECONDS
        while True:
            try:
                documents, version = await self.endpoint.listed()
            except StatusError as error:
                if error.code in (401, 403, 404) and time.monotonic() > give_up:
                    raise UserError(f"cannot list the workspaces of {self.endpoint.audience}: {error}") from None
                log.warning("cannot list; trying again", error=error.message)
                await asyncio.sleep(1)
                continue
            give_up = float("inf")  # it has worked once, so a later refusal is an outage to wait out
            log.info(
                "watching",
                **{self.endpoint.audience.lifecycle.role: self.endpoint.audience.name},
                waiting=len(documents),
            )
            self._waiting.clear()
            for document in documents:
                self._saw("ADDED", document, tasks)
            async for kind, document in self.endpoint.changes(version):
                self._saw(kind, document, tasks)
            await asyncio.sleep(0.2)

    def _saw(self, kind: str, document: Doc, tasks: asyncio.TaskGroup) -> None:
        if kind == "BOOKMARK":
            return
        cluster = cluster_of(document)
        if kind == "DELETED" or not self.endpoint.waits(document):
            self._waiting.discard(cluster)
            return
        self._waiting.add(cluster)
        if cluster not in self._driven:
            self._driven.add(cluster)
            tasks.create_task(self._drive(cluster))

    async def _drive(self, cluster: str) -> None:
        """Ends only when the watch agrees that the workspace no longer waits, so that none can be missed."""
        failures = 0
        while cluster in self._waiting and not self.stop.is_set():
            failures += not await self._attempt(cluster)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stop.wait(), self.pace.delay(failures))
        self._driven.remove(cluster)
        self._finished.discard(cluster)

    async def _attempt(self, cluster: str) -> bool:
        async with self.slots:
            if self.stop.is_set():
                return False
            limit = asyncio.timeout(None)
            try:
                document = await self.endpoint.get(cluster)
                if document is None:
                    return True
                workspace = Workspace(
                    cluster=cluster,
                    path=document["metadata"]["annotations"].get(kcp.PATH_ANNOTATION, cluster),
                    object=document,
                    server=self.base_url + self.endpoint.audience.prefix + join_path("clusters", cluster),
                )
                if cluster not in self._finished:
                    async with (limit := asyncio.timeout(self.pace.timeout)):
                        await self.job(workspace)
                    self._finished.add(cluster)
                await self.endpoint.release(cluster)
            except Exception as error:
                expected = limit.expired() or isinstance(error, StatusError | UserError)
                why = f"timed out after {self.pace.timeout:g} s" if limit.expired() else str(error)
                log.error("failed; nothing was released", cluster=cluster, error=why, exc_info=not expected)
                return False
            log.info("released", cluster=cluster, path=workspace.path)
            return True
