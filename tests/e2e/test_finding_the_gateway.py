"""The commands, with a kubeconfig that points at kcp or at its front-proxy."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml

from tests.support.commands import invoke, paste, why_nodes
from tests.support.kcp import CONFIGMAPS, RBAC, at, listed, unique, vwgate
from tests.support.pki import Issued
from tests.support.saboteur import Saboteur
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.processes import free_port

LIFECYCLE_PATHS = ("/services/terminatingworkspaces/", "/services/initializingworkspaces/")


class FrontProxy(Saboteur):
    mapped = (*LIFECYCLE_PATHS, "/vwgate/v1/")

    async def forward(self, request, seen):
        self._backend = self._box.gateway if seen.target.startswith(self.mapped) else self._box.shards[0]
        return await super().forward(request, seen)


def publish(server, box, url):
    shard = {"metadata": {"name": "root"}, "spec": {"baseURL": box.shards[0], "virtualWorkspaceURL": url}}
    server.answer("v1alpha1/shards", 200, text=json.dumps({"metadata": {}, "items": [shard]}))


def doctor(kubeconfig, *words):
    """Other tests' types may fail their own check, so the exit code is left to those."""
    return {
        (one["check"], one["result"]): one
        for one in json.loads(invoke(kubeconfig, "doctor", *words, "-o", "json", code=None).stdout)["items"]
    }


@pytest.fixture(scope="module")
def held(box, master):
    """A held workspace, whose type is in another workspace. The last test releases it."""
    platform, name = unique(), unique()
    home = box.admin.create_workspace(platform)
    holder = box.admin.create_type("archive", cluster=home, hold=True, terminator=True)
    cluster = box.admin.create_workspace(name, f"root:{platform}:archive")
    box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": "kept"}})
    box.admin.delete_workspace(name)
    wait_for(lambda: listed(master, holder), "the hold")
    return SimpleNamespace(home=home, holder=holder, by_path=f"root:{platform}:archive", cluster=cluster, name=name)


@pytest.fixture(scope="module")
def kcp_s_kubeconfig(box):
    """Real kcp writes one itself."""
    return box.directory / "data/admin.kubeconfig" if box.kcp else box.admin_kubeconfig


@pytest.fixture
def front_proxy(box):
    with closing(FrontProxy(box)) as proxy:
        publish(proxy, box, proxy.url)
        yield proxy


@pytest.fixture(params=["down", "another-ca"])
def unusable(request, box, saboteur, tmp_path):
    """kcp publishes a gateway that cannot be used."""
    if request.param == "down":
        publish(saboteur, box, f"https://127.0.0.1:{free_port()}")
        yield SimpleNamespace(kubeconfig=box.kubeconfig("admin", saboteur.url), remedy="start the gateway")
        return
    stranger = SimpleNamespace(directory=Issued("stranger").mount(tmp_path), ca=box.ca)
    with closing(Saboteur(stranger, box.gateway)) as gateway:
        publish(saboteur, box, gateway.url)
        yield SimpleNamespace(kubeconfig=box.kubeconfig("admin", saboteur.url), remedy="--certificate-authority")
        assert gateway.seen == []


def test_kcp_s_own_kubeconfig_leads_to_the_gateway(box, held, kcp_s_kubeconfig):
    printed = invoke(kcp_s_kubeconfig, "kubeconfig", held.by_path)
    assert yaml.safe_load(printed.stdout)["clusters"][0]["cluster"]["server"] == box.gateway + at(held.holder)
    assert printed.stderr == ""
    assert held.cluster in invoke(kcp_s_kubeconfig, "status", "--terminator", held.by_path).stdout
    assert (
        "dry run" in invoke(kcp_s_kubeconfig, "release", held.cluster, "--terminator", held.holder, "--dry-run").stdout
    )
    assert doctor(kcp_s_kubeconfig)["gateway", "ok"]["detail"].endswith(box.gateway)
    invoke(kcp_s_kubeconfig, "legal-hold", "list")


def test_exit_code(box, held, new_type):
    config = box.gateway_kubeconfig
    for words, plain, code in [
        (("status", "--terminator", held.holder), 0, 1),
        (("status", "--terminator", held.holder, "--older-than=1h"), 0, 0),
        (("status", "--terminator", held.holder, "--context=user-2"), 1, 2),
        (("status", "--context=user-2", "--older-than=1h"), None, 2),
        (("why", held.cluster), 0, 1),
        (("why", held.home), 0, 0),
        (("why", "root:absent"), 1, 2),
    ]:
        invoke(config, *words, code=plain)
        invoke(config, *words, "--exit-code", code=code)
    assert "not both" in invoke(config, "status", "--watch", "--exit-code", code=2).stderr


