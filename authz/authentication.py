"""Who is calling. The order is kube-apiserver's: front-proxy headers, client certificate, bearer token."""

import base64
import hmac
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import unquote

from multidict import MultiMapping

from authz.reviews import TokenReviewer
from authz.users import ANONYMOUS, AUTHENTICATED, User
from routing.apierrors import StatusError, excerpt

WEBHOOK_CALLER = User("system:vwgate:webhook-caller")
MIN_SECRET_LENGTH = 32

_BEARER = re.compile(r"(?i:bearer) ([!-~]+)")
_TOKEN_PROTOCOL = "base64url.bearer.authorization.k8s.io."


@dataclass(frozen=True, slots=True)
class Peer:
    """A client certificate that TLS has verified, and which of the gateway's CAs signed it."""

    common_name: str
    organizations: tuple[str, ...]
    expires: float
    by_client_ca: bool
    by_requestheader_ca: bool  # directly
    below_requestheader_ca: bool = False  # by way of another CA


@dataclass(frozen=True)
class FrontProxy:
    allowed_names: Collection[str] = ()  # if empty, any certificate from the CA is allowed, as in kube-apiserver
    username_header: str = "X-Remote-User"
    uid_header: str = "X-Remote-Uid"
    group_header: str = "X-Remote-Group"
    extra_prefix: str = "X-Remote-Extra-"

    def could_be(self, peer: Peer, headers: MultiMapping[str]) -> bool:
        """Whether the peer may be passing on someone else's request, which must never get the peer's own identity."""
        if not (peer.by_requestheader_ca or peer.below_requestheader_ca):
            return False
        return self.username_header in headers or peer.common_name in self.allowed_names or not peer.by_client_ca

    def objection(self, peer: Peer) -> str:
        """Why the headers of a peer that could be the front-proxy do not count, or nothing if they do."""
        if not peer.by_requestheader_ca:
            return (
                "this client certificate was issued by a CA below the one in --requestheader-client-ca-file; for a "
                "front-proxy, that file must have the issuer itself (tls.crt of a cert-manager CA, and not ca.crt)"
            )
        if not self.allowed_names or peer.common_name in self.allowed_names:
            return ""
        if not peer.common_name:
            return (
                "the front-proxy's client certificate has no common name, so it cannot match "
                "--requestheader-allowed-names; give it one, or leave out that flag if its CA signs only proxies"
            )
        return (
            f"the client certificate's common name {excerpt(peer.common_name)} is not in "
            "--requestheader-allowed-names; add it there if it is the front-proxy's"
        )

    def user(self, peer: Peer, headers: MultiMapping[str]) -> User | None:
        if self.objection(peer):
            return None
        names = headers.getall(self.username_header, [])
        if len(names) > 1:
            raise StatusError(401, f"{self.username_header} came more than once; the front-proxy must replace it")
        if not any(names) or names == [ANONYMOUS]:
            return None
        extra = extra_in(headers, self.extra_prefix)
        return User.of(names[0], headers.get(self.uid_header, ""), headers.getall(self.group_header, []), extra)


def extra_in(headers: MultiMapping[str], prefix: str) -> dict[str, list[str]]:
    prefix = prefix.lower()
    extra: dict[str, list[str]] = {}
    for header, value in headers.items():
        if header.lower().startswith(prefix):
            extra.setdefault(unquote(header.lower().removeprefix(prefix)), []).append(value)
    return extra


class TokenIssuer(Protocol):
    def issued(self, token: str) -> bool: ...

    async def user(self, token: str) -> User: ...


@dataclass(frozen=True)
class Authenticator:
    tokens: TokenReviewer
    front_proxy: FrontProxy
    oidc: TokenIssuer | None = None
    drop_groups: Collection[str] = ()

    async def user(self, headers: MultiMapping[str], peer: Peer | None) -> User:
        user = None
        if peer and peer.expires > time.time():  # a connection can outlive its certificate
            proxied = self.front_proxy.could_be(peer, headers)
            user = self.front_proxy.user(peer, headers) if proxied else _certificate_user(peer)
        if user is None:
            authorizations = headers.getall("Authorization", None) or _protocol_tokens(headers)
            if not authorizations:
                raise StatusError(401, f"Unauthorized: {self._why_nobody(headers, peer)}")
            token = _bearer_token(authorizations)
            user = await (self.oidc if self.oidc and self.oidc.issued(token) else self.tokens).user(token)
        if user is None:
            raise StatusError(401, "Unauthorized: the backend does not accept this token; get a new one")
        if self.drop_groups:
            user = user.without_groups(self.drop_groups)
        return user.with_group(AUTHENTICATED)

    def _why_nobody(self, headers: MultiMapping[str], peer: Peer | None) -> str:
        header = self.front_proxy.username_header
        if peer is None and header in headers:
            return f"{header} counts only with a client certificate from the gateway's --requestheader-client-ca-file"
        if peer is None:
            return "send a bearer token, or a client certificate if the gateway has its CA in --client-ca-file"
        if peer.expires <= time.time():
            return "the client certificate has expired; connect again with a new one"
        if self.front_proxy.could_be(peer, headers):
            return self.front_proxy.objection(peer) or (
                f"the front-proxy named no user in {header}; send it a credential that it accepts"
            )
        if peer.by_client_ca:
            return "the client certificate has no common name, which would be the user's name; get one that has"
        return "the client certificate's issuer is neither the gateway's client CA nor its front-proxy's CA"


def _bearer_token(authorizations: list[str]) -> str:
    bearer = _BEARER.fullmatch(authorizations[0]) if len(authorizations) == 1 else None
    if not bearer:
        raise StatusError(401, "Unauthorized: send one bearer token, or a client certificate")
    return bearer[1]


def _subprotocols(headers: MultiMapping[str]) -> list[str]:
    return [name.strip() for name in ",".join(headers.getall("Sec-WebSocket-Protocol", ())).split(",") if name.strip()]


def offered_protocols(headers: MultiMapping[str]) -> list[str]:
    """A WebSocket's subprotocols, without the one that holds a token."""
    return [name for name in _subprotocols(headers) if not name.startswith(_TOKEN_PROTOCOL)]


def _protocol_tokens(headers: MultiMapping[str]) -> list[str]:
    """A browser cannot set Authorization on a WebSocket, so Kubernetes takes a token as a subprotocol."""
    if headers.get("Upgrade", "").lower() != "websocket":
        return []
    encoded = [name[len(_TOKEN_PROTOCOL) :] for name in _subprotocols(headers) if name.startswith(_TOKEN_PROTOCOL)]
    try:
        return [f"Bearer {base64.urlsafe_b64decode(f'{token}==').decode()}" for token in encoded]
    except ValueError:
        raise StatusError(401, "Unauthorized: the token in Sec-WebSocket-Protocol must be in base64url") from None


def _certificate_user(peer: Peer) -> User | None:
    return User.of(peer.common_name, groups=peer.organizations) if peer.by_client_ca and peer.common_name else None


def webhook_caller(offered: str, secret: str) -> User:
    """Checks the secret at the end of the webhook's URL. kcp has no other way to authenticate to a webhook."""
    if len(secret) < MIN_SECRET_LENGTH or not hmac.compare_digest(offered.encode(), secret.encode()):
        raise StatusError(401, "Unauthorized: the URL must end in the secret from --webhook-secret-file")
    return WEBHOOK_CALLER
