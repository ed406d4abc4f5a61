"""Each fault strikes while a controller is releasing. These have a sandbox of their own, since they break it."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
from aiohttp import web

from tests.support.informer import Informer
from tests.support.kcp import CONFIGMAPS, LC, MERGE, Shard, Watch, at, entry, name_of, ok, refusal, unique
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("faults")) as box:
        saboteur = Saboteur(box)
        with Replica(box, backend=saboteur.url) as replica:
            yield SimpleNamespace(
                box=box, saboteur=saboteur, replica=replica, shard=Shard(box.client("shard-admin", box.shards[0]))
            )
        saboteur.close()


def etcd_of(box):
    """kcp embeds its etcd, so there the two are one process."""
    backend = psutil.Process(box.children["backend"].process.pid)
    return backend if box.kcp else next(child for child in backend.children() if child.name() == "etcd")


def restart_backend(world):
    world.box.children["backend"].stop()
    world.box.children["backend"].start()
    world.box.await_backend()


def kill_etcd(world):
    if world.box.kcp:
        return restart_backend(world)
    etcd_of(world.box).kill()  # the stand-in starts it again
    return wait_for(lambda: world.shard.client.get(f"/clusters/root{LC}/cluster").is_success, "etcd")


def restart_gateway(world):
    world.replica.child.stop()
    world.replica.child.start()


def stall(world):
    world.saboteur.stall()


def compact(world):
    """Compacts etcd where it can be reached, and has the backend refuse every watch until the gateway lists again."""
    saboteur = world.saboteur
    if not world.box.kcp:
        etcd = next(word for word in etcd_of(world.box).cmdline() if word.startswith("--listen-client")).partition("=")[
            2
        ]
        revision = httpx.post(
            f"{etcd}/v3/kv/range", json={"key": base64.b64encode(b"/").decode()}, trust_env=False
        ).json()
        httpx.post(
            f"{etcd}/v3/kv/compaction", json={"revision": revision["header"]["revision"]}, trust_env=False
        ).raise_for_status()
    gone = '{"type":"ERROR","object":{"kind":"Status","code":410,"message":"too old resource version"}}\n'
    saboteur.answer("logicalclusters?watch", 200, text=gone)
    saboteur.cut()
    wait_for(lambda: len(saboteur.sent("logicalclusters?limit=250")) >= 3, "the gateway to list again")


def fail_reviews(world):
    world.saboteur.answer("reviews", 500)
    stranger = world.replica.client("user-2")
    for _ in range(5):
        refusal(stranger.get(at(entry()) + LC), 503)


def cut_responses(world):
    async def cut(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"items":[],"type":"DELETED","object":{')
        request.transport.close()
        return response

    world.saboteur.faults["logicalclusters"] = cut
    world.saboteur.cut()
    wait_for(lambda: len(world.saboteur.sent("logicalclusters")) >= 20, "some cut responses")


@pytest.mark.parametrize(
    "fault", [restart_gateway, stall, compact, fail_reviews, cut_responses, kill_etcd, restart_backend]
)
def test_no_cluster_is_missed_no_release_is_lost_and_nothing_is_allowed(world, fault):
    box, shard, keeper, done = world.box, world.shard, entry(), threading.Event()
    terminator = box.admin.create_type(unique(), terminator=True)
    box.admin.grant("user-1", terminator)
    clusters = [shard.create(terminator, keeper) for _ in range(9)]
    controller, stranger = world.replica.client("user-1"), world.replica.client("user-2")
    confirmed, stranger_got = set(), set()

    def release_slowly(informer):
        while not done.wait(0.2):
            with suppress(httpx.TransportError):
                for cluster in sorted(informer.view - confirmed)[:1]:
                    url, patch = f"{at(terminator, cluster)}{LC}/cluster/status", {"status": {"terminators": [keeper]}}
                    stranger_got.add(stranger.patch(url, json=patch, headers=MERGE).status_code)
                    if controller.patch(url, json=patch, headers=MERGE).is_success:
                        confirmed.add(cluster)

    with Informer([controller], terminator) as informer, ThreadPoolExecutor(1) as thread:
        releasing = thread.submit(release_slowly, informer)
        try:
            for cluster in clusters[:6]:
                shard.delete(cluster)
            wait_for(lambda: confirmed, "the first release")
            world.saboteur.seen.clear()
            fault(world)
            for cluster in clusters[6:]:
                shard.delete(cluster)
            world.saboteur.faults.clear()
            wait_for(
                lambda: informer.ever_seen == set(clusters) and not informer.view, "all to be seen and released", 90
            )
        finally:
            done.set()
        releasing.result()
    assert [shard.get(cluster)["status"]["terminators"] for cluster in clusters] == [[keeper]] * 9
    assert 403 in stranger_got
    assert stranger_got <= {403, 503, 504}


def test_a_watch_that_stays_open_learns_what_the_gateway_missed(world):
    a, shard = entry(), world.shard
    goes, comes = shard.terminating(a), shard.create(a)
    with Watch(world.replica.master, at(a) + LC) as watch:
        assert name_of(watch.next()["object"]) == goes
        world.saboteur.answer("logicalclusters", 410, text='{"message": "too old"}')
        world.saboteur.cut()
        shard.patch(goes, {"status": {"terminators": []}}, "/status")
        shard.delete(comes)
        world.saboteur.faults.clear()
        seen = set()
        while not seen >= {("DELETED", goes), ("ADDED", comes)}:
            event = watch.next()
            seen.add((event["type"], name_of(event["object"])))


def test_an_index_that_is_out_of_date_grants_no_content(world):
    box, shard, client = world.box, world.shard, world.replica.master
    terminator = box.admin.create_type(
        unique(), terminator=True, terminatorPermissions=[{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]
    )
    cluster = shard.terminating(terminator, keeper := entry())
    url = at(terminator, cluster) + CONFIGMAPS
    ok(client.get(url))
    world.saboteur.answer("workspacetypes", 500)
    world.saboteur.cut()
    wait_for(lambda: client.get(url).status_code == 503, "the type to be unreadable")
    world.saboteur.faults.clear()
    world.saboteur.answer("logicalclusters?", 500)
    world.saboteur.cut()
    wait_for(
        lambda: client.get(url).is_success and world.saboteur.sent(f"{cluster}{LC}/cluster"), "a read from the backend"
    )
    shard.patch(cluster, {"status": {"terminators": [keeper]}}, "/status")
    refusal(client.get(url), 403)
    world.saboteur.faults.clear()
