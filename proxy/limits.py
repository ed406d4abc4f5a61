"""How many requests may be open at once. Reads, writes and watches each have a pool, so none starves another."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from aiohttp import web

from proxy.calls import Call, Handler, check_size
from routing.errors import too_many

MAX_WATCHES = 16_384


@dataclass
class Pool:
    what: str
    total: int  # 0 for no limit
    per_user: int
    used: int = 0
    by_user: Counter[Hashable] = field(default_factory=Counter)

    def take(self, user: Hashable) -> None:
        if 0 < self.per_user <= self.by_user[user]:
            raise too_many(f"you have {self.per_user} {self.what} open, which is the limit; finish some first")
        if 0 < self.total <= self.used:
            raise too_many(f"the gateway has {self.total} {self.what} open, which is its limit; try again shortly")
        self.used += 1
        self.by_user[user] += 1

    def give_back(self, user: Hashable) -> None:
        self.used -= 1
        self.by_user[user] -= 1
        if not self.by_user[user]:
            del self.by_user[user]


class Limits:
    def __init__(self, reads: int, writes: int, watches_per_user: int) -> None:
        # One caller may fill half of a pool, which leaves the other half to everyone else.
        self.reads = Pool("reads", reads, (reads + 1) // 2)
        self.writes = Pool("writes", writes, (writes + 1) // 2)
        self.watches = Pool("watches", max(MAX_WATCHES, 2 * watches_per_user), watches_per_user)

    async def admit(self, handler: Handler, call: Call) -> web.StreamResponse:
        check_size(call.request.content_length or 0)
        pool = self.watches if call.is_watch else self.reads if call.route.method in ("GET", "HEAD") else self.writes
        # Service accounts of different workspaces share a name.
        user = (call.user.name, dict(call.user.extra).get("authentication.kcp.io/cluster-name"))
        pool.take(user)
        try:
            return await handler(call)
        finally:
            pool.give_back(user)
