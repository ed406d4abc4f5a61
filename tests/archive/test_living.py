"""Backups of a living workspace, and restores that meet trouble."""

import itertools
import json
import os
import pty
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyrage
import pytest
from aiohttp import web

from tests.support.archives import ADMISSION, Space, archives_in, members, owned_by
from tests.support.kcp import CONFIGMAPS, LC, MERGE, TENANCY, ok, run, unique, vwgate
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary

SECRETS = "/api/v1/namespaces/default/secrets"
TASKS = "/apis/example.com/v1/namespaces/default/tasks"


@pytest.fixture(scope="module")
def space(box):
    space = Space.new(box)
    for name in ("first", "forbidden", "made-by-initializer"):
        space.add(CONFIGMAPS, name, data={"from": "archive"})
    space.add(CONFIGMAPS, "dependent", metadata=owned_by(space.get(f"{CONFIGMAPS}/forbidden")))
    space.add(space.define("Task", status=True), "done", "Task")
    ok(space.client.patch(space.url(f"{TASKS}/done/status"), json={"status": {"done": True}}, headers=MERGE))
    return space


@pytest.fixture(scope="module")
def archive(space, admin, key, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    admin("backup", space.path, "--to", store, "--recipient", key.public)
    [file] = store.glob("*/*.age")
    return file


def test_age_zstd_and_tar_open_it(space, archive, key, tmp_path):
    pipeline = '"$1" -d -i "$3" "$4" | "$2" -d | tar -x'
    tools = (find_binary("age", "age"), find_binary("zstd", "zstd"))
    run(["bash", "-o", "pipefail", "-c", pipeline, "-", *tools, key.file, archive], cwd=tmp_path)
    sent = space.client.get(space.url(CONFIGMAPS)).content
    assert (tmp_path / "objects/configmaps/default/first.json").read_bytes() in sent
    assert json.loads((tmp_path / "index.json").read_text())["path"] == space.path
    assert archive.stat().st_mode & 0o077 == 0


def test_every_archive_shows_a_state_that_existed(space, admin, tmp_path):
    """The ConfigMap is written first, so it is never behind the Secret, and never more than one ahead."""
    stop, collections = threading.Event(), (CONFIGMAPS, SECRETS)
    for collection in collections:
        space.add(collection, "counter", metadata={"labels": {"n": "0"}})

    def count():
        for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            for collection in collections:
                patch = {"metadata": {"labels": {"n": str(n)}}}
                ok(space.client.patch(space.url(f"{collection}/counter"), json=patch, headers=MERGE))

    with ThreadPoolExecutor() as threads:
        counting = threads.submit(count)
        try:
            for _ in range(4):
                admin("backup", space.path, "--to", tmp_path, "--plaintext")
        finally:
            stop.set()
        counting.result()
    states = {
        tuple(
            int(json.loads(found[f"objects/{kind}/default/counter.json"])["metadata"]["labels"]["n"])
            for kind in ("configmaps", "secrets")
        )
        for found in map(members, tmp_path.glob("*/*.zst"))
    }
    assert len(states) == 4
    assert {ahead - behind for ahead, behind in states} <= {0, 1}


def test_a_crd_that_discovery_does_not_show_yet(box, space, saboteur, tmp_path):
    stale = space.get("/apis/example.com/v1")
    saboteur.faults["/apis/example.com/v1"] = lambda request: answer_if(request.path.endswith("/v1"), stale)
    space.add(space.define("Fresh"), "new", "Fresh")
    vwgate(box.kubeconfig("admin", saboteur.url), "backup", space.path, "--to", tmp_path, "--plaintext")
    assert "objects/freshs.example.com/default/new.json" in members(*tmp_path.glob("*/*.zst"))


async def answer_if(condition, document, status=200):
    return web.json_response(document, status=status) if condition else None


def test_a_compacted_revision_starts_it_again(box, space, saboteur, tmp_path):
    def compacted(_request):
        first = len(saboteur.sent("/secrets?")) == 1
        if first:
            space.add(CONFIGMAPS, "after-the-compaction")
        return answer_if(first, {"message": "too old resource version"}, 410)

    saboteur.faults["/secrets?"] = compacted
    vwgate(box.kubeconfig("admin", saboteur.url), "backup", space.path, "--to", tmp_path, "--plaintext")
    assert "objects/configmaps/default/after-the-compaction.json" in members(*tmp_path.glob("*/*.zst"))


def test_the_bar_is_drawn_on_a_terminal(box, space, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "vwgate", "backup", space.path, "--to", tmp_path, "--plaintext"]
    env = os.environ | {"KUBECONFIG": str(box.gateway_kubeconfig), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while part := os.read(ours, 65536):
                shown += part
    os.close(ours)
    assert process.returncode == 0
    assert all(text in shown.decode() for text in (f"Reading {space.path}", "━", f"Archived {space.path}"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        pytest.param([], "it is encrypted; pass the file", id="no-key"),
        pytest.param(["--identity", "other.txt"], "it cannot be decrypted", id="wrong-key"),
    ],
)
def test_a_bad_key_writes_nothing(box, archive, saboteur, tmp_path, words, message):
    (tmp_path / "other.txt").write_text(str(pyrage.x25519.Identity.generate()))
    words = [tmp_path / word if word.endswith(".txt") else word for word in words]
    assert message in vwgate(
        box.kubeconfig("admin", saboteur.url), "restore", archive, "--into", "root:no", *words, code=1
    )
    assert saboteur.seen == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        pytest.param("--into {path}", "is no earlier restore of this workspace", id="another-workspace"),
        pytest.param("--into root:typo:x", "check that root:typo exists", id="no-parent"),
    ],
)
def test_a_bad_target_is_refused(space, archive, admin, key, words, message):
    assert message in admin("restore", archive, "--identity", key.file, *words.format(path=space.path).split(), code=1)


