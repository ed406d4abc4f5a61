"""Where a controller sends its requests, when its kubeconfig may point at kcp."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import structlog

from proxy.client.backend import Backend
from proxy.client.retry import outlast_outage
from routing.apierrors import unavailable
from routing.lifecycle import Audience
from vwgate.endpoint import names_endpoint, split_server
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource
from vwgate.locator import locate

log = structlog.get_logger()


class ChosenURL(NamedTuple):
    base: str
    shortfall: str = ""  # why a pass over the workspaces there does not cover all that wait


async def find_gateway(connection: Connection, audiences: Sequence[Audience]) -> ChosenURL:
    """Raises StatusError while kcp, or the address that it publishes, does not answer.

    A server URL that leads to a virtual workspace is its user's choice, and so is good enough if nothing else works.
    """
    server = connection.load().server
    own = split_server(server).base
    with closing(Backend(own, KubeconfigCredentialSource(connection, own))) as home:
        location = await locate(home, own, audiences)
        location.backend.close()
    obstacle = None if names_endpoint(server) else location.obstacle
    if obstacle and obstacle.temporary:
        raise unavailable(str(obstacle))
    if location.caveat:
        log.warning(location.caveat)
    elif location.url != own:
        log.info("following the URL that kcp publishes", url=location.url)
    return ChosenURL(location.url, location.caveat if obstacle else "")


async def await_gateway(connection: Connection, audiences: Sequence[Audience], stop: asyncio.Event) -> ChosenURL | None:
    """The same, but it waits out an outage. None if the controller is stopped first."""
    return await outlast_outage(
        partial(find_gateway, connection, audiences),
        stop,
        lambda error: log.warning("cannot find the gateway; trying again", error=error.message),
    )
