"""The admission policies, as kubectl installs them. They affect every Workspace, so they get a sandbox of their own."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
import yaml

from authz.guards.approvals import APPROVAL_ANNOTATION, OVERRIDE_ANNOTATION, PROPOSAL_ANNOTATION
from tests.support.commands import invoke
from tests.support.kcp import LC, MERGE, TENANCY, kubectl_command, ok, refusal, run, unique, vwgate
from tests.support.replicas import Replica
from tests.support.tenancy import Tenancy, eventually
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

HOLD, DELETION, KCPS = "vwgate/hold", "vwgate/deletion", "core.kcp.io/logicalcluster"
RECORD, STATUS, CLUSTER = "vwgate/record", "vwgate/status", "internal.tenancy.kcp.io/cluster"
HOLDS, RETAIN, LIFT = "vwgate/hold-content", "vwgate/retain-for", "vwgate/lift-holds"
SIGNATURE, CHILDREN, INCLUDE = "vwgate/record-signature", "vwgate/retain-children-for", "vwgate/include-children"
MOUNT = {"ref": {"apiVersion": "example.com/v1", "kind": "Remote", "name": "far"}}
DRY = {"dryRun": "All"}
UNPROTECTED, LIFT_FIRST = "cannot be deleted yet", "vwgate/lift-holds=true"
UNKNOWN = "vwgate/retain_for must be one that vwgate knows"
FROM_BEFORE = {
    "misspelt": {HOLDS: "True", "vwgate/retain_for": "7d"},
    "unreadable": {RETAIN: "a week", CHILDREN: "1d" * 50_000},
    "loosely-written": {RETAIN: ".5h", CHILDREN: "1.d"},
}


def workspaces(cluster="root"):
    return f"/clusters/{cluster}{TENANCY}/workspaces"


def types(cluster="root"):
    return f"/clusters/{cluster}{TENANCY}/workspacetypes"


def manifest(kind, spec=None, **metadata):
    default = {"type": {"name": "universal", "path": "root"}} if kind == "Workspace" else {}
    metadata = {"name": unique()} | metadata
    return {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec or default}


def create(client, collection, document):
    return f"{collection}/{ok(client.post(collection, json=document))['metadata']['name']}"


def patch(client, path, *, params=None, **metadata):
    return client.patch(path, json={"metadata": metadata}, headers=MERGE, params=params)


def expect(response, refused):
    """A row gives words from its refusal, or None if it is allowed."""
    if refused is None:
        assert response.is_success, response.text
    else:
        assert refused in refusal(response, 422 if " must be " in refused else 403)


def kubectl(box, *words, **options):
    return run(kubectl_command(box, "admin", "/clusters/root", *words), **options)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("policies"), serve_flags=["--no-holds"]) as box:
        client = box.admin.client
        for name, annotations in FROM_BEFORE.items():
            ok(client.post(types(), json=manifest("WorkspaceType", name=name, annotations=annotations)))
        kubectl(box, "apply", "-f", "-", input=vwgate("/no/such/file", "policies"))
        probes = {
            types(): manifest("WorkspaceType", annotations={HOLDS: "yes"}),
            workspaces(): manifest("Workspace", annotations={STATUS: "x"}),
        }
        wait_for(
            lambda: all("vwgate-workspace" in client.post(to, json=it, params=DRY).text for to, it in probes.items()),
            "the policies to be in force",
        )
        yield box


@pytest.fixture(scope="module")
def admin(box):
    """In system:kcp:admin, which may do anything but is not the control plane."""
    with box.client("admin", box.shards[0]) as client:
        yield client


@pytest.fixture(scope="module")
def master(box):
    with box.client("shard-admin", box.shards[0]) as client:
        yield client


@pytest.fixture(scope="module")
def new_workspace(box, master):
    """Makes a Ready workspace with what the gateway would put on it, and returns its Workspace's URL."""

    def make(*finalizers, parent="root"):
        box.admin.create_workspace(name := unique(), parent=parent)
        path = f"{workspaces(parent)}/{name}"
        annotations = {RECORD: "{}", SIGNATURE: "ff", STATUS: "protected"}
        ok(patch(master, path, finalizers=[KCPS, *finalizers], annotations=annotations))
        return path

    return make


