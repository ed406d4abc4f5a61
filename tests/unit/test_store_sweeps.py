"""prune, erase and check on a real folder, with a fake gateway."""

import asyncio
import json
import os
import shutil
from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from proxy.api.durations import now
from tests.support.stores import FakeGateway, day, put, run_of
from vwgate.archive.store.catalog import choose_child, complete_keys, list_archives
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.keeping import KeepRules
from vwgate.archive.store.run_catalog import runs_in, write_run
from vwgate.cli import main
from vwgate.errors import UserError

LAST = KeepRules(last=1)
TREE = {"root": "root", "org": "root:org", "team": "root:org:team", "sub": "root:org:team:sub", "other": "root:other"}


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path))


@pytest.fixture
def gateway():
    return FakeGateway()


async def run(folder, number, clusters=TREE, reused=()):
    made = []
    for cluster in clusters:
        parent = TREE[cluster].rpartition(":")[0].rpartition(":")[2]
        made.append(await put(folder, cluster, TREE[cluster], parent, day(number), series=f"s{number}", in_run=True))
    await write_run(folder, run_of(day(number), *made, *reused, series=f"s{number}"))
    return made


async def left(folder):
    """Each archive, as its cluster and its day."""
    return {f"{m.cluster}{(m.started_at - day(0)).days}" for _, _, m in (await list_archives(folder))[0]}


def files(place):
    return {str(path.relative_to(place)) for path in place.rglob("*") if path.is_file()}


async def test_prune_keeps_an_old_archive_that_the_last_run_reuses(folder, gateway):
    first = await run(folder, 0)
    await put(folder, "team", TREE["team"], "org", day(1))
    await run(folder, 2, ["other"], first[:-1])
    await gateway.sweep(folder).prune(LAST)
    assert await left(folder) == {"root0", "org0", "team0", "team1", "sub0", "other0", "other2"}
    assert [one.series async for one in runs_in(folder)] == ["s2"]


async def test_prune_beside_a_run_leaves_all_that_the_run_will_name(folder, gateway):
    await run(folder, 0)
    last = await run(folder, 1)
    written = await put(folder, "other", TREE["other"], at=day(2), series="s2", in_run=True)
    await put(folder, "other", TREE["other"], at=day(3))
    await gateway.sweep(folder).prune(LAST)
    assert {one.key for one in (*last, written)} <= await complete_keys(folder)
    assert not any(name.endswith("0") for name in await left(folder))


@pytest.mark.parametrize(
    ("rules", "living", "stays"),
    [
        pytest.param(LAST, (), True, id="for-ever-by-default"),
        pytest.param(KeepRules(deleted=timedelta(days=36500)), (), True, id="not-yet"),
        pytest.param(KeepRules(deleted=timedelta(days=1)), (), False, id="expired"),
        pytest.param(KeepRules(deleted=timedelta(days=1)), {"other"}, True, id="the-gateway-still-has-it"),
        pytest.param(KeepRules(last=2, deleted=timedelta(days=1)), (), True, id="a-kept-parent-needs-it"),
    ],
)
async def test_a_deleted_workspace(folder, gateway, tmp_path, rules, living, stays):
    await run(folder, 0, ["root", "other"])
    await run(folder, 1, ["root"])
    gateway.living = living
    await gateway.sweep(folder).prune(rules)
    assert len([*tmp_path.rglob("other*")]) == 2 * stays


async def test_a_hold_that_was_lost_with_its_kcp_still_keeps(folder, gateway):
    made = [await put(folder, "org", TREE["org"]), await put(folder, "team", TREE["team"], "org")]
    first = run_of(day(1), *made)
    await write_run(
        folder, replace(first, workspaces=[first.workspaces[0], replace(first.workspaces[1], legal_hold=True)])
    )
    await write_run(folder, run_of(day(2)))
    await gateway.sweep(folder).prune(rules := KeepRules(deleted=timedelta()))
    assert await left(folder) == {"org0", "team0"}
    await put(folder, "liar", "root:liar", at=day(3), restored_from="team")
    await gateway.sweep(folder).prune(rules)
    assert await left(folder) == {"org0", "team0", "liar3"}
    await put(folder, "new", TREE["team"], at=day(3), restored_from="team")
    await gateway.sweep(folder).prune(rules)
    assert await left(folder) == {"liar3", "new3"}


