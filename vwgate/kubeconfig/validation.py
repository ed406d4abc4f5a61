"""What makes a context unusable. Each refusal names the field and the way out, and none shows a secret."""

from urllib.parse import urlsplit

from proxy.client.proxy_rules import parse_proxy
from routing.apierrors import StatusError
from vwgate.errors import UserError
from vwgate.kubeconfig.context import Context
from vwgate.kubeconfig.schema import AuthInfo, ClusterInfo, ExecConfig

_EXEC_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_INTERACTIVE_MODES = ("Never", "IfAvailable", "Always")
_HIDDEN = ("DATA+OMITTED", "REDACTED")
_EXCLUSIVE = (
    ("certificate-authority", "certificate-authority-data"),
    ("insecure-skip-tls-verify", "certificate-authority"),
    ("insecure-skip-tls-verify", "certificate-authority-data"),
    ("client-certificate", "client-certificate-data"),
    ("client-key", "client-key-data"),
    ("token", "username"),
    ("token", "password"),
    ("tokenFile", "username"),
    ("exec", "auth-provider"),
)


def validate(context: Context) -> None:
    _check_cluster(context.cluster_info)
    _check_user(context.auth_info)
    for one, other in _EXCLUSIVE:
        if any(part.get(one) and part.get(other) for part in (context.cluster, context.user)):
            raise UserError(f"the kubeconfig sets both {one} and {other}; remove one of them")
    for key, value in (context.cluster | context.user).items():
        if value in _HIDDEN:
            raise UserError(f"{key} is {value}, as kubectl shows it; write the file with `kubectl config view --raw`")
    if context.impersonation and not context.auth_info.as_user:
        raise UserError('groups, extras and a UID can be impersonated only with a user; add --as, or "as" to the user')
    try:
        _ = context.auth_info.impersonation
    except StatusError as error:
        raise UserError(f"cannot impersonate: {error.message}") from None


def _check_cluster(cluster: ClusterInfo) -> None:
    if not cluster.server:
        raise UserError("no server is configured; pass --kubeconfig or --server, or set KUBECONFIG")
    if not _is_server(cluster.server.strip()):
        raise UserError("the server's URL is not of the form https://HOST:PORT; correct it")
    if cluster.tls_server_name and not _is_host(cluster.tls_server_name):
        raise UserError("tls-server-name is not a host's name; set it to a name on the server's certificate")
    if cluster.proxy_url and not parse_proxy(cluster.proxy_url):
        raise UserError("proxy-url is not a proxy's URL; write it as http://, https:// or socks5://HOST:PORT")


def _is_server(text: str) -> bool:
    try:
        url = urlsplit(text)
        plain = url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc
    except ValueError:
        return False
    return plain and _is_host(url.hostname or "") and text.isprintable() and " " not in text


def _is_host(name: str) -> bool:
    try:
        return bool(name.encode("idna")) and name.isprintable()
    except UnicodeError:
        return False


def _check_user(user: AuthInfo) -> None:
    if user.has_certificate and not (user.client_key or user.client_key_data):
        raise UserError("the kubeconfig has a client certificate but no key; add client-key or client-key-data")
    if user.exec:
        _check_plugin(user.exec)


def _check_plugin(plugin: ExecConfig) -> None:
    if plugin.api_version not in _EXEC_VERSIONS:
        raise UserError(
            f"exec.apiVersion {plugin.api_version} is not supported; update the plugin, and set it to "
            + " or ".join(_EXEC_VERSIONS)
        )
    if plugin.interactive_mode not in _INTERACTIVE_MODES:
        raise UserError(f"exec.interactiveMode is not valid; set it to one of {', '.join(_INTERACTIVE_MODES)}")
    if not all(variable.name and "=" not in variable.name for variable in plugin.env):
        raise UserError("an entry of exec.env has no valid name; give each a name and, apart from it, a value")
