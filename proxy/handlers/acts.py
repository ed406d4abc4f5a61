"""What the operators' routes that change something share: their body, their review and their answer."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from authz.documents import from_json
from authz.reviews import AccessReviewer, Action
from authz.users import MASTERS
from proxy.http.call import JSON, Call
from routing.apierrors import StatusError

POLL_SECONDS = 0.02
_MAX_REASON = 512


class ActOptions(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    reason: str = ""
    freeze: bool = False
    dry_run: bool = False


async def act_options(call: Call) -> ActOptions:
    try:
        options = msgspec.convert(from_json(await call.body() or b"{}"), ActOptions)
    except msgspec.ValidationError as error:
        raise StatusError(400, f"the body may have reason, freeze and dryRun: {error}") from None
    if len(options.reason) > _MAX_REASON:
        raise StatusError(422, f"a reason may have {_MAX_REASON} characters; give a shorter one")
    options.dry_run |= "dryRun" in call.route.query
    return options


async def may(reviewer: AccessReviewer, call: Call, cluster: str, action: Action) -> bool:
    """Never from the cache of reviews, since these acts are rare and cannot be taken back."""
    return MASTERS in call.user.groups or await reviewer.allows_now(call.user, cluster, action)


async def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True


def json_answer(status: int, document: object) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(document), headers=JSON)
