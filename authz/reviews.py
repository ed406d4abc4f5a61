"""Asking the backend who a token belongs to, and what a user may do."""

import hashlib
from functools import partial
from typing import Any, NamedTuple, Protocol

from authz.review_cache import ReviewCache
from authz.users import MASTERS, User
from routing.apierrors import StatusError
from routing.lifecycle import Audience
from routing.route import is_cluster


class Reviews(Protocol):
    """Posts a review and returns its status. A review that fails raises a 503."""

    async def token_review(self, spec: dict[str, Any]) -> dict[str, Any]: ...

    async def access_review(self, cluster: str, spec: dict[str, Any]) -> dict[str, Any]: ...


class Action(NamedTuple):
    """What a SubjectAccessReview asks about."""

    verb: str
    group: str = ""
    resource: str = ""
    name: str = ""
    namespace: str = ""
    path: str = ""  # a non-resource URL, in place of a resource
    subresource: str = ""

    def attributes(self) -> dict[str, Any]:
        if self.path:
            return {"nonResourceAttributes": {"verb": self.verb, "path": self.path}}
        return {"resourceAttributes": {key: value for key, value in self._asdict().items() if value}}


def lifecycle_action(audience: Audience) -> Action:
    return Action(audience.lifecycle.verb, "tenancy.kcp.io", "workspacetypes", audience.type_name)


class TokenReviewer:
    def __init__(self, reviews: Reviews) -> None:
        self._reviews = reviews
        self._cache: ReviewCache[User | None] = ReviewCache()

    async def user(self, token: str) -> User | None:
        key = hashlib.blake2b(token.encode()).digest()
        return self._cache.allowed(key) or await self._cache.get(key, partial(self._review, token))

    async def _review(self, token: str) -> User | None:
        status = await self._reviews.token_review({"token": token})
        user = User.from_user_info(status.get("user") or {})
        return user if status.get("authenticated") is True and user.name else None


class AccessReviewer:
    def __init__(self, reviews: Reviews) -> None:
        self._reviews = reviews
        self._cache: ReviewCache[bool] = ReviewCache()

    async def allows(self, user: User, cluster: str, action: Action) -> bool:
        if MASTERS in user.groups:
            return True
        return await self._cache.get((user, cluster, action), partial(self.allows_now, user, cluster, action))

    async def allows_now(self, user: User, cluster: str, action: Action) -> bool:
        """Asks the backend, and neither reads nor fills the cache."""
        subject = {"user": user.name, "uid": user.uid, "groups": user.groups, "extra": dict(user.extra)}
        status = await self._reviews.access_review(cluster, subject | action.attributes())
        return status.get("allowed") is True

    async def require(self, user: User, audience: Audience) -> None:
        """Refuses a user who may not act as this terminator or initializer."""
        key = (user, audience)
        if MASTERS in user.groups or self._cache.allowed(key):
            return
        cluster = audience.type_cluster
        if not is_cluster(cluster):
            raise StatusError(403, f"{audience} names no WorkspaceType; write it as <cluster>:<type>")
        if not await self._cache.get(key, partial(self.allows_now, user, cluster, lifecycle_action(audience))):
            raise StatusError(
                403,
                f'user "{user.name}" may not act as {audience}; in cluster "{cluster}", grant verb '
                f'"{audience.lifecycle.verb}" on workspacetypes.tenancy.kcp.io "{audience.type_name}" '
                'and verb "access" on the non-resource URL "/"',
            )
