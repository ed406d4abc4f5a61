"""Who a client certificate is, over real TLS, for each way to fill the two CA flags from a cert-manager PKI."""

import asyncio
import ssl
from contextlib import suppress
from types import SimpleNamespace

import pytest
from multidict import CIMultiDict
from structlog.testing import capture_logs

from authz.authentication import Authenticator, FrontProxy
from authz.authorities import AmbiguousAuthorityError
from authz.users import User
from proxy.http.tls import ServingTls, TlsFiles
from routing.apierrors import StatusError
from tests.support.pki import Issued

ROOT = Issued("root", is_ca=True)
CLIENTS, PROXIES = ROOT.authority("clients"), ROOT.authority("proxies")
RENEWED = Issued("proxies", ROOT, is_ca=True, key=PROXIES.key)
# Under a company's own root, kcp's root is not self-signed, and so it is in the tls.crt of each CA.
MIDDLE = ROOT.authority("kcp")
DEEP_CLIENTS, DEEP_PROXIES = MIDDLE.authority("deep-clients"), MIDDLE.authority("deep-proxies")
NAMES, ANY = ("front",), ()
AS_ADMIN = {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}


@pytest.fixture
def serving(tmp_path):
    def start(client_ca, proxy_ca, names):
        own = ROOT.issue("gateway").mount(tmp_path / "own")
        files = TlsFiles(
            cert=f"{own}/tls.crt",
            key=f"{own}/tls.key",
            client_ca=client_ca and f"{client_ca.mount(tmp_path / 'client-ca')}/tls.crt",
            requestheader_ca=proxy_ca and f"{proxy_ca.mount(tmp_path / 'proxy-ca')}/tls.crt",
        )
        return ServingTls(files, has_allowed_names=bool(names))

    return start


@pytest.fixture
def connect(tmp_path):
    def handshake(tls, issued):
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = issued.client_context(tmp_path / "caller", tmp_path / "own/ca.crt")
        client = context.wrap_bio(back, there, server_hostname="localhost")
        server = tls.context.wrap_bio(there, back, server_side=True)
        for side in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return SimpleNamespace(get_extra_info={"ssl_object": server}.get)

    return handshake


class Tokens:
    async def user(self, token):
        return User(token, groups=("system:masters", "team"))


async def identify(peer, headers, names=NAMES, drop=()):
    return await Authenticator(Tokens(), FrontProxy(names), drop_groups=drop).user(CIMultiDict(headers), peer)


@pytest.mark.parametrize(
    ("client_ca", "proxy_ca", "names", "caller", "headers", "user"),
    [
        pytest.param(CLIENTS, PROXIES, NAMES, PROXIES.issue("front"), AS_ADMIN, "admin", id="front-proxy"),
        pytest.param(CLIENTS, PROXIES, ANY, PROXIES.issue(""), AS_ADMIN, "admin", id="nameless-front-proxy"),
        pytest.param(CLIENTS, PROXIES, ANY, CLIENTS.issue("pat"), AS_ADMIN, "pat", id="tenant"),
        pytest.param(CLIENTS, PROXIES, NAMES, CLIENTS.issue("front"), AS_ADMIN, "front", id="tenant-with-its-name"),
        pytest.param(CLIENTS, ROOT, ANY, CLIENTS.issue("pat"), AS_ADMIN, "pat", id="tenant-under-shared-root"),
        pytest.param(CLIENTS, CLIENTS, NAMES, CLIENTS.issue("pat"), {}, "pat", id="same-ca-tenant"),
        pytest.param(CLIENTS, CLIENTS, NAMES, CLIENTS.issue("front"), AS_ADMIN, "admin", id="same-ca-front-proxy"),
        pytest.param(DEEP_CLIENTS, DEEP_PROXIES, ANY, DEEP_PROXIES.issue(""), AS_ADMIN, "admin", id="ca-with-chain"),
        pytest.param(DEEP_CLIENTS, DEEP_PROXIES, ANY, MIDDLE.issue("pat"), AS_ADMIN, "pat", id="tenant-from-chain"),
        pytest.param(None, PROXIES, NAMES, PROXIES.issue("front"), {"Authorization": "Bearer t"}, "t", id="token"),
    ],
)
async def test_accepted(serving, connect, client_ca, proxy_ca, names, caller, headers, user):
    tls = serving(client_ca, proxy_ca, names)
    assert (await identify(tls.peer(connect(tls, caller)), headers, names)).name == user


