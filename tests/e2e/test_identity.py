import json
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.kcp import LC, RBAC, WHOAMI, at, entry, ok, refusal, unique, vwgate
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from vwgate.sandbox.admin import wait_for

ME = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


def ask(client, **options):
    return client.post("/clusters/root" + WHOAMI, json=ME, **options)


def whoami(client, **options):
    return ok(ask(client, **options))["status"]["userInfo"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_probes_need_no_credential_and_all_else_does(master):
    assert [master.get(path, headers={"Authorization": ""}).text for path in ("/livez", "/readyz", "/healthz")] == [
        "ok"
    ] * 3
    for authorization in ("", "Bearer wrong", "Basic YTpi"):
        for path in ("/version", "/metrics", at(entry()) + LC):
            refusal(master.get(path, headers={"Authorization": authorization}), 401)


def test_a_request_passes_through_as_its_caller(box, controller):
    assert whoami(controller) == whoami(box.client("user-1", box.shards[0]))
    refusal(controller.get("/clusters/root/api/v1/secrets"), 403)
    refusal(controller.get(f"/clusters/*{LC}"), 403)


def test_no_header_adds_to_the_identity_or_removes_from_it(box, replica, saboteur):
    headers = {"Connection": "Impersonate-User, Impersonate-Group", "X-Remote-User": "admin", "Cookie": "a=b"}
    assert whoami(replica.client("user-2"), headers=headers)["username"] == "user-2"
    [sent] = saboteur.sent("selfsubjectreviews")
    assert not {name.lower() for name in headers} & {name.lower() for name in sent.headers}
    assert box.tokens["user-2"] not in str(sent.headers)


def test_interleaved_callers_keep_their_own_identities(box, master):
    users = ["user-1", "user-2", "admin"] * 30
    with ThreadPoolExecutor(6) as threads:
        assert [*threads.map(lambda user: whoami(master, headers=bearer(box.tokens[user]))["username"], users)] == users


@pytest.mark.parametrize(
    "status",
    [{"authenticated": False}, {"authenticated": False, "user": {"username": "admin"}}, {"authenticated": True}, {}],
    ids=str,
)
def test_a_review_without_a_clear_yes_is_401(replica, saboteur, status):
    saboteur.answer("tokenreviews", 201, text=json.dumps({"status": status}))
    refusal(ask(replica.master, headers=bearer(unique())), 401)
    assert not saboteur.sent("selfsubjectreviews")


def test_one_bad_token_repeated_costs_few_reviews(replica, saboteur):
    headers = bearer(unique())
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: ask(replica.master, headers=headers).status_code, range(100))) == {401}
    assert 1 <= len(saboteur.sent("tokenreviews")) <= 2


def test_a_failed_review_is_503_and_is_not_remembered(replica, saboteur, new_type):
    url, client = at(new_type()) + LC, replica.client("user-1")
    saboteur.answer("subjectaccessreviews", 500)
    refusal(client.get(url), 503)
    saboteur.faults.clear()
    ok(client.get(url))
    saboteur.answer("tokenreviews", 500)
    refusal(client.get(url, headers=bearer(unique())), 503)


def test_a_long_token_and_many_groups_pass_but_lifecycle_groups_do_not(replica, saboteur):
    groups = [f"group-{number}" for number in range(200)]
    user = {"username": "José", "groups": [*groups, "system:kcp:terminator:root:x"], "extra": {"a.io/Key": ["1", "2"]}}
    saboteur.answer("tokenreviews", 201, text=json.dumps({"status": {"authenticated": True, "user": user}}))
    seen = whoami(replica.master, headers=bearer(unique() * 1400))
    assert seen == user | {"groups": [*groups, "system:authenticated"]}


