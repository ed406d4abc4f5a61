"""Holds while gateways stop, crash or cannot read kcp. Each test starts the sandbox's gateway again before it ends."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
from aiohttp import web

from tests.support.kcp import CONFIGMAPS, LC, MERGE, TENANCY, at, ok, vwgate
from tests.support.replicas import Replica
from tests.support.tenancy import DELETION, HOLD, RECORD, eventually, type_url
from vwgate.sandbox.sandbox import await_child

SWEEP_SECONDS = 8


def test_a_failed_read_of_the_type_lifts_nothing(box, tenancy, saboteur):
    answers = {tenancy.holder(): answer for answer in [(500, ""), (404, "404 page not found"), (404, '{"code":404}')]}
    workspaces = {holder: tenancy.held(holder) for holder in answers}

    async def no_types(request):
        if "watch=true" not in request.raw_path:
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": []})
        await asyncio.sleep(2)  # a watch that failed would make the gateway poll, and so find the types
        return web.Response()

    saboteur.faults["workspacetypes:"] = no_types
    for holder, (code, text) in answers.items():
        saboteur.answer(type_url(holder), code, text=text)
    saboteur.answer("workspacetypes/", 500)  # for the types of other tests
    with Replica(box, "--hold-lift-delay=1s", backend=saboteur.url):
        eventually(lambda: all(saboteur.sent(type_url(holder)) for holder in answers), "an attempt to confirm")
        tenancy.outwait_a_lift()
    for holder, workspace in workspaces.items():
        assert DELETION in workspace.finalizers
        assert workspace.record["holders"] == [holder]
        workspace.assert_held(holder)
        workspace.release(holder)


def test_an_old_backend_is_reported_at_start(box, saboteur):
    saboteur.answer("/openapi/v3", 200, text="{}")
    kubeconfig = (f"--kubeconfig={box.kubeconfig('shard-admin', saboteur.url)}", "--context=shard-admin")
    assert "v0.32" in vwgate("", *box.serve_command(1)[3:], *kubeconfig, code=1)


def test_two_gateways_killed_at_random_lose_no_content_and_leave_nothing_stuck(box, tenancy):
    holder, chance, done = tenancy.holder(), random.Random(5), threading.Event()
    with ThreadPoolExecutor(4) as threads:
        workspaces = [*threads.map(lambda _: tenancy.protected(holder), range(50 if box.kcp else 8))]
    release_from = {one.cluster: time.monotonic() + SWEEP_SECONDS + chance.uniform(0, 6) for one in workspaces}

    def kill_again_and_again(child, client, seed):
        pause, kills, start_up = random.Random(seed), 0, 2.0
        # A life is about as long as a start-up, however slow the machine is.
        while not done.wait(pause.uniform(0, 2) * start_up) or kills < 2:
            child.stop()
            began, kills = time.monotonic(), kills + 1
            child.start()
            await_child(child, lambda: client.get("/readyz").is_success)
            start_up = time.monotonic() - began

    def clean_up():
        for workspace in workspaces:
            client, prefix = chance.choice(clients), at(holder, workspace.cluster)
            assert workspace.cluster in read or not workspace.swept, "the sweep began before the release"
            if time.monotonic() > release_from[workspace.cluster] and not workspace.swept:
                with suppress(httpx.TransportError):
                    if client.get(f"{prefix}{CONFIGMAPS}/ledger" if box.kcp else f"{prefix}{LC}/cluster").is_success:
                        read.add(workspace.cluster)
                        client.patch(
                            f"{prefix}{LC}/cluster/status", json={"status": {"terminators": []}}, headers=MERGE
                        )
        return not any(workspace.get() for workspace in workspaces)

    with Replica(box) as second, ThreadPoolExecutor(10) as threads:
        clients, read = [box.client("user-1"), second.client("user-1")], set()
        children = (box.children["gateway"], second.child)
        killers = [threads.submit(kill_again_and_again, children[n], clients[n], n) for n in range(2)]
        try:
            [*threads.map(lambda workspace: workspace.delete(), workspaces)]
            eventually(clean_up, "all workspaces to go", 400)
        finally:
            done.set()
    for killer in killers:
        killer.result()
    assert read == {workspace.cluster for workspace in workspaces}
    assert [entry for workspace in workspaces for entry in workspace.logs("critical")] == []
    assert [entry for entry in second.logs() if entry["level"] == "critical"] == []


def test_unhold_removes_all_that_the_gateway_added_once_it_has_stopped(box, tenancy):
    workspace = tenancy.protected(tenancy.holder())
    unhold = (box.admin_kubeconfig, "unhold", "--context=shard-base")
    assert "system:masters" in vwgate(box.admin_kubeconfig, "unhold", "--yes", code=1)
    assert "--yes" in vwgate(*unhold, code=1)
    assert "Would remove" in vwgate(*unhold, "--dry-run")
    assert "--no-holds" in vwgate(*unhold, "--yes", code=1)
    with tenancy.gateway_stopped():
        assert "Removed" in vwgate(*unhold, input="y\n")
        for left in ok(tenancy.direct("root").get(f"/clusters/root{TENANCY}/workspaces"))["items"]:
            assert not {HOLD, DELETION} & set(left["metadata"].get("finalizers", ()))
        for left in (workspace.get(), workspace.get_cluster()):
            assert RECORD not in left["metadata"]["annotations"]
