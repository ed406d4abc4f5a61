"""prune, erase and get, with a real gateway, real runs and a real bucket."""

import json
import re
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.archives import Space, archives_in
from tests.support.kcp import CONFIGMAPS, LC, MERGE, kubectl_command, ok, run, vwgate
from tests.support.stores import FakeGateway, day, put
from vwgate.archive.store.catalog import complete_keys
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.keeping import KeepRules


@pytest.fixture(scope="module")
def tenants(box):
    """A parent with a child, and a stranger whose LogicalCluster says that it is that child."""
    org, stranger = Space.new(box), Space.new(box)
    team = Space.new(box, parent=org.path)
    lie = {"metadata": {"annotations": {"kcp.io/path": team.path}}, "spec": {"owner": {"cluster": org.cluster}}}
    ok(stranger.client.patch(stranger.url(f"{LC}/cluster"), json=lie, headers=MERGE))
    return org, team, stranger


def clusters_in(store):
    return sorted(item["cluster"] for item in archives_in(store))


def test_holds_and_a_stranger_s_archives_outlast_prune_and_erase(box, admin, tenants, tmp_path):
    org, team, stranger = tenants
    for _ in range(2):
        admin("backup", org.path, "--recursive", "--to", tmp_path, "--plaintext")
        admin("backup", stranger.path, "--to", tmp_path, "--plaintext")
    items = json.loads(admin("archives", "list", tmp_path, "--workspace", team.path, "-o", "json"))["items"]
    assert [item["cluster"] for item in items] == [team.cluster] * 2
    prune = ("archives", "prune", tmp_path, "--keep-last", "1")
    erase = ("archives", "erase", tmp_path, "--workspace", org.path, "--yes")
    assert "pass --yes" in admin(*prune, code=1)
    assert 'verb "legal-hold"' in vwgate(box.kubeconfig("user-1"), *erase, code=1)

    # The hold is on a copy, which has another cluster and another path.
    admin("restore", items[0]["url"], "--into", copy := f"{stranger.path}-copy")
    admin("legal-hold", "set", copy, "--reason", "case 7", "--yes")
    admin(*prune, "--yes")
    assert f"the legal hold on {copy} covers it" in admin(*erase, code=1)
    assert clusters_in(tmp_path) == sorted([org.cluster, team.cluster] * 2 + [stranger.cluster])

    admin("legal-hold", "clear", copy, "--yes")
    assert "Would delete 4 in all" in admin(*erase, "--dry-run")
    assert len(json.loads(admin(*erase, "-o", "json"))["deleted"]) == 4
    assert clusters_in(tmp_path) == [stranger.cluster]


def test_kubectl_creates_what_get_prints(box, admin, tenants, key, tmp_path):
    org, team, _ = tenants
    team.add("/api/v1/namespaces", "shop")
    for place in (CONFIGMAPS, CONFIGMAPS.replace("default", "shop")):
        team.add(place, "settings", data={"on": "y", "place": place, "controls": "\x1b[2J\x9b2J"})
    admin("backup", team.path, "--to", tmp_path, "--recipient", key.public)
    get = ("archives", "get", archives_in(tmp_path)[0]["url"], "--identity", key.file)
    assert "in default, shop; choose with -n" in admin(*get, "cm/settings", code=1)
    assert "has no 'cm/typo'" in admin(*get, "cm/typo", code=1)
    text = admin(*get, "ConfigMap/settings", "-n", "default")
    assert text.replace("\n", "").isprintable()
    run(kubectl_command(box, "admin", f"/clusters/{org.cluster}", "create", "-f", "-"), input=text)
    assert org.get(f"{CONFIGMAPS}/settings")["data"] == team.get(f"{CONFIGMAPS}/settings")["data"]


def test_the_guide(box, admin, tmp_path):
    space = Space.new(box)
    admin("backup", space.path, "--to", tmp_path / "archives", "--plaintext")
    page = (Path(__file__).parents[2] / "docs/guides/erase.md").read_text().replace("acme", space.name)
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", page))
    env = {"KUBECONFIG": box.gateway_kubeconfig, "KUBECACHEDIR": tmp_path / "cache"}
    printed = run(["bash", "-euc", f"exec 2>&1\n{script}"], cwd=tmp_path, env=env)
    assert "Deleted 1 in all" in printed
    assert "Warning" not in printed
    assert [*tmp_path.glob("archives/*/*")] == []


@pytest.fixture
def s3(minio, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return minio


async def test_what_object_lock_refuses_is_reported_and_not_hidden(s3):
    folder = Folder(f"s3://{(bucket := s3.bucket(locked=True))}/kcp")
    made = [await put(folder, "org", "root:org", at=day(number)) for number in (0, 1)]
    before = s3.keys(bucket)
    for sweeper, refused in (
        (await FakeGateway().sweep(folder).prune(KeepRules(last=1)), made[:1]),
        (await FakeGateway().sweep(folder).erase("root:org"), made),
    ):
        assert (sweeper.deleted, {one.url for one in sweeper.left}) == ([], {one.url for one in refused})
        assert all("WORM protected" in one.reason for one in sweeper.left)
    assert s3.keys(bucket) == before


async def test_a_locked_parent_keeps_its_child(s3):
    folder, made = Folder(f"s3://{(bucket := s3.bucket(lockable=True))}"), []
    for number in range(3):
        made.append(await put(folder, "org", "root:org", at=day(number), series=f"s{number}"))
        made.append(await put(folder, "team", "root:org:team", "org", day(number), series=f"s{number}"))
    s3.lock(bucket, made[0].key)
    await FakeGateway().sweep(folder).prune(KeepRules(last=1, deleted=timedelta()))
    assert await complete_keys(folder) == {one.key for one in (*made[:2], *made[4:])}


async def test_erase_leaves_no_version_not_even_a_hidden_one(s3):
    folder = Folder(f"s3://{(bucket := s3.bucket(lockable=True))}")
    await put(folder, "other", "root:other")
    before = s3.keys(bucket)
    made = [await put(folder, "org", "root:org", at=day(number)) for number in (0, 1)]
    for suffix in ("", ".json"):  # as a lifecycle rule does
        s3.request("DELETE", f"/{bucket}/{made[0].key}{suffix}").raise_for_status()
    assert (await FakeGateway().sweep(folder).erase("root:org")).left == []
    assert s3.keys(bucket) == before