@pytest.mark.parametrize(
    ("hold", "more", "covered"),
    [
        pytest.param(("root:org:team", "team"), {}, "org team sub", id="above-and-below"),
        pytest.param(("root:org:team", "new"), {}, "org team sub", id="a-new-cluster-at-the-path"),
        pytest.param(("root:copy", "new"), {"covers": ["team"]}, "org team sub", id="restored-elsewhere"),
        pytest.param(("root:copy", "new"), {"covers": ["between"]}, "other between", id="restored-twice"),
        pytest.param(("root:or", "new"), {}, "", id="only-its-name-is-alike"),
    ],
)
@pytest.mark.parametrize("command", ["prune", "erase"])
async def test_what_a_legal_hold_covers(folder, gateway, command, hold, more, covered):
    for number in (0, 1):
        await run(folder, number)
        await put(folder, "between", "root:between", at=day(number), restored_from="other")
    gateway.hold(*hold, **more)
    if command == "prune":
        await gateway.sweep(folder).prune(LAST)
    else:
        reasons = {one.reason for one in (await gateway.sweep(folder).erase("root")).left}
        assert reasons == {f"the legal hold on {hold[0]} covers it"}
    expected = {*covered.split(), *["root"] * (command == "erase")}
    assert {name[:-1] for name in await left(folder) if name.endswith("0")} == expected


async def test_a_tenant_cannot_leave_a_hold_by_editing_its_path(folder, gateway):
    for number in (0, 1):
        await put(folder, "liar", "root:elsewhere", at=day(number), confirmed=False)
    gateway.hold("root:org", "org")
    await gateway.sweep(folder).prune(LAST)
    gateway.hold("root:org", "org", covers=["liar"])
    await gateway.sweep(folder).erase("liar")
    assert await left(folder) == {"liar0", "liar1"}


@pytest.mark.parametrize("command", [lambda s: s.prune(KeepRules(deleted=timedelta())), lambda s: s.erase("root:org")])
async def test_nothing_is_deleted_unless_all_agree(folder, gateway, tmp_path, command):
    def refuse(_):
        raise UserError("answer y")

    await run(folder, 0)
    await run(folder, 1, ["root", "org"])
    before = files(tmp_path)
    assert (await command(gateway.sweep(folder, dry_run=True, confirm=refuse))).deleted
    with pytest.raises(UserError, match="answer y"):
        await command(gateway.sweep(folder, confirm=refuse))
    with pytest.raises(UserError, match="a legal hold was set on root:org"):
        await command(gateway.sweep(folder, confirm=lambda _: gateway.hold("root:org", "org")))
    gateway.paused = True
    with pytest.raises(UserError, match="deletions are paused"):
        await command(gateway.sweep(folder))
    gateway.holds = None
    with pytest.raises(UserError, match="without the gateway's list of legal holds"):
        await command(gateway.sweep(folder))
    assert files(tmp_path) == before


async def test_only_our_own_old_leftovers_go(folder, gateway, tmp_path):
    stored = await put(folder, "org", TREE["org"])
    name, ours = stored.key.removeprefix("org/"), "org/20250101T000000Z-{:016}.tar.zst{}".format
    theirs = [
        "notes.txt",
        "org/notes.json",
        "org/mine.tar.zst",
        f"org/._{name}",
        f"downloads/{name}",
        f"org/old/{name}",
    ]
    leftovers, writing = [ours(1, ""), ours(2, ".age.json"), ours(3, ".age#1")], ours(4, "")
    for key in (*theirs, *leftovers, writing):
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).write_text("x")
    shutil.copytree(
        tmp_path / "org", tmp_path / "0123456789abcdef", ignore=lambda _, names: {*names} - {name, f"{name}.json"}
    )
    for key in files(tmp_path) - {writing}:
        os.utime(tmp_path / key, (0, 0))
    before = files(tmp_path)
    await gateway.sweep(folder).prune(LAST)
    assert before - files(tmp_path) == {*leftovers}
    [copy] = (await gateway.sweep(folder).erase("root:org")).left
    assert "remove it yourself" in copy.reason
    assert files(tmp_path) == {
        *theirs,
        "_paths/org@root.org",
        f"0123456789abcdef/{name}",
        f"0123456789abcdef/{name}.json",
    }