@pytest.mark.parametrize(
    ("client_ca", "proxy_ca", "names", "caller", "headers", "cause"),
    [
        pytest.param(None, ROOT, ANY, CLIENTS.issue("pat"), AS_ADMIN, "a CA below", id="tenant-under-shared-root"),
        pytest.param(None, ROOT, NAMES, CLIENTS.issue("front"), AS_ADMIN, "a CA below", id="and-with-its-name"),
        pytest.param(ROOT, ROOT, NAMES, PROXIES.issue("front"), AS_ADMIN, "not ca.crt", id="root-in-both-flags"),
        pytest.param(ROOT, ROOT, NAMES, PROXIES.issue("front"), {}, "not ca.crt", id="and-an-anonymous-caller"),
        pytest.param(None, DEEP_PROXIES, ANY, DEEP_CLIENTS.issue("pat"), AS_ADMIN, "neither", id="sibling-ca"),
        pytest.param(None, DEEP_PROXIES, ANY, MIDDLE.issue("pat"), AS_ADMIN, "neither", id="parent-ca"),
        pytest.param(CLIENTS, CLIENTS, NAMES, CLIENTS.issue("pat"), AS_ADMIN, "pat.* is not in", id="same-ca-tenant"),
        pytest.param(CLIENTS, CLIENTS, NAMES, CLIENTS.issue("front"), {}, "named no user", id="same-ca-anonymous"),
        pytest.param(CLIENTS, PROXIES, NAMES, PROXIES.issue(""), AS_ADMIN, "no common name", id="nameless-front-proxy"),
        pytest.param(CLIENTS, PROXIES, NAMES, PROXIES.issue("other"), {}, "other.* is not in", id="another-name"),
        pytest.param(CLIENTS, None, ANY, CLIENTS.issue(""), {}, "no common name", id="nameless-client"),
        pytest.param(None, None, ANY, CLIENTS.issue("pat"), {}, "--client-ca-file", id="no-client-ca"),
        pytest.param(None, None, ANY, PROXIES.issue("front"), AS_ADMIN, "--requestheader-client-ca", id="no-proxy-ca"),
    ],
)
async def test_refused_with_the_cause(serving, connect, client_ca, proxy_ca, names, caller, headers, cause):
    tls = serving(client_ca, proxy_ca, names)
    with pytest.raises(StatusError, match=cause) as refusal:
        await identify(tls.peer(connect(tls, caller)), headers, names)
    assert refusal.value.code == 401


@pytest.mark.parametrize(
    ("client_ca", "proxy_ca", "names", "warning"),
    [
        pytest.param(CLIENTS, PROXIES, NAMES, None, id="apart"),
        pytest.param(CLIENTS, None, ANY, None, id="no-front-proxy"),
        pytest.param(CLIENTS, PROXIES, ANY, "every certificate from the CA", id="no-allowed-names"),
        pytest.param(ROOT, ROOT, NAMES, "have the same CA", id="same-ca"),
        pytest.param(CLIENTS, ROOT, NAMES, "--requestheader-client-ca-file has a root", id="root-for-the-front-proxy"),
        pytest.param(ROOT, PROXIES, NAMES, "--client-ca-file has a root", id="root-for-clients"),
        pytest.param(
            ROOT.issue("pat"), None, ANY, "--client-ca-file has a certificate that is not", id="a-clients-own"
        ),
        pytest.param(None, PROXIES.issue("front"), NAMES, "is not a CA", id="the-front-proxys-own"),
    ],
)
def test_warnings_at_start(serving, client_ca, proxy_ca, names, warning):
    with capture_logs() as logs:
        serving(client_ca, proxy_ca, names)
    assert [warning in line["event"] for line in logs] == ([True] if warning else [])


@pytest.mark.parametrize("client_ca", [PROXIES, RENEWED], ids=["same", "renewed"])
def test_one_ca_for_both_and_no_allowed_names_is_refused_at_start(serving, client_ca):
    with pytest.raises(AmbiguousAuthorityError, match="any client could name any user"):
        serving(client_ca, PROXIES, ANY)


@pytest.mark.parametrize(
    ("successor", "logged"),
    [pytest.param(CLIENTS, "old ones stay", id="the-client-ca"), pytest.param(RENEWED, "reloaded", id="renewed")],
)
async def test_open_connections_keep_their_roles_after_a_reload(serving, connect, tmp_path, successor, logged):
    tls = serving(CLIENTS, PROXIES, ANY)
    connections = [connect(tls, caller) for caller in (CLIENTS.issue("pat"), PROXIES.issue("front"))]
    successor.mount(tmp_path / "proxy-ca")
    with capture_logs() as logs:
        async with asyncio.TaskGroup() as tasks, asyncio.timeout(20):
            reloading = tasks.create_task(tls.run())
            while logged not in str(logs):
                await asyncio.sleep(0.05)
            reloading.cancel()
    assert [(await identify(tls.peer(one), AS_ADMIN, ANY)).name for one in connections] == ["pat", "admin"]


@pytest.mark.parametrize(
    ("drop", "kept"),
    [
        pytest.param((), {"system:masters", "team"}, id="none"),
        pytest.param(("system:masters",), {"team"}, id="by-name"),
        pytest.param(("system:*",), {"team"}, id="by-prefix"),
        pytest.param(("system:", "te*m"), {"system:masters", "team"}, id="only-a-last-star-is-special"),
    ],
)
async def test_groups_are_dropped_from_certificates_and_tokens(serving, connect, drop, kept):
    tls = serving(CLIENTS, None, ANY)
    peer = tls.peer(connect(tls, CLIENTS.issue("pat", "system:masters", "team")))
    for user in (await identify(peer, {}, drop=drop), await identify(None, {"Authorization": "Bearer t"}, drop=drop)):
        assert set(user.groups) == {*kept, "system:authenticated"}