@pytest.fixture(scope="module")
def protected(new_workspace):
    """Shared by the rows, which only make dry runs."""
    return new_workspace(HOLD, DELETION, "example.com/other")


@pytest.fixture(scope="module")
def spare(new_workspace):
    return new_workspace()


def cluster_of(client, path):
    return ok(client.get(path))["spec"]["cluster"]


def await_answer(client, path, condition, what):
    def met():
        with suppress(httpx.RemoteProtocolError):  # kcp hangs up on a cluster's open requests when it is deleted
            return condition(client.get(path))

    wait_for(met, what, 120)


def await_gone(client, path):
    await_answer(client, path, lambda answer: answer.status_code == 404, f"{path} to go")


def test_json_installs_the_same_and_the_label_finds_it_all(box):
    kubectl(box, "diff", "-f", "-", input=vwgate("/no/such/file", "policies", "-o", "json"))
    found = json.loads(invoke(box.gateway_kubeconfig, "doctor", "-o", "json", code=None).stdout)["items"]
    assert [one["result"] for one in found if one["check"] == "policies"] == ["ok"]
    kinds = "validatingadmissionpolicybindings,validatingadmissionpolicies"
    assert len(kubectl(box, "get", kinds, "-l", "vwgate/policy=true", "-o", "name").split()) == 4


@pytest.mark.parametrize("user", ["admin", "master"])
@pytest.mark.parametrize(
    ("finalizers", "refused"),
    [
        pytest.param([KCPS, DELETION], None, id="protected"),
        pytest.param([KCPS], UNPROTECTED, id="new"),
        pytest.param([KCPS, HOLD], UNPROTECTED, id="only-a-hold"),
        pytest.param([DELETION], UNPROTECTED, id="without-kcps-own"),
    ],
)
def test_delete(request, master, spare, user, finalizers, refused):
    client, name = request.getfixturevalue(user), spare.rpartition("/")[2]
    ok(patch(master, spare, finalizers=finalizers))
    expect(client.delete(spare, params=DRY), refused)
    expect(client.delete(workspaces(), params=DRY | {"fieldSelector": f"metadata.name={name}"}), refused)


@pytest.mark.real_kcp
def test_a_mount_needs_only_our_finalizer_and_cannot_name_a_cluster(admin, master):
    path = create(admin, workspaces(), manifest("Workspace", {"mount": MOUNT}))
    expect(admin.patch(path, json={"spec": {"cluster": "another"}}, headers=MERGE, params=DRY), "spec.cluster")
    expect(admin.delete(path, params=DRY), UNPROTECTED)
    ok(patch(master, path, finalizers=[DELETION]))
    expect(admin.delete(path, params=DRY), None)


def test_a_deletion_ends_once_the_gateway_lets_go(admin, master, new_workspace):
    path = new_workspace(DELETION, "example.com/other")
    ok(admin.delete(path))
    expect(patch(admin, path, finalizers=None), "may remove the finalizer")
    ok(patch(master, path, finalizers=[KCPS, "example.com/other"]))
    expect(admin.delete(path), None)
    expect(admin.delete(workspaces(), params={"fieldSelector": f"metadata.name={path.rpartition('/')[2]}"}), None)
    ok(patch(admin, path, finalizers=[KCPS]))
    await_gone(master, path)


def test_the_control_plane_can_undelete(admin, master, new_workspace):
    before = ok(master.get(path := new_workspace(HOLD, DELETION)))
    ok(admin.delete(path))
    ok(patch(master, path, finalizers=None))
    kept = {key: before["metadata"][key] for key in ("name", "annotations", "finalizers")}
    after = ok(master.post(workspaces(), json=manifest("Workspace", before["spec"], **kept)))
    assert after["spec"]["cluster"] == before["spec"]["cluster"]
    assert "deletionTimestamp" not in ok(master.get(f"/clusters/{after['spec']['cluster']}{LC}/cluster"))["metadata"]


