"""Measures the gateway and a baseline against the same shard, in alternating turns."""

import json
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from authz.patches import MERGE
from bench.held import HOLDER, held_clusters
from bench.population import LISTED, RELEASED, Population, name
from bench.traffic import WrkResult, deliveries, h2load, open_watches, start_wrk, wrk_result
from proxy.api import kcp
from routing.lifecycle import Audience
from vwgate.sandbox import Sandbox
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child
from vwgate.sandbox.sharded_kcp import FRONT_PROXY

_TURNS = 3
# Under this load, kcp collects garbage every few seconds and uses over a second of processor time for it. Each turn
# must be long enough to include several collections. The turns are averaged with the mean, because a median would
# favour the side that happened to meet fewer of them.
_RATE_TURNS, _RATE_SECONDS = 5, 20
_RELEASE = json.dumps([{"op": "remove", "path": "/status/terminators/1"}])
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
    http2: bool = False

    def get(self, box: Sandbox, path: str, query: str, seconds: int, at_once: int = 1) -> WrkResult:
        url, token = self.url(LISTED, path, query), box.tokens[self.user]
        if self.http2:
            return h2load([url], token, f"--duration={seconds}", f"--max-concurrent-streams={at_once}")
        return wrk_result(start_wrk(url, token, seconds, connections=at_once))

    def release(self, box: Sandbox, audience: Audience, clusters: list[str]) -> WrkResult:
        urls, file = [self.url(audience, kcp.cluster_path(one, "status")) for one in clusters], box.directory / "input"
        if self.http2:
            file.write_text(_RELEASE)
            patch = ("-H", ":method: PATCH", "-H", "Content-Type: application/json-patch+json", f"--data={file}")
            return h2load(urls, box.tokens[self.user], *patch, f"--requests={len(urls)}", "--rps=14")
        file.write_text("".join(url.removeprefix(self.server) + "\n" for url in urls))
        env = {"BENCH_PATHS": str(file), "BENCH_BODY": _RELEASE, "BENCH_PAUSE": "50"}
        return wrk_result(start_wrk(self.server, box.tokens[self.user], 3, env=env))

    def url(self, audience: Audience, path: str, query: str = "") -> str:
        if not self.virtual and path == kcp.ALL_CLUSTERS:
            query += "&labelSelector=tenancy.kcp.io/phase%3DTerminating"
        url = self.server + (audience.prefix if self.virtual else "") + path
        return f"{url}?{query}" if query else url


