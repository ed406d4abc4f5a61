"""What is in a store, and the flags that choose from it."""

import asyncio
import hashlib
import json
import tarfile
from contextlib import closing, suppress
from datetime import datetime
from pathlib import PurePosixPath

import click
import msgspec

from proxy.api.durations import timestamp
from proxy.api.objects import Resource
from tests.fuzz.inputs import AT, EDGES, text
from vwgate.archive import layout
from vwgate.archive.restoring.selection import parse_part
from vwgate.archive.spool import Spool, TemporaryStream
from vwgate.archive.store.run_catalog import continued, last_run
from vwgate.archive.tarball import zstd
from vwgate.archive.verification import _unpack
from vwgate.cli.flags import TimeOrAge
from vwgate.errors import UserError

LOOP = asyncio.new_event_loop()
RUN_NAME = "20260101T000000Z-s.json.zst"


def tar_of(*members):
    blocks = []
    for name, raw in members:
        header = tarfile.TarInfo(name)
        header.size = len(raw)
        blocks += [header.tobuf(tarfile.USTAR_FORMAT), raw, bytes(-len(raw) % 512)]
    return b"".join(blocks) + bytes(1024)


def archives(data):
    """Checksums would stop nearly every change, so each mode damages one layer and computes the others."""
    mode, rest = data[0] % 5, data[1:]
    raw = rest if mode == 0 else OBJECT
    index = (rest if mode == 1 else json.dumps(INDEX).encode()).replace(
        b"DIGEST", hashlib.sha256(raw).hexdigest().encode()
    )
    tar = bytearray(tar_of((MEMBER, raw), (layout.INDEX_MEMBER, index)))
    if mode == 2:
        tar[: len(rest[:512])] = rest[:512]
        tar[148:156] = b"%06o\0 " % tarfile.calc_chksums(tar[:512])[0]
    with closing(TemporaryStream()) as stream, closing(Spool()) as spool, suppress(layout.BadArchiveError):
        manifest = layout.parse_versioned(rest if mode == 3 else json.dumps(MANIFEST).encode(), layout.Manifest, "it")
        stream.write(rest if mode == 4 else zstd.compress(tar))
        _, (entry,) = _unpack(stream, msgspec.structs.replace(manifest, tar_size=len(tar)), spool)
        assert (entry.namespace, entry.name) == ("default", "a")
        assert mode == 2 or spool.piece(entry.piece) == raw


class OneRun:
    """A folder that has only a catalogue."""

    url_of = str

    def __init__(self, packed):
        self.packed = packed

    async def names(self, _prefix):
        return [RUN_NAME]

    async def size(self, _key):
        return len(self.packed)

    async def read(self, _key, _size):
        yield self.packed

    def last_run(self, at=None):
        return LOOP.run_until_complete(last_run(self, at))


def catalogues(data):
    """A prune deletes a run by the key that its content gives, and the next run carries on from it."""
    try:
        run = OneRun(zstd.compress(data[1:]) if data[0] % 8 else data[1:]).last_run()
    except UserError:
        return
    if run is None:
        return
    assert PurePosixPath(run.key).parts[:-1] == (layout.RUNS_FOLDER,)
    for moment in (run.finished_at, *(entry.checked_at for entry in run.workspaces if entry.checked_at)):
        timestamp(moment)
    clusters = {entry.cluster for entry in run.workspaces} | run.gone.keys()
    following = continued(run, msgspec.structs.replace(run, workspaces=run.workspaces[:1]), clusters)
    present = {entry.cluster for entry in following.workspaces}
    assert present | following.gone.keys() == clusters
    assert OneRun(zstd.compress(msgspec.json.encode(following))).last_run() == following


