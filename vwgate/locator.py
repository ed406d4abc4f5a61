"""Finds the gateway from a kubeconfig that points at kcp, by the URLs that kcp publishes for its virtual workspaces.

A kubeconfig's credential goes to another address only if the kubeconfig's own CA signed the certificate for that very
host. The system's CAs do not count, since they sign for anyone who has a domain.
"""

import re
import ssl
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from proxy.api import kcp
from proxy.api.core import ShardAddress
from proxy.client import pager
from proxy.client.backend import CALL_SECONDS, Backend, BackendError, is_from_gateway
from proxy.client.credentials import SharedCredentialSource
from proxy.client.timeouts import RequestTimeout
from routing.apierrors import StatusError, excerpt
from routing.lifecycle import TERMINATING, Audience
from vwgate.endpoint import Doc, split_server

T = TypeVar("T")

# Any answer will do, also a refusal: it is enough to see who gave it.
_LIFECYCLE_PROBE = f"{Audience(TERMINATING, 'root:universal').prefix}/clusters/*/api"
_HTTPS_URL = re.compile(r"https://(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::\d+)?(?:/[\w.~%:-]+)*", re.ASCII)
_MAX_URL = 512
_MAX_TRIED = 4


class Served(Enum):
    """Which of a server's paths the gateway answers."""

    NOTHING = auto()
    LIFECYCLE = auto()  # a front-proxy sends it the terminators' and initializers' paths
    EVERYTHING = auto()


class Obstacle(NamedTuple):
    """Why an address that kcp publishes cannot be used from here."""

    cause: str
    remedy: str
    temporary: bool = False

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


@dataclass(frozen=True)
class Location:
    """Where to send a terminator's or an initializer's requests. Whoever asked for it closes its backend."""

    url: str
    backend: Backend
    served: Served
    obstacle: Obstacle | None = None
    published: bool = True  # False if this user could not read what kcp publishes

    @property
    def advice(self) -> str:
        """Why this is not the gateway, and what to do. Empty if it is."""
        if self.served is not Served.NOTHING:
            return ""
        if self.obstacle:
            return str(self.obstacle)
        if not self.published:
            return "this user may not read the URLs that kcp publishes; pass the gateway's URL with --server"
        return "kcp publishes no gateway; pass its URL with --server, or give kcp --shard-virtual-workspace-url"

    @property
    def caveat(self) -> str:
        where = f"{self.url} has only kcp's own virtual workspace, where held workspaces cannot be seen"
        return self.advice and f"{where}: {self.advice}"


async def locate(home: Backend, url: str, audiences: Sequence[Audience] = (), *, direct: bool = False) -> Location:
    """`home` is the kubeconfig's server, at its base `url`. With `direct`, the gateway wins over a front-proxy."""
    if await answers_livez(home):
        return Location(url, home, Served.EVERYTHING)
    at_home = await _probe(home, url, whole=False)
    if at_home is Served.LIFECYCLE and not direct:
        return Location(url, home, at_home)
    candidates, obstacles = await _published(home, audiences), []
    for candidate in (candidates or ())[:_MAX_TRIED]:
        found = at_home if same_server(candidate, url) else await visit(home, candidate)
        if isinstance(found, Obstacle):
            obstacles.append(found)
        elif isinstance(found, Location):
            if found.served is Served.EVERYTHING or (found.served is Served.LIFECYCLE and at_home is not found.served):
                return found
            found.backend.close()
    if at_home is Served.LIFECYCLE:
        return Location(url, home, at_home)
    return Location(url, home, Served.NOTHING, next(iter(obstacles), None), published=candidates is not None)


async def visit(home: Backend, url: str) -> Location | Obstacle:
    """What serves a published URL, for the credential of `home`."""
    if not _is_https(url):
        return Obstacle(
            f"kcp publishes {excerpt(url)}, which is no https URL and so gets no credential",
            "correct the shard's --shard-virtual-workspace-url, or pass the gateway's URL with --server",
        )
    if not (await home.credentials.current()).own_ca:
        return Obstacle(
            f"kcp publishes {url}, but the kubeconfig has no CA of its own to verify that address",
            f"if it is your gateway, pass --server {url}",
        )
    backend = Backend(url, SharedCredentialSource(home.credentials, ShardAddress("published", url)))
    try:
        served = await _probe(backend, url, whole=await answers_livez(backend))
    except StatusError as error:
        served = _obstacle(url, error)
    if isinstance(served, Served):
        return Location(url, backend, served)
    backend.close()
    return served


