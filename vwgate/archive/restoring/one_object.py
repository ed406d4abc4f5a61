"""The object that `archives get` prints. No I/O."""

import re
from contextlib import suppress

import msgspec

from routing.apierrors import excerpt
from vwgate.archive.restoring.rewriting import draft_of
from vwgate.archive.restoring.selection import ArchivePart, KindAndName
from vwgate.archive.verification import Entry, VerifiedArchive
from vwgate.errors import UserError


def find_object(archive: VerifiedArchive, text: str, namespace: str | None) -> Entry:
    kind, _, name = text.partition("/")
    if not (kind and name):
        raise UserError(f"{excerpt(text)} is not KIND/NAME, such as configmap/settings")
    named = ArchivePart(only=(KindAndName(kind, name),)).resolved(archive).among(archive)
    chosen = [entry for entry in named if namespace is None or entry.namespace in (namespace, "")]
    if len(chosen) == 1:
        return chosen[0]
    if not named:
        raise UserError(f"the archive has no {excerpt(text)}; `vwgate archives show` lists its kinds")
    places = sorted(entry.namespace for entry in named)
    raise UserError(f"the archive has {text} in {', '.join(places[:20])}{', ...' * (len(places) > 20)}; choose with -n")


def for_kubectl(archive: VerifiedArchive, entry: Entry) -> bytes:
    raw = draft_of(entry.resource, archive.content(entry), {}).body([])
    with suppress(RecursionError):  # kcp stores objects that are too deep to indent
        raw = msgspec.json.format(raw)
    # JSON allows these controls in a string, and a terminal would obey them.
    return re.sub(rb"\x7f|\xc2[\x80-\x9f]", lambda found: b"\\u%04x" % found[0][-1], raw)
