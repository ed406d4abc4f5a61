"""The certificates, configuration and command lines of a real kcp with several shards."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import trustme
import yaml

from vwgate.errors import UserError
from vwgate.kubeconfig import Context
from vwgate.sandbox.files import serving_flags, write_private
from vwgate.sandbox.processes import free_port

CACHE_SERVER = "cache-server"
FRONT_PROXY = "front-proxy"

_PROXY_NAME = "kcp-front-proxy"
_GATEWAY_PATHS = ("/services/terminatingworkspaces/", "/services/initializingworkspaces/", "/shards/", "/vwgate/v1/")
# The client certificates with which kcp's processes call each other, and the group of each.
_CLIENTS = {
    "shard": "system:masters",
    "logical-cluster-admin": "system:kcp:logical-cluster-admin",
    "external-logical-cluster-admin": "system:kcp:external-logical-cluster-admin",
}


def missing_programs(kcp: str | Path) -> list[str]:
    """Which of the programs that several shards need do not lie beside a kcp binary."""
    return [name for name in (_PROXY_NAME, CACHE_SERVER) if not shutil.which(Path(kcp).with_name(name))]


class ShardedKcp:
    """`shards` maps each shard's name to its URL, root first."""

    def __init__(self, kcp: str, folder: Path, shards: Mapping[str, str], gateway: str) -> None:
        if missing := missing_programs(kcp):
            raise UserError(
                f"several shards of a real kcp need {' and '.join(missing)} in {Path(kcp).parent}, beside kcp; "
                "put what is missing there, or leave out --shards"
            )
        self._kcp = Path(kcp)
        self._folder = folder
        self._config = folder / "data" / "config"
        self._shards = shards
        self._gateway = gateway
        self._cache_port, self._proxy_port = free_port(), free_port()
        self.front_proxy = f"https://127.0.0.1:{self._proxy_port}"

    def write_files(self) -> None:
        self._config.mkdir()
        clients, proxies = self._authority("client-ca"), self._authority("requestheader-ca")
        for user, group in _CLIENTS.items():
            self._issue(clients, user, group)
        self._issue(proxies, _PROXY_NAME, "front-proxies")
        root = self._shards["root"]
        self._write_kubeconfig("root", root, "shard")
        self._write_kubeconfig("cache", f"https://127.0.0.1:{self._cache_port}", "shard")
        self._write_kubeconfig("internal", root, "logical-cluster-admin")
        self._write_kubeconfig("external", self.front_proxy, "external-logical-cluster-admin")
        # The front-proxy finds the shard for /clusters/ by itself, but its mapping file needs a backend there too.
        backends = {"/clusters/": root} | dict.fromkeys(_GATEWAY_PATHS, self._gateway)
        mapping = [
            {
                "path": path,
                "backend": backend,
                "backend_server_ca": f"{self._folder}/ca.crt",
                "proxy_client_cert": f"{self._config}/{_PROXY_NAME}.crt",
                "proxy_client_key": f"{self._config}/{_PROXY_NAME}.key",
            }
            for path, backend in backends.items()
        ]
        (self._config / "mapping.yaml").write_text(yaml.safe_dump(mapping))

    def requestheader_flags(self) -> list[str]:
        """They make a shard or a gateway accept the identity headers of the front-proxy."""
        return [
            f"--requestheader-client-ca-file={self._config}/requestheader-ca.crt",
            f"--requestheader-allowed-names={_PROXY_NAME}",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
        ]

    def cache_server_command(self) -> list[object]:
        return [
            self._kcp.with_name(CACHE_SERVER),
            *serving_flags(self._folder, self._cache_port),
            f"--root-directory={self._folder}/data/{CACHE_SERVER}",
            f"--embedded-etcd-directory={self._folder}/data/{CACHE_SERVER}/etcd",
            f"--embedded-etcd-client-port={free_port()}",
            f"--embedded-etcd-peer-port={free_port()}",
            f"--client-ca-file={self._config}/client-ca.crt",
        ]

    def shard_flags(self, name: str) -> list[str]:
        """What a shard needs beyond the flags of a kcp that runs alone."""
        config, signing_key = self._config, self._folder / "service-accounts.key"
        return [
            f"--shard-name={name}",
            f"--root-directory={self._folder}/data/{name}",
            f"--shard-base-url={self._shards[name]}",
            f"--shard-external-url={self.front_proxy}",
            f"--shard-virtual-workspace-url={self._gateway}/shards/{name}",
            f"--shard-client-cert-file={config}/shard.crt",
            f"--shard-client-key-file={config}/shard.key",
            f"--client-ca-file={config}/client-ca.crt",
            *self.requestheader_flags(),
            f"--service-account-key-file={signing_key}",
            f"--service-account-private-key-file={signing_key}",
            f"--service-account-signing-key-file={signing_key}",
            f"--cache-kubeconfig={config}/cache.kubeconfig",
            f"--logical-cluster-admin-kubeconfig={config}/internal.kubeconfig",
            f"--external-logical-cluster-admin-kubeconfig={config}/external.kubeconfig",
            *([] if name == "root" else [f"--root-shard-kubeconfig-file={config}/root.kubeconfig"]),
        ]

    def front_proxy_command(self) -> list[object]:
        return [
            self._kcp.with_name(_PROXY_NAME),
            *serving_flags(self._folder, self._proxy_port),
            f"--root-directory={self._folder}/data/{FRONT_PROXY}",
            f"--mapping-file={self._config}/mapping.yaml",
            f"--root-kubeconfig={self._config}/root.kubeconfig",
            f"--shards-kubeconfig={self._config}/root.kubeconfig",
            f"--client-ca-file={self._config}/client-ca.crt",
            f"--token-auth-file={self._folder}/tokens.csv",
            f"--service-account-key-file={self._folder}/service-accounts.key",
            "--service-account-lookup=false",  # it would look on the root shard only
        ]

    def _authority(self, name: str) -> trustme.CA:
        authority = trustme.CA(organization_name=f"vwgate sandbox {name}")
        (self._config / f"{name}.crt").write_bytes(authority.cert_pem.bytes())
        return authority

    def _issue(self, authority: trustme.CA, user: str, group: str) -> None:
        issued = authority.issue_cert(f"{user}.invalid", common_name=user, organization_name=group)
        (self._config / f"{user}.crt").write_bytes(issued.cert_chain_pems[0].bytes())
        write_private(self._config / f"{user}.key", issued.private_key_pem.bytes())

    def _write_kubeconfig(self, name: str, server: str, user: str) -> None:
        credentials = {"client-certificate": f"{self._config}/{user}.crt", "client-key": f"{self._config}/{user}.key"}
        cluster = {"server": server, "certificate-authority": f"{self._folder}/ca.crt"}
        # A shard asks for this context of the root shard's kubeconfig by name.
        document = Context(cluster, credentials).document("shard-base")
        (self._config / f"{name}.kubeconfig").write_text(yaml.safe_dump(document))
