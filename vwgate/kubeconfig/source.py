"""A kubeconfig's credential, kept current."""

import asyncio
import math
import os
import time
from typing import NamedTuple

import structlog

from proxy.client.backoff import Backoff
from proxy.client.credentials import Credential, fingerprint
from proxy.client.proxy_rules import ProxyRules
from proxy.client.timeouts import timeouts_paused
from routing.apierrors import unavailable
from vwgate.errors import UserError
from vwgate.kubeconfig.auth_info import Secrets, stored_secrets
from vwgate.kubeconfig.certificates import authorities, client_context, present
from vwgate.kubeconfig.context import Context
from vwgate.kubeconfig.exec_plugin import plugin_secrets
from vwgate.kubeconfig.inputs import read_input
from vwgate.kubeconfig.loader import Connection

_CHECK_SECONDS = 1.0
_REFUSED_SECONDS = 0.2
_RELOAD_BACKOFF = Backoff(1.0, 30.0)

log = structlog.get_logger()


class _Ingredients(NamedTuple):
    """All that a Credential is made from."""

    context: Context
    ca: bytes
    secrets: Secrets


class KubeconfigCredentialSource:
    """Reads the credential again when one of its files changes, when it expires, and when the server refuses it.

    With `server`, the credential is for that URL in place of the kubeconfig's own.
    """

    def __init__(self, connection: Connection, server: str | None = None) -> None:
        self._connection = connection
        self._server = server
        self._made_from = _Ingredients(self._aimed(connection.load()), b"", Secrets())
        self._credential: Credential | None = None
        self._seen: list[bytes | None] = []
        self._rejected: Secrets | None = None
        self._failures, self._problem = 0, ""
        self._due = math.inf  # by the wall clock, which goes on while a laptop sleeps
        self._next_check = self._loaded_at = -math.inf
        self._loading = asyncio.Lock()

    @property
    def context(self) -> Context:
        return self._made_from.context

    @property
    def ca(self) -> bytes:
        """The PEM certificates that the credential from `current` trusts, if the kubeconfig names any."""
        return self._made_from.ca

    @property
    def secrets(self) -> Secrets:
        """What the credential from `current` shows the server."""
        return self._made_from.secrets

    async def current(self) -> Credential:
        if time.monotonic() >= self._next_check:
            with timeouts_paused():
                async with self._loading:
                    if time.monotonic() >= self._next_check:
                        await self._refresh()
                        left = self._due - time.time()
                        self._next_check = time.monotonic() + (left if 0 < left < _CHECK_SECONDS else _CHECK_SECONDS)
        if self._problem and time.time() >= self.secrets.expires:
            raise unavailable(f"the credential has expired: {self._problem}")
        assert self._credential is not None
        return self._credential

    def refused(self) -> None:
        if not self._problem:
            self._rejected, self._due = self.secrets, -math.inf
            self._next_check = min(self._next_check, self._loaded_at + _REFUSED_SECONDS)

    async def _refresh(self) -> None:
        seen = fingerprint([*self._connection.paths(), *self.context.files], read_input)
        if self._credential and seen == self._seen and time.time() < self._due:
            return
        try:
            found = await self._gather()
            if self._credential is None or found != self._made_from:
                self._credential = _credential(found)
            self._made_from, self._due = found, found.secrets.renew_at
            self._failures, self._problem, self._rejected = 0, "", None
        except UserError as error:
            if self._credential is None:
                raise
            self._failures, self._problem = self._failures + 1, str(error)
            self._due = time.time() + _RELOAD_BACKOFF.delay(self._failures)
            log.warning("the credential cannot be reloaded; the old one stays in use", error=str(error))
        self._seen, self._loaded_at = seen, time.monotonic()

    def _aimed(self, context: Context) -> Context:
        return context.at(self._server) if self._server else context

    async def _gather(self) -> _Ingredients:
        written = self._connection.load()
        context = self._aimed(written)
        if not context.server.startswith("https:"):  # anyone on the way could read a credential
            return _Ingredients(context, b"", Secrets())
        # A plugin is told of the same server as under kubectl, since it may cache its credential by that.
        cluster, user = written.cluster_info, written.auth_info
        ca = authorities(cluster)
        secrets = await plugin_secrets(user.plugin, cluster, self._rejected) if user.plugin else stored_secrets(user)
        return _Ingredients(context, ca, secrets)


def _credential(found: _Ingredients) -> Credential:
    url, cluster, secrets, tls = found.context.server, found.context.cluster_info, found.secrets, None
    if url.startswith("https:"):
        tls = client_context(found.ca, insecure=cluster.insecure_skip_tls_verify)
        if secrets.certificate:
            present(tls, secrets.certificate, secrets.key, _key_pair_fields(found.context))
    rules = ProxyRules.read(cluster.proxy_url, os.environ)
    impersonation = found.context.auth_info.impersonation
    return Credential(url, tls, secrets.authorization, cluster.tls_server_name, bool(found.ca), rules, impersonation)


def _key_pair_fields(context: Context) -> tuple[str, str]:
    user = context.auth_info
    if user.plugin:
        return "the exec plugin's clientCertificateData", "the exec plugin's clientKeyData"
    return (
        f"client-certificate {user.client_certificate}" if user.client_certificate else "client-certificate-data",
        f"client-key {user.client_key}" if user.client_key else "client-key-data",
    )
