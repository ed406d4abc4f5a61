"""`archives prune` and `archives erase`. Like a sweep they cannot be undone, so both ask the gateway first."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import now
from proxy.client.backend import BackendError
from proxy.client.refusals import ignoring
from routing.apierrors import StatusError
from routing.operations import Operation
from vwgate.archive import layout
from vwgate.archive.layout import MANIFEST_SUFFIX
from vwgate.archive.progress import terminal_progress
from vwgate.archive.store import keeping
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.hold_reach import HoldReach, covered, lost_holds
from vwgate.archive.store.search import described, matching
from vwgate.archive.store.store_listing import StoreListing, list_store, read_history
from vwgate.archive.store.sweeper import Doomed, Sweeper
from vwgate.errors import UserError
from vwgate.ops.bin_requests import legal_holds
from vwgate.ops.pause import PauseState
from vwgate.ops.session import Session


@dataclass(frozen=True)
class StoreSweep:
    session: Session
    folder: Folder
    dry_run: bool
    confirm: Callable[[str], None]  # raises unless the user agrees
    warn: Callable[[str], None]

    async def prune(self, rules: keeping.KeepRules) -> Sweeper:
        holds = await self._holds()
        history = await read_history(self.folder)  # first, so that the archives of a run that ends now count as new
        listing = await list_store(self.folder)
        archives, paths = listing.archives, listing.paths
        gone = {} if rules.deleted is None else keeping.expired(archives, history, now() - rules.deleted)
        gone = await self._truly_gone(gone)
        spared = self._spared(listing, holds, lost_holds(listing, history))
        pinned = {one.key for one in archives if one.manifest.cluster in spared}
        kept = keeping.keep(archives, history, rules, gone, pinned)

        runs = [(run.key, "", "") for run in history.runs if run.key not in kept]
        doomed = [(key, paths.get(m.cluster, m.path), m.cluster) for _, key, m in archives if key not in kept]
        rest = [(key, paths.get(c, ""), c) for c, key in keeping.unfinished(listing, now()) if c not in spared]
        if (total := len(runs) + len(doomed) + len(rest)) and not self.dry_run:
            self.confirm(
                f"Delete {len(doomed):,} of {len(archives):,} archives, {len(runs):,} of {len(history.runs):,} runs "
                f"and {len(rest):,} unfinished files from {self.folder.url}? --dry-run lists them."
            )
        with terminal_progress() as progress:
            progress.begin("Deleting", total)
            sweeper = Sweeper(self.folder, self.dry_run, partial(self._require_no_new, holds), progress)
            # What needs others goes first. So all that is left still restores, if this is killed or refused.
            for stage in (runs, *_by_depth(doomed)):
                if refused := await sweeper.delete([o for o in stage if o[0] not in kept], manifests=stage is not runs):
                    kept = keeping.keep(archives, history, rules, gone, pinned := pinned | refused)
            await sweeper.delete(rest)
            emptied = gone.keys() - {key.partition("/")[0] for key in (*kept, *listing.damaged)}
            await self._forget_paths(listing, emptied, sweeper)
        return sweeper

    def _spared(self, listing: StoreListing, holds: list[HoldReach], lost: list[HoldReach]) -> set[str]:
        """The clusters of which `prune` deletes nothing."""
        # Every hold is below root, and each archive of root needs one of every tenant.
        held = covered(listing, [*holds, *lost]).keys() - {kcp.ROOT}
        if held := held & listing.files.keys():
            self.warn(f"Workspaces whose archives all stay under a legal hold: {len(held):,}")
        for hold in lost:
            self.warn(
                f"{hold.path} was under a legal hold when a run last found it, so only erase deletes its archives."
            )
        if unplaced := listing.files.keys() - listing.paths.keys() - held if holds or lost else set():
            self.warn(f"Workspaces that a legal hold may cover, since their path is unconfirmed: {len(unplaced):,}")
        if listing.copies:
            self.warn(f"Left alone, since vwgate did not put them there: {listing.copies[0].url} and the like.")
        for problem in listing.damaged.values():
            self.warn(f"Warning: {problem}. Until it is removed, all archives of its workspace and children stay.")
        return held | unplaced | keeping.in_doubt(listing)

    async def _truly_gone(self, gone: dict[str, datetime]) -> dict[str, datetime]:
        """A run also misses a workspace whose cluster has stopped naming it as the owner."""
        found = {}
        for cluster, since in gone.items():
            if (exists := await self._exists(cluster)) is None:
                raise UserError(
                    "--keep-deleted asks the gateway whether a workspace still exists; "
                    'in root, grant verb "inspect" on workspaces.tenancy.kcp.io'
                )
            if not exists:
                found[cluster] = since
        return found

    async def erase(self, workspace: str) -> Sweeper:
        holds, listing = await self._holds(), await list_store(self.folder)
        own, unconfirmed = matching(listing.archives, listing.paths, workspace, below=True)
        _require_one_tenant(listing, workspace)
        past = {cluster: await self._past_keys(cluster) for cluster in own | unconfirmed}
        keys = {cluster: {*listing.files.get(cluster, ()), *past[cluster]} for cluster in sorted(past)}
        # An erase that was killed may have left only a manifest, which holds nothing that could be lost.
        own |= {c for c in keys.keys() & listing.paths.keys() if all(k.endswith(MANIFEST_SUFFIX) for k in keys[c])}
        foreign = {one.key + suffix for one in listing.copies for suffix in ("", MANIFEST_SUFFIX)}
        held = covered(listing, holds)
        paths = {one.manifest.cluster: one.manifest.path for one in listing.archives} | listing.paths
        whole = {one.key for one in listing.archives}

        doomed, rest, left = list[Doomed](), list[Doomed](), list[tuple[str, str, str, str]]()
        for cluster, some in keys.items():
            for key in sorted(some - foreign):
                if key not in whole and key.removesuffix(MANIFEST_SUFFIX) in whole:
                    continue
                one = (key, paths.get(cluster, ""), cluster)
                if cluster not in own:
                    left.append((*one, f"it may be another tenant's; if it is not, erase --workspace {cluster}"))
                elif cluster in held:
                    left.append((*one, f"the legal hold on {held[cluster]} covers it"))
                else:
                    (doomed if key in whole else rest).append(one)
        copies = (one for one in listing.copies if one.manifest.cluster in own)
        left += ((key, m.path, m.cluster, "vwgate did not put it there; remove it yourself") for _, key, m in copies)
        erased = {cluster for cluster in own - held.keys() if cluster in listing.paths and cluster != kcp.ROOT}
        if not (doomed or rest or left or erased):
            raise UserError(f"{self.folder.url} has no archive of {workspace}; `vwgate archives list` shows all")

        await self._warn_of_more(listing, workspace, own)
        if (doomed or rest) and not self.dry_run:
            count = len({cluster for _, _, cluster in (*doomed, *rest)})
            self.confirm(
                f"Delete {len(doomed):,} archives of {count:,} workspaces, at and below "
                f"{listing.paths.get(workspace, workspace)}, from {self.folder.url}? This cannot be undone."
            )
        with terminal_progress() as progress:
            progress.begin("Deleting", len(doomed) + len(rest))
            sweeper = Sweeper(self.folder, self.dry_run, partial(self._require_no_new, holds), progress)
            for one_left in left:
                sweeper.leave(*one_left)
            await sweeper.delete(rest)
            # A child is found through its parent's archives, so those go last, in case this is killed.
            for stage in reversed(_by_depth(doomed)):
                await sweeper.delete(stage, manifests=True)
            await self._forget_paths(listing, erased, sweeper)
        return sweeper

    async def _past_keys(self, cluster: str) -> set[str]:
        return {key for key in await self.folder.past_keys(cluster) if layout.written_for(key) == cluster}

    async def _warn_of_more(self, listing: StoreListing, workspace: str, own: set[str]) -> None:
        if (exists := await self._exists(workspace)) is not False:
            state = "still exists" if exists else 'may still exist (to tell, this user needs verb "inspect")'
            self.warn(f"Warning: {workspace} {state}, so the next run or the archiver will archive it again.")
        links = {(one.cluster, one.restored_from) for _, _, one in listing.archives if one.restored_from}
        for copy, source in sorted(links):
            if (copy in own) != (source in own) and source in listing.files:
                other = source if copy in own else copy
                self.warn(f"Warning: {copy} was restored from {source}. To erase both, also erase --workspace {other}.")

    async def _forget_paths(self, listing: StoreListing, clusters: set[str], sweeper: Sweeper) -> None:
        """The file that gives a cluster's path stays for as long as anything else of it does. Children go first."""
        emptied = clusters - {one.cluster for one in sweeper.left}
        for cluster in sorted(emptied, key=lambda cluster: listing.paths.get(cluster, ""), reverse=True):
            if not self.dry_run and (key := layout.path_file(cluster, listing.paths.get(cluster, ""))):
                try:
                    await self.folder.delete(key)
                except UserError as error:
                    sweeper.leave(key, listing.paths[cluster], cluster, str(error))

    async def _holds(self) -> list[HoldReach]:
        try:
            holds, pause = await legal_holds(self.session), PauseState()
            with ignoring(404):  # an earlier release has no pause
                gateway = await self.session.require_gateway()
                pause = decode(await gateway.call("GET", Operation.GET_PAUSE.target()), PauseState)
        except (StatusError, UserError) as error:
            raise UserError(f"nothing is deleted without the gateway's list of legal holds: {error}") from None
        if pause.paused and not self.dry_run:
            raise UserError(f"{pause}; {pause.remedy}")
        return [HoldReach(hold.path, [hold.cluster, *hold.covers], hold.ancestors) for hold in holds]

    async def _require_no_new(self, known: list[HoldReach]) -> None:
        clusters = {hold.covers[0] for hold in known}
        for hold in await self._holds():
            if hold.covers[0] not in clusters:
                raise UserError(f"a legal hold was set on {hold.path} a moment ago, so this stopped; run it again")

    async def _exists(self, workspace: str) -> bool | None:
        """None if this user may not ask."""
        try:
            return True if await self.session.inspect(Operation.WHY, workspace) else None
        except BackendError as error:
            if error.code != 404:
                raise
        return False


def _require_one_tenant(listing: StoreListing, path: str) -> None:
    """A path may have gone to another customer, who can write vwgate/restored-from too."""
    there = [one for one in listing.archives if listing.paths.get(one.manifest.cluster) == path]
    if len({one.manifest.cluster for one in there}) > 1:
        raise UserError(
            f"several clusters have had the path {path}: {described(there)}; "
            "give --workspace the name of the cluster that you mean"
        )


def _by_depth(doomed: Iterable[Doomed]) -> list[list[Doomed]]:
    stages: dict[int, list[Doomed]] = {}
    for one in doomed:
        stages.setdefault(one[1].count(":"), []).append(one)
    return [stages[depth] for depth in sorted(stages)]
