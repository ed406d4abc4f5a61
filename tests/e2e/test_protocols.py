"""The real gateway over HTTP/2. `pytest --http2` runs all other tests over it too."""

import asyncio
import json
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import trustme

from tests.support.http2 import connected
from tests.support.kcp import CONFIGMAPS, LC, WHOAMI, Shard, Watch, at, entry, name_of, ok, unique
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary

ME = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
JSON = [("content-type", "application/json")]


@pytest.fixture(scope="module")
def proxied(box, tmp_path_factory):
    """A gateway with small limits, and the certificate of its front-proxy."""
    proxies, path = trustme.CA(), tmp_path_factory.mktemp("proxied") / "proxies.crt"
    proxies.cert_pem.write_to_path(path)
    tls = ssl.create_default_context(cafile=box.ca)
    proxies.issue_cert("x@example.com", common_name="front").configure_cert(tls)
    flags = (f"--requestheader-client-ca-file={path}", "--requestheader-allowed-names=front", "--no-holds")
    with Replica(box, *flags, "--max-watches-per-user=2") as replica:
        yield SimpleNamespace(replica=replica, connect=lambda: connected(replica.port, tls))


def master(name):
    return [("x-remote-user", name), ("x-remote-group", "system:masters")]


async def test_identities_never_mix_on_one_connection(box, proxied):
    callers = [(f"pat-{n}", [("x-remote-user", f"pat-{n}"), ("x-remote-group", f"team-{n}")]) for n in range(20)]
    callers += [("user-1", [("authorization", f"Bearer {box.tokens['user-1']}")]), (None, [])] * 5
    async with proxied.connect() as client:
        path = "/clusters/root" + WHOAMI
        answers = [client.start(path, [*JSON, *headers], method="POST", ends=False) for _, headers in callers]
        for answer in reversed(answers):
            await client.upload(answer, json.dumps(ME).encode())
        for (name, _), answer in zip(callers, answers, strict=True):
            await client.finish(answer)
            user = json.loads(answer.body)["status"]["userInfo"] if name else {}
            assert (answer.status, user.get("username")) == (201 if name else 401, name)
            if name and name.startswith("pat"):
                assert user["groups"] == [name.replace("pat", "team"), "system:authenticated"]


async def test_limits_hold_for_each_stream(proxied):
    watch = f"{at(entry())}{LC}?watch=1"
    async with proxied.connect() as client:
        watches = []
        for user in ("a", "a", "a", "b"):
            watches.append(client.start(watch, master(user)))
            await client.until(lambda: watches[-1].status)
        assert [one.status for one in watches] == [200, 200, 429, 200]
        large = client.start("/clusters/root" + CONFIGMAPS, [*JSON, *master("a")], method="POST", ends=False)
        await client.upload(large, b" " * (3 * 2**20 + 1))
        assert (await client.finish(large)).status == 413
        client.cancel(watches[0])
        await client.ask("/livez")
        again = client.start(watch, master("a"))
        await client.until(lambda: again.status)
        assert (again.status, watches[1].ended, watches[1].reset) == (200, False, None)


async def test_a_watcher_that_stops_reading_is_dropped_alone(proxied, shard):
    a = entry()
    cluster = shard.terminating(a)
    async with proxied.connect() as client:
        stuck, healthy = (
            client.start(f"{at(a)}{LC}?watch=1", master(unique()), reads=reads) for reads in (False, True)
        )
        await client.until(lambda: stuck.body and healthy.body)
        for mark in "ab":
            shard.patch(cluster, {"metadata": {"annotations": {"mark": mark * 200_000}}})
            await client.until(lambda mark=mark: mark.encode() * 200_000 in healthy.body)
        assert (await client.finish(stuck)).reset is not None
        assert (healthy.ended, healthy.reset, client.goaways) == (False, None, [])


async def test_shutdown_finishes_a_write_and_ends_a_watch_cleanly(box):
    user, name = [("authorization", f"Bearer {box.tokens['shard-admin']}")], unique()
    with Replica(box, "--no-holds") as replica:
        async with connected(replica.port, ssl.create_default_context(cafile=box.ca)) as client:
            write = client.start("/clusters/root" + CONFIGMAPS, [*JSON, *user], method="POST", ends=False)
            watch = client.start(f"{at(entry())}{LC}?watch=1", user)
            await client.until(lambda: watch.status)
            replica.child.process.terminate()
            await client.until(lambda: client.goaways and watch.ended)
            await client.upload(write, json.dumps({"metadata": {"name": name}}).encode())
            await client.until(lambda: client.closed)
        assert (write.status, write.ended, json.loads(write.body)["metadata"]["name"]) == (201, True, name)
        assert await asyncio.to_thread(replica.child.process.wait, 60) == 0


@pytest.mark.parametrize(("flags", "protocol"), [((), "h2"), (("--disable-http2-serving",), "http/1.1")])
def test_alpn_chooses_and_kubectl_works_either_way(box, tmp_path, flags, protocol):
    env = {"GODEBUG": "http2debug=1", "HOME": str(tmp_path)}
    tls = ssl.create_default_context(cafile=box.ca)
    tls.set_alpn_protocols(["h2", "http/1.1"])
    with Replica(box, "--no-holds", *flags) as replica:
        with replica.connect(tls) as connection:
            assert connection.selected_alpn_protocol() == protocol
        config = box.kubeconfig("admin", replica.url)
        command = [
            find_binary("kubectl"),
            f"--kubeconfig={config}",
            "get",
            "--raw=/clusters/root/api/v1/namespaces/default",
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=True, env=env)
    assert json.loads(done.stdout)["kind"] == "Namespace"
    assert ("http2: Transport creating client conn" in done.stderr) == (protocol == "h2")


@pytest.mark.real_kcp
def test_a_real_front_proxy_shares_one_connection_that_no_caller_can_break(two_shards):
    box, shard = two_shards, Shard(two_shards.client("shard-admin", two_shards.shards[0]))
    terminators = {user: box.admin.create_type(unique(), terminator=True) for user in ("user-1", "user-2")}
    clients = {user: box.client(user, box.front_proxy) for user in terminators}
    for user, terminator in terminators.items():
        box.admin.grant(user, terminator)
        wait_for(lambda: clients[user].get(at(terminator) + LC).is_success, "the grant")  # noqa: B023

    def connections():
        held = psutil.Process(box.children["front-proxy"].process.pid).net_connections()
        return {one.laddr for one in held if one.raddr and box.gateway.endswith(f":{one.raddr.port}")}

    def code(number):
        return box.client(f"user-{number % 2 + 1}", box.front_proxy).get(at(terminators["user-1"]) + LC).status_code

    with Watch(clients["user-1"], at(terminators["user-1"]) + LC) as watch, ThreadPoolExecutor(16) as threads:
        before = connections()
        assert [*threads.map(code, range(64))] == [200, 403] * 32
        huge = box.client("user-2", box.front_proxy).get(at(terminators["user-2"]) + LC, headers={"X": "~" * 100_000})
        assert huge.status_code == 502
        ok(clients["user-2"].get(at(terminators["user-2"]) + LC))
        cluster = shard.terminating(terminators["user-1"])
        assert name_of(watch.next()["object"]) == cluster
        assert len(before) == 1
        assert connections() == before
