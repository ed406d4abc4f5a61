import asyncio
from dataclasses import replace

import pytest
from multidict import CIMultiDict

from authz.authentication import Authenticator, FrontProxy, Peer
from authz.content_rules import Rule, content_user
from authz.review_cache import ReviewCache
from authz.users import User, impersonation_headers
from routing.apierrors import StatusError, unavailable
from routing.route import parse_route
from tests.support.objects import A

CALLER = User("controller", groups=("system:masters", "team"))
RULES = (
    Rule(("get", "list"), ("",), ("configmaps",)),
    Rule(("get", "list"), ("",), ("secrets",), ("one",)),
    Rule(("*",), ("*",), ("*/scale",)),
    Rule(("get",), non_resource_urls=("/logs/*", "/healthz")),
    Rule(("get",), ("batch",), ("*",)),
)


def decide(method, path, rules=RULES, owner=None):
    return content_user(CALLER, A, rules, owner, parse_route(method, f"{A.prefix}/clusters/c{path}").info)


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/api/v1/configmaps"),
        ("GET", "/api/v1/namespaces/n/secrets/one"),
        ("GET", "/api/v1/secrets?fieldSelector=metadata.name%3Done"),
        ("PUT", "/apis/apps/v1/namespaces/n/deployments/d/scale"),
        ("GET", "/logs/today"),
        ("GET", "/healthz"),
        ("GET", "/apis/batch/v1/namespaces/n/jobs/j"),
        ("GET", "/apis/batch/v1/namespaces/n/jobs/j/status"),
    ],
)
def test_rules_allow_as_the_caller_with_the_group_and_never_as_master(method, path):
    assert decide(method, path) == User("controller", groups=("team", "system:kcp:terminator:root:a"))


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/api/v1/configmaps?watch=1"),
        ("GET", "/api/v1/watch/configmaps"),
        ("DELETE", "/api/v1/namespaces/n/configmaps"),
        ("GET", "/api/v1/namespaces/n/configmaps/c/status"),
        ("GET", "/apis/other/v1/configmaps"),
        ("GET", "/api/v1/secrets"),
        ("GET", "/api/v1/secrets?fieldSelector=metadata.name!%3Done"),
        ("GET", "/api/v1/secrets?fieldSelector=&fieldSelector=metadata.name%3Done"),
        ("GET", "/api/v1/namespaces/n/secrets/two?fieldSelector=metadata.name%3Done"),
        ("PUT", "/apis/apps/v1/namespaces/n/deployments/d"),
        ("GET", "/logsx"),
        ("GET", "/healthz/etcd"),
    ],
)
def test_rules_refuse_without_falling_back_to_the_owner(method, path):
    with pytest.raises(StatusError, match="terminatorPermissions") as raised:
        decide(method, path, owner=User("owner"))
    assert raised.value.code == 403


@pytest.mark.parametrize("owner", [None, User("", groups=("g",))], ids=["none", "nameless"])
def test_without_rules_or_an_owner_nobody_is_impersonated(owner):
    with pytest.raises(StatusError, match="has no owner") as raised:
        decide("GET", "/api/v1/secrets", (), owner)
    assert raised.value.code == 403


def test_a_user_comes_back_whole_from_a_review():
    info = {"username": "u", "uid": "1", "groups": ("g",), "extra": {"scopes": ("a", "b")}}
    assert User.from_user_info(info).user_info() == info
    assert User.from_user_info(dict.fromkeys(info)) == User("")


def test_groups_are_added_once_and_dropped_by_name_or_by_prefix():
    user = User("u", groups=("team", "teams", "system:a", "systems"))
    assert user.without_groups(["team", "system:*"]).groups == ("teams", "systems")
    assert (user.with_group("team"), user.with_group("new").groups) == (user, (*user.groups, "new"))


def test_the_owner_is_never_a_master():
    assert decide("GET", "/api/v1/secrets", (), User("owner", groups=("system:masters", "g"))) == User(
        "owner", groups=("g",)
    )


def test_lifecycle_groups_are_removed_from_what_arrives():
    assert User.of("u", groups=["a", "system:kcp:terminator:root:a", "system:kcp:initializer:x"]).groups == ("a",)


def test_extras_are_one_header_per_value():
    assert impersonation_headers(User.of("u", "1", ["g"], {"kcp.io/Name": ["a", "b"]})) == [
        ("Impersonate-User", "u"),
        ("Impersonate-Uid", "1"),
        ("Impersonate-Group", "g"),
        ("Impersonate-Extra-kcp.io%2F%4Eame", "a"),
        ("Impersonate-Extra-kcp.io%2F%4Eame", "b"),
    ]


@pytest.mark.parametrize(
    "user",
    [User(""), User(" "), User("admin "), User("u", groups=(" system:masters",)), User("u\r\nImpersonate-Group: x")],
    ids=repr,
)
def test_an_identity_that_would_arrive_as_another_is_not_sent(user):
    with pytest.raises(StatusError):
        impersonation_headers(user)


async def test_an_expired_certificate_on_an_open_connection_is_nobody():
    authenticator = Authenticator(None, FrontProxy())
    peer = Peer("alice", (), float("inf"), by_client_ca=True, by_requestheader_ca=False)
    assert (await authenticator.user(CIMultiDict(), peer)).name == "alice"
    with pytest.raises(StatusError, match="Unauthorized"):
        await authenticator.user(CIMultiDict(), replace(peer, expires=1.0))


class Reviews:
    def __init__(self, *answers):
        self.answers, self.calls, self.gate = list(answers), 0, asyncio.Event()

    async def __call__(self):
        self.calls += 1
        await self.gate.wait()
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer


async def test_equal_reviews_share_one_call_and_a_failure_is_not_kept():
    cache, review = ReviewCache(), Reviews(unavailable("down"), True)
    waiting = asyncio.gather(*(cache.get("key", review) for _ in range(5)), return_exceptions=True)
    await asyncio.sleep(0)
    review.gate.set()
    assert [error.code for error in await waiting] == [503] * 5
    assert [await cache.get("key", review), await cache.get("key", review), review.calls] == [True, True, 2]


async def test_a_review_goes_on_when_the_client_that_began_it_leaves():
    cache, review = ReviewCache(), Reviews(True)
    async with asyncio.TaskGroup() as tasks:
        leader, follower = (tasks.create_task(cache.get("key", review)) for _ in range(2))
        await asyncio.sleep(0)
        leader.cancel()
        review.gate.set()
    assert follower.result() is True
