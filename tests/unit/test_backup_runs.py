"""Runs of `backup --all` on two fake shards, with the faults that a real kcp shows rarely."""

import json
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import pyrage
import pytest

from bench.fake_workspaces import BINDINGS, CLUSTERS, CRDS, WORKSPACES, FakeKcp
from proxy.api.records import RECORD_ANNOTATION, SIGNATURE_ANNOTATION, LegalHold, Record, sign
from proxy.api.tenancy import TenancyIdentity
from proxy.client.backoff import Backoff
from tests.support.archives import members
from tests.support.wire import MemoryServer
from vwgate.archive.backup import Destination
from vwgate.archive.progress import ProgressBar
from vwgate.archive.runs.backup_all import Runner
from vwgate.archive.runs.rebuild import Rebuild
from vwgate.archive.runs.shard_listing import ShardAccess, ShardListing
from vwgate.archive.spool import Spool
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.run_catalog import last_run
from vwgate.archive.subtree import back_up
from vwgate.errors import UserError

KEY, THEN = b"key", datetime(2026, 1, 2, tzinfo=UTC)
CONFIGMAPS, THINGS = "v1/configmaps", "example.com/v7/things"
EVERY_PATH = {"root", "root:a", "root:b", "root:b:c"}


class World:
    """root has a and b, and b has c. Only the cluster of b is on the second shard, and so the Workspace of c."""

    def __init__(self, store):
        self.store, self.faults, self.recipients = store, {}, []
        self.one, self.two = FakeKcp(), FakeKcp()
        self.server = MemoryServer(self._answer)
        self.one.add_cluster("root")
        for parent, name, at, home in (
            ("root", "a", self.one, self.one),
            ("root", "b", self.one, self.two),
            ("cb", "c", self.two, self.one),
        ):
            at.add_workspace(parent, name, f"c{name}", type_name=f"of-{name}")
            home.add_cluster(f"c{name}", parent, name)
            home.put(f"c{name}", CONFIGMAPS, "settings")

    async def _answer(self, exchange):
        for piece, fault in [*self.faults.items()]:
            if piece in exchange.path and (code := fault() if callable(fault) else fault):
                return exchange.refuse(code)
        shard = self.two if exchange.path.startswith("/two") or "/clusters/cb/" in exchange.path else self.one
        code, document = shard.answer(exchange.path.removeprefix("/one").removeprefix("/two"), exchange.query)
        return exchange.reply(code, msgspec.json.encode(document))

    @property
    def destination(self):
        return Destination(Folder(str(self.store)), self.recipients)

    async def run(self, *types):
        """What came of each workspace, by its path."""
        shards = {name: ShardAccess(self.server.backend, f"/{name}") for name in ("one", "two")}
        items, listing = [], ShardListing(shards, TenancyIdentity(":hash", KEY))
        self.server.requests.clear()
        await Runner(listing, self.destination, ProgressBar(), items.append).run(types)
        self.entries = {entry.path: entry for entry in (await last_run(self.destination.folder)).workspaces}
        return {item.path: item.result for item in items}

    async def paths(self, result="Archived", *types):
        return {path for path, found in (await self.run(*types)).items() if found == result}

    def archive(self, path):
        return members(self.store / self.entries[path].archive)

    def index(self, path):
        return json.loads(self.archive(path)["index.json"])

    def define_things(self, cluster="ca"):
        spec = {"group": "example.com", "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"}}
        spec["versions"] = [{"name": "v7", "served": True, "storage": True}]
        status = {"conditions": [{"type": "Established", "status": "True"}]}
        self.one.put(cluster, CRDS, "things.example.com", spec=spec, status=status)

    def bind(self, group="example.com", resource="things", versions=("v7",)):
        bound = {"group": group, "resource": resource, "storageVersions": versions}
        self.one.put("ca", BINDINGS, "things", status={"boundResources": [bound]})


@pytest.fixture
async def world(tmp_path, monkeypatch):
    monkeypatch.setattr(Backoff, "delay", lambda *_: 0)
    return World(tmp_path)


def recorded(key=KEY, **fields):
    text = Record(version=2, changed_at=THEN, cluster="ca", parent="root", name="a", uid="root-a", **fields).encode()
    return {"annotations": {RECORD_ANNOTATION: text, SIGNATURE_ANNOTATION: sign(key, text)}}


async def test_a_second_run_writes_nothing_and_asks_no_workspace_for_its_objects(world):
    assert await world.paths() == EVERY_PATH
    first = world.entries
    assert await world.paths("Unchanged") == EVERY_PATH
    assert not [one.path for one in world.server.requests if one.path.endswith("/configmaps") and "*" not in one.path]
    for path, entry in world.entries.items():
        assert (entry.archive, entry.checked_at > first[path].checked_at) == (first[path].archive, True)


