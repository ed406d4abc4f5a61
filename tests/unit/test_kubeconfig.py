import json
import os
import sys

import pytest
import trustme
import yaml

from vwgate.endpoint import ServerURL, split_server
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection, Context, KubeconfigCredentialSource


def config(name="a", user=None, **cluster):
    return {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.example/", **cluster}}],
        "users": [{"name": name, "user": user or {"token": "secret"}}],
    }


async def credential(**flags):
    return await KubeconfigCredentialSource(Connection(**flags)).current()


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(yaml.safe_dump(config()).encode(), id="plain"),
        pytest.param(yaml.safe_dump(config()).replace("\n", "\r\n").encode("utf-8-sig"), id="crlf-and-bom"),
        pytest.param(yaml.safe_dump(config()).encode("utf-16"), id="utf-16"),
        pytest.param(json.dumps(config(), indent="\t").encode(), id="json-with-tabs"),
        pytest.param(yaml.safe_dump(config(**{"certificate-authority-data": ""})).encode(), id="empty-field"),
    ],
)
async def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "config").write_bytes(data)
    found = await credential(kubeconfig=tmp_path / "config")
    assert (found.url, found.authorization) == ("https://a.example", "Bearer secret")


async def test_several_files_merge_as_in_kubectl(tmp_path, monkeypatch):
    first, second = config("a", **{"certificate-authority": "ca.crt"}), config("b")
    second["users"] = [{"name": "a", "user": {"tokenFile": "token"}}]
    del first["users"]
    for folder, document in (("one", first), ("two", second), ("empty", None)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config").write_text(yaml.safe_dump(document) if document else "")
    trustme.CA().cert_pem.write_to_path(tmp_path / "one/ca.crt")
    (tmp_path / "two/token").write_bytes(b"from-file\r\n")
    monkeypatch.setenv(
        "KUBECONFIG", os.pathsep.join(f"{tmp_path}/{n}/config" for n in ("missing", "empty", "one", "two"))
    )
    found = await credential()
    assert (found.url, found.authorization, found.own_ca) == ("https://a.example", "Bearer from-file", True)


async def test_an_exec_plugin_is_found_beside_its_kubeconfig(tmp_path):
    api = "client.authentication.k8s.io/v1"
    answer = json.dumps({"apiVersion": api, "kind": "ExecCredential", "status": {"token": "from-plugin"}})
    (tmp_path / "plugin").write_text(f"#!{sys.executable}\nprint({answer!r})\n")
    (tmp_path / "plugin").chmod(0o755)
    (tmp_path / "config").write_text(json.dumps(config(user={"exec": {"apiVersion": api, "command": "./plugin"}})))
    assert (await credential(kubeconfig=tmp_path / "config")).authorization == "Bearer from-plugin"


async def test_flags_win(tmp_path):
    (tmp_path / "config").write_text(json.dumps(config()))
    found = await credential(kubeconfig=tmp_path / "config", server="b.example:1", token="flag")
    assert (found.url, found.authorization) == ("https://b.example:1", "Bearer flag")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("users:\n- user: {token: secret\n", "line 3"),
        ("", "is empty"),
        ("users:\n\t- name: a\n", "line 2; indent with spaces"),
        ("[1, 2]", "not a kubeconfig"),
        (json.dumps(config() | {"current-context": "z"}), 'no context "z"; it has: a'),
        (json.dumps(config() | {"current-context": ""}), "pass --context"),
        (json.dumps(config() | {"users": config()["users"] * 2}), "two users"),
        (json.dumps(config(server="ftp://x")), "https://HOST:PORT"),
        (json.dumps(config(**{"insecure-skip-tls-verify": "false"})), "without quotes"),
        (json.dumps(config(**{"certificate-authority": "absent.crt"})), "absent.crt"),
        (json.dumps(config(user={"token": "secret", "as-groups": ["g"]})), '"as"'),
        (json.dumps(config(user={"token": "secret", "as": "a\r\nImpersonate-Group: b"})), "cannot impersonate"),
        (json.dumps(config(user={"token": "secret", "as": "a", "as-groups": "g"})), "as-groups"),
    ],
)
async def test_bad_files_name_the_cause_and_no_token(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(UserError) as error:
        await credential(kubeconfig=tmp_path / "config")
    assert cause in str(error.value)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("url", "server"),
    [
        ("https://h", ServerURL("https://h", "")),
        ("https://h/base/clusters/root%3Aorg", ServerURL("https://h/base", "root:org")),
        ("https://h/shards/a/services/terminatingworkspaces/root:t/clusters/*", ServerURL("https://h/shards/a", "")),
    ],
)
def test_split_server(url, server):
    assert split_server(url) == server


async def test_a_pipe_is_read_once_and_kept():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:  # noqa: PTH123, ASYNC230
        pipe.write(json.dumps(config()))
        pipe.close()
        for _ in range(2):
            assert (await credential(kubeconfig=f"/dev/fd/{reading}")).authorization == "Bearer secret"


async def test_a_pod_s_service_account(tmp_path, monkeypatch):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("mounted")
    (tmp_path / "namespace").write_text("tools")
    monkeypatch.setattr("vwgate.kubeconfig.loader._SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("POD_NAMESPACE", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    found = await credential()
    assert (found.url, found.authorization, found.own_ca) == ("https://[::1]:6443", "Bearer mounted", True)
    assert Connection().load().namespace == "tools"


@pytest.mark.parametrize(
    ("ca", "server", "name"),
    [
        pytest.param(False, "https://a.example/clusters/root", "a.internal", id="the-same-host"),
        pytest.param(True, "https://b.example", None, id="another-host-under-its-own-ca"),
        pytest.param(False, "https://b.example", UserError, id="another-host-under-the-system-s-cas"),
        pytest.param(False, "https://a.example:1", UserError, id="another-port"),
        pytest.param(True, "http://a.example", UserError, id="plain-http"),
    ],
)
def test_where_a_context_may_be_taken(ca, server, name):
    cluster = {"server": "https://a.example", "tls-server-name": "a.internal"}
    context = Context(cluster | ({"certificate-authority": "/ca.crt"} if ca else {}), {"token": "secret"})
    if name is UserError:
        with pytest.raises(UserError, match="gets no credential"):
            context.at(server)
    else:
        assert (context.at(server).server, context.at(server).cluster.get("tls-server-name")) == (server, name)
