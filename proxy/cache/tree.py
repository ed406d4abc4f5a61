"""The Workspaces of all shards, by cluster and by parent. Each cluster has at most one. No I/O."""

from collections.abc import Callable, Iterable, Iterator

from cachetools import LRUCache

from proxy.api import kcp
from proxy.api.logicalcluster import Cluster
from proxy.api.ownership import Proof, proof, with_cluster, with_legal_holds_kept
from proxy.api.records import Record
from proxy.api.tenancy import WorkspaceInfo
from proxy.client.store import EventStore


class ShardWorkspaces(EventStore[WorkspaceInfo]):
    """A reflector's store for the Workspaces that one shard has. Their clusters may be on other shards."""

    def __init__(
        self, tree: "WorkspaceTree", changed: Callable[[WorkspaceInfo | None, WorkspaceInfo | None], None]
    ) -> None:
        self.by_key: dict[str, WorkspaceInfo] = {}
        self.by_parent: dict[str, dict[str, WorkspaceInfo]] = {}
        self.unconfirmed: dict[str, dict[str, WorkspaceInfo]] = {}  # by the cluster that they claim, then by key
        self.seen_to_go: LRUCache[str, None] = LRUCache(4096)  # UIDs; a new list does not say how a Workspace went
        self._tree = tree
        self._changed = changed

    def named(self, parent: str, name: str) -> WorkspaceInfo | None:
        return self.by_parent.get(parent, {}).get(name)

    def key(self, item: WorkspaceInfo) -> tuple[str, str]:
        return item.parent, item.name

    def get(self, key: tuple[str, str]) -> WorkspaceInfo | None:
        return self.named(*key)

    def values(self) -> Iterable[WorkspaceInfo]:
        return self.by_key.values()

    def has(self, item: WorkspaceInfo) -> bool:
        stored = self.named(item.parent, item.name)
        return stored is not None and stored == self._tree.confirmed(item)

    def replace(
        self, items: list[WorkspaceInfo], version: str = "", among: Iterable[WorkspaceInfo] | None = None
    ) -> None:
        super().replace(items, "", among)  # so only an event has a version

    def apply(self, item: WorkspaceInfo, version: str = "", *, deleted: bool) -> None:
        old = self.named(item.parent, item.name)
        if deleted and version:
            self.seen_to_go[item.uid] = None
        elif version:  # a list may have skipped the write that cleared one
            item = with_legal_holds_kept(old, item)
        self._store(old, None if deleted else self._tree.confirmed(item))

    def _store(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        if old != new:
            self.index(old, new)
            for name in {workspace.claim for workspace in (old, new) if workspace}:
                self._tree.confirm_claims(name)

    def index(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        if old:
            if not (new and new.key == old.key):
                del self.by_key[old.key]
            _remove(self.by_parent, old.parent, old.name)
            if old.claim and not old.cluster:
                _remove(self.unconfirmed, old.claim, old.key)
        if new:
            self.by_key[new.key] = new
            self.by_parent.setdefault(new.parent, {})[new.name] = new
            if new.claim and not new.cluster:
                self.unconfirmed.setdefault(new.claim, {})[new.key] = new
        self._changed(old, new)


def _remove(groups: dict[str, dict[str, WorkspaceInfo]], group: str, name: str) -> None:
    del groups[group][name]
    if not groups[group]:
        del groups[group]


class WorkspaceTree:
    def __init__(self) -> None:
        self.shards: dict[str, ShardWorkspaces] = {}
        # The Lookup sets these.
        self.cluster: Callable[[str], Cluster | None] = lambda _: None
        self.has_moved: Callable[[Record], bool] = lambda _: False

    def _proof(self, workspace: WorkspaceInfo) -> Proof:
        has_moved = workspace.record is not None and self.has_moved(workspace.record)
        return proof(workspace, self.cluster(workspace.claim), has_moved=has_moved)

    def confirmed(self, workspace: WorkspaceInfo) -> WorkspaceInfo:
        """With its cluster, if the cache proves its claim and no other Workspace speaks for that cluster."""
        return with_cluster(workspace, any(self._proof(workspace)) and not self.has_rival(workspace))

    def has_rival(self, workspace: WorkspaceInfo) -> bool:
        other = self.get(workspace.claim)
        return other is not None and (other.parent, other.name) != (workspace.parent, workspace.name)

    def confirm_claims(self, name: str) -> None:
        """Gives a cluster to the Workspace with the best proof. The one that has it keeps it against an equal."""
        claims = [
            (store, workspace)
            for store in self.shards.values()
            for workspace in (store.by_key.get(name), *store.unconfirmed.get(name, {}).values())
            if workspace and workspace.claim == name
        ]
        proven = [workspace for _, workspace in claims if any(self._proof(workspace))]
        best = max(proven, key=lambda workspace: (self._proof(workspace), workspace.cluster), default=None)
        for store, workspace in sorted(claims, key=lambda claim: claim[1] is best):  # the loser leaves the key first
            if bool(workspace.cluster) != (workspace is best):
                store.index(workspace, with_cluster(workspace, workspace is best))

    def claimants(self, name: str) -> list[WorkspaceInfo]:
        """The Workspaces that claim this cluster in vain."""
        return [workspace for store in self.shards.values() for workspace in store.unconfirmed.get(name, {}).values()]

    def __iter__(self) -> Iterator[WorkspaceInfo]:
        return (workspace for shard in self.shards.values() for workspace in shard.by_key.values())

    def get(self, key: str) -> WorkspaceInfo | None:
        """By its key, which is its cluster's name once it has a cluster."""
        for shard in self.shards.values():
            if workspace := shard.by_key.get(key):
                return workspace
        return None

    def children(self, parent: str) -> dict[str, WorkspaceInfo]:
        """By name. The caller must not change the result."""
        return next(filter(None, (shard.by_parent.get(parent) for shard in self.shards.values())), {})

    def resolve(self, path: str) -> str | None:
        """The name of the cluster at a readable path, as far as the cache knows."""
        cluster, names = kcp.split_path(path)
        for name in names:
            workspace = self.children(cluster).get(name)
            if not (workspace and workspace.leads_to):
                return None
            cluster = workspace.leads_to
        return cluster
