"""One tenant with two levels of children is archived by the terminator, destroyed, and restored."""

import base64
import json
import re
import sys
from collections import namedtuple
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.archives import ADMISSION, ANYTHING, Space, archives_in, members, owned_by
from tests.support.kcp import CONFIGMAPS, MERGE, RBAC, TENANCY, ok, unique
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.processes import Child, free_port

APIS = "/apis/apis.kcp.io"
DEFAULT = "/api/v1/namespaces/default"
WIDGETS = "/apis/example.com/v1/namespaces/default/widgets"
NOTES = "/apis/example.com/v1/namespaces/default/notes"
GADGETS = "/apis/bound.example.com/v1/namespaces/default/gadgets"
DEEP = b'{"a":' * 9990 + b'"bottom"' + b"}" * 9990

Trip = namedtuple("Trip", "store old new before after kinds output")


def add_built_in(space):
    space.add("/api/v1/namespaces/shop/secrets", "password", stringData={"password": "hunter2"})
    space.add(CONFIGMAPS, "settings", metadata={"labels": {"a": "b"}, "annotations": {"c": "<ü>"}}, data={"k": "v"})
    space.add(f"{DEFAULT}/serviceaccounts", "robot")
    space.add(f"{DEFAULT}/resourcequotas", "quota", spec={"hard": {"count/secrets": "10"}})
    space.add(f"{DEFAULT}/events", "happened", involvedObject={"kind": "ConfigMap", "namespace": "default"})
    space.add("/apis/coordination.k8s.io/v1/namespaces/default/leases", "leader", spec={"holderIdentity": "me"})
    rules = [
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]},
        {"nonResourceURLs": ["/"], "verbs": ["access"]},
    ]
    subjects = [{"kind": "User", "name": "user-2"}]
    space.add(f"{RBAC}/clusterroles", "shop:reader ü", rules=rules)
    space.add(
        f"{RBAC}/clusterrolebindings",
        "r" * 300,
        subjects=subjects,
        roleRef={"kind": "ClusterRole", "name": "shop:reader ü"},
    )
    space.add(f"{RBAC}/namespaces/shop/roles", "reader", rules=rules[:1])
    space.add(
        f"{RBAC}/namespaces/shop/rolebindings", "reader", subjects=subjects, roleRef={"kind": "Role", "name": "reader"}
    )


def add_custom(space):
    space.define("Widget", "v1", "v2", status=True)
    space.define("Note")
    top = space.add(WIDGETS, "z-top", "Widget", spec={"size": 2**53 + 1})
    ok(space.client.patch(space.url(f"{WIDGETS}/z-top/status"), json={"status": {"ready": True}}, headers=MERGE))
    middle = space.add(WIDGETS.replace("v1", "v2"), "m-middle", "Widget", metadata=owned_by(top))
    space.add(CONFIGMAPS, "a-bottom", metadata=owned_by(middle))
    space.add(f"{RBAC}/namespaces/default/roles", "owned-by-a-later-kind", metadata=owned_by(top))
    one = space.add(CONFIGMAPS, "ring-1")
    two = space.add(CONFIGMAPS, "ring-2", metadata=owned_by(one))
    ok(space.client.patch(space.url(f"{CONFIGMAPS}/ring-1"), json={"metadata": owned_by(two)}, headers=MERGE))
    space.add(NOTES, "plain", "Note", status={"said": "hello"})
    deep = b'{"apiVersion":"example.com/v1","kind":"Note","metadata":{"name":"deep"},"spec":[%b]}' % DEEP
    space.client.post(space.url(NOTES), content=deep, headers={"Content-Type": "application/json"}).raise_for_status()
    space.add(CONFIGMAPS, "stuck", metadata={"finalizers": ["example.com/never"]})
    ok(space.client.delete(space.url(f"{CONFIGMAPS}/stuck")))


