import asyncio
import time
from dataclasses import replace
from functools import partial

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from authz.oidc import KEYS_MAX_AGE, OUTAGE_INTERVAL, OidcIssuer, OidcSettings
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


@pytest.mark.parametrize(
    ("claim", "offset", "accepted"), [("nbf", 2, True), ("nbf", 50, True), ("nbf", 90, False), ("exp", -2, False)]
)
async def test_an_issuer_s_clock_may_be_a_minute_ahead(issuer, claim, offset, accepted):
    client, text = issuer.client(), token(**{claim: time.time() + offset})
    assert await client.user(text) if accepted else await code(client, text) == 401


async def test_the_old_keys_outlast_an_outage(issuer):
    client = issuer.client()
    user = await client.user(token("old"))
    issuer.keys.respond(500)
    issuer.now += 100 * KEYS_MAX_AGE
    for _ in range(3):
        assert await client.user(token("old")) == user
        issuer.now += 2
    assert issuer.keys.call_count == 2
    assert [await code(client, token("new")) for _ in range(2)] == [503, 503]  # it may be the issuer's newest key
    assert await code(client, token("old", exp=1)) == 401
    issuer.publish("new")
    issuer.now += OUTAGE_INTERVAL
    assert await code(client, token("old")) == 401


async def test_an_issuer_that_hangs_delays_one_request(issuer):
    client, asked, answering = issuer.client(), asyncio.Event(), asyncio.Event()
    user = await client.user(token())

    async def hang(_request):
        asked.set()
        await answering.wait()
        raise httpx.ReadTimeout("timed out")

    issuer.discovery.side_effect = hang
    issuer.now += KEYS_MAX_AGE
    async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
        first = tasks.create_task(client.user(token()))
        await asked.wait()
        assert await client.user(token()) == user
        answering.set()
    assert first.result() == user


async def test_groups_that_are_kept_elsewhere_are_not_taken_for_none(issuer):
    client, sources = issuer.client(), {"_claim_sources": {"src1": {"endpoint": f"{URL}/groups"}}}
    with pytest.raises(StatusError, match=r"_claim_names.*put the groups in the token") as refusal:
        await client.user(token(_claim_names={"groups": "src1"}, **sources))
    assert refusal.value.code == 401
    assert (await client.user(token(_claim_names={"groups": "src1"}, groups=["a"], **sources))).groups == ("oidc:a",)
    assert (await client.user(token(_claim_names={"address": "src1"}, **sources))).groups == ()
    assert (await issuer.client(groups_claim=None).user(token(_claim_names={"groups": "src1"}, **sources))).groups == ()


def test_other_tokens_are_left_to_the_backend():
    client = OidcIssuer(SETTINGS, None)
    assert [client.issued(text) for text in (token(), token(iss="https://kcp.default.svc"), "opaque")] == [
        True,
        False,
        False,
    ]
