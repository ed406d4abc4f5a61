"""The archive format, and what is refused before a restore writes anything."""

import hashlib
import io
import json
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import msgspec
import pyrage
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from proxy.api.objects import Resource
from vwgate.archive import layout
from vwgate.archive.raw_json import elements_of, fields_of, joined
from vwgate.archive.spool import Spool, TemporaryStream
from vwgate.archive.store.catalog import locate, publish
from vwgate.archive.store.folder import Folder
from vwgate.archive.tarball import zstd
from vwgate.archive.verification import verify
from vwgate.cli import main
from vwgate.errors import UserError

KEPT = Path(__file__).with_name("archive-v1")
MEMBER = "objects/configmaps/default/a.json"
OBJECT = b'{"metadata":{"name":"a","namespace":"default"}}'
DESCRIPTION = {
    "version": 1,
    "cluster": "c1",
    "path": "root:a",
    "type": "root:universal",
    "parent": "root",
    "revision": "7",
    "series": "s",
    "startedAt": "2026-01-01T00:00:00Z",
    "finishedAt": "2026-01-01T00:00:01Z",
    "deletedAt": None,
    "objects": 1,
}
DEEP = b'[{"a]":' * 5000 + b'"\\"}"' + b"}]" * 5000


def index_of(objects, resource="configmaps", **changes):
    digests = {name: hashlib.sha256(raw).hexdigest() for name, raw in objects.items()}
    resources = [{"group": "", "version": "v1", "resource": resource, "kind": "ConfigMap", "members": digests}]
    return json.dumps(DESCRIPTION | {"children": {}, "resources": resources} | changes).encode()


