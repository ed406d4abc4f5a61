"""The stand-in's process. Its arguments are the sandbox's folder, the gateway's URL, two programs and the ports."""

import asyncio
import signal
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import uvloop

from proxy.http.listener import MAX_HEAD, MAX_HEADERS, Listener
from vwgate.logs import configure_logging
from vwgate.sandbox.standin.front import Front
from vwgate.sandbox.standin.lifecycle import Lifecycle
from vwgate.sandbox.standin.servers import Servers
from vwgate.sandbox.standin.world import Shard, World

_WORKERS = 8


async def run(folder: Path, gateway: str, servers: Servers, ports: list[int]) -> None:
    names = ["root", *(f"shard-{number}" for number in range(1, len(ports)))]
    shards = [
        Shard(name, f"https://127.0.0.1:{port}", f"{gateway}/shards/{name}" if len(ports) > 1 else gateway)
        for name, port in zip(names, ports, strict=True)
    ]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=servers.tls, limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type"),
        max_field_size=MAX_HEAD,
        max_headers=MAX_HEADERS,
    )
    async with session, asyncio.TaskGroup() as tasks:
        world = World(servers, shards, tasks)
        lifecycle = Lifecycle(world)
        for shard, port in zip(shards, ports, strict=True):
            listener = Listener(Front(world, shard, session).handle, handler_cancellation=True)
            await asyncio.get_running_loop().create_server(listener, "127.0.0.1", port, ssl=tls, backlog=1024)
        await world.start()
        tasks.create_task(servers.restart_the_dead())
        for _ in range(_WORKERS):
            tasks.create_task(lifecycle.work())


def main(folder: str, gateway: str, etcd: str, apiserver: str, *ports: str) -> None:
    configure_logging()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    servers = Servers(Path(folder), etcd, apiserver)
    try:
        with suppress(KeyboardInterrupt):
            uvloop.run(run(Path(folder), gateway, servers, [*map(int, ports)]))
    finally:
        servers.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
