"""From the flags of `vwgate serve` to a running gateway."""

import gc
import re
import resource
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import uvloop

from authz.authentication import MIN_SECRET_LENGTH, FrontProxy
from authz.authorities import AmbiguousAuthorityError
from authz.oidc import ALGORITHMS, OidcSettings
from proxy.client.tasks import stop_on_signal
from proxy.client.tls_buffers import map_large_blocks
from proxy.http.tls import TlsFiles, UnusableTlsFilesError, read_secret
from proxy.server import serve
from proxy.settings import Settings
from proxy.startup import InsufficientCredentialError
from vwgate.endpoint import split_server
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection, GatewayConnection, KubeconfigCredentialSource
from vwgate.logs import configure_logging


def run_gateway(flags: Mapping[str, Any]) -> None:
    configure_logging(flags["log_level"])
    map_large_blocks()
    with suppress(ValueError, OSError):  # each watch is a file descriptor
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    connection = GatewayConnection(kubeconfig=flags["kubeconfig"], context=flags["context"])
    try:
        uvloop.run(_run(_settings(connection, flags)))
    except InsufficientCredentialError as error:
        raise UserError(f"{error}. {context_advice(connection)}") from None
    except AmbiguousAuthorityError as error:
        raise UserError(str(error)) from None
    except UnusableTlsFilesError as error:
        raise UserError(
            f"cannot load the TLS files ({error}); each must be PEM, and the key unencrypted and the certificate's own"
        ) from None
    except OSError as error:
        raise UserError(f"cannot start: {error}") from None


def context_advice(connection: Connection) -> str:
    if "shard-base" in connection.context_names() and connection.context != "shard-base":
        return "Pass --context shard-base"
    return "In the admin.kubeconfig that kcp writes, the context to use is shard-base"


async def _run(settings: Settings) -> None:
    stop = stop_on_signal()
    for credentials in (settings.credentials, *settings.shard_credentials.values()):
        await credentials.current()
    # Without this, each full garbage collection would visit every imported object, while requests wait.
    gc.freeze()
    # At the default of 700, a few requests in flight are enough to start a collection.
    gc.set_threshold(10_000)
    await serve(settings, stop)


def _settings(connection: Connection, flags: Mapping[str, Any]) -> Settings:
    if flags["request_timeout"] <= 0:
        raise UserError("--request-timeout must be more than 0s")
    if flags["history"] and (flags["no_holds"] or flags["webhook_only"]):
        raise UserError("--history is written as holds are lifted, so it cannot go with --no-holds or --webhook-only")
    _check_webhook(flags)
    return Settings(
        credentials=KubeconfigCredentialSource(connection),
        shard_credentials={name: _shard_credentials(path) for name, path in flags["shard_kubeconfig"].items()},
        tls=TlsFiles(
            cert=flags["tls_cert_file"],
            key=flags["tls_private_key_file"],
            client_ca=flags["client_ca_file"],
            requestheader_ca=flags["requestheader_client_ca_file"],
        ),
        bind_address=flags["bind_address"],
        secure_port=flags["secure_port"],
        front_proxy=_front_proxy(flags),
        drop_groups=flags["authentication_drop_groups"],
        oidc=_oidc(flags),
        oidc_ca_file=flags["oidc_ca_file"],
        allow_status_conditions=flags["allow_status_conditions"],
        lists_from_cache=flags["lists_from_cache"],
        list_marker=flags["list_marker"],
        http2=not flags["disable_http2_serving"],
        holds=not flags["no_holds"],
        paused=flags["paused"],
        hold_lift_delay=flags["hold_lift_delay"],
        history=flags["history"],
        history_ttl=flags["history_ttl"],
        guards=not flags["no_guards"],
        cascade_groups=flags["cascade_group"],
        webhook_allowed_names=flags["webhook_allowed_names"],
        webhook_secret_file=flags["webhook_secret_file"],
        webhook_only=flags["webhook_only"],
        request_timeout=flags["request_timeout"],
        max_requests_inflight=flags["max_requests_inflight"],
        max_mutating_requests_inflight=flags["max_mutating_requests_inflight"],
        max_watches_per_user=flags["max_watches_per_user"],
        shutdown_delay=flags["shutdown_delay_duration"],
        audit_log_path=flags["audit_log_path"],
    )


def _shard_credentials(kubeconfig: str) -> KubeconfigCredentialSource:
    """kcp writes a shard's kubeconfig with a URL that ends in /clusters/root. The gateway needs the bare one."""
    connection = GatewayConnection(kubeconfig=kubeconfig)
    url = connection.load().server
    bare = split_server(url).base
    return KubeconfigCredentialSource(connection, None if bare == url else bare)


def _check_webhook(flags: Mapping[str, Any]) -> None:
    secret_file = flags["webhook_secret_file"]
    has_caller = flags["webhook_allowed_names"] or secret_file
    if flags["webhook_only"] and not has_caller:
        raise UserError("--webhook-only needs --webhook-allowed-names or --webhook-secret-file, to know the API server")
    if flags["no_guards"] and has_caller:
        raise UserError("--no-guards turns the webhook off too; leave out either it or the --webhook flags")
    if secret_file and not re.fullmatch(rf"[A-Za-z0-9_-]{{{MIN_SECRET_LENGTH},}}", read_secret(secret_file)):
        raise UserError(
            f"{secret_file} must hold {MIN_SECRET_LENGTH} or more letters and digits; try openssl rand -hex 32"
        )


def _front_proxy(flags: Mapping[str, Any]) -> FrontProxy:
    if flags["requestheader_allowed_names"] and not flags["requestheader_client_ca_file"]:
        raise UserError("--requestheader-allowed-names needs --requestheader-client-ca-file")
    headers = [
        flags[f"requestheader_{name}"]
        for name in ("username_headers", "uid_headers", "group_headers", "extra_headers_prefix")
    ]
    if any("," in header or not header.strip() for header in headers):
        raise UserError("each --requestheader-*-headers flag takes exactly one header name")
    return FrontProxy(flags["requestheader_allowed_names"], *headers)


def _oidc(flags: Mapping[str, Any]) -> OidcSettings | None:
    issuer, client = flags["oidc_issuer_url"], flags["oidc_client_id"]
    if not issuer and not client:
        return None
    if not client or not (issuer or "").startswith("https://"):
        raise UserError("OIDC needs both an https --oidc-issuer-url and an --oidc-client-id")
    if not set(flags["oidc_signing_algs"]) <= set(ALGORITHMS):
        raise UserError(f"--oidc-signing-algs may name only {', '.join(ALGORITHMS)}")
    return OidcSettings(
        issuer,
        client,
        flags["oidc_username_claim"],
        flags["oidc_username_prefix"],
        flags["oidc_groups_claim"],
        flags["oidc_groups_prefix"],
        flags["oidc_signing_algs"],
        flags["oidc_required_claim"],
    )
