"""What the gateway checks and learns about its backend before it serves."""

import asyncio
import ssl
import time
from itertools import count
from typing import NamedTuple

import structlog

from proxy.api import kcp
from proxy.api.core import has_terminating_phase
from proxy.api.tenancy import TenancyIdentity
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.backoff import Backoff
from proxy.client.signing_key import read_signing_key
from routing.apierrors import StatusError

_PATIENCE_SECONDS = 90.0
_BACKOFF = Backoff(0.25, 5.0)

log = structlog.get_logger()


class InsufficientCredentialError(Exception):
    """The credential cannot do the gateway's job. Another context of the same kubeconfig may."""


class RootShardInfo(NamedTuple):
    shard: str
    identity: TenancyIdentity


async def inspect_backend(backend: Backend, *, holds: bool) -> RootShardInfo:
    """Waits out a kcp that is starting, overloaded or failing for a moment. Any other error stops the start at once."""
    url = (await backend.credentials.current()).url
    if "/clusters/" in url:
        raise InsufficientCredentialError(
            f"{url} leads into one workspace, and the gateway needs the root shard's bare URL"
        )
    give_up = time.monotonic() + _PATIENCE_SECONDS
    for failures in count(1):
        starting = False
        try:
            # Asked first, because kcp may finish starting right after it has given a misleading 403 or 404.
            starting = await _is_starting(backend)
            root = await _inspect_root(backend, url)
            if holds:
                await _require_hold_support(backend)
            break
        except (StatusError, InsufficientCredentialError) as error:
            if not (starting or _may_pass(error)):
                raise
            cause = "its /readyz fails" if starting else str(error)
            if time.monotonic() > give_up:
                raise StatusError(
                    503, f"{url} was not ready after {_PATIENCE_SECONDS:.0f} s ({cause}); check the URL and kcp's log"
                ) from error
            log.warning("waiting for kcp", url=url, cause=cause)
            await asyncio.sleep(_BACKOFF.delay(failures, error))
    return root


async def _is_starting(backend: Backend) -> bool:
    try:
        await backend.call("GET", "/readyz")
    except BackendError as error:
        return error.code >= 500
    return False


def _may_pass(error: Exception) -> bool:
    if isinstance(error, BackendError):
        return error.is_temporary
    return isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, ssl.SSLError)


async def _inspect_root(backend: Backend, url: str) -> RootShardInfo:
    try:
        await backend.call("GET", f"{kcp.ALL_CLUSTERS}?limit=1", accept=kcp.METADATA_LIST)
    except BackendError as error:
        if error.code in (401, 403):
            raise InsufficientCredentialError(
                f"{url} does not let this credential list all LogicalClusters ({error.message}); the gateway must "
                "be in system:masters, and reach the root shard itself rather than the front-proxy"
            ) from error
        if error.is_temporary:
            raise
        raise StatusError(503, f"{url} does not look like a kcp shard ({error.message}); check the URL") from error
    try:
        root = await backend.read(kcp.cluster_path(kcp.ROOT))
    except BackendError as error:
        if error.code == 404:
            raise InsufficientCredentialError(
                f"{url} is not the root shard, from which the others are found"
            ) from error
        raise
    shard = root["metadata"].get("annotations", {}).get(kcp.SHARD_ANNOTATION)
    if shard is None:  # older versions do not say
        names = [found.metadata.name for found in await pager.items(backend, kcp.SHARDS, kcp.Object)]
        shard = names[0] if len(names) == 1 else kcp.ROOT
    return RootShardInfo(shard, TenancyIdentity(await pager.tenancy_identity(backend), await read_signing_key(backend)))


async def _require_hold_support(backend: Backend) -> None:
    try:
        supported = has_terminating_phase(await backend.read(kcp.CORE_SCHEMA))
    except BackendError as error:
        if error.code != 404:
            raise
        supported = False
    if not supported:
        raise StatusError(
            503,
            "this kcp is too old to hold content or to let terminators reach it: its LogicalClusters have no "
            "Terminating phase. Upgrade to v0.32 or later, or pass --no-holds to serve without holds",
        )
