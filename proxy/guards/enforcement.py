"""Checks a delete or a write against the guards, and words the refusal. The relay and the webhook both use it."""

import shlex
import time
from collections.abc import Collection, Iterable
from itertools import islice

from authz.guards.approvals import APPROVE_VERB, OVERRIDE_VERB, ObjectState, check_write, misspelt, override_by
from authz.guards.graph import APPROVAL, GUARD_LABEL, IF_USED, PlannedObject
from authz.guards.verdicts import Verdict, cannot_read, decide, is_control_plane
from authz.reviews import AccessReviewer, Action
from authz.users import User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import CLUSTERS, WORKSPACES, Described, Item
from proxy.api.tenancy import WorkspaceInfo
from proxy.cascade.planner import plan, planned_object
from proxy.cascade.rules import ACCOUNT_NAME, ACCOUNT_UID
from proxy.client.backend import BackendError
from proxy.client.metadata import read_if_present
from proxy.guards.at_risk import AtRisk, DeleteRequest, UnconfirmedClaimError
from proxy.guards.guarded_objects import GuardedObjects
from proxy.guards.topology import Topology
from routing.apierrors import StatusError, unavailable

_MAX_NAMED = 5  # objects that a refusal names
_MAX_REVIEWS = 20  # sent to learn which of them the caller may list
_OVERRIDE = Action(OVERRIDE_VERB, WORKSPACES.group, WORKSPACES.plural)


