"""An archive with those of its descendants, all verified before a restore writes anything."""

from collections.abc import Iterator
from typing import NamedTuple

from vwgate.archive.catalog import StoredArchive, choose_child, list_archives
from vwgate.archive.encryption import PrivateKeys
from vwgate.archive.progress import ProgressBar
from vwgate.archive.spool import Spool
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
    top: StoredArchive, identities: PrivateKeys, spool: Spool, progress: ProgressBar, *, recursive: bool
) -> ArchiveTree:
    store, _ = top.folder.split()
    seen: set[str] = set()

    async def load(stored: StoredArchive) -> ArchiveTree:
        progress.begin(f"Verifying {stored.manifest.path}")
        seen.add(stored.manifest.cluster)
        archive = await verify(stored, identities, spool)
        if not recursive:
            return ArchiveTree(archive, None)
        children = {}
        for name, cluster in archive.children.items():
            candidates = [] if cluster in seen else (await list_archives(store, cluster))[0]
            chosen = choose_child(stored.manifest, cluster, candidates)
            children[name] = await load(chosen) if chosen else None
        return ArchiveTree(archive, children)

    return await load(top)
