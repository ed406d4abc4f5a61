"""How many requests may be open at once. Reads, writes and watches each have a pool, so none starves another."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field

from authz.users import CLUSTER_EXTRA
from proxy.http.call import Call, check_size
from routing.apierrors import too_many

MAX_WATCHES = 16_384


@dataclass
class Pool:
    what: str
    total: int  # 0 for no limit
    per_user: int
    used: int = 0
    by_user: dict[Hashable, int] = field(default_factory=dict)


@dataclass(slots=True)
class _Seat:
    pool: Pool
    user: Hashable

    def __enter__(self) -> None:
        pool = self.pool
        held = pool.by_user.get(self.user, 0)
        if 0 < pool.per_user <= held:
            raise too_many(f"you have {pool.per_user} {pool.what} open, which is the limit; finish some first")
        if 0 < pool.total <= pool.used:
            raise too_many(f"the gateway has {pool.total} {pool.what} open, which is its limit; try again shortly")
        pool.used += 1
        pool.by_user[self.user] = held + 1

    def __exit__(self, *_: object) -> None:
        pool = self.pool
        pool.used -= 1
        if held := pool.by_user.pop(self.user) - 1:
            pool.by_user[self.user] = held


class Limits:
    def __init__(self, reads: int, writes: int, watches_per_user: int) -> None:
        # One caller may fill half of a pool, which leaves the other half to everyone else.
        self.reads = Pool("reads", reads, (reads + 1) // 2)
        self.writes = Pool("writes", writes, (writes + 1) // 2)
        self.watches = Pool("watches", max(MAX_WATCHES, 2 * watches_per_user), watches_per_user)

    def admit(self, call: Call) -> AbstractContextManager[None]:
        """Counts the call against its pool for as long as the `with` block lasts."""
        if call.request.body_exists:
            check_size(call.request.content_length or 0)
        pool = self.watches if call.is_watch else self.reads if call.route.method in ("GET", "HEAD") else self.writes
        # Service accounts of different workspaces share a name.
        seat = _Seat(pool, (call.user.name, dict(call.user.extra).get(CLUSTER_EXTRA)))
        return self._admit_upgrade(call, seat) if call.context.upgrade else seat

    @contextmanager
    def _admit_upgrade(self, call: Call, seat: _Seat) -> Iterator[None]:
        """A tunnel counts as a watch. Until the backend agrees to one, it also counts as what it would otherwise be."""
        with _Seat(self.watches, seat.user), ExitStack() as handshake:
            if seat.pool is not self.watches:
                handshake.enter_context(seat)
            call.on_tunnel = handshake.close
            yield
