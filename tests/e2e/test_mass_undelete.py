"""Several workspaces come back in one command, also for a tenant whose kubeconfig leads into their parent."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.commands import invoke
from tests.support.kcp import RBAC, unique
from tests.support.workspaces import UNIVERSAL

ROLES = Path(__file__).parents[2] / "deploy/roles.yaml"
ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"


@pytest.fixture(scope="module")
def retaining(platform):
    return platform.new_type(UNIVERSAL, retain_for="1h")


@pytest.fixture(scope="module")
def org(platform):
    """user-2 is its admin, and has no grant in root."""
    org = platform.root.child()
    platform.allow("user-2", org.cluster, "*", "*")
    return org


def inside(workspace, user):
    box = workspace.platform.box
    return box.kubeconfig(user, f"{box.gateway}/clusters/{workspace.path}")


def test_parents_come_back_before_their_children_and_a_failure_stops_nothing(platform, org, retaining):
    config = platform.box.gateway_kubeconfig
    team, outside = org.child(retaining), platform.root.child(retaining)
    app = team.child(retaining)
    for one in (app, team, outside):
        one.retain()
    since = ("undelete", "--since=1h", f"--under={org.cluster}")

    assert invoke(config, *since, "--dry-run").stdout.splitlines() == [
        f"{team.path} undeleted (dry run)",
        f"{app.path} undeleted after the workspace above it (dry run)",
    ]
    refused = invoke(config, *since, code=1).stderr
    assert (refused.count("[y/N]"), app.path in refused, outside.path in refused) == (1, True, False)
    assert invoke(config, "undelete", "--since=0s", "--under", org.path + ":" + unique(), "--yes").stdout == ""
    assert (team.record().state, app.record().state) == ("Retained", "Retained")

    done = invoke(config, "undelete", app.cluster, "root:absent", team.path, "--yes", "-o", "json", code=1)
    items = json.loads(done.stdout)["items"]
    assert [(one["path"], "error" in one) for one in items] == [
        ("root:absent", True),
        (team.path, False),
        (app.path, False),
    ]
    team.await_back()
    app.await_back()
    assert outside.record().state == "Retained"
    outside.purge()


def test_a_tenant_s_admin_sees_and_undeletes_children_by_their_short_names(platform, org, retaining, tmp_path):
    config, team = inside(org, "user-2"), org.child(retaining)
    assert (
        f"Archived {team.path},"
        in invoke(inside(org, "admin"), "backup", team.name, "--plaintext", "--to", tmp_path).output
    )
    [archive] = json.loads(invoke("", "archives", "list", tmp_path, "-o", "json").stdout)["items"]
    planned = invoke(inside(org, "admin"), "restore", archive["url"], "--into=copy", "--dry-run").stdout
    assert f"Dry run for {org.path}:copy:" in planned
    team.retain()
    listed = invoke(config, "status")
    assert [line.split()[0] for line in listed.stdout.splitlines()] == ["PATH", team.path]
    assert len(listed.stderr.splitlines()) == 1
    assert f"vwgate undelete {org.cluster}:{team.name} " in invoke(config, "why", team.name).stdout

    platform.allow(lister := unique(), org.cluster, "list", "workspaces")  # user-1 is other tests' controller
    seen = invoke(inside(org, "shard-admin"), "status", f"--as={lister}").stdout
    assert seen == "", "it lists only what the caller may undelete"

    for words in ([team.name], ["--since=1h"]):
        assert invoke(config, "undelete", *words, "--yes").stdout == f"{team.path} undeleted\n"
        team.await_back()
        team.retain()
    team.purge()


@pytest.mark.real_kcp
def test_a_service_account_that_may_only_undelete_does_so_at_the_gateway(platform, org, retaining):
    """It is the way for a user whom only this workspace authenticates, since a front-proxy lets neither through."""
    create, team = platform.box.admin.create, org.child(retaining)
    create(org.cluster, ACCOUNTS, {"metadata": {"name": "rescuer"}})
    [role] = [role for role in yaml.safe_load_all(ROLES.read_text()) if role["metadata"]["name"] == "vwgate-undelete"]
    create(org.cluster, f"{RBAC}/clusterroles", role)
    subjects = [{"kind": "ServiceAccount", "namespace": "default", "name": "rescuer"}]
    binding = {"roleRef": {"kind": "ClusterRole", "name": "vwgate-undelete"}, "subjects": subjects}
    create(org.cluster, f"{RBAC}/clusterrolebindings", {"metadata": {"name": "rescuer"}} | binding)
    token = create(org.cluster, f"{ACCOUNTS}/rescuer/token", {"spec": {}})["status"]["token"]
    team.retain()
    invoke(inside(org, "user-2"), "undelete", team.name, "--yes", f"--token={token}")
    team.await_back()


def test_a_child_that_is_named_after_another_s_cluster_is_never_guessed(platform, org, retaining):
    victim = platform.root.child(retaining)
    namesake = org.child(retaining, name=victim.cluster)
    victim.retain()
    namesake.retain()
    config = inside(org, "admin")
    assert f":{victim.cluster} for the cluster" in invoke(config, "purge", victim.cluster, "--yes", code=1).stderr
    assert invoke(config, "why", victim.cluster).stdout.startswith(f"{victim.path} (")
    for name, meant in ((f":{victim.cluster}", victim), (namesake.path, namesake)):
        assert invoke(config, "purge", name, "--yes").stdout == f"{meant.path} purged\n"
