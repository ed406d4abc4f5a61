"""The same scenarios through the gateway, and around it on plain Kubernetes with the webhook."""

import json
import socket
from contextlib import ExitStack

import pytest
import yaml

from tests.support.commands import invoke
from tests.support.guards import APPROVAL, DEPLOY, IF_USED, WEBHOOKS, crd, grant, install_webhook, may, owned_by
from tests.support.kcp import APPLY, CONFIGMAPS, JSON_PATCH, MERGE, RBAC, TENANCY, ok, refusal, unique
from tests.support.kubernetes import garbage_collector
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.standin.bootstrap import CRDS, binding

DEFINITIONS = "/apis/example.com/v1/definitions"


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
        return invoke(self.box.kubeconfig(user, self.server), *words, **options).output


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
    place.create(maps, "package", labels=APPROVAL, annotations=proposal | approval)  # as an undelete does
    refusal(place.author.delete(url), 403)
    place.cli("user-2", "reject", "cm", "package", "-n", created["metadata"]["namespace"])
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


def test_a_collection_at_an_old_version_is_judged_by_what_it_matches(place, maps):
    place.create(maps, "plain", labels={"pick": "me"})
    place.create(maps, "precious", labels=APPROVAL | {"keep": "me"})
    wait_for(lambda: "precious" in place.admin.get(f"{maps}?resourceVersion=0").text, "the cache")
    # Without a body, the API server would take the version for a precondition too.
    options = {"propagationPolicy": "Background"}
    refusal(place.author.request("DELETE", f"{maps}?labelSelector=keep&resourceVersion=0", json=options), 403)
    ok(place.author.request("DELETE", f"{maps}?labelSelector=pick&resourceVersion=0", json=options))
    assert [place.admin.get(f"{maps}/{name}").status_code for name in ("plain", "precious")] == [404, 200]


def test_an_owner_that_lingers_on_a_finalizer_keeps_nothing(place, maps):
    first, second = place.create(maps, "first", finalizers=["example.com/linger"]), place.create(maps, "second")
    third = place.create(maps, "third")
    place.create(maps, "shared", labels=APPROVAL, ownerReferences=owned_by(first, second, third))

    def keep_only(*owners):
        patch = {"metadata": {"ownerReferences": owned_by(*owners)}}
        return place.admin.patch(f"{maps}/shared", json=patch, headers=MERGE)

    ok(place.admin.delete(f"{maps}/first"))
    ok(keep_only(first, second))
    for policy in ("Background", "Foreground", "Orphan"):
        assert "shared" in refusal(place.admin.delete(f"{maps}/second?propagationPolicy={policy}"), 403)
    assert "the last owner that stays" in refusal(keep_only(first), 403)
    refusal(keep_only(first, second | {"metadata": second["metadata"] | {"name": "another"}}), 403)


def test_a_service_account_takes_its_token(place, maps):
    accounts, secrets = (maps.replace("configmaps", kind) for kind in ("serviceaccounts", "secrets"))
    named = "kubernetes.io/service-account.name"
    for name, kind in (("robot", "kubernetes.io/service-account-token"), ("mentioned", "Opaque")):
        place.create(accounts, name)
        metadata = {"name": name, "labels": APPROVAL, "annotations": {named: name}}
        ok(place.admin.post(secrets, json={"metadata": metadata, "type": kind}))
    assert "secrets/robot" in refusal(place.admin.delete(f"{accounts}/robot"), 403)
    refusal(annotate(place.admin, f"{secrets}/robot", {named: "nobody"}), 403)
    ok(place.admin.delete(f"{accounts}/mentioned"))


@pytest.mark.parametrize("plural", ["events", "namespaces"])
def test_a_kind_is_not_taken_for_its_namesake_in_another_group(place, maps, plural):
    ok(place.admin.post(CRDS, json=crd(plural, "Namespaced")))
    namesakes = maps.replace("/api/", "/apis/example.com/").replace("configmaps", plural)
    owner = place.create(maps, "owner")
    place.create(namesakes, "one", kind=plural[:-1].capitalize(), labels=APPROVAL, ownerReferences=owned_by(owner))
    for url in (f"{namesakes}/one", f"{maps}/owner", maps.removesuffix("/configmaps"), f"{CRDS}/{plural}.example.com"):
        assert f"{plural}.example.com/one" in refusal(place.admin.delete(url), 403)


