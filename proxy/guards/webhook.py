"""The guards as a validating admission webhook, so that they also apply to requests that bypass the gateway."""

import time
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from aiohttp import web

from authz.authentication import WEBHOOK_CALLER
from authz.guards.approvals import check_write
from authz.guards.bodies import policy_in
from authz.guards.verdicts import is_control_plane
from authz.users import User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import Described, Item, Resource
from proxy.cascade.ancestry import is_path_segment
from proxy.cascade.planner import planned_object
from proxy.client.backend import BackendError
from proxy.client.metadata import read_item
from proxy.client.served_kinds import is_unserved
from proxy.guards.at_risk import DeleteRequest
from proxy.guards.enforcement import Admission, command_for, object_state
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
    dry_run: bool | None = None


class _AdmissionReview(msgspec.Struct):
    request: _AdmissionRequest


class Webhook:
    def __init__(
        self,
        admission: Admission,
        allowed_names: Collection[str],
        on_delete: Callable[[kcp.Meta, str], None] | None = None,
    ) -> None:
        """`on_delete` hears of each DELETE of a Workspace that is allowed, and of its user."""
        self._on_delete = on_delete
        self._admission = admission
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
            if notes := await self._check(request, trusted=call.user is not WEBHOOK_CALLER):
                call.context.notes |= notes
                response["auditAnnotations"] = {key.removeprefix("vwgate/"): value for key, value in notes.items()}
            if self._on_delete and request.old_object and _deletes_workspace(request):
                self._on_delete(request.old_object.metadata, User.from_user_info(request.user_info).name)
        except StatusError as error:
            shown = unavailable(error.message) if isinstance(error, BackendError) else error
            response |= {"allowed": False, "status": shown.status() | {"details": None}}
        answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        return web.Response(body=msgspec.json.encode(answer), headers=JSON)

    async def _check(self, request: _AdmissionRequest, *, trusted: bool) -> dict[str, str]:
        """Returns what to audit. A caller with only the URL's secret is not trusted, since kcp shows that URL."""
        admission, user = self._admission, User.from_user_info(request.user_info)
        # When a collection is deleted, the request's `name` is empty. So the name is taken from the object itself.
        subject = request.old_object or request.object
        if subject is None or is_control_plane(user):
            return {}
        cluster = subject.metadata.cluster if admission.topology.is_kcp else ""
        if admission.topology.is_kcp and not (is_cluster(cluster) and kcp.is_name(cluster)):
            raise StatusError(400, "the object names no cluster; on plain Kubernetes, run vwgate serve --webhook-only")
        named = request.resource
        resource = Resource(named.group, named.version, named.resource, namespaced=bool(subject.metadata.namespace))
        old = Item(resource, request.old_object.metadata) if request.old_object else None
        new = Item(resource, request.object.metadata) if request.object else None
        if not trusted:
            if old is None:  # a creation is judged by the review alone
                check_write(None, object_state(cluster, Item(resource, subject.metadata)), user, time.time())
            if old is None or (old := await self._stored(cluster, old)) is None:
                return {}
        if admission.exempt(user, cluster):
            return {}
        if request.operation == "DELETE" and old:
            return await self._delete(user, DeleteRequest(cluster, [old], policy_in(request.options or {})), trusted)
        if new:
            await admission.check_write(user, cluster, old, new)
        return {}

    async def _delete(self, user: User, request: DeleteRequest, trusted: bool) -> dict[str, str]:
        try:
            concerned = self._admission.at_risk.concerns_guards(request)
            return await self._admission.check_delete(user, request) if concerned else {}
        except StatusError as error:
            if trusted:
                raise
            preview = command_for("preview", planned_object(request.cluster, request.targets[0]))
            raise StatusError(error.code, f"a deletion guard refuses this; `{preview}` shows why") from None

    async def _stored(self, cluster: str, claimed: Item) -> Item | None:
        """The stored object, if it has the UID and the resourceVersion that the review claims.

        Any other review is allowed, so its sender learns nothing. That lets no real request past: the API server
        writes only if the object is still at the version that it had reviewed, and otherwise asks again.
        """
        meta, (group, version, plural, *_) = claimed.meta, claimed.resource
        optional = filter(None, (group, meta.namespace))
        if plural in ("watch", "proxy") or not all(map(is_path_segment, (version, plural, meta.name, *optional))):
            return None
        try:
            backend = await self._admission.topology.locate(cluster)
            stored = await read_item(backend, cluster, claimed.resource, meta.namespace, meta.name)
        except msgspec.DecodeError:
            return None  # the path is not an object's
        except StatusError as error:
            if isinstance(error, BackendError) and (
                error.code in (400, 405)
                or error.names(meta.name)
                or (error.code == 404 and await is_unserved(backend, kcp.prefix_of(cluster), claimed.resource))
            ):
                return None
            raise unavailable("the deletion guards could not read the object; try again") from None
        return stored if (stored.meta.uid, stored.meta.resource_version) == (meta.uid, meta.resource_version) else None


def _deletes_workspace(request: _AdmissionRequest) -> bool:
    is_workspace = (request.resource.group, request.resource.resource) == (kcp.TENANCY[1], "workspaces")
    return is_workspace and request.operation == "DELETE" and not request.dry_run
