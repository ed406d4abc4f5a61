"""The client for one API server. It follows no redirect, keeps no cookie, and retries only what is safe to repeat."""

import ssl
import time
from collections.abc import AsyncIterable, Awaitable, Iterable
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from typing import Any

import msgspec

from authz.users import User, impersonation_headers
from proxy.api.decoding import decode
from proxy.client.clock import ServerClock
from proxy.client.connection import HTTPConnection, Response
from proxy.client.credentials import Credential, CredentialSource
from proxy.client.dialer import TunnelError, dial
from proxy.client.timeouts import RequestTimeout
from routing.apierrors import StatusError, unavailable

CALL_SECONDS = 10.0
_CONNECT_SECONDS = 5.0
_MAX_IDLE = 128
_MAX_RETRY_AFTER = 300
_IDLE_SECONDS = 25.0  # shorter than any API server keeps an idle connection
_OUT_OF_DATE, _OTHER_NAME = (9, 10), (62, 64)  # OpenSSL's X509_V_ERR codes

Headers = Iterable[tuple[str, str]]
Body = bytes | AsyncIterable[bytes]


class BackendError(StatusError):
    """The backend's own refusal of a request that the gateway composed. It is not the caller's fault."""

    from_gateway = False  # for the command line, whose backend may be a gateway

    @property
    def retry_after(self) -> float:
        """How many seconds the server asked its client to wait, or 0."""
        seconds = self.details.get("retryAfterSeconds")
        return min(seconds, _MAX_RETRY_AFTER) if isinstance(seconds, int) and seconds > 0 else 0

    @property
    def is_temporary(self) -> bool:
        """Whether the server is overloaded or failing, as opposed to refusing this request."""
        return self.code == 429 or self.code >= 500

    def names(self, name: str) -> bool:
        """Whether this says that the named object does not exist. Any other 404 may come from a wrong URL."""
        return self.code == 404 and self.details.get("name") == name


class Backend:
    def __init__(self, name: str, credentials: CredentialSource, user: User | None = None) -> None:
        """The requests that this program composes go out as `user`, or else with the credential's own identity."""
        self.name = name
        self._as = _identity(user) if user else ""
        self.credentials = credentials
        self.clock = ServerClock()
        self._credential: Credential | None = None
        self._idle: list[HTTPConnection] = []

    def relay(
        self, user: User, method: str, target: str, headers: Headers, body: Body = b"", upgrade: str = ""
    ) -> Awaitable[Response]:
        """The only way out for anything built from a caller's request: always as `user`, never as the gateway.

        Only with `upgrade` can the answer be a 101, and only to that protocol.
        """
        return self._send(method, target, _identity(user) + _lines(headers), body, method in ("GET", "HEAD"), upgrade)

    async def stream(self, target: str, accept: str = "application/json") -> Response:
        """A GET that this program composed, whose body is read as it comes."""
        response = await self._send("GET", target, self._as + _own_headers(accept), b"", repeatable=True)
        self._read_date(response)
        if response.status != 200:
            with response:
                raise _refusal_in(response, await response.read_all())
        return response

    async def call(
        self,
        method: str,
        target: str,
        document: Any = None,
        *,
        content_type: str = "application/json",
        accept: str = "application/json",
        user: User | None = None,
        repeatable: bool = False,
        timeout: float = CALL_SECONDS,
    ) -> bytes:
        """A request that this program composed."""
        headers = (_identity(user) if user else self._as) + _own_headers(accept)
        body = b""
        if document is not None:
            headers += _lines([("Content-Type", content_type)])
            body = document if isinstance(document, bytes) else msgspec.json.encode(document)
        try:
            async with RequestTimeout(timeout):
                with await self._send(method, target, headers, body, repeatable or method == "GET") as response:
                    self._read_date(response)
                    answer = await response.read_all()
        except OSError as error:
            raise self.unreachable(error) from error
        if not 200 <= response.status < 300:
            raise _refusal_in(response, answer)
        return answer

    async def read(self, target: str, accept: str = "application/json") -> Any:
        try:
            return decode(await self.call("GET", target, accept=accept))
        except msgspec.DecodeError:
            raise unavailable(f"{self.name} did not answer in JSON; check that its URL is an API server's") from None

    def _read_date(self, response: Response) -> None:
        for name, value in response.headers:
            if name.lower() == b"date" and (seconds := _unix_time(value)):
                self.clock.observe(seconds)

    def unreachable(self, error: OSError) -> StatusError:
        self.close()  # the idle connections may be as dead as this one, and would not show it
        return unavailable(f"cannot reach {self.name}: {_explain(error)}")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().abort()

    async def _send(
        self, method: str, target: str, headers: str, body: Body, repeatable: bool, upgrade: str = ""
    ) -> Response:
        repeatable = repeatable and isinstance(body, bytes)
        while True:
            credential = await self.credentials.current()
            if credential is not self._credential:
                self.close()
                self._credential = credential
            head = f"{method} {credential.base_path}{target} HTTP/1.1\r\n{credential.headers}{headers}"
            reused = self._reuse()
            try:
                connection = reused or await dial(credential, HTTPConnection, _CONNECT_SECONDS)
                response = await self._exchange(connection, credential, method, head, body, upgrade)
            except OSError as error:
                if reused and repeatable:  # the server may have closed it just as it was taken
                    self.close()
                    continue
                raise self.unreachable(error) from error
            if response.status == 401 and credential is self._credential:  # not if it has been renewed meanwhile
                self.credentials.refused()
            return response

    async def _exchange(
        self, connection: HTTPConnection, credential: Credential, method: str, head: str, body: Body, upgrade: str
    ) -> Response:
        def keep(connection: HTTPConnection) -> None:
            if credential is self._credential and len(self._idle) < _MAX_IDLE:
                connection.idle_since = time.monotonic()
                self._idle.append(connection)
            else:
                connection.abort()

        response = Response(connection, keep, head_only=method == "HEAD", upgrade=upgrade)
        try:
            if isinstance(body, bytes):
                length = f"Content-Length: {len(body)}\r\n" if body or method in ("POST", "PUT", "PATCH") else ""
                connection.transport.write(_encode(f"{head}{length}\r\n") + body)
            else:
                await _write_chunked(connection, response, head, body)
            while not response.status:
                await response.progress()
        except BaseException:
            connection.abort()
            response.close()
            raise
        return response

    def _reuse(self) -> HTTPConnection | None:
        while self._idle:
            connection = self._idle.pop()
            alive = not connection.closed and not connection.transport.is_closing()
            if alive and time.monotonic() - connection.idle_since < _IDLE_SECONDS:
                return connection
            connection.abort()
        return None


