"""Kubeconfigs as people have them, each with what a server should see of it.

The test fills in each @word@, such as the port of the recording server and the folder that holds the files.
"""

import json
from dataclasses import dataclass, field

import yaml
from cryptography.hazmat.primitives import serialization

from tests.support.recorder import (
    CA_PEM,
    INTERMEDIATE,
    OTHER_CA_PEM,
    PLUGIN,
    Seen,
    Tunnel,
    encoded,
    exec_credential,
    exec_user,
    id_token,
    key_pair,
)

CERT, KEY = key_pair("pat")
CHAIN, CHAIN_KEY = key_pair("sam", INTERMEDIATE)
V1BETA1 = "client.authentication.k8s.io/v1beta1"
VALID_ID_TOKEN = id_token(86400)
BY_NAME = "https://kcp.invalid:@port@"  # only a proxy can reach this
DAMAGED_CA = CA_PEM[:200] + CA_PEM[265:]
LOCKED_KEY = serialization.load_pem_private_key(KEY.encode(), None).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"x")
)

TOKEN = {"token": "secret"}
PAIR = {"client-certificate-data": encoded(CERT), "client-key-data": encoded(KEY)}
PAIR_FILES = {"client-certificate": "pat.crt", "client-key": "pat.key"}
NO_CA = {"certificate-authority-data": None}
CA_FILE = NO_CA | {"certificate-authority": "ca.crt"}
FILES = {
    "ca.crt": CA_PEM,
    "pat.crt": CERT,
    "pat.key": KEY,
    "token": "from-file\n",
    "plugin": PLUGIN,
    "answer": exec_credential(token="from-plugin"),
}

SECRET, FROM_FILE, FROM_PLUGIN = Seen("Bearer secret"), Seen("Bearer from-file"), Seen("Bearer from-plugin")
PAT = Seen(client="pat")
AS_SAM = {"as": "sam", "as-uid": "1", "as-groups": ["a", "b"], "as-user-extra": {"example.com/c": ["d"]}}
SAM = frozenset({("user", "sam"), ("uid", "1"), ("group", "a"), ("group", "b"), ("extra-example.com/c", "d")})


def config(user=TOKEN, cluster=None, name="a", **top):
    cluster = {"server": "https://127.0.0.1:@port@", "certificate-authority-data": encoded(CA_PEM)} | (cluster or {})
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    } | top


def text(*args, **fields):
    return yaml.safe_dump(config(*args, **fields))


def oidc(token, **more):
    issuer = {"idp-issuer-url": "https://127.0.0.1:@other@", "client-id": "kcp", "refresh-token": "secret"}
    return {"auth-provider": {"name": "oidc", "config": issuer | {"id-token": token} | more}}


def script(body):
    return {"plugin": f"#!/bin/sh\n{body}\n"}


def both_contexts():
    one, other = config(), config({"token": "other"}, name="b")
    return yaml.safe_dump(one | {kind: one[kind] + other[kind] for kind in ("contexts", "clusters", "users")})


@dataclass
class Case:
    kubeconfig: str
    expected: Seen | tuple[str, str]  # what the server sees; or the field and the way out that our refusal names
    files: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    flags: dict = field(default_factory=lambda: {"kubeconfig": "@folder@/config"})
    encoding: str = "utf-8"
    tunnel: Tunnel | None = None


def flagged(**flags):
    return {"kubeconfig": "@folder@/config", **flags}


