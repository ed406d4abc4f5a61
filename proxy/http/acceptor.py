"""Accepts connections, and hands each to the listener after its TLS handshake.

The event loop's own server would show a connection only after the handshake, so it could neither count nor close one
that never gets that far.
"""

import asyncio
import ctypes
import platform
import resource
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog

from proxy.http.anonymous import MAX_ANONYMOUS, AnonymousConnections, Arrival
from proxy.http.http2 import Http2Connection
from proxy.http.listener import HEAD_SECONDS, Listener, Tally

_BACKLOG = 2048
_SHUTDOWN_SECONDS = 2.0
_SWEEP_SECONDS = 1.0
_TRIM_AFTER = 128  # fewer open connections than there were

log = structlog.get_logger()


class Acceptor:
    """It listens from its creation, and accepts while `run` runs."""

    def __init__(self, listener: Listener, tls: ssl.SSLContext, host: str, port: int) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.anonymous = AnonymousConnections(
            min(MAX_ANONYMOUS, descriptors // 2) if descriptors > 0 else MAX_ANONYMOUS
        )
        self._listener = listener
        self._tls = tls
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        self._sockets = [
            socket.create_server(address, family=family, backlog=_BACKLOG)
            for family, _, _, _, address in dict.fromkeys(found)
        ]
        self.port: int = self._sockets[0].getsockname()[1]
        self._closing = asyncio.Event()
        self._most_open = 0

    def close(self) -> None:
        """Takes no more connections. The open ones stay."""
        self._closing.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(self._accept(one, tasks)) for one in self._sockets]
                tasks.create_task(self._sweep())
                await self._closing.wait()
                for task in running:
                    task.cancel()
        finally:
            for one in self._sockets:
                one.close()

    async def _accept(self, listening: socket.socket, tasks: asyncio.TaskGroup) -> None:
        with listening:
            listening.setblocking(False)
            while True:
                await _readable(listening)
                try:
                    connection, (address, *_) = listening.accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:  # out of descriptors, most likely
                    log.warning("a connection cannot be accepted", error=str(error))
                    await asyncio.sleep(_SWEEP_SECONDS)
                    continue
                tasks.create_task(self._handshake(connection, address))

    async def _handshake(self, connection: socket.socket, address: str) -> None:
        arrival = Arrival(address, partial(_shut_down, connection))
        self.anonymous.add(arrival)
        self._most_open = max(self._most_open, self._open())
        try:
            connection.setblocking(False)
            async with asyncio.timeout(HEAD_SECONDS):  # until its first byte, a connection needs no TLS state
                await _readable(connection)
            if not connection.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError
        except BaseException as error:
            self.anonymous.discard(arrival)
            connection.close()
            if isinstance(error, OSError):
                return
            raise
        try:  # from here on the event loop owns the socket
            await asyncio.get_running_loop().connect_accepted_socket(
                partial(_ByAlpn, self._listener, self.anonymous, arrival),
                connection,
                ssl=self._tls,
                ssl_handshake_timeout=HEAD_SECONDS,
                ssl_shutdown_timeout=_SHUTDOWN_SECONDS,
            )
        except Exception as error:  # noqa: BLE001  one connection's trouble must never end the server
            self.anonymous.discard(arrival)
            log.debug("a TLS handshake failed", address=address, error=type(error).__name__)

    async def _sweep(self) -> None:
        reported = 0
        while not self._closing.is_set():
            await asyncio.sleep(_SWEEP_SECONDS)
            while self.anonymous.close_overdue():
                await asyncio.sleep(0)
            if closed := self.anonymous.closed - reported:
                reported += closed
                log.warning("too many connections have not authenticated, so the oldest were closed", count=closed)
            if self._most_open - (now_open := self._open()) >= _TRIM_AFTER:
                self._most_open = now_open
                _trim_heap()

    def _open(self) -> int:
        return len(self.anonymous) + self._listener.authenticated


@dataclass
class _ByAlpn(asyncio.Protocol):
    """Hands a connection over to the protocol that its handshake has chosen."""

    listener: Listener
    anonymous: AnonymousConnections
    arrival: Arrival

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        protocol: asyncio.Protocol
        if transport.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
            protocol = Http2Connection(Tally(self.listener, self.anonymous, self.arrival))
        else:
            protocol = self.listener(self.anonymous, self.arrival)
        transport.set_protocol(protocol)
        protocol.connection_made(transport)


async def _readable(connection: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())


def _shut_down(connection: socket.socket) -> None:
    """Whoever reads the socket, at any stage, finds its end and cleans up."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _trim_heap() -> None:
    """glibc keeps what OpenSSL has freed, for as long as anything above it in the heap is in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
