import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.kcp import (
    CONFIGMAPS,
    LC,
    MERGE,
    TENANCY,
    Watch,
    at,
    listed,
    name_of,
    ok,
    refusal,
    release,
    unique,
    vwgate,
)
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.sandbox import await_child

SECRETS = "/api/v1/namespaces/default/secrets"
READ = [{"apiGroups": [""], "resources": ["configmaps", "secrets"], "verbs": ["get", "list"]}]
SWEEP_SECONDS = 8


def fill(box, cluster):
    box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"of": cluster}})
    box.admin.create(cluster, SECRETS, {"metadata": {"name": "ledger"}, "stringData": {"key": "value"}})
    return cluster


def is_whole(client, terminator, cluster):
    prefix = at(terminator, cluster)
    return ok(client.get(f"{prefix}{CONFIGMAPS}/ledger"))["data"] == {"of": cluster} and ok(
        client.get(f"{prefix}{SECRETS}/ledger")
    )


def extending(box, *terminators):
    extended = [{"path": "root", "name": terminator.removeprefix("root:")} for terminator in terminators]
    return box.admin.create_type(unique(), extend={"with": extended})


def is_protected(box, name, **where):
    return "vwgate/hold" in box.admin.workspace(name, **where)["metadata"]["finalizers"]


def type_url(terminator):
    return f"/clusters/root{TENANCY}/workspacetypes/{terminator.removeprefix('root:')}"


def annotate(client, terminator, value):
    patch = {"metadata": {"annotations": {"vwgate/hold-content": value}}}
    ok(client.patch(type_url(terminator), json=patch, headers=MERGE))


@pytest.fixture(scope="module", autouse=True)
def long_ago(box, new_type):
    """Deleted before the other tests, so that the last one need not wait the whole minute."""
    by_owner, by_rules, name = new_type(hold=True), new_type(hold=True, terminatorPermissions=READ), unique()
    cluster = fill(box, box.admin.create_workspace(name, extending(box, by_owner, by_rules)))
    box.admin.delete_workspace(name)
    return name, cluster, (by_owner, by_rules), time.monotonic()


def test_without_a_hold_the_content_is_lost_while_the_terminator_still_waits(box, controller, shard, new_type):
    terminator, name = new_type(terminatorPermissions=READ), unique()
    cluster = fill(box, box.admin.create_workspace(name, terminator))
    assert not is_protected(box, name)
    box.admin.delete_workspace(name)
    wait_for(lambda: controller.get(f"{at(terminator, cluster)}{CONFIGMAPS}/ledger").status_code == 404, "the sweep")
    release(controller, terminator, cluster)


def test_holders_come_first_and_see_an_ordinary_terminating_cluster(box, controller, shard, new_type):
    holder, later, name = new_type(hold=True), new_type(), unique()
    cluster = box.admin.create_workspace(name, extending(box, later, holder))
    with Watch(controller, at(holder) + LC) as watch:
        box.admin.delete_workspace(name)
        added = watch.next()
        assert (added["type"], added["object"]["status"]["phase"]) == ("ADDED", "Terminating")
        assert (
            added["object"]["metadata"]["deletionTimestamp"]
            == box.admin.workspace(name)["metadata"]["deletionTimestamp"]
        )
        assert "deletionTimestamp" not in shard.get(cluster)["metadata"]
        assert listed(controller, later) == set()
        refusal(controller.patch(f"{at(later, cluster)}{LC}/cluster/status", json={}, headers=MERGE), 404)
        release(controller, holder, cluster)
        watch.until(lambda event: event["type"] == "DELETED")
    wait_for(lambda: listed(controller, later) == {cluster}, "the other terminator's turn")
    release(controller, later, cluster)
    box.admin.wait_until_gone(name)


def test_the_annotation_reaches_workspaces_that_exist_and_its_removal_lifts_their_holds(box, master, shard, new_type):
    terminator, living, deleted = new_type(), unique(), unique()
    box.admin.create_workspace(living, terminator)
    cluster = box.admin.create_workspace(deleted, terminator)
    annotate(master, terminator, "true")
    wait_for(lambda: is_protected(box, living) and is_protected(box, deleted), "the finalizers", 15)
    box.admin.delete_workspace(deleted)
    wait_for(lambda: listed(master, terminator), "the hold")
    annotate(master, terminator, None)
    wait_for(
        lambda: not is_protected(box, living) and "deletionTimestamp" in shard.get(cluster)["metadata"], "the lift"
    )
    assert listed(master, terminator) == {cluster}