def test_a_typo_in_the_workspace(admin, tmp_path):
    assert "cannot read workspace root:typo" in admin("backup", "root:typo", "--to", tmp_path, "--plaintext", code=1)


def test_an_initializer_and_admission_get_there_first(box, archive, admin, key):
    initializer = box.admin.create_type(
        unique(), initializer=True, extend={"with": [{"path": "root", "name": "universal"}]}
    )
    name = unique()
    command = ("restore", archive, "--into", f"root:{name}", "--identity", key.file, "--type", initializer)
    with ThreadPoolExecutor() as threads, box.client("shard-admin") as master:
        restoring = threads.submit(admin, *command, code=1)
        wait_for(
            lambda: (box.admin.workspace(name) or {}).get("status", {}).get("initializers") == [initializer], "its turn"
        )
        new = Space(box, f"root:{name}")
        ok(master.post(new.url(CONFIGMAPS), json={"metadata": {"name": "made-by-initializer"}, "data": {"from": "it"}}))
        rules = [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}]
        check = {"expression": "object.metadata.name != 'forbidden'", "message": "not that one"}
        for resource, spec in (
            ("validatingadmissionpolicies", {"matchConstraints": {"resourceRules": rules}, "validations": [check]}),
            ("validatingadmissionpolicybindings", {"policyName": "picky", "validationActions": ["Deny"]}),
        ):
            ok(master.post(new.url(f"{ADMISSION}/{resource}"), json={"metadata": {"name": "picky"}, "spec": spec}))

        def is_forbidden():
            probe = master.post(new.url(CONFIGMAPS), json={"metadata": {"name": "forbidden"}}, params={"dryRun": "All"})
            return probe.status_code == 422

        wait_for(is_forbidden, "the policy")
        ok(master.patch(new.url(f"{LC}/cluster/status"), json={"status": {"initializers": []}}, headers=MERGE))
        output = restoring.result()
        assert f"refused: root:{name} configmaps/forbidden in default" in output
        assert "not that one" in output
        assert "configmaps/made-by-initializer in default: it was there already, and keeps its own data" in output
        assert "configmaps/dependent in default: it has no reference to ConfigMap forbidden" in output
        assert [new.get(f"{CONFIGMAPS}/{one}")["data"]["from"] for one in ("first", "made-by-initializer")] == [
            "archive",
            "it",
        ]

        ok(master.delete(new.url(f"{ADMISSION}/validatingadmissionpolicybindings/picky")))
        wait_for(lambda: not is_forbidden(), "the policy to end")
    admin(*command)
    owners = new.get(f"{CONFIGMAPS}/dependent")["metadata"]["ownerReferences"]
    assert owners == owned_by(new.get(f"{CONFIGMAPS}/forbidden"))["ownerReferences"]


def test_a_restore_that_was_cut_off_goes_on(box, archive, key, saboteur):
    path, kubeconfig = f"root:{unique()}", box.kubeconfig("admin", saboteur.url)
    command = ("restore", archive, "--into", path, "--identity", key.file)
    saboteur.answer("/tasks/done/status", 503, text="going down")
    assert "run the same command again" in vwgate(kubeconfig, *command, code=1)
    assert "status" not in Space(box, path).get(f"{TASKS}/done")
    saboteur.faults.clear()
    vwgate(kubeconfig, *command)
    assert Space(box, path).get(f"{TASKS}/done")["status"] == {"done": True}


