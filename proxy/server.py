"""Starts the gateway, serves, and shuts down in order."""

import asyncio

import structlog

from proxy.chain import Chain
from proxy.client.tasks import unless_stopped
from proxy.http.acceptor import Acceptor
from proxy.http.limits import Limits
from proxy.http.listener import Listener
from proxy.http.tls import ServingTls
from proxy.settings import Settings
from proxy.telemetry.audit import AuditLog
from proxy.telemetry.metrics import Metrics
from proxy.wiring import wire_gateway, wire_webhook

log = structlog.get_logger()


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    """Serves until `stop` is set. If a background task dies, its error ends this call."""
    tls = ServingTls(settings.tls, has_allowed_names=bool(settings.front_proxy.allowed_names), http2=settings.http2)
    limits = Limits(
        settings.max_requests_inflight, settings.max_mutating_requests_inflight, settings.max_watches_per_user
    )
    build = wire_webhook if settings.webhook_only else wire_gateway
    audit = AuditLog(settings.audit_log_path)
    # The start may wait long for kcp, and a signal must end that wait.
    components = await unless_stopped(build(settings, Metrics(limits, audit), audit), stop)
    if components is None:
        return
    chain = Chain(settings, components, limits, tls)

    listener = Listener(chain.handle, handler_cancellation=True)  # so that a handler never outlives its client
    server = Acceptor(listener, tls.context, settings.bind_address, settings.secure_port)
    jobs = [*components.jobs, chain.supervisor.run, tls.run, server.run]
    log.info("listening", address=settings.bind_address, port=server.port)
    try:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(job()) for job in jobs]
            await stop.wait()
            chain.stopping = True  # readiness fails first, so that load balancers look elsewhere
            log.info("shutting down")
            await asyncio.sleep(settings.shutdown_delay)
            server.close()
            listener.pre_shutdown()  # closes the idle connections
            chain.supervisor.ending_watches = True
            await listener.shutdown(settings.request_timeout)
            for task in running:
                task.cancel()
    finally:
        server.close()
        await listener.shutdown(0.1)