AGREED = {
    # The file
    "token": Case(text(), SECRET),
    "json-with-tabs": Case(json.dumps(config(), indent="\t"), SECRET),
    "crlf-and-bom": Case(text().replace("\n", "\r\n"), SECRET, encoding="utf-8-sig"),
    "utf-16": Case(text(), SECRET, encoding="utf-16"),
    "two-documents": Case(f"{text()}---\n{text({'token': 'other'})}", SECRET),
    "a-broken-second-document": Case(f"---\n{text()}---\n{{oops\n", SECRET),
    "no-kind-and-unknown-fields": Case(text(kind=None, apiVersion=None, colour="red"), SECRET),
    "merge-keys": Case("shared: &s {token: secret}\n" + text().replace("token: secret", "<<: *s"), SECRET),
    "a-repeated-key": Case(text().replace("token: secret", "token: old\n    token: secret"), SECRET),
    "a-date-for-a-name": Case(text(name="NAME").replace("NAME", "2030-01-01"), SECRET),
    "a-token-like-a-time": Case(text().replace("secret", "12:30"), Seen("Bearer 12:30")),
    "empty-fields": Case(text(TOKEN | {"tokenFile": "", "exec": None, "as": "", "as-groups": []}), SECRET),
    # Impersonation
    "as": Case(text(TOKEN | AS_SAM), SECRET._replace(impersonates=SAM)),
    "as-with-a-plugin": Case(text(exec_user() | AS_SAM), FROM_PLUGIN._replace(impersonates=SAM)),
    "as-outlasts-the-token-flag": Case(text(TOKEN | AS_SAM), Seen("Bearer flag", "", SAM), flags=flagged(token="flag")),
    # Which file, and which context
    "in-the-home-folder": Case("", SECRET, {".kube/config": text()}, flags={}),
    "the-first-file-wins": Case(
        text(), SECRET, {"b": text({"token": "other"})}, {"KUBECONFIG": "@folder@/none::@folder@/config:@folder@/b"}, {}
    ),
    "a-user-from-another-folder": Case(
        text(users=None),
        Seen("Bearer beside-it"),
        {"b/config": text({"tokenFile": "token"}, clusters=None), "b/token": "beside-it"},
        {"KUBECONFIG": "@folder@/config:@folder@/b/config"},
        {},
    ),
    "the-flag-over-the-variable": Case(text(), SECRET, {"b": text({"token": "other"})}, {"KUBECONFIG": "@folder@/b"}),
    "--context": Case(both_contexts(), Seen("Bearer other"), flags=flagged(context="b")),
    "--token": Case(text(exec_user()), Seen("Bearer flag"), flags=flagged(token="flag")),
    "--server-drops-tls-server-name": Case(
        text(cluster={"server": BY_NAME, "tls-server-name": "other.invalid"}),
        SECRET,
        flags=flagged(server="https://127.0.0.1:@port@"),
    ),
    "--certificate-authority": Case(
        text(cluster={"certificate-authority-data": encoded(OTHER_CA_PEM)}),
        SECRET,
        flags=flagged(certificate_authority="@folder@/ca.crt"),
    ),
    # The server
    "ca-file": Case(text(cluster=CA_FILE), SECRET),
    "ca-bundle-with-a-damaged-one": Case(
        text(cluster=CA_FILE),
        SECRET,
        {"ca.crt": f"# Société\n{OTHER_CA_PEM}{DAMAGED_CA}{CA_PEM}".replace("\n", "\r\n")},
    ),
    "ca-data-on-several-lines": Case(
        text(cluster={"certificate-authority-data": f"{encoded(CA_PEM)[:76]}\n{encoded(CA_PEM)[76:]}\n"}), SECRET
    ),
    "the-system-s-cas": Case(text(cluster=NO_CA), SECRET, env={"SSL_CERT_FILE": "@folder@/ca.crt"}),
    "insecure": Case(text(cluster=NO_CA | {"insecure-skip-tls-verify": True}), SECRET),
    "tls-server-name": Case(text(cluster={"tls-server-name": "kcp.invalid"}), SECRET),
    "a-scheme-in-capitals": Case(text(cluster={"server": "HTTPS://127.0.0.1:@port@/"}), SECRET),
    "plain-http-gets-nothing": Case(text(cluster={"server": "http://127.0.0.1:@plain@"}), Seen()),
    # The user
    "token-file": Case(text({"tokenFile": "token"}), FROM_FILE),
    "token-file-over-token": Case(text(TOKEN | {"tokenFile": "token"}), FROM_FILE),
    "token-when-its-file-is-missing": Case(text(TOKEN | {"tokenFile": "none"}), SECRET),
    "token-when-its-file-is-empty": Case(text(TOKEN | {"tokenFile": "token"}), SECRET, {"token": "\n"}),
    "password": Case(text({"username": "pat", "password": "sécret"}), Seen(f"Basic {encoded('pat:sécret')}")),
    "certificate-data": Case(text(PAIR), PAT),
    "certificate-files": Case(text(PAIR_FILES), PAT),
    "certificate-and-key-in-one-file": Case(
        text({"client-certificate": "pat.pem", "client-key": "pat.pem"}), PAT, {"pat.pem": CERT + KEY}
    ),
    "certificate-chain": Case(text(PAIR_FILES), Seen(client="sam"), {"pat.crt": CHAIN, "pat.key": CHAIN_KEY}),
    "a-key-file-with-an-old-certificate": Case(text(PAIR_FILES), PAT, {"pat.key": CHAIN + KEY}),
    "certificate-and-token": Case(text(PAIR | TOKEN), Seen("Bearer secret", "pat")),
    "a-key-alone-is-ignored": Case(text(TOKEN | {"client-key": "none"}), SECRET),
    "oidc-with-a-valid-id-token": Case(text(oidc(VALID_ID_TOKEN)), Seen(f"Bearer {VALID_ID_TOKEN}")),
    "token-over-oidc": Case(text(TOKEN | oidc(id_token(-60))), SECRET),
    # Exec plugins
    "exec": Case(text(exec_user()), FROM_PLUGIN),
    "exec-v1beta1": Case(
        text(exec_user(apiVersion=V1BETA1, interactiveMode=None, args=None, env=None)),
        FROM_PLUGIN,
        {"answer": exec_credential(V1BETA1, token="from-plugin", expirationTimestamp=None)},
    ),
    "exec-on-the-path": Case(text(exec_user(command="plugin")), FROM_PLUGIN, env={"PATH": "@folder@:@path@"}),
    "exec-args-and-env": Case(
        text(exec_user(args=["a b", "$HOME"], env=[{"name": "OWN", "value": "own"}, {"name": "EMPTY", "value": ""}])),
        Seen("Bearer a b,$HOME,own,,inherited"),
        script(f"printf '{exec_credential(token='%s')}' \"$1,$2,$OWN,$EMPTY,$OUTER\""),
        {"OWN": "outer", "EMPTY": "outer", "OUTER": "inherited"},
    ),
    "exec-certificate": Case(
        text(exec_user()),
        PAT,
        {
            "answer": exec_credential(
                clientCertificateData=CERT, clientKeyData=KEY, expirationTimestamp="2999-01-01T00:00:00.123456789+02:00"
            )
        },
    ),
    "exec-cluster-info": Case(
        text(
            exec_user(provideClusterInfo=True),
            CA_FILE
            | {
                "server": "https://127.0.0.1:@port@/clusters/root",
                "tls-server-name": "kcp.invalid",
                "disable-compression": True,
                "extensions": [
                    {"name": "other", "extension": {"a": 1}},
                    {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "kcp"}},
                ],
            },
        ),
        FROM_PLUGIN,
    ),
    "exec-cluster-info-with-a-proxy": Case(
        text(exec_user(provideClusterInfo=True), {"proxy-url": "http://127.0.0.1:@proxy@"}),
        FROM_PLUGIN,
        tunnel=Tunnel("127.0.0.1"),
    ),
    "token-over-exec": Case(text(TOKEN | exec_user()), SECRET),
    "certificate-over-exec": Case(text(PAIR | exec_user()), PAT),
    # Proxies
    "proxy-url-over-the-environment": Case(
        text(cluster={"server": BY_NAME, "proxy-url": "http://pat:p%40ss@127.0.0.1:@proxy@"}),
        SECRET,
        env={"NO_PROXY": "*"},
        tunnel=Tunnel("kcp.invalid", "pat:p@ss"),
    ),
    "proxy-url-https": Case(
        text(PAIR, {"server": BY_NAME, "proxy-url": "https://127.0.0.1:@tls-proxy@"}), PAT, tunnel=Tunnel("kcp.invalid")
    ),
    "proxy-url-socks5": Case(
        text(cluster={"server": BY_NAME, "proxy-url": "socks5://127.0.0.1:@proxy@"}),
        SECRET,
        tunnel=Tunnel("kcp.invalid"),
    ),
    "proxy-url-socks5-with-a-login": Case(
        text(cluster={"server": BY_NAME, "proxy-url": "socks5://pat:pass@127.0.0.1:@proxy@"}),
        SECRET,
        tunnel=Tunnel("kcp.invalid", "pat:pass"),
    ),
    "HTTPS_PROXY": Case(
        text(cluster={"server": BY_NAME}),
        SECRET,
        env={"https_proxy": "127.0.0.1:@proxy@", "NO_PROXY": "127.0.0.0/8, .kcp.invalid, kcp.invalid:1"},
        tunnel=Tunnel("kcp.invalid"),
    ),
    "NO_PROXY-with-a-range": Case(
        text(), SECRET, env={"HTTPS_PROXY": "http://127.0.0.1:@proxy@", "NO_PROXY": "127.0.0.0/8"}
    ),
    "loopback-is-never-proxied": Case(text(), SECRET, env={"HTTPS_PROXY": "http://127.0.0.1:@proxy@"}),
}

