"""What a workspace has gained, lost and changed since its archive."""

from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from proxy.api import kcp
from proxy.api.objects import BINDINGS, NAMESPACES, Resource
from proxy.client.backend import Backend, BackendError
from proxy.client.retry import with_retries
from proxy.client.served_kinds import discover
from vwgate.archive.layout import damaged
from vwgate.archive.raw_json import same_json
from vwgate.archive.restoring import rewriting
from vwgate.archive.restoring.diff_text import comparable, unified_diff
from vwgate.archive.restoring.rewriting import draft_of, meta_of
from vwgate.archive.restoring.selection import ArchivePart
from vwgate.archive.restoring.tenant_access import ADMIN_BINDING, admin_binding_name, creator_of
from vwgate.archive.snapshot import Snapshot, current_revision
from vwgate.archive.verification import Entry, VerifiedArchive
from vwgate.errors import UserError


async def differences_from(backend: Backend, archive: VerifiedArchive, path: str, part: ArchivePart) -> Iterator[str]:
    """One text for each object that differs. `path` may be a cluster's name."""
    try:
        own = await with_retries(partial(backend.call, "GET", kcp.cluster_path(path)))
    except BackendError as error:
        if error.code not in (403, 404):
            raise
        raise UserError(f"cannot read workspace {path} ({error}); name a living one with --against") from None
    prefix = kcp.prefix_of((meta_of(own).annotations or {}).get(kcp.CLUSTER_ANNOTATION, path))
    try:
        part = part.resolved(archive, (await discover(backend, prefix)).resources if part.only else ())
        comparison = ArchiveComparison(archive, part, path, own)
        await Snapshot(backend, prefix, await current_revision(backend, prefix)).read(
            comparison.take, only=part.may_take
        )
        return comparison.finish()
    except msgspec.DecodeError as error:
        raise damaged(f"the archive has an object that no server would take ({error})") from None


class ArchiveComparison:
    """It is given the living objects a page at a time, and keeps what it finds in the archive's spool."""

    def __init__(self, archive: VerifiedArchive, part: ArchivePart, path: str, logical_cluster: bytes) -> None:
        old, cluster = archive.described, (meta_of(logical_cluster).annotations or {}).get(kcp.CLUSTER_ANNOTATION, path)
        self._archive, self._part = archive, part
        self._is_copy, self._creator = cluster != old.cluster, creator_of(logical_cluster).username
        moved = {old.cluster: cluster, old.path: path} | {f"{old.path}:{one}": f"{path}:{one}" for one in old.children}
        self._moved = {key: value for key, value in moved.items() if self._is_copy and key != kcp.ROOT}
        self._unseen: dict[tuple[str, str], dict[str, Entry]] = {}  # by resource and namespace, and then by name
        self._matched: set[tuple[str, str, str]] = set()
        self._texts: list[tuple[str, int]] = []
        for entry in part._replace(selector=()).among(archive):
            self._unseen.setdefault((str(entry.resource), entry.namespace), {})[self._name_in_copy(entry)] = entry

    def take(self, resource: Resource, objects: list[bytes]) -> None:
        for raw in objects:
            meta = meta_of(raw)
            name = self._key(resource, meta.name, partial(bytes, raw))
            self._compare(resource, self._unseen.get((str(resource), meta.namespace), {}).pop(name, None), raw)

    def finish(self) -> Iterator[str]:
        for entries in self._unseen.values():
            for entry in entries.values():
                self._compare(entry.resource, entry, None)
        if not self._part.is_whole:
            self._part.require_matches(self._matched, "the archive or the workspace")
        return (self._archive.spool.piece(number).decode() for _, number in sorted(self._texts))

    def _name_in_copy(self, entry: Entry) -> str:
        if self._is_copy and (str(entry.resource), entry.name) == ADMIN_BINDING:
            return admin_binding_name(self._archive.content(entry), self._archive.described.cluster, self._creator)
        return self._key(entry.resource, entry.name, partial(self._archive.content, entry))

    def _key(self, resource: Resource, name: str, content: Callable[[], bytes]) -> str:
        """A type's default bindings have other names in a restored copy, so their exports stand for them."""
        if not (self._is_copy and str(resource) == BINDINGS):
            return name
        return ":".join(rewriting.export_of(draft_of(resource, content(), self._moved).body([])))

    def _compare(self, resource: Resource, entry: Entry | None, live: bytes | None) -> None:
        archived, kind = self._archive.content(entry) if entry else None, str(resource)
        sides = [(raw, draft_of(resource, raw, self._moved)) for raw in dict.fromkeys((archived, live)) if raw]
        meta = sides[0][1].meta
        if not any(self._part.takes(kind, meta.namespace, meta.name, partial(bytes, raw)) for raw, _ in sides):
            return
        is_named = kind == NAMESPACES or (kind, meta.name) in self._part.only
        self._matched.add((kind, meta.namespace, meta.name * is_named))
        if archived == live or rewriting.reason_to_skip(resource, meta, self._archive.described.cluster):
            return
        sides[-1][1].meta.name = meta.name
        before, after = comparable(sides[0][1]) if archived else None, comparable(sides[-1][1]) if live else None
        if not (before and after and same_json(before, after)):
            name = "/".join(filter(None, (kind, meta.namespace, meta.name)))
            text = unified_diff(name, before, after, is_secret=kind == "secrets")
            self._texts.append((name, self._archive.spool.add(text.encode())))
