"""Real plugins and real TLS: signing in, renewing, and what a controller's handlers get of it."""

import asyncio
import json
import os
import pty
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import pytest
import uvloop
from kubernetes_asyncio.client import ApiClient, ApiException

from proxy.client.backend import Backend, BackendError
from routing.apierrors import StatusError
from tests.support.kcp import entry, listed
from tests.support.kubeconfig_cases import PAIR, TOKEN, config, oidc
from tests.support.recorder import (
    CA,
    CA_PEM,
    PLUGIN,
    PROXY_VARIABLES,
    Proxy,
    Recorder,
    Seen,
    Tunnel,
    encoded,
    exec_credential,
    exec_user,
    id_token,
    key_pair,
    serving,
    write_files,
)
from vwgate import Connection, Controller, UserError, Workspace
from vwgate.kit import lent_credential
from vwgate.kit.api_client import open_api
from vwgate.kit.subprocess_handler import run_command
from vwgate.kubeconfig import Context, KubeconfigCredentialSource, exec_plugin, source
from vwgate.sandbox.binaries import find_binary

FIRST, SECOND = Seen("Bearer first"), Seen("Bearer second")
WAITS = f"""#!/bin/sh
cd "${{0%/*}}"
echo "Enter the code WDJB-MJHT" >&2
echo >> runs
for _ in $(seq 600); do [ -e signed-in ] && break; sleep 0.05; done
echo '{exec_credential(token="first")}'
"""


class Client:
    """A kubeconfig for the recorder, and a clock that the test can put forward."""

    def __init__(self, server, folder):
        self.server, self.folder, self.ahead = server, folder, 0
        self.connection = Connection(kubeconfig=folder / "config")
        self.write(plugin=PLUGIN)

    def write(self, **files):
        write_files(self.folder, files)

    def configure(self, user, **cluster):
        self.write(config=json.dumps(config(user, {"server": self.server.url} | cluster)))
        return KubeconfigCredentialSource(self.connection)

    def answer(self, *, lasts=None, name=None, **status):
        if name:
            status["clientCertificateData"], status["clientKeyData"] = key_pair(name)
        if lasts:
            status["expirationTimestamp"] = datetime.fromtimestamp(time.time() + lasts, UTC).isoformat()
        self.write(answer=exec_credential(**status))

    @property
    def runs(self):
        return len((self.folder / "runs").read_text()) if (self.folder / "runs").exists() else 0

    async def probe(self, credentials):
        with closing(Backend("kcp", credentials)) as backend:
            await backend.call("GET", "/probe")
        return self.server.probes()[-1]


