"""The operators' commands on a retained workspace, with the roles in deploy/ and nothing more."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.support.kcp import CONFIGMAPS, RBAC, ok, refusal, unique, vwgate
from vwgate.sandbox.admin import wait_for

ROLES = [*yaml.safe_load_all((Path(__file__).parents[2] / "deploy/roles.yaml").read_text())]
ROUTE = "/vwgate/v1/workspaces"


@pytest.fixture(scope="module")
def staff(box, master):
    """user-2 has the shipped roles in root while these tests run."""
    subject = {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "user-2"}
    for role in ROLES:
        reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role["metadata"]["name"]}
        box.admin.create("root", f"{RBAC}/clusterroles", role)
        binding = {"metadata": role["metadata"], "roleRef": reference, "subjects": [subject]}
        box.admin.create("root", f"{RBAC}/clusterrolebindings", binding)
    client = box.client("user-2")
    wait_for(lambda: client.get("/vwgate/v1/legalholds").is_success, "the last grant")
    yield lambda *words, **options: vwgate(box.gateway_kubeconfig, *words, "--context=user-2", **options)
    for role in ROLES:
        for resource in ("clusterrolebindings", "clusterroles"):
            ok(master.delete(f"/clusters/root{RBAC}/{resource}/{role['metadata']['name']}"))


@pytest.fixture(scope="module")
def shop(box, new_type):
    name, holder = unique(), new_type(hold=True, annotations={"vwgate/retain-for": "7d"})
    return SimpleNamespace(name=name, path=f"root:{name}", holder=holder, key=box.admin.create_workspace(name, holder))


def reach(master, shop, state):
    wait_for(lambda: ok(master.get(f"{ROUTE}/{shop.path}"))["status"]["state"] == state, state)


def test_a_deletion_is_seen_undone_held_and_purged(box, master, staff, shop):
    pinned = {"name": "pinned", "finalizers": ["example.com/pin"], "labels": {"a": "PRIVATE"}}
    box.admin.create(
        shop.key, CONFIGMAPS, {"metadata": pinned | {"annotations": {"a": "PRIVATE"}}, "data": {"a": "PRIVATE"}}
    )
    box.admin.delete_workspace(shop.name)
    reach(master, shop, "Retained")
    [row] = [row for row in json.loads(staff("status", "-o", "json"))["items"] if row["cluster"] == shop.key]
    assert (row["state"], row["canUndelete"], row["retainedBy"][0]["retainFor"]) == ("Retained", True, "7d")

    assert "nothing was changed" in staff("undelete", shop.path, input="n\n", code=1)
    assert staff("undelete", shop.path, "--reason=a mistake", input="y\n") == f"{shop.path} undeleted\n"

    staff("legal-hold", "set", shop.path, "--reason=case 7", "--yes")
    box.admin.delete_workspace(shop.name)
    reach(master, shop, "Retained")
    assert "case 7" in staff("legal-hold", "list")
    assert "legal hold" in staff("purge", shop.path, code=1), "it must refuse before it asks"
    staff("legal-hold", "clear", shop.path, "--reason=case 7", "--yes")
    assert json.loads(staff("purge", shop.path, "--yes", "-o", "json"))["record"]["purged"]

    reach(master, shop, "Held")
    assert "finalizer example.com/pin on configmaps/pinned" in staff("why", shop.path)
    assert "PRIVATE" not in box.client("user-2").get(f"{ROUTE}/{shop.path}").text
    refusal(box.client("user-2").get(f"/clusters/{shop.key}{CONFIGMAPS}/pinned"), 403)

    vwgate(box.gateway_kubeconfig, "release", shop.path, "--terminator", shop.holder, "--reason=by hand & now", "--yes")
    assert '"vwgate/reason":"by hand & now"' in (box.directory / "audit.log").read_text()


@pytest.mark.parametrize("path", ["", "/root", "/root:absent"])
def test_without_the_verb_the_routes_tell_nothing(box, path):
    assert '"inspect"' in refusal(box.client("user-1").get(ROUTE + path), 403)
