"""Asks kcp what a caller's write would produce. A dry run knows every kind of patch, and each server's own rules."""

from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlencode

from authz.documents import from_yaml
from authz.users import User
from proxy.client.backend import Backend, refusal
from proxy.http.call import Call
from routing.apierrors import StatusError
from routing.targets import Query


def is_dry_delete(query: Query, body: bytes) -> bool:
    """As in Kubernetes, a body overrides the query. One that cannot be read counts as a real DELETE."""
    with suppress(StatusError):
        options = from_yaml(body) if body else query
        return isinstance(options, Mapping) and bool(options.get("dryRun"))
    return False


async def dry_run(call: Call, backend: Backend, target: str, user: User, body: bytes) -> bytes:
    """The resulting object, in JSON. A refusal is the one that the write itself would have got."""
    route = call.route
    query = urlencode(
        [("dryRun", "All"), *((k, v) for k, values in route.query.items() if k != "dryRun" for v in values)]
    )
    headers = [(name, value) for name in ("Content-Type", "User-Agent") if (value := call.request.headers.get(name))]
    headers.append(("Accept", "application/json"))
    try:
        with await backend.relay(user, route.method, f"{target.partition('?')[0]}?{query}", headers, body) as response:
            answer = await response.read_all()
    except ConnectionError as error:
        raise backend.unreachable(error) from error
    if not 200 <= response.status < 300:
        said = refusal(response.status, answer)
        raise StatusError(503 if said.code == 401 else said.code, said.message, said.details, said.reason)
    return answer
