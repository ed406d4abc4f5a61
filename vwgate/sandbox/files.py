"""The certificates, tokens and kubeconfigs in a sandbox's folder."""

import base64
import secrets
from collections.abc import Mapping
from pathlib import Path

import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

ADMIN_GROUP = "system:kcp:admin"
_GROUPS = {"shard-admin": "system:masters", "admin": ADMIN_GROUP, "user-1": "team-1", "user-2": "team-2"}


def write_private(path: Path, data: bytes | str) -> None:
    path.touch(mode=0o600)
    path.write_bytes(data.encode() if isinstance(data, str) else data)


def serving_flags(folder: Path, port: int) -> list[str]:
    """They put a server on loopback with the sandbox's certificate. kcp, Kubernetes and vwgate all spell them so."""
    return [
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        f"--tls-cert-file={folder}/tls.crt",
        f"--tls-private-key-file={folder}/tls.key",
    ]


def write_credentials(folder: Path) -> dict[str, str]:
    """Makes a CA, a serving certificate for loopback, and a token for each user."""
    authority = trustme.CA(organization_name="vwgate sandbox")
    serving = authority.issue_cert("127.0.0.1", "localhost")
    (folder / "ca.crt").write_bytes(authority.cert_pem.bytes())
    (folder / "tls.crt").write_bytes(serving.cert_chain_pems[0].bytes())
    write_private(folder / "tls.key", serving.private_key_pem.bytes())
    write_private(
        folder / "service-accounts.key",
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        ),
    )
    tokens = {user: secrets.token_hex(16) for user in _GROUPS}
    rows = (f"{tokens[user]},{user},{user}-uid,{group}\n" for user, group in _GROUPS.items())
    write_private(folder / "tokens.csv", "".join(rows))
    return tokens


def write_kubeconfig(path: Path, ca: Path, tokens: Mapping[str, str], contexts: Mapping[str, tuple[str, str]]) -> None:
    """Each context is a server and a user. The first is the current one."""
    authority = base64.b64encode(ca.read_bytes()).decode()
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": next(iter(contexts)),
        "contexts": [
            {"name": name, "context": {"cluster": name, "user": user}} for name, (_, user) in contexts.items()
        ],
        "clusters": [
            {"name": name, "cluster": {"server": server, "certificate-authority-data": authority}}
            for name, (server, _) in contexts.items()
        ],
        "users": [
            {"name": user, "user": {"token": tokens[user]}} for user in sorted({u for _, u in contexts.values()})
        ],
    }
    write_private(path, yaml.safe_dump(document, sort_keys=False))