def test_a_dead_api_blocks_only_what_could_take_a_guard_through_it(place, maps):
    """Reading v2 needs the conversion webhook, at a port where nothing listens."""
    definition, kind = crd(plural := f"{unique()}s", "Namespaced"), plural[:-1].capitalize()
    broken = maps.replace("/api/", "/apis/example.com/").replace("configmaps", plural)
    ok(place.admin.post(CRDS, json=definition))
    top = place.create(maps, "top")
    middle = place.create(broken, "middle", kind=kind, ownerReferences=owned_by(top))
    apart = f"/api/v1/namespaces/{place.create('/api/v1/namespaces')['metadata']['name']}/configmaps"
    place.create(maps, "precious", labels=APPROVAL, ownerReferences=owned_by(middle))
    place.create(apart, "precious", labels=APPROVAL)
    place.create(apart, "plain")
    [stored], url = definition["spec"]["versions"], f"{CRDS}/{plural}.example.com"
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        hook = {"url": f"https://127.0.0.1:{unheard.getsockname()[1]}"}
        spec = {
            "versions": [stored | {"storage": False}, stored | {"name": "v2"}],
            "conversion": {
                "strategy": "Webhook",
                "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": hook},
            },
        }
        ok(place.admin.patch(url, json={"spec": spec}, headers=MERGE))
        try:
            wait_for(lambda: place.admin.delete(f"{maps}/top?dryRun=All").status_code == 503, "the API to fail")
            assert f"{plural}.example.com" in refusal(place.admin.delete(f"{maps}/top"), 503)
            ok(place.admin.delete(f"{apart}/plain"))
        finally:
            mended = {"versions": [stored, stored | {"name": "v2", "storage": False}]}
            mended["conversion"] = {"strategy": "None", "webhook": None}
            ok(place.admin.patch(url, json={"spec": mended}, headers=MERGE))


@pytest.mark.parametrize("place", ["webhook"], indirect=True)
def test_a_dead_api_service_can_be_deleted(place, maps):
    place.create(maps, "precious", labels=APPROVAL)
    place.create(maps, "plain")
    services, group = "/apis/apiregistration.k8s.io/v1/apiservices", f"{unique()}.example.com"
    spec = {"group": group, "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
    spec |= {"service": {"namespace": "default", "name": "absent"}, "insecureSkipTLSVerify": True}
    ok(place.admin.post(services, json={"metadata": {"name": f"v1.{group}"}, "spec": spec}))
    wait_for(lambda: place.admin.get(f"/apis/{group}/v1").status_code == 503, "the API to fail")
    ok(place.admin.delete(f"{maps}/plain"))
    ok(place.admin.delete(f"{services}/v1.{group}"))


def test_preview_reads_names_as_kubectl_does_and_can_exit_with_its_answer(place, maps):
    namespace = place.create(maps, "precious", labels=APPROVAL)["metadata"]["namespace"]
    place.create(maps, "plain")
    place.create(f"{RBAC}/namespaces/{namespace}/roles", "plain")

    def preview(*words, code=0):
        return place.cli("admin", "preview", *words, "-n", namespace, code=code)

    assert "configmaps/plain" in preview("cm/plain", "--exit-code")
    assert "would refuse" in preview("configmaps.v1.", "precious")
    assert json.loads(preview("ConfigMap.v1./precious", "--exit-code", "-o", "json", code=1))["refused"]
    for kind in ("roles.v1.rbac.authorization.k8s.io", "role.rbac"):
        assert "roles.rbac.authorization.k8s.io/plain" in preview(kind, "plain")
    assert "does not name one kind" in preview("configmaps.v9.", "plain", code=1)
    for words in (["cm"], ["cm/plain", "plain"], ["cm/plain/more"]):
        assert "KIND/NAME" in preview(*words, code=2)


def test_an_override_needs_its_verb(place, maps):
    created, url = place.create(maps, "precious", labels=APPROVAL), f"{maps}/precious"
    which = ("cm/precious", "-n", created["metadata"]["namespace"])
    assert "override-guards" in place.cli("user-1", "override", *which, "--reason=mine", code=1)
    assert "--reason" in place.cli("admin", "override", *which, "--reason= ", code=1)
    record = {"by": "admin", "uid": created["metadata"]["uid"], "expires": "2999-01-01T00:00:00Z", "reason": "forged"}
    refusal(annotate(place.author, url, {"vwgate/deletion-override": json.dumps(record)}), 403)
    refusal(place.admin.delete(url), 403)
    place.cli("admin", "override", *which, "--reason=the tenant has left")
    refusal(place.author.delete(url), 403)
    ok(place.admin.delete(url))