@pytest.mark.parametrize(
    ("prepare", "change"),
    [
        pytest.param(None, lambda w: w.one.put("ca", CONFIGMAPS, "settings", status={"a": 1}), id="an-update"),
        pytest.param(None, lambda w: w.one.remove("ca", CONFIGMAPS, "settings"), id="a-deletion"),
        pytest.param(None, lambda w: w.one.put("ca", "v1/secrets", "first"), id="the-first-of-a-kind"),
        pytest.param(World.define_things, lambda w: w.one.put("ca", THINGS, "x"), id="a-kind-of-its-own"),
        pytest.param(World.bind, lambda w: w.one.put("ca", THINGS, "x"), id="a-bound-kind"),
        pytest.param(World.bind, lambda w: w.faults.update({"*/apis/example.com": 500}), id="its-kind-is-in-doubt"),
        pytest.param(None, lambda w: (w.store / w.entries["root:a"].archive).unlink(), id="its-archive-is-lost"),
        pytest.param(
            lambda w: w.one.put("ca", CONFIGMAPS, "x", {"resourceVersion": "9", "managedFields": [{"time": "1"}]}),
            lambda w: w.one.put("ca", CONFIGMAPS, "x", {"resourceVersion": "9", "managedFields": [{"time": "2"}]}),
            id="the-same-version-after-a-restore-of-etcd",
        ),
    ],
)
async def test_a_change_is_found_in_its_workspace_only(world, prepare, change):
    prepare and prepare(world)
    await world.run()
    change(world)
    assert await world.paths() == {"root:a"}


async def test_what_its_workspace_says_is_part_of_it(world):
    await world.run()
    world.one.add_workspace("root", "a", "ca", {"labels": {"customer": "7"}})
    assert await world.paths() == {"root", "root:a"}
    assert world.index("root:a")["labels"] == {"customer": "7"}


async def test_a_new_key_or_a_failed_list_archives_all_that_it_touches(world):
    await world.run()
    world.faults["/one/clusters/*/api/v1/secrets"] = 500
    world.one.put("ca", "v1/secrets", "unseen")
    assert await world.paths() == EVERY_PATH - {"root:b"}
    assert "objects/secrets/unseen.json" in world.archive("root:a")
    world.faults.clear()
    world.recipients = [pyrage.x25519.Identity.generate().to_public()]
    assert await world.paths() == EVERY_PATH


async def test_an_object_that_came_after_the_lists_and_went_again_does_not_stay(world):
    def compact():
        del world.faults["/clusters/ca/api/v1/configmaps"]
        world.one.put("ca", "v1/secrets", "brief")
        return 410

    world.faults["/clusters/ca/api/v1/configmaps"] = compact
    await world.run()
    assert "objects/secrets/brief.json" in world.archive("root:a")
    world.one.remove("ca", "v1/secrets", "brief")
    assert await world.paths() == {"root:a"}


async def test_a_resource_that_is_served_from_elsewhere_is_left_out(world):
    world.bind(versions=[])
    world.faults["example.com"] = 500
    world.one.put("ca", THINGS, "of-the-provider")
    items = [
        item async for item in back_up(world.server.backend, "ca", world.destination, ProgressBar(), recursive=False)
    ]
    assert [name for name in members(world.store / items[0].stored.key) if "example.com" in name] == []


async def test_no_binding_hides_a_built_in_kind(world):
    world.bind("", "configmaps", [])
    await world.run()
    assert all("objects/configmaps/settings.json" in world.archive(path) for path in ("root:a", "root:b:c"))


async def test_one_that_fails_keeps_its_archive_and_is_tried_again(world):
    await world.run()
    before = world.entries["root:a"]
    for cluster in ("ca", "cc"):
        world.one.put(cluster, CONFIGMAPS, "new")
    world.faults["/clusters/ca/"] = 504
    results = await world.run()
    assert (results["root:a"], results["root:b:c"]) == ("Failed", "Archived")
    after = world.entries["root:a"]
    assert (after.archive, after.checked_at, "504" in after.error) == (before.archive, before.checked_at, True)
    world.faults.clear()
    assert await world.paths() == {"root:a"}


async def test_a_shard_that_is_down_fails_only_its_own(world):
    world.faults["/two/"] = 503
    assert await world.run() == {"root": "Archived", "root:a": "Archived", "cc": "Archived", "root:b": "Failed"}
    world.faults.clear()
    await world.run()
    world.faults["/two/"] = 503
    assert await world.paths("Unchanged") == EVERY_PATH - {"root:b"}
    world.one.put("cc", CONFIGMAPS, "new")
    assert await world.paths() == {"root:b:c"}
    assert (world.entries["root:b"].archive != "", world.entries["root:b:c"].parent) == (True, "cb")
    assert await world.paths("Failed") == {"root:b"}


async def test_a_shard_that_dies_during_a_run_is_not_asked_for_each_workspace(world):
    for number in range(40):
        world.one.add_workspace("root", f"w{number}", f"cw{number}")
        world.two.add_cluster(f"cw{number}", "root", f"w{number}")
    world.faults["/two/clusters/*/apis/apiextensions"] = lambda: world.faults.update({"/two/": 503})
    assert await world.paths() == EVERY_PATH - {"root:b"}
    assert len({one.path.split("/")[3] for one in world.server.requests if one.path.startswith("/two/")}) < 20


