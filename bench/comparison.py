"""Measures the gateway and a baseline against the same shard, in alternating turns."""

import json
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from authz.patches import MERGE
from bench.held import HOLDER, held_clusters
from bench.population import LISTED, RELEASED, Population, name
from bench.traffic import deliveries, open_watches, start_wrk, wrk_result
from proxy.api import kcp
from routing.lifecycle import Audience
from vwgate.sandbox import Sandbox
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child

_TURNS = 3
# Under this load, kcp collects garbage every few seconds and uses over a second of processor time for it. Each turn
# must be long enough to include several collections. The turns are averaged with the mean, because a median would
# favour the side that happened to meet fewer of them.
_RATE_TURNS, _RATE_SECONDS = 5, 20
_CONFIGMAPS = "/api/v1/namespaces/bench/configmaps"


class Measurement(NamedTuple):
    work: str
    unit: str
    gateway: float
    baseline: float

    @property
    def ratio(self) -> float:
        """How many times as fast the gateway is."""
        return self.gateway / self.baseline if self.unit == "/s" else self.baseline / self.gateway


class Side(NamedTuple):
    """One of the two servers that are compared."""

    server: str
    user: str
    virtual: bool  # whether it serves terminators' URLs, which the stand-in's API server does not

    def url(self, audience: Audience, path: str, query: str = "") -> str:
        if not self.virtual and path == kcp.ALL_CLUSTERS:
            query += "&labelSelector=tenancy.kcp.io/phase%3DTerminating"
        url = self.server + (audience.prefix if self.virtual else "") + path
        return f"{url}?{query}" if query else url


def compare(box: Sandbox, sizes: list[int]) -> dict[int, list[Measurement]]:
    population, results = Population(box), {}
    sides = (
        Side(box.gateway, "user-1", True),
        Side(box.shards[0], "user-1" if box.kcp else "shard-admin", bool(box.kcp)),
    )
    for size in sizes:
        results[size] = [*_measure(box, population, sides, population.grow(size))]
    return results


def _measure(
    box: Sandbox, population: Population, sides: tuple[Side, Side], unreleased: list[str]
) -> Iterator[Measurement]:
    def in_turns(
        measure: Callable[[Side], float],
        turns: int = _TURNS,
        average: Callable[[Sequence[float]], float] = statistics.median,
        sides: tuple[Side, Side] = sides,
    ) -> tuple[float, float]:
        gateway, baseline = zip(*([measure(side) for side in sides] for _ in range(turns)), strict=True)
        return average(gateway), average(baseline)

    def latency(path: str, query: str = "") -> Callable[[Side], float]:
        return lambda side: wrk_result(start_wrk(side.url(LISTED, path, query), box.tokens[side.user], 4)).median

    for side in sides:
        with box.client(side.user) as client:
            if (found := len(client.get(side.url(LISTED, kcp.ALL_CLUSTERS)).json()["items"])) != population.count // 10:
                raise RuntimeError(f"{side.server} lists {found} clusters, not a tenth of {population.count}")
    with _marking_replica(box) as marking, _other_writes(box):
        times = in_turns(latency(kcp.ALL_CLUSTERS), sides=(marking, sides[1]))
        yield Measurement("list, most recent, busy shard, --list-marker", "ms", *times)
    with _other_writes(box):
        yield Measurement("list, most recent, busy shard", "ms", *in_turns(latency(kcp.ALL_CLUSTERS)))
    yield Measurement("list, most recent, quiet shard", "ms", *in_turns(latency(kcp.ALL_CLUSTERS)))
    yield Measurement("list, resourceVersion=0", "ms", *in_turns(latency(kcp.ALL_CLUSTERS, "resourceVersion=0")))
    yield Measurement("get one LogicalCluster", "ms", *in_turns(latency(kcp.cluster_path(name(10)))))

    def fan_out(side: Side) -> list[float]:
        with ExitStack() as stack, box.client(side.user) as client:
            version = client.get(side.url(LISTED, kcp.ALL_CLUSTERS)).json()["metadata"]["resourceVersion"]
            watches = open_watches(
                stack, box, side.user, side.url(LISTED, kcp.ALL_CLUSTERS, f"watch=1&resourceVersion={version}"), 100
            )
            return deliveries(box, watches, box.shards[0] + kcp.cluster_path(name(10)), 30)

    yield Measurement(
        "one change to 100 watchers, p99",
        "ms",
        *in_turns(lambda side: statistics.quantiles(fan_out(side), n=100)[98]),
    )

    with _content(box, population) as path:

        def rate(side: Side) -> float:
            return wrk_result(
                start_wrk(side.url(LISTED, path), box.tokens[side.user], _RATE_SECONDS, connections=16)
            ).rate

        yield Measurement("content GET, 2 KB, 16 connections", "/s", *in_turns(rate, _RATE_TURNS, statistics.mean))

    def release(side: Side, audience: Audience = RELEASED, waiting: list[str] = unreleased) -> float:
        clusters = [waiting.pop() for _ in range(releases_per_turn)]
        paths = box.directory / "paths"
        paths.write_text(
            "".join(
                side.url(audience, kcp.cluster_path(c, "status")).removeprefix(side.server) + "\n" for c in clusters
            )
        )
        env = {
            "BENCH_PATHS": str(paths),
            "BENCH_BODY": json.dumps([{"op": "remove", "path": "/status/terminators/1"}]),
            "BENCH_PAUSE": "50",
        }
        return wrk_result(start_wrk(side.server, box.tokens[side.user], 3, env=env)).median

    releases_per_turn = min(len(unreleased) // (3 * _TURNS), 11)
    yield Measurement("release", "ms", *in_turns(release))

    held = held_clusters(box, f"held-{population.count}", releases_per_turn * _TURNS)
    population.settle()
    times = in_turns(lambda side: release(side, HOLDER, held) if side is sides[0] else release(side))
    yield Measurement("release of a held workspace", "ms", *times)


@contextmanager
def _marking_replica(box: Sandbox) -> Iterator[Side]:
    port = free_port()
    child, url = (
        Child("marking", [*box.serve_command(port), "--list-marker"], box.directory),
        f"https://127.0.0.1:{port}",
    )
    try:
        with box.client("user-1", url) as client:
            await_child(child, lambda: client.get("/readyz").is_success)
        yield Side(url, "user-1", True)
    finally:
        child.stop()


@contextmanager
def _other_writes(box: Sandbox) -> Iterator[None]:
    """Makes the shard busy: writes a ConfigMap every 15 ms, so that the revision changes between any two lists."""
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
def _content(box: Sandbox, population: Population) -> Iterator[str]:
    """Yields the path of a 2 KB ConfigMap in a terminating cluster. kcp has emptied that cluster, so the map stays."""
    shard, prefix = population.shards[0], f"/clusters/{name(20)}"
    shard.post(f"{prefix}/api/v1/namespaces", json={"metadata": {"name": "bench"}})
    shard.post(
        prefix + _CONFIGMAPS, json={"metadata": {"name": "content"}, "data": {"text": "x" * 1650}}
    ).raise_for_status()
    population.settle()
    yield f"{prefix}{_CONFIGMAPS}/content"
    shard.delete(f"{prefix}{_CONFIGMAPS}/content").raise_for_status()
