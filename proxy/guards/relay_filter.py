"""Guards on the deletes and writes that the gateway relays."""

from dataclasses import dataclass
from functools import partial
from urllib.parse import urlencode

import msgspec

from authz.guards.bodies import Reach, propagation_policy, reach_of
from authz.guards.graph import APPROVAL, GUARD_LABEL
from authz.users import MASTERS, User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import Described, Item, Resource
from proxy.cache.lookup import Lookup
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.metadata import list_items, read_item
from proxy.client.served_kinds import is_unserved
from proxy.guards.at_risk import DeleteRequest
from proxy.guards.enforcement import Admission
from proxy.http.call import Call, Inspector
from proxy.http.dry_run import dry_run
from routing.apierrors import StatusError, unavailable
from routing.route import WILDCARD
from routing.targets import first

_CHANGES = ("delete", "deletecollection", "create", "update", "patch")
_WITH_METADATA = ("", "status", "finalize", "approval")  # subresources whose writes can carry labels
_POSITION = ("resourceVersion", "resourceVersionMatch", "continue", "limit")


@dataclass(frozen=True)
class _Request:
    call: Call
    backend: Backend
    target: str  # as it is sent on
    user: User  # as whom
    cluster: str

    @property
    def resource(self) -> Resource:
        info = self.call.route.info
        return Resource(info.group, info.version, info.resource.partition(":")[0], namespaced=self.namespace != "")

    @property
    def namespace(self) -> str:
        """In /namespaces/NAME, the name counts as the namespace too. Any API group may have a kind of that name."""
        info = self.call.route.info
        path = [*filter(None, info.path.split("/"))][3 if info.group else 2 :]
        return info.namespace if len(path) > 2 and path[2] == info.resource else ""

    @property
    def selectors(self) -> dict[str, str]:
        query = self.call.route.query
        return {key: first(query, key) for key in ("labelSelector", "fieldSelector") if key in query}

    @property
    def content_type(self) -> str:
        return self.call.request.headers.get("Content-Type", "")


class RelayFilter:
    def __init__(self, admission: Admission, lookup: Lookup) -> None:
        self._admission = admission
        self._lookup = lookup

    async def screen(self, call: Call, backend: Backend, cluster: str, user: User) -> Inspector | None:
        """What to do with the body before the backend may act on it. Reads need nothing."""
        route, info = call.route, call.route.info
        if info.verb not in _CHANGES or not info.resource or info.subresource not in _WITH_METADATA:
            return None
        target = route.target(cluster)
        cluster = cluster or await self._lookup.resolve(route.service_cluster) or ""
        if cluster == WILDCARD or self._admission.exempt(user, cluster):  # kcp takes no writes in the wildcard
            return None
        check = self._delete if info.verb.startswith("delete") else self._write
        return partial(check, _Request(call, backend, target, user, cluster))

    async def _delete(self, request: _Request, body: bytes) -> None:
        route, admission = request.call.route, self._admission
        # Where no guard is near, the caller is not checked here, and one read is all that a DELETE costs.
        checked = not route.info.name or not route.cluster
        if checked:
            await _authorize_delete(request)
        try:
            targets = await self._targets(request)
        except StatusError:
            await _authorize_delete(request)
            raise
        policy = propagation_policy(route.query, request.content_type, body)
        if targets and admission.at_risk.concerns_guards(deletion := DeleteRequest(request.cluster, targets, policy)):
            if not checked:
                await _authorize_delete(request)
            request.call.context.notes |= await admission.check_delete(request.user, deletion)

    async def _targets(self, request: _Request) -> list[Item]:
        """Empty if the server will refuse the request, or if they cannot be read and no guard can be near."""
        name, resource = request.call.route.info.name, request.resource
        try:
            reader = await self._admission.topology.locate(request.cluster)
            if name:
                return [await read_item(reader, request.cluster, resource, request.namespace, name)]
            return await _members(reader, request)
        except (StatusError, msgspec.DecodeError) as error:
            if isinstance(error, BackendError) and (error.names(name) or _is_invalid(request, error)):
                return []
            if not self._admission.guarded_objects.any_near(request.cluster):
                return []
            not_found = isinstance(error, BackendError) and error.code == 404
            if not_found and await is_unserved(reader, kcp.prefix_of(request.cluster), resource):
                return []
            raise unavailable(f"this could affect a guard, and {resource} cannot be read: {error}") from error

    async def _write(self, request: _Request, body: bytes) -> None:
        info = request.call.route.info
        reach = reach_of(info.verb, request.content_type, body)
        if reach is Reach.NONE:
            return
        try:
            old = next(iter(await self._targets(request)), None) if info.name else None
        except StatusError:
            await self._outcome(request, body)  # someone who may not write gets kcp's own answer
            raise
        guard = old.meta.labels.get(GUARD_LABEL) if old else None
        if reach is Reach.MARKS or guard == APPROVAL:
            await self._admission.check_write(request.user, request.cluster, old, await self._outcome(request, body))
        elif guard is not None:
            self._admission.guarded_objects.note_write(request.cluster, request.resource)

    async def _outcome(self, request: _Request, body: bytes) -> Item:
        answer = await dry_run(request.call, request.backend, request.target, request.user, body)
        return Item(request.resource, decode(answer, Described).metadata)


def _is_invalid(request: _Request, error: BackendError) -> bool:
    """Whether the read failed for what the caller sent. A 410 may also be for a page of the gateway's own list."""
    at_old_version = bool(request.call.route.query.keys() & {"resourceVersion", "continue"})
    return error.code in (400, 405, 422) or (error.code == 410 and at_old_version)


async def _authorize_delete(request: _Request) -> None:
    """Raises kcp's own refusal if the caller may not send this DELETE.

    A SubjectAccessReview cannot tell, as each virtual workspace has an authorizer of its own. So the DELETE is sent
    as a dry run with options that are invalid. Those are checked right after authorization, and before admission.
    """
    if MASTERS in request.user.groups:
        return
    query = urlencode({"dryRun": "All", "propagationPolicy": "vwgate-checks-access", **request.selectors})
    dry_run = f"{request.target.partition('?')[0]}?{query}"
    try:
        await request.backend.call("DELETE", dry_run, user=request.user, repeatable=True)
    except BackendError as error:
        if error.code == 401:
            raise
        if error.code != 422:
            raise StatusError(error.code, error.message, error.details, error.reason) from None


async def _members(reader: Backend, request: _Request) -> list[Item]:
    """What the DELETE of a collection would remove, as it is now."""
    query, prefix, resource = request.call.route.query, kcp.prefix_of(request.cluster), request.resource
    members = await list_items(reader, prefix, resource, request.namespace, **request.selectors)
    # At an old version, the selectors could match objects that they do not match now.
    if request.selectors and query.keys() & {"resourceVersion", "continue"}:
        as_asked = urlencode(request.selectors | {key: first(query, key) for key in _POSITION if key in query})
        path = f"{prefix}{resource.path(request.namespace)}?{as_asked}"
        page = decode(await reader.call("GET", path, accept=kcp.METADATA_LIST), pager.Page[Described])
        names = {found.metadata.name for found in page.items or ()}
        if not names <= (now := {member.meta.name for member in members}):
            members = await list_items(reader, prefix, resource, request.namespace)
            members = [member for member in members if member.meta.name in names or member.meta.name in now]
    return members
