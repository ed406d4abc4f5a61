import json
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from tests.support.kcp import CONFIGMAPS, at, entry, kubectl_command, listed, name_of, release, run, unique
from vwgate.sandbox.admin import wait_for


@pytest.fixture(scope="module")
def world(box, master, shard, new_type):
    terminator, name = new_type(hold=True), unique()
    held = box.admin.create_workspace(name, terminator)
    box.admin.create(held, CONFIGMAPS, {"metadata": {"name": "ledger"}})
    box.admin.delete_workspace(name)
    wait_for(lambda: listed(master, terminator), "the hold")
    peer = entry()
    bare = shard.terminating(terminator, peer, labels={"tier": "gold"})

    def command(cluster, *words):
        return kubectl_command(box, "user-1", at(terminator, cluster).removesuffix("/clusters/*"), *words)

    def kubectl(cluster, *words, **options):
        return run(command(cluster, *words), **options)

    return SimpleNamespace(
        terminator=terminator, peer=peer, held=held, path=f"root:{name}", bare=bare, kubectl=kubectl, command=command
    )


@pytest.mark.parametrize("flags", [[], ["--chunk-size=1"], ["-o", "wide"]], ids=str)
def test_get_shows_each_workspace_and_who_holds_it(world, flags):
    header, *rows = (line.split() for line in world.kubectl("*", "get", "logicalclusters", *flags).splitlines())
    assert header[:6] == ["NAME", "CLUSTER", "PATH", "PHASE", "TERMINATORS", "DELETED"]
    rows = {row[1]: row for row in rows}
    assert rows.keys() == {world.held, world.bare}
    assert rows[world.held][2:5] == [world.path, "Terminating", world.terminator]
    assert rows[world.bare][4] == f"{world.terminator},{world.peer}"
    assert rows[world.held][6:] == [world.terminator, "admin"] * ("wide" in flags)


def test_get_yaml_by_label(world):
    found = yaml.safe_load(world.kubectl("*", "get", "logicalclusters", "-l", "tier=gold", "-o", "yaml"))
    assert [name_of(item) for item in found["items"]] == [world.bare]


def test_get_watch(world, master, shard):
    with subprocess.Popen(
        world.command("*", "get", "logicalclusters", "-w"), stdout=subprocess.PIPE, text=True
    ) as kubectl:
        try:
            assert "CLUSTER" in kubectl.stdout.readline()
            cluster = shard.terminating(world.terminator)
            assert world.terminator in next(line for line in kubectl.stdout if cluster in line)
        finally:
            kubectl.kill()
    release(master, world.terminator, cluster)


def test_describe_explain_and_discovery(world):
    assert world.terminator in world.kubectl(world.held, "describe", "logicalcluster", "cluster")
    assert "terminators" in world.kubectl("*", "explain", "logicalclusters.status")
    assert world.kubectl("*", "api-resources", "-o", "name").split() == ["logicalclusters.core.kcp.io"]
    assert "configmaps" in world.kubectl(world.held, "api-resources", "-o", "name").split()
    assert json.loads(world.kubectl("*", "version", "-o", "json"))["serverVersion"]["major"] == "1"


def test_wait(world):
    assert "condition met" in world.kubectl(
        world.held, "wait", "logicalcluster/cluster", "--for=jsonpath={.status.phase}=Terminating"
    )


def test_content(world):
    manifest = json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "note"}, "data": {"a": "b"}})
    assert "created" in world.kubectl(world.path, "apply", "-f", "-", input=manifest)
    assert "created" in world.kubectl(world.held, "create", "secret", "generic", "protobuf", "--from-literal=a=b")
    assert world.kubectl(world.held, "get", "configmap", "note", "-o", "jsonpath={.data.a}") == "b"
    assert "deleted" in world.kubectl(world.held, "delete", "configmap", "note")
    assert "NotFound" in world.kubectl(world.held, "get", "configmap", "note", code=1)


def test_patch(world, shard):
    shard.swept(world.bare)  # by now the owner's rights are gone, and discovery must work all the same
    patch = (
        "patch",
        "logicalcluster",
        "cluster",
        "--type=merge",
        "-p",
        json.dumps({"status": {"terminators": [world.peer]}}),
    )
    assert "--subresource=status" in world.kubectl(world.bare, *patch, code=1)
    assert "patched" in world.kubectl(world.bare, *patch, "--subresource=status")
    assert shard.get(world.bare)["status"]["terminators"] == [world.peer]


def test_edit(box, world, tmp_path):
    (tmp_path / "editor").write_text(
        f'sed -i.old "/^status:/,$ {{/^  - {world.terminator}/d;}}" "$1"\n'.replace(",$ ", ",\\$ ")
    )
    edit = ("edit", "logicalcluster", "cluster", "--subresource=status")
    assert "edited" in world.kubectl(world.held, *edit, env={"KUBE_EDITOR": f"sh {tmp_path}/editor"})
    box.admin.wait_until_gone(world.path.removeprefix("root:"))