def compare(box: Sandbox, sizes: list[int]) -> dict[str, list[Measurement]]:
    population, results = Population(box), {}
    sides = (
        Side(box.gateway, "user-1", True),
        Side(box.shards[0], "user-1" if box.kcp else "shard-admin", bool(box.kcp)),
    )
    for size in sizes:
        unreleased = population.grow(size)
        per_turn = min(len(unreleased) // (6 * _TURNS), 11)
        for protocol, http2 in (("HTTP/1.1", False), ("HTTP/2", True)):
            pair = sides[0]._replace(http2=http2), sides[1]._replace(http2=http2)
            results[f"{size:,} clusters, {protocol}"] = [*_measure(box, population, pair, unreleased, per_turn)]
    return results


def behind_front_proxy(box: Sandbox) -> Iterator[Measurement]:
    """Each side has a real front-proxy of its own, and the client speaks HTTP/1.1 to it."""
    population = Population(box)
    population.grow(30)
    assert box.front_proxy
    with _front_proxy_to_kcp(box) as other, _content(box, population) as path:
        sides = Side(box.front_proxy, "user-1", True), Side(other, "user-1", True)
        for count in (16, 64):
            yield Measurement(f"content GET, 2 KB, {count} connections", "/s", *_rates(box, sides, path, count))


def _in_turns(
    sides: tuple[Side, Side],
    measure: Callable[[Side], float],
    turns: int = _TURNS,
    average: Callable[[Sequence[float]], float] = statistics.median,
) -> tuple[float, float]:
    gateway, baseline = zip(*([measure(side) for side in sides] for _ in range(turns)), strict=True)
    return average(gateway), average(baseline)


def _rates(box: Sandbox, sides: tuple[Side, Side], path: str, at_once: int) -> tuple[float, float]:
    return _in_turns(
        sides, lambda side: side.get(box, path, "", _RATE_SECONDS, at_once).rate, _RATE_TURNS, statistics.mean
    )


def _measure(
    box: Sandbox, population: Population, sides: tuple[Side, Side], unreleased: list[str], per_turn: int
) -> Iterator[Measurement]:
    in_turns = partial(_in_turns, sides)

    def latency(path: str, query: str = "") -> Callable[[Side], float]:
        return lambda side: side.get(box, path, query, 4).median

    for side in sides:
        with box.client(side.user) as client:
            if (found := len(client.get(side.url(LISTED, kcp.ALL_CLUSTERS)).json()["items"])) != population.count // 10:
                raise RuntimeError(f"{side.server} lists {found} clusters, not a tenth of {population.count}")
    with _marking_replica(box) as marking, _other_writes(box):
        times = _in_turns((sides[0]._replace(server=marking), sides[1]), latency(kcp.ALL_CLUSTERS))
        yield Measurement("list, most recent, busy shard, --list-marker", "ms", *times)
    with _other_writes(box):
        yield Measurement("list, most recent, busy shard", "ms", *in_turns(latency(kcp.ALL_CLUSTERS)))
    yield Measurement("list, most recent, quiet shard", "ms", *in_turns(latency(kcp.ALL_CLUSTERS)))
    yield Measurement("list, resourceVersion=0", "ms", *in_turns(latency(kcp.ALL_CLUSTERS, "resourceVersion=0")))
    yield Measurement("get one LogicalCluster", "ms", *in_turns(latency(kcp.cluster_path(name(10)))))

    def fan_out(side: Side) -> list[float]:
        with ExitStack() as stack, box.client(side.user) as client:
            version = client.get(side.url(LISTED, kcp.ALL_CLUSTERS)).json()["metadata"]["resourceVersion"]
            url = side.url(LISTED, kcp.ALL_CLUSTERS, f"watch=1&resourceVersion={version}")
            watches = open_watches(stack, box, side.user, url, 100, http2=side.http2)
            return deliveries(box, watches, box.shards[0] + kcp.cluster_path(name(10)), 30)

    yield Measurement(
        "one change to 100 watchers, p99",
        "ms",
        *in_turns(lambda side: statistics.quantiles(fan_out(side), n=100)[98]),
    )

    with _content(box, population) as path:
        yield Measurement("content GET, 2 KB, 16 at once", "/s", *_rates(box, sides, path, 16))

    def release(side: Side, audience: Audience = RELEASED, waiting: list[str] = unreleased) -> float:
        return side.release(box, audience, [waiting.pop() for _ in range(per_turn)]).median

    yield Measurement("release", "ms", *in_turns(release))

    held = held_clusters(box, f"held-{population.count}-{len(unreleased)}", per_turn * _TURNS)
    population.settle()
    times = in_turns(lambda side: release(side, HOLDER, held) if side is sides[0] else release(side))
    yield Measurement("release of a held workspace", "ms", *times)


@contextmanager
def _front_proxy_to_kcp(box: Sandbox) -> Iterator[str]:
    """The sandbox's front-proxy once more, with kcp's own virtual workspace in the gateway's place."""
    command, port, mapping = box.children[FRONT_PROXY].command, free_port(), box.directory / "to-kcp.yaml"
    original = next(flag for flag in command if flag.startswith("--mapping-file=")).partition("=")[2]
    mapping.write_text(Path(original).read_text().replace(box.gateway, box.shards[0]))
    child = Child("to-kcp", [*command, f"--secure-port={port}", f"--mapping-file={mapping}"], box.directory)
    with _running(box, child, port) as url:
        yield url


def _marking_replica(box: Sandbox) -> AbstractContextManager[str]:
    port = free_port()
    return _running(box, Child("marking", [*box.serve_command(port), "--list-marker"], box.directory), port)


@contextmanager
def _running(box: Sandbox, child: Child, port: int) -> Iterator[str]:
    try:
        with box.client("user-1", url := f"https://127.0.0.1:{port}") as client:
            await_child(child, lambda: client.get("/readyz").is_success)
        yield url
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
