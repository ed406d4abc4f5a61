"""Which proxy leads to a server: the kubeconfig's proxy-url, or else the environment's, by Go's rules."""

import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import SplitResult, urlsplit

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_WITH_PORT = re.compile(r"(?:\[(?P<bracketed>.*)\]|(?P<host>[^:]*)):(?P<port>[^:]*)")

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True, repr=False)  # a proxy's URL may hold a password
class ProxyRules:
    proxy_url: str = ""
    https_proxy: str = ""
    http_proxy: str = ""
    no_proxy: str = ""

    @classmethod
    def read(cls, proxy_url: str, environment: Mapping[str, str]) -> Self:
        names = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")
        return cls(proxy_url, *(environment.get(name) or environment.get(name.lower(), "") for name in names))

    def proxy_for(self, url: SplitResult) -> str:
        """The proxy's URL, or nothing for a direct connection."""
        if self.proxy_url:
            return self.proxy_url
        proxy = self.https_proxy if url.scheme == "https" else self.http_proxy
        if not proxy or _is_exempt(url.hostname or "", str(port_of(url)), self.no_proxy):
            return ""
        return proxy if "://" in proxy else f"http://{proxy}"


def parse_proxy(text: str) -> SplitResult | None:
    with suppress(ValueError):
        url = urlsplit(text.strip())
        if url.scheme in _PORTS and (url.hostname or "").encode("idna") and url.port != 0:
            return url
    return None


def port_of(url: SplitResult) -> int:
    return url.port or _PORTS[url.scheme]


def _is_exempt(host: str, port: str, no_proxy: str) -> bool:
    address = _address(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    return any(_matches(entry.strip(), host, address, port) for entry in no_proxy.lower().split(","))


def _matches(entry: str, host: str, address: _Address | None, port: str) -> bool:
    """No name is resolved: an address or a range matches only a server that is written as an address."""
    if entry == "*":
        return True
    if re.fullmatch(r".+/\d+", entry):
        with suppress(ValueError):
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
    if found := _WITH_PORT.fullmatch(entry):
        if found["port"] not in ("", port):
            return False
        entry = found["bracketed"] or found["host"] or ""
    if address or not entry:
        return address is not None and address == _address(entry)
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return f".{host}".endswith(f".{entry}")


def _address(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
