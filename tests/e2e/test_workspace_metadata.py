"""What a terminator learns of the Workspace whose cluster it sees."""

import pytest

from tests.support.kcp import LC, MERGE, TENANCY, at, entry, ok, refusal, unique
from vwgate import Connection, Controller
from vwgate.sandbox.admin import wait_for

OWN = "/vwgate/v1/workspace"


@pytest.fixture
def tenant(box, new_type):
    terminator, name = new_type(hold=True), unique()
    cluster = box.admin.create_workspace(name, terminator)
    metadata = {"labels": {"tier": "gold"}, "annotations": {"example.com/customer": "4711"}}
    ok(box.admin.client.patch(f"/clusters/root{TENANCY}/workspaces/{name}", json={"metadata": metadata}, headers=MERGE))
    return terminator, name, cluster


async def test_only_a_terminator_that_sees_the_cluster_gets_them(box, controller, shard, new_type, tenant):
    terminator, name, cluster = tenant
    refusal(controller.get(at(terminator, cluster) + OWN), 404)
    shard.patch(cluster, {"metadata": {"annotations": {"kcp.io/path": "root:another"}}})
    box.admin.delete_workspace(name)
    wait_for(lambda: controller.get(f"{at(terminator, cluster)}{LC}/cluster").is_success, "its turn")

    answer = ok(controller.get(at(terminator, cluster) + OWN))
    assert answer.keys() == {"path", "parent", "labels", "annotations"}
    assert (answer["path"], answer["parent"]) == (f"root:{name}", "root")
    assert not [key for key in answer["annotations"] if key.startswith("vwgate/")]
    refusal(controller.get(at(new_type(), cluster) + OWN), 404)
    refusal(controller.get(at(terminator, "root") + OWN), 404)
    with box.client("user-2") as stranger:
        refusal(stranger.get(at(terminator, cluster) + OWN), 403)

    seen, library = [], Controller(Connection(kubeconfig=box.kubeconfig("user-1")))

    @library.terminator(terminator)
    async def handle(workspace, _api):
        seen.append((workspace.labels["tier"], workspace.annotations["example.com/customer"]))

    await library.serve(once=True)
    assert seen == [("gold", "4711")]


def test_a_cluster_that_names_the_workspace_of_another_gets_nothing(box, master, shard, tenant):
    _, name, _ = tenant
    uid, terminator = box.admin.workspace(name)["metadata"]["uid"], entry()
    owner = {"apiVersion": "tenancy.kcp.io/v1alpha1", "resource": "workspaces", "cluster": "root", "name": name}
    cluster = shard.terminating(terminator, owner=owner | {"uid": uid})
    answer = ok(master.get(at(terminator, cluster) + OWN))
    assert answer == {"path": "", "parent": "", "labels": {}, "annotations": {}}
