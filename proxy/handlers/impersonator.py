"""Lets a caller act as another user, if kcp would. The gateway's own credential then does the impersonating."""

from collections.abc import Collection
from dataclasses import dataclass

from authz.impersonation import check_privileges, constrained_actions, impersonated, plain_actions
from authz.reviews import AccessReviewer, Action
from authz.users import MASTERS, User
from proxy.api import kcp
from proxy.cache.lookup import Lookup
from proxy.handlers.dead_ends import dead_end
from routing.apierrors import StatusError
from routing.operations import Operation, parse_operation
from routing.requestinfo import RequestInfo, access_denied
from routing.route import WILDCARD, Kind, Route


@dataclass(frozen=True)
class Impersonator:
    reviewer: AccessReviewer
    lookup: Lookup | None  # plain Kubernetes has no clusters to look up
    drop_groups: Collection[str]

    async def user(self, caller: User, wanted: User, route: Route) -> User:
        if route.kind is Kind.ADMISSION:  # it trusts a bare name, which no scope confines
            raise StatusError(403, "the webhook takes no impersonated caller; leave out --as")
        scope = ""
        if MASTERS not in caller.groups:
            scope = await self._cluster(self.lookup, caller, route) if self.lookup else ""
            check_privileges(caller, wanted, scope)
            await self._authorize(caller, wanted, route, scope)
        return impersonated(caller, wanted, scope).without_groups(self.drop_groups)

    async def _cluster(self, lookup: Lookup, caller: User, route: Route) -> str:
        """Where the caller needs the right to impersonate: in the cluster whose RBAC decides the request."""
        if route.audience:
            await self.reviewer.require(caller, route.audience)  # which is what kcp's virtual workspace asks
            return await lookup.resolve(route.audience.type_cluster) or route.audience.type_cluster
        if route.kind is Kind.DELETION:
            operation, workspace = parse_operation(route.method, route.segments)
            cluster = await lookup.resolve(workspace) if operation is Operation.UNDELETE else None
            return (cluster and lookup.parent_and_name(cluster)[0]) or kcp.ROOT
        if route.kind is not Kind.PASS:
            return kcp.ROOT
        if route.cluster == WILDCARD or route.segments[:1] == ("services",):
            raise StatusError(
                403,
                f"only {MASTERS} may impersonate here, since no review can tell whom kcp would allow; "
                "leave out --as, or send the request to the shard itself",
            )
        cluster, missing = await lookup.follow(route.cluster or caller.account_cluster or kcp.ROOT)
        if missing:
            raise await dead_end(lookup, self.reviewer, caller, route, cluster, missing)
        return cluster

    async def _authorize(self, caller: User, wanted: User, route: Route, cluster: str) -> None:
        is_act = route.kind is Kind.DELETION and route.method != "GET"  # which never rests on a cached review
        allows = self.reviewer.allows_now if is_act else self.reviewer.allows

        async def first_denied(actions: list[Action]) -> Action | None:
            for action in actions:
                if not await allows(caller, cluster, action):
                    return action
            return None

        denied = await first_denied(plain_actions(wanted))
        if denied is None:
            return
        constrained = constrained_actions(wanted, route.info) if route.kind is Kind.PASS else []
        if not constrained or await first_denied(constrained):
            raise access_denied(caller.name, RequestInfo(**denied._asdict()))
