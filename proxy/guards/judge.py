"""Checks a delete or a write against the guards, and words the refusal. The relay and the webhook both use it."""

import shlex
import time
from collections.abc import Collection, Iterable
from itertools import islice

from cachetools import TTLCache

from authz.guards.approvals import APPROVE_VERB, ObjectState, check_write, misspelt
from authz.guards.graph import GUARD_LABEL, PlannedObject
from authz.guards.verdicts import Verdict, decide, is_control_plane
from authz.reviews import AccessReviewer, Action
from authz.users import User
from proxy.client.inventory import BINDINGS, Item
from proxy.client.planner import CLUSTERS, WORKSPACES, plan, planned_object
from proxy.guards.topology import Topology
from routing.apierrors import StatusError, unavailable

_MAX_NAMED = 5  # objects that a refusal names
_MAX_REVIEWS = 20  # sent to learn which of them the caller may list
_CROSS_CLUSTER = (str(WORKSPACES), CLUSTERS, BINDINGS)  # deleting one of these can affect other clusters


class Judge:
    def __init__(self, topology: Topology, reviewer: AccessReviewer, cascade_groups: Collection[str]) -> None:
        self.topology = topology
        self.reviewer = reviewer
        self._cascade_groups = cascade_groups
        # Clusters in which a guard was written just now. This covers the moment until the label index sees the write.
        self._recent: TTLCache[str, bool] = TTLCache(4096, ttl=5)

    def exempt(self, user: User, cluster: str) -> bool:
        return is_control_plane(user) or self.topology.is_terminating(cluster)

    def knows_of_guards(self, cluster: str, resource: str) -> bool:
        """Whether a guard is known to exist in any cluster that deleting such a resource in `cluster` could affect."""
        guarded_clusters: list[Collection[str]] = [
            self._recent,
            *(label_index.guarded for label_index in self.topology.label_indexes() if label_index),
        ]
        if resource == CLUSTERS:  # deleting a LogicalCluster also deletes its Workspace, which is in the parent
            cluster = [*self.topology.lineage(cluster)][:2][-1] if cluster else ""
        if resource in _CROSS_CLUSTER or not cluster:
            return any(
                not cluster or cluster in self.topology.lineage(name) for names in guarded_clusters for name in names
            )
        return any(cluster in names for names in guarded_clusters)

    def may_be_guarded(self, cluster: str, resource: str, targets: Iterable[Item]) -> bool:
        """Whether the DELETE needs a plan. It does unless the label indexes are complete and show no guard."""
        return (
            any(GUARD_LABEL in target.meta.labels for target in targets)
            or self.knows_of_guards(cluster, resource)
            or not all(label_index and label_index.complete for label_index in self.topology.label_indexes())
        )

    async def check_delete(self, user: User, cluster: str, targets: list[Item], *, orphan: bool) -> None:
        resource = str(targets[0].resource)
        if resource == CLUSTERS and (owner := await self.topology.workspace_of(cluster)):
            cluster, targets = owner[0], [owner[1]]  # kcp deletes the Workspace with it
        deletion_plan = await plan(self.topology.locate, cluster, targets, orphan=orphan)
        verdicts = decide(deletion_plan, user, self._cascade_groups)
        if verdicts and verdicts[0].code:
            raise await self._refusal(user, verdicts[0])
        # An incomplete plan refuses only where a guard is known, so that people who use no guards are never refused.
        if deletion_plan.unread and (verdicts or self.knows_of_guards(cluster, resource)):
            raise unavailable(
                "deletion guards are in use here, and not all that this would delete could be read; try again"
            )

    async def check_write(self, user: User, cluster: str, old: Item | None, new: Item) -> None:
        before, after = _object_state(cluster, old) if old else None, _object_state(cluster, new)
        if check_write(before, after, user.name, time.time()):
            resource, meta = new.resource, new.meta
            action = Action(APPROVE_VERB, resource.group, resource.plural, meta.name, meta.namespace)
            if not await self.reviewer.allows_now(user, cluster, action):
                raise StatusError(403, f'to approve, "{user.name}" needs the RBAC verb "{APPROVE_VERB}" on {new}')
        if after.planned.guard is not None:
            self._recent[cluster] = True

    async def _refusal(self, user: User, verdict: Verdict) -> StatusError:
        target, guarded = verdict.target, verdict.guarded
        shown = await self._listable(user, [guarded])
        subject = str(guarded) if shown or guarded is target else "an object that you may not list"
        if verdict.code == 422:
            return misspelt(guarded.guard, subject)
        if verdict.code == 403:
            return StatusError(
                403,
                f"{subject} may be deleted only with approval, and {verdict.why}. Run `{_command('propose', target)}`, "
                f"have someone else run `{_command('approve', target)}`, and delete again",
            )
        users = [*guarded.users()]
        names = [_with_managers(planned) for planned in await self._listable(user, users)]
        if more := len(users) - len(names):
            names.append(f"{more} more" if names else "none that you may list")
        return StatusError(
            409,
            f"{subject} is guarded while in use, and deleting it would take {len(users)} other objects: "
            f"{', '.join(names)}. Delete those first; `{_command('preview', target)}` shows them all",
        )

    async def _listable(self, user: User, candidates: Iterable[PlannedObject]) -> list[PlannedObject]:
        """The first few candidates that the user may list. A refusal must not reveal the names of others."""
        allowed: dict[tuple[str, str, str], bool] = {}
        named = []
        for planned in candidates:
            key = (planned.cluster, planned.resource, planned.namespace)
            if key not in allowed and len(allowed) < _MAX_REVIEWS:
                plural, _, group = planned.resource.partition(".")
                allowed[key] = await self.reviewer.allows(
                    user, planned.cluster, Action("list", group, plural, "", planned.namespace)
                )
            if allowed.get(key):
                named.append(planned)
        return [*islice(named, _MAX_NAMED)]


def _object_state(cluster: str, item: Item) -> ObjectState:
    return ObjectState(planned_object(cluster, item), frozenset(owner.uid for owner in item.meta.owner_references))


def _with_managers(planned: PlannedObject) -> str:
    return f"{planned} (managed by {' and '.join(planned.managers[:3])})" if planned.managers else str(planned)


def _command(verb: str, target: PlannedObject) -> str:
    flags = {"--namespace": target.namespace, "--workspace": target.cluster}
    words = [f"{flag}={value}" for flag, value in flags.items() if value]
    if target.name.startswith("-"):
        words.append("--")  # or the name would be read as a flag
    return shlex.join(["vwgate", verb, *words, target.resource, target.name])
