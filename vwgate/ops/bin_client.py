"""The client's side of undelete, purge and legal holds, which only the gateway serves."""

from datetime import datetime

import msgspec

from proxy.api.decoding import decode
from proxy.api.records import Record
from routing.targets import join_path
from vwgate.ops.session import Session

_SECONDS = 60.0  # the gateway waits up to 25 s for its controller before it answers


class Answer(msgspec.Struct, frozen=True):
    path: str
    record: Record
    complete: bool  # if not, the change is stored, and the gateway is still carrying it out


class ListedHold(msgspec.Struct, frozen=True):
    path: str
    cluster: str
    state: str
    reason: str
    by: str
    at: datetime
    freeze: bool = False


class _Holds(msgspec.Struct):
    items: list[ListedHold]


async def send(session: Session, method: str, workspace: str, action: str, **options: str | bool) -> Answer:
    gateway = await session.require_gateway()
    target = join_path("vwgate", "v1", "workspaces", workspace, action)
    return decode(await gateway.call(method, target, options, timeout=_SECONDS), Answer)


async def legal_holds(session: Session) -> list[ListedHold]:
    gateway = await session.require_gateway()
    return decode(await gateway.call("GET", join_path("vwgate", "v1", "legalholds")), _Holds).items
