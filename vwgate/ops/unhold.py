"""Removes all that the gateway has added to Workspaces and LogicalClusters, on every shard. It needs no gateway."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from authz.patches import MERGE
from authz.status_rule import OWN_CONDITIONS
from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.records import OWN_FINALIZERS, PARENT_LABEL, POLICY_LABEL
from proxy.api.tenancy import parse_workspace
from proxy.client.backend import Backend, BackendError
from proxy.client.backoff import Backoff
from proxy.client.metadata import read_if_present
from proxy.client.retry import is_conflict, with_retries
from proxy.client.shard_source import list_shards
from proxy.client.tasks import for_each
from proxy.deletion.policy.cluster_status import thawed_phase
from proxy.reports.observed_pair import ObservedPair, clipped, cluster_pair, joined
from routing.apierrors import StatusError
from vwgate.errors import UserError
from vwgate.ops.pause import stored_pause
from vwgate.ops.session import Session
from vwgate.ops.shard_scan import OWN_ANNOTATIONS, ShardScan
from vwgate.ops.unhold_plan import UnholdPlan, ancestors, obstacle, plan_unhold

_SETTLE_SECONDS = 2.0  # in which a running gateway would put a finalizer back
_ATTEMPTS = 10
_BACKOFF = Backoff(0.05, 0.5)
_AT_ONCE = 8


@dataclass(frozen=True)
class Unholding:
    scan: ShardScan
    paths: dict[str, str]
    plan: UnholdPlan


async def prepare(session: Session) -> Unholding:
    scan = ShardScan(session.backend)
    try:
        session.shards = await list_shards(session.root_shard, dict)
        await scan.read(session)
    except BackendError as error:
        if error.code == 403:
            raise UserError(
                "only system:masters may list all workspaces; use the gateway's own kubeconfig and context"
            ) from None
        raise
    if scan.unseen:
        raise UserError(f"a legal hold could be missed unless all shards can be read. Not seen: {scan.unseen[0]}")
    if (pause := await stored_pause(session)).paused:
        raise UserError(f"{pause}, and this would let them go on; while a gateway runs, first run vwgate resume")
    if await session.has_policies():
        kinds = "validatingadmissionpolicybindings,validatingadmissionpolicies"
        removal = session.lines.kubectl(kcp.ROOT, "delete", kinds, "-l", f"{POLICY_LABEL}=true")
        raise UserError(
            "the admission policies are installed, and would refuse to delete any Workspace that has no finalizer of "
            f"the gateway's; first remove them with: {removal}"
        )
    paths = {
        key: clipped(await scan.path_of(key))
        for key, pair in scan.pairs.items()
        if key in scan.marked or pair.is_unconfirmed
    }
    return Unholding(scan, paths, plan_unhold(scan.pairs, scan.marked, paths))


async def carry_out(session: Session, agreed: Unholding) -> tuple[UnholdPlan, dict[str, str]]:
    """What was done, and the paths. All is read again, since the user may have taken long to agree."""
    job = await prepare(session)
    pairs, left = job.scan.pairs, dict(job.plan.left)
    freed: set[str] = set()

    async def free(key: str) -> None:
        if failure := await _free_or_explain(job, agreed.plan, key):
            left[key] = failure
            for above in job.scan.marked.intersection(ancestors(pairs, key)):
                left.setdefault(above, f"{job.paths[key]}, below it, could not be freed")
        else:
            freed.add(key)

    for level in job.plan.levels:
        await for_each([key for key in level if key not in left], free, _AT_ONCE)

    await asyncio.sleep(_SETTLE_SECONDS)
    after = (await prepare(session)).scan.pairs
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
    try:
        attempt = partial(_free, job.scan, job.scan.pairs[key])
        return await with_retries(attempt, is_conflict, attempts=_ATTEMPTS, backoff=_BACKOFF)
    except StatusError as error:
        if is_conflict(error):
            return "it keeps changing; stop all gateways, or restart them with --no-holds, and run this again"
        return f"kcp refused: {clipped(error.message)}"


async def _free(scan: ShardScan, listed: ObservedPair) -> str:
    """kcp cannot delete a frozen cluster, and a gateway would adopt a copy that outlived the Workspace's record."""
    parent, name = listed.place
    raw = (
        await read_if_present(scan.reach(listed.key), kcp.cluster_path(listed.key), "cluster")
        if listed.cluster
        else None
    )
    pair = replace(cluster_pair(raw), workspace_seen=True) if raw else ObservedPair(sought=listed.key)
    if parent:
        stored = await read_if_present(scan.reach(parent), kcp.tenancy_path(parent, "workspaces", name), name)
        found, known = parse_workspace(stored) if stored else None, listed.workspace
        if found and known and (found.claim, found.choice) != (known.claim, known.choice) and found.uid == known.uid:
            return "it has come to name another cluster meanwhile; run this again"
        if found and found.key == listed.key:
            pair = joined(found, pair)
    if why := obstacle(pair):
        return f"it {why}"
    if pair.is_deleted and not listed.is_deleted:
        return "it has been deleted meanwhile; run this again"
    if raw:
        await _free_cluster(scan.reach(listed.key), pair, raw)
    if workspace := pair.workspace:
        finalizers = [one for one in workspace.finalizers if one not in OWN_FINALIZERS]
        change = {"finalizers": finalizers, "annotations": dict.fromkeys(OWN_ANNOTATIONS)}
        await _patch(scan.reach(parent), workspace.path, workspace.version, change)
    return ""


async def _free_cluster(backend: Backend, pair: ObservedPair, raw: bytes) -> None:
    cluster, path = pair.cluster, kcp.cluster_path(pair.key)
    assert cluster is not None
    froze = next((record for record in (pair.record, cluster.record) if record and record.frozen), None)
    phase, version = thawed_phase(msgspec.structs.replace(cluster, record=froze)), cluster.version
    if cluster.conditions or phase != cluster.phase:
        stored = decode(prune(raw))["status"].get("conditions") or ()
        others = [condition for condition in stored if condition.get("type") not in OWN_CONDITIONS]
        status = {"phase": phase or None, "conditions": others or None}
        version = await _patch(backend, f"{path}/status", version, {}, status=status)
    removal = {"annotations": dict.fromkeys(OWN_ANNOTATIONS), "labels": {PARENT_LABEL: None}}
    if pair.is_forced_away:  # kcp never deletes it. Until this has worked, its record must stay to show that
        await backend.call("DELETE", path, {"preconditions": {"resourceVersion": str(version)}})
    try:
        await _patch(backend, path, None if pair.is_forced_away else version, removal)
    except BackendError as error:
        if not error.names("cluster"):
            raise


async def _patch(backend: Backend, path: str, version: int | None, metadata: dict[str, Any], **fields: object) -> int:
    precondition = {} if version is None else {"resourceVersion": str(version)}
    raw = await backend.call("PATCH", path, {"metadata": metadata | precondition, **fields}, content_type=MERGE)
    return decode(raw, kcp.Object).metadata.version
