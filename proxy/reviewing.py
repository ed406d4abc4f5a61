"""Carries TokenReviews and SubjectAccessReviews to the right shard, and OIDC requests to the issuer."""

import ssl
from typing import Any

import msgspec

from proxy.fleet import Fleet
from proxy.locating import resolve, shard_of
from proxy.metrics import Metrics
from proxy.shard import Shard
from routing.errors import StatusError, unavailable
from routing.targets import join_path

_REVIEW_SECONDS = 5.0


class _Review(msgspec.Struct):
    status: dict[str, Any]


class BackendReviews:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._metrics = metrics

    async def token_review(self, spec: dict[str, Any]) -> dict[str, Any]:
        # While the root shard is down, another one answers for the tokens that the shards share.
        shard = next((shard for shard in self._fleet.shards.values() if shard.cluster_feed.fresh), self._fleet.root)
        return await self._post(shard, "root", "authentication.k8s.io", "TokenReview", spec)

    async def access_review(self, cluster: str, spec: dict[str, Any]) -> dict[str, Any]:
        name = await resolve(self._fleet, cluster)
        shard = await shard_of(self._fleet, name) if name else None
        if name is None or shard is None:
            return {"allowed": False}
        return await self._post(shard, name, "authorization.k8s.io", "SubjectAccessReview", spec)

    async def _post(self, shard: Shard, cluster: str, group: str, kind: str, spec: dict[str, Any]) -> dict[str, Any]:
        target = join_path("clusters", cluster, "apis", group, "v1", f"{kind.lower()}s")
        review = {"apiVersion": f"{group}/v1", "kind": kind, "spec": spec}
        try:
            answer = await shard.backend.call("POST", target, review, repeatable=True, timeout=_REVIEW_SECONDS)
            status = msgspec.json.decode(answer, type=_Review).status
        except (StatusError, msgspec.DecodeError) as error:
            self._metrics.reviews.labels(kind, "failed").inc()
            # The backend's words are left out, since they could quote the token.
            raise unavailable(f"the {kind} failed on {shard.backend.name}; try again shortly") from error
        granted = status.get("allowed") or status.get("authenticated")
        self._metrics.reviews.labels(kind, "allowed" if granted else "denied").inc()
        return status


async def fetch_json(ca_file: str | None, url: str) -> Any:
    import httpx  # only those who use OIDC pay for it

    try:
        verify = ssl.create_default_context(cafile=ca_file)
        async with httpx.AsyncClient(verify=verify, timeout=_REVIEW_SECONDS) as client:
            return (await client.get(url)).raise_for_status().json()
    except (httpx.HTTPError, OSError, ValueError) as error:
        raise unavailable(f"the OIDC issuer could not be read at {url}: {error}; try again shortly") from error
