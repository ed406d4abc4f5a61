"""Measures a real gateway in front of a fake shard that has very many workspaces, a tenth of them retained."""

import gc
import resource
import socket
import ssl
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import psutil

from bench.forest import RARE_TYPE
from proxy.api import kcp
from routing.lifecycle import TERMINATING, Audience
from vwgate.sandbox.files import serving_flags, write_credentials, write_kubeconfig
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child

_LIFT_DELAY = 30  # the default; once it has passed, a replica that has just started may lift holds
_IDLE_SECONDS = 5
_COUNT_SECONDS = 10
_ROUNDS, _SILENT = 4, 2000
_LIST = f"{Audience(TERMINATING, f'root:{RARE_TYPE}').prefix}{kcp.ALL_CLUSTERS}?resourceVersion=0&limit=1"


@dataclass
class Rig:
    folder: Path
    port: int
    child: Child
    shard: httpx.Client

    def client(self) -> httpx.Client:
        return _client(self.folder, self.port)

    def processor_seconds(self) -> float:
        """Finer than psutil's ticks."""
        return int(Path(f"/proc/{self.child.process.pid}/schedstat").read_text().split()[0]) / 1e9

    def megabytes(self) -> float:
        return float(psutil.Process(self.child.process.pid).memory_info().rss) / 1e6

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.child.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def counts(self, **query: int) -> dict[str, int]:
        """Of the requests about single workspaces, since the last call."""
        return dict(self.shard.get("/bench/counts", params=query).raise_for_status().json())

    def await_idle(self) -> None:
        for _ in range(600):
            before = self.processor_seconds()
            time.sleep(1)
            if self.processor_seconds() - before < 0.02:
                return
        raise RuntimeError(f"the gateway does not come to rest; see {self.child.log}")


def measure_workspaces(folder: Path, size: int) -> dict[str, float]:
    with _running(folder, size) as rig:
        return _start_up(rig) | _idle(rig) | _type_change(rig) | _relist(rig, size) | _retentions_end(rig, size)