def add_kcp_apis(space):
    """The stand-in serves none of these."""
    request = x509.CertificateSigningRequestBuilder(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "me")]))
    pem = request.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256()).public_bytes(
        serialization.Encoding.PEM
    )
    signing = {"request": base64.b64encode(pem).decode(), "signerName": "example.com/ca", "usages": ["client auth"]}
    space.add("/apis/certificates.k8s.io/v1/certificatesigningrequests", "please", spec=signing)
    names = {"plural": "gadgets", "singular": "gadget", "kind": "Gadget", "listKind": "GadgetList"}
    version = {"name": "v1", "served": True, "storage": True, "schema": ANYTHING}
    schema = {"group": "bound.example.com", "scope": "Namespaced", "names": names, "versions": [version]}
    space.add(f"{APIS}/v1alpha1/apiresourceschemas", "v1.gadgets.bound.example.com", "APIResourceSchema", spec=schema)
    resource = {"group": "bound.example.com", "name": "gadgets", "schema": "v1.gadgets.bound.example.com"}
    space.add(
        f"{APIS}/v1alpha2/apiexports", "gadgets", "APIExport", spec={"resources": [resource | {"storage": {"crd": {}}}]}
    )
    conversions = [{"from": "v1", "to": "v2", "rules": [{"field": ".spec.a", "destination": ".spec.b"}]}]
    space.add(f"{APIS}/v1alpha1/apiconversions", "unused", "APIConversion", spec={"conversions": conversions})
    topology = "/apis/topology.kcp.io/v1alpha1"
    space.add(f"{topology}/partitions", "europe", "Partition", spec={"selector": {"matchLabels": {"region": "eu"}}})
    space.add(f"{topology}/partitionsets", "regions", "PartitionSet", spec={"dimensions": ["region"]})
    issuer = {"url": f"https://127.0.0.1:{free_port()}", "audiences": ["a"]}
    mappings = {"username": {"claim": "sub", "prefix": "x:"}, "groups": {"claim": "groups", "prefix": "x:"}}
    jwt = [{"issuer": issuer, "claimMappings": mappings}]
    space.add(
        f"{TENANCY}/workspaceauthenticationconfigurations",
        "sso",
        "WorkspaceAuthenticationConfiguration",
        spec={"jwt": jwt},
    )
    cache = "/apis/cache.kcp.io/v1alpha1"
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": ANYTHING}}
    definition = {
        "group": "example.com",
        "scope": "Cluster",
        "names": {"plural": "sizes", "kind": "Size"},
        "versions": [version],
    }
    space.add("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", "sizes.example.com", spec=definition)
    space.add("/apis/example.com/v1/sizes", "large", "Size")
    cached = {"group": "example.com", "version": "v1", "resource": "sizes"}
    space.add(f"{cache}/clustercachedresources", "sizes", "ClusterCachedResource", spec=cached)
    ends = {"clusterCachedResource": {"name": "sizes", "path": space.path}, "export": {"name": "gadgets"}}
    space.add(f"{cache}/clustercachedresourceendpointslices", "sizes", "ClusterCachedResourceEndpointSlice", spec=ends)
    token = {"annotations": {"kubernetes.io/service-account.name": "robot"}}
    space.add(f"{DEFAULT}/secrets", "robot-token", metadata=token, type="kubernetes.io/service-account-token")


def bind(space, provider):
    reference = {"export": {"path": provider.path, "name": "gadgets"}}
    space.add(f"{APIS}/v1alpha2/apibindings", "gadgets", "APIBinding", spec={"reference": reference})
    space.add(GADGETS, "bound", "Gadget", spec={"in": space.name})