@pytest.mark.parametrize(
    ("metadata", "refused"),
    [
        pytest.param({"finalizers": [KCPS, HOLD, DELETION]}, None, id="removes-another-finalizer"),
        pytest.param({"finalizers": [DELETION, "example.com/new", HOLD, KCPS]}, None, id="reorders-and-adds"),
        pytest.param({"finalizers": [KCPS, DELETION]}, f"finalizer {HOLD}", id="removes-the-hold"),
        pytest.param({"finalizers": [KCPS, HOLD]}, f"finalizer {DELETION}", id="removes-ours"),
        pytest.param({"finalizers": [HOLD, DELETION]}, f"finalizer {KCPS}", id="removes-kcps"),
        pytest.param({"finalizers": None}, "may remove the finalizer", id="removes-all"),
        pytest.param({"annotations": {"vwgate/note": "x"}}, None, id="adds-another-annotation"),
        pytest.param({"annotations": {STATUS: "protected"}}, None, id="repeats-the-status"),
        pytest.param({"annotations": {STATUS: ""}}, f"annotation {STATUS}", id="edits-the-status"),
        pytest.param({"annotations": {STATUS: None}}, f"annotation {STATUS}", id="removes-the-status"),
        pytest.param({"annotations": {RECORD: "[]"}}, f"annotation {RECORD}", id="edits-the-record"),
        pytest.param({"annotations": {RECORD: None}}, f"annotation {RECORD}", id="removes-the-record"),
        pytest.param({"annotations": {SIGNATURE: "00"}}, f"annotation {SIGNATURE}", id="edits-the-signature"),
        pytest.param({"annotations": {SIGNATURE: None}}, f"annotation {SIGNATURE}", id="removes-the-signature"),
        pytest.param({"annotations": {CLUSTER: "another"}}, f"annotation {CLUSTER}", id="names-another-cluster"),
    ],
)
def test_update(admin, master, protected, metadata, refused):
    expect(patch(admin, protected, params=DRY, **metadata), refused)
    expect(patch(master, protected, params=DRY, **metadata), None)


@pytest.mark.parametrize(
    ("group", "refused"),
    [
        ("system:kcp:logical-cluster-admin", None),
        ("system:kcp:external-logical-cluster-admin", None),
        ("system:kcp:tenancy:workspace-bootstrapper", None),
        ("system:kcp:terminator:root:archive", "may remove the finalizer"),
    ],
)
def test_who_is_the_control_plane(master, protected, group, refused):
    caller = [("Impersonate-User", "someone"), ("Impersonate-Group", "system:kcp:admin"), ("Impersonate-Group", group)]
    body = {"metadata": {"finalizers": [HOLD, DELETION]}}
    expect(master.patch(protected, json=body, headers=[*MERGE.items(), *caller], params=DRY), refused)


@pytest.mark.parametrize(
    ("metadata", "refused"),
    [
        pytest.param({}, None, id="plain"),
        pytest.param({"finalizers": [DELETION]}, None, id="protected-from-the-start"),
        pytest.param({"annotations": {RECORD: "{}"}}, f"annotation {RECORD}", id="with-a-record"),
        pytest.param({"annotations": {SIGNATURE: "00"}}, f"annotation {SIGNATURE}", id="with-a-signature"),
        pytest.param({"annotations": {STATUS: ""}}, f"annotation {STATUS}", id="with-a-status"),
        pytest.param({"annotations": {CLUSTER: "another"}}, f"annotation {CLUSTER}", id="with-a-cluster"),
    ],
)
def test_create(admin, metadata, refused):
    expect(admin.post(workspaces(), json=manifest("Workspace", **metadata), params=DRY), refused)


def test_a_workspace_with_a_cluster_cannot_become_a_mount(admin, protected):
    expect(admin.patch(protected, json={"spec": {"mount": MOUNT}}, headers=MERGE, params=DRY), "spec.mount cannot")


