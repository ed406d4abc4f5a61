"""The same callers and Impersonate-* headers to kcp and to the gateway. Nobody gets more through the gateway."""

import json
from types import SimpleNamespace

import pytest
import yaml

from tests.support.accounts import account_client
from tests.support.commands import invoke
from tests.support.guards import APPROVAL, grant, may
from tests.support.kcp import (
    CONFIGMAPS,
    LC,
    MERGE,
    RBAC,
    WHOAMI,
    Watch,
    at,
    kubectl_command,
    listed,
    ok,
    refusal,
    release,
    run,
    unique,
)
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for

ROOT = "/clusters/root"
AUTHENTICATION = "authentication.k8s.io"
SCOPES, WARRANT, HOME = (
    "authentication.kcp.io/scopes",
    "authorization.kcp.io/warrant",
    "authentication.kcp.io/cluster-name",
)
LIST = may("list", on="configmaps")
ROBOT = "system:serviceaccount:default:robot"
ADMIN_WARRANT = json.dumps({"user": "admin", "groups": ["system:kcp:admin"]})


def as_user(name, *groups, uid="", extra=None):
    extras = [(f"Impersonate-Extra-{key.replace('/', '%2F')}", value) for key, value in (extra or {}).items()]
    return [
        *([("Impersonate-User", name)] if name else []),
        *(("Impersonate-Group", group) for group in groups),
        *([("Impersonate-Uid", uid)] if uid else []),
        *extras,
    ]


def named(rule, *names):
    return rule | {"resourceNames": names}


@pytest.fixture(scope="module")
def callers(box):
    anyone = may("impersonate", on="*"), may("impersonate", on="*", group=AUTHENTICATION)
    only_pat = [named(may("impersonate", on=kind), name) for kind, name in (("users", "pat"), ("groups", "team"))]
    constrained = (
        named(may("impersonate:user-info", on="users", group=AUTHENTICATION), "pat"),
        may("impersonate:serviceaccount", on="serviceaccounts", group=AUTHENTICATION),
        may(
            "impersonate-on:user-info:create",
            "impersonate-on:serviceaccount:create",
            on="selfsubjectreviews",
            group=AUTHENTICATION,
        ),
    )
    rules = {"nobody": (), "anyone": anyone, "only-pat": only_pat, "constrained": constrained}
    accounts = {name: account_client(box, "root", LIST, *given) for name, given in rules.items()}
    return accounts | {"admin": box.client("admin"), "master": box.client("shard-admin")}


def whoami(client, headers, prefix=ROOT):
    response = client.post(prefix + WHOAMI, json={}, headers=headers)
    return response.json()["status"]["userInfo"] if response.is_success else response.status_code


def audit_event(box, response):
    def written():
        lines = (box.directory / "audit.log").read_text().splitlines()
        return next((json.loads(line) for line in lines if response.headers["Audit-Id"] in line), None)

    return wait_for(written, "the audit event")


def row(caller, headers, expected, name):
    return pytest.param(caller, headers, expected, id=f"{caller}-{name}")


AGREED = [
    row("nobody", as_user("pat"), 403, "a-user"),
    row("nobody", as_user("", "team"), 400, "a-group-alone"),
    row("nobody", as_user("", extra={"a": "b"}), 400, "an-extra-alone"),
    row("only-pat", as_user("pat"), "pat", "pat"),
    row("only-pat", as_user("pat", "team"), "pat", "pat-and-team"),
    row("only-pat", as_user("pat") + as_user("sam"), "pat", "the-first-of-two"),
    row("only-pat", as_user("sam") + as_user("pat"), 403, "the-second-of-two"),
    row("only-pat", as_user("pat", "team", "other"), 403, "another-group"),
    row("only-pat", as_user("pat", ""), 403, "an-empty-group"),
    row("only-pat", as_user("pat", uid="1"), 403, "a-uid"),
    row("only-pat", as_user("pat", extra={"a": "b"}), 403, "an-extra"),
    row("only-pat", as_user(ROBOT), 403, "an-account"),
    row("anyone", as_user("pat", "b", "a", uid="1", extra={"Example.com/A": "b"}), "pat", "every-part"),
    row("anyone", as_user(ROBOT), ROBOT, "an-account"),
    row("anyone", as_user(ROBOT, "team"), ROBOT, "an-account-with-a-group"),
    row("anyone", as_user(ROBOT, extra={HOME: "root"}), ROBOT, "an-account-of-this-cluster"),
    row("anyone", as_user("system:serviceaccount:No:x"), "system:serviceaccount:No:x", "no-account-s-name"),
    row("anyone", as_user("pat", "system:authenticated"), "pat", "a-privileged-group-of-its-own"),
    row("anyone", as_user("pat", extra={SCOPES: "cluster:root,cluster:other"}), "pat", "a-wider-scope"),
    row("anyone", as_user("system:anonymous"), 403, "anonymous"),
    row("anyone", as_user("pat", "system:unauthenticated"), 403, "unauthenticated"),
    *(
        row("anyone", as_user("pat", group), 403, group)
        for group in (
            *("system:masters", "system:kcp:admin", "system:kcp:tenancy:workspace-bootstrapper"),
            *("system:kcp:logical-cluster-admin", "system:kcp:external-logical-cluster-admin"),
        )
    ),
    row("constrained", as_user("pat"), "pat", "pat"),
    row("constrained", as_user("sam"), 403, "another-user"),
    row("constrained", as_user("pat", "team"), 403, "a-group"),
    row("constrained", as_user(ROBOT), ROBOT, "an-account"),
    row("constrained", as_user(ROBOT, uid="1"), 403, "an-account-with-a-uid"),
    row("admin", as_user("pat", "system:kcp:admin"), "pat", "its-own-group"),
    row("admin", as_user("pat", "system:masters"), 403, "masters"),
    row("master", as_user("pat"), "pat", "a-user"),
    row("master", as_user("pat", "system:masters"), "pat", "masters"),
    row("master", as_user("pat", "system:kcp:terminator:root:x", extra={WARRANT: ADMIN_WARRANT}), "pat", "anything"),
]