def add_admission(space):
    """Each would refuse a ConfigMap that the restore creates after it."""
    rules = [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}]
    hook = {"name": "down.example.com", "rules": rules, "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    hook |= {"clientConfig": {"url": f"https://127.0.0.1:{free_port()}"}, "failurePolicy": "Fail"}
    for kind in ("validating", "mutating"):
        space.add(f"{ADMISSION}/{kind}webhookconfigurations", "down", webhooks=[hook])
    matching = {"matchConstraints": {"resourceRules": rules}}
    space.add(
        f"{ADMISSION}/validatingadmissionpolicies", "never", spec=matching | {"validations": [{"expression": "false"}]}
    )
    space.add(
        f"{ADMISSION}/validatingadmissionpolicybindings",
        "never",
        spec={"policyName": "never", "validationActions": ["Deny"]},
    )
    if space.box.kcp:
        patch = {"patchType": "JSONPatch", "jsonPatch": {"expression": '[JSONPatch{op: "remove", path: "/data"}]'}}
        mutating = matching | {"mutations": [patch], "reinvocationPolicy": "Never"}
        space.add(f"{ADMISSION}/mutatingadmissionpolicies", "empty", spec=mutating)
        space.add(f"{ADMISSION}/mutatingadmissionpolicybindings", "empty", spec={"policyName": "empty"})


@pytest.fixture(scope="module")
def trip(box, admin, terminator, key, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trip")
    top = Space.new(box, terminator)
    box.admin.create_type("team", cluster=top.cluster, extend={"with": [{"path": "root", "name": "universal"}]})
    child = Space.new(box, f"{top.path}:team", top.path, "child")
    old = [top, child, Space.new(box, parent=child.path, name="grandchild")]
    add_built_in(top)
    add_custom(top)
    for space in old:
        space.add(CONFIGMAPS, "whoami", data={"name": space.name})
    if box.kcp:
        add_kcp_apis(child)
        for space in old:  # an export of a descendant, of its own, and of an ancestor
            bind(space, child)
    add_admission(top)
    before = settled(old)

    command = ("archive", terminator, "--to", folder / "store", "--recipient", key.public)
    at_kcp = box.kubeconfig("user-1", box.shards[0])  # so that it has to find the gateway
    archiver = Child("archiver", [sys.executable, "-m", "vwgate", *command, "--kubeconfig", at_kcp], folder)
    try:
        box.admin.delete_workspace(top.name)
        wait_for(lambda: len([*folder.glob("store/*/*.json")]) == 3, f"three archives; see {archiver.log}", 120)
        # kcp sweeps once all are released, and would wait for this finalizer for ever.
        with box.client("shard-admin") as master:
            ok(master.patch(top.url(f"{CONFIGMAPS}/stuck"), json={"metadata": {"finalizers": None}}, headers=MERGE))
        box.admin.wait_until_gone(top.name, timeout=180)
    finally:
        archiver.stop(10)

    [url] = [item["url"] for item in archives_in(folder / "store") if item["cluster"] == top.cluster]
    path = f"root:{unique()}"
    output = admin("restore", url, "--into", path, "--identity", key.file, "--recursive")
    new = [Space(box, path + below) for below in ("", ":child", ":child:grandchild")]
    after = settled(new)
    return Trip(folder / "store", old, new, [f for f, _ in before], [f for f, _ in after], before[0][1], output)


def settled(spaces):
    """Their objects, once kcp's controllers have stopped adding to them."""
    readings = [None]

    def same_twice():
        readings.append([space.everything() for space in spaces])
        return readings[-2] and all(a.keys() == b.keys() for (a, _), (b, _) in zip(*readings[-2:], strict=True))

    wait_for(same_twice, "the workspaces to settle")
    return readings[-1]


def comparable(objects, spaces):
    """Without the differences that docs/guides/restore.md lists. Owners are named in place of their UIDs."""
    names = {item["metadata"].get("uid"): key[::2] for key, item in objects.items()}
    result = {}
    for (resource, namespace, name), original in objects.items():
        text = json.dumps(original).replace(f'"path": "{spaces[0].path}', '"path": "TOP')
        item = json.loads(text)
        meta = item["metadata"]
        if (
            resource.startswith(("events", "logicalclusters", "certificatesigningrequests"))
            or name == "kube-root-ca.crt"
        ):
            continue
        if not spaces[0].box.kcp and is_of_the_stand_in(resource, namespace, name):
            continue
        for field in ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"):
            meta.pop(field, None)
        for field in ("deletionTimestamp", "deletionGracePeriodSeconds"):
            meta.pop(field, None)
        for field in ("labels", "annotations"):
            meta[field] = {k: v for k, v in meta.get(field, {}).items() if not re.match(r"([^/]*kcp\.io|vwgate)/", k)}
        meta["finalizers"] = [one for one in meta.get("finalizers", ()) if not re.match(r"([^/]*kcp\.io|vwgate)/", one)]
        for owner in meta.get("ownerReferences", ()):
            owner["uid"] = names[owner["uid"]]
        if resource.endswith((".kcp.io", ".k8s.io")) or resource == "resourcequotas":
            item.pop("status", None)
        if resource == "workspaces.tenancy.kcp.io":
            del item["spec"]["cluster"], item["spec"]["URL"]
        if resource == "apibindings.apis.kcp.io":
            name = meta["name"] = item["spec"]["reference"]["export"]["name"]
        if item.get("type") == "kubernetes.io/service-account-token":
            item.pop("data", None)
            meta["annotations"].pop("kubernetes.io/service-account.uid", None)
        assert (resource, namespace, name) not in result
        result[resource, namespace, name] = item
    return result


def is_of_the_stand_in(resource, namespace, name):
    """What each of its kube-apiservers makes for itself, with its own address in it."""
    return (
        namespace == "kube-system"
        or name in ("kubernetes", "stand-in")
        or resource.startswith(("ipaddresses", "componentstatuses"))
    )


@pytest.mark.parametrize("level", range(3), ids=["top", "child", "grandchild"])
def test_every_object_comes_back(trip, level):
    assert comparable(trip.after[level], trip.new) == comparable(trip.before[level], trip.old)
    assert trip.new[level].get(f"{CONFIGMAPS}/whoami")["data"] == {"name": trip.old[level].name}
    assert trip.new[level].cluster != trip.old[level].cluster


def test_the_archives_have_every_kind(trip, key, box):
    archived = {
        name.split("/")[1] for file in trip.store.glob("*/*.age") for name in members(file, key.identity) if "/" in name
    }
    populated = {resource for objects in trip.before for resource, _, _ in objects}
    assert populated - {"logicalclusters.core.kcp.io"} <= archived
    if box.kcp:  # the stand-in also has Pods and the like, which kcp has not
        assert trip.kinds - archived == set()


def test_the_summary_names_what_was_skipped(trip):
    assert f"skipped: {trip.new[0].path} events/happened in default" in trip.output
    assert re.search(rf"Restored {trip.new[0].path}: \d+ created", trip.output.splitlines()[-1])
    assert "warning" not in trip.output


def test_status_survives_with_and_without_a_subresource(trip):
    assert trip.new[0].get(f"{WIDGETS}/z-top")["status"] == {"ready": True}
    assert trip.new[0].get(f"{NOTES}/plain")["status"] == {"said": "hello"}


def test_an_object_that_was_stuck_deleting_is_restored_as_living(trip, key):
    [file] = (trip.store / trip.old[0].cluster).glob("*.age")
    assert b"deletionTimestamp" in members(file, key.identity)["objects/configmaps/default/stuck.json"]
    meta = trip.new[0].get(f"{CONFIGMAPS}/stuck")["metadata"]
    assert ("deletionTimestamp" in meta, meta["finalizers"]) == (False, ["example.com/never"])


def test_an_object_too_deep_for_python_is_whole(trip):
    assert DEEP in trip.new[0].client.get(trip.new[0].url(f"{NOTES}/deep")).content


def test_the_restored_rbac_and_admission_are_in_force(trip, box):
    with box.client("user-2") as client:
        assert ok(client.get(trip.new[0].url(f"{CONFIGMAPS}/settings")))["data"] == {"k": "v"}
    response = trip.new[0].client.post(trip.new[0].url(CONFIGMAPS), json={"metadata": {"name": "new"}})
    assert response.status_code in (422, 500, 503)


def test_a_second_run_changes_nothing(trip, admin, key):
    [file] = (trip.store / trip.old[0].cluster).glob("*.age")
    versions = [item["metadata"]["resourceVersion"] for item in trip.new[0].get(CONFIGMAPS)["items"]]
    output = admin("restore", file, "--into", trip.new[0].path, "--identity", key.file, "--recursive")
    assert "created" not in output.splitlines()[-1]
    assert [item["metadata"]["resourceVersion"] for item in trip.new[0].get(CONFIGMAPS)["items"]] == versions


def test_bindings_and_the_identity_of_an_export_survive(trip, box):
    def identities(objects):
        return [item["status"]["identityHash"] for key, item in objects.items() if key[0] == "apiexports.apis.kcp.io"]

    assert identities(trip.after[1]) == identities(trip.before[1])
    assert len(identities(trip.after[1])) == bool(box.kcp)
    assert [space.has(f"{GADGETS}/bound") for space in trip.new] == [bool(box.kcp)] * 3


def test_the_children_of_an_archive_that_was_found_in_the_store(trip, admin, key):
    command = ("restore", trip.store, "--workspace", trip.old[0].path, "--into", "root:found", "--identity", key.file)
    assert "to create: root:found:child:grandchild configmaps/whoami" in admin(*command, "--recursive", "--dry-run")


def test_a_child_without_an_archive_is_named(trip, admin, key, tmp_path):
    for file in trip.store.glob("*/*"):
        if file.parent.name != trip.old[2].cluster or not file.name.endswith(".json"):
            (tmp_path / file.parent.name).mkdir(exist_ok=True)
            Path(tmp_path, file.parent.name, file.name).write_bytes(file.read_bytes())
    [file] = (tmp_path / trip.old[0].cluster).glob("*.age")
    command = ("restore", file, "--into", "root:orphans", "--identity", key.file, "--dry-run")
    output = admin(*command, "--recursive", code=1)
    assert f"grandchild: the store has no complete archive of its cluster {trip.old[2].cluster}" in output
    assert "to create: root:orphans:child configmaps/whoami in default" in output
    assert "skipped: root:orphans workspaces.tenancy.kcp.io/child: it is a child" in admin(*command)
    assert trip.new[0].box.admin.workspace("orphans") is None