REFUSED_BY_BOTH = {
    "not-yaml": Case("users:\n- user: {token: secret\n", ("config", "line 3")),
    "a-secret-s-manifest": Case(text(kind="Secret"), ("kind", "pass a file that kubectl accepts")),
    "an-unknown-context": Case(text(), ('no context "z"', "--context"), flags=flagged(context="z")),
    "an-unknown-user": Case(text(users=[{"name": "b", "user": TOKEN}]), ('no user "a"', "name one of those")),
    "two-users-of-one-name": Case(text(users=config()["users"] * 2), ("two users", "rename or remove")),
    "a-number-for-a-token": Case(text().replace("secret", "0123"), ("`token`", "in quotes")),
    "a-bool-in-quotes": Case(
        text(cluster={"insecure-skip-tls-verify": "false"}), ("insecure-skip-tls-verify", "without quotes")
    ),
    "no-ca": Case(text(cluster=NO_CA), ("certificate-authority", "name its CA")),
    "another-ca": Case(text(cluster=CA_FILE), ("certificate-authority", "name its CA"), {"ca.crt": OTHER_CA_PEM}),
    "another-name": Case(text(cluster={"tls-server-name": "other.invalid"}), ("tls-server-name", "use that name")),
    "a-missing-ca-file": Case(
        text(cluster=NO_CA | {"certificate-authority": "~/ca.crt"}), ("certificate-authority", "not expanded")
    ),
    "an-empty-ca-file": Case(text(cluster=CA_FILE), ("certificate-authority", "copy the CA's"), {"ca.crt": ""}),
    "ca-data-cut-short": Case(
        text(cluster={"certificate-authority-data": encoded(CA_PEM)[:400]}),
        ("certificate-authority-data", "copy the CA's"),
    ),
    "ca-data-with-a-line-missing": Case(
        text(cluster={"certificate-authority-data": encoded(DAMAGED_CA)}),
        ("certificate-authority-data", "copy the CA's"),
    ),
    "ca-data-omitted-by-kubectl": Case(
        text(cluster={"certificate-authority-data": "DATA+OMITTED"}), ("certificate-authority-data", "--raw")
    ),
    "ca-data-not-encoded": Case(
        text(cluster={"certificate-authority-data": CA_PEM}), ("certificate-authority-data", "base64 < FILE")
    ),
    "ca-file-and-data": Case(
        text(cluster={"certificate-authority": "ca.crt"}), ("certificate-authority", "remove one")
    ),
    "ca-and-insecure": Case(text(cluster={"insecure-skip-tls-verify": True}), ("insecure-skip-tls", "remove one")),
    "a-missing-token-file": Case(text({"tokenFile": "none"}), ("tokenFile", "check the path")),
    "a-token-on-two-lines": Case(text({"token": "secret\nX-Remote-User: root"}), ("token", "on one line")),
    "token-and-password": Case(text(TOKEN | {"username": "pat", "password": "secret"}), ("username", "remove one")),
    "groups-without-a-user": Case(text(TOKEN | {"as-groups": ["g"]}), ('"as"', "add")),
    "a-certificate-alone": Case(text({"client-certificate": "pat.crt"}), ("client-key", "add")),
    "another-certificate-s-key": Case(text(PAIR_FILES), ("client-key", "as a pair"), {"pat.key": CHAIN_KEY}),
    "an-encrypted-key": Case(text(PAIR_FILES), ("client-key", "decrypt it"), {"pat.key": LOCKED_KEY}),
    "a-removed-provider": Case(text({"auth-provider": {"name": "azure"}}), ("auth-provider", "exec plugin")),
    "oidc-expired-with-an-unknown-issuer": Case(text(oidc(id_token(-60))), ("id-token", "exec plugin")),
    "exec-and-oidc": Case(text(exec_user() | oidc(VALID_ID_TOKEN)), ("auth-provider", "remove one")),
    "exec-v1alpha1": Case(
        text(exec_user(apiVersion="client.authentication.k8s.io/v1alpha1")), ("exec.apiVersion", "update the plugin")
    ),
    "exec-not-installed": Case(
        text(exec_user(command="no-such-plugin", installHint="ask for it")), ("no-such-plugin", "ask for it")
    ),
    "exec-needs-a-terminal": Case(text(exec_user(interactiveMode="Always")), ("interactiveMode", "run this in one")),
    "exec-fails": Case(text(exec_user()), ("exit code 3", "sign in again"), script("exit 3")),
    "exec-prints-a-bare-token": Case(text(exec_user()), ("ExecCredential", "standard error"), {"answer": "secret"}),
    "exec-in-another-version": Case(
        text(exec_user()),
        ("exec.apiVersion", "update the plugin"),
        {"answer": exec_credential(V1BETA1, token="secret")},
    ),
    "exec-gives-no-key": Case(
        text(exec_user()), ("clientKeyData", "must print"), {"answer": exec_credential(clientCertificateData=CERT)}
    ),
    "proxy-url-ftp": Case(text(cluster={"proxy-url": "ftp://pat:secret@127.0.0.1"}), ("proxy-url", "write it as")),
}

# kubectl sends a request with these, and vwgate does not.
REFUSED_ON_PURPOSE = {
    "no-scheme": Case(text(cluster={"server": "127.0.0.1:@plain@"}), ("server", "https://HOST:PORT")),
}

# kubectl refuses these, although they can mean only one thing.
ACCEPTED_ON_PURPOSE = {
    "exec-v1-without-interactiveMode": Case(text(exec_user(interactiveMode=None)), FROM_PLUGIN),
    "a-token-with-a-final-newline": Case(text({"token": "secret\n"}), SECRET),
    "a-number-for-a-name": Case(text(name=1), SECRET),
}