@pytest.mark.parametrize(("caller", "headers", "expected"), AGREED)
def test_the_same_user_as_at_kcp(box, callers, caller, headers, expected):
    ours = whoami(callers[caller], headers)
    if isinstance(expected, int):
        assert ours == expected
    else:
        assert ours["username"] == expected
        assert ours.get("extra", {}).get(SCOPES, [None])[-1] == (None if caller == "master" else "cluster:root")
    if box.kcp:  # the stand-in has neither scopes nor privileged groups
        assert ours == whoami(callers[caller], headers, box.shards[0] + ROOT)


@pytest.mark.parametrize(
    "headers",
    [
        pytest.param(as_user("pat", "system:kcp:terminator:root:x"), id="a-terminator-s-group"),
        pytest.param(as_user("pat", "system:kcp:initializer:root:x"), id="an-initializer-s-group"),
        pytest.param(as_user("pat", extra={WARRANT: ADMIN_WARRANT}), id="a-warrant"),
        pytest.param(as_user("pat", extra={WARRANT.replace("/w", "/%57"): ADMIN_WARRANT}), id="a-capital-warrant"),
        pytest.param(as_user("pat", extra={HOME: "elsewhere"}), id="another-cluster-s-name"),
    ],
)
def test_only_kcp_allows_what_no_scope_confines(box, callers, headers):
    assert whoami(callers["anyone"], headers, box.shards[0] + ROOT)["username"] == "pat"
    assert "not allowed" in refusal(callers["anyone"].post(ROOT + WHOAMI, json={}, headers=headers), 403)


def test_a_constrained_grant_covers_only_its_requests(box, callers):
    for server in (box.gateway, box.shards[0]):
        assert "cannot impersonate" in refusal(
            callers["constrained"].get(f"{server}{ROOT}/api", headers=as_user("pat")), 403
        )


@pytest.mark.parametrize(
    ("name", "code"), [pytest.param(b"x" * 40_000, 431, id="huge"), pytest.param(b"\xff", 403, id="not-utf-8")]
)
def test_an_identity_that_cannot_be_reviewed(callers, name, code):
    assert whoami(callers["anyone"], [(b"Impersonate-User", name)]) == code


@pytest.mark.parametrize(
    "path", [f"/clusters/*{LC}", "/services/apiexport/root/tenancy.kcp.io/clusters/*/apis", "/vwgate/admission"]
)
def test_routes_on_which_no_review_could_tell(callers, path):
    assert "leave out --as" in refusal(callers["anyone"].get(path, headers=as_user("pat")), 403)


def test_a_service_account_s_own_cluster_stands_in_for_none(callers):
    assert whoami(callers["anyone"], as_user(ROBOT), prefix="")["extra"][SCOPES] == ["cluster:root"]


def test_the_gateway_s_own_routes_go_by_the_impersonated_user(box, callers):
    inspector = unique()
    grant(box.client("admin", box.shards[0] + ROOT), inspector, may("inspect", on="workspaces", group="tenancy.kcp.io"))
    url = "/vwgate/v1/workspaces/root"
    wait_for(lambda: callers["anyone"].get(url, headers=as_user(inspector)).is_success, "the grant")
    assert '"pat" may not inspect' in refusal(callers["master"].get(url, headers=as_user("pat")), 403)
    assert "cannot impersonate" in refusal(callers["only-pat"].get(url, headers=as_user(inspector)), 403)


