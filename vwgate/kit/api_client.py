"""A handler's `api`: a kubernetes-asyncio client that connects and signs in exactly as its controller does."""

import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp.client_proto import ResponseHandler
from kubernetes_asyncio.client import ApiClient, Configuration

from proxy.client.dialer import dial
from vwgate.kubeconfig import KubeconfigCredentialSource
from vwgate.kubeconfig.certificates import key_pair

_CONNECT_SECONDS = 30.0
_READ_BUFFER = 2**21  # a watch event is one line, and an object may have 1.5 MiB


class _CredentialConnector(aiohttp.BaseConnector):
    def __init__(self, credentials: KubeconfigCredentialSource) -> None:
        super().__init__()
        self._credentials = credentials

    async def _create_connection(self, req: aiohttp.ClientRequest, traces: object, timeout: object) -> ResponseHandler:
        credential = await self._credentials.current()
        try:
            return await dial(credential, self._factory, _CONNECT_SECONDS)
        except OSError as error:
            named = error if error.strerror else OSError(None, str(error) or "it did not answer in time")
            raise aiohttp.ClientConnectorError(req.connection_key, named) from error

    async def authenticate(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        credential = await self._credentials.current()
        if request.url.origin() != type(request.url)(credential.url).origin():  # after a redirect, say
            raise aiohttp.InvalidURL(request.url.origin(), f"this client reaches only {credential.url}")
        if credential.authorization:
            request.headers.setdefault("Authorization", credential.authorization)
        if "Impersonate-User" not in request.headers:
            request.headers.extend(credential.impersonation)
        if credential.tls:
            request._ssl = credential.tls  # part of the pool's key, so a renewed certificate gets a new connection
        response = await send(request)
        if response.status == 401 and credential is await self._credentials.current():
            self._credentials.refused()
        return response


class _RenewingConfiguration(Configuration):
    async def auth_settings(self) -> Any:
        """This runs before a request's own timeout starts. The base class renews only a token that it has already."""
        hook: Any = self.refresh_api_key_hook
        await hook(self)
        return await super().auth_settings()


@dataclass(repr=False)
class _KeyFile:
    """A path whose file is written only if someone uses it, so that a killed controller leaves no key behind."""

    path: Path
    content: Callable[[], bytes]

    def __fspath__(self) -> str:
        self.path.write_bytes(self.content())
        return str(self.path)

    __str__ = __fspath__


@asynccontextmanager
async def open_api(credentials: KubeconfigCredentialSource, server: str) -> AsyncIterator[ApiClient]:
    """Its `configuration` is complete, since a handler may make a second client from that."""

    def current_pair() -> bytes:
        return key_pair(credentials.secrets.certificate, credentials.secrets.key)

    with tempfile.TemporaryDirectory(prefix="vwgate-") as folder:  # which only this user can enter
        async with ApiClient(await _configuration(credentials, server, Path(folder))) as api:
            if credentials.secrets.certificate:
                pair: Any = _KeyFile(Path(folder, "client.pem"), current_pair)
                api.configuration.cert_file = api.configuration.key_file = pair
            await api.rest_client.pool_manager.close()
            connector = _CredentialConnector(credentials)
            api.rest_client.proxy = None
            api.rest_client.pool_manager = aiohttp.ClientSession(
                connector=connector, middlewares=[connector.authenticate], read_bufsize=_READ_BUFFER
            )
            yield api


async def _configuration(credentials: KubeconfigCredentialSource, server: str, folder: Path) -> Configuration:
    async def renew(configuration: Configuration) -> None:
        authorization = (await credentials.current()).authorization
        configuration.api_key = {"BearerToken": authorization} if authorization else {}

    configuration = _RenewingConfiguration(host=server)
    configuration.refresh_api_key_hook = renew
    await renew(configuration)
    credential = await credentials.current()
    if credentials.ca:
        (folder / "ca.pem").write_bytes(credentials.ca)
        configuration.ssl_ca_cert = str(folder / "ca.pem")
    configuration.verify_ssl = not credentials.context.cluster_info.insecure_skip_tls_verify
    configuration.disable_strict_ssl_verification = True  # Python 3.13 would refuse CAs that kubectl accepts
    configuration.tls_server_name = credential.server_name or None
    configuration.proxy = credential.proxy_rules.proxy_for(urlsplit(server)) or None
    configuration.trust_env = False
    return configuration
