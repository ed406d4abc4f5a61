"""Finding a workspace's archives, whatever its tenant or another has made their manifests say."""

import asyncio
import json
import shutil
from datetime import datetime, timedelta

import msgspec
import pytest
from click.testing import CliRunner

from proxy.api.durations import timestamp
from tests.support.stores import day, put, run_of
from vwgate.archive.store.catalog import choose_child, complete_keys, list_archives
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.keeping import KeepRules, by_rules
from vwgate.archive.store.run_catalog import Absence, last_run, write_run
from vwgate.archive.store.search import choose_archive, find_archives, known_paths, matching
from vwgate.archive.tarball import zstd
from vwgate.cli import main
from vwgate.errors import UserError

LONG = "root:acme" + ":very-long-name" * 20


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path))


@pytest.fixture(params=["with-paths", "copied-without-paths"])
async def filled(folder, tmp_path, request):
    await put(folder, "acme", "root:acme", at=day(1))
    await put(folder, "acme", "root:hidden", at=day(2), confirmed=False)
    await put(folder, "team", "root:acme:team", "acme")
    await put(folder, "deep", LONG, "unarchived")
    await put(folder, "near", "root:acme-two")
    await put(folder, "liar", "root:liar")
    await put(folder, "liar", "root:acme", "acme", at=day(3), confirmed=False)
    await put(folder, "claims", "root:acme", at=day(4), confirmed=False)
    await put(folder, "old", "root:old", series="s", confirmed=False)
    await put(folder, "oldchild", "root:elsewhere", "old", at=day(1), series="s", confirmed=False)
    await put(folder, "stranger", "root:stranger", "old", confirmed=False)
    await put(folder, "first", "root:twice")
    await put(folder, "firstchild", "root:twice:a", "first")
    await put(folder, "second", "root:twice", at=day(2))
    await put(folder, "secondchild", "root:twice:a", "second")
    if request.param != "with-paths":
        shutil.rmtree(tmp_path / "_paths")
    return folder


@pytest.mark.parametrize(
    ("workspace", "below", "own", "unconfirmed"),
    [
        pytest.param("root:acme", False, "acme acme", "claims", id="path"),
        pytest.param(":root:acme", False, "acme acme", "claims", id="path-as-kubectl-ws-writes-it"),
        pytest.param("root:hidden", False, "", "", id="a-path-that-a-known-cluster-made-up"),
        pytest.param("acme", False, "acme acme", "", id="cluster"),
        pytest.param(LONG, False, "deep", "", id="too-long-for-a-file-name"),
        pytest.param("root:acme", True, "acme acme deep team", "claims", id="below-a-path"),
        pytest.param("acme", True, "acme acme team", "claims deep", id="below-a-cluster"),
        pytest.param("root:old", True, "", "old oldchild stranger", id="an-earlier-release-by-path"),
        pytest.param("old", True, "old oldchild", "stranger", id="an-earlier-release-by-cluster"),
        pytest.param("first", True, "first firstchild", "", id="not-below-its-namesake"),
    ],
)
async def test_which_archives_are_a_workspace_s(filled, workspace, below, own, unconfirmed):
    if below:
        found = matching((await list_archives(filled))[0], await known_paths(filled), workspace, below=True)
        assert found == ({*own.split()}, {*unconfirmed.split()})
    else:
        found = await find_archives(filled, workspace)
        assert [[one.manifest.cluster for one in some] for some in found[:2]] == [own.split(), unconfirmed.split()]


async def test_the_manifests_of_others_are_not_read(folder, tmp_path):
    await put(folder, "acme", "root:acme")
    other = await put(folder, "other", "root:other")
    (tmp_path / f"{other.key}.json").write_text("damaged")
    assert (await find_archives(folder, "root:acme")).problems == []
    assert len((await find_archives(folder, "root:other")).problems) == 1


