"""A tenant does the same things to its workspace and to the copy that an operator restored, and sees no difference."""

import json
import re
import subprocess
import sys
from collections import namedtuple

import pytest
import yaml

from tests.support.archives import ANYTHING, CRDS, Space, lose_the_answer
from tests.support.kcp import APPLY, CONFIGMAPS, LC, MERGE, RBAC, TENANCY, ok, unique, vwgate
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary

GATES = {"authorization.kcp.io/required-groups": "team-1", "core.kcp.io/max-total-objects": "5000"}
JOBS = "/apis/example.com/v1/namespaces/default/jobs"
ACCOUNT = "/api/v1/namespaces/default/serviceaccounts/default"
TEMPLATE = """
apiVersion: v1
kind: ConfigMap
metadata: {name: from-helm}
data: {{ toJson .Values.data }}
"""

Twins = namedtuple("Twins", "original copy archive")


class Tenant:
    """user-1 in one workspace, straight at kcp. Each act returns its exit status and all that it printed."""

    def __init__(self, space, folder):
        self.space, self._folder, box = space, folder, space.box
        self._kubeconfig = box.kubeconfig("user-1", f"{box.shards[0]}/clusters/{space.cluster}")

    def kubectl(self, words, **data):
        document = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": data.pop("name", "")}}
        document["metadata"] |= data.pop("metadata", {})
        command = [find_binary("kubectl"), f"--cache-dir={self._folder}/cache", *words.split()]
        return self._run(command, json.dumps(document | {"data": data}))

    def helm(self, verb, **data):
        chart = [self._folder / "chart", "--values=-"] if data else []
        code, printed = self._run(
            [find_binary("helm", "kubernetes-helm"), verb, "shop", *chart], json.dumps({"data": data})
        )
        return code, re.sub("LAST DEPLOYED.*", "", printed)

    def _run(self, command, text):
        env = {"KUBECONFIG": self._kubeconfig, "HOME": self._folder}
        done = subprocess.run(command, input=text, capture_output=True, text=True, env=env, timeout=120)
        return done.returncode, done.stdout + done.stderr

    def configmaps(self):
        """Each with its data, and with who manages which field."""
        found = {}
        for item in self.space.get(CONFIGMAPS)["items"]:
            meta = item["metadata"]
            text = json.dumps(managers_of(item))
            for owner in meta.get("ownerReferences", ()):
                text = text.replace(owner["uid"], owner["name"])
            found[meta["name"]] = item.get("data"), meta.get("labels"), text
        return {name: state for name, state in found.items() if name != "kube-root-ca.crt"}


def managers_of(item):
    entries = item["metadata"].get("managedFields", ())
    return sorted((one["manager"], one["operation"], one.get("subresource", ""), one["fieldsV1"]) for one in entries)


def apply_workspace(box, name, **labels):
    metadata = {"name": name, "labels": labels, "annotations": {"example.com/customer": "42"}}
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": metadata}
    document["spec"] = {"type": {"path": "root", "name": "universal"}}
    with box.client("user-1") as client:
        target = f"/clusters/root{TENANCY}/workspaces/{name}?fieldManager=gitops"
        return client.patch(target, content=json.dumps(document), headers=APPLY)


def make_history(tenant):
    space = tenant.space
    wait_for(lambda: tenant.kubectl("create -f -", name="created", a="1")[0] == 0, "the tenant's rights")
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "created"}
    owner["uid"] = space.get(f"{CONFIGMAPS}/created")["metadata"]["uid"]
    acts = [
        tenant.kubectl("apply --server-side -f -", name="server-side", a="1", b="2"),
        tenant.kubectl("apply --server-side -f -", name="owned", a="1", metadata={"ownerReferences": [owner]}),
        tenant.kubectl("apply -f -", name="client-side", a="1", b="2"),
        tenant.kubectl("apply --server-side --field-manager=one -f -", name="shared", a="1"),
        tenant.kubectl("apply --server-side --field-manager=two -f -", name="shared", b="2"),
        tenant.kubectl("label configmap shared by=hand"),
        tenant.helm("install", a="1", b="2"),
    ]
    assert [printed for code, printed in acts if code] == []
    space.client.post(space.url(ACCOUNT.removesuffix("/default")), json={"metadata": {"name": "default"}})
    ok(space.client.patch(space.url(ACCOUNT), json={"imagePullSecrets": [{"name": "registry"}]}, headers=MERGE))
    team = {"metadata": {"labels": {"team": "shop"}}}
    ok(space.client.patch(space.url("/api/v1/namespaces/default"), json=team, headers=MERGE))
    ok(space.client.patch(space.url(f"{LC}/cluster"), json={"metadata": {"annotations": GATES}}, headers=MERGE))
    schema = {"type": "object", "properties": {"status": ANYTHING | {"default": {"phase": "Pending"}}}}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {"group": "example.com", "scope": "Namespaced", "names": {"plural": "jobs", "kind": "Job"}}
    space.add(CRDS, "jobs.example.com", spec=spec | {"versions": [version | {"schema": {"openAPIV3Schema": schema}}]})
    space.add(JOBS, "done", "Job")
    done = {"status": {"phase": None, "done": True}}
    ok(space.client.patch(space.url(f"{JOBS}/done/status?fieldManager=runner"), json=done, headers=MERGE))


