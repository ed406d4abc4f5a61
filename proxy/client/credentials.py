"""How to reach one server: its URL, the CA to trust and the credential to send."""

import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from proxy.api.core import ShardAddress
from proxy.client.proxy_rules import ProxyRules
from routing.apierrors import excerpt, unavailable


@dataclass(frozen=True, repr=False)
class Credential:
    url: str
    tls: ssl.SSLContext | None
    authorization: str = ""
    server_name: str = ""
    own_ca: bool = False  # the server is verified against a CA that was named for it
    proxy_rules: ProxyRules = field(default_factory=ProxyRules)
    impersonation: tuple[tuple[str, str], ...] = ()  # the headers for --as

    @cached_property
    def base_path(self) -> str:
        return urlsplit(self.url).path.rstrip("/")

    @cached_property
    def headers(self) -> str:
        authorization = f"Authorization: {self.authorization}\r\n" if self.authorization else ""
        impersonation = "".join(f"{name}: {value}\r\n" for name, value in self.impersonation)
        return f"Host: {urlsplit(self.url).netloc}\r\n{authorization}{impersonation}"


class CredentialSource(Protocol):
    async def current(self) -> Credential:
        """The credential to use now. The same object is returned for as long as nothing has changed."""

    def refused(self) -> None:
        """The server answered 401, so the credential should be read again."""


class SharedCredentialSource:
    """The root shard's credential, at another shard's URL. TLS refuses a server that the same CA has not signed."""

    def __init__(self, root: CredentialSource, address: ShardAddress) -> None:
        self.address = address
        self._root = root
        self._made: tuple[Credential, Credential] | None = None

    async def current(self) -> Credential:
        original, (name, url) = await self._root.current(), self.address
        if not self._made or self._made[0] is not original or self._made[1].url != url:
            if not original.own_ca or not url.startswith("https://"):
                raise unavailable(
                    f'shard "{name}" gets no credential, since no CA in the kubeconfig can vouch for {excerpt(url)}; '
                    f"add a certificate-authority, or pass --shard-kubeconfig {name}=FILE"
                )
            self._made = (original, replace(original, url=url, server_name=""))
        return self._made[1]

    def refused(self) -> None:
        self._root.refused()


@dataclass(frozen=True)
class WithoutImpersonation:
    source: CredentialSource

    async def current(self) -> Credential:
        return replace(await self.source.current(), impersonation=())

    def refused(self) -> None:
        self.source.refused()


def fingerprint(
    paths: Iterable[str | Path | None], read: Callable[[Path], bytes] = Path.read_bytes
) -> list[bytes | None]:
    """Changes when any of the files does, also when a symlink on the way to it is swapped."""
    contents: list[bytes | None] = []
    for path in filter(None, paths):
        try:
            contents.append(read(Path(path)))
        except OSError:
            contents.append(None)
    return contents
