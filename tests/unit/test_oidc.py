import time
from dataclasses import replace
from functools import partial

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from authz.oidc import KEYS_MAX_AGE, OidcIssuer, OidcSettings
from authz.users import User
from proxy.delegation import fetch_json
from routing.apierrors import StatusError

URL = "https://issuer.example"
SETTINGS = OidcSettings(URL, "vwgate", groups_claim="groups", groups_prefix="oidc:")
KEYS = {name: rsa.generate_private_key(65537, 2048) for name in ("old", "new")}


def token(key="old", *, algorithm="RS256", secret=None, **claims):
    claims = {"iss": URL, "aud": "vwgate", "sub": "alice", "exp": time.time() + 600} | claims
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, KEYS[key] if secret is None else secret or None, algorithm, {"kid": key})


class Issuer:
    def __init__(self, respx_mock):
        self.now = 0.0
        self.discovery = respx_mock.get(f"{URL}/.well-known/openid-configuration")
        self.discovery.respond(json={"issuer": URL, "jwks_uri": f"{URL}/keys"})
        self.keys = respx_mock.get(f"{URL}/keys")
        self.publish("old")

    def publish(self, *names):
        keys = [jwt.algorithms.RSAAlgorithm.to_jwk(KEYS[n].public_key(), as_dict=True) | {"kid": n} for n in names]
        self.keys.respond(json={"keys": keys})

    def client(self, **settings):
        return OidcIssuer(replace(SETTINGS, **settings), partial(fetch_json, None), lambda: self.now)


@pytest.fixture
def issuer(respx_mock):
    return Issuer(respx_mock)


async def code(client, text):
    with pytest.raises(StatusError) as refusal:
        await client.user(text)
    return refusal.value.code


@pytest.mark.parametrize(
    ("settings", "claims", "user"),
    [
        ({}, {"groups": ["a", "b"]}, User(f"{URL}#alice", groups=("oidc:a", "oidc:b"))),
        ({"username_prefix": "-"}, {"groups": "a", "aud": ["other", "vwgate"]}, User("alice", groups=("oidc:a",))),
        ({"username_prefix": "sso:"}, {}, User("sso:alice")),
        ({"username_claim": "email"}, {"email": "a@example.com", "email_verified": True}, User("a@example.com")),
    ],
)
async def test_accepted(issuer, settings, claims, user):
    assert await issuer.client(**settings).user(token(**claims)) == user


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        pytest.param({}, token(aud="other"), id="audience"),
        pytest.param({}, token(exp=1), id="expired"),
        pytest.param({}, token(exp=None), id="no-expiry"),
        pytest.param({}, token(nbf=time.time() + 86400), id="not-yet-valid"),
        pytest.param({}, token(secret=KEYS["new"]), id="another-key"),
        pytest.param({}, token(algorithm="RS512"), id="algorithm-not-allowed"),
        pytest.param({}, token(algorithm="HS256", secret="x" * 32), id="symmetric"),
        pytest.param({}, token(algorithm="none", secret=""), id="unsigned"),
        pytest.param(
            {"signing_algs": ("ES256",)},
            token(algorithm="ES256", secret=ec.generate_private_key(ec.SECP256R1())),
            id="key-type",
        ),
        pytest.param({"username_prefix": "-"}, token(sub="system:admin"), id="system-name"),
        pytest.param({"groups_prefix": ""}, token(groups=["system:masters"]), id="system-group"),
        pytest.param({"groups_prefix": "sys"}, token(groups=["tem:masters"]), id="system-group-by-way-of-the-prefix"),
        pytest.param({"username_claim": "email"}, token(email="a@b", email_verified=False), id="unverified-email"),
        pytest.param({"required_claims": {"hd": "example.com"}}, token(), id="required-claim"),
        pytest.param({}, token(groups=[1]), id="groups-not-text"),
    ],
)
async def test_refused(issuer, settings, text):
    assert await code(issuer.client(**settings), text) == 401


async def test_keys_rotate_without_flooding_the_issuer(issuer):
    client = issuer.client()
    await client.user(token("old"))
    issuer.publish("old", "new")
    assert [await code(client, token("new")) for _ in range(5)] == [401] * 5
    assert issuer.keys.call_count == 1
    issuer.now += 2
    assert await client.user(token("new"))
    issuer.publish("new")
    issuer.now += KEYS_MAX_AGE
    assert await code(client, token("old")) == 401


async def test_an_issuer_that_is_down_or_is_another_allows_nobody(issuer):
    issuer.keys.respond(500)
    assert await code(issuer.client(), token()) == 503
    issuer.publish("old")
    issuer.discovery.respond(json={"issuer": "https://other.example", "jwks_uri": f"{URL}/keys"})
    assert await code(issuer.client(), token()) == 503


def test_other_tokens_are_left_to_the_backend():
    client = OidcIssuer(SETTINGS, None)
    assert [client.issued(text) for text in (token(), token(iss="https://kcp.default.svc"), "opaque")] == [
        True,
        False,
        False,
    ]