def file_names(data):
    """No name leads out of its folder, and each is read back as what it was written for."""
    one, _, other = data.decode(errors="replace").partition(" ")
    if cluster := layout.written_for(one):
        assert PurePosixPath(one).parts[:-1] == (cluster,)
        assert layout.is_archive_name(one.partition("#")[0].removesuffix(layout.MANIFEST_SUFFIX))
    if layout.is_cluster_folder(one):
        assert (
            layout.written_for(f"{one}/{layout.archive_name(datetime.fromisoformat(AT), '0' * 16, encrypted=True)}")
            == one
        )
    if key := layout.path_file(one, other):
        folder, name = PurePosixPath(key).parts
        assert (folder, layout.parse_path_files([name])) == (layout.PATHS_FOLDER, {one: other})
    member = layout.member_name(Resource("", "v1", "configmaps", "ConfigMap"), one, other)
    assert len(parts := PurePosixPath(member).parts) == 3 + bool(one)
    assert ".." not in parts
    tar_of((member, b""))


def parts(data):
    """No flag stands for everything, and -n and --only take the object that they name and no other."""
    namespaces, only, selector = (
        [value] if given else []
        for value, given in zip(
            text(data[1:] + b"\n\n").split("\n"), (data[0] & 1, data[0] & 2, data[0] & 4), strict=False
        )
    )
    try:
        part = parse_part(namespaces, only, *selector)
    except UserError:
        return
    assert part.is_whole == (not data[0] & 7)
    assert parse_part(part.namespaces, [*map(str, part.only)], *selector) == part
    part = part._replace(selector=())
    for kind, name in part.only:
        for namespace in part.namespaces:
            assert part.takes(kind, namespace, name or "a", bytes) or kind == "namespaces"
        assert part.takes(kind, "\n", name, bytes) == (not part.namespaces) or kind == "namespaces"
        assert part.takes(kind, "", "\n", bytes) == ((kind, "") in part.only) or kind == "namespaces"


def moments(data):
    """Whatever --at accepts can be printed, and finds a run exactly if that began by then."""
    try:
        at = TimeOrAge().convert(text(data), None, None)
    except click.BadParameter:
        return
    assert abs(datetime.fromisoformat(timestamp(at)) - at).total_seconds() < (1 if 1 < at.year < 9999 else 86401)
    assert bool(OneRun(zstd.compress(json.dumps(RUN).encode())).last_run(at)) == (at >= datetime.fromisoformat(AT))


MEMBER, OBJECT = "objects/configmaps/default/a.json", b'{"metadata":{"name":"a","namespace":"default"},"a":["]"]}'
HEADER = {"version": 1, "cluster": "c", "path": "root:a", "type": "root:a", "parent": "root", "revision": "7"}
HEADER |= {"series": "s", "startedAt": AT, "finishedAt": AT, "deletedAt": None, "objects": 1}
RESOURCE = {"group": "", "version": "v1", "resource": "configmaps", "kind": "ConfigMap", "members": {MEMBER: "DIGEST"}}
INDEX = HEADER | {"children": {"b": "d"}, "resources": [RESOURCE]}
MANIFEST = HEADER | {"encrypted": False, "size": 1, "sha256": "", "tarSize": 1}
ENTRY = {"path": "root:a", "cluster": "c", "archive": "c/a.tar.zst", "checkedAt": AT, "legalHold": True}
RUN = {"version": 1, "series": "s", "startedAt": AT, "finishedAt": AT, "gone": {"e": {"since": AT}}}
RUN |= {"workspaces": [ENTRY, ENTRY | {"cluster": "d"}]}
SEEDS = {
    archives: [
        b"\0" + OBJECT,
        b"\1" + json.dumps(INDEX).encode(),
        b"\2" + tar_of((MEMBER, OBJECT))[:512],
        b"\3" + json.dumps(MANIFEST).encode(),
        b"\4" + zstd.compress(tar_of((MEMBER, OBJECT))),
    ],
    catalogues: [
        b"0" + zstd.compress(json.dumps(RUN).encode()),
        *(f"1{json.dumps(RUN | more)}" for more in ({}, {"errors": ["a"]}, *({"finishedAt": at} for at in EDGES))),
    ],
    file_names: ["c/20260101T000000Z-0123456789abcdef.tar.zst.age.json#1 a", "c root:a", ".. ../" + "\u00e9" * 40],
    parts: ["7a, b\ncm/a,widgets.example.com\napp in (a,b),!c", "2\nnamespaces/a", "4\n\n ,"],
    moments: ["2h30m", "400000d", "2026-01-01t01:00:00.5+01:00", "2026-W01-4T00Z", *EDGES],
}