def test_removing_the_type_lifts_its_holds(box, master, new_type):
    terminator, name = new_type(hold=True), unique()
    box.admin.create_workspace(name, terminator)
    ok(master.delete(type_url(terminator)))
    assert wait_for(lambda: not is_protected(box, name), "the lift")


@pytest.mark.parametrize(("code", "text"), [(500, ""), (404, "404 page not found")])
def test_a_failed_read_of_the_type_lifts_nothing(box, saboteur, new_type, code, text):
    terminator, name = new_type(hold=True), unique()
    box.admin.create_workspace(name, terminator)
    saboteur.answer("workspacetypes:", 200, text=json.dumps({"metadata": {"resourceVersion": "1"}, "items": []}))
    saboteur.answer("workspacetypes/", code, text=text)
    with Replica(box, backend=saboteur.url):
        wait_for(lambda: len(saboteur.sent(type_url(terminator))) >= 2, "two attempts to confirm")
    assert not [seen for seen in saboteur.sent("/workspaces/") if seen.method == "PATCH"]


def test_a_workspace_deleted_too_soon_terminates_as_usual_with_a_warning(box, master, new_type):
    terminator, name = new_type(), unique()
    cluster = box.admin.create_workspace(name, terminator)
    box.admin.delete_workspace(name)
    annotate(master, terminator, "true")
    log = box.children["gateway"].log
    wait_for(
        lambda: [line for line in log.read_text().splitlines() if cluster in line and "not held" in line], "the warning"
    )
    wait_for(lambda: listed(master, terminator) == {cluster}, "the deletion")
    assert not is_protected(box, name)


def test_a_hold_survives_its_parent_s_deletion_and_deletion_while_initializing(box, controller, new_type):
    terminator, parent, young = new_type(hold=True), unique(), unique()
    unfinished = extending(box, terminator, new_type(terminator=False, initializer=True))
    inside = box.admin.create_workspace(parent)
    child = fill(box, box.admin.create_workspace("child", terminator, parent=inside))
    initializing = box.admin.create_workspace(young, unfinished)
    box.admin.create(initializing, "/api/v1/namespaces", {"metadata": {"name": "kept"}})
    for name in (parent, young):
        box.admin.delete_workspace(name)
    wait_for(lambda: listed(controller, terminator) == {child, initializing}, "both holds")
    time.sleep(SWEEP_SECONDS)  # that nothing happens can only be seen by waiting
    assert is_whole(controller, terminator, child)
    assert ok(controller.get(at(terminator, initializing) + "/api/v1/namespaces/kept"))["status"]["phase"] == "Active"
    for cluster in (child, initializing):
        release(controller, terminator, cluster)
    for name in (parent, young):
        box.admin.wait_until_gone(name, timeout=120)


def test_nothing_that_a_tenant_writes_makes_a_living_workspace_visible(box, master, shard, new_type, long_ago):
    terminator, name = new_type(hold=True), unique()
    cluster = box.admin.create_workspace(name, terminator)
    deleted = shard.get(long_ago[1])
    claim = [
        c | {"message": f"Content is kept for: {terminator}"}
        for c in deleted["status"]["conditions"]
        if c["type"] == "ContentHeld"
    ]
    assert claim
    with Watch(master, at(terminator) + LC, timeoutSeconds=2) as watch:
        # These are made as system:masters, which may write all that a tenant may and more.
        shard.patch(cluster, {"spec": {"owner": deleted["spec"]["owner"]}})
        shard.patch(
            cluster, {"metadata": {"annotations": {"kcp.io/path": deleted["metadata"]["annotations"]["kcp.io/path"]}}}
        )
        shard.patch(cluster, {"status": {"phase": "Terminating", "conditions": claim}}, "/status")
        assert watch.rest() == []
    assert listed(master, terminator) == set()
    refusal(master.get(f"{at(terminator, cluster)}{LC}/cluster"), 404)
    refusal(master.get(at(terminator, cluster) + CONFIGMAPS), 403)
    with Watch(master, at(terminator) + LC) as watch:  # nor does the forgery get in the way of the real hold
        box.admin.delete_workspace(name)
        assert name_of(watch.next()["object"]) == cluster


