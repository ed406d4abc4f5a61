"""Getting back a part of a living workspace, and seeing what has changed."""

import base64
import json
import os
import pty
import re
from pathlib import Path

import pytest

from proxy.api.durations import now
from tests.support.archives import CRDS, Space, lose_the_answer, owned_by
from tests.support.kcp import APPLY, CONFIGMAPS, MERGE, ok, unique, vwgate
from vwgate.sandbox.admin import wait_for

SECRETS = "/api/v1/namespaces/default/secrets"
SHOP = "/api/v1/namespaces/shop"
NOTES = "/apis/example.com/v1/namespaces/default/notes"
APIS = "/apis/apis.kcp.io/v1alpha2"


@pytest.fixture(scope="module")
def space(box):
    space = Space.new(box)
    for name in ("lost", "also-lost", "changed", "contested", "unanswered", "shown", "gone"):
        space.add(CONFIGMAPS, name, data={"text": "one\ntwo\n"}, metadata={"labels": {"name": name}})
    for name in ("alive", "reborn", "dying"):
        owner = space.add(CONFIGMAPS, name, metadata={"finalizers": ["example.com/wait"] * (name == "dying")})
        space.add(SECRETS, f"of-{name}", metadata=owned_by(owner) | {"labels": {"owned": "yes"}})
    copy = {
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": '{"stringData":{"password":"hunter2"}}'}
    }
    space.add(SECRETS, "db", stringData={"password": "hunter2", "user": "shopkeeper"}, metadata=copy)
    applied = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "applied"}, "data": {"a": "<1>"}}
    ok(space.client.patch(space.url(f"{CONFIGMAPS}/applied?fieldManager=ci"), json=applied, headers=APPLY))
    space.add(space.define("Note", status=True), "memo", "Note", spec={"n": 1})
    ok(space.client.patch(space.url(f"{NOTES}/memo/status"), json={"status": {"read": True}}, headers=MERGE))
    space.add(NOTES.replace("default", "shop"), "order", "Note")
    return space


@pytest.fixture(scope="module")
def store(space, admin, tmp_path_factory):
    admin("backup", space.path, "--to", store := tmp_path_factory.mktemp("parts"), "--plaintext")
    return store


@pytest.fixture(scope="module")
def archive(store):
    return next(store.glob("*/*.zst"))


@pytest.fixture
def restore(box, space, archive):
    def command(words, server=None, **options):
        kubeconfig = box.kubeconfig("admin", server)
        return vwgate(kubeconfig, "restore", archive, "--into", space.path, "--existing", *words.split(), **options)

    return command


def edit(space, path, **patch):
    return ok(space.client.patch(space.url(path), json=patch, headers=MERGE))


def remove(space, *paths):
    for path in paths:
        assert space.client.delete(space.url(path)).status_code in (200, 202, 404)


def test_one_object_and_no_other(space, restore):
    remove(space, f"{CONFIGMAPS}/lost", f"{CONFIGMAPS}/also-lost")
    assert "to create" in restore("--only cm/lost --dry-run")
    assert not space.has(f"{CONFIGMAPS}/lost")
    result = json.loads(restore("--only cm/lost -o json"))
    assert (result["cluster"], result["counts"]["created"], result["warnings"]) == (space.cluster, 1, [])
    assert [space.has(f"{CONFIGMAPS}/{name}") for name in ("lost", "also-lost")] == [True, False]


def test_only_living_owners_are_linked(space, restore):
    remove(space, *(f"{SECRETS}/of-{name}" for name in ("alive", "reborn", "dying")))
    remove(space, f"{CONFIGMAPS}/reborn", f"{CONFIGMAPS}/dying")
    space.add(CONFIGMAPS, "reborn")
    assert "of-dying in default: it has no reference to ConfigMap dying" in restore("-l owned=yes")
    for name in ("alive", "reborn"):
        owners = owned_by(space.get(f"{CONFIGMAPS}/{name}"))
        assert owners.items() <= space.get(f"{SECRETS}/of-{name}")["metadata"].items()
    assert "ownerReferences" not in space.get(f"{SECRETS}/of-dying")["metadata"]
    assert "it is being deleted" in restore("--only cm/dying --overwrite --yes", code=1)


