"""OIDC ID tokens: discovery, key rotation, and the mapping from claims to a user."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jwt

from authz.users import User
from routing.apierrors import StatusError, unavailable

ALGORITHMS = ("RS256", "RS384", "RS512", "ES256", "ES384", "ES512", "PS256", "PS384", "PS512")
KEYS_MAX_AGE = 300.0  # so that a withdrawn key stops working
REFETCH_INTERVAL = 1.0  # so that tokens with made-up key IDs cannot flood the issuer
OUTAGE_INTERVAL = 30.0  # how often a token that an old key fits has to wait for an issuer that is down
LEEWAY = 60.0  # for an issuer whose clock is ahead. As in kube-apiserver, an expired token gets none.

FetchJson = Callable[[str], Awaitable[Any]]  # gets a URL's JSON, and raises a 503 if that fails


@dataclass(frozen=True)
class OidcSettings:
    issuer_url: str
    client_id: str
    username_claim: str = "sub"
    username_prefix: str | None = None
    groups_claim: str | None = None
    groups_prefix: str = ""
    signing_algs: tuple[str, ...] = ("RS256",)
    required_claims: Mapping[str, str] = field(default_factory=dict)


def user_from_claims(claims: Mapping[str, Any], settings: OidcSettings) -> User:
    name = claims.get(settings.username_claim)
    if not isinstance(name, str) or not name:
        raise _refused(f'it has no "{settings.username_claim}" claim to take the user name from')
    if settings.username_claim == "email" and claims.get("email_verified", True) is not True:
        raise _refused("its email address is not verified")
    for claim, value in settings.required_claims.items():
        if claims.get(claim) != value:
            raise _refused(f'its "{claim}" claim is not the required one')
    elsewhere = claims.get("_claim_names")
    if isinstance(elsewhere, dict) and settings.groups_claim in elsewhere and settings.groups_claim not in claims:
        raise _refused(
            f'its "{settings.groups_claim}" claim is kept elsewhere (_claim_names), and the gateway does not fetch it',
            "have the issuer put the groups in the token, if need be only those that kcp uses",
        )
    groups = claims.get(settings.groups_claim or "") or []
    groups = [groups] if isinstance(groups, str) else groups
    if not isinstance(groups, list) or not all(isinstance(group, str) for group in groups):
        raise _refused(f'its "{settings.groups_claim}" claim is not a string or a list of strings')

    name = _username_prefix(settings) + name
    groups = [settings.groups_prefix + group for group in groups]
    if any(claimed.strip().startswith("system:") for claimed in (name, *groups)):
        raise _refused('it claims a "system:" name or group, which only the control plane may use')
    return User.of(name, groups=groups)


def _username_prefix(settings: OidcSettings) -> str:
    if settings.username_prefix:
        return "" if settings.username_prefix == "-" else settings.username_prefix
    return "" if settings.username_claim == "email" else settings.issuer_url + "#"


class OidcIssuer:
    def __init__(self, settings: OidcSettings, fetch: FetchJson, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings = settings
        self._fetch = fetch
        self._clock = clock
        self._keys: list[dict[str, Any]] = []
        self._fetched = self._tried = float("-inf")
        self._fetching = asyncio.Lock()

    def issued(self, token: str) -> bool:
        """Whether the token claims, unverified, to come from this issuer. If so, it is never sent in a TokenReview."""
        try:
            return jwt.decode(token, options={"verify_signature": False}).get("iss") == self._settings.issuer_url
        except (jwt.PyJWTError, RecursionError):
            return False

    async def user(self, token: str) -> User:
        header = jwt.get_unverified_header(token)
        if header.get("alg") not in self._settings.signing_algs:
            raise _refused(f"it is not signed with {' or '.join(self._settings.signing_algs)}")
        if self._keys_are_due():
            with suppress(StatusError):  # while the issuer is down, the old keys stay in force
                await self._refresh()
        claims = self._verified(token, header)
        if claims is None:
            await self._refresh()
            claims = self._verified(token, header)
        if claims is None:
            raise _refused("none of the issuer's keys signed it")
        return user_from_claims(claims, self._settings)

    def _keys_are_due(self) -> bool:
        """One request waits for the issuer, and the others go on with the old keys."""
        now = self._clock()
        old = now - self._fetched >= KEYS_MAX_AGE and now - self._tried >= OUTAGE_INTERVAL
        return bool(self._keys) and old and not self._fetching.locked()

    def _verified(self, token: str, header: Mapping[str, Any]) -> dict[str, Any] | None:
        algorithm = header["alg"]
        for key in self._keys:
            if header.get("kid") not in (None, key.get("kid")) or key.get("alg", algorithm) != algorithm:
                continue
            try:
                claims = jwt.decode(
                    token,
                    jwt.PyJWK(key, algorithm),
                    algorithms=[algorithm],
                    audience=self._settings.client_id,
                    issuer=self._settings.issuer_url,
                    leeway=LEEWAY,
                    options={"require": ["exp"], "verify_iat": False},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
                continue
            except jwt.PyJWTError as error:
                raise _refused(str(error).lower()) from None
            if int(claims["exp"]) <= time.time():
                raise _refused("signature has expired")
            return claims
        return None

    async def _refresh(self) -> None:
        async with self._fetching:
            if self._clock() - self._tried >= REFETCH_INTERVAL:
                try:
                    self._keys = await self._fetch_keys()
                finally:
                    self._tried = self._clock()
                self._fetched = self._tried
            elif self._fetched < self._tried:
                raise unavailable("the OIDC issuer's keys could not be read a moment ago; try again shortly")

    async def _fetch_keys(self) -> list[dict[str, Any]]:
        issuer = self._settings.issuer_url
        match await self._fetch(issuer.rstrip("/") + "/.well-known/openid-configuration"):
            case {"issuer": found, "jwks_uri": str(uri)} if found == issuer and uri.startswith("https://"):
                key_set = await self._fetch(uri)
            case _:
                raise unavailable(f"discovery at {issuer} names another issuer or no https jwks_uri; check the URL")
        match key_set:
            case {"keys": list(keys)}:
                return [key for key in keys if isinstance(key, dict) and key.get("use", "sig") == "sig"]
        raise unavailable(f"{issuer} published no key set; check the issuer")


def _refused(why: str, advice: str = "log in again") -> StatusError:
    return StatusError(401, f"Unauthorized: the OIDC token was refused: {why}; {advice}")
