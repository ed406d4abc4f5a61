"""Reading kubeconfigs by kubectl's rules, and keeping the credential in them current."""

import asyncio
import base64
import os
import ssl
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec
import structlog
import yaml

from proxy.client.credentials import Credential, fingerprint
from proxy.client.tls_buffers import RecordReader
from vwgate.errors import UserError

if TYPE_CHECKING:
    from kubernetes_asyncio.client import Configuration

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

log = structlog.get_logger()


class _NamedEntry(msgspec.Struct):
    name: str | int
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None


class _KubeconfigFile(msgspec.Struct, rename="kebab"):
    clusters: list[_NamedEntry] | None = None
    users: list[_NamedEntry] | None = None
    contexts: list[_NamedEntry] | None = None
    current_context: str | int | None = None


@dataclass(frozen=True, repr=False)
class Context:
    """One server and one user, with every file's path made absolute."""

    cluster: dict[str, Any]
    user: dict[str, Any]
    namespace: str = "default"

    @property
    def server(self) -> str:
        return str(self.cluster["server"]).strip().rstrip("/")

    @property
    def files(self) -> list[str]:
        return [part[key] for part in (self.cluster, self.user) for key in _FILE_KEYS if key in part]

    def at(self, server: str) -> "Context":
        return replace(self, cluster=self.cluster | {"server": server})

    def portable(self) -> "Context":
        """A copy with the CA's certificate embedded, for use on another machine. Keys and token files stay as paths."""
        cluster = dict(self.cluster)
        if path := cluster.pop("certificate-authority", None):
            cluster.setdefault("certificate-authority-data", base64.b64encode(Path(path).read_bytes()).decode())
        return replace(self, cluster=cluster)

    def document(self, name: str = "vwgate") -> dict[str, Any]:
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": self.cluster}],
            "users": [{"name": name, "user": self.user}],
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class Connection:
    """kubectl's connection flags. With none, KUBECONFIG, ~/.kube/config or the pod's service account is used."""

    kubeconfig: str | os.PathLike[str] | None = None
    context: str | None = None
    server: str | None = None
    token: str | None = None
    certificate_authority: str | os.PathLike[str] | None = None

    def paths(self) -> list[Path]:
        if self.kubeconfig:
            return [Path(self.kubeconfig).expanduser()]
        listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        return [path for name in listed if name and (path := Path(name).expanduser()).exists()]

    def context_names(self) -> list[str]:
        return [*_merge(self.paths())[0]["context"]]

    def load(self) -> Context:
        entries, current = _merge(self.paths())
        cluster: dict[str, Any] = {}
        user: dict[str, Any] = {}
        context: dict[str, Any] = {}
        if name := self.context or current:
            context = _named(entries, "context", name)
            cluster = _named(entries, "cluster", context.get("cluster")) if context.get("cluster") else {}
            user = _named(entries, "user", context["user"]) if context.get("user") else {}
        elif entries["context"] and not self.server:
            raise UserError(f"the kubeconfig has no current context; pass --context ({', '.join(entries['context'])})")
        elif not self.server and (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            address = f"{f'[{host}]' if ':' in host else host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}"
            cluster = {"server": f"https://{address}", "certificate-authority": str(_SERVICE_ACCOUNT / "ca.crt")}
            user = {"tokenFile": str(_SERVICE_ACCOUNT / "token")}
        if self.server:
            cluster["server"] = self.server if "://" in self.server else f"https://{self.server}"
        if self.certificate_authority:
            cluster.pop("certificate-authority-data", None)
            cluster.pop("insecure-skip-tls-verify", None)
            cluster["certificate-authority"] = str(Path(self.certificate_authority).absolute())
        user = {"token": self.token} if self.token else user
        return _checked(Context(cluster, user, str(context.get("namespace", "default"))))


def _merge(paths: list[Path]) -> tuple[dict[str, dict[str, dict[str, Any]]], str]:
    """As in kubectl, the first file to set a thing wins, and a relative path starts at the file that holds it."""
    entries: dict[str, dict[str, dict[str, Any]]] = {"cluster": {}, "user": {}, "context": {}}
    current = ""
    for path in paths:
        parsed = _parse(path)
        current = current or str(parsed.current_context or "")
        for kind, known in entries.items():
            listed = getattr(parsed, f"{kind}s") or ()
            if len({entry.name for entry in listed}) < len(listed):
                raise UserError(f"{path} has two {kind}s of the same name; rename or remove one")
            for entry in listed:
                known.setdefault(
                    str(entry.name), _with_absolute_paths(getattr(entry, kind) or {}, path.absolute().parent)
                )
    return entries, current


def _parse(path: Path) -> _KubeconfigFile:
    try:
        return msgspec.convert(yaml.load(path.read_bytes(), yaml.CSafeLoader) or {}, _KubeconfigFile)
    except OSError as error:
        raise UserError(f"cannot read kubeconfig {path}: {error.strerror}; check --kubeconfig") from None
    except yaml.MarkedYAMLError as error:  # PyYAML's full message quotes the line, which could hold a token
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path} is not valid YAML or JSON: {error.problem}{line}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not a kubeconfig: {error}") from None