def test_kubectl_works_as_ever_and_the_advice_on_finalizers_helps(box, master):
    name = unique()
    plain, emptying = (yaml.safe_dump(manifest("Workspace", name=name, **more)) for more in ({}, {"finalizers": []}))
    kubectl(box, "apply", "-f", "-", input=emptying)
    path = f"{workspaces()}/{name}"
    wait_for(lambda: ok(master.get(path)).get("status", {}).get("phase") == "Ready", "the workspace")
    ok(patch(master, path, finalizers=[KCPS, DELETION], annotations={RECORD: "{}", STATUS: "protected"}))

    assert "kubectl apply set-last-applied -f FILE" in kubectl(box, "apply", "-f", "-", input=emptying, code=1)
    kubectl(box, "apply", "set-last-applied", "-f", "-", input=plain)
    kubectl(box, "apply", "-f", "-", input=plain)
    kubectl(box, "apply", "--server-side", "-f", "-", input=plain)
    kubectl(box, "label", "workspace", name, "tier=gold")
    kubectl(box, "annotate", "workspace", name, "note=kept")
    kubectl(
        box, "replace", "-f", "-", input=kubectl(box, "get", "workspace", name, "-o", "yaml").replace("gold", "tin")
    )

    metadata = ok(master.get(path))["metadata"]
    assert (metadata["labels"]["tier"], metadata["annotations"]["note"]) == ("tin", "kept")
    assert metadata["finalizers"] == [KCPS, DELETION]


BOOLEANS = ["true", "false"], ["True", "yes", "", "true\n", "truefalse"]
DURATIONS = (
    ["0", "7d", "1h30m", "1.5h", "1ns2us3µs4ms5s", "0" * 63 + "s"],
    ["", "7", "00", "d", "-1h", "+1h", ".5h", "1.h", "1w", "7D", "1h 30m", "7d\n", "0" * 64 + "s"],
)
VALUES = {
    HOLDS: BOOLEANS,
    LIFT: BOOLEANS,
    INCLUDE: BOOLEANS,
    RETAIN: DURATIONS,
    CHILDREN: DURATIONS,
    "vwgate/deadline": DURATIONS,
    "vwgate/stage": (["0", "-10", "+5", "999999999"], ["", "-", "1.5", "1e3", "1000000000", "first"]),
    "vwgate/on-deadline": (["alert", "release"], ["", "Release", "alerts", "skip"]),
}


@pytest.mark.parametrize(
    ("key", "value", "good"),
    [
        pytest.param(key, value, values is good, id=f"{key}={value!r}")
        for key, (good, bad) in VALUES.items()
        for values in (good, bad)
        for value in values
    ],
)
def test_a_value_on_a_type(admin, key, value, good):
    refused = None if good else f"{key} must be "
    expect(admin.post(types(), json=manifest("WorkspaceType", annotations={key: value}), params=DRY), refused)
    expect(patch(admin, f"{types()}/universal", annotations={key: value}, params=DRY), refused)


@pytest.mark.parametrize(
    ("annotations", "refused"),
    [
        pytest.param({"vwgate/retain_for": "7d"}, UNKNOWN, id="misspelt"),
        pytest.param({"example.com/retain_for": "7d", "vwgate": "x"}, None, id="not-ours"),
        pytest.param(
            dict.fromkeys((PROPOSAL_ANNOTATION, APPROVAL_ANNOTATION, OVERRIDE_ANNOTATION), "{}"), None, id="of-guards"
        ),
        # A loop in a loop would exceed CEL's budget. With many more, the request can time out on a busy machine.
        pytest.param({f"n{number}": "" for number in range(5_000)}, None, id="5,000-others"),
    ],
)
def test_a_key_on_a_type(admin, annotations, refused):
    expect(admin.post(types(), json=manifest("WorkspaceType", annotations=annotations), params=DRY), refused)
    expect(patch(admin, f"{types()}/universal", annotations=annotations, params=DRY), refused)


