"""The client's side of undelete, purge and legal holds, which only the gateway serves."""

from datetime import datetime

import msgspec

from proxy.api.decoding import decode
from proxy.api.records import Record
from routing.operations import Operation
from vwgate.ops.session import Session

_SECONDS = 60.0  # the gateway waits up to 25 s for its controller before it answers


class Answer(msgspec.Struct, frozen=True):
    path: str
    record: Record
    complete: bool  # if not, the change is stored, and the gateway is still carrying it out
    warnings: list[str] = []


class ListedHold(msgspec.Struct, frozen=True):
    path: str
    cluster: str
    state: str
    reason: str
    by: str
    at: datetime
    freeze: bool = False
    covers: list[str] = []  # its cluster, those below it, and those whose archives filled any of them
    ancestors: list[str] = []


class _Holds(msgspec.Struct):
    items: list[ListedHold]


async def send(session: Session, operation: Operation, workspace: str, **options: str | bool) -> Answer:
    gateway = await session.require_gateway()
    return decode(await gateway.call(operation.method, operation.target(workspace), options, timeout=_SECONDS), Answer)


async def legal_holds(session: Session) -> list[ListedHold]:
    gateway = await session.require_gateway()
    return decode(await gateway.call("GET", Operation.LIST_LEGAL_HOLDS.target()), _Holds).items