@pytest.fixture
def client(tmp_path, monkeypatch):
    for name in PROXY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(source, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(source, "_REFUSED_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    with serving(Recorder()) as server:
        made, now = Client(server, tmp_path), time.time
        monkeypatch.setattr(time, "time", lambda: now() + made.ahead)
        yield made
        made.write(**{"signed-in": ""})  # ends a plugin that still waits


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def ask(api, path="/probe"):
    await api.call_api(path, "GET", auth_settings=["BearerToken"])


async def test_a_person_sees_the_code_and_signs_in_once_although_the_first_request_is_cancelled(client, capfd):
    client.write(plugin=WAITS)
    credentials = client.configure(exec_user())
    async with asyncio.TaskGroup() as tasks:
        impatient = tasks.create_task(client.probe(credentials))
        await until(lambda: client.runs)
        assert "WDJB-MJHT" in capfd.readouterr().err
        patient = tasks.create_task(client.probe(credentials))
        elsewhere = tasks.create_task(KubeconfigCredentialSource(client.connection, f"{client.server.url}/b").current())
        impatient.cancel()
        await asyncio.wait([impatient])
        client.write(**{"signed-in": ""})
    assert (patient.result(), elsewhere.result().authorization, client.runs) == (FIRST, "Bearer first", 1)


async def test_a_controller_can_be_stopped_during_the_sign_in(client):
    client.write(plugin=WAITS)
    client.configure(exec_user())
    controller, stop = Controller(client.connection), asyncio.Event()
    controller.terminator("root:archive")(ask)
    async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
        tasks.create_task(controller.serve(stop))
        await until(lambda: client.runs)
        stop.set()
    assert client.server.requests == []


async def test_a_plugin_that_never_ends_is_ended(client, monkeypatch):
    monkeypatch.setattr(exec_plugin, "_SIGN_IN_SECONDS", 0.1)
    client.write(plugin=WAITS)
    with pytest.raises(UserError, match=r"plugin gave no credential in 0\.1 s"):
        await client.configure(exec_user()).current()


@pytest.mark.parametrize(
    ("mode", "seen"), [("IfAvailable", "typed true"), ("Always", "typed true"), ("Never", "false")]
)
async def test_a_plugin_gets_the_terminal_if_it_wants_it(client, mode, seen):
    told = "$(echo $KUBERNETES_EXEC_INFO | grep -oE 'true|false')"
    client.write(plugin=f"#!/bin/sh\nread word\nprintf '{exec_credential(token='%s')}' \"$word {told}\"\n")
    credentials = client.configure(exec_user(interactiveMode=mode))
    keyboard, terminal, own = *pty.openpty(), os.dup(0)
    try:
        os.dup2(terminal, 0)
        os.write(keyboard, b"typed\n")
        assert await client.probe(credentials) == Seen(f"Bearer {seen}")
    finally:
        os.dup2(own, 0)
        for descriptor in (keyboard, terminal, own):
            os.close(descriptor)


@pytest.mark.parametrize(
    ("first", "second", "seen"),
    [
        pytest.param({"token": "first"}, {"token": "second"}, [FIRST, SECOND], id="token"),
        pytest.param({"name": "pat"}, {"name": "sam"}, [Seen(client="pat"), Seen(client="sam")], id="certificate"),
        pytest.param({"token": "first"}, {"name": "sam"}, [FIRST, Seen(client="sam")], id="token-then-certificate"),
    ],
)
async def test_a_controller_and_a_running_handler_both_get_the_renewed_credential(client, first, second, seen):
    client.answer(lasts=3600, **first)
    credentials = client.configure(exec_user())
    with closing(Backend("kcp", credentials)) as backend:
        async with open_api(credentials, client.server.url) as api:
            client.answer(lasts=7200, **second)
            for client.ahead, expected in ((0, seen[0]), (3000, seen[0]), (3595, seen[1])):
                await ask(api)
                await backend.call("GET", "/probe")
                assert client.server.probes() == [expected] * 2
    assert client.runs == 2


async def test_a_plugin_that_answers_from_its_cache_is_not_asked_again_before_the_expiry(client):
    client.answer(lasts=3600, token="first")
    credentials = client.configure(exec_user())
    for client.ahead in (0, 3591, 3592, 3593):
        assert await client.probe(credentials) == FIRST
    assert client.runs == 2


async def test_a_401_renews_it_whoever_gets_that(client):
    client.answer(token="first")
    credentials = client.configure(exec_user())
    async with open_api(credentials, client.server.url) as api:
        client.server.refuses = {FIRST, SECOND}
        client.answer(token="second")
        with pytest.raises(ApiException, match="401"):
            await ask(api)
        with pytest.raises(BackendError, match="401"):
            await client.probe(credentials)
        client.answer(token="third")
        await ask(api)
    assert client.server.probes() == [FIRST, SECOND, Seen("Bearer third")]


async def test_a_failed_renewal_is_an_outage_that_names_the_plugin(client):
    client.answer(lasts=3600, token="first")
    credentials = client.configure(exec_user())
    await credentials.current()
    (client.folder / "answer").unlink()
    client.ahead = 3591
    assert await client.probe(credentials) == FIRST
    client.ahead = 3601
    with pytest.raises(StatusError, match=r"expired: the exec plugin .* failed") as outage:
        await client.probe(credentials)
    assert outage.value.code == 503
    client.answer(token="second")
    client.ahead = 3700
    assert await client.probe(credentials) == SECOND


async def test_an_id_token_is_used_until_it_expires_and_again_when_kubectl_has_refreshed_it(client):
    """The issuer is trusted, so only the rule keeps the refresh token from being used up."""

    def user(token):
        return oidc(token, **{"idp-issuer-url": client.server.url, "idp-certificate-authority-data": encoded(CA_PEM)})

    credentials = client.configure(user(first := id_token(60)))
    before = (client.folder / "config").read_bytes()
    assert await client.probe(credentials) == Seen(f"Bearer {first}")
    client.ahead = 61
    with pytest.raises(StatusError, match=r"id-token.*run any kubectl command.*exec plugin"):
        await client.probe(credentials)
    with pytest.raises(UserError, match="exec plugin"):
        await KubeconfigCredentialSource(client.connection).current()
    assert (client.server.requests, (client.folder / "config").read_bytes()) == ([], before)
    client.configure(user(second := id_token(60)))
    assert await client.probe(credentials) == Seen(f"Bearer {second}")


async def test_a_token_file_is_followed_and_outlasts_being_half_written(client):
    client.write(token="first")
    credentials = client.configure({"tokenFile": "token"})
    for content, seen in (("first", FIRST), ("", FIRST), ("\ufeffsecond\r\n", SECOND)):
        client.write(token=content)
        assert await client.probe(credentials) == seen


async def test_a_change_of_current_context_does_not_move_a_running_program(client):
    credentials = client.configure({"token": "first"})
    one, other = (config({"token": t}, {"server": client.server.url}, n) for n, t in (("a", "first"), ("b", "second")))
    client.write(
        config=json.dumps(other | {kind: one[kind] + other[kind] for kind in ("contexts", "clusters", "users")})
    )
    assert await client.probe(credentials) == FIRST
    client.write(config=json.dumps(other))
    assert await client.probe(credentials) == SECOND


async def test_a_handler_may_make_a_second_client_from_the_configuration(client):
    credentials = client.configure(PAIR | TOKEN)
    async with open_api(credentials, client.server.url) as api:
        folder = Path(api.configuration.ssl_ca_cert).parent
        assert [path for path in folder.iterdir() if "PRIVATE KEY" in path.read_text()] == []
        async with ApiClient(api.configuration) as second:
            await ask(second)
    assert client.server.probes() == [Seen("Bearer secret", "pat")]
    assert not folder.exists()


async def test_a_handler_s_credential_follows_no_redirect_to_another_server(client):
    with serving(Recorder()) as other:
        client.server.moved_to = f"{other.url}/probe"
        async with open_api(client.configure(PAIR | TOKEN), client.server.url) as api:
            with pytest.raises(aiohttp.InvalidURL, match="reaches only"):
                await ask(api, "/moved")
    assert ([path for path, _ in client.server.requests], other.requests) == (["/moved"], [])


def workspace_at(server):
    return Workspace(cluster="a", path="root:a", object={}, server=f"{server.url}/clusters/a")


async def test_a_command_gets_its_controller_s_sign_in_and_each_renewal(client, monkeypatch):
    monkeypatch.setattr(lent_credential, "_RENEW_SECONDS", 0.01)
    client.answer(lasts=3600, token="first", name="pat")
    await client.configure(exec_user()).current()
    script = """"$0" get --raw /probe; echo "$KUBECONFIG" > asked-once
        until grep -q second "${KUBECONFIG%/*}/token"; do sleep 0.02; done; "$0" get --raw /probe"""
    command = ["sh", "-c", script, find_binary("kubectl")]
    async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
        tasks.create_task(run_command(command, client.connection, workspace_at(client.server)))
        await until(Path("asked-once").exists)
        client.answer(token="second", name="sam")
        client.ahead = 3600
    assert client.server.probes() == [Seen("Bearer first", "pat"), Seen("Bearer second", "sam")]
    assert client.runs == 2
    assert not Path(Path("asked-once").read_text().strip()).parent.exists()


async def test_a_command_gets_no_refresh_token_to_use_up(client):
    client.configure(oidc(token := id_token(3600)))
    await run_command(["sh", "-c", 'cat "${KUBECONFIG%/*}"/* > all'], client.connection, workspace_at(client.server))
    assert token in Path("all").read_text()
    assert "refresh-token" not in Path("all").read_text()


@pytest.mark.parametrize(
    ("scheme", "answer", "cause"),
    [
        pytest.param("http", b"HTTP/1.1 407 Who\r\n\r\n", "USER:PASSWORD", id="wants-a-login"),
        pytest.param("http", b"HTTP/1.1 403 No\r\n\r\n", "answered 403", id="forbidden"),
        pytest.param("http", b"HTTP/1.1 2", "no whole answer", id="hangs-up"),
        pytest.param("socks5", b"HTTP/1.1 400 What\r\n\r\n", "not SOCKS5", id="another-protocol"),
        pytest.param("socks5", b"\5\0\5\5\0\1", "SOCKS error 5", id="socks-refuses"),
    ],
)
async def test_a_proxy_s_fault_is_not_blamed_on_the_server(client, monkeypatch, scheme, answer, cause):
    with serving(Proxy()) as proxy:
        proxy.answer = answer
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://pat:secret@127.0.0.1:{proxy.port}")
        credentials = client.configure(TOKEN, server=f"https://kcp.invalid:{client.server.port}")
        with pytest.raises(StatusError, match=f"the proxy 127.0.0.1.*{cause}.*HTTPS_PROXY.*NO_PROXY") as error:
            await client.probe(credentials)
        async with open_api(credentials, credentials.context.server) as api:
            with pytest.raises(aiohttp.ClientConnectorError, match=cause):
                await ask(api)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_the_gateway_s_event_loop_can_use_a_proxy_too(client, scheme):
    with serving(Proxy(CA if scheme == "https" else None)) as proxy:
        cluster = {
            "proxy-url": f"{scheme}://127.0.0.1:{proxy.port}",
            "server": f"https://kcp.invalid:{client.server.port}",
        }
        credentials = client.configure(PAIR, **cluster)
        assert uvloop.run(client.probe(credentials)) == Seen(client="pat")
    assert proxy.tunnels == [Tunnel("kcp.invalid")]


def test_a_command_reads_its_kubeconfig_from_a_pipe_and_loads_no_kubernetes_asyncio(box):
    command = [sys.executable, "-X", "importtime", "-m", "vwgate", "status", "-o", "json", "--kubeconfig", "/dev/stdin"]
    document = Connection(kubeconfig=box.kubeconfig("admin")).load().document()
    done = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr[-500:]
    assert "vwgate.kubeconfig.source" in done.stderr
    assert "kubernetes_asyncio" not in done.stderr


async def test_a_controller_and_its_handler_work_through_one_sign_in_and_one_proxy(box, master, shard, client):
    name, found = entry(), []
    cluster = shard.terminating(name)
    own = Connection(kubeconfig=box.kubeconfig("shard-admin")).load()
    client.answer(token=own.user["token"])
    with serving(Proxy()) as proxy:
        context = Context(own.cluster | {"proxy-url": f"socks5://127.0.0.1:{proxy.port}"}, exec_user())
        client.write(config=json.dumps(context.document()))
        controller = Controller(client.connection)

        @controller.terminator(name)
        async def handle(workspace, api):
            before = len(proxy.tunnels)
            await ask(api, "/apis/core.kcp.io/v1alpha1/logicalclusters/cluster")
            found.append((workspace.cluster, before > 0, len(proxy.tunnels) - before))

        await controller.serve(once=True)
    assert (found, client.runs, listed(master, name)) == ([(cluster, True, 1)], 1, set())
