"""Which servers get the credential, on the way to the gateway. All are real TLS servers, on loopback."""

import asyncio
import json
import ssl
from contextlib import AsyncExitStack, closing

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from structlog.testing import capture_logs

from proxy.api import kcp
from proxy.client.backend import Backend
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING, Audience
from vwgate.kit.gateway_url import await_gateway, find_gateway
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource
from vwgate.locator import Served, locate, same_server
from vwgate.sandbox.processes import free_port

OURS, THEIRS = trustme.CA(), trustme.CA()
TENANT_S = Audience(TERMINATING, "root:tenant:mine")
LIFECYCLE = "/services/terminatingworkspaces/"


class Server:
    """The gateway answers the paths under `mapped`. Of the others, all but those in `documents` are refused."""

    def __init__(self, mapped):
        self.mapped, self.code, self.documents, self.tokens, self.url = mapped, 200, {}, set(), ""

    async def handle(self, request):
        self.tokens.add(request.headers.get("Authorization"))
        if self.mapped and request.path.startswith(self.mapped):
            return web.Response(status=self.code, headers={"Server": "vwgate"} if self.code != 502 else {})
        found = self.documents.get(request.path)
        return web.json_response(found or {}, status=200 if found else 403)

    def publish(self, url, base_url=None):
        shard = {"spec": {"baseURL": base_url or self.url, "virtualWorkspaceURL": url}}
        self.documents[kcp.SHARDS] = {"metadata": {}, "items": [shard]}

    def publish_in_type(self, url, cluster="root", name="universal"):
        status = {"virtualWorkspaces": [{"url": f"{url}/shards/east{LIFECYCLE}{cluster}:{name}"}]}
        self.documents[kcp.tenancy_path(cluster, "workspacetypes", name)] = {"status": status}


@pytest.fixture
async def serve():
    async def start(mapped=None, authority=OURS, name="127.0.0.1", port=0):
        server, tls = Server(mapped), authority and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if authority:
            authority.issue_cert(name).configure_cert(tls)
        listener = RawTestServer(server.handle, port=port)
        await listener.start_server(ssl=tls)
        stack.push_async_callback(listener.close)
        server.url = str(listener.make_url(""))
        return server

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
def connect(tmp_path):
    OURS.cert_pem.write_to_path(tmp_path / "ca.crt")

    def connection(url, cluster=None, **flags):
        cluster = {"server": url} | ({"certificate-authority": "ca.crt"} if cluster is None else cluster)
        document = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"token": "secret"}}],
        }
        (tmp_path / "config").write_text(json.dumps(document))
        return Connection(kubeconfig=tmp_path / "config", **flags)

    return connection


async def located(connection, **options):
    url = connection.load().server
    with closing(Backend(url, KubeconfigCredentialSource(connection))) as home:
        location = await locate(home, url, [TENANT_S], **options)
        location.backend.close()
    return location


BY_NAME = {"certificate-authority": "ca.crt", "tls-server-name": "kcp.internal"}


@pytest.mark.parametrize(
    ("cluster", "gateway", "cause"),
    [
        pytest.param(None, {}, "", id="the-same-ca"),
        pytest.param(None, {"authority": THEIRS}, "not trusted", id="another-ca-that-the-system-trusts"),
        pytest.param(None, {"name": "other.example"}, "not trusted", id="another-host-s-certificate"),
        pytest.param(None, {"authority": None}, "no https URL", id="plain-http"),
        pytest.param({}, {}, "no CA of its own", id="system-cas"),
        pytest.param({"insecure-skip-tls-verify": True}, {}, "no CA of its own", id="insecure"),
        pytest.param(BY_NAME, {}, "", id="tls-server-name-is-for-kcp-alone"),
        pytest.param(BY_NAME, {"name": "kcp.internal"}, "not trusted", id="tls-server-name-vouches-for-no-other"),
    ],
)
async def test_only_the_kubeconfig_s_own_ca_vouches(serve, connect, tmp_path, monkeypatch, cluster, gateway, cause):
    (tmp_path / "system.crt").write_bytes(OURS.cert_pem.bytes() + THEIRS.cert_pem.bytes())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.crt"))
    home = await serve(name=(cluster or {}).get("tls-server-name", "127.0.0.1"))
    published = await serve("/", **gateway)
    home.publish(published.url)
    location = await located(connect(home.url, cluster))
    assert (location.url, published.tokens) == ((home.url, set()) if cause else (published.url, {"Bearer secret"}))
    assert cause in location.caveat
    assert ("held workspaces cannot be seen" in location.caveat and "--server" in location.caveat) is bool(cause)


