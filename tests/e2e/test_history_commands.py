"""`vwgate history`, and what `why`, `undelete` and `doctor` take from the history."""

import hashlib
import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pyrage
import pytest

from proxy.api.history import CONFIG_MAPS
from tests.support.archives import archiving_type
from tests.support.commands import invoke, paste
from tests.support.kcp import CONFIGMAPS, listed, ok, unique
from tests.support.workspaces import Platform
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("history"), serve_flags=["--history"]) as box, closing(Platform(box)) as ours:
        yield ours


@pytest.fixture(scope="module")
def admin(platform):
    return platform.box.gateway_kubeconfig


@pytest.fixture(scope="module")
def gone(platform, tmp_path_factory):
    """user-2 deleted a parent with its child, and user-1 archived both."""
    box, identity, store = platform.box, pyrage.x25519.Identity.generate(), tmp_path_factory.mktemp("a") / "it's $x"
    (key := box.directory / "key.txt").write_text(str(identity))
    parent = platform.root.child(terminator := archiving_type(box))
    child = parent.child()
    box.admin.create(child.cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"balance": "42"}})
    for verb in ("get", "delete", "undelete"):
        platform.allow("user-2", "root", verb, "workspaces", parent.name)
    parent.delete("user-2")
    words = ("archive", terminator, f"--to={store}", f"--recipient={identity.to_public()}", "--once")
    for workspace in (parent, child):
        wait_for(lambda: workspace.cluster in listed(platform.clients["user-1"], terminator), "its turn")  # noqa: B023
        invoke(box.kubeconfig("user-1"), *words)
    parent.await_gone()
    wait_for(lambda: platform.master.get(f"/vwgate/v1/workspaces/{parent.cluster}").status_code == 404, "the cache")
    return SimpleNamespace(parent=parent, child=child, terminator=terminator, key=key)


def items(kubeconfig, *words):
    return json.loads(invoke(kubeconfig, "history", *words, "-o", "json").stdout)["items"]


def commands_in(text):
    return [line.strip().removeprefix("$ ") for line in text.splitlines() if line.strip().startswith("$ ")]


def history_findings(kubeconfig):
    found = json.loads(invoke(kubeconfig, "doctor", "-o", "json", code=None).stdout)["items"]
    return {one["result"]: one["detail"] for one in found if one["check"] == "history"}


def test_it_names_who_deleted_who_released_and_the_archive(admin, gone):
    [item] = items(admin, gone.parent.path)
    assert (item["cluster"], item["type"], item["outcome"]) == (gone.parent.cluster, gone.terminator, "Swept")
    delete, release, _ = item["steps"]
    assert (delete["by"], delete["at"], release["by"]) == ("user-2", item["deletedAt"], "user-1")
    url, _, digest = release["reason"].removeprefix("archive ").rpartition(" sha256:")
    assert hashlib.sha256(Path(url).read_bytes()).hexdigest() == digest
    for name in (gone.parent.name, gone.parent.cluster, f":{gone.parent.path}"):
        assert release["reason"] in invoke(admin, "history", name).stdout
    [row] = [line.split() for line in invoke(admin, "history").stdout.splitlines() if gone.parent.cluster in line]
    assert row[3:] == [item["deletedAt"], "user-2", "Swept", gone.terminator]
    assert item in items(admin, "--since=1h")
    assert items(admin, "--since=2999-01-01T00:00:00+01:00") == []


def test_a_user_without_inspect_learns_nothing_of_it(platform, gone):
    tenant = platform.box.kubeconfig("user-2")
    assert 'grant verb "inspect"' in invoke(tenant, "history", code=1).stderr
    for command in ("why", "undelete"):
        [line] = invoke(tenant, command, gone.parent.path, code=1).stderr.splitlines()
        assert "gone" in line
        assert "archive" not in line


def test_why_and_undelete_print_a_restore_that_works(platform, admin, gone):
    why = invoke(admin, "why", gone.child.path, "-o", "json", "--exit-code", code=2)
    assert why.stdout == ""
    assert all(words in why.stderr for words in ("by user-2", "with its parent", f"Terminator {gone.terminator}"))
    [command] = commands_in(why.stderr)
    assert commands_in(invoke(admin, "undelete", gone.parent.cluster, code=1).stderr) == [command]
    assert commands_in(invoke(admin, "undelete", gone.parent.path, "root:typo", code=1).stderr) == [command]
    assert "it may be gone" in invoke(admin, "why", "root:typo", code=1).stderr

    paste(platform.box, command, IDENTITY=gone.key)
    assert ok(platform.admin.get(f"/clusters/{gone.child.path}{CONFIGMAPS}/ledger"))["data"] == {"balance": "42"}
    assert "needs another" in invoke(admin, "why", gone.child.cluster, code=1).stderr
    assert f"{gone.child.path} exists" in invoke(admin, "history", gone.child.path).stderr


def test_a_reason_stays_text(platform, admin):
    workspace, reason = platform.root.child(platform.new_type(retain_for="1h")), "\x1b[2J\x9b2J\u202e\n[red]é"
    workspace.retain()
    ok(workspace.undelete(reason=reason))
    [item] = wait_for(lambda: items(admin, workspace.path), "its history")
    assert (item["outcome"], item["steps"][-1]["reason"]) == ("Undeleted", reason)
    assert r"\x1b[2J\x9b2J\u202e\n[red]é" in invoke(admin, "history", workspace.path).stdout
    assert r"\u001b[2J\u009b2J\u202e\n[red]é" in invoke(admin, "history", workspace.path, "-o", "json").stdout


@pytest.mark.usefixtures("gone")
def test_an_unreadable_entry_is_named_and_doctor_fails_while_it_stops_a_lift(platform, admin):
    found = history_findings(admin)
    assert (found.keys(), "will have no user" in found["warn"]) == ({"ok", "warn"}, True)
    workspace = platform.root.child(platform.new_type())
    wait_for(workspace.record, "its record")
    name = f"{workspace.cluster}.{workspace.object()['metadata']['uid']}"
    ok(platform.master.post(CONFIG_MAPS, json={"metadata": {"name": name, "labels": {"vwgate/cluster": unique()}}}))
    assert name in invoke(admin, "history", "-o", "json").stderr
    workspace.delete()
    assert name in wait_for(lambda: history_findings(admin).get("fail"), "doctor to fail")
    ok(platform.master.delete(f"{CONFIG_MAPS}/{name}"))


def test_a_gateway_that_does_not_record_says_so(box):
    assert "serve --history" in invoke(box.gateway_kubeconfig, "history").stderr
    assert history_findings(box.gateway_kubeconfig).keys() == {"ok"}
