"""A deletion is taken back, and all is as it was."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime, timedelta

import pytest

from tests.support.kcp import CONFIGMAPS, LC, MERGE, RBAC, at, listed, ok, refusal, release, unique, vwgate
from tests.support.workspaces import UNIVERSAL, sleep_until, type_url
from vwgate.sandbox.admin import wait_for

ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
APIS = "/apis/apis.kcp.io/v1alpha1"
WIDGETS, GADGETS = "/apis/own.example.com/v1/widgets", "/apis/bound.example.com/v1/gadgets"
ANY = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def definition(group, kind, schema):
    names = {"kind": kind, "listKind": f"{kind}List", "plural": f"{kind.lower()}s", "singular": kind.lower()}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    return {"group": group, "names": names, "scope": "Cluster", "versions": [version]}


def named(name, **fields):
    return {"metadata": {"name": name}} | fields


def export_gadgets(provider):
    create, schema = provider.platform.box.admin.create, "v1.gadgets.bound.example.com"
    document = named(schema, kind="APIResourceSchema", spec=definition("bound.example.com", "Gadget", ANY))
    create(provider.cluster, f"{APIS}/apiresourceschemas", document | {"apiVersion": "apis.kcp.io/v1alpha1"})
    document = named("gadgets", kind="APIExport", spec={"latestResourceSchemas": [schema]})
    create(provider.cluster, f"{APIS}/apiexports", document | {"apiVersion": "apis.kcp.io/v1alpha1"})


def fill(workspace, provider):
    """Returns the URLs of what it made, and the header of a service account that may read the ledger."""
    box, urls = workspace.platform.box, []

    def create(collection, document):
        box.admin.create(workspace.cluster, collection, document)
        urls.append(f"/clusters/{workspace.cluster}{collection}/{document['metadata']['name']}")

    spec = definition("own.example.com", "Widget", {"openAPIV3Schema": ANY})
    create(CRDS, named("widgets.own.example.com", spec=spec))
    create(CONFIGMAPS, named("ledger", data={"of": workspace.path}))
    create("/api/v1/namespaces/default/secrets", named("key", stringData={"of": workspace.path}))
    create(ACCOUNTS, named("robot"))
    rules = [
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]},
        {"nonResourceURLs": ["/"], "verbs": ["access"]},
    ]
    create(f"{RBAC}/clusterroles", named("robot", rules=rules))
    subjects = [{"kind": "ServiceAccount", "namespace": "default", "name": "robot"}]
    role = {"kind": "ClusterRole", "name": "robot"}
    create(f"{RBAC}/clusterrolebindings", named("robot", roleRef=role, subjects=subjects))
    create(WIDGETS, named("one", apiVersion="own.example.com/v1", kind="Widget", spec={"size": 1}))
    if box.kcp:
        spec = {"reference": {"export": {"path": provider.path, "name": "gadgets"}}}
        create(f"{APIS}/apibindings", named("gadgets", apiVersion="apis.kcp.io/v1alpha1", kind="APIBinding", spec=spec))
        create(GADGETS, named("one", apiVersion="bound.example.com/v1", kind="Gadget", spec={"size": 2}))
    token = box.admin.create(workspace.cluster, f"{ACCOUNTS}/robot/token", {"spec": {}})["status"]["token"]
    return urls, {"Authorization": f"Bearer {token}"}


def contents(client, urls):
    """Without what controllers keep writing: a status, and with it the resourceVersion."""
    documents = {url: ok(client.get(url)) for url in urls}
    return {url: found | {"metadata": found["metadata"]["uid"], "status": None} for url, found in documents.items()}


def test_an_org_comes_back_whole_and_can_then_be_deleted_for_good(platform):
    box, controller = platform.box, platform.clients["user-1"]
    holder, plain = platform.new_holder(), platform.new_type(terminator=True)
    tree = [org := platform.root.child(platform.new_type(UNIVERSAL, holder, plain, retain_for="1h"))]
    for entry in [UNIVERSAL] * (2 if box.kcp else 1) + [platform.new_type(UNIVERSAL, holder)]:
        tree.append(tree[-1].child(entry))
    if box.kcp:
        export_gadgets(org)
    filled = {one.cluster: fill(one, org) for one in (tree if box.kcp else tree[1:2])}
    urls = [url for made, _ in filled.values() for url in made] + [one.url for one in tree[1:]]

    def robots_get():
        """Each asks the shards, since only its own knows its token."""
        codes = set()
        for cluster, (_, header) in filled.items():
            for url in box.shards:
                with box.client("user-2", url) as client:
                    codes.add(
                        (cluster, client.get(f"/clusters/{cluster}{CONFIGMAPS}/ledger", headers=header).is_success)
                    )
        return {cluster for cluster, success in codes if success}

    wait_for(lambda: robots_get() == set(filled), "the tokens to work")
    before, old_uid = contents(platform.admin, urls), org.object()["metadata"]["uid"]

    org.retain()
    for one in tree:
        one.await_frozen()
    with ThreadPoolExecutor(1) as thread:
        sweep = thread.submit(platform.outwait_a_sweep)
        while wait([sweep], timeout=0.5).not_done:
            assert [one.path for one in tree if not one.is_frozen()] == []
            assert robots_get() == listed(controller, holder) == listed(controller, plain) == set()
        sweep.result()
    refusal(controller.get(at(holder, org.cluster) + CONFIGMAPS), 403)
    assert "name that one" in refusal(tree[2].undelete("shard-admin"), 409)

    assert vwgate(box.gateway_kubeconfig, "undelete", org.path, "--yes") == f"{org.path} undeleted\n"
    org.await_back()
    for one in tree:
        one.await_frozen(False)
    assert contents(platform.admin, urls) == before
    assert robots_get() == set(filled)
    assert org.object()["metadata"]["uid"] != old_uid
    assert listed(controller, holder) == listed(controller, plain) == set()
    ok(platform.admin.post(f"/clusters/{tree[1].cluster}{CONFIGMAPS}", json=named("written-since")))

    org.retain()
    deleted = org.deletion_time()
    sleep_until(deleted + timedelta(seconds=1))  # so that the purge has another timestamp than the deletion
    assert vwgate(box.gateway_kubeconfig, "purge", org.path, "--yes") == f"{org.path} purged\n"
    for terminator, one in ((holder, org), (holder, tree[-1]), (plain, org)):
        wait_for(lambda: listed(controller, terminator) == {one.cluster}, f"{terminator} to see {one.path}")  # noqa: B023
        seen = ok(controller.get(f"{at(terminator, one.cluster)}{LC}/cluster"))
        assert datetime.fromisoformat(seen["metadata"]["deletionTimestamp"]) == deleted, (terminator, one.path)
        release(controller, terminator, one.cluster)
    org.await_gone()
    wait_for(lambda: not any(one.logical_cluster() for one in tree), "the children to go", 180)


@pytest.fixture(scope="module")
def retaining(platform):
    return platform.new_type(retain_for="1h")


def test_labels_annotations_and_finalizers_come_back_but_owner_references_do_not(platform, retaining):
    workspace = platform.root.child(retaining)
    owner = platform.box.admin.create("root", f"{RBAC}/clusterroles", named(unique()))["metadata"]
    reference = {"apiVersion": RBAC.removeprefix("/apis/"), "kind": "ClusterRole", "name": owner["name"]}
    patch = [
        {"op": "add", "path": "/metadata/labels/team", "value": "a"},
        {"op": "add", "path": "/metadata/annotations/note", "value": "b"},
        {"op": "add", "path": "/metadata/finalizers/-", "value": "example.com/theirs"},
        {"op": "add", "path": "/metadata/ownerReferences", "value": [reference | {"uid": owner["uid"]}]},
    ]
    old = ok(platform.admin.patch(workspace.url, json=patch, headers={"Content-Type": "application/json-patch+json"}))
    workspace.delete()
    ok(workspace.undelete(reason="wrong terminal"))  # at once, as someone who has just seen the mistake
    workspace.await_back()

    new = workspace.object()
    assert (new["metadata"]["labels"]["team"], new["metadata"]["annotations"]["note"]) == ("a", "b")
    assert set(new["metadata"]["finalizers"]) == set(old["metadata"]["finalizers"])
    assert new["spec"] == old["spec"]
    assert "ownerReferences" not in new["metadata"]
    assert "vwgate/status" not in new["metadata"]["annotations"]
    workspace.await_event("Undeleted")
    event = workspace.await_audit("undeleted")
    assert (event["user"]["username"], event["annotations"]["vwgate/reason"]) == ("admin", "wrong terminal")


def test_the_name_stays_taken_and_a_dry_run_changes_nothing(platform, retaining):
    workspace = platform.root.child(retaining)
    record = workspace.retain()
    namesake = named(workspace.name, apiVersion="tenancy.kcp.io/v1alpha1", kind="Workspace", spec={})
    refusal(platform.admin.post(platform.root.collection, json=namesake), 409)
    ok(workspace.undelete(dryRun=True))
    ok(workspace.purge(dryRun=True))
    ok(workspace.set_hold(dryRun=True))
    assert workspace.record() == record


def test_after_a_forced_removal(platform, retaining):
    workspace = platform.root.child(retaining)
    end = workspace.retain().retained_until
    workspace.await_frozen()
    ok(platform.master.patch(workspace.url, json={"metadata": {"finalizers": None}}, headers=MERGE))
    assert workspace.object() is None
    assert (workspace.record().retained_until, workspace.is_frozen()) == (end, True)
    ok(workspace.undelete())
    workspace.await_back()
    assert workspace.retain().retention == {retaining: "1h"}


def test_after_its_type_has_been_deleted(platform):
    workspace = platform.root.child(entry := platform.new_type(retain_for="1h"))
    end = workspace.retain().retained_until
    ok(platform.admin.delete(type_url(entry)))
    platform.root.child(platform.new_type())  # kcp's admission reads types from a cache, which has a later one now
    answer = workspace.undelete()
    if answer.status_code == 409:  # kcp refuses a Workspace whose type does not exist
        assert "nothing was changed" in answer.json()["message"]
        assert workspace.await_state("Retained").retained_until == end
        platform.box.admin.create_type(entry.removeprefix("root:"))
        wait_for(lambda: workspace.undelete().is_success, "kcp to know the type again")
    assert answer.status_code == (409 if platform.box.kcp else 200), answer.text
    workspace.await_back()


@pytest.fixture(scope="module")
def too_late(platform, retaining):
    """One workspace for each reason why an undelete cannot work."""
    holder, plain = platform.new_holder(), platform.new_type(terminator=True)
    types = {
        "living": retaining,
        "gone": platform.new_type(),
        "expired": platform.new_type(holder, retain_for="1s"),
        "purged": platform.new_type(holder, retaining),
        "held": holder,
        "swept": plain,
    }
    made = {key: platform.root.child(entry) for key, entry in types.items()}
    for key in types.keys() - {"living"}:
        made[key].delete()
    ok(made["purged"].purge())
    for key in ("expired", "purged", "held"):
        made[key].await_state("Held")
    made["swept"].await_swept()
    made["gone"].await_gone()
    return made


@pytest.mark.parametrize(
    ("key", "code", "words"),
    [
        pytest.param("living", 409, "is not deleted", id="living"),
        pytest.param("gone", 404, "is gone", id="gone"),
        pytest.param("expired", 409, "past retention: its retention ended at 20", id="expired"),
        pytest.param("purged", 409, "past retention: it was purged", id="purged"),
        pytest.param("held", 409, "it has no retention", id="only-held"),
        pytest.param("swept", 409, "kcp is sweeping its content", id="swept"),
    ],
)
def test_the_error_says_why_it_cannot_be_undeleted(too_late, key, code, words):
    assert words in refusal(too_late[key].undelete(), code)
    assert words in refusal(too_late[key].purge(), code)


def test_each_verb_allows_its_own_act_only(platform, retaining):
    second = platform.new_type(retaining, retain_for="2h")
    mine, other, twice = (platform.root.child(entry) for entry in (retaining, retaining, second))
    for workspace in (mine, other, twice):
        workspace.retain()
    user, holds = "user-2", "/vwgate/v1/legalholds"

    platform.allow(user, "root", "delete", "workspaces", mine.name)
    assert 'verb "undelete"' in refusal(mine.undelete(user), 403)

    platform.allow(user, "root", "undelete", "workspaces", mine.name)
    refusal(other.undelete(user), 403)
    assert 'verb "purge"' in refusal(mine.purge(user), 403)
    ok(mine.undelete(user))

    platform.allow(user, "root", "purge", "workspacetypes", retaining.removeprefix("root:"))
    refusal(twice.purge(user), 403)
    refusal(other.undelete(user), 403)
    ok(other.purge(user))
    platform.allow(user, "root", "purge", "workspacetypes", second.removeprefix("root:"))
    ok(twice.purge(user, dryRun=True))

    assert 'verb "legal-hold"' in refusal(twice.set_hold(user=user), 403)
    refusal(platform.clients[user].get(holds), 403)
    ok(twice.set_hold())
    refusal(twice.clear_hold(user=user), 403)
    platform.allow(user, "root", "legal-hold", "workspaces")
    assert twice.path in [hold["path"] for hold in ok(platform.clients[user].get(holds))["items"]]
    refusal(twice.undelete(user), 403)
    ok(twice.set_hold("case 2", user))
    assert "legalHolds" not in ok(twice.clear_hold(user=user))["record"]