async def test_a_ca_from_the_flag_vouches_too(serve, connect, tmp_path):
    home, published = await serve(), await serve("/", THEIRS)
    home.publish(published.url)
    (tmp_path / "both.crt").write_bytes(OURS.cert_pem.bytes() + THEIRS.cert_pem.bytes())
    connection = connect(home.url, {"insecure-skip-tls-verify": True}, certificate_authority=tmp_path / "both.crt")
    assert (await located(connection)).url == published.url


async def test_a_tenant_s_type_counts_only_if_root_cannot_be_read_and_the_ca_vouches(serve, connect):
    home, gateway, signed, unsigned = await serve(), await serve("/"), await serve("/"), await serve("/", THEIRS)
    connection = connect(home.url)
    assert "may not read" in (await located(connection)).caveat
    home.publish_in_type(unsigned.url, "root:tenant", "mine")
    assert ((await located(connection)).url, unsigned.tokens) == (home.url, set())
    home.publish_in_type(signed.url, "root:tenant", "mine")
    assert (await located(connection)).url == signed.url
    signed.tokens.clear()
    home.publish_in_type(gateway.url)
    assert ((await located(connection)).url, signed.tokens) == (gateway.url, set())


@pytest.mark.parametrize(
    "form",
    ["https://me@{}", "https://{}/a\r\nX: y", "https://{}?a", "https://{}9999", "https://..{}", "https://[{}", "{}"],
)
async def test_a_malformed_url_is_named_and_not_visited(serve, connect, form):
    home, published = await serve(), await serve("/")
    home.publish_in_type(form.format(published.url.removeprefix("https://")))
    assert "no https URL" in (await located(connect(home.url))).caveat
    assert not published.tokens


@pytest.mark.parametrize(
    ("mapped", "code", "served", "advice"),
    [
        pytest.param("/", 403, Served.EVERYTHING, "", id="a-refusal-still-shows-the-gateway"),
        pytest.param("/", 401, Served.NOTHING, "does not accept this credential", id="credential"),
        pytest.param(LIFECYCLE, 200, Served.LIFECYCLE, "", id="behind-a-front-proxy"),
        pytest.param(LIFECYCLE, 502, Served.NOTHING, "start the gateway", id="down-behind-a-front-proxy"),
        pytest.param(None, 200, Served.NOTHING, "publishes no gateway", id="kcp-s-own-virtual-workspaces"),
    ],
)
async def test_what_answers_at_the_published_url(serve, connect, mapped, code, served, advice):
    home, published = await serve(), await serve(mapped)
    published.code = code
    home.publish(published.url)
    location = await located(connect(home.url))
    assert (location.served, bool(location.advice), advice in location.advice) == (served, bool(advice), True)


async def test_a_shard_s_own_address_is_not_taken_for_a_gateway_that_is_down(serve, connect):
    home, inside = await serve(), f"https://127.0.0.1:{free_port()}"
    home.publish(inside, base_url=inside)
    with capture_logs() as logs:
        assert await find_gateway(connect(home.url), []) == (home.url, "")
    assert "held workspaces cannot be seen" in logs[0]["event"]


async def test_a_front_proxy_that_leads_to_the_gateway_is_enough(serve, connect):
    home, gateway = await serve(LIFECYCLE), await serve("/")
    home.publish(gateway.url)
    connection = connect(home.url)
    assert ((await located(connection)).url, gateway.tokens) == (home.url, set())
    assert (await located(connection, direct=True)).url == gateway.url
    gateway.code = 401
    location = await located(connection, direct=True)
    assert (location.url, location.caveat) == (home.url, "")


async def test_a_controller_waits_for_a_published_gateway_unless_it_was_given_an_endpoint(serve, connect):
    home, port = await serve(), free_port()
    home.publish(f"https://127.0.0.1:{port}")
    with capture_logs() as logs:
        assert await find_gateway(connect(home.url + TENANT_S.prefix), []) == (home.url, "")
        with pytest.raises(StatusError, match="start the gateway"):
            await find_gateway(connect(home.url), [])
        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            waiting = tasks.create_task(await_gateway(connect(home.url), [], asyncio.Event()))
            while "trying again" not in logs[-1]["event"]:
                await asyncio.sleep(0.01)
            gateway = await serve("/", port=port)
    assert waiting.result() == (gateway.url, "")


def test_the_default_port_makes_no_other_server():
    assert same_server("https://KCP.example:443/", "https://kcp.example")
    assert not same_server("https://kcp.example:4430", "https://kcp.example")