async def test_one_that_goes_during_a_run_is_no_failure(world):
    def delete():
        del world.faults["/clusters/ca/"]
        world.one.remove("ca", CLUSTERS, "cluster")

    world.faults["/clusters/ca/"] = delete
    assert (await world.run())["root:a"] == "Deleted"
    assert "root:a" not in world.entries


async def test_an_inactive_cluster_does_not_hide_the_tree(world):
    world.one.add_cluster("ca", "root", "a", {"annotations": {"core.kcp.io/inactive": "true"}})
    world.faults |= {"/one/clusters/*/apis/tenancy": 504, "/one/clusters/*/apis/apis": 504, "/clusters/ca/api/": 403}
    assert await world.paths() == EVERY_PATH - {"root:a"}


async def test_what_a_tenant_writes_moves_no_cluster(world):
    await world.run()
    world.one.add_cluster("ca", "cb", "c", {"annotations": {"kcp.io/path": "root:b:c"}})
    world.one.add_workspace("ca", "claim", "cb")
    world.one.put("ca", WORKSPACES, "mount", spec={"cluster": "cc", "mount": {}})
    assert await world.paths() == {"root:a"}
    assert {path: entry.cluster for path, entry in world.entries.items()} == {
        "root": "root",
        "root:a": "ca",
        "root:b": "cb",
        "root:b:c": "cc",
    }


@pytest.mark.parametrize(("key", "path", "confirmed"), [(KEY, "root:a", True), (b"forged", "ca", False)])
async def test_a_cluster_that_disowns_its_workspace_is_archived_all_the_same(world, key, path, confirmed):
    world.one.add_cluster("ca")
    world.one.add_workspace("root", "a", "ca", recorded(key))
    await world.run()
    assert (world.index(path)["path"], world.index(path)["confirmed"]) == ("root:a", confirmed)


async def test_a_circle_of_workspaces_ends(world):
    for cluster, parent in (("cx", "cy"), ("cy", "cx")):
        world.one.add_workspace(parent, "next", cluster)
        world.one.add_cluster(cluster, parent, "next")
    await world.run()
    assert world.entries.keys() == EVERY_PATH | {"cx", "cx:next"}


async def test_a_deletion_covers_those_below_and_a_legal_hold_is_kept(world):
    await world.run()
    world.one.add_workspace("root", "a", "ca", recorded(legal_holds=(LegalHold("case 7", "judge", THEN),)))
    world.one.add_workspace("root", "b", "cb", {"deletionTimestamp": "2026-01-02T00:00:00Z"})
    assert await world.paths() == EVERY_PATH
    assert {path for path, entry in world.entries.items() if entry.deleted_at == THEN} == {"root:b", "root:b:c"}
    index = world.index("root:a")
    assert ([hold["reason"] for hold in index["legalHolds"]], world.entries["root:a"].legal_hold) == (["case 7"], True)
    assert RECORD_ANNOTATION not in index["annotations"]


async def test_types_choose_workspaces_with_all_below_them(world):
    assert await world.paths("Archived", "root:of-b") == {"root:b", "root:b:c"}
    with pytest.raises(UserError, match="no WorkspaceType 'root:typo'"):
        await world.run("root:of-b", "root:typo")


async def test_a_recursive_backup_goes_on_below_a_child_that_times_out(world):
    world.faults["/clusters/cb/api/v1/configmaps"] = 504
    world.faults["/clusters/ca/apis/core.kcp.io"] = 503
    items = back_up(world.server.backend, "root", world.destination, ProgressBar(), recursive=True)
    results = {item.path: item.result async for item in items}
    assert results == {"root": "Archived", "root:a": "Failed", "root:b": "Failed", "root:b:c": "Archived"}


async def planned(world):
    """What `restore --all` makes of the last run, before it writes anything."""
    folder = world.destination.folder
    rebuild = await Rebuild.of(folder, None)
    with closing(Spool()) as spool:
        await rebuild.verify(folder, [], spool, ProgressBar())
    return rebuild


async def test_a_damaged_archive_costs_a_rebuild_only_its_own_tree(world):
    await world.run()
    (world.store / world.entries["root:b"].archive).write_bytes(b"damaged")
    assert [text.partition(": ")[0] for text in (await planned(world)).failures] == ["root:b", "root:b:c"]


async def test_a_rebuild_leaves_out_what_has_lost_its_workspace_and_prefers_a_whole_run(world):
    await world.run()
    world.one.remove("root", WORKSPACES, "b")
    await world.run()
    await world.run("root:of-a")
    rebuild = await planned(world)
    assert ([entry.path for entry in rebuild.deleted.values()], rebuild.failures) == (["root:b", "root:b:c"], [])
    assert "a run of root:of-a is newer" in rebuild.warnings[0]
