"""The answer for a readable path that leads to no cluster."""

from authz.reviews import AccessReviewer, Action
from authz.users import User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.cache.lookup import Lookup
from proxy.client.refusals import ignoring
from routing.apierrors import DiscoveryError, StatusError, excerpt
from routing.requestinfo import access_denied
from routing.route import Route


async def dead_end(
    lookup: Lookup, reviewer: AccessReviewer, user: User, route: Route, parent: str, name: str
) -> StatusError:
    """Only someone who could look the Workspace up learns that there is none, or a mount's URL.

    That it is a mount is no secret, since kcp forwards anyone's request there.
    """
    may_look = await reviewer.allows(user, parent, Action("get", kcp.TENANCY[1], "workspaces", name))
    if (url := await _mount_url(lookup, parent, name)) is not None:
        return DiscoveryError(
            400,
            f'workspace "{name}" in "{route.cluster}" is a mount, whose server would get the gateway\'s credential; '
            "send the request to kcp itself" + (f", or to the mount at {excerpt(url)}" if url and may_look else ""),
        )
    if may_look:
        return StatusError(404, f'no workspace with a cluster is at "{route.cluster}"; check the path')
    return access_denied(user.name, route.info)


async def _mount_url(lookup: Lookup, parent: str, name: str) -> str | None:
    """None unless the Workspace is a mount. Empty until kcp has found its URL."""
    with ignoring(404):
        if shard := await lookup.shard_of(parent):
            raw = await shard.backend.call("GET", kcp.tenancy_path(parent, "workspaces", name))
            return str(decode(raw)["spec"].get("URL", "")) if shard.parse_workspace(raw).mount else None
    return None
