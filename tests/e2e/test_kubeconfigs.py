"""Each kubeconfig goes to real kubectl, to vwgate's own client and to a handler's `api`. A server notes who came."""

import json
import os
import re
import subprocess
from contextlib import ExitStack, closing

import pytest

from proxy.client.backend import Backend
from routing.apierrors import StatusError
from tests.support import kubeconfig_cases as cases
from tests.support.recorder import CA, OTHER_CA, PROXY_VARIABLES, Proxy, Recorder, serving, write_files
from vwgate.errors import UserError
from vwgate.kit.api_client import open_api
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource
from vwgate.sandbox.binaries import find_binary


class Trial:
    """One case, set up in a folder that is also the home of both clients."""

    def __init__(self, case, servers, folder, monkeypatch):
        self.servers, self.folder, self.program = servers, folder, find_binary("kubectl")
        words = {name: server.port for name, server in servers.items()} | {"folder": folder, "path": os.environ["PATH"]}

        def filled(value):
            return value if isinstance(value, bytes) else re.sub(r"@([a-z-]+)@", lambda m: str(words[m[1]]), value)

        write_files(folder, {name: filled(content) for name, content in (cases.FILES | case.files).items()})
        write_files(folder, {"config": filled(case.kubeconfig).encode(case.encoding)})
        for name in (*PROXY_VARIABLES, "KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
            monkeypatch.delenv(name, raising=False)
        for name, value in ({"HOME": "@folder@"} | case.env).items():
            monkeypatch.setenv(name, filled(value))
        self.flags = {name: filled(value) for name, value in case.flags.items()}
        self.observed()

    def observed(self):
        """Since the last call: who reached the server, through which tunnels, and what the plugin was asked."""
        probes = self.servers["port"].probes() + self.servers["plain"].probes()
        tunnels, asked = set(), self.folder / "asked"
        for proxy in (self.servers["proxy"], self.servers["tls-proxy"]):
            tunnels.update(proxy.tunnels)
            proxy.tunnels.clear()
        request = json.loads(asked.read_text()) if asked.exists() else None
        asked.unlink(missing_ok=True)
        return probes, tunnels, request

    def kubectl(self):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.flags.items()]
        command = [self.program, *flags, "get", "--raw", "/probe"]
        return subprocess.run(command, input="", capture_output=True, text=True, timeout=60)

    async def vwgate(self):
        credentials = KubeconfigCredentialSource(Connection(**self.flags))
        with closing(Backend("kcp", credentials)) as backend:
            await backend.call("GET", "/probe")
        return credentials

    async def check_refusal(self, field, way_out):
        self.observed()
        with pytest.raises((UserError, StatusError)) as refusal:
            await self.vwgate()
        message = str(refusal.value).replace(str(self.folder), "")
        assert field in message
        assert way_out in message
        assert not re.search(r"secret|try again|_ssl\.c", message)
        assert self.observed()[0] == []


@pytest.fixture(scope="module")
def servers():
    made = {
        "port": Recorder(),
        "plain": Recorder(None),
        "other": Recorder(OTHER_CA),
        "proxy": Proxy(),
        "tls-proxy": Proxy(CA),
    }
    with ExitStack() as stack:
        yield {name: stack.enter_context(serving(server)) for name, server in made.items()}


@pytest.fixture
def trial(case, servers, tmp_path, monkeypatch):
    yield Trial(case, servers, tmp_path, monkeypatch)
    assert servers["other"].requests == []  # nobody's CA signed it


def each(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


@each(cases.AGREED)
async def test_the_server_sees_the_same_from_both(case, trial):
    expected = [case.expected], {case.tunnel} - {None}
    done = trial.kubectl()
    assert done.returncode == 0, done.stderr
    from_kubectl = trial.observed()
    assert from_kubectl[:2] == expected

    credentials = await trial.vwgate()
    assert trial.observed() == from_kubectl

    async with open_api(credentials, credentials.context.server) as api:
        await api.call_api("/probe", "GET", auth_settings=["BearerToken"])
    assert trial.observed() == (*expected, None)


@each(cases.REFUSED_BY_BOTH)
async def test_both_refuse_and_vwgate_names_the_field_and_the_way_out(case, trial):
    assert (trial.kubectl().returncode, trial.observed()[0]) == (1, [])
    await trial.check_refusal(*case.expected)


@each(cases.REFUSED_ON_PURPOSE)
async def test_only_vwgate_refuses(case, trial):
    done = trial.kubectl()
    assert len(trial.observed()[0]) == 1, done.stderr
    await trial.check_refusal(*case.expected)


@each(cases.ACCEPTED_ON_PURPOSE)
async def test_only_kubectl_refuses(case, trial):
    assert (trial.kubectl().returncode, trial.observed()[0]) == (1, [])
    await trial.vwgate()
    assert trial.observed()[0] == [case.expected]
