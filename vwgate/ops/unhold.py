"""Removes all that the gateway has added to Workspaces and LogicalClusters, on every shard. It needs no gateway."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from authz.patches import MERGE
from authz.status_rule import OWN_CONDITIONS
from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.records import OWN_FINALIZERS, PARENT_LABEL, POLICY_LABEL
from proxy.api.tenancy import parse_workspace
from proxy.client.backend import Backend, BackendError
from proxy.client.subject import Subject, clipped, cluster_subject
from proxy.deletion.policy import thawed_phase
from routing.apierrors import StatusError
from vwgate.errors import UserError
from vwgate.ops.session import Session
from vwgate.ops.shard_scan import OWN_ANNOTATIONS, ShardScan
from vwgate.ops.unhold_plan import UnholdPlan, ancestors, obstacle, plan_unhold

_SETTLE_SECONDS = 2.0  # in which a running gateway would put a finalizer back
_ATTEMPTS = 10
_BATCH = 8


@dataclass(frozen=True)
class Unholding:
    scan: ShardScan
    paths: dict[str, str]
    plan: UnholdPlan


async def prepare(session: Session) -> Unholding:
    scan = ShardScan(session.backend)
    try:
        await scan.read(session)
    except BackendError as error:
        if error.code == 403:
            raise UserError(
                "only system:masters may list all workspaces; use the gateway's own kubeconfig and context"
            ) from None
        raise
    if scan.unseen:
        raise UserError(f"a legal hold could be missed unless all shards can be read. Not seen: {scan.unseen[0]}")
    if await session.has_policies():
        kinds = "validatingadmissionpolicybindings,validatingadmissionpolicies"
        removal = session.lines.kubectl(kcp.ROOT, "delete", kinds, "-l", f"{POLICY_LABEL}=true")
        raise UserError(
            "the admission policies are installed, and would refuse to delete any Workspace that has no finalizer of "
            f"the gateway's; first remove them with: {removal}"
        )
    paths = {key: clipped(await scan.path_of(key)) for key in scan.marked}
    return Unholding(scan, paths, plan_unhold(scan.subjects, scan.marked, paths))


async def carry_out(session: Session, agreed: Unholding) -> tuple[UnholdPlan, dict[str, str]]:
    """What was done, and the paths. All is read again, since the user may have taken long to agree."""
    job = await prepare(session)
    subjects, left = job.scan.subjects, dict(job.plan.left)
    freed: set[str] = set()
    for level in job.plan.levels:
        for start in range(0, len(level), _BATCH):
            batch = [key for key in level[start : start + _BATCH] if key not in left]
            failures = await asyncio.gather(*(_free_or_explain(job, agreed.plan, key) for key in batch))
            for key, failure in zip(batch, failures, strict=True):
                if not failure:
                    freed.add(key)
                    continue
                left[key] = failure
                for above in job.scan.marked.intersection(ancestors(subjects, key)):
                    left.setdefault(above, f"{job.paths[key]}, below it, could not be freed")

    await asyncio.sleep(_SETTLE_SECONDS)
    after = (await prepare(session)).scan.subjects
    if back := [key for key in freed if key in after and (w := after[key].workspace) and w.has_own_finalizer]:
        raise UserError(
            f"a running gateway has put the finalizer back on {len(back)} workspaces; stop it, or restart it with "
            "--no-holds, and run this again"
        )
    return UnholdPlan([sorted(freed)], job.plan.doomed & freed, left), job.paths


async def _free_or_explain(job: Unholding, agreed: UnholdPlan, key: str) -> str:
    """Why it could not be freed, if it could not."""
    if key in job.plan.doomed and key not in agreed.doomed:
        return "it has been deleted meanwhile; run this again"
    for _ in range(_ATTEMPTS):
        try:
            return await _free(job.scan, job.scan.subjects[key])
        except StatusError as error:
            if error.code not in (404, 409):  # after those two, read it again
                return f"kcp refused: {clipped(error.message)}"
            await asyncio.sleep(0.05)
    return "it keeps changing; stop all gateways, or restart them with --no-holds, and run this again"


async def _free(scan: ShardScan, listed: Subject) -> str:
    """kcp cannot delete a frozen cluster, and a gateway would adopt a copy that outlived the Workspace's record."""
    parent, name = listed.place
    raw = await _get(scan.reach(listed.key), kcp.cluster_path(listed.key)) if listed.cluster else None
    subject = replace(cluster_subject(raw), workspace_seen=True) if raw else Subject(listed.key)
    if parent:
        stored = await _get(scan.reach(parent), kcp.tenancy_path(parent, "workspaces", name))
        if stored and parse_workspace(stored).key == listed.key:
            subject = replace(subject, workspace=parse_workspace(stored))
    if why := obstacle(subject):
        return f"it {why}"
    if subject.is_deleted and not listed.is_deleted:
        return "it has been deleted meanwhile; run this again"
    if raw:
        await _free_cluster(scan.reach(listed.key), subject, raw)
    if workspace := subject.workspace:
        finalizers = [one for one in workspace.finalizers if one not in OWN_FINALIZERS]
        change = {"finalizers": finalizers, "annotations": dict.fromkeys(OWN_ANNOTATIONS)}
        await _patch(scan.reach(parent), workspace.path, workspace.version, change)
    return ""


async def _free_cluster(backend: Backend, subject: Subject, raw: bytes) -> None:
    cluster, path = subject.cluster, kcp.cluster_path(subject.key)
    assert cluster is not None
    froze = next((record for record in (subject.record, cluster.record) if record and record.frozen), None)
    phase, version = thawed_phase(msgspec.structs.replace(cluster, record=froze)), cluster.version
    if cluster.conditions or phase != cluster.phase:
        stored = decode(prune(raw))["status"].get("conditions") or ()
        others = [condition for condition in stored if condition.get("type") not in OWN_CONDITIONS]
        status = {"phase": phase or None, "conditions": others or None}
        version = await _patch(backend, f"{path}/status", version, {}, status=status)
    removal = {"annotations": dict.fromkeys(OWN_ANNOTATIONS), "labels": {PARENT_LABEL: None}}
    if subject.is_forced_away:  # kcp never deletes it. Until this has worked, its record must stay to show that
        await backend.call("DELETE", path, {"preconditions": {"resourceVersion": str(version)}})
    try:
        await _patch(backend, path, None if subject.is_forced_away else version, removal)
    except BackendError as error:
        if not error.names("cluster"):
            raise


async def _get(backend: Backend, path: str) -> bytes | None:
    try:
        return await backend.call("GET", path)
    except BackendError as error:
        if error.names(path.rpartition("/")[2]):
            return None
        raise


async def _patch(backend: Backend, path: str, version: int | None, metadata: dict[str, Any], **fields: object) -> int:
    precondition = {} if version is None else {"resourceVersion": str(version)}
    raw = await backend.call("PATCH", path, {"metadata": metadata | precondition, **fields}, content_type=MERGE)
    return decode(raw, kcp.Object).metadata.version