class Admission:
    def __init__(self, topology: Topology, reviewer: AccessReviewer, cascade_groups: Collection[str]) -> None:
        self.topology = topology
        self.guarded_objects = GuardedObjects(topology)
        self.at_risk = AtRisk(topology, self.guarded_objects)
        self._reviewer = reviewer
        self._cascade_groups = cascade_groups

    def exempt(self, user: User, cluster: str) -> bool:
        return is_control_plane(user) or self.topology.is_terminating(cluster)

    async def check_delete(self, user: User, request: DeleteRequest) -> dict[str, str]:
        """The user must have been authorized. If an override lets the DELETE pass, returns what to audit about it."""
        refusal: StatusError | None = None
        for workspace in [*self.topology.claimants(request.cluster)] if request.resource == CLUSTERS else ():
            item = None if workspace.mount else await self._read(workspace)
            if item and workspace.cluster:  # a LogicalCluster takes what its Workspace stands for
                request = DeleteRequest(workspace.parent, [item], "Orphan")
                break
            if item and GUARD_LABEL in item.meta.labels:
                refusal = UnconfirmedClaimError()
        notes = {}
        if refusal := refusal or await self._objection(user, request):
            now = time.time()
            overrides = [override_by(user.name, one.meta.annotations, one.meta.uid, now) for one in request.targets]
            if not (all(overrides) and await self._may_override(user)):
                raise refusal
            notes = {
                "vwgate/guards-overridden": refusal.message,
                "vwgate/overridden-by": user.attribution,
                "vwgate/cluster": request.cluster,
                "vwgate/reason": "; ".join(dict.fromkeys(override.reason for override in overrides if override)),
            }
        if request.guarded_targets:
            self.guarded_objects.note_write(request.cluster, request.targets[0].resource)
        return notes

    async def check_write(self, user: User, cluster: str, old: Item | None, new: Item) -> None:
        before, after = object_state(cluster, old) if old else None, object_state(cluster, new)
        if old and before and before.planned.guard == APPROVAL and frozenset() < after.owners < before.owners:
            after = after._replace(doomed=await self.at_risk.is_doomed(cluster, new))
            before = before._replace(doomed=after.doomed and await self.at_risk.is_doomed(cluster, old))
        verbs = check_write(before, after, user, time.time())
        if APPROVE_VERB in verbs:
            resource, meta = old or new
            action = Action(APPROVE_VERB, resource.group, resource.plural, meta.name, meta.namespace)
            if not await self._reviewer.allows_now(user, cluster, action):
                raise StatusError(403, f'to approve, "{user.name}" needs the RBAC verb "{APPROVE_VERB}" on {new}')
        if OVERRIDE_VERB in verbs and not await self._may_override(user):
            where = " in root" if self.topology.is_kcp else ""
            raise StatusError(
                403, f'to override guards, "{user.name}" needs the RBAC verb "{OVERRIDE_VERB}" on {WORKSPACES}{where}'
            )
        if after.planned.guard is not None or (before and before.planned.guard is not None):
            self.guarded_objects.note_write(cluster, new.resource)

    async def _read(self, workspace: WorkspaceInfo) -> Item | None:
        try:
            raw = await read_if_present(await self.topology.locate(workspace.parent), workspace.path, workspace.name)
        except StatusError as error:
            raise unavailable("this could delete a guarded Workspace, which cannot be read; try again") from error
        return Item(WORKSPACES, decode(raw, Described).metadata) if raw else None

    async def _may_override(self, user: User) -> bool:
        return await self._reviewer.allows_now(user, kcp.ROOT if self.topology.is_kcp else "", _OVERRIDE)

    async def _objection(self, user: User, request: DeleteRequest) -> StatusError | None:
        try:
            found = await self.at_risk.plan(request)
        except UnconfirmedClaimError as error:
            return error
        except StatusError as error:
            cause = f"the API server answered: {error.message}" if isinstance(error, BackendError) else error.message
            return unavailable(f"this could delete a guarded object, and what owns it cannot be read; {cause}")
        verdicts = decide(found, user, self._cascade_groups)
        unread: Collection[str] = found.unread
        if_used = [verdict for verdict in verdicts if verdict.guarded.guard == IF_USED]
        verdicts = [verdict for verdict in verdicts if verdict.code and verdict.guarded.guard != IF_USED]
        if if_used and not verdicts and not any(group in self._cascade_groups for group in user.groups):
            verdicts, unread = await self._judge_uses(user, request, if_used, unread)
        if verdicts:
            return await self._refusal(user, verdicts[0])
        if unread:
            return unavailable(f"this could delete a guarded object, and {cannot_read(unread)}; try again")
        return None

    async def _judge_uses(
        self, user: User, request: DeleteRequest, if_used: list[Verdict], unread: Collection[str]
    ) -> tuple[list[Verdict], Collection[str]]:
        """Only an if-used guard asks what else goes, and nothing short of listing every kind can tell.

        Returns the refusals, and the APIs that could hide one.
        """
        whole = await plan(self.topology.locate, request.cluster, request.targets, request.policy)
        listed = {planned.uid for target in whole.targets for planned in target.cascade()}
        missed = whole.unread if any(verdict.guarded.uid not in listed for verdict in if_used) else ()
        return [verdict for verdict in decide(whole, user) if verdict.code], missed or unread

    async def _refusal(self, user: User, verdict: Verdict) -> StatusError:
        target, guarded = verdict.target, verdict.guarded
        shown = await self._listable(user, [guarded])
        subject = str(guarded) if shown or guarded is target else "an object that you may not list"
        if verdict.code == 422:
            return misspelt(guarded.guard, subject)
        if verdict.code == 403:
            propose, approve = command_for("propose", target), command_for("approve", target)
            return StatusError(
                403,
                f"{subject} may be deleted only with approval, and {verdict.why}. Run `{propose}`, "
                f"have someone else run `{approve}`, and delete again",
            )
        if verdict.code == 503:
            return unavailable(f"{subject} is guarded while in use, and {verdict.why}; try again")
        users = [*guarded.users()]
        names = [_with_managers(planned) for planned in await self._listable(user, users)]
        if more := len(users) - len(names):
            names.append(f"{more} more" if names else "none that you may list")
        return StatusError(
            409,
            f"{subject} is guarded while in use, and deleting it would take {len(users)} other objects: "
            f"{', '.join(names)}. Delete those first; `{command_for('preview', target)}` shows them all",
        )

    async def _listable(self, user: User, candidates: Iterable[PlannedObject]) -> list[PlannedObject]:
        """The first few candidates that the user may list. A refusal must not reveal the names of others."""
        allowed: dict[tuple[str, str, str], bool] = {}
        named = []
        for planned in candidates:
            key = (planned.cluster, planned.resource, planned.namespace)
            if key not in allowed and len(allowed) < _MAX_REVIEWS:
                plural, _, group = planned.resource.partition(".")
                allowed[key] = await self._reviewer.allows(
                    user, planned.cluster, Action("list", group, plural, "", planned.namespace)
                )
            if allowed.get(key):
                named.append(planned)
        return [*islice(named, _MAX_NAMED)]


def object_state(cluster: str, item: Item) -> ObjectState:
    owners: set[tuple[str, ...]] = {(*one.group_kind, one.name, one.uid) for one in item.meta.owner_references}
    if str(item.resource) == "secrets":
        owners |= {(key, value) for key, value in item.meta.annotations.items() if key in (ACCOUNT_NAME, ACCOUNT_UID)}
    return ObjectState(planned_object(cluster, item), frozenset(owners))


def _with_managers(planned: PlannedObject) -> str:
    return f"{planned} (managed by {' and '.join(planned.managers[:3])})" if planned.managers else str(planned)


def command_for(verb: str, target: PlannedObject) -> str:
    flags = {"--namespace": target.namespace, "--workspace": target.cluster}
    words = [f"{flag}={value}" for flag, value in flags.items() if value]
    if target.name.startswith("-"):
        words.append("--")  # or the name would be read as a flag
    return shlex.join(["vwgate", verb, *words, target.resource, target.name])