def test_the_audit_event_also_names_the_owner_that_a_controller_acts_as(box, callers, new_type):
    cluster = box.admin.create_workspace(name := unique(), terminator := new_type(hold=True))
    box.admin.delete_workspace(name)
    wait_for(lambda: listed(callers["master"], terminator), "the hold")
    response = callers["master"].get(at(terminator, cluster) + CONFIGMAPS, headers=as_user("user-1"))
    event = audit_event(box, response)
    users = event["user"]["username"], event["impersonatedUser"]["username"], event["annotations"]["vwgate/acted-as"]
    assert users == ("shard-admin", "user-1", "admin")
    release(callers["master"], terminator, cluster)


def test_a_controller_s_url_takes_both_rights_and_then_goes_by_the_impersonated_user(box, callers, new_type):
    terminator = new_type()
    url, user_1 = at(terminator) + LC, as_user("user-1")
    ok(callers["admin"].get(url, headers=user_1))
    assert '"pat" may not act as' in refusal(callers["admin"].get(url, headers=as_user("pat")), 403)
    assert "cannot impersonate" in refusal(box.client("user-1").get(url, headers=as_user("admin")), 403)
    assert f'"{callers["anyone"].user}" may not act as' in refusal(callers["anyone"].get(url, headers=user_1), 403)
    if box.kcp:
        refusal(callers["anyone"].get(box.shards[0] + url, headers=user_1), 403)


@pytest.fixture(scope="module")
def tenant(box):
    """user-2 is the admin of a workspace, and of nothing else."""
    cluster = box.admin.create_workspace(name := unique())
    grant(box.client("admin", f"{box.shards[0]}/clusters/{cluster}"), "user-2", may("*", on="*", group="*"))
    client = box.client("user-2")
    wait_for(lambda: client.get(f"/clusters/{cluster}{RBAC}/clusterroles").is_success, "the grant")
    return SimpleNamespace(client=client, cluster=cluster, path=f"root:{name}")


@pytest.mark.real_kcp
def test_a_tenant_impersonates_only_in_its_own_workspace(box, tenant, new_type):
    terminator, robot = new_type(), as_user(ROBOT)
    ours, theirs = (whoami(tenant.client, robot, f"{server}/clusters/{tenant.path}") for server in ("", box.shards[0]))
    assert (ours, ours["extra"][SCOPES]) == (theirs, [f"cluster:{tenant.cluster}"])
    for url in (f"{ROOT}/api", "/vwgate/v1/workspaces", at(terminator) + LC, at(terminator, tenant.cluster) + LC):
        refusal(tenant.client.get(url, headers=as_user("user-1")), 403)


@pytest.mark.real_kcp
def test_a_tenant_does_not_borrow_a_right_in_root(box, tenant):
    overrider, inside = unique(), box.client("admin", f"{box.shards[0]}/clusters/{tenant.cluster}")
    grant(
        box.client("admin", box.shards[0] + ROOT),
        overrider,
        may("override-guards", on="workspaces", group="tenancy.kcp.io"),
    )
    grant(inside, overrider, may("*", on="*"))
    box.admin.create(tenant.cluster, CONFIGMAPS, {"metadata": {"name": "kept", "labels": APPROVAL}})
    words = ("override", "configmap", "kept", "--reason=x", f"--as={overrider}")
    inside_url = f"{box.gateway}/clusters/{tenant.cluster}"
    assert "override-guards" in invoke(box.kubeconfig("user-2", inside_url), *words, code=1).output
    invoke(box.kubeconfig("shard-admin", inside_url), *words)


@pytest.mark.real_kcp
def test_an_undelete_is_reviewed_in_the_parent(box, tenant):
    kept = box.admin.create_type(unique(), annotations={"vwgate/retain-for": "1h"})
    box.admin.create_workspace("child", kept, parent=tenant.cluster)
    box.admin.delete_workspace("child", parent=tenant.cluster)
    words = ("undelete", f"{tenant.path}:child", "--yes")
    assert '"pat" may not undelete' in invoke(box.kubeconfig("admin"), *words, "--as=pat", code=1).output
    invoke(box.kubeconfig("admin"), *words, "--as=user-2")


def test_both_users_are_recorded(box, master):
    box.admin.create_workspace(name := unique())
    url = f"/vwgate/v1/workspaces/root:{name}/legalholds"
    response = master.post(url, json={"reason": "case 1"}, headers=as_user("pat", "system:kcp:admin"))
    assert [hold["by"] for hold in ok(response)["record"]["legalHolds"]] == ["pat (impersonated by shard-admin)"]
    ok(master.delete(url))
    event = audit_event(box, response)
    assert (event["user"]["username"], event["impersonatedUser"]["username"]) == ("shard-admin", "pat")