def _with_absolute_paths(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Drops empty fields, and resolves relative paths against the folder of the kubeconfig."""
    fields = {key: value for key, value in fields.items() if value not in (None, "")}
    fields |= {key: str(folder / str(fields[key])) for key in _FILE_KEYS if key in fields}
    plugin = fields.get("exec")
    if isinstance(plugin, dict) and os.sep in str(plugin.get("command")):
        fields["exec"] = plugin | {"command": str(folder / plugin["command"])}
    return fields


def _named(entries: dict[str, dict[str, dict[str, Any]]], kind: str, name: object) -> dict[str, Any]:
    if str(name) not in entries[kind]:
        raise UserError(f'the kubeconfig has no {kind} "{name}"; it has: {", ".join(entries[kind]) or "none"}')
    return entries[kind][str(name)]


def _checked(context: Context) -> Context:
    if "server" not in context.cluster:
        raise UserError("no server is configured; pass --kubeconfig or --server, or set KUBECONFIG")
    try:
        url = urlsplit(context.server)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.username
    except ValueError:
        valid = False
    if not valid or not context.server.isprintable() or " " in context.server:
        raise UserError("the server's URL is not of the form https://HOST:PORT; correct it")
    if not isinstance(context.cluster.get("insecure-skip-tls-verify", False), bool):
        raise UserError("insecure-skip-tls-verify must be true or false, without quotes")
    # Ignoring one of these would reach another server, or act with more rights, than the file asks for.
    for key in ("proxy-url", "as", "as-groups"):
        if key in context.cluster or key in context.user:
            raise UserError(f'"{key}" in a kubeconfig is not supported; use a context without it')
    return context


class KubeconfigCredentialSource:
    """Reads the credential again when one of its files changes, when it expires, and when the server refuses it."""

    def __init__(self, connection: Connection, server: str | None = None, *, for_api_client: bool = False) -> None:
        """With `for_api_client`, `configuration` is kept current too, for a kubernetes-asyncio client."""
        self._connection = connection
        self._for_api_client = for_api_client
        self._server = server
        self.context = self._read_context()
        self.configuration: Configuration
        self._credential: Credential | None = None
        self._seen: list[bytes | None] = []
        self._expires: datetime | None = None
        self._refused = False
        self._next_check = self._loaded_at = float("-inf")
        self._loading = asyncio.Lock()

    async def current(self) -> Credential:
        if time.monotonic() >= self._next_check:
            async with self._loading:
                if time.monotonic() >= self._next_check:
                    await self._refresh()
                    self._next_check = time.monotonic() + 1
        assert self._credential is not None
        return self._credential

    def refused(self) -> None:
        self._refused = True
        self._next_check = min(self._next_check, self._loaded_at + 0.2)

    def _read_context(self) -> Context:
        context = self._connection.load()
        return context.at(self._server) if self._server else context

    def _fingerprint(self) -> list[bytes | None]:
        return fingerprint([*map(str, self._connection.paths()), *self.context.files])

    async def _refresh(self) -> None:
        seen = self._fingerprint()
        expiring = self._expires is not None and (self._expires - datetime.now(UTC)).total_seconds() < 10
        if self._credential and seen == self._seen and not expiring and not self._refused:
            return
        self._seen, self._refused, self._loaded_at = seen, False, time.monotonic()
        try:
            self.context = self._read_context()
            self._credential = await self._load()
        except UserError as error:
            if self._credential is None:
                raise
            log.warning("the credential cannot be reloaded; the old one stays in use", error=str(error))

    async def _load(self) -> Credential:
        if self._for_api_client or self.context.user.keys() != {"token"}:
            return await self._load_configuration()
        # Importing kubernetes-asyncio would double the time that a command takes to start.
        cluster, server = self.context.cluster, self.context.server
        verify = server.startswith("https:") and not cluster.get("insecure-skip-tls-verify")
        ca_file, ca_data = cluster.get("certificate-authority"), cluster.get("certificate-authority-data")
        try:
            pem = None
            if verify and (ca_data or ca_file):
                pem = (base64.b64decode(ca_data) if ca_data else Path(str(ca_file)).read_bytes()).decode(
                    "ascii", "ignore"
                )
            tls = _tls_context(verify, None, pem) if server.startswith("https:") else None
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"cannot load the kubeconfig's credential or CA: {error}") from None
        authorization, self._expires = " ".join(f"Bearer {self.context.user['token']}".split()), None
        return Credential(
            server, tls, authorization, cluster.get("tls-server-name", ""), verify and bool(ca_file or ca_data)
        )

    async def _load_configuration(self) -> Credential:
        from kubernetes_asyncio.client import Configuration  # slow to import
        from kubernetes_asyncio.config import ConfigException
        from kubernetes_asyncio.config.kube_config import KubeConfigLoader

        configuration = Configuration()
        try:
            loader = KubeConfigLoader(self.context.at(self.context.server).document())
            await loader.load_and_set(configuration)
            tls = None
            if self.context.server.startswith("https:"):
                tls = _tls_context(configuration.verify_ssl, configuration.ssl_ca_cert)
                if configuration.cert_file:
                    tls.load_cert_chain(configuration.cert_file, configuration.key_file, password="")
        except (ConfigException, OSError, ValueError, TypeError) as error:
            raise UserError(f"cannot load the kubeconfig's credential or CA: {error}") from None
        # A token file usually ends in a newline.
        authorization = " ".join(configuration.api_key.get("BearerToken", "").split())
        if authorization:
            configuration.api_key["BearerToken"] = authorization
        self.configuration, self._expires = configuration, getattr(loader, "exec_plugin_expiry", None)
        own_ca = bool(configuration.ssl_ca_cert and configuration.verify_ssl)
        return Credential(self.context.server, tls, authorization, configuration.tls_server_name or "", own_ca)


def _tls_context(verify: bool, ca_file: str | None, ca_pem: str | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.sslobject_class = RecordReader
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in Go, trust intermediates in the CA bundle too
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca_file or ca_pem is not None:
        context.load_verify_locations(ca_file, cadata=ca_pem)
    else:
        context.load_default_certs()
    return context
