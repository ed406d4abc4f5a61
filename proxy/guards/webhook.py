"""The guards as a validating admission webhook, so that they also apply to requests that bypass the gateway."""

from collections.abc import Collection
from typing import Any

import msgspec
from aiohttp import web

from authz.authentication import WEBHOOK_CALLER
from authz.guards.bodies import options_orphan
from authz.guards.graph import GUARD_LABEL
from authz.users import User
from proxy.api.decoding import decode
from proxy.client.backend import BackendError
from proxy.client.inventory import Described, Item, Resource
from proxy.client.planner import read_item
from proxy.guards.judge import Judge
from proxy.http.call import JSON, Call
from routing.apierrors import StatusError, unavailable
from routing.route import is_cluster


class _GroupVersionResource(msgspec.Struct):
    version: str
    resource: str
    group: str = ""


class _AdmissionRequest(msgspec.Struct, rename="camel"):
    uid: str
    operation: str
    resource: _GroupVersionResource
    user_info: dict[str, Any]
    object: Described | None = None
    old_object: Described | None = None
    options: dict[str, Any] | None = None


class _AdmissionReview(msgspec.Struct):
    request: _AdmissionRequest


class Webhook:
    def __init__(self, judge: Judge, allowed_names: Collection[str]) -> None:
        self._judge = judge
        self._allowed_names = allowed_names

    async def review(self, call: Call) -> web.StreamResponse:
        # Only the API server may ask: a sender can name any user, and a refusal shows objects that this user may list.
        if call.user is not WEBHOOK_CALLER and call.user.name not in self._allowed_names:
            raise StatusError(
                403, f'only the API server may ask this; "{call.user.name}" is not in --webhook-allowed-names'
            )
        if call.route.method != "POST":
            raise StatusError(405, "send an AdmissionReview with POST")
        try:
            request = decode(await call.body(), _AdmissionReview).request
        except ValueError as error:
            raise StatusError(400, f"the body is not an AdmissionReview: {error}") from None
        response: dict[str, Any] = {"uid": request.uid, "allowed": True}
        try:
            await self._check(request)
        except StatusError as error:
            shown = unavailable(error.message) if isinstance(error, BackendError) else error
            response |= {"allowed": False, "status": shown.status() | {"details": None}}
        answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        return web.Response(body=msgspec.json.encode(answer), headers=JSON)

    async def _check(self, request: _AdmissionRequest) -> None:
        judge, user = self._judge, User.from_user_info(request.user_info)
        # When a collection is deleted, the request's `name` is empty. So the name is taken from the object itself.
        subject = request.old_object or request.object
        if subject is None:
            return
        cluster = subject.metadata.cluster if judge.topology.is_kcp else ""
        if judge.topology.is_kcp and not is_cluster(cluster):
            raise StatusError(400, "the object names no cluster; on plain Kubernetes, run vwgate serve --webhook-only")
        if judge.exempt(user, cluster):
            return
        named = request.resource
        resource = Resource(named.group, named.version, named.resource, namespaced=bool(subject.metadata.namespace))
        old = Item(resource, request.old_object.metadata) if request.old_object else None
        if request.operation == "DELETE":
            if (
                old
                and judge.may_be_guarded(cluster, str(resource), [old])
                and (stored := await self._stored(cluster, old))
            ):
                await judge.check_delete(user, cluster, [stored], orphan=options_orphan(request.options or {}))
        elif request.object:
            await judge.check_write(user, cluster, old, Item(resource, request.object.metadata))

    async def _stored(self, cluster: str, claimed: Item) -> Item | None:
        """The stored object, if it has the UID that the review claims.

        The secret in the webhook's URL can leak. With this check, it reveals nothing without the object's UID.
        """
        meta = claimed.meta
        try:
            backend = await self._judge.topology.locate(cluster)
            stored = await read_item(backend, cluster, claimed.resource, meta.namespace, meta.name)
        except StatusError as error:
            if error.code == 404 or not (
                GUARD_LABEL in meta.labels or self._judge.knows_of_guards(cluster, str(claimed.resource))
            ):
                return None
            raise
        return stored if stored.meta.uid == meta.uid else None
