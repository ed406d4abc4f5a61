"""A printed command, once a real shell has read it."""

import os
import subprocess
from datetime import UTC, datetime

import jwt
import pytest

from vwgate.kubeconfig import Connection, Context
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.kubeconfig import expiry_warning, for_controller

SPY = 'vwgate() { printf \'%s\\0\' "$KUBECONFIG" "$@"; }; kubectl() { vwgate "$@"; }; '


def received(line, **variables):
    """KUBECONFIG, and then the arguments."""
    done = subprocess.run(["bash", "-c", SPY + line], capture_output=True, env={"PATH": os.defpath, **variables})
    return done.stdout.decode().split("\0")[:-1] if done.returncode == 0 else done.stderr.decode()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("a b", "c"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)


@pytest.mark.parametrize(
    ("variable", "flags", "expected"),
    [
        pytest.param("", {}, [""], id="default"),
        pytest.param("a b", {}, ["", "--kubeconfig={}/a b"], id="variable"),
        pytest.param("a b:absent:c", {}, ["{0}/a b:{0}/c"], id="merged"),
        pytest.param(
            "a b", {"kubeconfig": "~/c", "context": "$x"}, ["", "--kubeconfig={}/c", "--context=$x"], id="flags"
        ),
        pytest.param(
            "",
            {"server": "https://g", "certificate_authority": "c"},
            ["", "--certificate-authority={}/c", "--server=https://g"],
            id="server",
        ),
    ],
)
def test_it_has_the_connection_of_the_command_that_printed_it(tmp_path, monkeypatch, variable, flags, expected):
    monkeypatch.setenv("KUBECONFIG", variable)
    assert received(CommandLines(Connection(**flags), "").vwgate()) == [word.format(tmp_path) for word in expected]


def test_kubectl_keeps_the_tls_server_name():
    line = CommandLines(Connection(), "https://10.0.0.1", "kcp.internal").kubectl("c1")
    assert received(line) == ["", "--server=https://10.0.0.1/clusters/c1", "--tls-server-name=kcp.internal"]


def test_a_token_is_neither_shown_nor_replaced_by_the_kubeconfig_s_user():
    line = CommandLines(Connection(token="secret"), "").vwgate()
    assert "secret" not in line
    assert received(line, TOKEN="a b") == ["", "--token=a b"]
    assert "TOKEN: set it" in received(line)


@pytest.mark.parametrize("word", ["a\tb\n", "\x1b[2J'\\n$(x)", "case\u00a07\u202e", "`x` é"])
def test_any_word_arrives_as_it_was_and_prints_as_text(word):
    line = CommandLines(Connection(), "").vwgate(word)
    assert line.isprintable()
    assert received(line) == ["", word]


EXPIRING = jwt.encode({"exp": datetime(2030, 1, 2, tzinfo=UTC)}, "k" * 32)
PLUGIN = {"exec": {"command": "login"}}


@pytest.mark.parametrize(
    ("user", "token_file", "printed", "warned"),
    [
        pytest.param({"token": "static"}, None, {"token": "static"}, False, id="static"),
        pytest.param({"token": EXPIRING}, None, {"token": EXPIRING}, True, id="expires"),
        pytest.param({"token": EXPIRING}, "/run/token", {"tokenFile": "/run/token"}, False, id="flag"),
        pytest.param({"token": EXPIRING, "tokenFile": "/t"}, None, {"tokenFile": "/t"}, False, id="file"),
        pytest.param(PLUGIN, None, PLUGIN, False, id="plugin"),
    ],
)
def test_a_controller_s_kubeconfig_names_what_stays_current(user, token_file, printed, warned):
    context = for_controller(Context({"server": "https://g"}, user), "https://g/services", token_file)
    assert (context.user, "2030-01-02T00:00:00Z" in expiry_warning(context)) == (printed, warned)
