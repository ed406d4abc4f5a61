"""What a gateway is told when it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from authz.authentication import FrontProxy
from authz.oidc import OidcSettings
from proxy.client.credentials import CredentialSource
from proxy.http.tls import TlsFiles


@dataclass(frozen=True, kw_only=True)
class Settings:
    credentials: CredentialSource
    tls: TlsFiles
    bind_address: str
    secure_port: int
    http2: bool = True
    shard_credentials: Mapping[str, CredentialSource] = field(default_factory=dict)
    front_proxy: FrontProxy = field(default_factory=FrontProxy)
    drop_groups: tuple[str, ...] = ()
    oidc: OidcSettings | None = None
    oidc_ca_file: str | None = None
    allow_status_conditions: bool = False
    lists_from_cache: bool = False
    list_marker: bool = False
    holds: bool = True
    paused: bool = False
    hold_lift_delay: float = 30.0
    history: bool = False
    history_ttl: float = 400 * 86400.0  # 0 for ever
    guards: bool = True
    cascade_groups: tuple[str, ...] = ()
    webhook_allowed_names: tuple[str, ...] = ()
    webhook_secret_file: str | None = None
    webhook_only: bool = False
    request_timeout: float = 60.0
    max_requests_inflight: int = 400
    max_mutating_requests_inflight: int = 200
    max_watches_per_user: int = 4096
    shutdown_delay: float = 0.0
    audit_log_path: str | None = None
