"""The only code that deletes from a store."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from proxy.client.tasks import for_each
from vwgate.archive.layout import MANIFEST_SUFFIX
from vwgate.archive.progress import ProgressBar
from vwgate.archive.store.folder import Folder, NoSuchFileError
from vwgate.errors import UserError

_BATCH = 200
_AT_ONCE = 8

Doomed = tuple[str, str, str]  # a key, and the path and cluster to report with it


class SweptFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """An archive with its manifest, or any other file of ours."""

    url: str
    path: str = ""
    cluster: str = ""
    reason: str = ""  # why it is left


@dataclass
class Sweeper:
    folder: Folder
    dry_run: bool
    may_go_on: Callable[[], Awaitable[None]]  # raises if not; a legal hold may be set at any moment
    progress: ProgressBar
    deleted: list[SweptFile] = field(default_factory=list)
    left: list[SweptFile] = field(default_factory=list)

    def leave(self, key: str, path: str, cluster: str, reason: str) -> None:
        self.left.append(SweptFile(self.folder.url_of(key), path, cluster, reason))

    async def delete(self, doomed: Sequence[Doomed], *, manifests: bool = False) -> set[str]:
        """Returns the keys that the store refused.

        The manifest goes last, so an archive that is refused stays whole, and one that is half deleted has no content.
        """
        refused = set()

        async def delete_one(one: Doomed) -> None:
            key, path, cluster = one
            try:
                if not self.dry_run:
                    await self.folder.delete(key)
                    if manifests:
                        await self.folder.delete(key + MANIFEST_SUFFIX)
                self.deleted.append(SweptFile(self.folder.url_of(key), path, cluster))
            except UserError as error:
                with suppress(NoSuchFileError):  # a store that is down ends the command
                    await self.folder.size(key)
                refused.add(key)
                self.leave(key, path, cluster, str(error).removeprefix(f"cannot delete {self.folder.url_of(key)}: "))
            self.progress.advance()

        for start in range(0, len(doomed), _BATCH):
            if not self.dry_run:
                await self.may_go_on()
            await for_each(doomed[start : start + _BATCH], delete_one, _AT_ONCE)
        return refused
