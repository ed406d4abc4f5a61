"""Watches of LogicalClusters. Each watcher is only a position in the shared history, so a slow one costs no memory."""

import asyncio
import random
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

from proxy.cache.lookup import Scope
from proxy.cache.subscriptions import Subscriptions
from proxy.cache.views import View
from proxy.handlers import rendering
from proxy.handlers.list import Lister, indexes_of, too_new
from proxy.handlers.websocket import EventSocket
from proxy.http.call import JSON, Call
from routing.accept import Form
from routing.apierrors import StatusError, expired
from routing.options import ListOptions, list_options
from routing.positions import Position, format_position, parse_position

BOOKMARK_SECONDS = 60.0
_DEFAULT_SECONDS = (1800, 3600)
_BATCH_BYTES = 64 * 1024


async def watch_clusters(lister: Lister, subscriptions: Subscriptions, call: Call) -> web.StreamResponse:
    route = call.route
    options, form = list_options(route.query, watch=True), route.form()
    view = await lister.view(route, options)
    lister.lookup.scope(route.shard)  # an unknown shard is refused before the stream starts
    position = None
    if options.initial_events or options.version in ("", "0"):
        position = await lister.present(route, view, options.version)
    # From here on, a failure reaches the client as an ERROR event, as it does in Kubernetes.
    socket = EventSocket(call) if call.context.upgrade else None
    try:
        with subscriptions.watching(view.audience) as woken:
            await _Watch(lister, call, view, options, form, woken, socket).run(position)
    finally:
        if socket is not None:
            socket.stop_listening()
    assert call.stream is not None
    return call.stream


@dataclass(slots=True)
class _Watch:
    lister: Lister
    call: Call
    view: View
    options: ListOptions
    form: Form
    woken: asyncio.Event
    socket: EventSocket | None

    async def run(self, position: Position | None) -> None:
        loop, options, lifecycle = asyncio.get_running_loop(), self.options, self.view.audience.lifecycle
        ends = loop.time() + (min(options.timeout, 10**8) or random.uniform(*_DEFAULT_SECONDS))
        scope = self._scope()
        epochs = {name: shard.index.epoch for name, shard in scope.items()}
        await (self.call.start(200, JSON) if self.socket is None else self.socket.open(self.call))
        if position is None:
            position = await _resume(scope, options.version)
        elif options.initial_events:
            await self._send_state(scope, position)

        bookmark_due, timer = 0.0, None
        try:
            while True:
                self.woken.clear()
                scope, now = self._scope(), loop.time()
                _check_epochs(epochs, scope)
                events, position = self.view.replay(indexes_of(scope), position)
                frames = [rendering.event_frame(event, self.form, lifecycle) for event in events]
                # With several shards, a client cannot resume from one object's version. So a bookmark with the versions
                # of all shards follows each batch.
                if options.bookmarks and (now >= min(bookmark_due, ends) or (events and len(scope) > 1)):
                    frames.append(rendering.bookmark_frame(format_position(position), self.form, lifecycle))
                await self._send(frames)
                del events, frames
                if now >= ends:
                    return
                if now >= bookmark_due:
                    bookmark_due = now + BOOKMARK_SECONDS
                    # The timer is set a little late, because the loop's clock is coarse and it could otherwise fire
                    # before anything is due.
                    timer = loop.call_at(min(bookmark_due, ends) + 0.005, self.woken.set)
                await self.woken.wait()
        finally:
            if timer:
                timer.cancel()

    def _scope(self) -> Scope:
        try:
            return self.lister.lookup.scope(self.call.route.shard)
        except StatusError:
            raise expired("the shard has been removed") from None

    async def _send_state(self, scope: Scope, position: Position) -> None:
        lifecycle = self.view.audience.lifecycle
        # The oldest go first. A client that is cut off resumes from the last version that it got, and then gets the
        # remaining clusters as ordinary events.
        clusters = sorted(self.view.snapshot(indexes_of(scope), position), key=lambda cluster: cluster.version)
        await self._send(rendering.frame("ADDED", rendering.single(c, self.form, lifecycle)) for c in clusters)
        if self.options.mark_initial_events and self.options.bookmarks:
            version = format_position(position)
            await self._send([rendering.bookmark_frame(version, self.form, lifecycle, ends_initial_events=True)])

    async def _send(self, frames: Iterable[bytes]) -> None:
        batch, size = [], 0
        for frame in frames:
            batch.append(frame)
            if (size := size + len(frame)) >= _BATCH_BYTES:
                await self.call.write(b"".join(batch))
                await asyncio.sleep(0)
                batch, size = [], 0
        if batch:
            await self.call.write(b"".join(batch))


async def _resume(scope: Scope, version: str) -> Position:
    """A position may be ahead of this replica's index, but not ahead of the shard itself."""
    position = parse_position(version, scope)
    for name, shard in scope.items():
        if position[name] > shard.index.version and shard.cluster_reflector.fresh:
            current = position[name]
            with suppress(StatusError):
                current = await shard.cluster_reflector.revision()
            if position[name] > current:
                raise too_new(position[name], current)
    return position


def _check_epochs(epochs: dict[str, object], scope: Scope) -> None:
    for name, shard in scope.items():
        if epochs.setdefault(name, shard.index.epoch) is not shard.index.epoch:
            raise expired(f'shard "{name}" has gone back to an earlier state')
    if len(epochs) > len(scope):
        raise expired("a shard has been removed")