@pytest.mark.parametrize(
    ("name", "annotations", "refused"),
    [
        pytest.param("misspelt", {"note": "x"}, None, id="stays"),
        pytest.param("misspelt", {HOLDS: "true"}, None, id="is-corrected"),
        pytest.param("misspelt", {HOLDS: "TRUE"}, f"{HOLDS} must be ", id="becomes-another"),
        pytest.param("misspelt", {HOLDS: "false"}, LIFT_FIRST, id="holds-all-the-same"),
        pytest.param("misspelt", {"vwgate/retain_for": None, RETAIN: "7d"}, None, id="key-is-corrected"),
        pytest.param("unreadable", {"note": "x"}, None, id="duration-stays"),
        pytest.param("unreadable", {RETAIN: "9" * 63 + "d"}, LIFT_FIRST, id="duration-had-no-end"),
        pytest.param("unreadable", {CHILDREN: "99999d"}, LIFT_FIRST, id="duration-was-too-long-to-read"),
        pytest.param("loosely-written", {RETAIN: "30m", CHILDREN: "1d"}, None, id="duration-is-respelt"),
        pytest.param("loosely-written", {RETAIN: "29m"}, LIFT_FIRST, id="duration-is-shortened"),
    ],
)
def test_a_bad_annotation_from_before_the_policies(admin, name, annotations, refused):
    expect(patch(admin, f"{types()}/{name}", annotations=annotations, params=DRY), refused)


@pytest.mark.parametrize("key", [RETAIN, CHILDREN])
@pytest.mark.parametrize(
    ("shorter", "longer"),
    [
        (None, "1us"),
        ("0", "7d"),
        ("0d0.0h", "0d0.5h"),
        ("6d", "7d"),
        ("9d", "10d"),
        ("167h", "7d"),
        ("7d", "169h"),
        ("1d11h59m59s", "1d12h"),
        ("35h", "1.5d"),
        ("999ms", "1s"),
        ("2ms", "1m"),
        ("999µs", "1ms"),
        ("999ns", "1us"),
        ("1d" * 31, "1d" * 32),
        ("7d", "9" * 63 + "d"),
    ],
)
def test_a_retention_is_shortened_only_after_the_lift(admin, key, shorter, longer):
    path = create(admin, types(), manifest("WorkspaceType", annotations={key: shorter} if shorter else {}))
    ok(patch(admin, path, annotations={key: longer}))
    expect(patch(admin, path, annotations={key: shorter, LIFT: "true"}), LIFT_FIRST)
    ok(patch(admin, path, annotations={LIFT: "true"}))
    ok(patch(admin, path, annotations={key: shorter}))


@pytest.mark.parametrize("spellings", [("1d12h", "36h", "1.5d", "12h1d"), ("1.1h", "66m"), ("0", "0s", None)], ids=str)
def test_a_retention_may_be_spelt_in_another_way(admin, spellings):
    path = create(admin, types(), manifest("WorkspaceType"))
    for value in (*spellings, spellings[0]):
        ok(patch(admin, path, annotations={RETAIN: value}))


@pytest.mark.parametrize(
    ("annotations", "bases", "refused"),
    [
        pytest.param({}, ["universal", "root", "misspelt"], None, id="reordered-and-added"),
        pytest.param({}, ["universal"], LIFT_FIRST, id="one-removed"),
        pytest.param({}, ["universal", "root"], LIFT_FIRST, id="one-replaced"),
        pytest.param({}, None, LIFT_FIRST, id="all-removed"),
        pytest.param({LIFT: "true"}, None, None, id="removed-after-the-lift"),
    ],
)
def test_changing_what_a_type_extends(admin, annotations, bases, refused):
    def extending(names):
        return {"extend": names and {"with": [{"path": "root", "name": name} for name in names]}}

    path = create(
        admin, types(), manifest("WorkspaceType", extending(["misspelt", "universal"]), annotations=annotations)
    )
    expect(admin.patch(path, json={"spec": extending(bases)}, headers=MERGE), refused)