def test_an_old_backend_is_reported_at_start(box, saboteur):
    saboteur.answer("/openapi/v3", 200, text="{}")
    flags = (
        *box.serve_command(1)[3:],
        f"--kubeconfig={box.kubeconfig('shard-admin', saboteur.url)}",
        "--context=shard-admin",
    )
    assert "v0.32" in vwgate("", *flags, code=1)


def test_two_gateways_killed_at_random_lose_no_content_and_leave_nothing_stuck(box, shard, new_type):
    terminator, chance, done = new_type(hold=True), random.Random(5), threading.Event()
    names = [unique() for _ in range(50 if box.kcp else 4)]
    with ThreadPoolExecutor(4) as threads:
        clusters = [*threads.map(lambda name: fill(box, box.admin.create_workspace(name, terminator)), names)]
    release_from = {cluster: time.monotonic() + SWEEP_SECONDS + chance.uniform(0, 6) for cluster in clusters}

    def kill_again_and_again(child, client, seed):
        pause, kills, start_up = random.Random(seed), 0, 2.0
        # A life is about as long as a start-up, however slow the machine is.
        while not done.wait(pause.uniform(0, 2) * start_up) or kills < 2:
            child.stop()
            began, kills = time.monotonic(), kills + 1
            child.start()
            await_child(child, lambda: client.get("/readyz").is_success)
            start_up = time.monotonic() - began

    def is_gone(name):
        return shard.client.get(f"/clusters/root{TENANCY}/workspaces/{name}").status_code == 404

    def clean_up():
        for cluster in clusters:
            client, stored = chance.choice(clients), shard.get(cluster)
            if not stored or terminator not in stored["status"].get("terminators", ()):
                continue
            assert "deletionTimestamp" not in stored["metadata"], "the sweep began before the release"
            if time.monotonic() > release_from[cluster]:
                with suppress(httpx.TransportError):
                    if client.get(f"{at(terminator, cluster)}{CONFIGMAPS}/ledger").is_success:
                        read.add(cluster)
                        client.patch(
                            f"{at(terminator, cluster)}{LC}/cluster/status",
                            json={"status": {"terminators": []}},
                            headers=MERGE,
                        )
        return all(map(is_gone, names))

    with Replica(box) as second, ThreadPoolExecutor(10) as threads:
        clients, read = [box.client("user-1"), second.client("user-1")], set()
        children = (box.children["gateway"], second.child)
        killers = [threads.submit(kill_again_and_again, children[n], clients[n], n) for n in range(2)]
        try:
            for answer in threads.map(
                lambda name: shard.client.delete(f"/clusters/root{TENANCY}/workspaces/{name}"), names
            ):
                ok(answer)
            wait_for(clean_up, "all workspaces to go", 400)
        finally:
            done.set()
    for killer in killers:
        killer.result()
    assert read == set(clusters)


def test_a_controller_that_starts_a_minute_later_reads_everything(box, controller, long_ago):
    name, cluster, terminators, deleted = long_ago
    time.sleep(max(0, deleted + 60 - time.monotonic()))
    for terminator in terminators:
        assert listed(controller, terminator) == {cluster}
        assert is_whole(controller, terminator, cluster)
        release(controller, terminator, cluster)
    box.admin.wait_until_gone(name)


def test_unhold_removes_every_finalizer_once_the_gateway_has_stopped(box, shard, new_type):
    name = unique()
    box.admin.create_workspace(name, new_type(hold=True))
    unhold = (box.admin_kubeconfig, "unhold", "--context=shard-base")
    assert "system:masters" in vwgate(box.admin_kubeconfig, "unhold", "--yes", code=1)
    assert "--yes" in vwgate(*unhold, code=1)
    assert "Would remove" in vwgate(*unhold, "--dry-run")
    assert "--no-holds" in vwgate(*unhold, "--yes", code=1)
    box.children["gateway"].stop(grace=5)
    try:
        assert "Removed" in vwgate(*unhold, input="y\n")
        assert "vwgate/hold" not in str(
            [w["metadata"]["finalizers"] for w in ok(shard.client.get(f"/clusters/root{TENANCY}/workspaces"))["items"]]
        )
    finally:
        box.children["gateway"].start()
        box.await_gateway()