def test_a_service_account_keeps_its_extras(box, replica, saboteur):
    accounts, name = "/api/v1/namespaces/default/serviceaccounts", unique()
    box.admin.create("root", accounts, {"metadata": {"name": name}})
    headers = bearer(box.admin.create("root", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"])
    direct = box.client("user-1", box.shards[0])
    wait_for(lambda: ask(direct, headers=headers).is_success, "the backend to know the account")
    expected = whoami(direct, headers=headers)
    assert whoami(replica.master, headers=headers) == expected
    refusal(replica.master.get(at(entry()) + LC, headers=headers), 403)
    assert json.loads(saboteur.sent("subjectaccessreviews")[-1].body)["spec"]["extra"] == expected["extra"] != {}


@pytest.mark.parametrize("context", ["root", "base"])
def test_a_credential_that_is_not_enough_names_the_context_to_use(box, context):
    flags = [word for word in box.serve_command(1)[3:] if not word.startswith("--context")]
    assert "--context shard-base" in vwgate("", *flags, f"--context={context}", code=1)


@pytest.fixture(scope="module")
def doors(box, tmp_path_factory):
    """A gateway with every way to authenticate."""
    folder, clients, proxies = tmp_path_factory.mktemp("doors"), trustme.CA(), trustme.CA()
    clients.cert_pem.write_to_path(folder / "clients.crt")
    proxies.cert_pem.write_to_path(folder / "proxies.crt")
    key, issuer = rsa.generate_private_key(65537, 2048), Saboteur(box)
    issuer.answer("/.well-known", 200, text=json.dumps({"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys"}))
    issuer.answer(
        "/keys", 200, text=json.dumps({"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)]})
    )
    flags = (
        *(
            "--no-holds",
            f"--client-ca-file={folder}/clients.crt",
            f"--requestheader-client-ca-file={folder}/proxies.crt",
        ),
        *("--requestheader-allowed-names=front,spare", f"--oidc-issuer-url={issuer.url}", f"--oidc-ca-file={box.ca}"),
        *("--oidc-client-id=vwgate", "--oidc-username-prefix=sso:", "--oidc-groups-claim=groups"),
    )

    def client(authority, name):
        tls = ssl.create_default_context(cafile=box.ca)
        authority.issue_cert("x@example.com", common_name=name, organization_name="staff").configure_cert(tls)
        return httpx.Client(base_url=replica.url, verify=tls, trust_env=False)

    def id_token(**claims):
        return bearer(jwt.encode({"iss": issuer.url, "aud": "vwgate", "exp": time.time() + 60} | claims, key, "RS256"))

    with Replica(box, *flags) as replica:
        yield SimpleNamespace(
            replica=replica, client=client, clients=clients, proxies=proxies, id_token=id_token, folder=folder
        )
    issuer.close()


FORWARDED = [
    ("X-Remote-User", "carol"),
    ("X-Remote-Group", "one"),
    ("X-Remote-Group", "system:kcp:initializer:root:x"),
    ("X-Remote-Extra-Example.io%2fkey", "value"),
]


def test_a_client_certificate_is_its_subject_and_no_front_proxy(doors):
    for authority in (doors.clients, doors.clients.create_child_ca()):
        user = whoami(doors.client(authority, "front"), headers=FORWARDED)
        assert user == {"username": "front", "groups": ["staff", "system:authenticated"]}


def test_identity_headers_count_only_from_an_allowed_front_proxy(doors):
    front = doors.client(doors.proxies, "front")
    expected = {"username": "carol", "groups": ["one", "system:authenticated"], "extra": {"example.io/key": ["value"]}}
    assert whoami(front, headers=FORWARDED) == expected
    refusal(ask(front), 401)
    refusal(ask(front, headers={"X-Remote-User": "system:anonymous"}), 401)
    refusal(ask(front, headers=[*FORWARDED, ("X-Remote-User", "admin")]), 401)
    refusal(ask(doors.client(doors.proxies, "other"), headers=FORWARDED), 401)
    assert whoami(doors.replica.client("user-1"), headers=FORWARDED)["username"] == "user-1"
    with pytest.raises(httpx.TransportError):
        ask(doors.client(trustme.CA(), "front"), headers=FORWARDED)


def test_an_oidc_user_is_authorized_like_any_other(box, doors, new_type):
    terminator, client = new_type(), doors.replica.master
    box.admin.grant("sso:dave", terminator)
    ok(client.get(at(terminator) + LC, headers=doors.id_token(sub="dave")))
    refusal(client.get(at(terminator) + LC, headers=doors.id_token(sub="erin")), 403)
    refusal(client.get(at(terminator) + LC, headers=doors.id_token(sub="erin", groups=["system:masters"])), 401)
    ok(client.get(f"/clusters/root{RBAC}/clusterroles"))


def test_a_replaced_client_ca_takes_effect_also_on_open_connections(doors):
    old, successor = doors.client(doors.clients, "alice"), trustme.CA()
    assert whoami(old)["username"] == "alice"
    successor.cert_pem.write_to_path(doors.folder / "clients.crt")
    wait_for(lambda: ask(old).status_code == 401, "the reload")
    assert whoami(doors.client(successor, "bob"))["username"] == "bob"
