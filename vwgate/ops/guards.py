"""Previewing a deletion, proposing, approving and rejecting one, and overriding its guards."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

import msgspec

from authz.guards.approvals import (
    APPROVAL_ANNOTATION,
    MAX_OVERRIDE_REASON,
    OVERRIDE_ANNOTATION,
    PROPOSAL_ANNOTATION,
    Approval,
    Override,
    Proposal,
    approval_on,
    proposal_on,
    same_person,
)
from authz.guards.graph import APPROVAL, GUARD_LABEL, Plan, PlannedObject
from authz.guards.verdicts import Verdict, decide
from authz.patches import MERGE
from authz.users import User
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.objects import CLUSTERS, Item, Resource
from proxy.cascade.ancestry import is_path_segment
from proxy.cascade.inventory import Selection
from proxy.cascade.planner import plan
from proxy.client.backend import Backend, BackendError
from proxy.client.credentials import WithoutImpersonation
from proxy.client.metadata import read_item
from proxy.client.served_kinds import discover, discover_version
from routing.apierrors import excerpt
from vwgate.errors import UserError
from vwgate.ops.object_search import ObjectSearch
from vwgate.ops.session import Session
from vwgate.ops.why_tree import Node
from vwgate.ops.workspace_names import confirmed_path, find_workspace

_MAX_SHOWN = 5  # the tree names this many ordinary objects of one kind under a parent, and counts the rest


class Preview(msgspec.Struct, rename="camel"):
    tree: Node
    counts: dict[str, int]
    terminators: list[str]
    unseen: dict[str, str]
    refused: bool
    answer: str


class PendingProposal(msgspec.Struct, rename="camel"):
    object: str
    state: str
    proposed_by: str
    proposed_at: datetime
    reason: str
    approved_by: str
    cluster: str
    path: str


@dataclass(frozen=True)
class GuardClient:
    """Acts on one workspace, or on a plain Kubernetes cluster, with the credential of the user who runs the command."""

    session: Session
    cluster: str

    @classmethod
    async def open(cls, session: Session, workspace: str | None) -> Self:
        if (
            named := await confirmed_path(session, await find_workspace(session, workspace))
            if workspace
            else session.cluster
        ):
            return cls(session, named)
        return cls(session, kcp.ROOT if session.is_gateway or session.shards else "")

    async def find(self, kind: str, name: str, namespace: str | None) -> Item:
        if name in ("", ".", "..") or namespace in (".", ".."):
            raise UserError("give the object's name and namespace as kubectl shows them")
        matching = await self._resources_named(kind.lower())
        if len(matching) != 1:
            choice = (
                f"write one of {', '.join(map(str, matching))}" if matching else "kubectl api-resources lists the kinds"
            )
            raise UserError(f"{excerpt(kind)} does not name one kind of object; {choice}")
        namespace = namespace or self.session.connection.load().namespace
        return await read_item(self.session.backend, self.cluster, matching[0], namespace, name)

    async def preview(self, target: Item, cascade_groups: Collection[str], policy: str) -> Preview:
        deletion_plan = await self._plan(target, policy)
        verdicts = {
            verdict.guarded: verdict for verdict in decide(deletion_plan, await self._current_user(), cascade_groups)
        }
        planned = [*deletion_plan.targets[0].cascade()]
        counts: dict[str, int] = defaultdict(int)
        for one in planned:
            counts[one.resource] += 1
        refusal = await self._dry_run(target, policy)
        objections = [verdict for verdict in verdicts.values() if verdict.code]
        if refusal:
            answer = f"The server would refuse: {refusal}"
        elif objections:
            answer = (
                "The server would allow it all the same: you are in a cascade group or have an override, "
                "or guards are not enforced there."
            )
        else:
            answer = "The server would allow it."
        terminators = sorted({name for one in planned for name in one.terminators})
        tree = _branch(deletion_plan.targets[0], verdicts, {deletion_plan.targets[0]}, depth=0)
        return Preview(
            tree, dict(sorted(counts.items())), terminators, dict(deletion_plan.unread), bool(refusal), answer
        )

    async def propose(self, target: Item, reason: str) -> None:
        me = await self._current_user()
        proposal = Proposal(me.name, target.meta.uid, _now(), reason, _impersonator(me))
        await self._annotate(target, {PROPOSAL_ANNOTATION: proposal, APPROVAL_ANNOTATION: None})

    async def approve(self, target: Item, seconds: float) -> tuple[Approval, Mapping[str, str]]:
        proposal, me = proposal_on(target.meta.annotations, target.meta.uid), await self._current_user()
        if proposal is None:
            raise UserError(f"nobody has proposed to delete {target}; someone else must run vwgate propose first")
        if same_person(me, proposal):
            raise UserError("you proposed this deletion, so someone else must approve it")
        deletion_plan = await self._plan(target, "Foreground")  # which takes the most
        covers = frozenset(
            {target.meta.uid, *(one.uid for one in deletion_plan.targets[0].cascade() if one.guard == APPROVAL)}
        )
        approval = Approval(me.name, target.meta.uid, covers, _now() + timedelta(seconds=seconds), _impersonator(me))
        await self._annotate(target, {APPROVAL_ANNOTATION: approval})
        return approval, deletion_plan.unread

    async def reject(self, target: Item) -> None:
        if PROPOSAL_ANNOTATION not in target.meta.annotations and APPROVAL_ANNOTATION not in target.meta.annotations:
            raise UserError(f"nobody has proposed to delete {target}; vwgate proposals lists those that are pending")
        await self._annotate(target, {PROPOSAL_ANNOTATION: None, APPROVAL_ANNOTATION: None})

    async def override(self, target: Item, reason: str, seconds: float) -> Override:
        if not reason.strip() or len(reason) > MAX_OVERRIDE_REASON:
            raise UserError(f"--reason must have from 1 to {MAX_OVERRIDE_REASON} characters")
        me = await self._current_user()
        override = Override(me.name, target.meta.uid, _now() + timedelta(seconds=seconds), reason)
        await self._annotate(target, {OVERRIDE_ANNOTATION: override})
        return override

    async def pending(self, *, everywhere: bool) -> tuple[list[PendingProposal], list[str]]:
        def is_proposed(item: Item) -> bool:
            return PROPOSAL_ANNOTATION in item.meta.annotations or str(item.resource) == CLUSTERS

        search = ObjectSearch(self.session, Selection(keeps=is_proposed))
        if not everywhere:
            await search.workspace(self.cluster)
        elif not (self.cluster and await search.all_shards()):
            await search.tree(self.cluster)
        paths = {
            at: kcp.shown_path(item.meta.annotations) for at, item in search.found if str(item.resource) == CLUSTERS
        }
        found = []
        for cluster, item in search.found:
            if (proposal := proposal_on(item.meta.annotations, item.meta.uid)) and not item.meta.deletion_timestamp:
                approval = approval_on(item.meta.annotations, item.meta.uid)
                state = "Proposed" if not approval else "Approved" if approval.expires > _now() else "Expired"
                asked = (proposal.by, proposal.at, proposal.reason, approval.by if approval else "")
                found.append(PendingProposal(str(item), state, *asked, cluster, paths.get(cluster, "")))
        return sorted(found, key=lambda pending: pending.proposed_at), sorted(search.unseen)

    async def _resources_named(self, kind: str) -> list[Resource]:
        """As kubectl reads it: as TYPE.VERSION.GROUP if there is such a type, and otherwise as TYPE.GROUP."""
        backend, prefix = self.session.backend, kcp.prefix_of(self.cluster)
        word, _, rest = kind.partition(".")
        version, dot, group = rest.partition(".")
        if dot and all(map(is_path_segment, parts := [group, version] if group else [version])):
            with suppress(BackendError):  # a server may answer 403 for a group that it does not have
                if matching := _called(word, await discover_version(backend, prefix, "/".join(parts))):
                    return matching
        matching = _called(word, (await discover(backend, prefix)).resources)
        exact = [resource for resource in matching if resource.group == rest]
        return exact or [resource for resource in matching if resource.group.startswith(rest)]

    async def _plan(self, target: Item, policy: str) -> Plan:
        async def locate(_cluster: str) -> Backend:
            return self.session.backend

        return await plan(locate, self.cluster, [target], policy)

    async def _current_user(self) -> User:
        status = await self.session.review(self.cluster, "authentication.k8s.io", "SelfSubjectReview", {})
        if "userInfo" not in status:
            raise UserError("the server does not say who you are; check that you have access to this workspace")
        user, backend = User.from_user_info(status["userInfo"]), self.session.backend
        if not (await backend.credentials.current()).impersonation:
            return user
        with closing(Backend(backend.name, WithoutImpersonation(backend.credentials))) as own:
            answer = await own.call("POST", *kcp.review(self.cluster, "authentication.k8s.io", "SelfSubjectReview", {}))
        return user._replace(impersonator=User.from_user_info(decode(answer)["status"]["userInfo"]))

    def _path(self, target: Item) -> str:
        return kcp.prefix_of(self.cluster) + target.resource.path(target.meta.namespace, target.meta.name)

    async def _dry_run(self, target: Item, policy: str) -> str:
        options = {"dryRun": ["All"], "propagationPolicy": policy}
        path = f"{self._path(target)}?dryRun=All"
        try:
            await self.session.backend.call("DELETE", path, options, repeatable=True, timeout=60)
        except BackendError as error:
            return error.message
        return ""

    async def _annotate(self, target: Item, records: Mapping[str, Proposal | Approval | Override | None]) -> None:
        annotations = {
            key: record and msgspec.json.encode(record, order="deterministic").decode()
            for key, record in records.items()
        }
        # An approval must fail if the proposal has changed since it was read. For the others, the UID is enough.
        approves = records.get(APPROVAL_ANNOTATION) is not None
        condition = {"resourceVersion": target.meta.resource_version} if approves else {"uid": target.meta.uid}
        patch = {"metadata": condition | {"annotations": annotations}}
        await self.session.backend.call("PATCH", self._path(target), patch, content_type=MERGE)


def guard_search(session: Session) -> ObjectSearch:
    return ObjectSearch(session, Selection(label=GUARD_LABEL, keeps=lambda item: not item.meta.deletion_timestamp))


def _called(word: str, resources: Iterable[Resource]) -> list[Resource]:
    return [resource for resource in resources if word in (resource.plural, resource.kind.lower(), *resource.aliases)]


def _impersonator(user: User) -> str:
    return user.impersonator.name if user.impersonator else ""


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _branch(
    planned: PlannedObject, verdicts: Mapping[PlannedObject, Verdict], seen: set[PlannedObject], depth: int
) -> Node:
    """The preview's tree for one object. Objects with a guard, a terminator or dependents get branches of their own."""
    node = Node("object", f"{planned} (already terminating)" if planned.terminating else str(planned))
    if verdict := verdicts.get(planned):
        outcome = "refuses" if verdict.code else "passes"
        node.children.append(Node("fail" if verdict.code else "ok", f"guard {planned.guard} {outcome}: {verdict.why}"))
    node.children += (Node("terminator", f"terminator {name} would run") for name in planned.terminators)
    by_kind: dict[str, list[PlannedObject]] = defaultdict(list)
    for taken in planned.takes if not planned.terminating else ():
        if taken not in seen:
            seen.add(taken)
            by_kind[taken.resource].append(taken)
    generated = 0
    for resource, group in by_kind.items():
        notable = [one for one in group if depth < 100 and (one.takes or one.terminators or one in verdicts)]
        plain = [one for one in group if not one.generated and one not in notable]
        generated += len(group) - len(notable) - len(plain)
        node.children += (_branch(one, verdicts, seen, depth + 1) for one in notable)
        node.children += (Node("object", str(one)) for one in plain[:_MAX_SHOWN])
        if len(plain) > _MAX_SHOWN:
            node.children.append(Node("count", f"{len(plain) - _MAX_SHOWN} more {resource}"))
    if generated:
        node.children.append(Node("count", f"{generated} generated defaults"))
    return node
