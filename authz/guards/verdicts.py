"""Decides whether each guard in a plan lets a user carry out the DELETE."""

from collections.abc import Collection
from dataclasses import dataclass

from authz.guards.approvals import lacking_approval
from authz.guards.graph import APPROVAL, IF_USED, Plan, PlannedObject
from authz.users import User

_CONTROLLERS = (
    "system:apiserver",
    "system:kube-controller-manager",
    "system:serviceaccount:kube-system:generic-garbage-collector",
    "system:serviceaccount:kube-system:namespace-controller",
)
_CONTROLLER_GROUPS = frozenset({"system:kcp:logical-cluster-admin", "system:kcp:external-logical-cluster-admin"})
# In kcp a tenant can take any of those names, by a service account or by impersonation. kcp then adds one of these.
_TENANT_EXTRAS = frozenset({"authentication.kcp.io/cluster-name", "authentication.kcp.io/scopes"})
_MOST_SERIOUS_FIRST = (422, 403, 409, 503, None)
_MAX_APIS_NAMED = 5


@dataclass(frozen=True)
class Verdict:
    target: PlannedObject
    guarded: PlannedObject
    code: int | None  # the HTTP code of the refusal, or None if this guard allows the deletion
    why: str


def is_control_plane(user: User) -> bool:
    named = user.name in _CONTROLLERS or not _CONTROLLER_GROUPS.isdisjoint(user.groups)
    return named and _TENANT_EXTRAS.isdisjoint(dict(user.extra))


def decide(plan: Plan, user: User, cascade_groups: Collection[str] = ()) -> list[Verdict]:
    """Each guard's verdict, with the most serious refusal first. The deletion is allowed if no verdict has a code."""
    if is_control_plane(user):
        return []
    may_cascade = any(group in cascade_groups for group in user.groups)
    verdicts = [
        Verdict(target, planned, *_judge(target, planned, user, plan.planned_at, may_cascade=may_cascade))
        for target in plan.targets
        for planned in target.cascade()
        if planned.guard is not None
    ]
    return sorted(verdicts, key=lambda verdict: _MOST_SERIOUS_FIRST.index(verdict.code))


def _judge(
    target: PlannedObject, guarded: PlannedObject, user: User, now: float, *, may_cascade: bool
) -> tuple[int | None, str]:
    if guarded.guard == APPROVAL:
        why = lacking_approval(target, guarded.uid, user, now)
        return (403, why) if why else (None, "it is approved")
    if guarded.guard != IF_USED:
        return 422, "its guard is misspelt"
    in_use = next(guarded.users(), None) is not None
    unread = set() if in_use else {api for planned in guarded.cascade() for api in planned.unread}
    if not in_use and not unread:
        return None, "it takes nothing else with it"
    if may_cascade:
        return None, "you are in a cascade group"
    return (409, "it would take other objects with it") if in_use else (503, cannot_read(unread))


def cannot_read(apis: Collection[str]) -> str:
    named = sorted(apis)[:_MAX_APIS_NAMED]
    more = f" and {len(apis) - len(named)} more" if len(apis) > len(named) else ""
    return f"{', '.join(named)}{more} cannot be read"
