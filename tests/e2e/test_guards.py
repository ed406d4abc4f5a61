"""The same scenarios through the gateway, and around it on plain Kubernetes with the webhook."""

import json
from contextlib import ExitStack

import pytest
import yaml

from tests.support.guards import APPROVAL, DEPLOY, IF_USED, WEBHOOKS, crd, grant, install_webhook, may
from tests.support.kcp import APPLY, CONFIGMAPS, JSON_PATCH, MERGE, RBAC, TENANCY, ok, refusal, unique, vwgate
from tests.support.kubernetes import garbage_collector
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.standin.bootstrap import CRDS, binding

DEFINITIONS = "/apis/example.com/v1/definitions"


def owned_by(*owners):
    return [
        {key: o[key] for key in ("apiVersion", "kind")} | {key: o["metadata"][key] for key in ("name", "uid")}
        for o in owners
    ]


class Place:
    def __init__(self, box, server):
        self.box, self.server = box, server
        self.admin, self.author, self.approver = (box.client(user, server) for user in ("admin", "user-1", "user-2"))

    def create(self, path, name=None, *, kind=None, manager="test", **metadata):
        document = {"metadata": {"name": name or unique(), **metadata}} | (
            {"apiVersion": "example.com/v1", "kind": kind} if kind else {}
        )
        return wait_for(
            lambda: (
                (r := self.admin.post(path, json=document, params={"fieldManager": manager})).status_code != 404
                and ok(r)
            ),
            path,
        )

    def gone(self, path):
        return wait_for(lambda: self.admin.get(path).status_code == 404, f"{path} to go")

    def cli(self, user, *words, **options):
        return vwgate(self.box.kubeconfig(user, self.server), *words, **options)


@pytest.fixture(scope="module", params=["gateway", "webhook"])
def place(request, box):
    with ExitStack() as stack:
        if request.param == "gateway":
            cluster = box.admin.create_workspace(name := unique())
            stack.callback(box.client("admin", box.shards[0]).delete, f"/clusters/root{TENANCY}/workspaces/{name}")
            place, direct = Place(box, f"{box.gateway}/clusters/{cluster}"), f"{box.shards[0]}/clusters/{cluster}"
        else:
            direct = request.getfixturevalue("kubernetes")
            place = Place(box, direct)
            flags = ("--webhook-only", "--webhook-allowed-names=admin")
            # The sandbox's user-2 doubles as the webhook's own user, to show that the shipped role is enough.
            role = ok(
                place.admin.post(f"{RBAC}/clusterroles", json=yaml.safe_load((DEPLOY / "guards-rbac.yaml").read_text()))
            )
            ok(
                place.admin.post(
                    f"{RBAC}/clusterrolebindings",
                    json=binding(role["metadata"] | {"resourceVersion": ""}, "User", ["user-2"], "vwgate-guards"),
                )
            )
            own = (f"--kubeconfig={box.kubeconfig('user-2', direct)}", "--context=user-2")
            install_webhook(box, place.admin, stack.enter_context(Replica(box, *flags, *own)))
            stack.callback(place.admin.delete, f"{WEBHOOKS}/vwgate-guards")
            probe = {"metadata": {"name": "probe", "labels": {"vwgate/guard": "x"}}}
            wait_for(lambda: place.admin.post(f"{CONFIGMAPS}?dryRun=All", json=probe).status_code == 422, "the webhook")
        ok(place.admin.post(CRDS, json=crd("definitions")))
        place.create(DEFINITIONS, kind="Definition")
        grant(
            place.admin,
            "user-1",
            may("get", "list", "patch", "update", "delete", "deletecollection", on="configmaps"),
            may("get", "delete", on="namespaces"),
        )
        grant(place.admin, "user-2", may("get", "list", "patch", "delete", "approve-deletion", on="configmaps"))
        if request.param == "webhook" or not box.kcp:  # kcp has its own
            stack.enter_context(garbage_collector(box, direct))
        yield place


@pytest.fixture
def maps(place):
    """The ConfigMaps of a new namespace."""
    return f"/api/v1/namespaces/{place.create('/api/v1/namespaces')['metadata']['name']}/configmaps"


def test_a_definition_does_not_take_its_crd_s_instances(place):
    def define(plural):
        definition = place.create(DEFINITIONS, plural, kind="Definition", labels=IF_USED)
        ok(place.admin.post(CRDS, json=crd(plural, ownerReferences=owned_by(definition))))
        return f"{DEFINITIONS}/{plural}", f"{CRDS}/{plural}.example.com"

    definition, owned = define("widgets")
    for name in ("first", "second"):
        place.create("/apis/example.com/v1/widgets", name, kind="Widget")
    for query in ("", "?dryRun=All", "?propagationPolicy=Foreground"):
        message = refusal(place.admin.delete(definition + query), 409)
        assert ("widgets.example.com/first" in message, "widgets.example.com/second" in message) == (True, True)
    # The body overrides the query, so this one does not orphan.
    refusal(
        place.admin.request("DELETE", f"{definition}?propagationPolicy=Orphan", json={"gracePeriodSeconds": 0}), 409
    )
    ok(place.admin.request("DELETE", definition, json={"propagationPolicy": "Orphan"}))
    place.gone(definition)
    assert ok(place.admin.get(owned))["metadata"].get("ownerReferences") is None

    definition, owned = define("gadgets")
    ok(place.admin.delete(definition))
    place.gone(owned)