def test_a_recursive_restore_takes_the_children_of_the_same_backup(box, space, admin, tmp_path):
    child = Space.new(box, parent=space.path, name="child")
    for name in ("early", "late"):
        child.add(CONFIGMAPS, name)
        admin("backup", space.path, "--to", tmp_path, "--plaintext", "--recursive")
    items = archives_in(tmp_path)
    assert [item["path"] for item in items] == [space.path, child.path] * 2
    for item, has_late in ((items[0], False), (items[2], True)):
        output = admin("restore", item["url"], "--into", "root:copy", "--recursive", "--dry-run")
        assert "root:copy:child configmaps/early" in output
        assert ("root:copy:child configmaps/late" in output) is has_late


def test_a_retained_child_is_skipped_or_archived_as_deleted(box, admin, tmp_path):
    universal = {"with": [{"path": "root", "name": "universal"}]}
    retaining = box.admin.create_type(unique(), annotations={"vwgate/retain-for": "1h"}, extend=universal)
    top = Space.new(box)
    child = Space.new(box, retaining, top.path, "child")
    labels = {"metadata": {"labels": {"customer": "4711"}}}
    ok(top.client.patch(top.url(f"{TENANCY}/workspaces/child"), json=labels, headers=MERGE))
    forged = {"metadata": {"annotations": {"kcp.io/path": "root:another"}}}
    with box.client("shard-admin", box.shards[0]) as at_kcp:
        ok(at_kcp.patch(child.url(f"{LC}/cluster"), json=forged, headers=MERGE))
    admin("legal-hold", "set", child.path, "--reason", "case 7", "--yes")
    box.admin.delete_workspace("child", parent=top.path)
    wait_for(lambda: not child.has(CONFIGMAPS), "it to be frozen")

    backup = ("--to", tmp_path, "--plaintext", "-o", "json")
    items = json.loads(admin("backup", top.path, "--recursive", *backup))["items"]
    assert [(item["path"], item["result"]) for item in items] == [(top.path, "Archived"), (child.path, "Deleted")]
    [item] = json.loads(admin("backup", child.cluster, "--context", "shard-base", *backup))["items"]
    assert (item["path"], item["confirmed"], item["type"]) == (child.path, True, retaining)
    assert item["deletedAt"] == box.admin.workspace("child", parent=top.path)["metadata"]["deletionTimestamp"]
    index = json.loads(members(Path(item["url"]))["index.json"])
    assert (index["labels"]["customer"], [hold["reason"] for hold in index["legalHolds"]]) == ("4711", ["case 7"])


def test_the_archiver_stores_the_workspaces_labels_and_its_true_path(box, terminator, tmp_path):
    space = Space.new(box, terminator)
    notes = {"metadata": {"labels": {"tier": "gold"}, "annotations": {"example.com/customer": "4711"}}}
    ok(space.client.patch(f"/clusters/root{TENANCY}/workspaces/{space.name}", json=notes, headers=MERGE))
    forged = {"metadata": {"annotations": {"kcp.io/path": "root:another"}}}
    with box.client("shard-admin", box.shards[0]) as at_kcp:
        ok(at_kcp.patch(space.url(f"{LC}/cluster"), json=forged, headers=MERGE))
    space.delete_for(terminator)
    vwgate(box.kubeconfig("user-1"), "archive", terminator, "--to", tmp_path, "--plaintext", "--once")
    index = json.loads(members(*tmp_path.glob(f"{space.cluster}/*.zst"))["index.json"])
    assert (index["path"], index["parent"], index["confirmed"]) == (space.path, "root", True)
    assert (index["labels"]["tier"], index["annotations"]["example.com/customer"]) == ("gold", "4711")


def test_no_workspace_gets_a_cluster_that_names_another_as_its_owner(box, admin, tmp_path):
    top, victim = Space.new(box), Space.new(box)
    child = Space.new(box, parent=top.path, name="child")
    child.add(CONFIGMAPS, "of-a-sibling")
    mount = {"mount": {"ref": {"apiVersion": "v1", "kind": "ConfigMap", "name": "none", "namespace": "default"}}}
    top.add(f"{TENANCY}/workspaces", "mount", "Workspace", spec=mount)
    with box.client("shard-admin", box.shards[0]) as at_kcp:
        claim, disown = (
            {"spec": {"cluster": victim.cluster}},
            {"spec": {"owner": {"name": "sibling", "uid": "another"}}},
        )
        ok(at_kcp.patch(top.url(f"{TENANCY}/workspaces/mount"), json=claim, headers=MERGE))
        ok(at_kcp.patch(child.url(f"{LC}/cluster"), json=disown, headers=MERGE))
    backup = ("--to", tmp_path, "--plaintext")
    assert "belongs to another Workspace" in admin("backup", top.path, *backup, "--recursive", code=1)
    [archive] = archives_in(tmp_path)
    assert archive["cluster"] == top.cluster

    admin("backup", child.cluster, *backup)
    output = admin("restore", archive["url"], "--into", "root:copy", "--recursive", "--dry-run", code=1)
    assert "no complete archive of its cluster" in output
    assert "of-a-sibling" not in output