@pytest.mark.parametrize("user", ["admin", "master"])
@pytest.mark.parametrize(
    ("before", "change", "refused"),
    [
        pytest.param({HOLDS: "true", LIFT: "true"}, {HOLDS: None}, None, id="hold-removed-after-the-lift"),
        pytest.param({HOLDS: "true"}, {HOLDS: None}, LIFT_FIRST, id="hold-removed"),
        pytest.param({HOLDS: "true"}, {HOLDS: None, LIFT: "true"}, LIFT_FIRST, id="hold-removed-with-the-lift"),
        pytest.param({HOLDS: "true", LIFT: "false"}, {HOLDS: None}, LIFT_FIRST, id="lift-is-false"),
        pytest.param({HOLDS: "true", LIFT: "true"}, {HOLDS: "false"}, None, id="hold-off-after-the-lift"),
        pytest.param({HOLDS: "true"}, {HOLDS: "false"}, LIFT_FIRST, id="hold-off"),
        pytest.param({HOLDS: "false"}, {HOLDS: None}, None, id="hold-was-off"),
        pytest.param({HOLDS: "true", INCLUDE: "true"}, {INCLUDE: None}, LIFT_FIRST, id="children-no-longer-held"),
        pytest.param({RETAIN: "7d"}, {RETAIN: "1d"}, LIFT_FIRST, id="retention-shortened"),
        pytest.param({RETAIN: "7d"}, {RETAIN: None, CHILDREN: "7d"}, LIFT_FIRST, id="retention-moved-to-children"),
        pytest.param({}, "delete", None, id="plain-type-deleted"),
        pytest.param({HOLDS: "false"}, "delete", None, id="type-that-is-off-deleted"),
        pytest.param({HOLDS: "true", RETAIN: "7d", LIFT: "true"}, "delete", None, id="type-deleted-after-the-lift"),
        pytest.param({HOLDS: "true"}, "delete", LIFT_FIRST, id="holding-type-deleted"),
        pytest.param({RETAIN: "7d"}, "delete", LIFT_FIRST, id="retaining-type-deleted"),
        pytest.param({CHILDREN: "7d"}, "delete", LIFT_FIRST, id="type-that-retains-children-deleted"),
    ],
)
def test_ending_a_types_holds(request, admin, user, before, change, refused):
    client, path = request.getfixturevalue(user), create(admin, types(), manifest("WorkspaceType", annotations=before))
    expect(client.delete(path) if change == "delete" else patch(client, path, annotations=change), refused)


@pytest.mark.parametrize(("user", "refused"), [("master", None), ("admin", LIFT_FIRST)])
def test_only_kcps_sweep_deletes_holding_types_as_a_collection(request, admin, user, refused):
    create(admin, types(), manifest("WorkspaceType", name=(name := unique()), annotations={HOLDS: "true"}))
    expect(request.getfixturevalue(user).delete(types(), params={"fieldSelector": f"metadata.name={name}"}), refused)


def test_a_holding_type_is_swept_with_its_workspace(admin, master, new_workspace):
    parent = cluster_of(admin, path := new_workspace(DELETION))
    holding = create(admin, types(parent), manifest("WorkspaceType", annotations={HOLDS: "true"}))
    expect(admin.delete(holding), LIFT_FIRST)
    ok(admin.delete(path))
    ok(patch(master, path, finalizers=[KCPS]))
    await_gone(master, path)


@pytest.mark.real_kcp
def test_the_policies_bind_each_level_from_its_first_write(admin, new_workspace):
    parent = "root"
    for _ in range(2):
        parent = cluster_of(admin, new_workspace(parent=parent))
        expect(admin.post(workspaces(parent), json=manifest("Workspace", annotations={STATUS: ""})), STATUS)
        expect(admin.post(types(parent), json=manifest("WorkspaceType", annotations={HOLDS: ""})), f"{HOLDS} must be ")
        expect(admin.delete(create(admin, workspaces(parent), manifest("Workspace"))), UNPROTECTED)