def test_a_namespace_that_others_use_is_not_pruned(place):
    name = place.create("/api/v1/namespaces", labels=IF_USED)["metadata"]["name"]
    namespace = f"/api/v1/namespaces/{name}"
    place.create(f"{namespace}/configmaps", "theirs", manager="other-sync", labels={"app": "theirs"})
    place.create(f"{namespace}/secrets", "hidden")
    message = refusal(place.author.delete(namespace), 409)
    assert f"configmaps/theirs in {name} (managed by other-sync), 1 more" in message
    assert "hidden" not in message
    assert "theirs" not in refusal(place.approver.delete(namespace), 403)
    assert ok(place.admin.get(namespace))["status"]["phase"] == "Active"

    adopted = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"sync": "new"}}}
    ok(place.admin.patch(f"{namespace}?fieldManager=new-sync", json=adopted, headers=APPLY))
    for path in ("configmaps/theirs", "secrets/hidden"):
        ok(place.admin.delete(f"{namespace}/{path}"))
    ok(place.author.delete(namespace))
    place.gone(namespace)


def test_a_package_goes_with_its_revisions_once_a_second_person_approves(place, maps):
    package = place.create(maps, "package", labels=APPROVAL)
    for name in ("v1", "v2"):
        place.create(maps, name, labels=APPROVAL, ownerReferences=owned_by(package))
    which, url = ("configmap", "package", "-n", package["metadata"]["namespace"]), f"{maps}/package"
    assert "vwgate approve" in refusal(place.author.delete(url), 403)
    place.cli("user-1", "propose", *which, "--reason=obsolete")
    assert "someone else" in place.cli("user-1", "approve", *which, code=1)
    refusal(place.author.delete(url), 403)
    [pending] = json.loads(place.cli("user-2", "proposals", "-o", "json"))["items"]
    assert (pending["state"], pending["proposedBy"], pending["reason"]) == ("Proposed", "user-1", "obsolete")

    place.cli("user-2", "approve", *which)
    assert "cannot also" in refusal(place.approver.delete(url), 403)
    ok(place.author.delete(f"{url}?dryRun=All"))
    place.create(maps, "v3", labels=APPROVAL, ownerReferences=owned_by(package))
    assert "does not cover" in refusal(place.author.delete(url), 403)
    place.cli("user-2", "approve", *which)
    ok(place.author.delete(url))
    for name in ("package", "v1", "v2", "v3"):
        place.gone(f"{maps}/{name}")


def records(uid, proposer="user-1", approver="user-2", expires="2999-01-01T00:00:00Z"):
    return (
        {"vwgate/deletion-proposal": json.dumps({"by": proposer, "uid": uid, "at": "2026-01-01T00:00:00Z"})},
        {"vwgate/deletion-approval": json.dumps({"by": approver, "uid": uid, "covers": [uid], "expires": expires})},
    )


def annotate(client, url, annotations):
    return client.patch(url, json={"metadata": {"annotations": annotations}}, headers=MERGE)


def test_rejection_expiry_and_re_creation_void_an_approval(place, maps):
    created, url = place.create(maps, "package", labels=APPROVAL), f"{maps}/package"
    uid = created["metadata"]["uid"]
    (proposal, approval), (_, lapsed) = records(uid), records(uid, expires="2026-01-01T00:00:01Z")
    ok(annotate(place.author, url, proposal))
    ok(annotate(place.approver, url, lapsed))
    assert "expired" in refusal(place.author.delete(url), 403)
    ok(annotate(place.approver, url, approval))
    place.cli("user-2", "reject", "cm", "package", "-n", created["metadata"]["namespace"])
    refusal(place.author.delete(url), 403)

    ok(annotate(place.author, url, proposal))
    ok(annotate(place.approver, url, approval))
    ok(place.author.delete(url))
    refusal(place.admin.post(maps, json={"metadata": {"name": "package", "annotations": proposal | approval}}), 403)
    place.create(maps, "package", labels=APPROVAL)
    refusal(annotate(place.author, url, proposal), 403)
    refusal(place.author.delete(url), 403)


