"""Measures the gateway's time and memory as the number of clusters grows, on the stand-in."""

import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from bench.population import FEW, LISTED, Population
from bench.traffic import open_watches, read_until, send, start_wrk, wrk_result
from proxy.api import kcp
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"


def megabytes(box: Sandbox) -> float:
    return float(psutil.Process(box.children["gateway"].process.pid).memory_info().rss) / 1e6


def _restart(box: Sandbox) -> float:
    box.children["gateway"].stop()
    started = time.perf_counter()
    box.children["gateway"].start()
    box.await_gateway()
    return time.perf_counter() - started


def start_up_and_lists(box: Sandbox, population: Population) -> dict[str, float]:
    start_up = statistics.median(_restart(box) for _ in range(3))
    population.settle()
    token, few = box.tokens["user-1"], box.gateway + FEW.prefix + kcp.ALL_CLUSTERS
    return {
        "start-up until ready, s": start_up,
        "list of 100, resourceVersion=0, ms": wrk_result(start_wrk(f"{few}?resourceVersion=0", token, 4)).median,
        "list of 100, most recent, quiet, ms": wrk_result(start_wrk(few, token, 4 + population.count // 700)).median,
        "memory, MB": megabytes(box),
    }


def metadata_list(box: Sandbox) -> dict[str, float]:
    """Times the request to the backend that a most-recent list waits for whenever the shard has changed."""
    url = f"{box.shards[0]}{kcp.ALL_CLUSTERS}?labelSelector={'%3D'.join(FEW.label)}"
    asking = start_wrk(url, box.tokens["shard-admin"], 15, accept=kcp.METADATA_LIST)
    return {"list of the same clusters' metadata, from the API server, ms": wrk_result(asking).median}


def longest_waits(box: Sandbox, population: Population) -> dict[str, float]:
    token, everything = box.tokens["user-1"], box.gateway + LISTED.prefix + kcp.ALL_CLUSTERS

    def probe(seconds: int) -> subprocess.Popen[str]:
        return start_wrk(f"{box.gateway}/livez", token, seconds, env={"BENCH_PAUSE": "2"})

    probing = probe(6)
    for accept in ("application/json", _TABLE):
        wrk_result(start_wrk(f"{everything}?resourceVersion=0", token, 3, accept=accept))
    found = {"longest wait while all visible clusters are listed, ms": wrk_result(probing).worst}

    # An API server that restarts has lost its history, so the gateway gets 410 and lists again.
    backend = psutil.Process(box.children["backend"].process.pid)
    with box.client("user-1") as client:
        box.admin.create(kcp.ROOT, "/api/v1/namespaces", {"metadata": {"generateName": "later-"}})
        before = client.get(f"{everything}?resourceVersion=0").json()["metadata"]["resourceVersion"]
        next(child for child in backend.children() if "--etcd-prefix=/shard-root" in child.cmdline()).kill()
        probing = probe(15 + population.count // 500)
        found["longest wait while the index is rebuilt, ms"] = wrk_result(probing).worst
        if client.get(f"{everything}?resourceVersion=0").json()["metadata"]["resourceVersion"] == before:
            raise RuntimeError("the index was not rebuilt while the waits were measured")
    found["memory after large lists and a rebuild, MB"] = megabytes(box)
    return found


def other_costs(box: Sandbox) -> dict[str, float]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _restart(box)
    with ExitStack() as stack:
        before = megabytes(box)
        open_watches(
            stack,
            box,
            "shard-admin",
            f"{box.gateway}{LISTED.prefix}x{kcp.ALL_CLUSTERS}?watch=1&resourceVersion=0",
            2000,
        )
        watches = megabytes(box) - before
    help_times = [_seconds([sys.executable, "-m", "vwgate", "--help"]) for _ in range(9)]
    return {
        "2,000 idle watches, MB": watches,
        "vwgate --help, s": statistics.median(help_times),
        "guard plan over 10,000 objects, s": _plan(box),
        "relaying 200 MB to a slow client, MB": _slow_relay(box),
    }


def _seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def _fill(box: Sandbox, namespace: str, count: int, size: int, labels: dict[str, str]) -> str:
    path = f"/clusters/root/api/v1/namespaces/{namespace}"
    with box.client("shard-admin", box.shards[0]) as client, ThreadPoolExecutor(4) as threads:
        client.post(
            path.rpartition("/")[0], json={"metadata": {"name": namespace, "labels": labels}}
        ).raise_for_status()
        documents = ({"metadata": {"name": f"n{number}"}, "data": {"text": "x" * size}} for number in range(count))
        for response in threads.map(lambda document: client.post(f"{path}/configmaps", json=document), documents):
            response.raise_for_status()
    return path


def _plan(box: Sandbox) -> float:
    path = _fill(box, "many", 10_000, 10, {"vwgate/guard": "if-used"})
    with box.client("admin") as client:
        started = time.perf_counter()
        answer = client.delete(f"{path}?dryRun=All").text
        if "10000 other objects" not in answer:
            raise RuntimeError(f"the plan is not whole: {answer}")
        return time.perf_counter() - started


def _slow_relay(box: Sandbox) -> float:
    path = _fill(box, "large", 201, 1_000_000, {})
    _restart(box)
    wait_for(lambda: psutil.cpu_percent(1) < 25, "the machine to be quiet", 300)
    before = peak = megabytes(box)
    with send(box, "shard-admin", f"{box.gateway}{path}/configmaps") as connection:
        received = len(read_until(connection, b"\r\n\r\n"))
        for step in range(1, 201):  # 20 MB a second
            while received < step * 1_000_000:
                if not (data := connection.recv(65536)):
                    raise RuntimeError(f"the response ended after {received} bytes")
                received += len(data)
            peak = max(peak, megabytes(box))
            time.sleep(0.05)
    return peak - before