def test_overwriting_asks_and_keeps_the_uid(space, restore):
    original = space.get(f"{CONFIGMAPS}/changed")["metadata"]
    edit(space, f"{CONFIGMAPS}/changed", data={"text": "new", "more": "x"}, metadata={"finalizers": ["example.com/a"]})
    edit(space, f"{NOTES}/memo/status", status={"read": None, "lost": True})
    assert "keeps its own metadata.finalizers, data" in restore("--only cm/changed")
    assert "pass --yes" in restore("--only cm/changed --overwrite", code=1)
    assert space.get(f"{CONFIGMAPS}/changed")["data"]["text"] == "new"
    assert "memo in default: status" in restore("--only cm/changed,note/memo --overwrite", input="y\n")
    after = space.get(f"{CONFIGMAPS}/changed")
    assert (after["data"], after["metadata"]["uid"]) == ({"text": "one\ntwo\n"}, original["uid"])
    assert after["metadata"]["finalizers"] == ["example.com/a"]
    assert space.get(f"{NOTES}/memo")["status"] == {"read": True}


def test_a_concurrent_write_is_not_overwritten(space, restore, saboteur):
    async def get_there_first(_request):
        edit(space, f"{CONFIGMAPS}/contested", data={"text": "theirs"})

    edit(space, f"{CONFIGMAPS}/contested", data={"text": "new"})
    saboteur.faults["/contested?"] = get_there_first
    assert "someone changed it" in restore("--only cm/contested --overwrite --yes", saboteur.url, code=1)
    assert space.get(f"{CONFIGMAPS}/contested")["data"] == {"text": "theirs"}


def test_an_applied_object_takes_one_write_that_replaces_no_other(space, restore, saboteur):
    async def get_there_first(_request):
        space.add(CONFIGMAPS, "applied", data={"b": "theirs"})

    remove(space, path := f"{CONFIGMAPS}/applied")
    assert "1 created" in restore("--only cm/applied", saboteur.url)
    assert [seen.method for seen in saboteur.sent("fieldManager")] == ["PATCH"]
    remove(space, path)
    saboteur.answer("/applied?fieldManager=ci", 400, text="no YAML")
    assert "1 created" in restore("--only cm/applied", saboteur.url)
    assert [one["operation"] for one in space.get(path)["metadata"]["managedFields"]] == ["Apply"]
    saboteur.faults.clear()
    remove(space, path)
    saboteur.faults["/applied?"] = get_there_first
    assert "keeps its own data" in restore("--only cm/applied", saboteur.url)
    assert space.get(path)["data"] == {"b": "theirs"}


def test_a_write_whose_answer_is_lost_counts(box, space, restore, saboteur):
    remove(space, f"{CONFIGMAPS}/unanswered")
    lose_the_answer(box, saboteur, "/configmaps?fieldManager")
    assert "1 created" in restore("--only cm/unanswered", saboteur.url)
    edit(space, f"{CONFIGMAPS}/unanswered", data={"text": "new"})
    lose_the_answer(box, saboteur, "/unanswered?fieldManager")
    assert "1 overwritten" in restore("--only cm/unanswered --overwrite --yes", saboteur.url)
    assert saboteur.faults == {}


def test_diff(space, archive, admin):
    assert admin("diff", archive, "--only", "secret/db,cm/shown") == ""
    remove(space, f"{CONFIGMAPS}/gone")
    space.add(CONFIGMAPS, "added", metadata={"labels": {"name": "added"}})
    edit(space, f"{CONFIGMAPS}/shown", data={"text": "one\nthree\n"}, metadata={"labels": {"name": "other"}})
    shown = admin("diff", archive, "-l", "name in (gone,added,shown)", code=1)
    assert re.findall(r"(?m)^--- archive/configmaps/default/(.*)", shown) == ["added", "gone", "shown"]
    assert {"+  name: added", "-  name: gone", "     one", "-    two", "+    three"} <= {*shown.splitlines()}

    edit(space, f"{SECRETS}/db", stringData={"password": "swordfish"})
    shown = admin("diff", archive, "--only", "secrets", code=1)
    assert {"-  password: '*** (before)'", "+  password: '*** (after)'", "   user: '***'"} <= {*shown.splitlines()}
    for secret in ("hunter2", "swordfish", "shopkeeper"):
        assert secret not in shown
        assert base64.b64encode(secret.encode()).decode() not in shown
    assert "nothing in the archive or the workspace matches" in admin("diff", archive, "--only", "cm/typo", code=2)


