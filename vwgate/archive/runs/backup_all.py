"""One run: an archive of each workspace that has changed, and then the catalogue."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec import DecodeError
from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.durations import now
from proxy.client.backend import BackendError
from proxy.client.retry import is_temporary, with_retries
from proxy.client.tasks import for_each, together
from routing.apierrors import StatusError, excerpt
from vwgate.archive import backup
from vwgate.archive.backup import BackupItem, BackupResult, Destination, NewArchive, Origin, SweptError
from vwgate.archive.fingerprint import digest
from vwgate.archive.place import Place
from vwgate.archive.progress import ProgressBar
from vwgate.archive.runs import placement
from vwgate.archive.runs.changes import ShardContent
from vwgate.archive.runs.shard_listing import ShardListing
from vwgate.archive.snapshot import StaleRevisionError
from vwgate.archive.store.catalog import complete_keys
from vwgate.archive.store.run_catalog import BackupRun, RunEntry, last_run, write_run
from vwgate.errors import UserError

_AT_ONCE = 6  # on each shard
_MAX_ERROR = 1000
_REREAD_SECONDS = 120.0  # kcp keeps a revision for five minutes or more, so before this an API has gone instead


def fingerprint_of(content: int, place: Place, recipients: Sequence[str]) -> str:
    """A new key needs new archives too. What the Workspace says comes last, since it is not always known."""
    labels, annotations = (sorted((pairs or {}).items()) for pairs in (place.labels, place.annotations))
    own = digest(content, sorted(recipients), place.path, place.deleted_at is None, place.legal_holds)
    return f"{own}." + ("" if place.labels is None else digest(labels, annotations, place.location))


class Runner:
    def __init__(
        self,
        listing: ShardListing,
        destination: Destination,
        progress: ProgressBar,
        report: Callable[[BackupItem], None],
    ) -> None:
        self._listing = listing
        self._destination = destination
        self._progress = progress
        self._report = report
        self._recipients = [*map(str, destination.recipients)]
        self._series, self._started_at = secrets.token_hex(8), now()
        self._last: dict[str, RunEntry] = {}  # with an archive only if the store still has it
        self._places: dict[str, Place] = {}
        self._entries: list[RunEntry] = []
        self._lost: dict[str, str] = {}  # why, for each shard that stopped answering during the run

    async def run(self, types: Sequence[str]) -> tuple[BackupRun, str]:
        """Returns the catalogue and its URL."""
        listing, folder = self._listing, self._destination.folder
        self._progress.begin("Listing the workspaces")
        if previous := await last_run(folder, types=types):
            stored = await complete_keys(folder)
            for entry in previous.workspaces:
                self._last[entry.cluster] = entry if entry.archive in stored else replace(entry, archive="")
        await listing.read()
        self._places = placement.place_clusters(listing.clusters, listing.workspaces, self._last)
        await self._check_types(types)
        covered = placement.covered(self._places, types, self._last)
        errors = [*listing.down.values()]
        if errors:
            self._report_unlisted(covered, types)
        by_shard: dict[str, list[Place]] = {}
        for name, place in covered.items():
            if not listing.clusters[name].deleted:
                by_shard.setdefault(listing.homes[name], []).append(place)
        self._progress.begin("Archiving", sum(map(len, by_shard.values())))
        await together(*(self._back_up_shard(shard, places) for shard, places in by_shard.items()))
        run = BackupRun(
            series=self._series,
            started_at=self._started_at,
            finished_at=now(),
            types=sorted({*types}),
            workspaces=sorted(self._entries, key=lambda entry: entry.path),
            errors=errors,
        )
        return run, await write_run(folder, run)

    async def _check_types(self, types: Sequence[str]) -> None:
        """With a typo, every run would succeed and cover nothing."""
        homes = {place.path: name for name, place in self._places.items()}
        used = {placement.with_path(place.type, self._places) for place in self._places.values()}
        for type_name in types if not self._listing.down else ():
            if (wanted := placement.with_path(type_name, self._places)) in used:
                continue
            home, _, name = wanted.rpartition(":")
            cluster = homes.get(home, "")
            path = kcp.tenancy_path(cluster, "workspacetypes", name)
            if not (cluster and name and await self._has(self._listing.homes[cluster], path)):
                raise UserError(f"there is no WorkspaceType {excerpt(type_name)}; give --type as in root:org:team")

    def _report_unlisted(self, covered: Mapping[str, Place], types: Sequence[str]) -> None:
        """A claim on a cluster that cannot be read proves nothing, so only those of the last run get an entry."""
        why = "; ".join(self._listing.down.values())
        for name, entry in self._last.items():
            if name not in self._places:
                self._fail(replace(entry, error=why[:_MAX_ERROR]))
        unlisted = {place.cluster: place for place in placement.unlisted(self._listing.workspaces, self._places)}
        for name, place in placement.covered(self._places | unlisted, types, self._last).items():
            if name not in covered and name not in self._last:
                self._report(BackupItem(place.shown, "", BackupResult.FAILED, error=why))

    async def _back_up_shard(self, shard: str, places: Sequence[Place]) -> None:
        lock, content, read_at = asyncio.Lock(), ShardContent(self._listing.shards[shard]), -_REREAD_SECONDS

        async def current_content() -> ShardContent:
            nonlocal content, read_at
            async with lock:
                if read_at < 0 or time.monotonic() - read_at > _REREAD_SECONDS:
                    content = ShardContent(self._listing.shards[shard])
                    await content.read([place.cluster for place in places])
                    read_at = time.monotonic()
            return content

        async def back_up(place: Place) -> None:
            await self._back_up(shard, place, content, current_content)
            self._progress.advance()

        await current_content()
        await for_each(places, back_up, _AT_ONCE)

    async def _back_up(
        self, shard: str, place: Place, content: ShardContent, renew: Callable[[], Awaitable[object]]
    ) -> None:
        last = self._last.get(place.cluster) or RunEntry(path=place.path, cluster=place.cluster)
        entry = replace(
            last,
            path=place.path,
            parent=place.parent,
            type=placement.with_path(place.type, self._places),
            deleted_at=place.deleted_at,
            legal_hold=bool(place.legal_holds),
            error="",
        )
        present = content.fingerprint(place.cluster)
        if last.archive and present and last.fingerprint.startswith(fingerprint_of(present, place, self._recipients)):
            self._entries.append(replace(entry, checked_at=self._started_at))
            url = self._destination.folder.url_of(last.archive)
            self._report(BackupItem(place.shown, place.cluster, BackupResult.UNCHANGED, url=url))
            return
        try:
            made = await self._archive(shard, place, content, renew)
        except (UserError, StatusError, DecodeError) as error:
            if isinstance(error, SweptError) or await self._is_gone(shard, place.cluster):
                self._report(BackupItem(place.shown, place.cluster, BackupResult.DELETED))
            else:
                self._fail(replace(entry, error=str(error)[:_MAX_ERROR]))
            return
        fingerprint = fingerprint_of(made.fingerprint, place, self._recipients)
        self._entries.append(
            replace(entry, archive=made.stored.key, fingerprint=fingerprint, checked_at=self._started_at)
        )
        self._report(BackupItem(place.shown, place.cluster, BackupResult.ARCHIVED, made.stored))

    async def _archive(
        self, shard: str, place: Place, content: ShardContent, renew: Callable[[], Awaitable[object]]
    ) -> NewArchive:
        if shard in self._lost:
            raise UserError(self._lost[shard])
        backend, prefix = self._listing.shards[shard]
        origin = Origin(
            backend=backend, prefix=prefix + kcp.prefix_of(place.cluster), place=place, series=self._series, in_run=True
        )
        if shortcut := content.shortcut(place.cluster):
            try:
                return await backup.archive_once(origin, self._destination, ProgressBar(), shortcut)
            except StaleRevisionError:
                await renew()
        return await backup.make_archive(origin, self._destination, ProgressBar())

    def _fail(self, entry: RunEntry) -> None:
        self._entries.append(entry)
        self._report(BackupItem(entry.path, entry.cluster, BackupResult.FAILED, error=entry.error))

    async def _is_gone(self, shard: str, cluster: str) -> bool:
        """Whether every shard says so. If its own does not answer, the rest of its workspaces need not each wait."""
        for name in sorted(self._listing.shards, key=lambda name: name != shard):
            try:
                if name in self._lost or await self._has(name, kcp.cluster_path(cluster)):
                    return False
            except StatusError as error:
                if name == shard and is_temporary(error) and not await self._answers(shard):
                    self._lost[shard] = f'shard "{shard}" stopped answering: {error}'
                return False
        return True

    async def _answers(self, shard: str) -> bool:
        """One cluster's 503, as during a move, says nothing about its shard."""
        backend, prefix = self._listing.shards[shard]
        with suppress(StatusError):
            return bool(await with_retries(partial(backend.call, "GET", f"{prefix}{kcp.ALL_CLUSTERS}?limit=1")))
        return False

    async def _has(self, shard: str, path: str) -> bool:
        backend, prefix = self._listing.shards[shard]
        try:
            return bool(await backend.call("GET", prefix + path))
        except BackendError as error:
            if not error.names(path.rpartition("/")[2]):
                raise
            return False