def test_no_write_forges_an_approval_or_lifts_the_guard(place, maps):
    created, url = place.create(maps, "package", labels=APPROVAL), f"{maps}/package"
    uid, author = created["metadata"]["uid"], place.author
    proposal, approval = records(uid)
    refusal(annotate(author, url, records(uid, proposer="admin")[0]), 403)
    ok(annotate(author, url, proposal))
    before = ok(author.get(url))
    escaped = json.dumps({"metadata": {"annotations": approval}}).replace("vwgate", "\\u0076wgate")
    bare = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "package"}}
    dead_owner = owned_by(created | {"metadata": {"name": "gone", "uid": "0"}})
    for attempt in (
        annotate(author, url, approval),
        annotate(author, url, records(uid, approver="user-1")[1]),
        author.patch(url, content=escaped, headers=MERGE),
        author.patch(url, json={"metadata": {"labels": None}}, headers=MERGE),
        author.patch(url, json={"metadata": {"labels": IF_USED}}, headers=MERGE),
        author.patch(url, json={"metadata": {"ownerReferences": dead_owner}}, headers=MERGE),
        author.patch(url, json=[{"op": "remove", "path": "/metadata/labels"}], headers=JSON_PATCH),
        author.patch(
            url,
            json={"metadata": {"labels": {"$patch": "replace"}}},
            headers={"Content-Type": "application/strategic-merge-patch+json"},
        ),
        author.patch(
            f"{url}?fieldManager=t",
            content=yaml.safe_dump(bare | {"metadata": {"name": "package", "annotations": approval}}),
            headers=APPLY,
        ),
        author.put(url, json=bare),
        author.put(url, content=iter([json.dumps(bare).encode()]), headers={"Content-Type": "application/json"}),
    ):
        refusal(attempt, 403)
    assert ok(author.get(url)) == before
    ok(author.patch(url, json={"data": {"edits": "pass"}}, headers=MERGE))


def test_approving_needs_the_verb(place, maps):
    uid, url = place.create(maps, "package", labels=APPROVAL)["metadata"]["uid"], f"{maps}/package"
    proposal, approval = records(uid, proposer="user-2", approver="user-1")
    ok(annotate(place.approver, url, proposal))
    assert "approve-deletion" in refusal(annotate(place.author, url, approval), 403)


def test_a_guard_below_an_unguarded_target_refuses_the_top_request(place, maps):
    first, second = place.create(maps, "first"), place.create(maps, "second")
    place.create(maps, "shared", labels=APPROVAL, ownerReferences=owned_by(first, second))
    refusal(place.admin.delete(maps.removesuffix("/configmaps")), 403)
    ok(place.admin.delete(f"{maps}/first"))  # another owner survives
    refusal(place.admin.delete(f"{maps}/second/"), 403)
    preview = json.loads(
        place.cli("admin", "preview", "configmap", "second", "-n", first["metadata"]["namespace"], "-o", "json")
    )
    assert (preview["counts"], preview["refused"]) == ({"configmaps": 2}, True)


def test_a_binding_takes_the_objects_that_it_bound(box, kubernetes):
    """On plain Kubernetes, where a CRD can play the APIBinding for either backend."""
    place, bindings = Place(box, kubernetes), crd("apibindings", name="apibindings.apis.kcp.io")
    bindings["spec"]["group"] = "apis.kcp.io"
    for definition in (bindings, crd("bolts"), crd("nuts")):
        ok(place.admin.post(CRDS, json=definition))
    for plural, kind in (("bolts", "Bolt"), ("nuts", "Nut")):
        place.create(f"/apis/example.com/v1/{plural}", kind=kind)
        status = {"boundResources": [{"group": "example.com", "resource": plural, "storageVersions": ["v1"]}]}
        bound = {"apiVersion": "apis.kcp.io/v1", "kind": "Apibinding", "metadata": {"name": plural}, "status": status}
        ok(place.admin.post("/apis/apis.kcp.io/v1/apibindings", json=bound))
    preview = json.loads(place.cli("admin", "preview", "apibinding", "bolts", "-o", "json"))
    assert preview["counts"] == {"apibindings.apis.kcp.io": 1, "bolts.example.com": 1}


def test_a_collection_with_a_guarded_member(place, maps):
    place.create(maps, "plain", labels={"pick": "me"})
    place.create(maps, "precious", labels=APPROVAL)
    refusal(place.author.delete(maps), 403)
    ok(place.admin.get(f"{maps}/precious"))
    if "/clusters/" in place.server:  # a webhook is asked about one object at a time
        ok(place.admin.get(f"{maps}/plain"))
    ok(place.author.delete(f"{maps}?labelSelector=pick"))


def test_a_misspelt_guard_is_an_error(place, maps):
    assert "if-used or approval" in refusal(
        place.admin.post(maps, json={"metadata": {"name": "a", "labels": {"vwgate/guard": "ifused"}}}), 422
    )
