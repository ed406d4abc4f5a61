import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import trustme
import yaml

from tests.support.kcp import CONFIGMAPS, LC, MERGE, TENANCY, at, entry, listed, ok, run, unique, vwgate
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import free_port

PIN = {"metadata": {"name": "pinned", "finalizers": ["example.com/one", "example.com/two"]}}


@pytest.fixture(scope="module")
def stuck(box, master, new_type):
    """A held workspace with every kind of blocker, and one that is still initializing."""
    holder, later, setup = new_type(hold=True), new_type(), new_type(terminator=False, initializer=True)
    extend = {"with": [{"path": "root", "name": name[5:]} for name in ("root:universal", holder, later)]}
    name, young = unique(), unique()
    cluster = box.admin.create_workspace(name, box.admin.create_type(name, extend=extend))
    box.admin.create(cluster, CONFIGMAPS, PIN)
    child = box.admin.create_workspace("child", later, parent=cluster)
    url = f"/clusters/root{TENANCY}/workspaces/{name}"
    finalizers = [*ok(master.get(url))["metadata"]["finalizers"], "example.com/audit"]
    ok(master.patch(url, json={"metadata": {"finalizers": finalizers}}, headers=MERGE))
    box.admin.delete_workspace(name)
    wait_for(lambda: listed(master, holder), "the hold")
    new = box.admin.create_workspace(young, setup)
    return SimpleNamespace(**{key: value for key, value in locals().items() if isinstance(value, str)})


def rows(*command):
    return {row["cluster"]: row for row in json.loads(vwgate(*command, "-o", "json"))["items"]}


@pytest.mark.parametrize(("at_gateway", "context"), [(True, "shard-base"), (True, "root"), (False, "shard-base")])
def test_status_shows_who_holds_each_workspace_oldest_first(box, stuck, at_gateway, context):
    found = rows(box.gateway_kubeconfig if at_gateway else box.admin_kubeconfig, "status", f"--context={context}")
    held, young = found[stuck.cluster], found[stuck.new]
    assert (held["path"], held["terminators"], held["contentHeldFor"]) == (
        f"root:{stuck.name}",
        [stuck.holder, stuck.later],
        [stuck.holder],
    )
    assert held["finalizers"] == ["example.com/audit"]
    assert (young["phase"], young["initializers"]) == ("Initializing", [stuck.setup])
    assert (since := [row["since"] for row in found.values()]) == sorted(since)


def test_status_with_a_controller_s_own_credential(box, stuck):
    flags = (
        f"--server={box.gateway}/clusters/root",
        f"--token={box.tokens['user-1']}",
        f"--certificate-authority={box.ca}",
    )
    header, row = vwgate("/absent", "status", "--terminator", stuck.holder, *flags).splitlines()
    assert (header.split()[:2], row.split()[:3]) == (
        ["PATH", "CLUSTER"],
        [f"root:{stuck.name}", stuck.cluster, "Terminating"],
    )
    assert rows("/absent", "status", "--terminator", stuck.holder, "--older-than=1h", *flags) == {}


