"""The part of `doctor` that is about holds: the policies, the gateway's watches, and what upsets them."""

import json
from collections.abc import AsyncIterator, Iterator

from proxy.api import kcp
from proxy.api.records import RECORD_ANNOTATION
from proxy.api.summary import names
from proxy.api.tenancy import HOLD_ANNOTATION, INCLUDE_CHILDREN_ANNOTATION, STAGE_ANNOTATION, WorkspaceType
from proxy.client.backend import BackendError
from proxy.client.refusals import ignoring
from proxy.reports.observed_pair import clipped
from proxy.reports.overview import Overview
from routing.apierrors import StatusError
from vwgate.endpoint import Doc
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.doctor.finding import Finding
from vwgate.ops.pause import current_pause
from vwgate.ops.policies import documents, is_within, path_of
from vwgate.ops.session import Session
from vwgate.ops.status import all_waiting


async def check_holds(session: Session) -> AsyncIterator[Finding]:
    yield await _policies(session)
    if (pause := await current_pause(session)).paused:
        yield Finding("pause", "warn", str(pause), pause.remedy)
    if session.is_gateway:
        yield await _watches(session)
    try:
        overview = await all_waiting(session)
    except StatusError as error:
        yield Finding("clusters", "unseen", error.message)
        return
    if overview is None:
        yield Finding("clusters", "unseen", 'this user may not "inspect" all workspaces, to find inactive ones')
        return
    for finding in overview_findings(overview, session.lines):
        yield finding


async def _policies(session: Session) -> Finding:
    remedy = f"vwgate policies | {session.lines.kubectl(kcp.ROOT, 'apply', '-f', '-')}"
    try:
        if not await session.has_policies():
            detail = (
                "the admission policies are not installed, so a workspace that is created and deleted while no gateway "
                "runs loses its content, and whoever may edit a Workspace at kcp can end its hold"
            )
            return Finding("policies", "warn", detail, remedy)
        stale = [
            f"{shipped['kind']} {shipped['metadata']['name']}"
            for shipped in documents()
            if not is_within(shipped["spec"], await _installed_spec(session, shipped))
        ]
    except BackendError as error:
        return Finding(
            "policies", "unseen", f"whether this release's admission policies are installed: {error.message}"
        )
    if stale:
        return Finding(
            "policies", "warn", f"missing, or older than this release's, or edited: {', '.join(stale)}", remedy
        )
    return Finding("policies", "ok", "this release's admission policies are installed")


async def _installed_spec(session: Session, shipped: Doc) -> object:
    with ignoring(404):
        return (await session.backend.read(path_of(shipped))).get("spec")
    return None


async def _watches(session: Session) -> Finding:
    try:
        await session.backend.call("GET", "/healthz/holds")
    except BackendError as error:
        if not error.is_temporary:  # an earlier release passes the request to kcp
            return Finding("holds", "unseen", "this gateway does not serve /healthz/holds")
        remedy = "mend any shard or inactive cluster that is named here; the gateway's log has each watch's error"
        return Finding("holds", "fail", "/healthz/holds fails: a watch that holds depend on is not current", remedy)
    return Finding("holds", "ok", "/healthz/holds passes: all watches that holds depend on are current")


def overview_findings(overview: Overview, lines: CommandLines) -> Iterator[Finding]:
    for one in overview.inactive:
        removal = f"del(.metadata.annotations{json.dumps(kcp.INACTIVE_ANNOTATIONS)})"
        yield Finding(
            "clusters",
            "fail",
            f"{clipped(one.path)} ({one.cluster}) is marked inactive, so kcp refuses lists and watches across all "
            f'workspaces of shard "{one.shard or kcp.ROOT}", except of LogicalClusters. The gateway must poll there, '
            "so holds are slow, and other controllers that watch the shard stall",
            lines.raw_edit(one.cluster, kcp.cluster_path(one.cluster), removal),
        )
    for one in overview.unreadable:
        yield Finding(
            "records",
            "fail",
            f"{clipped(one.path)} ({one.cluster}) keeps its hold, and its deletion cannot go on: {one.cause}",
            f"if a later release wrote it, run that release; otherwise, as system:masters, remove {RECORD_ANNOTATION} "
            "from the Workspace, and the gateway restores it from the signed copy",
        )
    if postponed := [row for row in overview.items if row.postponed]:
        yield Finding(
            "retention",
            "warn",
            f"the retention of {clipped(names([row.path for row in postponed]))} ended while no gateway watched, and "
            f"was postponed; the first of the new ends is at {min(row.retained_until for row in postponed)}",
            "before then, undelete each that should live, as one that was undeleted before a restore of etcd",
        )
    for one in overview.unconfirmed:
        detail, _, remedy = one.cause.rpartition("; ")
        yield Finding("owners", "fail", f"{clipped(one.path)} is unconfirmed: {detail}", remedy)
    yield from (Finding("clusters", "unseen", text) for text in overview.unseen)
    if not (overview.inactive or overview.unreadable or overview.unseen):
        yield Finding("clusters", "ok", "none is inactive, and all of the gateway's records can be read")


def annotation_findings(known: WorkspaceType, annotations: dict[str, str]) -> Iterator[Finding]:
    harmless = tuple(
        f"WorkspaceType {known.entry} has {key}:" for key in (HOLD_ANNOTATION, INCLUDE_CHILDREN_ANNOTATION)
    )
    for problem in known.problems():
        detail, _, remedy = problem.rpartition("; ")
        if problem.endswith("no effect"):  # an unknown annotation that is like no known one
            detail, remedy = problem, "remove it"
        works = problem.startswith(harmless)  # as its author most likely meant
        yield Finding("types", "warn" if works else "fail", detail, remedy, must_mend=works)
    for key in (STAGE_ANNOTATION, INCLUDE_CHILDREN_ANNOTATION):
        if not known.holds and annotations.get(key, "false") != "false":
            detail = f"WorkspaceType {known.entry} has {key}, which has no effect on a type that does not hold"
            yield Finding("types", "warn", detail, f'add {HOLD_ANNOTATION}: "true", or remove {key}')
