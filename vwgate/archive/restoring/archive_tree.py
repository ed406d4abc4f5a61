"""An archive with those of its descendants, all verified before a restore writes anything."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from proxy.api.decoding import decode
from vwgate.archive.encryption import PrivateKeys
from vwgate.archive.kinds import owner_of
from vwgate.archive.progress import ProgressBar
from vwgate.archive.restoring.archived_workspace import archived_cluster
from vwgate.archive.spool import Spool
from vwgate.archive.store.catalog import StoredArchive, choose_child, list_archives
from vwgate.archive.store.folder import Folder
from vwgate.archive.verification import VerifiedArchive, verify


class ArchiveTree(NamedTuple):
    archive: VerifiedArchive
    children: (
        "dict[str, ArchiveTree | None] | None"  # None for a child with no archive, and if they were not looked for
    )

    def walk(self, path: str) -> Iterator[tuple[str, VerifiedArchive]]:
        yield path, self.archive
        for name, child in (self.children or {}).items():
            if child:
                yield from child.walk(f"{path}:{name}")


async def verify_tree(
    top: StoredArchive,
    identities: PrivateKeys,
    spool: Spool,
    progress: ProgressBar,
    *,
    recursive: bool,
    at: datetime | None = None,
) -> ArchiveTree:
    """With `at`, a child that a run did not archive again comes from its last archive before then."""
    store = Folder(top.url).split()[0].split()[0]  # above its cluster's folder
    seen: set[str] = set()

    async def verified(stored: StoredArchive) -> VerifiedArchive:
        progress.begin(f"Verifying {stored.manifest.path}")
        return await verify(stored, identities, spool)

    async def with_children(archive: VerifiedArchive) -> ArchiveTree:
        manifest, children = archive.stored.manifest, dict[str, ArchiveTree | None]()
        seen.add(manifest.cluster)
        for name, cluster in archive.children.items():
            candidates = [] if cluster in seen else (await list_archives(store, cluster))[0]
            chosen = choose_child(manifest, cluster, candidates, at)
            child = await verified(chosen) if chosen else None
            children[name] = await with_children(child) if child and _workspace_name(child) == name else None
        return ArchiveTree(archive, children)

    archive = await verified(top)
    return await with_children(archive) if recursive else ArchiveTree(archive, None)


def _workspace_name(archive: VerifiedArchive) -> str:
    """A manifest names only the parent, so by that alone a Workspace could claim its sibling's content."""
    if archive.described.confirmed:
        return archive.described.path.rpartition(":")[2]
    return owner_of(decode(archived_cluster(archive)))[1]