def test_status_watch_prints_changes_and_a_tenant_s_text_stays_text(box, shard):
    a = entry()
    command = [
        sys.executable,
        "-m",
        "vwgate",
        "status",
        "--watch",
        f"--terminator={a}",
        f"--kubeconfig={box.kubeconfig('shard-admin')}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as watching:
        try:
            next(line for line in watching.stdout if "No workspace" in line)
            cluster = shard.create(a)
            shard.patch(cluster, {"metadata": {"annotations": {"kcp.io/path": "\x1b[2J[red]x"}}})
            shard.delete(cluster)
            assert next(line for line in watching.stdout if cluster in line).startswith("\\x1b[2J[red]x")
        finally:
            watching.kill()


def test_release_asks_first(box, master, shard):
    a, kubeconfig = entry(), box.kubeconfig("shard-admin")
    command = (kubeconfig, "release", shard.terminating(a), "--terminator", a)
    assert "nothing was changed" in vwgate(*command, input="n\n", code=1)
    assert "dry run" in vwgate(*command, "--dry-run")
    assert listed(master, a)
    assert "released" in vwgate(*command, input="y\n")
    assert not listed(master, a)
    assert "does not wait" in vwgate(*command, "--yes", code=1)


def test_kubeconfig_and_its_rbac_are_enough_also_for_a_type_named_by_path(box, shard, tmp_path):
    name, kubectl = unique(), find_binary("kubectl")
    home = box.admin.create_workspace(name)
    terminator, by_path = box.admin.create_type("inner", cluster=home, terminator=True), f"root:{name}:inner"
    cluster = shard.terminating(terminator)
    rbac = vwgate(box.gateway_kubeconfig, "kubeconfig", by_path, "--rbac", "user-2")
    run(
        [kubectl, f"--kubeconfig={box.kubeconfig('admin', f'{box.gateway}/clusters/{home}')}", "apply", "-f", "-"],
        input=rbac,
    )
    (tmp_path / "config").write_text(vwgate(box.kubeconfig("user-2"), "kubeconfig", terminator))
    assert cluster in run([kubectl, f"--kubeconfig={tmp_path}/config", "get", "logicalclusters"])
    ok(box.client("user-2").get(at(terminator) + LC))
    scoped = yaml.safe_load(vwgate(box.admin_kubeconfig, "kubeconfig", by_path, "--cluster", cluster))
    assert scoped["clusters"][0]["cluster"]["server"] == box.gateway + at(terminator, cluster)


def findings(*command, code=0):
    text = vwgate(*command, "-o", "json", code=code)
    return {(finding["check"], finding["result"]): finding for finding in json.loads(text)["items"]}


def test_doctor(box, master, stuck, tmp_path):
    kubeconfig = box.gateway_kubeconfig
    checks = ("reachability", "TLS", "credential", "kcp version", "published URLs", "types")
    assert {(check, "ok") for check in checks} <= findings(kubeconfig, "doctor").keys()
    assert ("grants", "ok") in findings(kubeconfig, "doctor", "--context=user-1", f"--terminator={stuck.holder}")
    assert (
        "--rbac"
        in findings(kubeconfig, "doctor", "--context=user-2", f"--terminator={stuck.holder}", code=1)["grants", "fail"][
            "remedy"
        ]
    )
    assert ("reachability", "fail") in findings(
        kubeconfig, "doctor", f"--server=https://127.0.0.1:{free_port()}", code=1
    )
    assert ("credential", "fail") in findings(kubeconfig, "doctor", "--token=wrong", code=1)
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.crt")
    assert ("TLS", "fail") in findings(kubeconfig, "doctor", f"--certificate-authority={tmp_path}/other.crt", code=1)

    box.admin.create_type("a-b", terminator=True)
    try:
        found = findings(kubeconfig, "doctor", "--context=shard-base", code=1)
    finally:
        ok(master.delete(f"/clusters/root{TENANCY}/workspacetypes/a-b"))
    assert "root:a-b stay in Scheduling" in found["types", "fail"]["detail"]
    assert ("grants", "warn") in found


@pytest.mark.parametrize(
    "words",
    [
        ("why", "root:absent"),
        ("why", "Not/A/Name"),
        ("status", "--context=absent"),
        ("release", "root"),
        ("preview", "nothing", "x"),
    ],
    ids=" ".join,
)
def test_an_error_is_one_line(box, words):
    assert [line[:7] for line in vwgate(box.gateway_kubeconfig, *words, code=1).splitlines()] == ["error: "]


def test_a_server_that_is_no_api_server_is_one_line_too(box, saboteur):
    saboteur.answer("/shards", 200, text="<html>\nSign in")
    assert "check its URL" in vwgate(box.kubeconfig("admin", saboteur.url), "status", code=1)


def test_completion(box):
    assert "_VWGATE_COMPLETE" in vwgate("", "completion", "bash")
    assert (
        run(["vwgate"], env={"_VWGATE_COMPLETE": "bash_complete", "COMP_WORDS": "vwgate wh", "COMP_CWORD": 1})
        == "plain,why\n"
    )


def walk(node):
    yield node
    for child in node.get("children", ()):
        yield from walk(child)


def test_why_says_what_it_may_not_see(box, stuck, saboteur):
    saboteur.answer("secrets", 403, text='{"message": "forbidden"}')
    for published in ("/shards", "/workspacetypes"):
        saboteur.answer(published, 403)
    assert "not allowed to see secrets" in vwgate(box.kubeconfig("admin", saboteur.url), "why", stuck.cluster)


def test_the_commands_that_why_gives_clear_every_blocker(box, stuck):
    def blockers():
        tree = json.loads(vwgate(box.admin_kubeconfig, "why", f"root:{stuck.name}", "-o", "json"))
        return [node for node in walk(tree) if "command" in node and node["kind"] != "hold"]

    def clear(node):
        run(
            ["sh", "-c", node["command"]],
            env={"KUBECONFIG": "/absent", "KUBECACHEDIR": os.fspath(box.directory)},
            input="y\n",
        )

    assert stuck.setup in vwgate(box.gateway_kubeconfig, "why", stuck.new)
    text = vwgate(box.gateway_kubeconfig, "why", stuck.cluster)
    for piece in (
        "hold: content is kept",
        stuck.holder,
        "example.com/audit",
        "configmaps/pinned",
        f"root:{stuck.name}:child",
    ):
        assert piece in text
    assert "\x1b" not in text
    for node in blockers():
        clear(node)
    for cluster in (stuck.child, stuck.cluster):  # the parent's content is kept until the child has been cleaned up
        wait_for(lambda c=cluster: c in listed(box.client("user-1"), stuck.later), "the later terminator's turn")
        [node] = [node for node in blockers() if node["kind"] == "terminator" and cluster in node["command"]]
        clear(node)
    box.admin.wait_until_gone(stuck.name, timeout=120)
