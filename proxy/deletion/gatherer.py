"""Puts the facts about one workspace together: from the cache, and from kcp for the evidence that is asked for."""

import asyncio
from collections.abc import Iterable
from datetime import timedelta

from proxy.api import kcp
from proxy.api.ownership import WorkspacePair
from proxy.api.records import Record, State, TypeReference
from proxy.api.tenancy import MAX_ENTRIES, WorkspaceInfo
from proxy.api.walk import Frontier
from proxy.cache.lookup import indexed
from proxy.deletion.environment import Environment
from proxy.deletion.evidence import LiveReader, LocatedPair, TypeReader, cached_objects
from proxy.deletion.policy.facts import (
    ChildFacts,
    Descendant,
    Evidence,
    Facts,
    Lineage,
    Presence,
    TypeFacts,
    terminators_of,
)
from proxy.deletion.policy.manifests import manifest_of
from routing.apierrors import unavailable
from routing.route import is_cluster

_TYPES_PER_TURN = 128  # of the event loop


class _Relative(WorkspacePair):
    @property
    def record(self) -> Record | None:
        """That of an unconfirmed Workspace may be true, and can only make the workspaces above it wait."""
        return super().record or (self.workspace.unsigned if self.workspace else None)

    @property
    def living(self) -> bool:
        """One that is being undeleted counts, and so does one whose Workspace has only just gone."""
        state = self.record.state if self.record else None
        return state is State.UNDELETING or (not self.workspace.deleted if self.workspace else state is State.LIVING)

    def lived_at(self, moment: str) -> bool:
        """Timestamps in Kubernetes' form sort as text. An empty one stands for now."""
        return self.living or bool(moment and self.workspace and self.workspace.deleted > moment)


