"""The drill: one run of a kcp with two shards, a new empty kcp, and `restore --all`. The guides give the commands.

The stand-in has no APIExports, so there the provider offers only its type.
"""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.archives import ANYTHING, Space
from tests.support.kcp import CONFIGMAPS, MERGE, RBAC, TENANCY, ok, run, vwgate
from tests.support.shards import on, sharded_sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary

GUIDES = Path(__file__).parents[2] / "docs/guides"
APIS = "/apis/apis.kcp.io"
GADGETS = "/apis/example.io/v1/namespaces/default/gadgets"
UNIVERSAL = {"with": [{"path": "root", "name": "universal"}]}
PROVIDER = "root:z-platform"  # after its consumers, in every order but the right one
TENANTS = {"root:acme": "user-1", "root:acme:team": "user-2"}


def masters(box):
    file = box.directory / "masters.kubeconfig"
    file.write_bytes(box.kubeconfig("shard-admin", box.shards[0]).read_bytes())
    return file


def follow(box, page, folder):
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", (GUIDES / page).read_text()))
    path = f"PATH={shlex.quote(str(Path(find_binary('age-keygen', 'age')).parent))}:$PATH\n"
    return run(["bash", "-euo", "pipefail", "-c", path + script], cwd=folder, env={"KUBECONFIG": masters(box)})


def back_up(box, folder, code=0):
    """What came of each workspace. It leaves the error's line out of what it parses."""
    recipient = re.search(r"age1\w+", (folder / "key.txt").read_text())[0]
    words = ("backup", "--all", "--to", folder / "archives", "--recipient", recipient, "-o", "json")
    answer, _ = json.JSONDecoder().raw_decode(vwgate(masters(box), *words, code=code))
    return {item["path"]: item["result"] for item in answer["items"]}


def install_policies(box):
    if box.kcp:
        script = f"vwgate policies | kubectl --server {box.shards[0]}/clusters/root apply -f -"
        run(["bash", "-o", "pipefail", "-c", script], env={"KUBECONFIG": masters(box), "KUBECACHEDIR": box.directory})


def grant(box, path, name, *rules):
    everyone = [{"kind": "Group", "name": "system:authenticated"}]
    box.admin.create(path, f"{RBAC}/clusterroles", {"metadata": {"name": name}, "rules": rules})
    binding = {"metadata": {"name": name}, "subjects": everyone, "roleRef": {"kind": "ClusterRole", "name": name}}
    box.admin.create(path, f"{RBAC}/clusterrolebindings", binding)


def may(verb, group, resource):
    return {"apiGroups": [f"{group}.kcp.io"], "resources": [resource], "verbs": [verb]}