async def test_a_damaged_archive_keeps_what_it_may_need(folder, gateway, tmp_path):
    first = await run(folder, 0)
    await run(folder, 1)
    (tmp_path / f"{first[2].key}.json").write_text('{"version": 2}')
    await gateway.sweep(folder).prune(LAST)
    assert {name for name in await left(folder) if name.endswith("0")} == {"sub0"}
    assert (tmp_path / first[2].key).exists()
    assert "version 2" in gateway.warnings[0]


class KilledError(Exception):
    pass


@pytest.mark.parametrize("command", [lambda s: s.prune(LAST), lambda s: s.erase("org")], ids=["prune", "erase"])
async def test_killed_at_any_moment_it_can_be_run_again(gateway, tmp_path, command):
    class Mortal(Folder):
        async def delete(self, key):
            if next(self.steps) >= self.last:
                raise KilledError
            self._delete(key)

    for number in (0, 1):
        await run(Folder(str(tmp_path / "first")), number)
    for key in files(tmp_path):
        os.utime(tmp_path / key, (0, 0))
    outcomes = []
    for last in count():
        folder = Mortal(str(place := shutil.copytree(tmp_path / "first", tmp_path / str(last))))
        folder.steps, folder.last = count(), last
        with suppress(KilledError):
            await command(gateway.sweep(folder))
            break
        archives = (await list_archives(folder))[0]
        if len([*place.glob("_runs/*")]) == 1:  # prune has begun
            for _, _, parent in archives:
                for child in {"root": ["org", "other"], "org": ["team"], "team": ["sub"]}.get(parent.cluster, ()):
                    assert choose_child(parent, child, archives).manifest.series == parent.series
        await command(gateway.sweep(Folder(str(place))))
        outcomes.append({key for key in files(place) if not key.startswith("_paths")})
    assert last > 10
    assert outcomes == [{key for key in files(place) if not key.startswith("_paths")}] * last


async def test_erase_takes_only_what_is_surely_the_tenant_s(folder, gateway, tmp_path):
    await run(folder, 0)
    await put(folder, "team", "root:hiding", at=day(1), confirmed=False)
    await put(folder, "other", "root:org:x", "org", day(1), confirmed=False)
    await put(folder, "claims", "root:org:y", "org", confirmed=False)
    await put(folder, "copy", "root:copy", restored_from="team")
    gateway.living = {"root:org"}
    [doubtful] = (await gateway.sweep(folder).erase("root:org")).left
    assert "erase --workspace claims" in doubtful.reason
    assert await left(folder) == {"root0", "other0", "other1", "claims0", "copy0"}
    assert [*tmp_path.rglob("*org*"), *tmp_path.rglob("team*")] == []
    assert ["archive it again" in gateway.warnings[0], "--workspace copy" in gateway.warnings[1]] == [True, True]
    with pytest.raises(UserError, match="has no archive of root:typo"):
        await gateway.sweep(folder).erase("root:typo")


async def test_erase_of_a_path_that_several_clusters_had(folder, gateway):
    await put(folder, "first", "root:a", at=day(1))
    await put(folder, "again", "root:a", at=day(2), restored_from="first")
    with pytest.raises(UserError, match="several clusters"):
        await gateway.sweep(folder).erase("root:a")
    await gateway.sweep(folder).erase("first")
    assert await left(folder) == {"again2"}
    await gateway.sweep(folder).erase("root:a")
    assert await left(folder) == set()


def test_prune_without_a_rule_is_refused(tmp_path):
    for flags in ([], ["--keep-last", "0"]):
        assert "no rule" in CliRunner().invoke(main, ["archives", "prune", str(tmp_path), "--yes", *flags]).output


async def test_check(folder, tmp_path):
    async def check(age="1d"):
        words = ["archives", "check", str(tmp_path), "--max-age", age, "-o", "json"]
        result = await asyncio.to_thread(CliRunner().invoke, main, words)
        return result.exit_code, {one["cluster"]: one["problem"] for one in json.loads(result.stdout)["items"]}

    assert await check() == (1, {})
    made = await run(folder, 0)
    assert (await check())[1].keys() == TREE.keys()
    await write_run(folder, good := run_of(now() - timedelta(hours=1), *made))
    assert await check() == (0, {})
    failed = replace(good.workspaces[1], checked_at=day(0), error="its shard is down")
    await write_run(folder, run_of(now(), types=["root:t"], workspaces=[failed]))
    (tmp_path / made[2].key).unlink()
    missing = f"its archive {made[2].key} is missing"
    assert await check() == (1, {"org": "its last good run is too old: its shard is down", "team": missing})
