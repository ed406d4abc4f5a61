"""The stand-in's process. Its arguments are the sandbox's folder, the gateway's URL, two programs and the ports."""

import asyncio
import logging
import signal
import ssl
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from vwgate.sandbox.standin.controlplane import ControlPlane
from vwgate.sandbox.standin.dispatcher import Dispatcher
from vwgate.sandbox.standin.installation import Installation, SimulatedShard
from vwgate.sandbox.standin.sync_cluster import ClusterSyncer
from vwgate.sandbox.standin.sync_type import sync_type
from vwgate.sandbox.standin.sync_workspace import sync_workspace
from vwgate.sandbox.standin.wellknown import ROOT
from vwgate.sandbox.standin.workers import SyncHandler, SyncWorkers

# kube-apiserver accepts a request head of a megabyte, and aiohttp by default far less.
_MAX_HEAD = 1024 * 1024
_MAX_HEADERS = 4096


async def run(folder: Path, gateway: str, etcd: str, apiserver: str, ports: list[int]) -> None:
    names = [ROOT, *(f"shard-{number}" for number in range(1, len(ports)))]
    shards = [
        SimulatedShard(name, f"https://127.0.0.1:{port}", f"{gateway}/shards/{name}" if len(ports) > 1 else gateway)
        for name, port in zip(names, ports, strict=True)
    ]
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=folder / "ca.crt"), limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type"),
        max_field_size=_MAX_HEAD,
        max_headers=_MAX_HEADERS,
    )
    with closing(ControlPlane(folder, etcd, apiserver, session)) as plane:
        async with session, asyncio.TaskGroup() as tasks:
            workers = SyncWorkers()
            kcp = Installation(plane, shards, tasks, workers.enqueue)
            for shard, port in zip(shards, ports, strict=True):
                await _listen(Dispatcher(kcp, shard), port, folder)
            await kcp.start()
            handlers: dict[str, SyncHandler] = {
                "LogicalCluster": ClusterSyncer(kcp, tasks, workers.enqueue).sync,
                "Workspace": partial(sync_workspace, kcp),
                "WorkspaceType": partial(sync_type, kcp),
            }
            tasks.create_task(workers.run(handlers))
            tasks.create_task(plane.restart_crashed())


async def _listen(dispatcher: Dispatcher, port: int, folder: Path) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    server = web.Server(
        dispatcher.handle,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        max_line_size=_MAX_HEAD,
        max_field_size=_MAX_HEAD,
        max_headers=_MAX_HEADERS,
    )
    await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, ssl=tls, backlog=1024)


def main(folder: str, gateway: str, etcd: str, apiserver: str, *ports: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvloop.run(run(Path(folder), gateway, etcd, apiserver, [*map(int, ports)]))


if __name__ == "__main__":
    sys.setrecursionlimit(12_000)  # an API server stores objects that nest 10,000 deep, and json decodes by recursion
    main(*sys.argv[1:])