def create_as(box, user, parent, name, type_name, **spec):
    home, _, type_name = type_name.rpartition(":")
    workspace = {"metadata": {"name": name, "labels": {"customer": name}}, "spec": spec}
    workspace |= {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace"}
    spec["type"] = {"path": home, "name": type_name}
    with box.client(user) as client:
        wait_for(lambda: client.post(f"/clusters/{parent}{TENANCY}/workspaces", json=workspace).is_success, name)
    wait_for(lambda: box.admin.workspace(name, parent=parent).get("status", {}).get("phase") == "Ready", name)
    return Space(box, f"{parent}:{name}")


def tenancy_identity(box):
    return ok(box.admin.client.get(f"/clusters/root{APIS}/v1alpha2/apiexports/tenancy.kcp.io"))["status"][
        "identityHash"
    ]


def provide(box, provider):
    names = {"plural": "gadgets", "singular": "gadget", "kind": "Gadget", "listKind": "GadgetList"}
    version = {"name": "v1", "served": True, "storage": True, "schema": ANYTHING, "subresources": {"status": {}}}
    schema = {"group": "example.io", "scope": "Namespaced", "names": names, "versions": [version]}
    provider.add(f"{APIS}/v1alpha1/apiresourceschemas", "v1.gadgets.example.io", "APIResourceSchema", spec=schema)
    resource = {"group": "example.io", "name": "gadgets", "schema": "v1.gadgets.example.io", "storage": {"crd": {}}}
    provider.add(f"{APIS}/v1alpha2/apiexports", "gadgets", "APIExport", spec={"resources": [resource]})
    claim = {
        "group": "tenancy.kcp.io",
        "resource": "workspaces",
        "verbs": ["get"],
        "identityHash": tenancy_identity(box),
    }
    provider.add(f"{APIS}/v1alpha2/apiexports", "census", "APIExport", spec={"permissionClaims": [claim]})
    accepted = claim | {"state": "Accepted", "selector": {"matchAll": True}}
    spec = {"reference": {"export": {"path": PROVIDER, "name": "census"}}, "permissionClaims": [accepted]}
    provider.add(f"{APIS}/v1alpha2/apibindings", "census", "APIBinding", spec=spec)


def populate(box):
    access = {"nonResourceURLs": ["/"], "verbs": ["access"]}
    use, create = may("use", "tenancy", "workspacetypes"), may("create", "tenancy", "workspaces")
    provider, bindings = Space.new(box, name="z-platform"), {}
    if box.kcp:
        provide(box, provider)
        bindings = {"defaultAPIBindings": [{"path": PROVIDER, "export": "gadgets"}]}
    box.admin.create_type("tenant", cluster=PROVIDER, extend=UNIVERSAL, **bindings)
    grant(box, PROVIDER, "customers", access, use, may("bind", "apis", "apiexports"))
    grant(box, "root", "customers", access, use, create)
    acme = create_as(box, "user-1", "root", "acme", f"{PROVIDER}:tenant", **on("shard-1"))
    box.admin.create_type("team", cluster=acme.path, extend={"with": [{"path": PROVIDER, "name": "tenant"}]})
    grant(box, acme.path, "staff", access, use, create)
    team = create_as(box, "user-2", acme.path, "team", "root:acme:team", **on("root"))
    for space in (acme, team):
        space.add(CONFIGMAPS, "mine", data={"of": space.path})
        if box.kcp:
            space.add(GADGETS, "mine", "Gadget", spec={"of": space.path})
    retaining = box.admin.create_type("retaining", annotations={"vwgate/retain-for": "1h"}, extend=UNIVERSAL)
    gone = Space.new(box, retaining, name="gone")
    box.admin.delete_workspace("gone")
    wait_for(lambda: not gone.has("/api/v1/namespaces"), "it to be frozen")
    vwgate(masters(box), "legal-hold", "set", team.path, "--reason", "case 7", "--yes")
    return acme, team


@pytest.fixture(scope="module")
def lost(tmp_path_factory):
    """The folder with the store, and what each run after the first one did. The kcp is gone by then."""
    folder, runs = tmp_path_factory.mktemp("drill"), {}
    with sharded_sandbox(folder / "old") as box:
        acme, team = populate(box)
        for number in range(110):  # more than the first page of a list
            team.add(CONFIGMAPS, f"page-{number}")
        install_policies(box)
        follow(box, "scheduled-backups.md", folder)
        if box.kcp:
            wait_for(lambda: {*back_up(box, folder).values()} == {"Unchanged"}, "kcp's controllers to rest")
            ok(team.client.patch(team.url(f"{GADGETS}/mine/status"), json={"status": {"on": True}}, headers=MERGE))
            runs["a bound object's status"] = back_up(box, folder)
            notes = acme.define("Note")
            acme.add(notes, "first", "Note")
            wait_for(lambda: {*back_up(box, folder).values()} == {"Unchanged"}, "kcp's controllers to rest")
            ok(acme.client.delete(acme.url(f"{notes}/first")))
            runs["a deletion of its own kind"] = back_up(box, folder)
            runs["annotations"] = [item["metadata"]["annotations"] for item in team.get(CONFIGMAPS)["items"]]
        team.add(CONFIGMAPS, "late")
        if "shard-1" in box.children:
            box.children["shard-1"].stop()
        runs["last"] = back_up(box, folder, code=int("shard-1" in box.children))
        is_sharded_kcp = "shard-1" in box.children
    return folder, runs, is_sharded_kcp


@pytest.fixture(scope="module")
def rebuilt(lost):
    with sharded_sandbox(lost[0] / "new") as box:
        install_policies(box)
        output = follow(box, "rebuild-kcp.md", lost[0])
        print(output)  # for a test that fails
        yield box, output


def having(results, wanted):
    return {path for path, result in results.items() if result == wanted}


@pytest.mark.real_kcp
def test_a_run_archives_only_what_has_changed(lost):
    _, runs, is_sharded_kcp = lost
    assert is_sharded_kcp, "put kcp-front-proxy and cache-server beside VWGATE_KCP"
    assert having(runs["a bound object's status"], "Archived") == {"root:acme:team"}
    assert having(runs["a deletion of its own kind"], "Archived") == {"root:acme"}


@pytest.mark.real_kcp
def test_a_run_leaves_no_mark_on_the_objects_in_kcps_cache(lost):
    assert {"kcp.io/cluster", "kcp.io/original-api-version"} & {*lost[1]["annotations"][-1]} == {"kcp.io/cluster"}


@pytest.mark.real_kcp
def test_a_shard_that_is_down_fails_no_workspace_on_another(lost):
    last = lost[1]["last"]
    assert (last["root:acme"], last["root:acme:team"], last["root"] != "Failed") == ("Failed", "Archived", True)


@pytest.mark.parametrize(("path", "user"), TENANTS.items())
def test_each_tenant_works_with_its_own_credential(rebuilt, path, user):
    box, _ = rebuilt
    parent, _, name = path.rpartition(":")
    assert box.admin.workspace(name, parent=parent)["metadata"]["labels"]["customer"] == name
    [other] = {*TENANTS.values()} - {user}
    with box.client(user) as own, box.client(other) as stranger:
        assert ok(own.get(f"/clusters/{path}{CONFIGMAPS}/mine"))["data"] == {"of": path}
        ok(own.post(f"/clusters/{path}{CONFIGMAPS}", json={"metadata": {"name": "life-goes-on"}}))
        assert stranger.get(f"/clusters/{path}{CONFIGMAPS}/mine").status_code == 403
        if box.kcp:
            assert ok(own.get(f"/clusters/{path}{GADGETS}/mine"))["spec"] == {"of": path}
            gadget = {"apiVersion": "example.io/v1", "kind": "Gadget", "metadata": {"name": "new"}}
            ok(own.post(f"/clusters/{path}{GADGETS}", json=gadget))


@pytest.mark.real_kcp
def test_a_claim_on_one_of_kcps_own_apis_names_its_new_identity(rebuilt):
    box, _ = rebuilt
    for kind in ("apiexports", "apibindings"):
        (claim,) = Space(box, PROVIDER).get(f"{APIS}/v1alpha2/{kind}/census")["spec"]["permissionClaims"]
        assert claim["identityHash"] == tenancy_identity(box)


def test_the_last_run_is_back_with_its_legal_hold_and_without_what_was_deleted(rebuilt):
    box, output = rebuilt
    assert Space(box, "root:acme:team").has(f"{CONFIGMAPS}/late")
    holds = json.loads(vwgate(masters(box), "legal-hold", "list", "-o", "json"))["items"]
    assert [(hold["path"], hold["reason"]) for hold in holds] == [("root:acme:team", "case 7")]
    assert "deleted, and left out: root:gone" in output
    assert box.admin.workspace("gone") is None


def test_the_same_command_again_keeps_what_tenants_have_done_since(lost, rebuilt):
    box, _ = rebuilt
    acme, command = (
        Space(box, "root:acme"),
        ("restore", lost[0] / "archives", "--all", "--identity", lost[0] / "key.txt"),
    )
    ok(acme.client.patch(acme.url(f"{CONFIGMAPS}/mine"), json={"metadata": {"labels": {"a": "b"}}}, headers=MERGE))
    answer = json.loads(vwgate(masters(box), *command, "-o", "json"))
    assert (answer["counts"]["created"], answer["counts"]["overwritten"], answer["errors"]) == (0, 0, [])
    assert acme.get(f"{CONFIGMAPS}/mine")["metadata"]["labels"] == {"a": "b"}
    assert len(json.loads(vwgate(masters(box), "legal-hold", "list", "-o", "json"))["items"]) == 1

    box.admin.create_workspace("newcomer")
    assert "this kcp is not new: it has root:newcomer" in vwgate(masters(box), *command, code=1)
    assert "give a later --at" in vwgate(masters(box), *command, "--at", "30d", code=1)
