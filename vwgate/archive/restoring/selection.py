"""The part of an archive that -n, --only and -l choose, and what that part needs. No I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import msgspec

from proxy.api.decoding import decode
from proxy.api.objects import BINDINGS, NAMESPACES, ApiBinding, Resource
from routing import selectors
from routing.apierrors import StatusError, excerpt
from routing.requestinfo import CRDS
from vwgate.archive.raw_json import fields_of
from vwgate.archive.verification import ArchivedMeta, Entry, VerifiedArchive
from vwgate.errors import UserError

# Only discovery has those of the built-in kinds, and an archive can be read without a server.
_SHORT_NAMES = {
    "configmaps": ("cm",),
    "namespaces": ("ns",),
    "serviceaccounts": ("sa",),
    "resourcequotas": ("quota",),
    "limitranges": ("limits",),
    "events": ("ev",),
    CRDS: ("crd", "crds"),
    "certificatesigningrequests.certificates.k8s.io": ("csr",),
    "workspaces.tenancy.kcp.io": ("ws",),
}


class _Aliases(msgspec.Struct, rename="camel"):
    singular: str = ""
    short_names: tuple[str, ...] = ()


class KindAndName(NamedTuple):
    kind: str  # as it was typed, or once it is resolved as plural.group
    name: str  # empty for all

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}".removesuffix("/")


class ArchivePart(NamedTuple):
    namespaces: tuple[str, ...] = ()
    only: tuple[KindAndName, ...] = ()
    selector: selectors.Selector = ()

    @property
    def is_whole(self) -> bool:
        return not any(self)

    def resolved(self, archive: VerifiedArchive, served: Iterable[Resource] = ()) -> Self:
        known = [*_resources_in(archive), *served] if self.only else []
        return self._replace(only=tuple(KindAndName(_resolve(kind, known), name) for kind, name in self.only))

    def may_take(self, resource: Resource) -> bool:
        return not self.only or any(kind == str(resource) for kind, _ in self.only)

    def takes(self, resource: str, namespace: str, name: str, content: Callable[[], bytes]) -> bool:
        """As in kubectl, -n does not limit a cluster-scoped kind that was asked for. A Namespace is in itself."""
        if self.only and (resource, name) not in self.only and (resource, "") not in self.only:
            return False
        inside = name if resource == NAMESPACES else namespace
        if self.namespaces and inside not in self.namespaces and (inside or not self.only):
            return False
        return not self.selector or selectors.matches(self.selector, _labels_of(content()))

    def among(self, archive: VerifiedArchive) -> list[Entry]:
        """For a part that is resolved."""
        return [
            entry
            for entry in archive.entries
            if self.takes(str(entry.resource), entry.namespace, entry.name, partial(archive.content, entry))
        ]

    def require_matches(self, taken: Iterable[tuple[str, str, str]], where: str) -> None:
        """Each name and each namespace must match, so that a typo in one of several is no silent loss."""
        namespaces, only, is_empty = {*self.namespaces}, {*self.only}, True
        for resource, namespace, name in taken:
            is_empty = False
            namespaces -= {name} if resource == NAMESPACES else {namespace}
            only -= {(resource, name), (resource, "")}
        unmatched = [*(f"--only {one}" for one in sorted(only)), *(f"-n {one}" for one in sorted(namespaces))]
        if only or is_empty or (namespaces and (not self.only or len(self.namespaces) > 1)):
            what = " ".join(unmatched) + " and the other flags" * (sum(map(bool, self)) > 1) if unmatched else "-l"
            raise UserError(f"nothing in {where} matches {what}; `vwgate archives show` lists an archive's kinds")

    def of(self, archive: VerifiedArchive, served: Iterable[Resource] = ()) -> list[Entry]:
        if self.is_whole:
            return archive.entries
        part = self.resolved(archive, served)
        chosen = part.among(archive)
        part.require_matches(((str(one.resource), one.namespace, one.name) for one in chosen), "the archive")
        return chosen


def parse_part(namespaces: Sequence[str] = (), only: Sequence[str] = (), selector: str | None = None) -> ArchivePart:
    """An empty value, as from a variable that is not set, must not stand for everything."""
    terms = []
    for text in (piece for value in only for piece in value.split(",")):
        kind, slash, name = text.strip().partition("/")
        if not kind or (slash and not name) or "/" in name:
            raise UserError(f"--only {excerpt(text)} is not KIND or KIND/NAME, such as configmap/settings")
        terms.append(KindAndName(kind, name))
    spaces = tuple(piece.strip() for value in namespaces for piece in value.split(","))
    if not all(spaces):
        raise UserError("-n needs the name of a namespace")
    if selector is not None and not selector.strip():
        raise UserError("-l needs a selector, such as app=shop")
    try:
        return ArchivePart(spaces, tuple(terms), selectors.parse_label_selector(selector or ""))
    except StatusError as error:
        raise UserError(f"-l: {error}") from None


def needed_by(chosen: Sequence[Entry], archive: VerifiedArchive) -> list[Entry]:
    """The other entries without which the chosen cannot be created: their namespaces, CRDs and APIBindings."""
    namespaces, resources = {entry.namespace for entry in chosen}, {str(entry.resource) for entry in chosen}

    def is_needed(entry: Entry) -> bool:
        if (resource := str(entry.resource)) == BINDINGS:
            return not resources.isdisjoint(map(str, decode(archive.content(entry), ApiBinding).resources))
        return entry.name in {NAMESPACES: namespaces, CRDS: resources}.get(resource, ())

    needed = dict.fromkeys(filter(is_needed, archive.entries))
    return [*(needed.keys() - chosen)]


def _labels_of(raw: bytes) -> Mapping[str, str]:
    return decode(fields_of(raw)["metadata"], ArchivedMeta).labels or {}


def _resources_in(archive: VerifiedArchive) -> list[Resource]:
    aliases = dict(_SHORT_NAMES)
    for entry in (entry for entry in archive.entries if str(entry.resource) == CRDS):
        names = decode(fields_of(fields_of(archive.content(entry)).get("spec", b"{}")).get("names", b"{}"), _Aliases)
        aliases[entry.name] = (names.singular, *names.short_names)
    resources = {entry.resource for entry in archive.entries}
    return [resource._replace(aliases=aliases.get(str(resource), ())) for resource in resources]


def _resolve(kind: str, known: Sequence[Resource]) -> str:
    """A kind that is not known stays as it is, and matches nothing."""
    word, _, rest = kind.lower().partition(".")
    fitting = [
        one
        for one in known
        if word in (one.plural, one.kind.lower(), *one.aliases)
        and (not rest or rest == f"{one.version}.{one.group}" or f"{one.group}.".startswith(f"{rest}."))
    ]
    names = sorted({str(one) for one in [one for one in fitting if one.group == rest] or fitting})
    if len(names) > 1:
        raise UserError(f"{excerpt(kind)} may be {' or '.join(names)}; write one of these")
    return names[0] if names else kind
