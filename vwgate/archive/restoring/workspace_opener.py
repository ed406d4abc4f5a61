"""Creating or finding the workspace that a restore fills."""

from functools import partial
from typing import NamedTuple

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.tenancy import RESTORED_ANNOTATION
from proxy.client.backend import Backend, BackendError
from proxy.client.retry import poll, with_retries
from vwgate.archive.kinds import Doc
from vwgate.archive.restoring.archived_workspace import NO_CLUSTER, archived_cluster
from vwgate.archive.restoring.field_managers import OWN_MANAGER, is_unfinished
from vwgate.archive.restoring.object_writes import ObjectWrites, read_or_none, write_once
from vwgate.archive.restoring.restore_run import RestoreRun, UnusableWorkspaceError
from vwgate.archive.restoring.rewriting import Draft, meta_of, text_at
from vwgate.archive.restoring.tenant_access import REQUIRED_GROUPS, creator_of, owner_annotation
from vwgate.archive.verification import VerifiedArchive


class OpenWorkspace(NamedTuple):
    path: str
    cluster: str = ""  # in a dry run, a new workspace has none
    is_new: bool = True
    is_restored: bool = True  # whether this or an earlier restore of the same cluster made it
    own: bytes = b""  # its Workspace, if that was looked at
    logical_cluster: bytes = NO_CLUSTER

    @property
    def creator(self) -> str:
        return creator_of(self.logical_cluster).username


async def find_workspace_at(
    run: RestoreRun, parent: str, path: str, source: str, *, existing: bool
) -> OpenWorkspace | None:
    """Waits until it can be used. Without a parent, `path` is root or another cluster's name."""
    target = kcp.tenancy_path(parent, "workspaces", path.rpartition(":")[2])
    try:
        raw = await read_or_none(run.backend, target) if parent else b""
    except BackendError as error:
        if error.code != 403 or not existing:  # a workspace's own admin may have no rights in the parent
            raise
        raw = b""
    if raw is None:
        return None
    if not raw:
        own = await with_retries(partial(run.backend.call, "GET", kcp.cluster_path(path)))
        cluster = text_at(own, "metadata", "annotations", kcp.CLUSTER_ANNOTATION)
        return OpenWorkspace(path, cluster, is_new=False, is_restored=False, logical_cluster=own)
    if (meta := meta_of(raw)).deletion_timestamp:
        raise UnusableWorkspaceError(f"{path} is being deleted; undelete it, wait until it is gone, or choose another")
    if "mount" in decode(raw)["spec"]:
        raise UnusableWorkspaceError(f"{path} is a mount; choose another path")
    is_restored = (meta.annotations or {}).get(RESTORED_ANNOTATION) == source
    return (await _when_ready(run, target, path))._replace(is_new=False, is_restored=is_restored)


async def is_earlier_restore(backend: Backend, found: OpenWorkspace, archive: VerifiedArchive) -> bool:
    """Anyone who may create a Workspace can give it the annotation, and would get the archive's Secrets."""
    if not found.is_restored or found.creator in ("", creator_of(archived_cluster(archive)).username):
        return found.is_restored
    review = kcp.review(found.cluster, "authentication.k8s.io", "SelfSubjectReview", {})
    me = await with_retries(partial(backend.call, "POST", *review))
    return found.creator == text_at(me, "status", "userInfo", "username")


async def create_workspace(
    run: RestoreRun, parent: str, path: str, wanted: Draft, archive: VerifiedArchive, *, is_top: bool
) -> OpenWorkspace:
    """From system:masters, kcp takes the owner and the required groups. From anyone else it ignores them."""
    old, source = archived_cluster(archive), archive.described.cluster
    annotations = {key: value for key, value in (wanted.meta.annotations or {}).items() if key != REQUIRED_GROUPS}
    annotations |= {key: value for key, value in (meta_of(old).annotations or {}).items() if key == REQUIRED_GROUPS}
    wanted.meta.annotations = annotations | owner_annotation(creator_of(old)) | {RESTORED_ANNOTATION: source}
    collection = f"{kcp.tenancy_path(parent, 'workspaces')}?fieldManager={OWN_MANAGER}" + "&dryRun=All" * run.dry_run
    target = kcp.tenancy_path(parent, "workspaces", wanted.meta.name)
    if is_top or not run.dry_run:  # a child's type may be one that a dry run has not created
        post = partial(run.backend.call, "POST", collection, wanted.body([]))
        # kcp refuses a child until its cache has the type that was restored a moment ago.
        _, created = await write_once(post, partial(read_or_none, run.backend, target), () if is_top else (403,))
        if not created:
            raise UnusableWorkspaceError(f"someone else has just created {path}; choose another path")
    if run.dry_run:
        return OpenWorkspace(path)
    made = await _when_ready(run, target, path)
    if (meta_of(made.own).annotations or {}).get(RESTORED_ANNOTATION) != source:
        raise UnusableWorkspaceError(f"someone else has just created {path}; choose another path")
    return made


async def finish_workspace(run: RestoreRun, parent: str, found: OpenWorkspace, wanted: Draft) -> None:
    """Gives the Workspace's labels and annotations back to their field managers."""
    if found.own and not run.dry_run and is_unfinished(meta_of(found.own).managed_fields or ()):
        target = kcp.tenancy_path(parent, "workspaces", wanted.meta.name)
        await ObjectWrites(run.backend, parent, run.timeout).set_managers(target, found.own, wanted.managers, {})


async def _when_ready(run: RestoreRun, target: str, path: str) -> OpenWorkspace:
    workspace = await poll(partial(run.backend.read, target), _is_ready, run.timeout)
    if not _is_ready(workspace):
        status = workspace.get("status", {})
        waits = ", ".join(status.get("initializers") or ["kcp"])
        raise UnusableWorkspaceError(
            f"{path} is in phase {status.get('phase')} after {run.timeout:g} s, and waits for {waits}; "
            "run this again when it is Ready, or with a longer --timeout"
        )
    cluster = workspace["spec"]["cluster"]
    own = await poll(partial(run.backend.call, "GET", kcp.cluster_path(cluster)), bool, run.timeout)
    await poll(partial(run.backend.read, f"{kcp.prefix_of(cluster)}/api/v1/namespaces?limit=1"), bool, run.timeout)
    return OpenWorkspace(path, cluster, own=msgspec.json.encode(workspace), logical_cluster=own)


def _is_ready(workspace: Doc) -> bool:
    return workspace.get("status", {}).get("phase") == "Ready" and bool(workspace["spec"].get("cluster"))
