"""The Workspaces of all shards, by cluster and by parent. No I/O."""

from collections.abc import Callable, Iterator

from proxy.api import kcp
from proxy.api.tenancy import WorkspaceInfo


class ShardWorkspaces:
    """A reflector's store for the Workspaces that one shard has. Their clusters may be on other shards."""

    def __init__(self, changed: Callable[[WorkspaceInfo | None, WorkspaceInfo | None], None]) -> None:
        self.by_key: dict[str, WorkspaceInfo] = {}
        self.by_parent: dict[str, dict[str, WorkspaceInfo]] = {}
        self._changed = changed

    def named(self, parent: str, name: str) -> WorkspaceInfo | None:
        return self.by_parent.get(parent, {}).get(name)

    def replace(self, items: list[WorkspaceInfo], version: str = "") -> None:
        gone = {parent: set(children) for parent, children in self.by_parent.items()}
        for item in items:
            if item.parent in gone:
                gone[item.parent].discard(item.name)
        for parent, names in gone.items():
            for name in names:
                self._index(self.named(parent, name), None)
        for item in items:
            self.apply(item, deleted=False)

    def apply(self, item: WorkspaceInfo, version: str = "", *, deleted: bool) -> None:
        old, new = self.named(item.parent, item.name), None if deleted else item
        if old != new:
            self._index(old, new)

    def advance(self, version: str) -> None:
        """It keeps no history, so a bookmark changes nothing."""

    def _index(self, old: WorkspaceInfo | None, new: WorkspaceInfo | None) -> None:
        if old:
            # After an undelete, another Workspace may have its cluster by now.
            if self.by_key.get(old.key) == old and not (new and new.key == old.key):
                del self.by_key[old.key]
            del self.by_parent[old.parent][old.name]
            if not self.by_parent[old.parent]:
                del self.by_parent[old.parent]
        if new:
            self.by_key[new.key] = new
            self.by_parent.setdefault(new.parent, {})[new.name] = new
        self._changed(old, new)


class WorkspaceTree:
    def __init__(self) -> None:
        self.shards: dict[str, ShardWorkspaces] = {}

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
            if not (workspace and workspace.cluster):
                return None
            cluster = workspace.cluster
        return cluster
