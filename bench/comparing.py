"""The gateway and its baseline on the same shard, in turns."""

import json
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from authz.patches import MERGE
from bench.driving import deliveries, figures, open_watches, start_wrk
from bench.loading import LISTED, RELEASED, Load, name
from proxy.api import kcp
from routing.lifecycle import Audience
from vwgate.sandbox import Sandbox

_TURNS = 3
# Under this load kcp collects garbage every few seconds, for over a second of processor time. A turn must be long
# enough to have its share of collections, and a median would favour whichever side they happen to miss.
_RATE_TURNS, _RATE_SECONDS = 5, 20
_CONFIGMAPS = "/api/v1/namespaces/bench/configmaps"


class Row(NamedTuple):
    work: str
    unit: str
    gateway: float
    baseline: float
    target: float

    @property
    def ratio(self) -> float:
        return self.gateway / self.baseline if self.unit == "/s" else self.baseline / self.gateway


class Side(NamedTuple):
    server: str
    user: str
    virtual: bool

    def url(self, audience: Audience, path: str, query: str = "") -> str:
        if not self.virtual and path == kcp.ALL_CLUSTERS:
            query += "&labelSelector=tenancy.kcp.io/phase%3DTerminating"
        return self.server + audience.prefix * self.virtual + path + f"?{query}" * bool(query)


def compare(box: Sandbox, sizes: list[int]) -> dict[int, list[Row]]:
    load, results = Load(box), {}
    sides = (
        Side(box.gateway, "user-1", True),
        Side(box.shards[0], "user-1" if box.kcp else "shard-admin", bool(box.kcp)),
    )
    for size in sizes:
        results[size] = [*_rows(box, load, sides, load.grow(size))]
    return results


def _rows(box: Sandbox, load: Load, sides: tuple[Side, Side], unreleased: list[str]) -> Iterator[Row]:
    def in_turns(
        measure: Callable[[Side], float],
        turns: int = _TURNS,
        average: Callable[[Sequence[float]], float] = statistics.median,
    ) -> tuple[float, float]:
        gateway, baseline = zip(*([measure(side) for side in sides] for _ in range(turns)), strict=True)
        return average(gateway), average(baseline)

    def latency(path: str, query: str = "") -> Callable[[Side], float]:
        return lambda side: figures(start_wrk(side.url(LISTED, path, query), box.tokens[side.user], 4)).median

    for side in sides:
        with box.client(side.user) as client:
            if (found := len(client.get(side.url(LISTED, kcp.ALL_CLUSTERS)).json()["items"])) != load.count // 10:
                raise RuntimeError(f"{side.server} lists {found} clusters, not a tenth of {load.count}")
    with _other_writes(box):
        yield Row("list, most recent, busy shard", "ms", *in_turns(latency(kcp.ALL_CLUSTERS)), 2.5)
    yield Row("list, most recent, quiet shard", "ms", *in_turns(latency(kcp.ALL_CLUSTERS)), 2.5)
    yield Row("list, resourceVersion=0", "ms", *in_turns(latency(kcp.ALL_CLUSTERS, "resourceVersion=0")), 50)
    yield Row("get one LogicalCluster", "ms", *in_turns(latency(kcp.cluster_path(name(10)))), 2)

    def fan_out(side: Side) -> list[float]:
        with ExitStack() as stack, box.client(side.user) as client:
            version = client.get(side.url(LISTED, kcp.ALL_CLUSTERS)).json()["metadata"]["resourceVersion"]
            watches = open_watches(
                stack, box, side.user, side.url(LISTED, kcp.ALL_CLUSTERS, f"watch=1&resourceVersion={version}"), 100
            )
            return deliveries(box, watches, box.shards[0] + kcp.cluster_path(name(10)), 30)

    yield Row(
        "one change to 100 watchers, p99",
        "ms",
        *in_turns(lambda side: statistics.quantiles(fan_out(side), n=100)[98]),
        1,
    )

    with _content(box, load) as path:

        def rate(side: Side) -> float:
            return figures(start_wrk(side.url(LISTED, path), box.tokens[side.user], _RATE_SECONDS, connections=16)).rate

        yield Row("content GET, 2 KB, 16 connections", "/s", *in_turns(rate, _RATE_TURNS, statistics.mean), 0.9)

    def release(side: Side) -> float:
        clusters = [unreleased.pop() for _ in range(share)]
        paths = box.directory / "paths"
        paths.write_text(
            "".join(
                side.url(RELEASED, kcp.cluster_path(c, "status")).removeprefix(side.server) + "\n" for c in clusters
            )
        )
        env = {
            "BENCH_PATHS": str(paths),
            "BENCH_BODY": json.dumps([{"op": "remove", "path": "/status/terminators/1"}]),
            "BENCH_PAUSE": "50",
        }
        return figures(start_wrk(side.server, box.tokens[side.user], 3, env=env)).median

    share = min(len(unreleased) // (2 * _TURNS), 16)
    yield Row("release", "ms", *in_turns(release), 1.5)


@contextmanager
def _other_writes(box: Sandbox) -> Iterator[None]:
    """Fifty writes a second, none to a LogicalCluster. They move the shard's revision between any two lists."""
    stop, path = threading.Event(), f"/clusters/root{_CONFIGMAPS}"
    created = box.admin.create(kcp.ROOT, _CONFIGMAPS, {"metadata": {"generateName": "busy-"}})["metadata"]["name"]

    def write() -> None:
        with box.client("shard-admin", box.shards[0]) as client:
            for count in range(10_000):
                if stop.wait(0.015):
                    return
                client.patch(
                    f"{path}/{created}", json={"data": {"n": str(count)}}, headers={"Content-Type": MERGE}
                ).raise_for_status()

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()


@contextmanager
def _content(box: Sandbox, load: Load) -> Iterator[str]:
    """A ConfigMap of 2 KB in a terminating cluster whose sweep is over."""
    shard, prefix = load.shards[0], f"/clusters/{name(20)}"
    shard.post(f"{prefix}/api/v1/namespaces", json={"metadata": {"name": "bench"}})
    shard.post(
        prefix + _CONFIGMAPS, json={"metadata": {"name": "content"}, "data": {"text": "x" * 1650}}
    ).raise_for_status()
    load.settle()
    yield f"{prefix}{_CONFIGMAPS}/content"
    shard.delete(f"{prefix}{_CONFIGMAPS}/content").raise_for_status()
