"""Carries TokenReviews and SubjectAccessReviews to the right shard, and OIDC requests to the issuer."""

import asyncio
import ssl
from typing import Any

import msgspec
import structlog

from proxy.api import kcp
from proxy.cache.lookup import Lookup
from proxy.client.backend import Backend
from proxy.telemetry.metrics import Metrics
from routing.apierrors import StatusError, unavailable

_REVIEW_SECONDS = 5.0
_SILENT_ROOT_SECONDS = 1.0

log = structlog.get_logger()


class _ReviewAnswer(msgspec.Struct):
    status: dict[str, Any]


class PlainReviews:
    """For one server. A cluster's name goes into the path, if it has one."""

    def __init__(self, backend: Backend, metrics: Metrics) -> None:
        self._backend = backend
        self._metrics = metrics

    async def token_review(self, spec: dict[str, Any], cluster: str = "") -> dict[str, Any]:
        return await self._post(cluster, "authentication.k8s.io", "TokenReview", spec)

    async def access_review(self, cluster: str, spec: dict[str, Any]) -> dict[str, Any]:
        return await self._post(cluster, "authorization.k8s.io", "SubjectAccessReview", spec)

    async def _post(self, cluster: str, group: str, kind: str, spec: dict[str, Any]) -> dict[str, Any]:
        target, review = kcp.review(cluster, group, kind, spec)
        try:
            answer = await self._backend.call("POST", target, review, repeatable=True, timeout=_REVIEW_SECONDS)
            status = msgspec.json.decode(answer, type=_ReviewAnswer).status
        except (StatusError, msgspec.DecodeError) as error:
            self._metrics.reviews.labels(kind, "failed").inc()
            # kcp's own message is left out, because it could quote the token.
            raise unavailable(f"the {kind} failed on {self._backend.name}; try again shortly") from error
        granted = status.get("allowed") or status.get("authenticated")
        self._metrics.reviews.labels(kind, "allowed" if granted else "denied").inc()
        return status


class ShardedReviews:
    def __init__(self, lookup: Lookup, metrics: Metrics) -> None:
        self._lookup = lookup
        self._metrics = metrics

    async def token_review(self, spec: dict[str, Any]) -> dict[str, Any]:
        """The root shard's answer. Only while it is down does another one answer, for the tokens that they share."""
        root, shards = self._lookup.root, self._lookup.shards.values()
        at_root = PlainReviews(root.backend, self._metrics)
        if not root.cluster_reflector.fresh and (other := next((s for s in shards if s.cluster_reflector.fresh), None)):
            try:
                async with asyncio.timeout(_SILENT_ROOT_SECONDS):  # a stale watch alone does not prove that it is down
                    return await at_root.token_review(spec, kcp.ROOT)
            except (StatusError, TimeoutError):
                status = await PlainReviews(other.backend, self._metrics).token_review(spec, kcp.ROOT)
            if status.get("authenticated"):  # only the root shard knows every token, so only it can refuse one
                return status
        return await at_root.token_review(spec, kcp.ROOT)

    async def access_review(self, cluster: str, spec: dict[str, Any]) -> dict[str, Any]:
        name = await self._lookup.resolve(cluster)
        shard = await self._lookup.shard_of(name) if name else None
        if name is None or shard is None:
            return {"allowed": False}
        return await PlainReviews(shard.backend, self._metrics).access_review(name, spec)


async def fetch_json(ca_file: str | None, url: str) -> Any:
    # httpx is slow to import, and only OIDC needs it.
    import httpx

    try:
        verify = ssl.create_default_context(cafile=ca_file)
        async with httpx.AsyncClient(verify=verify, timeout=_REVIEW_SECONDS) as client:
            return (await client.get(url)).raise_for_status().json()
    except (httpx.HTTPError, OSError, ValueError) as error:
        log.warning("the OIDC issuer cannot be read, so its last keys stay in use", url=url, error=str(error))
        raise unavailable(f"the OIDC issuer could not be read at {url}: {error}; try again shortly") from error
