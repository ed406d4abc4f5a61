"""Removes every finalizer of the gateway's, on every shard."""

import asyncio
from dataclasses import replace

from proxy.api.core import ShardAddress
from proxy.api.records import HOLD_FINALIZER
from proxy.api.tenancy import WorkspaceInfo, parse_workspace
from proxy.client.backend import Backend, BackendError
from proxy.client.credentials import SharedCredentialSource
from proxy.client.finalizers import set_finalizer
from vwgate.errors import UserError
from vwgate.ops.session import Session

Protected = list[tuple[Backend, WorkspaceInfo]]

_SETTLE_SECONDS = 2.0  # in which a running gateway would put a finalizer back


async def protected_workspaces(session: Session) -> Protected:
    """This must work once the gateway has been stopped, so without one it goes to each shard itself."""
    if session.is_gateway or len(session.shards or ()) <= 1:
        places = [(session, prefix) for prefix in session.shard_prefixes().values()]
    else:
        addresses = (
            ShardAddress(shard["metadata"]["name"], shard["spec"]["baseURL"]) for shard in session.shards or ()
        )
        backends = (
            Backend(address.url, SharedCredentialSource(session.backend.credentials, address)) for address in addresses
        )
        places = [(replace(session, backend=backend), "") for backend in backends]
    try:
        identity = await session.identity()
        return [
            (place.backend, workspace)
            for place, prefix in places
            for workspace in await replace(place, known_identity=identity).workspaces(prefix)
            if HOLD_FINALIZER in workspace.finalizers
        ]
    except BackendError as error:
        if error.code == 403:
            raise UserError(
                "only system:masters may list all workspaces; use the gateway's own kubeconfig and context"
            ) from None
        raise


async def remove_finalizers(session: Session, workspaces: Protected) -> None:
    slots = asyncio.Semaphore(8)

    async def remove(backend: Backend, workspace: WorkspaceInfo) -> None:
        async with slots:
            while HOLD_FINALIZER in workspace.finalizers:
                try:
                    workspace = parse_workspace(await backend.call("GET", workspace.path))
                    await set_finalizer(backend, workspace, present=False)
                    break
                except BackendError as error:
                    if error.code == 404:
                        break
                    if error.code != 409:
                        raise

    await asyncio.gather(*(remove(*where) for where in workspaces))
    await asyncio.sleep(_SETTLE_SECONDS)
    if back := await protected_workspaces(session):
        raise UserError(
            f"a running gateway has put the finalizer back on {len(back)} workspaces; stop it, or restart it with "
            "--no-holds, and run this again"
        )
