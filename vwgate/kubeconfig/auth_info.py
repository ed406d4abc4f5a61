"""What a kubeconfig's user shows the server, when no plugin has to be run for it."""

import base64
import math
import time
from dataclasses import dataclass

import msgspec

from vwgate.errors import UserError
from vwgate.kubeconfig.inputs import file_or_data, named_file
from vwgate.kubeconfig.schema import AuthInfo, AuthProvider


@dataclass(frozen=True, repr=False)
class Secrets:
    authorization: str = ""
    certificate: bytes = b""  # PEM, as is the key
    key: bytes = b""
    expires: float = math.inf
    renew_at: float = math.inf


class _IdTokenClaims(msgspec.Struct):
    exp: float = 0


def stored_secrets(user: AuthInfo) -> Secrets:
    certificate = key = b""
    if user.has_certificate:
        certificate = file_or_data("client-certificate", user.client_certificate, user.client_certificate_data)
        key = file_or_data("client-key", user.client_key, user.client_key_data)
        if not certificate:
            raise UserError(f"client-certificate {user.client_certificate} is empty; put the PEM certificate in it")
    authorization, expires = "", math.inf
    if user.token or user.token_file:
        authorization = _from_token(user)
    elif user.username:
        authorization = f"Basic {base64.b64encode(f'{user.username}:{user.password}'.encode()).decode()}"
    elif user.auth_provider:
        authorization, expires = _from_provider(user.auth_provider)
    return Secrets(authorization, certificate, key, expires, expires)


def bearer(token: str, field: str) -> str:
    token = token.strip()
    if not token:
        raise UserError(f"{field} is empty; put the token in it")
    if not token.isprintable():
        raise UserError(f"{field} has a line break or a control character; give the token alone, on one line, in UTF-8")
    return f"Bearer {token}"


def _from_token(user: AuthInfo) -> str:
    """The file is the fresher of the two, so it wins whenever it can be used."""
    if user.token_file:
        try:
            text = named_file("tokenFile", user.token_file).decode("utf-8-sig", "surrogateescape")
            return bearer(text, f"tokenFile {user.token_file}")
        except UserError:
            if not user.token:
                raise
    return bearer(user.token, "token")


def _from_provider(provider: AuthProvider) -> tuple[str, float]:
    """The refresh token is never used. It may work only once, and kubectl would be logged out unless it was saved."""
    if provider.name != "oidc":
        raise UserError(f'auth-provider "{provider.name}" is not supported; replace it with its exec plugin')
    token = (provider.config or {}).get("id-token") or ""
    try:
        _, payload, _ = token.split(".")
        expires = msgspec.json.decode(base64.urlsafe_b64decode(f"{payload}=="), type=_IdTokenClaims).exp
    except ValueError:
        expires = 0
    if expires <= time.time():
        raise UserError(
            "auth-provider oidc has no valid id-token, and vwgate does not refresh one; run any kubectl command to "
            "refresh it, or replace auth-provider with an exec plugin such as kubelogin"
        )
    return bearer(token, "id-token"), expires