def tar_of(*members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, raw, *attributes in members:
            header = tarfile.TarInfo(name)
            header.size = len(raw)
            for key, value in (attributes[0] if attributes else {}).items():
                setattr(header, key, value)
            tar.addfile(header, io.BytesIO(raw))
    return buffer.getvalue()


def consistent(name=MEMBER, raw=OBJECT, **index):
    """A tar whose index agrees with its one object, as anyone who can write to the store can make."""
    return tar_of((name, raw), ("index.json", index_of({name: raw}, **index)))


def stored(folder, tar, *, change=lambda content: content, **manifest):
    content, file = change(zstd.compress(tar)), folder / "c1" / "one.tar.zst"
    file.parent.mkdir()
    file.write_bytes(content)
    facts = {"encrypted": False, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    Path(f"{file}.json").write_text(json.dumps(DESCRIPTION | facts | {"tarSize": len(tar)} | manifest))
    return file


def cli(*words, code=0):
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


GOOD = consistent()
INDEX = ("index.json", index_of({MEMBER: OBJECT}))
HUGE = tarfile.TarInfo(MEMBER)
HUGE.size = 2**32


def test_a_sound_archive_passes(tmp_path):
    assert "each of its 1 objects" in cli("archives", "verify", stored(tmp_path, GOOD))


@pytest.mark.parametrize(
    ("tar", "options", "message"),
    [
        pytest.param(GOOD, {"size": 10**6}, "and its manifest says 1,000,000", id="cut-short"),
        pytest.param(GOOD, {"change": lambda c: c[:-20]}, "not a whole .tar.zst", id="cut-short-with-its-manifest"),
        pytest.param(GOOD[:1024], {"tarSize": 9999}, "cut short", id="tar-cut-short"),
        pytest.param(GOOD, {"sha256": "0" * 64}, "SHA-256", id="altered"),
        pytest.param(GOOD, {"change": lambda c: c + zstd.compress(b"more")}, "does not end", id="appended-to"),
        pytest.param(GOOD, {"change": lambda _: b"hello"}, "not a whole .tar.zst", id="not-zstd"),
        pytest.param(GOOD, {"path": "root:b"}, "disagree", id="manifest-altered"),
        pytest.param(GOOD, {"version": 2, "size": "new"}, "version 2", id="later-manifest"),
        pytest.param(GOOD, {"cluster": "../x"}, "manifest cannot be read", id="hostile-cluster"),
        pytest.param(consistent(version=2), {}, "use a newer vwgate", id="later-index"),
        pytest.param(tar_of((MEMBER, OBJECT + b" "), INDEX), {}, "digest in the index", id="object-altered"),
        pytest.param(tar_of(INDEX), {}, "is missing", id="object-removed"),
        pytest.param(tar_of(("b", OBJECT), (MEMBER, OBJECT), INDEX), {}, "not in the index", id="object-added"),
        pytest.param(tar_of((MEMBER, OBJECT), (MEMBER, OBJECT), INDEX), {}, "twice", id="object-twice"),
        pytest.param(tar_of((MEMBER, OBJECT)), {}, "no index", id="no-index"),
        pytest.param(consistent("../../a.json"), {}, "not named after", id="member-leads-out"),
        pytest.param(consistent("/etc/a.json"), {}, "not named after", id="absolute-member"),
        pytest.param(consistent("\x1b[2J"), {}, r"'\x1b[2J'", id="member-with-escape-codes"),
        pytest.param(consistent("x" * 300), {}, "not a plain file", id="extended-header"),
        pytest.param(tar_of((MEMBER, b"", {"type": tarfile.SYMTYPE, "linkname": "/"})), {}, "not a plain", id="link"),
        pytest.param(consistent(raw=b'{"metadata":{"name":"a","namespace":".."}}'), {}, "no object can", id="dots"),
        pytest.param(consistent(resource="../../root"), {}, "index cannot be read", id="hostile-resource"),
        pytest.param(consistent(children={"a": "../x"}), {}, "index cannot be read", id="hostile-child"),
        pytest.param(consistent(raw=b"[" * 50_000), {}, "no Kubernetes object", id="not-json"),
        pytest.param(HUGE.tobuf(), {"tarSize": 2**33}, "too large", id="huge-member"),
        pytest.param(GOOD, {"tarSize": 600}, "expands to more", id="expands-past-its-manifest"),
        pytest.param(GOOD, {"tarSize": 2**60}, "manifest cannot be read", id="declares-no-bound"),
        pytest.param(GOOD + bytes(2**20), {}, "does not end", id="endless-zeros"),
    ],
)
def test_a_bad_archive_is_refused_before_any_server_is_looked_for(tmp_path, tar, options, message):
    file = stored(tmp_path, tar, **options)
    assert message in cli("restore", file, "--into", "root:b", "--kubeconfig", tmp_path / "none", code=1)


def test_an_archive_without_its_manifest_is_not_listed(tmp_path):
    file = stored(tmp_path, GOOD)
    assert [
        (i["url"], i["cluster"], i["path"])
        for i in json.loads(cli("archives", "list", tmp_path, "-o", "json"))["items"]
    ] == [(str(file), "c1", "root:a")]
    Path(f"{file}.json").unlink()
    assert "No archive is in" in cli("archives", "list", f"file://{tmp_path}")
    assert "has no manifest" in cli("archives", "show", file, code=1)


def test_a_path_cannot_drive_the_terminal(tmp_path):
    path = "root:\x1b[2J\n"
    file = stored(tmp_path, consistent(path=path), path=path)
    for output in (cli("archives", "list", tmp_path), cli("archives", "show", file)):
        assert "[2J" in output
        assert "\x1b" not in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        pytest.param("backup root:a --to {tmp}", "either --recipient", id="no-choice"),
        pytest.param("archive root:a --to {tmp} --plaintext --recipient age1x", "either --recipient", id="both"),
        pytest.param("backup root:a --to {tmp} --recipient age1x", "is no age public key", id="bad-recipient"),
        pytest.param("backup root:a --to {tmp} --recipient {secret}", "was given a private key", id="private-key"),
        pytest.param("backup root:a --to ftp://x/y --plaintext", "is no store", id="unknown-scheme"),
        pytest.param("backup root:a --to s3:/bucket --plaintext", "is no store", id="one-slash"),
        pytest.param("backup root:a --to {tmp}/junk --plaintext", "cannot use", id="a-file-for-a-folder"),
        pytest.param("archives list {tmp}/typo", "does not exist", id="no-store"),
        pytest.param("archives verify {tmp}/typo.tar.zst", "does not exist", id="no-archive"),
        pytest.param("restore {tmp} --into root:a", "is not one archive", id="a-store-for-an-archive"),
        pytest.param("restore {tmp} --into root:Team", "no path for a new workspace", id="bad-name"),
        pytest.param("restore {tmp} --into root:a --identity {tmp}/junk", "no age identity file", id="bad-identity"),
    ],
)
def test_bad_flags(tmp_path, line, message):
    secret = str(pyrage.x25519.Identity.generate())
    (tmp_path / "junk").write_text(secret[:-1])
    output = cli(*line.format(tmp=tmp_path, secret=secret).split(), code=1)
    assert message in output
    assert secret[:-1] not in output


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "obstore", None)
    for name in [name for name in sys.modules if name.startswith("vwgate.archive.")]:
        monkeypatch.delitem(sys.modules, name)
    assert 'pip install ".[archive]"' in cli("archives", "list", tmp_path, code=1)


