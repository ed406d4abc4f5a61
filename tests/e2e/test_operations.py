import asyncio
import json
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
import trustme
import yaml
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from proxy import server
from proxy.http.supervisor import Supervisor
from proxy.http.tls import TlsFiles
from proxy.settings import Settings
from tests.support.kcp import LC, RBAC, WHOAMI, Watch, at, entry, ok, refusal, release, unique, vwgate
from tests.support.replicas import Replica
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.standin.bootstrap import binding


def mount(folder, files):
    """Replaces all files at once, as the kubelet does for a Secret."""
    version = folder / unique("..")
    version.mkdir()
    for name, data in files.items():
        (version / name).write_bytes(data)
        with suppress(FileExistsError):
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")


@pytest.fixture(scope="module")
def tight(box, spied, tmp_path_factory):
    """A gateway with small limits, whose files are in a mounted Secret, and a client that never finishes its head."""
    folder = tmp_path_factory.mktemp("secret")
    config = yaml.safe_load(box.kubeconfig("shard-admin", spied[1].url).read_text())
    config["users"][0]["user"] = {"tokenFile": "token"}
    files = {name: (box.directory / name).read_bytes() for name in ("tls.crt", "tls.key")}
    files |= {"kubeconfig": json.dumps(config).encode(), "token": f"{box.tokens['shard-admin']}\n".encode()}
    mount(folder, files)
    flags = (
        *(f"--kubeconfig={folder}/kubeconfig", "--context=shard-admin", f"--audit-log-path={folder}/audit.log"),
        *(f"--tls-cert-file={folder}/tls.crt", f"--tls-private-key-file={folder}/tls.key", "--request-timeout=10s"),
        *("--max-requests-inflight=4", "--max-watches-per-user=2", "--shutdown-delay-duration=3s"),
    )
    with Replica(box, *flags) as replica, replica.connect() as dawdler:
        dawdler.sendall(b"GET /livez HTTP/1.1\r\nHost: x\r\nX-Slow: ")
        yield SimpleNamespace(replica=replica, folder=folder, files=files, dawdler=dawdler)


def hang(saboteur, piece):
    """Requests for the piece wait until the returned event is set."""
    go = threading.Event()

    async def wait(_request):
        while not go.is_set():
            await asyncio.sleep(0.01)
        return web.json_response({})

    saboteur.faults[piece] = wait
    return go


def test_one_noisy_caller_starves_nobody_and_a_silent_backend_is_504(tight, saboteur):
    noisy = tight.replica.client("user-1")
    hang(saboteur, "/slow")
    with ThreadPoolExecutor(2) as threads:
        waiting = [threads.submit(noisy.get, "/slow") for _ in range(2)]
        wait_for(lambda: len(saboteur.sent("/slow")) >= 2, "both requests")
        response = noisy.get("/version")
        refusal(response, 429)
        assert response.headers["Retry-After"] == "1"
        ok(tight.replica.master.get("/version"))
        for future in waiting:
            refusal(future.result(), 504)
    assert noisy.get("/version").status_code != 429


def test_watches_are_limited_and_do_not_starve_a_release(tight, shard):
    a, master = entry(), tight.replica.master
    cluster = shard.terminating(a)
    with Watch(master, at(a) + LC), Watch(master, at(a) + LC):
        refusal(master.get(at(a) + LC + "?watch=1"), 429)
        assert release(master, a, cluster)["status"].get("terminators", []) == []


def test_metrics(box, tight, master, shard, new_type):
    typed, untyped, client = new_type(), entry(), tight.replica.client("user-2")
    for _ in range(2):
        shard.terminating(typed, untyped)
    refusal(tight.replica.client("user-1").get("/metrics"), 403)
    name = unique()
    ok(
        master.post(
            f"/clusters/root{RBAC}/clusterroles",
            json={"metadata": {"name": name}, "rules": [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]},
        )
    )
    ok(master.post(f"/clusters/root{RBAC}/clusterrolebindings", json=binding({"name": name}, "User", ["user-2"], name)))
    client.get(at(untyped) + LC)
    text = wait_for(lambda: (response := client.get("/metrics")).is_success and response.text, "the grant")
    samples = {
        (s.name, *s.labels.values()): s.value for family in text_string_to_metric_families(text) for s in family.samples
    }
    assert samples["vwgate_waiting_workspaces", typed, "terminator"] == 2
    assert 0 < samples["vwgate_oldest_waiting_seconds", typed, "terminator"] < 60
    assert samples["vwgate_requests_total", "403", "list"] == 1
    assert samples["vwgate_reviews_total", "SubjectAccessReview", "denied"] >= 2
    assert samples["vwgate_index_age_seconds", "root"] < 10
    assert untyped not in text


