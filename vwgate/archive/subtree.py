"""`vwgate backup WORKSPACE`: one workspace, and those below it, with the rights of any user."""

import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.logicalcluster import parse_cluster
from proxy.api.tenancy import parse_workspace
from proxy.api.walk import Frontier
from proxy.client.backend import Backend, BackendError
from proxy.client.retry import with_retries
from proxy.reports.directory import Directory
from proxy.reports.observed_pair import consent
from routing.apierrors import StatusError
from vwgate.archive.backup import BackupItem, BackupResult, Destination, Origin, SweptError, make_archive
from vwgate.archive.place import Place, by_its_own_word, of_workspace
from vwgate.archive.progress import ProgressBar
from vwgate.errors import UserError


class _DeletedError(UserError):
    """The Workspace is deleted, and its cluster is closed to this user, or gone."""


async def back_up(
    backend: Backend, workspace: str, destination: Destination, progress: ProgressBar, *, recursive: bool
) -> AsyncIterator[BackupItem]:
    """A child that fails does not stop the others."""
    series, top = secrets.token_hex(8), await _find_top(backend, workspace)
    places = Frontier([top], lambda place: place.cluster)
    for place in places:
        origin = Origin(backend=backend, prefix=kcp.prefix_of(place.cluster), place=place, series=series)
        try:
            made = await make_archive(origin, destination, progress)
        except (UserError, StatusError) as error:
            if place is top:
                raise
            yield _left_out(place.shown, place.cluster, error)
            children = {}
            with suppress(StatusError):
                children = {one.name: one.leads_to for one in await Directory(backend).workspaces(place.cluster)}
        else:
            yield BackupItem(place.shown, place.cluster, BackupResult.ARCHIVED, made.stored)
            children = made.children
        for name in sorted(filter(children.get, children)) if recursive else ():
            try:
                places.extend([await _child(backend, place, name)])
            except (UserError, StatusError) as error:
                yield _left_out(f"{place.shown}:{name}", "", error)


def _left_out(path: str, cluster: str, error: Exception) -> BackupItem:
    if isinstance(error, _DeletedError | SweptError):
        return BackupItem(path, cluster, BackupResult.DELETED)
    return BackupItem(path, cluster, BackupResult.FAILED, error=str(error))


async def _find_top(backend: Backend, workspace: str) -> Place:
    """Its path is confirmed if this user may read each Workspace from root down to it."""
    try:
        raw = await with_retries(partial(backend.call, "GET", kcp.cluster_path(workspace)))
    except BackendError as error:
        if error.code not in (403, 404):
            raise
        raise UserError(
            f"cannot read workspace {workspace} ({error}); check its path, "
            "and that you may get and list everything in it"
        ) from None
    own, directory = by_its_own_word(decode(raw)), Directory(backend)
    path = workspace if workspace.startswith(f"{kcp.ROOT}:") else await directory.path_of(own.cluster)
    names = path.split(":")
    for start in range(1, len(names)):  # a tenant may see the nearest Workspaces, and not those in root
        with suppress(UserError, BackendError):
            above = await with_retries(partial(backend.read, kcp.cluster_path(":".join(names[:start]))))
            place = by_its_own_word(above)
            for name in names[start:]:
                place = await _child(backend, place, name)
            if place.cluster == own.cluster:
                return place
    return own


async def _child(backend: Backend, parent: Place, name: str) -> Place:
    workspace = None
    try:
        raw = await with_retries(partial(backend.call, "GET", kcp.tenancy_path(parent.cluster, "workspaces", name)))
        if not (workspace := parse_workspace(raw)).leads_to:
            raise UserError("its Workspace has no cluster")
        cluster = await with_retries(partial(backend.call, "GET", kcp.cluster_path(workspace.leads_to)))
    except BackendError as error:
        if (workspace.deleted and error.code in (403, 404)) if workspace else error.names(name):
            raise _DeletedError from None
        raise
    if not any(consent(workspace, parse_cluster(cluster, None))):
        raise UserError(f"its Workspace names the cluster {workspace.claim}, which belongs to another Workspace")
    place = of_workspace(workspace, raw)  # no signature can be checked here, so only kcp says whether it is deleted
    return parent.below(name, replace(place.with_record(workspace.record), deleted_at=place.deleted_at))