def test_limits_count_the_real_caller_whose_watch_ends_with_its_right(box, master):
    caller, admin = account_client(box, "root", LIST), box.client("admin", box.shards[0] + ROOT)
    watchers = [unique(), unique()]
    for user in watchers:
        grant(admin, user, may("watch", on="configmaps"))
    binding = grant(admin, caller.user, may("impersonate", on="users"))
    wait_for(lambda: whoami(caller, as_user("pat"), box.shards[0] + ROOT) != 403, "the grant")
    flags = ("--no-holds", "--no-guards", "--max-watches-per-user=1", "--authentication-drop-groups=dropped")
    with Replica(box, *flags) as replica:
        assert whoami(replica.master, as_user("pat", "dropped"))["groups"] == ["system:authenticated"]
        url = replica.url + ROOT + CONFIGMAPS
        with Watch(caller, url, headers=as_user(watchers[0])) as watch:
            refusal(caller.get(url, params={"watch": "1"}, headers=as_user(watchers[1])), 429)
            ok(admin.delete(f"{RBAC}/clusterrolebindings/{binding}"))
            watch.rest(timeout=60)


def test_one_person_cannot_propose_and_approve(box, master):
    name, kubeconfig = unique(), box.kubeconfig("admin", box.gateway + ROOT)
    box.admin.create("root", CONFIGMAPS, {"metadata": {"name": name, "labels": APPROVAL}})
    url, target, admins = f"{ROOT}{CONFIGMAPS}/{name}", ("configmap", name), "system:kcp:admin"
    invoke(kubeconfig, "propose", *target, "--as=ann", f"--as-group={admins}")
    for flags in ([], ["--as=bob", f"--as-group={admins}"]):
        assert "someone else must" in invoke(kubeconfig, "approve", *target, *flags, code=1).output
    uid = ok(master.get(url))["metadata"]["uid"]
    for more in ({}, {"impersonator": "admin"}):
        approval = json.dumps({"by": "bob", "uid": uid, "covers": [uid], "expires": "2999-01-01T00:00:00Z"} | more)
        patch = {"metadata": {"annotations": {"vwgate/deletion-approval": approval}}}
        refusal(box.client("admin").patch(url, json=patch, headers=[*MERGE.items(), *as_user("bob", admins)]), 403)
    invoke(box.kubeconfig("shard-admin", box.gateway + ROOT), "approve", *target)
    assert "cannot also carry it out" in refusal(master.delete(url, headers=as_user("cat", admins)), 403)
    ok(box.client("admin").delete(url))


def test_kubectl(box):
    assert 'User "pat" cannot list' in run(
        kubectl_command(box, "admin", ROOT, "get", "--raw=/clusters/root/api/v1/secrets", "--as=pat"), code=1
    )


def test_a_command_says_that_the_impersonation_was_refused(box, callers):
    token = callers["nobody"].headers["Authorization"].removeprefix("Bearer ")
    assert (
        "cannot impersonate"
        in invoke(box.kubeconfig("admin"), "status", f"--token={token}", "--as=admin", code=1).output
    )
    assert "leave the flag out" in invoke(box.kubeconfig("admin"), "status", "--as=", code=2).output


def test_a_printed_kubeconfig_keeps_the_impersonation_and_the_gateway_refuses_it(box, new_type, tmp_path):
    printed = invoke(box.kubeconfig("admin"), "kubeconfig", new_type(), "--as=user-1", "--as-group=team-1").stdout
    assert {"as": "user-1", "as-groups": ["team-1"]}.items() <= yaml.safe_load(printed)["users"][0]["user"].items()
    (path := tmp_path / "config").write_text(printed)
    command = [word for word in box.serve_command() if not word.startswith(("--kubeconfig", "--context"))]
    assert 'may not have "as"' in run([*command, f"--kubeconfig={path}"], code=1)


@pytest.mark.real_kcp
@pytest.mark.parametrize(
    ("extra", "allowed"),
    [
        pytest.param({}, False, id="neither"),
        pytest.param({WARRANT: [ADMIN_WARRANT]}, True, id="a-warrant"),
        pytest.param({HOME: ["root"]}, True, id="another-cluster-s-name"),
    ],
)
def test_these_extras_do_get_a_user_out_of_its_scope_at_kcp(box, master, extra, allowed):
    global_name, name = "system:kcp:serviceaccount:root:default:{}", unique()
    grant(box.client("admin", box.shards[0] + ROOT), global_name.format(name), LIST)

    def may_list(user, extra):
        spec = {"user": user, "extra": extra, "resourceAttributes": {"verb": "list", "resource": "configmaps"}}
        return ok(master.post(f"{ROOT}/apis/authorization.k8s.io/v1/subjectaccessreviews", json={"spec": spec}))[
            "status"
        ]["allowed"]

    wait_for(lambda: may_list(global_name.format(name), {}), "the grant")
    assert may_list(f"system:serviceaccount:default:{name}", {SCOPES: ["cluster:elsewhere"]} | extra) is allowed