def test_an_earlier_archive_is_found_by_path_and_time(space, store, admin):
    between = now()
    edit(space, f"{CONFIGMAPS}/lost", data={"text": "later"})
    admin("backup", space.path, "--to", store, "--plaintext")
    words = ("restore", store, "--workspace", space.name, "--into", space.path, "--existing", "--only", "cm/lost")
    for at, text in ((["--at", between.isoformat()], "one\ntwo\n"), ([], "later")):
        admin(*words, *at, "--overwrite", "--yes")
        assert space.get(f"{CONFIGMAPS}/lost")["data"] == {"text": text}
    assert "give a later --at" in admin(*words, "--at", "2h", code=1)


def test_a_namespace_comes_with_its_crds(space, restore):
    remove(space, f"{CRDS}/notes.example.com", SHOP)
    if not space.box.kcp:  # the stand-in has no controller that ends a namespace
        ok(space.client.put(space.url(f"{SHOP}/finalize"), json={"metadata": {"name": "shop"}}))
    wait_for(lambda: not (space.has(SHOP) or space.has(f"{CRDS}/notes.example.com")), "both to go")
    restore("--only notes -n shop")
    assert [space.has(path) for path in (NOTES.replace("default", "shop") + "/order", f"{NOTES}/memo")] == [True, False]


def test_another_tenants_archive_is_asked_about(box, archive, admin):
    """Root stands for the other tenant, since the stand-in starts a server for each workspace."""
    words, copy = (
        ("restore", archive, "--into", "root", "--existing", "--only", "secret/db"),
        f"/clusters/root{SECRETS}/db",
    )
    ours, terminal = pty.openpty()
    os.write(ours, b"n\n")
    refused = admin(*words, input=None, stdin=terminal, code=1)
    os.close(ours), os.close(terminal)
    assert "Restore into root all the same?" in refused
    assert box.admin.client.get(copy).status_code == 404
    assert "Secrets included" in admin(*words)
    ok(box.admin.client.delete(copy))


def test_root_is_restored_into_root(box, admin, tmp_path):
    path = f"/clusters/root{CONFIGMAPS}/{(name := unique())}"
    box.admin.create("root", CONFIGMAPS, {"metadata": {"name": name}})
    admin("backup", "root", "--to", tmp_path, "--plaintext")
    ok(box.admin.client.delete(path))
    words = ("restore", *tmp_path.glob("*/*.zst"), "--into", "root")
    assert "pass --existing" in admin(*words, code=1)
    output = admin(*words, "--existing")
    assert "skipped: root shards.core.kcp.io/root" in output
    assert "warning" not in output
    ok(box.admin.client.delete(path))


def test_a_part_needs_a_living_workspace(box, archive, admin):
    assert "does not exist" in admin("restore", archive, "--into", "root:typo", "--existing", "-n", "shop", code=1)
    assert box.admin.workspace("typo") is None


@pytest.mark.real_kcp
def test_a_consumer_before_its_provider(box, space, admin, tmp_path):
    consumer, reference = Space.new(box), {"export": {"path": space.path, "name": "things"}}
    space.add(f"{APIS}/apiexports", "things", "APIExport", spec={})
    consumer.add(f"{APIS}/apibindings", "things", "APIBinding", spec={"reference": reference})
    admin("backup", consumer.path, "--to", tmp_path, "--plaintext")
    remove(space, f"{APIS}/apiexports/things")
    output = admin("restore", *tmp_path.glob("*/*.zst"), "--into", f"root:{unique()}", code=1)
    assert f"its APIExport {space.path}:things is missing; restore its provider first" in output


def test_an_archive_of_the_first_release_is_restored(box, space, admin):
    """It was made on kcp, and has APIBindings, which the stand-in does not serve."""
    kept, path = Path(__file__).parents[1] / "unit/archive-v1", f"root:{unique()}" if box.kcp else space.path
    words = ("restore", *kept.glob("*/*.age"), "--into", path, "--identity", kept / "test-key.txt")
    output = admin(*words, *([] if box.kcp else ["--existing", "--only", "widgets"]))
    assert ("gets the type root:universal, which its tenant could have edited" in output) is bool(box.kcp)
    widget = Space(box, path).get("/apis/example.com/v1/namespaces/default/widgets/first")
    assert widget["status"] == {"ready": True}
    assert not any(one["manager"].startswith("vwgate") for one in widget["metadata"]["managedFields"])
