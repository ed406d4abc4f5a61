"""A gateway's life: start, serve, and stop in order."""

import asyncio

import structlog

from proxy.backend import Backend
from proxy.chain import Chain
from proxy.fleet import Fleet
from proxy.holds import Holds
from proxy.listening import HEAD_SECONDS, Listener
from proxy.settings import Settings
from proxy.startup import inspect_root, require_hold_support
from proxy.tls import ServingTls

log = structlog.get_logger()


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    """Serves until `stop` is set. If a background task dies, its error ends this call."""
    tls = ServingTls(settings.tls)
    backend = Backend("the backend", settings.credentials)
    try:
        root = await inspect_root(backend)
        if settings.holds:
            await require_hold_support(backend)
    finally:
        backend.close()

    fleet = Fleet(settings.credentials, root.shard, root.identity, settings.shard_credentials)
    chain = Chain(settings, fleet, tls)
    jobs = [fleet.run, chain.warden.run, tls.run]
    if settings.holds:
        jobs.append(Holds(fleet, chain.metrics, chain.audit).run)

    listener = Listener(chain.handle, handler_cancellation=True)  # so that a handler never outlives its client
    server = await asyncio.get_running_loop().create_server(
        listener,
        settings.bind_address,
        settings.secure_port,
        ssl=tls.context,
        ssl_handshake_timeout=HEAD_SECONDS,
        ssl_shutdown_timeout=2,
        backlog=2048,
    )
    log.info("listening", address=settings.bind_address, port=server.sockets[0].getsockname()[1])
    try:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(job()) for job in jobs]
            await stop.wait()
            chain.stopping = True  # readiness fails first, so that load balancers look elsewhere
            log.info("shutting down")
            await asyncio.sleep(settings.shutdown_delay)
            server.close()
            listener.pre_shutdown()  # closes the idle connections
            chain.warden.end_watches()
            await listener.shutdown(settings.request_timeout)
            for task in running:
                task.cancel()
    finally:
        server.close()
        await listener.shutdown(0.1)