@pytest.fixture(scope="module")
def twins(box, admin, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("life"), unique()
    (folder / "chart/templates").mkdir(parents=True)
    (folder / "chart/Chart.yaml").write_text(yaml.safe_dump({"apiVersion": "v2", "name": "shop", "version": "1.0.0"}))
    (folder / "chart/templates/configmap.yaml").write_text(TEMPLATE)
    rules = [{"apiGroups": ["tenancy.kcp.io"], "resources": ["*"], "verbs": ["create", "get", "patch", "use"]}]
    box.admin.create("root", f"{RBAC}/clusterroles", {"metadata": {"name": name}, "rules": rules})
    grant = {"subjects": [{"kind": "User", "name": "user-1"}], "roleRef": {"kind": "ClusterRole", "name": name}}
    box.admin.create("root", f"{RBAC}/clusterrolebindings", {"metadata": {"name": name}} | grant)
    wait_for(lambda: apply_workspace(box, name, plan="gold", trial="yes").is_success, "the grant")
    wait_for(lambda: box.admin.workspace(name).get("status", {}).get("phase") == "Ready", "the workspace")
    original = Tenant(Space(box, f"root:{name}"), folder)
    make_history(original)
    admin("backup", original.space.path, "--to", folder / "store", "--plaintext")
    [archive] = folder.glob("store/*/*.zst")
    admin("restore", archive, "--into", f"root:{name}-copy")
    yield Twins(original, Tenant(Space(box, f"root:{name}-copy"), folder), archive)
    ok(box.admin.client.delete(f"/clusters/root{RBAC}/clusterrolebindings/{name}"))


def differing(box, archive, path):
    """Without what each of the stand-in's servers makes for itself."""
    command = [sys.executable, "-m", "vwgate", "diff", archive, "--against", path, "--kubeconfig", box.admin_kubeconfig]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == bool(done.stdout), done.stderr
    names = re.findall(r"(?m)^\+\+\+ live/(.*)", done.stdout)
    return [name for name in names if box.kcp or not name.endswith(("/stand-in", "/kubernetes"))]


def test_the_copy_differs_only_in_its_restorer(box, twins):
    restorer = "clusterrolebindings.rbac.authorization.k8s.io/workspace-admin"
    assert differing(box, twins.archive, twins.copy.space.path) == [restorer]
    assert twins.copy.configmaps() == twins.original.configmaps()


def test_defaults_give_way_and_gates_are_back(twins):
    space = twins.copy.space
    assert space.get(ACCOUNT)["imagePullSecrets"] == [{"name": "registry"}]
    assert space.get("/api/v1/namespaces/default")["metadata"]["labels"]["team"] == "shop"
    assert GATES.items() <= space.get(f"{LC}/cluster")["metadata"]["annotations"].items()
    job = space.get(f"{JOBS}/done")
    assert (job["status"], managers_of(job)) == ({"done": True}, managers_of(twins.original.space.get(f"{JOBS}/done")))


APPLIES = "apply --server-side -f -"


@pytest.mark.parametrize(
    ("act", "code"),
    [
        pytest.param(lambda t: t.kubectl(APPLIES, name="server-side", a="1"), 0, id="apply-drops-a-field"),
        pytest.param(lambda t: t.kubectl(APPLIES, name="server-side", a="new"), 0, id="apply-changes-a-field"),
        pytest.param(lambda t: t.kubectl(APPLIES, name="owned", a="1"), 0, id="apply-drops-an-owner"),
        pytest.param(lambda t: t.kubectl(APPLIES, name="shared", b="mine"), 1, id="a-true-conflict-stays"),
        pytest.param(lambda t: t.kubectl(APPLIES, name="client-side", a="new"), 0, id="from-client-to-server-side"),
        pytest.param(lambda t: t.kubectl("apply -f -", name="client-side", c="3"), 0, id="client-side-apply"),
        pytest.param(lambda t: t.helm("upgrade", a="new"), 0, id="helm-upgrade"),
        pytest.param(lambda t: t.helm("rollback"), 0, id="helm-rollback"),
        pytest.param(lambda t: t.helm("uninstall"), 0, id="helm-uninstall"),
    ],
)
def test_life_goes_on(twins, act, code):
    answer = act(twins.original)
    assert answer[0] == code, answer
    assert act(twins.copy) == answer
    assert twins.copy.configmaps() == twins.original.configmaps()


def test_the_parent_goes_on_applying_the_workspace(box, twins):
    before = box.admin.workspace(twins.copy.space.name)["metadata"]
    assert (before["labels"]["trial"], before["annotations"]["example.com/customer"]) == ("yes", "42")
    labels = ok(apply_workspace(box, twins.copy.space.name, plan="silver"))["metadata"]["labels"]
    assert (labels["plan"], "trial" in labels) == ("silver", False)


def test_the_tenant_stays_admin_after_kcp_has_looked_at_its_owner_again(twins):
    space = twins.copy.space
    ok(space.client.patch(space.url(f"{LC}/cluster"), json={"metadata": {"labels": {"a": "b"}}}, headers=MERGE))
    assert twins.copy.kubectl("auth can-i create clusterrolebindings -A") == (0, "yes\n")


@pytest.mark.real_kcp
def test_the_tenant_gets_an_object_back_with_no_rights_in_the_parent(box, twins, saboteur):
    space = twins.copy.space
    ok(space.client.delete(space.url(f"{JOBS}/done")))
    saboteur.answer(f"/clusters/root{TENANCY}/", 403, text="no")
    words = ("restore", twins.archive, "--into", space.path, "--existing", "--only", "job.example.com/done")
    vwgate(box.kubeconfig("user-1", saboteur.url), *words)
    assert space.get(f"{JOBS}/done")["status"] == {"done": True}


def test_no_role_comes_back_without_its_gate_and_system_masters_keeps_the_owner(box, twins, saboteur):
    path, kubeconfig = f"root:{unique()}", box.kubeconfig("shard-admin", saboteur.url)
    lose_the_answer(box, saboteur, "/workspaces?fieldManager")
    saboteur.answer("/logicalclusters/cluster?fieldManager", 403, text="no")
    # kcp copies the required groups from the Workspace, so only on the stand-in do they depend on that write.
    message = "its labels and annotations" if box.kcp else "so its roles and objects stay out"
    assert message in vwgate(kubeconfig, "restore", twins.archive, "--into", path, code=1)
    assert Space(box, path).has(f"{CONFIGMAPS}/created") is bool(box.kcp)
    saboteur.faults.clear()
    vwgate(kubeconfig, "restore", twins.archive, "--into", path)
    assert Space(box, path).get(f"{LC}/cluster")["spec"]["createdBy"]["username"] == "user-1"
    assert differing(box, twins.archive, path) == []


def test_a_workspace_that_poses_as_an_earlier_restore_gets_nothing(box, twins, admin):
    """user-1 was not the creator of root, and may annotate its own workspace."""
    claim = {"metadata": {"annotations": {"vwgate/restored-from": "root"}}}
    with box.client("user-1", box.shards[0]) as tenant:
        ok(tenant.patch(f"/clusters/root{TENANCY}/workspaces/{twins.original.space.name}", json=claim, headers=MERGE))
    admin("backup", "root", "--to", store := twins.archive.parents[1], "--plaintext")
    words = ("restore", *store.glob("root/*.zst"), "--into", twins.original.space.path)
    assert "is no earlier restore" in admin(*words, code=1)