def measure_silent_connections(folder: Path) -> dict[str, float]:
    """Each finishes its TLS handshake, which is what takes memory, and then sends nothing."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _running(folder, 1000) as rig:
        _await_ready(rig)
        rig.await_idle()
        found, waits, descriptors = {"memory before, MB": rig.megabytes()}, [], []
        connect = partial(_connect, ssl.create_default_context(cafile=folder / "ca.crt"), rig.port)
        process = psutil.Process(rig.child.process.pid)
        at_rest = process.num_fds()
        for number in range(1, _ROUNDS + 1):
            with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
                for connecting in [threads.submit(connect) for _ in range(_SILENT)]:
                    stack.enter_context(connecting.result())
                descriptors.append(process.num_fds() - at_rest)
                with rig.client() as newcomer:
                    waits.append(newcomer.get(_LIST).raise_for_status().elapsed.total_seconds())
            rig.await_idle()
            time.sleep(1)  # the gateway gives memory back once a second
            found[f"memory after round {number}, MB"] = rig.megabytes()
        return found | {
            "peak memory, MB": rig.peak_megabytes(),
            "most connections open at the end of a round": max(descriptors),
            "a new caller's longest wait, ms": max(waits) * 1000,
        }


def _connect(tls: ssl.SSLContext, port: int) -> ssl.SSLSocket:
    return tls.wrap_socket(socket.create_connection(("127.0.0.1", port), timeout=30), server_hostname="127.0.0.1")


@contextmanager
def _running(folder: Path, size: int) -> Iterator[Rig]:
    tokens, shard_port, port = write_credentials(folder), free_port(), free_port()
    kubeconfig = folder / "fake.kubeconfig"
    write_kubeconfig(kubeconfig, folder / "ca.crt", tokens, {"fake": (f"https://127.0.0.1:{shard_port}", "admin")})
    with ExitStack() as stack:
        fake = Child("fake-shard", [sys.executable, "-m", "bench.fake_shard", folder, shard_port, size], folder)
        stack.callback(fake.stop)
        shard = stack.enter_context(_client(folder, shard_port))
        await_child(fake, lambda: shard.get("/bench/counts").is_success)
        command = [sys.executable, "-m", "vwgate", "serve", f"--kubeconfig={kubeconfig}", *serving_flags(folder, port)]
        gateway = Child("gateway", command, folder)
        stack.callback(gateway.stop)
        yield Rig(folder, port, gateway, shard)


def _client(folder: Path, port: int) -> httpx.Client:
    verify, headers = ssl.create_default_context(cafile=folder / "ca.crt"), {"Authorization": "Bearer any"}
    return httpx.Client(
        base_url=f"https://127.0.0.1:{port}", headers=headers, verify=verify, timeout=120, trust_env=False
    )


def _await_ready(rig: Rig) -> None:
    with rig.client() as client:
        await_child(rig.child, lambda: client.get("/readyz").is_success)


def _start_up(rig: Rig) -> dict[str, float]:
    _await_ready(rig)
    until_ready = rig.processor_seconds()
    time.sleep(_LIFT_DELAY + 1)
    rig.await_idle()
    if rig.counts()["writes"]:
        raise RuntimeError(f"the gateway found work to do, so the fake's objects are out of date; see {rig.child.log}")
    return {
        "start-up until ready, processor s": until_ready,
        "then checking every workspace, processor s": rig.processor_seconds() - until_ready,
        "memory, MB": rig.megabytes(),
    }


def _idle(rig: Rig) -> dict[str, float]:
    time.sleep(_IDLE_SECONDS)
    requests, before = rig.counts()["requests"], rig.processor_seconds()
    with rig.client() as client:
        client.get("/metrics").raise_for_status()
    return {
        f"requests about workspaces in {_IDLE_SECONDS} idle seconds": requests,
        "a scrape of the metrics, processor ms": (rig.processor_seconds() - before) * 1000,
    }


def _type_change(rig: Rig) -> dict[str, float]:
    before, patch = rig.processor_seconds(), {"metadata": {"annotations": {"vwgate/stage": "5"}}}
    rig.shard.patch(kcp.tenancy_path(kcp.ROOT, "workspacetypes", RARE_TYPE), json=patch).raise_for_status()
    rig.await_idle()
    return {
        "a change to a type of 90 workspaces, processor ms": (rig.processor_seconds() - before) * 1000,
        "the same, requests to kcp": rig.counts()["requests"],
    }


def _relist(rig: Rig, size: int) -> dict[str, float]:
    """Every watch gets 410, as after a restart of kcp, and nothing has changed."""
    rig.counts(compact=1)
    samples: list[tuple[float, float]] = []
    listed, before = 0, rig.processor_seconds()
    gc.freeze()
    with rig.client() as caller:
        caller.get(_LIST).raise_for_status()
        for _ in range(600):
            samples += iter(partial(_timed_request, rig, caller, time.time() + 2), None)
            if listed >= 2 * size:  # before this round, which so covers the step after the last page
                break
            listed += rig.counts()["listed"]
        else:
            raise RuntimeError(f"the gateway has listed only {listed} objects; see {rig.child.log}")
    waits, work = zip(*samples, strict=True)
    return {
        "a new list of everything, processor s": rig.processor_seconds() - before,
        "longest wait of a request during it, ms": max(waits) * 1000,
        "that wait, in the gateway's processor ms": max(work) * 1000,
        "peak memory until then, MB": rig.peak_megabytes(),
    }


def _retentions_end(rig: Rig, size: int) -> dict[str, float]:
    """From the second in which all of them end until each has been taken up, while Prometheus scrapes every second."""
    end = int(time.time()) + 6 + size // 5000
    rig.counts(until=end)
    rig.await_idle()
    if time.time() > end - 1:
        raise RuntimeError("the retentions ended before the gateway had read them; the machine is too busy")
    time.sleep(end - 1 - time.time())
    counts: Counter[str] = Counter()
    samples: list[tuple[float, float]] = []
    most_at_once = 0
    gc.freeze()  # or a collection in this process would count as a request's wait
    with rig.client() as caller, rig.client() as prometheus, ThreadPoolExecutor(1) as thread:
        caller.get(_LIST).raise_for_status()
        while counts["held"] < size // 10:
            until = time.time() + _COUNT_SECONDS
            scraping = thread.submit(_scrape_until, prometheus, until)
            samples += iter(partial(_timed_request, rig, caller, until), None)
            scraping.result()
            latest = rig.counts()
            if not latest["held"]:
                raise RuntimeError(f"only {counts['held']} retentions have ended; see {rig.child.log}")
            counts.update(latest)
            most_at_once = max(most_at_once, latest["most_at_once"])
    seconds, (waits, work) = time.time() - end, zip(*samples, strict=True)
    return {
        "all retentions end at once: until the last is taken up, s": seconds,
        "longest wait of a request meanwhile, ms": max(waits) * 1000,
        "the same, in the gateway's processor ms": max(work) * 1000,
        "requests that waited over 50 ms": sum(wait > 0.05 for wait in waits),
        "of so many": len(waits),
        "requests to kcp, a second": counts["requests"] / seconds,
        "most requests to kcp at once": most_at_once,
        "peak memory of the whole run, MB": rig.peak_megabytes(),
    }


def _timed_request(rig: Rig, client: httpx.Client, until: float) -> tuple[float, float] | None:
    time.sleep(0.002)
    if time.time() > until:
        return None
    started, before = time.perf_counter(), rig.processor_seconds()
    client.get(_LIST).raise_for_status()
    return time.perf_counter() - started, rig.processor_seconds() - before


def _scrape_until(client: httpx.Client, until: float) -> None:
    while time.time() < until - 1:
        client.get("/metrics").raise_for_status()
        time.sleep(1)
