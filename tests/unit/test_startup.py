"""A gateway that starts before kcp is ready. The answers and their order are those of a real `kcp start`."""

import asyncio
import json
import ssl

import pytest

from proxy import server
from proxy.api import kcp
from proxy.client.backend import Backend, BackendError
from proxy.client.credentials import Credential
from proxy.http.tls import TlsFiles
from proxy.settings import Settings
from proxy.startup import InsufficientCredentialError, inspect_backend
from routing.apierrors import StatusError
from tests.support.clock import elapsed, on_virtual_time
from tests.support.pki import Issued
from vwgate.sandbox.processes import free_port

# One document that serves as the root cluster, the tenancy APIExport and its Secret.
ANY_OBJECT = {
    "metadata": {"annotations": {kcp.SHARD_ANNOTATION: "alpha"}},
    "spec": {"identity": {"secretRef": {"namespace": "kcp-system", "name": "tenancy"}}},
    "status": {"identityHash": "abc"},
    "data": {"key": "a2V5"},
}
ROOT_CLUSTER, REFUSED = kcp.cluster_path(kcp.ROOT), ConnectionRefusedError("connection refused")


class FixedCredential:
    def __init__(self, url):
        self.url = url

    async def current(self):
        return Credential(self.url, None)


class StartingKcp(Backend):
    """Until each of the given times, the paths with these prefixes fail with a code or an error."""

    def __init__(self, *phases, url="https://kcp"):
        super().__init__("kcp", FixedCredential(url))
        self.phases = phases

    async def call(self, _method, target, **_):
        await asyncio.sleep(0.1)
        failing = next((failing for until, failing in self.phases if elapsed() < until), {})
        failure = next((failure for prefix, failure in failing.items() if target.startswith(prefix)), None)
        if isinstance(failure, OSError):
            raise self.unreachable(failure) from failure
        if failure:
            raise BackendError(failure, "no")
        return json.dumps(ANY_OBJECT).encode()


@pytest.mark.parametrize(
    "phases",
    [
        pytest.param(
            [(4, {"/": REFUSED}), (7, {"/readyz": 500, "/": 404}), (16, {"/readyz": 500, ROOT_CLUSTER: 404})],
            id="kcp-start",
        ),
        pytest.param([(20, {"/readyz": 500, "/": 403})], id="refuses-at-first"),
        pytest.param([(0.25, {"/readyz": 500, "/": 403})], id="ready-right-after-a-refusal"),
        pytest.param([(1000, {"/readyz": 500})], id="works-although-never-ready"),
    ],
)
@on_virtual_time
async def test_it_waits_until_kcp_can_answer(phases):
    assert (await inspect_backend(StartingKcp(*phases), holds=False)).shard == "alpha"
    assert elapsed() < 30


@pytest.mark.parametrize(
    ("failing", "error", "cause"),
    [
        pytest.param({"/": 401}, InsufficientCredentialError, "system:masters", id="bad-token"),
        pytest.param({"/clusters/*": 403}, InsufficientCredentialError, "system:masters", id="weak-credential"),
        pytest.param({ROOT_CLUSTER: 404}, InsufficientCredentialError, "not the root shard", id="another-shard"),
        pytest.param({"/": ssl.SSLError("unknown CA")}, StatusError, "unknown CA", id="tls"),
    ],
)
@on_virtual_time
async def test_a_mistake_ends_the_start_at_once(failing, error, cause):
    with pytest.raises(error, match=cause):
        await inspect_backend(StartingKcp((1000, failing)), holds=False)
    assert elapsed() < 1


@pytest.mark.parametrize(
    ("failing", "cause"), [({"/": REFUSED}, "connection refused"), ({"/readyz": 500, "/": 403}, "/readyz fails")]
)
@on_virtual_time
async def test_it_gives_up_with_the_cause(failing, cause):
    with pytest.raises(StatusError, match=f"https://kcp was not ready after 90 s .*{cause}"):
        await inspect_backend(StartingKcp((1000, failing)), holds=False)
    assert 90 < elapsed() < 100


async def test_a_signal_ends_the_wait(tmp_path):
    Issued("gateway").mount(tmp_path)
    settings = Settings(
        credentials=FixedCredential(f"http://127.0.0.1:{free_port()}"),
        tls=TlsFiles(cert=f"{tmp_path}/tls.crt", key=f"{tmp_path}/tls.key"),
        bind_address="127.0.0.1",
        secure_port=0,
    )
    stop, before = asyncio.Event(), asyncio.all_tasks()
    asyncio.get_running_loop().call_later(0.1, stop.set)
    async with asyncio.timeout(30):
        await server.serve(settings, stop)
    assert asyncio.all_tasks() == before
