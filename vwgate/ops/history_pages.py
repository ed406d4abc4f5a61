"""Reads the history of deletions from the gateway."""

from datetime import datetime
from functools import partial
from urllib.parse import urlencode

from proxy.api.decoding import decode
from proxy.api.history import HistoryPage
from proxy.client.backend import Backend, BackendError
from proxy.client.retry import with_retries
from routing.operations import Operation
from vwgate.errors import UserError

_SECONDS = 60.0


async def read_history(gateway: Backend, workspace: str = "", since: datetime | None = None) -> HistoryPage:
    """All pages as one, oldest first. A deletedAt has whole seconds, so the last step breaks a tie."""
    read = partial(read_page, gateway, workspace=workspace, since=since.isoformat() if since else "")
    whole = await read()
    while whole.token:
        page = await with_retries(partial(read, **{"continue": whole.token}))
        whole.items += page.items
        whole.unreadable += page.unreadable
        whole.token = page.token
    whole.items.sort(key=lambda item: (item.deleted_at, [step.at for step in item.steps[-1:]], item.path))
    return whole


async def read_page(gateway: Backend, **query: str) -> HistoryPage:
    target = f"{Operation.HISTORY.target()}?{urlencode({key: value for key, value in query.items() if value})}"
    try:
        return decode(await gateway.call("GET", target.removesuffix("?"), timeout=_SECONDS), HistoryPage)
    except BackendError as error:
        if error.code != 404:
            raise
    raise UserError(
        "this gateway is of an earlier release, which keeps no history; upgrade all replicas, and then add --history"
    )
