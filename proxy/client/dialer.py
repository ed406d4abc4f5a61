"""Opens a connection to a credential's server: directly, or in a tunnel through an HTTP or SOCKS5 proxy."""

import asyncio
import base64
import re
import socket
import sys
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from proxy.client.credentials import Credential
from proxy.client.proxy_rules import parse_proxy, port_of

P = TypeVar("P", bound=asyncio.Protocol)

_SOCKS_ADDRESS_BYTES = {1: 4, 4: 16}  # a name, type 3, states its own length
if sys.platform == "darwin":
    _KEEPIDLE = socket.TCP_KEEPALIVE
else:
    _KEEPIDLE = socket.TCP_KEEPIDLE


class TunnelError(ConnectionError):
    """The proxy is at fault, not the server. The message says what to check."""


async def dial(credential: Credential, factory: Callable[[], P], seconds: float) -> P:
    loop, url = asyncio.get_running_loop(), urlsplit(credential.url)
    name = (credential.server_name or url.hostname) if credential.tls else None
    if not (proxy := credential.proxy_rules.proxy_for(url)):
        async with asyncio.timeout(seconds):
            transport, protocol = await loop.create_connection(
                factory, url.hostname or "", port_of(url), ssl=credential.tls, server_hostname=name
            )
        _keep_alive(transport)
        return protocol
    transport, protocol = await _tunnel(credential, proxy, url, seconds), factory()
    try:
        _keep_alive(transport)
        if credential.tls:
            async with asyncio.timeout(seconds):
                secured = await loop.start_tls(transport, protocol, credential.tls, server_hostname=name)
            if secured is None:
                raise ConnectionResetError("it closed the connection")
            protocol.connection_made(secured)
        else:
            transport.set_protocol(protocol)
            protocol.connection_made(transport)
    except BaseException:
        transport.abort()
        raise
    return protocol


def _keep_alive(transport: asyncio.BaseTransport) -> None:
    """A watch can be silent for an hour. Probes keep a firewall from forgetting it, and end it if the peer is gone."""
    if peer := transport.get_extra_info("socket"):  # none if it has closed already
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
            peer.setsockopt(socket.IPPROTO_TCP, option, value)


async def _tunnel(credential: Credential, written: str, url: SplitResult, seconds: float) -> asyncio.Transport:
    variable = f"{url.scheme.upper()}_PROXY"
    remedy = "check proxy-url" if credential.proxy_rules.proxy_url else f"check {variable}, or add the host to NO_PROXY"
    if not (proxy := parse_proxy(written)):
        raise TunnelError(f"the proxy's URL is not http://, https:// or socks5://HOST:PORT; {remedy}")
    try:
        async with asyncio.timeout(seconds):
            return await _open(credential, proxy, url)
    except (OSError, EOFError, asyncio.LimitOverrunError) as error:
        cause = (str(error) or "it did not answer in time") if isinstance(error, OSError) else "it gave no whole answer"
        raise TunnelError(f"the proxy {proxy.hostname}:{port_of(proxy)} opened no tunnel ({cause}); {remedy}") from None


async def _open(credential: Credential, proxy: SplitResult, url: SplitResult) -> asyncio.Transport:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().create_connection(
        lambda: asyncio.StreamReaderProtocol(reader),
        proxy.hostname or "",
        port_of(proxy),
        ssl=(credential.tls or True) if proxy.scheme == "https" else None,  # Go trusts the server's CAs here too
    )
    login = None
    if proxy.username is not None:
        login = unquote_to_bytes(proxy.username), unquote_to_bytes(proxy.password or "")
    handshake = _socks if proxy.scheme.startswith("socks") else _http_connect
    try:
        await handshake(reader, transport, (url.hostname or "").encode("idna"), port_of(url), login)
    except BaseException:
        transport.abort()
        raise
    return transport


async def _http_connect(
    reader: asyncio.StreamReader, out: asyncio.Transport, host: bytes, port: int, login: tuple[bytes, bytes] | None
) -> None:
    target = (b"[%b]:%d" if b":" in host else b"%b:%d") % (host, port)
    authorization = b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(b":".join(login)) if login else b""
    out.write(b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, authorization))
    status = re.match(rb"HTTP/1\.[01] (\d{3})", await reader.readuntil(b"\r\n\r\n"))
    if not status:
        raise ConnectionError("its answer is not HTTP")
    if status[1] == b"407":
        raise ConnectionError("it wants a valid USER:PASSWORD@ in its URL")
    if status[1] != b"200":
        raise ConnectionError(f"it answered {status[1].decode()}")


async def _socks(
    reader: asyncio.StreamReader, out: asyncio.Transport, host: bytes, port: int, login: tuple[bytes, bytes] | None
) -> None:
    """RFC 1928, with the login of RFC 1929. The proxy resolves the name."""
    out.write(b"\5\2\0\2" if login else b"\5\1\0")
    method = await reader.readexactly(2)
    if method == b"\5\2" and login:
        out.write(b"\1" + b"".join(map(_counted, login)))
        if (await reader.readexactly(2))[1]:
            raise ConnectionError("it refused the user or password in its URL")
    elif method != b"\5\0":
        raise ConnectionError("it wants USER:PASSWORD@ in its URL" if method[0] == 5 else "its answer is not SOCKS5")
    out.write(b"\5\1\0\3" + _counted(host) + port.to_bytes(2))
    _, code, _, kind = await reader.readexactly(4)
    if code:
        raise ConnectionError(f"it answered with SOCKS error {code}")
    await reader.readexactly((_SOCKS_ADDRESS_BYTES.get(kind) or (await reader.readexactly(1))[0]) + 2)


def _counted(field: bytes) -> bytes:
    if len(field) > 255:
        raise ConnectionError("SOCKS5 takes no host, user or password of over 255 bytes")
    return bytes([len(field)]) + field