@pytest.mark.real_kcp
def test_a_tenants_own_policy_of_the_same_name_changes_nothing(box, admin, new_workspace):
    parent = cluster_of(admin, new_workspace())
    policy, binding, *_ = yaml.safe_load_all(vwgate("/no/such/file", "policies"))
    policy["spec"]["validations"] = [{"expression": "true"}]
    binding["spec"]["validationActions"] = ["Warn"]
    command = kubectl_command(box, "admin", f"/clusters/{parent}", "apply", "-f", "-")
    run(command, input=yaml.safe_dump_all([policy, binding]))
    expect(admin.delete(new_workspace(parent=parent)), UNPROTECTED)


@pytest.mark.real_kcp
@pytest.mark.parametrize("deleted", ["Workspace", "LogicalCluster"])
def test_a_sweep_waits_for_an_unprotected_child_and_then_ends(admin, master, new_workspace, deleted):
    parent = cluster_of(admin, top := new_workspace(DELETION))
    child = new_workspace(parent=parent)
    holding = create(admin, types(parent), manifest("WorkspaceType", annotations={HOLDS: "true", RETAIN: "7d"}))
    cluster = f"/clusters/{parent}{LC}/cluster"
    if deleted == "Workspace":
        ok(admin.delete(top))
        ok(patch(master, top, finalizers=[KCPS]))
    else:
        ok(master.delete(cluster))
    bindings = f"/clusters/{parent}/apis/apis.kcp.io/v1alpha2/apibindings"
    await_answer(master, bindings, lambda answer: UNPROTECTED in answer.text, "the sweep to be refused")
    await_gone(master, holding)
    assert "deletionTimestamp" not in ok(master.get(child))["metadata"]

    ok(patch(master, child, finalizers=[KCPS, DELETION]))
    wait_for(lambda: "deletionTimestamp" in ok(master.get(child))["metadata"], "the sweep to try again")
    ok(patch(master, child, finalizers=[KCPS]))
    await_gone(master, top if deleted == "Workspace" else cluster)


def test_nothing_is_lost_while_no_gateway_runs_and_every_deletion_ends_once_one_does(box, admin, master):
    tenancy = Tenancy(box)
    holder = tenancy.holder()
    with Replica(box):
        known = tenancy.protected(holder)

    def create_write_and_delete(_):
        workspace = tenancy.create(holder)
        if box.kcp:
            workspace.fill()
        expect(admin.delete(workspace.url), UNPROTECTED)
        return workspace

    with tenancy.gateway_stopped(), ThreadPoolExecutor(4) as threads:
        new = [*threads.map(create_write_and_delete, range(50 if box.kcp else 4))]
        org, plain, sentinel = (tenancy.create() for _ in range(3))
        child, plain_child = tenancy.create(holder, parent=org.cluster), tenancy.create(parent=org.cluster)
        mounts = [create(admin, workspaces(), manifest("Workspace", {"mount": MOUNT}))] if box.kcp else []
        for url in (org.url, child.url, plain.url, *mounts):
            expect(admin.delete(url), UNPROTECTED)
        known.delete()
        expect(patch(admin, known.url, finalizers=None), "may remove the finalizer")
        ok(patch(master, sentinel.url, finalizers=[KCPS, DELETION]))
        sentinel.delete()
        ok(patch(master, sentinel.url, finalizers=[KCPS]))
        eventually(lambda: sentinel.swept, "kcp to act on a later deletion")
        for workspace in (known, org, child, *new):
            workspace.assert_intact()

    with Replica(box) as replica:
        for url in (org.url, plain.url, *mounts, *(workspace.url for workspace in new)):
            eventually(lambda url=url: admin.delete(url).is_success, f"{url} to be protected")
        for workspace in (known, child, *new):
            workspace.assert_held(holder)
            workspace.release(holder)
        for workspace in (known, *new, plain, plain_child, child, org):
            workspace.await_gone()
        for url in mounts:
            await_gone(admin, url)
    ours = {workspace.cluster for workspace in (known, *new, plain, plain_child, child, org)}
    assert [entry for entry in replica.logs() if entry["level"] == "critical" and entry["cluster"] in ours] == []