async def test_the_kept_archive_of_version_1_can_be_read():
    """Never make this file again. It stands for the archives that users have."""
    [file] = KEPT.glob("*/*.age")
    identity = pyrage.x25519.Identity.from_str((KEPT / "test-key.txt").read_text().splitlines()[-1])
    with closing(Spool()) as spool:
        archive = await verify(await locate(str(file)), [identity], spool)
        objects = {str(entry): json.loads(archive.content(entry)) for entry in archive.entries}
    assert (archive.stored.manifest.path, [*archive.children]) == ("root:shop", ["team"])
    assert objects["secrets/password in default"]["data"] == {"password": "aHVudGVyMg=="}
    assert objects["widgets.example.com/first in default"]["status"] == {"ready": True}


async def test_a_store_that_changes_the_bytes_gets_no_manifest(tmp_path):
    class Forgetful(Folder):
        async def create(self, key, content):
            await super().create(key, content)
            Path(self.url_of(key)).write_bytes(b"abd")

    manifest = msgspec.convert(
        DESCRIPTION | {"encrypted": False, "size": 3, "sha256": "", "tarSize": 1}, layout.Manifest
    )
    with closing(TemporaryStream()) as temporary:
        temporary.write(b"abc")
        with pytest.raises(UserError, match="does not hold what was written"):
            await publish(Forgetful(str(tmp_path)), temporary, manifest)
        [file] = tmp_path.glob("*/*")
        with pytest.raises(UserError, match="cannot write"):
            await Folder(str(tmp_path)).create(f"c1/{file.name}", temporary)
    assert file.read_bytes() == b"abd"


def test_nothing_is_spooled_in_the_clear():
    with closing(Spool()) as spool:
        slot = spool.put(b"hunter2" * 100)
        spool._file.seek(0)
        assert b"hunter2" not in spool._file.read()
        assert spool.get(slot) == b"hunter2" * 100


@given(st.text(min_size=1), st.text(min_size=1), st.integers(1, 200))
def test_member_names_are_safe_and_distinct(one, other, times):
    resource = Resource("g" * 253, "v1", "things")
    names = [layout.member_name(resource, text * times, text * times) for text in (one, other)]
    assert (names[0] == names[1]) == (one == other)
    assert len(parts := names[0].split("/")) == 4
    assert not any(part.startswith((".", "-")) for part in parts)
    assert (
        tarfile.TarInfo.frombuf(tarfile.TarInfo(names[0]).tobuf(tarfile.USTAR_FORMAT), "ascii", "strict").name
        == names[0]
    )


@pytest.mark.parametrize("value", [b'{"x":[1, 2.50]}', DEEP], ids=["shallow", "deep"])
def test_json_is_taken_apart_without_a_change(value):
    fields = {"a": b'"[{"', "b": value, "c": b"[0]", "d": b"1e400"}
    assert fields_of(joined(fields)) == fields
    assert elements_of(b"[%b]" % b" , ".join(fields.values())) == [*fields.values()]
