"""What the commands do and say about a pause, a wrong clock and a Workspace that claims another's cluster."""

import json
import time
from contextlib import closing
from email.utils import formatdate

import pytest

from tests.support.commands import invoke, why_nodes
from tests.support.kcp import MERGE, ok, unique
from tests.support.saboteur import Saboteur
from tests.support.workspaces import UNIVERSAL
from vwgate.sandbox.admin import wait_for


def doctor(kubeconfig, *words):
    found = json.loads(invoke(kubeconfig, "doctor", *words, "-o", "json", code=None).stdout)["items"]
    return {(one["check"], one["result"]): one["detail"] for one in found}


def test_a_pause_is_told_by_every_report_and_stops_unhold(platform):
    box, config = platform.box, platform.box.gateway_kubeconfig
    workspace = platform.root.child(platform.new_type(UNIVERSAL, platform.new_holder()))
    assert 'verb "pause"' in invoke(config, "pause", "--reason=r", "--context=user-2", code=1).stderr
    assert "nothing was changed" in invoke(config, "pause", "--reason=r", code=1).stderr
    assert not json.loads(invoke(config, "status", "-o", "json").stdout)["pause"]["paused"]
    try:
        assert invoke(config, "pause", "--reason=incident \x1b7", "--yes").stdout == "deletions paused\n"
        workspace.retain()
        told = 'for "incident \\x1b7"'
        assert told in invoke(config, "status").stderr
        assert told in invoke(config, "why", workspace.path).stdout
        assert "paused by admin" in doctor(config)["pause", "warn"]
        assert told in invoke(box.admin_kubeconfig, "unhold", "--context=shard-base", "--yes", code=1).stderr
        assert "nothing was changed" in invoke(config, "resume", code=1).stderr
        assert workspace.record().state == "Retained"
        before = invoke(config, "resume", "--dry-run").stdout
        assert workspace.undelete().is_success
        after = invoke(config, "resume", "--dry-run").stdout
        assert int(before.split()[2]) == int(after.split()[2]) + 1
    finally:
        invoke(config, "resume", "--yes")
    assert "paused" not in invoke(config, "why", workspace.path).stdout
    assert ("pause", "warn") not in doctor(config)


def test_the_reports_work_with_a_gateway_that_has_no_pause(box):
    with closing(Saboteur(box, backend=box.gateway)) as released:
        released.answer("/vwgate/v1/pause", 404, headers={"Server": "vwgate"})
        config = box.kubeconfig("admin", released.url)
        assert not json.loads(invoke(config, "status", "-o", "json").stdout)["pause"]["paused"]
        assert "is not being deleted" in invoke(config, "why", "root").stdout
        assert ("gateway", "ok") in doctor(config)
        assert "upgrade it" in invoke(config, "pause", "--reason=r", "--yes", code=1).stderr


def test_doctor_compares_the_clocks(box, replica, saboteur):
    config = box.kubeconfig("admin", replica.url)
    assert ("clocks", "ok") in doctor(config)
    saboteur.answer(
        "/root/version", 200, text="{}", headers={"Date": formatdate(time.time() - 3 * 86400 - 9, usegmt=True)}
    )
    assert "3d ahead of kcp's" in doctor(config)["clocks", "fail"]


@pytest.mark.real_kcp
def test_no_command_follows_a_mount_to_the_cluster_that_it_claims(platform, tmp_path):
    box, config = platform.box, platform.box.gateway_kubeconfig
    victim, name = platform.root.child(), unique()
    url, path = f"{platform.root.collection}/{name}", f"root:{name}"
    mount = {"ref": {"apiVersion": "example.com/v1", "kind": "Mount", "name": "none"}}
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "spec": {"mount": mount}}
    ok(platform.admin.post(platform.root.collection, json=document | {"metadata": {"name": name}}))
    with box.client("admin", box.shards[0]) as at_kcp:
        ok(at_kcp.patch(url, json={"spec": {"cluster": victim.cluster}}, headers=MERGE))
    try:
        assert path in wait_for(lambda: doctor(config).get(("owners", "fail")), "the gateway to see the claim")
        nodes = why_nodes(config, path)
        assert victim.cluster in next(node["text"] for node in nodes if node["kind"] == "unconfirmed")
        assert [node for node in nodes if node.get("command")] == []
        for words in (
            ("backup", path, "--plaintext", "--to", tmp_path),
            ("release", path, "--terminator=root:a", "-y"),
        ):
            assert "another tenant's cluster" in invoke(box.admin_kubeconfig, *words, code=1).stderr
    finally:
        platform.master.delete(url)
    wait_for(lambda: platform.master.get(url).status_code == 404, "the mount to go")
    assert not victim.is_swept()