class Gatherer:
    """It reads each piece of evidence once, so it must be used only for a moment."""

    def __init__(self, environment: Environment, evidence: Evidence = Evidence.NONE) -> None:
        self.evidence = evidence
        self._environment = environment
        self._lookup = environment.lookup
        self._live = LiveReader(environment.lookup)
        self._type_reader = TypeReader()
        self._types: dict[str, TypeFacts] = {}
        self._lineages: dict[tuple[TypeReference, ...], Lineage] = {}
        self._children: dict[str, list[_Relative]] = {}
        self._ancestors: list[WorkspacePair] | None = None
        self._paused: bool | None = None

    async def facts(self, objects: LocatedPair, *, with_descendants: bool = False) -> Facts:
        workspace, cluster, record = objects.workspace, objects.cluster, objects.record
        environment, fixed = self._environment, record is not None and record.state is not State.LIVING
        children, descendants = [], []
        if cluster and not cluster.deleted and (workspace or record):
            children = await self._children_of(cluster.name, record, read=True)
            if with_descendants or not workspace or workspace.deleted:
                deleted = workspace.deleted if workspace else ""
                descendants = await self._descendants(children, deleted, with_retention=not fixed)
        recorded = (*record.retention, *record.inherited_by_children) if record else ()
        for entry in (*terminators_of(workspace, cluster), *recorded):
            await self._type(entry)
        lineage = await self._lineage([objects])

        if self._ancestors is None:  # late, since a legal hold on one of them is among the most urgent of these facts
            self._ancestors = await self._ancestors_of(objects.parent)
        ancestors = tuple(ancestor.record for ancestor in self._ancestors)
        for entry in (name for a in ancestors if a for name in a.inherited_by_children):
            await self._type(entry)
        asks_above = not fixed and (environment.children_are_retained or Evidence.TYPES in self.evidence)
        lineage_above = await self._lineage(self._ancestors if asks_above else ())
        if self._paused is None:
            stored = await self._live.paused() if Evidence.PAUSE in self.evidence else self._lookup.pause is not None
            self._paused = stored or environment.paused

        home = objects.home(self._lookup)
        undeleting = record is not None and record.state is State.UNDELETING
        return Facts(
            times=environment.times(home, objects.shard),
            workspace=workspace,
            cluster=cluster,
            shard=objects.shard.name if objects.shard else "",
            parent_shard=objects.parent_shard.name if objects.parent_shard else "",
            manifest=manifest_of(objects.raw_workspace) if undeleting and objects.raw_workspace else None,
            seen_to_go=bool(home and record and not workspace and record.uid in home.workspaces.seen_to_go),
            name_taken=objects.name_taken,
            disputed=objects.disputed,
            types=self._types,
            lineage=lineage,
            lineage_above=lineage_above,
            ancestors=ancestors,
            children=tuple(map(_as_child, children)),
            descendants=tuple(descendants),
            protect_all=environment.protect_all,
            lift_delay=timedelta(seconds=environment.type_history.delay),
            paused=self._paused,
        )

    async def _type(self, entry: str) -> TypeFacts:
        if entry not in self._types:
            if len(self._types) % _TYPES_PER_TURN == _TYPES_PER_TURN - 1:
                await asyncio.sleep(0)
            self._types[entry] = known = await self._find_type(entry)
            if known.presence is Presence.UNKNOWN and Evidence.TYPES in self.evidence:
                raise unavailable(f"the shard that may have WorkspaceType {entry[:200]!r} has not been read")
        return self._types[entry]

    async def _find_type(self, entry: str) -> TypeFacts:
        history, (cluster, _, name) = self._environment.type_history, entry.rpartition(":")
        recent, home = history.recent(entry), indexed(self._lookup.shards, cluster)
        cached = self._lookup.known_type(entry)
        if home is None or not home.shard.known:
            missing = Presence.SWEPT if self._all_shards_known() else Presence.UNKNOWN
            return TypeFacts(Presence.PRESENT if cached else missing, cached, recent, history.delay if cached else 0)
        settles_in = history.settles_in(entry, home.shard.tenancy_known_since)
        if Evidence.TYPES not in self.evidence:
            absent = Presence.SWEPT if home.cluster.deleted else Presence.REMOVED
            return TypeFacts(Presence.PRESENT if cached else absent, cached, recent, settles_in)
        presence, current = await self._type_reader.read(home, name)
        if current != cached:  # it has changed, and the watch has not said when
            return TypeFacts(presence, current, (*recent, cached) if cached else recent, max(history.delay, 0.1))
        return TypeFacts(presence, current, recent, settles_in)

    async def _lineage(self, workspaces: Iterable[WorkspacePair]) -> Lineage:
        """The types of these workspaces, and all that those extend."""
        starts = tuple(known.type for pair in workspaces if (known := pair.workspace or pair.record) and known.type)
        if starts not in self._lineages:
            references, entries, complete, unknown = Frontier(starts), [], True, False
            for number, (path, name) in enumerate(references):
                if number == MAX_ENTRIES:
                    complete, unknown = False, True
                    break
                cluster = await self._resolve(path)
                current = (await self._type(f"{cluster}:{name}")).current if cluster else None
                entries += [f"{cluster}:{name}"] if cluster else []
                complete &= current is not None
                unknown |= cluster is None and not self._all_shards_known()
                references.extend(current.extends if current else ())
            if unknown and Evidence.TYPES in self.evidence:
                raise unavailable("its type is on a shard that has not been read, or extends too many others")
            self._lineages[starts] = Lineage(tuple(entries), complete, unknown)
        return self._lineages[starts]

    async def _resolve(self, path: str) -> str | None:
        if not is_cluster(path):
            return None
        cached = self._lookup.workspaces.resolve(path)
        if cached is None and Evidence.TYPES in self.evidence and self._all_shards_known():
            return await self._lookup.resolve(path)
        return cached

    async def _children_of(self, parent: str, record: Record | None, *, read: bool) -> list[_Relative]:
        if parent in self._children:
            return self._children[parent]
        lookup, read = self._lookup, read and Evidence.DESCENDANTS in self.evidence
        recorded = {name: cluster for name in lookup.recorded_children(parent) if (cluster := lookup.cluster(name))}
        if read:
            # The Workspaces come first. One that goes after this list has left its cluster's record for the next.
            workspaces: Iterable[WorkspaceInfo] = await self._live.children(parent, record)
            listed = await self._live.recorded_children(parent, record.child_shards if record else ())
            recorded |= {cluster.name: cluster for cluster in listed}
        else:
            workspaces = lookup.workspaces.children(parent).values()
        children = [_Relative(w, recorded.pop(w.cluster, None) or lookup.cluster(w.cluster)) for w in workspaces]
        children += (_Relative(None, cluster) for cluster in recorded.values())
        if read and any(child.workspace and child.workspace.unreadable for child in children):
            raise unavailable(f'the record of a Workspace in cluster "{parent}" cannot be read')
        self._children[parent] = children
        return children

    async def _descendants(self, children: list[_Relative], deleted: str, *, with_retention: bool) -> list[Descendant]:
        found = []
        pending = Frontier(((child, child.lived_at(deleted)) for child in children), lambda node: node[0].key)
        for relative, goes_with_it in pending:
            record, wanted = relative.record, with_retention and goes_with_it
            for entry in record.retention if record and wanted else ():
                await self._type(entry)
            found.append(Descendant(record, await self._lineage([relative] if wanted else ()), wanted))
            # Whatever is protected has protected ancestors, so only those that say so need to be listed.
            read = bool(record and record.child_shards and (not relative.workspace or relative.workspace.cluster))
            below = await self._children_of(relative.key, record, read=read)
            pending.extend((child, goes_with_it and child.lived_at(deleted)) for child in below)
        return found

    async def _ancestors_of(self, parent: str) -> list[WorkspacePair]:
        found, names = [], Frontier([parent])
        for name in names:
            if name not in ("", kcp.ROOT):
                known = cached_objects(self._lookup, name)
                found.append(await self._read_ancestor(name, known) if Evidence.ANCESTORS in self.evidence else known)
                names.extend([found[-1].parent])
        return found

    async def _read_ancestor(self, name: str, known: LocatedPair) -> WorkspacePair:
        if known.workspace and known.parent_shard:
            found = await self._live.workspace(known.workspace.parent, known.workspace.name, known.parent_shard.name)
            needs_the_copy = found and not found.record and (found.unreadable or found.unsigned or known.record)
            if found and found.cluster == name and not needs_the_copy:
                return WorkspacePair(found, known.cluster)
        if not (known.workspace or known.record):  # it has no Workspace, as a user's home has none
            if known.cluster is None and not self._all_shards_known():
                raise unavailable(f'the shard that may have its ancestor "{name}" has not been read')
            claimed = any(not claimant.mount for claimant in self._lookup.workspaces.claimants(name))
            if claimed and (known.cluster is None or known.cluster.owner_uid):
                raise unavailable(f'its ancestor "{name}" does not name the Workspace that claims it; see vwgate why')
            return known
        objects = await self._live.objects(known)
        if objects.workspace and objects.workspace.unreadable:
            raise unavailable(f'the record of its ancestor "{name}" cannot be read')
        return objects

    def _all_shards_known(self) -> bool:
        return all(shard.known for shard in self._lookup.shards.values())


def _as_child(child: _Relative) -> ChildFacts:
    workspace, cluster, record = child.workspace, child.cluster, child.record
    protected = bool(record and record.keeps_content) or bool(workspace and workspace.has_own_finalizer)
    # If kcp sweeps it before its children have finished, its cluster stays for as long as their Workspaces do.
    protected |= bool(cluster and record and record.child_shards)
    # A terminator that does not hold still needs its type and its grant, which may be in the parent.
    finished = not (protected or child.living or (cluster and cluster.terminators))
    return ChildFacts(record.shard if record else workspace.shard if workspace else "", protected, finished)
