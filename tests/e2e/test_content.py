import time
from types import SimpleNamespace

import pytest

from tests.support.kcp import (
    APPLY,
    CONFIGMAPS,
    LC,
    MERGE,
    RBAC,
    TENANCY,
    WHOAMI,
    Watch,
    at,
    entry,
    listed,
    ok,
    refusal,
    release,
    unique,
)
from vwgate.sandbox.admin import wait_for

RULES = [
    {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch", "patch"]},
    {"apiGroups": ["authentication.k8s.io"], "resources": ["selfsubjectreviews"], "verbs": ["create"]},
]
ME = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


@pytest.fixture(scope="module")
def held(box, master, new_type):
    """One held workspace, which waits for terminators of both kinds."""
    types = {
        name: new_type(hold=True, **({"terminatorPermissions": RULES} if name.endswith("rules") else {}))
        for name in ("owner", "rules", "leaving", "revoked", "changing_rules")
    }
    extended = [{"path": "root", "name": terminator.removeprefix("root:")} for terminator in types.values()]
    name = unique()
    cluster = box.admin.create_workspace(name, box.admin.create_type(name, extend={"with": extended}))
    box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"balance": "42"}})
    living = box.client("user-1").get(at(types["owner"], cluster) + CONFIGMAPS)
    box.admin.delete_workspace(name)
    wait_for(lambda: listed(master, types["owner"]), "the hold")
    return SimpleNamespace(**types, cluster=cluster, path=f"root:{name}", living=living)


def whoami(client, prefix):
    return ok(client.post(prefix + WHOAMI, json=ME))["status"]["userInfo"]


def test_a_living_workspace_is_closed(held):
    assert "does not wait" in refusal(held.living, 403)


def test_without_rules_it_acts_as_the_owner(box, controller, held):
    assert whoami(controller, at(held.owner, held.cluster)) == whoami(box.client("admin"), "/clusters/root")
    assert ok(controller.get(at(held.owner, held.path) + f"{CONFIGMAPS}/ledger"))["data"] == {"balance": "42"}


def test_with_rules_it_acts_as_the_caller_in_the_lifecycle_group(controller, master, held):
    prefix = at(held.rules, held.cluster)
    user = whoami(controller, prefix)
    assert (user["username"], user["uid"]) == ("user-1", "user-1-uid")
    assert set(user["groups"]) == {"team-1", "system:authenticated", f"system:kcp:terminator:{held.rules}"}
    assert "system:masters" not in whoami(master, prefix)["groups"]
    assert ok(controller.get(f"{prefix}{CONFIGMAPS}/ledger"))["data"] == {"balance": "42"}
    for client in (controller, master):
        assert "terminatorPermissions" in refusal(client.get(f"{prefix}/api/v1/secrets"), 403)
        refusal(client.delete(f"{prefix}{CONFIGMAPS}/ledger"), 403)
    assert "configmaps" in [resource["name"] for resource in ok(controller.get(f"{prefix}/api/v1"))["resources"]]


def test_an_apply_creates_only_if_the_rules_allow_create(controller, held):
    def apply(name):
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"seen": "yes"}}}
        return controller.patch(
            f"{at(held.rules, held.cluster)}{CONFIGMAPS}/{name}?fieldManager=t", json=body, headers=APPLY
        )

    assert ok(apply("ledger"))["metadata"]["labels"] == {"seen": "yes"}
    assert "create" in refusal(apply("new"), 403)


def test_without_the_grant_nothing_is_served(box, held):
    for path in (CONFIGMAPS, LC, "/apis"):
        assert '"terminate"' in refusal(box.client("user-2").get(at(held.owner, held.cluster) + path), 403)


def test_an_invisible_cluster_has_only_the_local_discovery(controller, held):
    assert [group["name"] for group in ok(controller.get(at(held.owner, "root") + "/apis"))["groups"]] == [
        "core.kcp.io"
    ]
    refusal(controller.get(at(held.owner, "root") + CONFIGMAPS), 403)


def test_no_owner_and_no_type_are_refused_with_their_remedies(controller, master, shard, new_type):
    typed, untyped = new_type(), entry()
    assert "terminatorPermissions" in refusal(controller.get(at(typed, shard.terminating(typed)) + CONFIGMAPS), 403)
    owned = shard.terminating(untyped, createdBy={"username": "admin"})
    assert "cannot be read" in refusal(master.get(at(untyped, owned) + CONFIGMAPS), 503)


def test_rules_work_from_the_moment_of_deletion(controller, shard, new_type):
    terminator = new_type(terminatorPermissions=RULES)
    cluster = shard.create(terminator)
    ok(shard.client.get(f"/clusters/{cluster}/api/v1/configmaps"))
    shard.delete(cluster)
    assert ok(controller.get(at(terminator, cluster) + "/api/v1/configmaps"))["kind"] == "ConfigMapList"
    release(controller, terminator, cluster)


def test_access_ends_with_the_release(controller, held):
    path = at(held.leaving, held.cluster) + CONFIGMAPS
    with Watch(controller, path, fieldSelector="metadata.name=ledger", resourceVersion="0") as watch:
        assert watch.next()["type"] == "ADDED"
        release(controller, held.leaving, held.cluster)
        refusal(controller.get(path), 403)
        assert watch.rest(timeout=3) == []


def test_a_stream_ends_when_the_rules_no_longer_allow_it(controller, master, held):
    path = at(held.changing_rules, held.cluster) + CONFIGMAPS
    with Watch(controller, path, fieldSelector="metadata.name=ledger", resourceVersion="0") as watch:
        assert watch.next()["type"] == "ADDED"
        patch = {"spec": {"terminatorPermissions": RULES[1:]}}
        ok(master.patch(f"/clusters/root{TENANCY}/workspacetypes/{held.changing_rules[5:]}", json=patch, headers=MERGE))
        assert watch.rest(timeout=3) == []


def test_streams_end_after_the_grant_is_withdrawn(controller, master, held):
    prefix = at(held.revoked, held.cluster)
    with (
        Watch(controller, prefix + LC) as clusters,
        Watch(controller, prefix + CONFIGMAPS, resourceVersion="0") as content,
    ):
        assert (clusters.next()["type"], content.next()["type"]) == ("ADDED", "ADDED")
        ok(master.delete(f"/clusters/root{RBAC}/clusterrolebindings/terminate-{held.revoked[5:]}-user-1"))
        deadline = time.monotonic() + 30
        assert clusters.rest(timeout=30)[-1]["object"]["code"] == 403
        content.rest(timeout=deadline - time.monotonic())
    refusal(controller.get(prefix + LC), 403)