def test_the_audit_log_shows_callers_identities_releases_and_holds(box, tight, new_type):
    terminator, name, client = new_type(hold=True), unique(), tight.replica.client("user-1")
    box.children["gateway"].process.send_signal(signal.SIGSTOP)  # so that this replica takes each step
    try:
        admin = type(box.admin)(tight.replica.client("admin"))
        cluster = admin.create_workspace(name, terminator)
        ok(box.client("admin", box.shards[0]).get(f"/clusters/{cluster}/version"))
        admin.delete_workspace(name)
        wait_for(lambda: ok(client.get(at(terminator) + LC))["items"], "the hold")
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        response = client.post(f"{at(terminator, cluster)}{WHOAMI}?access_token={box.tokens['user-1']}", json=review)
        release(client, terminator, cluster)
        wait_for(lambda: f'"lift","vwgate/cluster":"{cluster}"' in (tight.folder / "audit.log").read_text(), "the lift")
    finally:
        box.children["gateway"].process.send_signal(signal.SIGCONT)
    text = (tight.folder / "audit.log").read_text()
    events = [json.loads(line) for line in text.splitlines()]
    assert {(event["apiVersion"], event["kind"]) for event in events} == {("audit.k8s.io/v1", "Event")}
    [content] = [event for event in events if event["auditID"] == response.headers["Audit-Id"]]
    assert (content["user"]["username"], content["impersonatedUser"]["username"]) == ("user-1", "admin")
    notes = [event["annotations"] for event in events if event["annotations"].get("vwgate/cluster") == cluster]
    assert {note.get("vwgate/hold") or note["vwgate/released"] for note in notes} == {
        "protect",
        "begin",
        terminator,
        "lift",
    }
    assert [line["user"] for line in tight.replica.logs() if line.get("vwgate/released") == terminator] == ["user-1"]
    assert not [token for token in box.tokens.values() if token in text + tight.replica.child.log.read_text()]


def test_its_own_token_and_certificate_are_reloaded(box, tight, saboteur):
    def token_in_use():
        tight.replica.master.get("/rotated")
        return saboteur.sent("/rotated")[-1].headers["Authorization"].removeprefix("Bearer ")

    def trusts(authority):
        with suppress(httpx.ConnectError):
            tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
            return httpx.get(f"{tight.replica.url}/livez", verify=tls, trust_env=False).is_success

    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    new = {"tls.crt": issued.cert_chain_pems[0].bytes(), "tls.key": issued.private_key_pem.bytes(), "token": b"next\n"}
    assert token_in_use() == box.tokens["shard-admin"]
    mount(tight.folder, tight.files | new)
    wait_for(lambda: token_in_use() == "next", "the new token", 20)
    wait_for(lambda: trusts(authority), "the new certificate", 20)
    mount(tight.folder, tight.files | new | {"tls.key": b"half written"})
    wait_for(lambda: "old ones stay in use" in tight.replica.child.log.read_text(), "the failed reload", 20)
    assert trusts(authority)
    mount(tight.folder, tight.files)
    wait_for(lambda: not trusts(authority) and token_in_use() != "next", "the first ones again", 20)


@pytest.mark.parametrize("flag", ["--tls-cert-file", "--tls-private-key-file", "--client-ca-file"])
def test_a_tls_file_that_is_not_pem_is_reported_at_start(box, flag):
    flags = (*box.serve_command(1)[3:], f"{flag}={box.admin_kubeconfig}")
    assert "each must be PEM" in vwgate("", *flags, code=1)


def test_a_head_that_never_ends_is_cut_off(tight):
    assert tight.dawdler.recv(100) == b""


def test_sigterm_fails_readiness_first_then_finishes_requests_and_ends_watches(tight, saboteur):
    replica, go = tight.replica, hang(saboteur, "/slow")
    with ExitStack() as stack:
        watch = stack.enter_context(Watch(replica.master, at(entry()) + LC))
        in_flight = stack.enter_context(ThreadPoolExecutor(1)).submit(replica.master.get, "/slow")
        wait_for(lambda: saboteur.sent("/slow"), "the request")
        replica.child.process.terminate()
        wait_for(lambda: replica.master.get("/readyz").status_code == 503, "readiness to fail")
        assert (watch.rest(), watch.broke) == ([], False)
        go.set()
        ok(in_flight.result())
    assert replica.child.process.wait(10) == 0


async def test_a_background_task_that_dies_takes_the_gateway_with_it(box, monkeypatch):
    async def die(_self):
        raise RuntimeError("a bug")

    monkeypatch.setattr(Supervisor, "run", die)
    settings = Settings(
        credentials=KubeconfigCredentialSource(Connection(kubeconfig=box.admin_kubeconfig, context="shard-base")),
        tls=TlsFiles(cert=f"{box.directory}/tls.crt", key=f"{box.directory}/tls.key"),
        bind_address="127.0.0.1",
        secure_port=0,
    )
    before = asyncio.all_tasks()
    with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="a bug")):
        await server.serve(settings, asyncio.Event())
    assert asyncio.all_tasks() == before