async def test_which_archive_is_restored(filled):
    async def chosen(workspace, at=None):
        manifest = (await choose_archive(filled, workspace, at, warnings.append)).manifest
        return manifest.cluster, manifest.started_at

    warnings = []
    assert await chosen("root:acme", day(1.5)) == ("acme", day(1))
    assert await chosen("root:twice", day(1)) == ("first", day(0))
    assert await chosen("old") == ("old", day(0))
    assert warnings == []
    assert await chosen("root:acme") == ("acme", day(2))
    assert "claims" in warnings[0]
    for words, message in [
        (("root:twice",), "several clusters .* first .* second"),
        (("root:old",), "could edit .* old"),
        (("root:acme", day(0)), "first archive of root:acme is from 2026-01-02"),
        (("root:typo",), "has no archive"),
        (("../x",), "is no workspace"),
    ]:
        with pytest.raises(UserError, match=message):
            await chosen(*words)


async def test_the_child_of_a_parent_that_runs_reuse(folder):
    parent = (await put(folder, "acme", "root:acme", at=day(5), in_run=True)).manifest
    made = [await put(folder, "team", "root:acme:team", "acme", at=day(n), in_run=True) for n in (1, 2, 6, 8)]
    assert choose_child(parent, "team", made) is made[1]
    assert choose_child(parent, "team", made, day(7)) is made[2]


async def test_the_last_run_is_found_by_time_and_types(folder):
    archive = await put(folder, "acme", "root:acme")
    assert await last_run(folder) is None
    tick = timedelta(microseconds=1)
    runs = [run_of(day(0) + n * tick, archive, series=f"s{9 - n}") for n in range(3)]
    for run in (*runs, typed := run_of(day(1), types=["root:tenant"])):
        await write_run(folder, run)
    assert await last_run(folder) == typed
    assert await last_run(folder, types=[]) == runs[2]
    assert await last_run(folder, day(0) + tick) == runs[1]
    assert await last_run(folder, day(-1)) is None
    assert await complete_keys(folder) == {archive.key}


async def test_a_workspace_is_gone_only_if_a_run_could_have_seen_it(folder, tmp_path):
    await write_run(folder, run_of(day(0), archive := await put(folder, "acme", "root:acme")))
    await write_run(folder, run_of(day(1), errors=["a shard is down"]))
    run = await last_run(folder)
    assert [(e.archive, e.checked_at, bool(e.error)) for e in run.workspaces] == [(archive.key, day(0), True)]
    assert run.gone == {}
    for number in (2, 3):
        await write_run(folder, run_of(day(number)))
    assert (await last_run(folder)).gone == {"acme": Absence(day(2))}
    shutil.rmtree(tmp_path / "acme")
    await write_run(folder, run_of(day(4)))
    assert (await last_run(folder)).gone == {}


async def test_a_damaged_catalogue_is_named(folder, tmp_path):
    await write_run(folder, run := run_of(day(0)))
    (tmp_path / run.key).write_bytes(b"junk")
    with pytest.raises(UserError, match=f"cannot read the run .*{run.series}"):
        await last_run(folder)


async def test_a_claim_is_listed_only_for_want_of_a_confirmed_archive(filled):
    for workspace, clusters in (("root:acme", {"acme"}), ("root:old", {"old"})):
        words = ["archives", "list", filled.url, "--workspace", workspace, "-o", "json"]
        result = await asyncio.to_thread(CliRunner().invoke, main, words)
        assert {item["cluster"] for item in json.loads(result.stdout)["items"]} == clusters
        assert "their tenant could edit" in result.stderr


@pytest.mark.parametrize("edge", ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"])
async def test_a_time_that_no_date_in_utc_can_hold_is_the_first_or_the_last(folder, edge):
    moment, run = datetime.fromisoformat(edge), run_of(day(1), series="s")
    await write_run(folder, run)
    assert await last_run(folder, moment) == (run if moment.year > 1 else None)
    assert timestamp(moment) == edge[:19] + "Z"
    assert {*by_rules([(moment, "a")], KeepRules(daily=1))} == {"a"}


async def test_a_catalogue_cannot_make_a_prune_delete_outside_its_folder(folder, tmp_path):
    await write_run(folder, run := run_of(day(1), series="s"))
    (tmp_path / run.key).write_bytes(zstd.compress(msgspec.json.encode(run_of(day(1), series="s/../../../other"))))
    with pytest.raises(UserError, match=r"cannot read the run .*series"):
        await last_run(folder)