def published_base(url: str) -> str:
    """The gateway's own address, from a URL that is for one shard or one terminator."""
    return re.sub(r"/shards/[^/]+\Z", "", split_server(url.rstrip("/")).base)


def same_server(one: str, other: str) -> bool:
    def plain(url: str) -> str:
        return re.sub(r"\A(https://[^/]+):443(?=/|\Z)", r"\1", url.rstrip("/").lower())

    return plain(one) == plain(other)


def is_shard_itself(shard: Doc) -> bool:
    """Without the flag, a shard publishes its own address."""
    return same_server(shard["spec"].get("virtualWorkspaceURL") or shard["spec"]["baseURL"], shard["spec"]["baseURL"])


async def _published(home: Backend, audiences: Sequence[Audience]) -> list[str] | None:
    """The addresses that may be the gateway's, or None if this user may read none of the places that have them.

    Root's objects come first, because no tenant can write to them. A type elsewhere counts only if the user named it.
    """
    if shards := await _if_allowed(pager.items(home, kcp.SHARDS, dict)):
        return _bases(shard["spec"]["virtualWorkspaceURL"] for shard in shards if not is_shard_itself(shard))
    for cluster, name in ((kcp.ROOT, "universal"), *((one.type_cluster, one.type_name) for one in audiences)):
        document = await _if_allowed(home.read(kcp.tenancy_path(cluster, "workspacetypes", name))) or {}
        if entries := document.get("status", {}).get("virtualWorkspaces"):
            return _bases(str(entry.get("url")) for entry in entries)
    return None


def _bases(urls: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(map(published_base, urls))]


async def _if_allowed(reading: Awaitable[T]) -> T | None:
    try:
        return await reading
    except BackendError as error:
        if error.is_temporary:
            raise
        return None


async def answers_livez(backend: Backend) -> bool:
    """Whether the gateway itself is at this address. A front-proxy has its own /livez."""
    try:
        return await _gateway_serves(backend, "/livez")
    except BackendError as error:
        return error.from_gateway
    except OSError as error:
        raise backend.unreachable(error) from error


async def _probe(backend: Backend, url: str, *, whole: bool) -> Served | Obstacle:
    try:
        from_gateway = await _gateway_serves(backend, _LIFECYCLE_PROBE)
    except BackendError as error:
        if error.code == 401 or (error.is_temporary and not error.from_gateway):
            return _obstacle(url, error)
        from_gateway = error.from_gateway
    except OSError as error:
        return _obstacle(url, backend.unreachable(error))
    return Served.EVERYTHING if whole else Served.LIFECYCLE if from_gateway else Served.NOTHING


async def _gateway_serves(backend: Backend, path: str) -> bool:
    async with RequestTimeout(CALL_SECONDS):
        with await backend.stream(path) as response:
            return is_from_gateway(response)


def _is_https(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(
            len(url) <= _MAX_URL and _HTTPS_URL.fullmatch(url) and parts.port != 0 and parts.netloc.encode("idna")
        )
    except ValueError:  # a port out of range, or a host name with an empty or overlong label
        return False


def _obstacle(url: str, error: StatusError) -> Obstacle:
    start = f"kcp publishes {url}, but"
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        return Obstacle(
            f"{start} its certificate is not trusted here ({error.__cause__.verify_message.rstrip('.')})",
            f"if it is your gateway, pass --server {url} with its CA in --certificate-authority",
        )
    if error.code == 401:
        return Obstacle(
            f"{start} it does not accept this credential",
            "use a token that kcp accepts there, or for a client certificate, give the gateway --client-ca-file",
        )
    cause = error.message.removeprefix(f"cannot reach {url}: ").removesuffix("; try again shortly")
    remedy = "start the gateway, or pass an address that reaches it with --server"
    return Obstacle(f"{start} it does not answer ({cause})", remedy, temporary=True)