def test_a_gateway_that_cannot_be_used_is_named_with_its_remedy(held, unusable):
    for words in [
        ("status", "--terminator", held.holder),
        ("release", held.cluster, "--terminator", held.holder, "--yes"),
        ("kubeconfig", held.holder),
    ]:
        said = invoke(unusable.kubeconfig, *words, code=1).output
        assert unusable.remedy in said
        assert "held workspaces cannot be seen" in said
        assert "No workspace is waiting." not in said
    for words in [("undelete", held.cluster), ("purge", held.cluster), ("legal-hold", "list")]:
        assert unusable.remedy in invoke(unusable.kubeconfig, *words, code=1).stderr
    found = doctor(unusable.kubeconfig, "--terminator", held.holder)
    assert unusable.remedy in found["gateway", "fail"]["remedy"]
    assert "--shard-virtual-workspace-url" not in str(found)
    assert ("grants", "ok") not in found or "this user" not in found["grants", "ok"]["detail"]
    nodes = why_nodes(unusable.kubeconfig, held.cluster)
    assert unusable.remedy in nodes[-1]["text"]
    assert "hold" in [node["kind"] for node in nodes]
    assert [node for node in nodes if "command" in node] == []


@pytest.mark.parametrize("unusable", ["another-ca"], indirect=True)
def test_run_does_not_succeed_at_kcp_in_the_gateway_s_place(held, unusable):
    said = vwgate(unusable.kubeconfig, "run", "--once", held.holder, "--", "true", code=1)
    assert "held workspaces cannot be seen" in said
    assert unusable.remedy in said


def test_where_kcp_publishes_no_gateway_the_commands_say_what_they_cannot_see(box, held, saboteur):
    publish(saboteur, box, box.shards[0])
    config = box.kubeconfig("admin", saboteur.url)
    assert "cannot be seen" in invoke(config, "kubeconfig", held.holder).stderr
    # The stand-in has no virtual workspaces of its own.
    assert "cannot be seen" in invoke(config, "status", "--terminator", held.holder, code=0 if box.kcp else 1).stderr
    assert "--server" in invoke(config, "undelete", held.cluster, code=1).stderr
    assert "--shard-virtual-workspace-url" in doctor(config)["published URLs", "fail"]["remedy"]


@pytest.mark.parametrize("start", ["front-proxy", "shard"])
def test_a_front_proxy_that_maps_only_the_gateway_s_own_paths(box, held, front_proxy, saboteur, start):
    publish(saboteur, box, front_proxy.url)
    config = box.kubeconfig("admin", saboteur.url if start == "shard" else front_proxy.url)
    assert front_proxy.url + at(held.holder) in invoke(config, "kubeconfig", held.by_path).stdout
    status = invoke(config, "status", "--terminator", held.holder)
    assert (held.cluster in status.stdout, status.stderr) == (True, "")
    invoke(config, "release", held.cluster, "--terminator", held.holder, "--dry-run")
    invoke(config, "legal-hold", "list")
    assert {("gateway", "ok"), ("published URLs", "ok")} <= doctor(config).keys()
    front_proxy.mapped = LIFECYCLE_PATHS
    assert "mapping file" in invoke(config, "legal-hold", "list", code=1).stderr


def test_behind_a_front_proxy_a_shard_may_publish_itself(box):
    with closing(FrontProxy(box)) as proxy:
        publish(proxy, box, box.shards[0])
        found = doctor(box.kubeconfig("admin", proxy.url))
    assert proxy.url in found["published URLs", "warn"]["remedy"]
    assert "mustMend" not in found["published URLs", "warn"]
    assert (("gateway", "ok") in found, ("published URLs", "fail") in found) == (True, False)


@pytest.mark.real_kcp
def test_a_service_account_needs_only_the_printed_rbac(box, held, tmp_path):
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    box.admin.create(held.home, accounts, {"metadata": {"name": "archiver"}})
    token = box.admin.create(held.home, f"{accounts}/archiver/token", {"spec": {}})["status"]["token"]
    printed = invoke("", "kubeconfig", held.by_path, "--rbac", "system:serviceaccount:default:archiver").stdout
    for item in yaml.safe_load(printed)["items"]:
        box.admin.create(held.home, f"{RBAC}/{item['kind'].lower()}s", item)
    (tmp_path / "token").write_text(token)
    for server in (box.shards[0], box.gateway):
        flags = (f"--server={server}/clusters/{held.home}", f"--certificate-authority={box.ca}", f"--token={token}")
        wait_for(lambda f=flags: invoke("", "kubeconfig", held.by_path, *f, code=None).exit_code == 0, "the grant")
        assert "expires at" in invoke("", "kubeconfig", held.by_path, *flags).stderr
        printed = invoke("", "kubeconfig", held.by_path, *flags, f"--token-file={tmp_path}/token")
        assert (token in printed.stdout, printed.stderr) == (False, "")
        (tmp_path / "config").write_text(printed.stdout)
        assert held.cluster in paste(box, f"kubectl --kubeconfig={tmp_path}/config get logicalclusters")


def test_the_printed_rbac_resolves_a_type_s_path(box, held):
    box.admin.grant("user-2", held.holder)
    printed = invoke(box.kubeconfig("user-2", box.shards[0]), "kubeconfig", held.by_path).stdout
    assert box.gateway + at(held.holder) in printed


def test_run_follows_the_published_url(box, master, held, kcp_s_kubeconfig):
    command = ("kubectl", f"--cache-dir={box.directory}/cache", "get", "configmap/kept", "-o", "name")
    assert vwgate(kcp_s_kubeconfig, "run", "--once", held.by_path, "--", *command) == "configmap/kept\n"
    assert listed(master, held.holder) == set()
