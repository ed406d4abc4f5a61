"""Guards on the deletes and writes that the gateway relays."""

from dataclasses import dataclass
from functools import partial

import msgspec

from authz.guards.bodies import Reach, orphans, reach_of
from authz.guards.graph import APPROVAL, GUARD_LABEL
from authz.reviews import Action
from authz.users import User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.cache.lookup import Lookup
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.inventory import Described, Item, Resource
from proxy.client.planner import read_item
from proxy.guards.judge import Judge
from proxy.http.call import Call, Inspector
from proxy.http.dry_run import dry_run
from routing.apierrors import StatusError, unavailable
from routing.route import WILDCARD
from routing.targets import first

_CHANGES = ("delete", "deletecollection", "create", "update", "patch")
_WITH_METADATA = ("", "status", "finalize", "approval")  # subresources whose writes can carry labels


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
        info = self.call.route.info
        return "" if info.resource == "namespaces" else info.namespace

    @property
    def content_type(self) -> str:
        return self.call.request.headers.get("Content-Type", "")


class RequestInspector:
    def __init__(self, judge: Judge, lookup: Lookup) -> None:
        self._judge = judge
        self._lookup = lookup

    async def screen(self, call: Call, backend: Backend, cluster: str, user: User) -> Inspector | None:
        """What to do with the body before the backend may act on it. Reads need nothing."""
        route, info = call.route, call.route.info
        if info.verb not in _CHANGES or not info.resource or info.subresource not in _WITH_METADATA:
            return None
        target = route.target(cluster)
        cluster = cluster or await self._lookup.resolve(route.service_cluster) or ""
        if cluster == WILDCARD or self._judge.exempt(user, cluster):  # kcp takes no writes in the wildcard
            return None
        check = self._delete if info.verb.startswith("delete") else self._write
        return partial(check, _Request(call, backend, target, user, cluster))

    async def _delete(self, request: _Request, body: bytes) -> None:
        route, judge, resource = request.call.route, self._judge, request.resource
        targets = await self._targets(request)
        if not targets or not judge.may_be_guarded(request.cluster, str(resource), targets):
            return
        try:
            await judge.check_delete(
                request.user, request.cluster, targets, orphan=orphans(route.query, request.content_type, body)
            )
        except StatusError:
            # Someone who may not delete it anyway learns nothing of what it holds.
            action = Action(route.info.verb, resource.group, resource.plural, route.info.name, route.info.namespace)
            if route.cluster and not await judge.reviewer.allows_now(request.user, request.cluster, action):
                raise StatusError(
                    403, f'user "{request.user.name}" may not {action.verb} {resource}; ask for that right'
                ) from None
            raise

    async def _targets(self, request: _Request) -> list[Item]:
        route, resource = request.call.route, request.resource
        try:
            reader = await self._judge.topology.locate(request.cluster)
            if route.info.name:
                return [await read_item(reader, request.cluster, resource, request.namespace, route.info.name)]
            # At an old version, the selectors could match objects that they do not match now.
            keys = () if route.query.keys() & {"resourceVersion", "continue"} else ("labelSelector", "fieldSelector")
            query = {key: first(route.query, key) for key in keys if key in route.query}
            path = kcp.prefix_of(request.cluster) + resource.path(request.namespace)
            found = await pager.items(reader, path, Described, accept=kcp.METADATA_LIST, **query)
            return [Item(resource, described.metadata) for described in found]
        except (StatusError, msgspec.DecodeError) as error:
            backend_will_refuse = isinstance(error, BackendError) and error.code in (400, 404, 405)
            if backend_will_refuse or not self._judge.knows_of_guards(request.cluster, str(resource)):
                return []
            raise unavailable("deletion guards are in use here, and the object could not be read; try again") from error

    async def _write(self, request: _Request, body: bytes) -> None:
        info = request.call.route.info
        reach = reach_of(info.verb, request.content_type, body)
        if reach is Reach.NONE:
            return
        old = next(iter(await self._targets(request)), None) if info.name else None
        if reach is Reach.MARKS or (old and old.meta.labels.get(GUARD_LABEL) == APPROVAL):
            await self._judge.check_write(request.user, request.cluster, old, await self._outcome(request, body))

    async def _outcome(self, request: _Request, body: bytes) -> Item:
        answer = await dry_run(request.call, request.backend, request.target, request.user, body)
        return Item(request.resource, decode(answer, Described).metadata)