def _explain(error: OSError) -> str:
    """The cause and the remedy. Waiting helps with neither a wrong CA nor a wrong proxy."""
    if isinstance(error, TunnelError):
        return str(error)
    if not isinstance(error, ssl.SSLCertVerificationError):
        return f"{str(error) or 'it did not answer in time'}; try again shortly"
    if error.verify_code in _OUT_OF_DATE:
        return "its certificate, or its CA's, has expired or is not valid yet; renew it, or correct this clock"
    if error.verify_code in _OTHER_NAME:
        return "its certificate is for another name; use that name in the server's URL, or set tls-server-name"
    return (
        f"its certificate is not signed by a CA that is trusted here ({error.verify_message}); "
        "name its CA in the kubeconfig's certificate-authority"
    )


async def _write_chunked(connection: HTTPConnection, response: Response, head: str, body: AsyncIterable[bytes]) -> None:
    """The backend acts only on a whole body, so a `body` that raises, even at its very end, changes nothing."""
    await connection.write(_encode(f"{head}Transfer-Encoding: chunked\r\n\r\n"))
    async for chunk in body:
        if response.status or connection.closed:  # refused early
            response.reusable = False
            return
        if chunk:
            await connection.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
    await connection.write(b"0\r\n\r\n")


def refusal(code: int, answer: bytes) -> BackendError:
    try:
        status = decode(answer, _RefusalBody)
    except msgspec.DecodeError:
        status = _RefusalBody()
    message = status.message or f"HTTP {code}: {answer[:200].decode(errors='replace').strip()}"
    return BackendError(code, message, status.details, status.reason)


def retry_after_details(header: str) -> dict[str, int]:
    """A Retry-After header as the details of a Status. Kubernetes sends seconds, and never a date."""
    value = header.strip()
    return {"retryAfterSeconds": int(value)} if value.isascii() and value.isdigit() and len(value) < 10 else {}


def _refusal_in(response: Response, answer: bytes) -> BackendError:
    error = refusal(response.status, answer)
    error.from_gateway = is_from_gateway(response)
    for name, value in response.headers:
        if name.lower() == b"retry-after":
            error.details |= retry_after_details(value.decode("latin-1"))
    return error


def is_from_gateway(response: Response) -> bool:
    return any((name.lower(), value) == (b"server", b"vwgate") for name, value in response.headers)


class _RefusalBody(msgspec.Struct):
    message: str = ""
    details: dict[str, Any] | None = None
    reason: str = ""


@lru_cache(maxsize=16)
def _unix_time(date: bytes) -> int | None:
    parts = parsedate_tz(date.decode("latin-1"))
    return mktime_tz(parts) if parts else None


@lru_cache(maxsize=256)
def _identity(user: User) -> str:
    return _lines(impersonation_headers(user))


def _own_headers(accept: str) -> str:
    return _lines([("User-Agent", "vwgate"), ("Accept", accept)])


def _lines(headers: Headers) -> str:
    lines = [f"{name}: {value}\r\n" for name, value in headers]
    text = "".join(lines)
    if text.count("\n") != len(lines) or text.count("\r") != len(lines):
        raise StatusError(400, "a header holds a line break; send it on one line")
    return text


def _encode(head: str) -> bytes:
    return head.encode(errors="surrogateescape")  # the reverse of how aiohttp decoded the caller's headers
