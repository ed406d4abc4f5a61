"""The key of the records' signatures."""

import base64
import hmac

from proxy.api import kcp
from proxy.client.backend import Backend
from routing.targets import join_path


async def read_signing_key(root: Backend) -> bytes:
    """Derived from the tenancy API's identity, a secret that every replica can read and that lives as long as kcp."""
    reference = (await root.read(kcp.TENANCY_EXPORT))["spec"]["identity"]["secretRef"]
    path = join_path(
        "clusters", kcp.ROOT, "api", "v1", "namespaces", reference["namespace"], "secrets", reference["name"]
    )
    secret = base64.b64decode((await root.read(path))["data"]["key"])
    return hmac.digest(secret, b"vwgate record signature", "sha256")
