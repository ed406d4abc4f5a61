"""No failed read lets a guarded object go. Each scene's reads are counted, and then each is failed in turn."""

import asyncio
import json
from functools import partial
from itertools import count, product

import pytest

from authz.users import User
from tests.support.clock import on_virtual_time
from tests.support.guarded_kcp import ACCOUNT, CONFIGMAP, ROLE, SECRET, WIDGET, GuardedKcp, gateway_of

FAILURES = {
    "429": lambda exchange: exchange.refuse(429),
    "500": lambda exchange: exchange.refuse(500),
    "a 404 that names nothing": lambda exchange: exchange.reply(404, b"404 page not found"),
    "no answer": lambda exchange: None,
}
SCENES = {}


def scene(code):
    """A scene gets a kcp with the workspace `team`, sets a guard if it is given one, and returns what to delete."""
    return lambda build: SCENES.setdefault(build.__name__, (build, code))


@scene(403)
def the_object(kcp, team, guard):
    return kcp.add("team", CONFIGMAP, "precious", guard)


@scene(403)
def its_owner_s_owner(kcp, team, guard):
    kcp.define("team")
    top = kcp.add("team", ROLE, "top")
    kcp.add("team", CONFIGMAP, "precious", guard, [kcp.add("team", WIDGET, "middle", owners=[top])])
    return top


@scene(403)
def the_owner_of_a_custom_resource(kcp, team, guard):
    kcp.define("team")
    kcp.add("team", WIDGET, "precious", guard, [owner := kcp.add("team", CONFIGMAP, "owner")])
    return owner


@scene(403)
def an_object_whose_owner_stays(kcp, team, guard):
    return kcp.add("team", CONFIGMAP, "precious", guard, [kcp.add("team", SECRET, "owner")])


@scene(403)
def the_last_owner_that_stays(kcp, team, guard):
    going = kcp.add("team", ROLE, "going", deletionTimestamp="2026-01-01T00:00:00Z")
    kcp.add("team", CONFIGMAP, "precious", guard, [going, last := kcp.add("team", SECRET, "last")])
    return last


@scene(403)
def the_owner_beside_one_in_a_version_that_is_not_served(kcp, team, guard):
    kcp.define("team")
    stale = kcp.add("team", WIDGET, "stays").reference(apiVersion="example.com/v1alpha1")
    kcp.add("team", CONFIGMAP, "precious", guard, [stale, last := kcp.add("team", SECRET, "last")])
    return last


@scene(403)
def its_service_account(kcp, team, guard):
    kcp.add("team", SECRET, "token", guard, annotations={"kubernetes.io/service-account.name": "robot"})
    return kcp.add("team", ACCOUNT, "robot")


@scene(403)
def its_namespace(kcp, team, guard):
    kcp.add("team", CONFIGMAP, "precious", guard)
    return team.namespace


@scene(403)
def its_crd(kcp, team, guard):
    kcp.add("team", WIDGET, "precious", guard)
    return kcp.define("team")


@scene(403)
def its_binding(kcp, team, guard):
    kcp.add("team", WIDGET, "precious", guard)
    return kcp.define("team", bound=True)


@scene(403)
def a_workspace_two_above(kcp, team, guard):
    kcp.workspace("team", "project")
    kcp.define("project")
    kcp.add("project", WIDGET, "precious", guard)
    return team


@scene(403)
def the_owner_of_its_workspace(kcp, team, guard):
    kcp.workspace("team", "project", owners=[owner := kcp.add("team", ROLE, "owner")])
    kcp.add("project", CONFIGMAP, "precious", guard)
    return owner


@scene(403)
def the_cluster_of_a_guarded_workspace(kcp, team, guard):
    return kcp.workspace("team", "project", guard=guard).own


@scene(409)
def a_workspace_that_its_cluster_disowns(kcp, team, guard):
    team.own.document["spec"]["owner"]["uid"] = "another"
    kcp.workspace("team", "project")
    kcp.add("project", CONFIGMAP, "precious", guard)
    return team


@scene(409)
def a_cluster_that_disowns_its_guarded_workspace(kcp, team, guard):
    project = kcp.workspace("team", "project", guard=guard)
    project.own.document["spec"]["owner"]["uid"] = "another"
    return project.own


@scene(409)
def the_parent_of_a_mount_that_claims_its_cluster(kcp, team, guard):
    kcp.workspace("root", "victim")
    kcp.add("victim", CONFIGMAP, "precious", guard)
    kcp.mount("team", "mount", "victim")
    return team


@scene(409)
def a_mount_that_claims_its_own_parent(kcp, team, guard):
    kcp.add("team", CONFIGMAP, "precious", guard)
    return kcp.mount("team", "mount", "team")


@scene(409)
def a_namespace_in_use(kcp, team, guard):
    team.namespace.meta["labels"] = {"vwgate/guard": "if-used"} if guard else {}
    kcp.define("team")
    kcp.add("team", WIDGET, "user")
    return team.namespace


@scene(409)
def a_workspace_in_use(kcp, team, guard):
    project = kcp.workspace("team", "project", guard=guard and "if-used")
    kcp.add("project", CONFIGMAP, "user")
    return project


def staged(name, guard="approval"):
    kcp, (build, code) = GuardedKcp(), SCENES[name]
    return kcp, build(kcp, kcp.workspace("root", "team"), guard), code


def throttle_the_label_s_watches(exchange):
    if exchange.path.startswith("/clusters/*/") and "labelSelector" in exchange.query:
        exchange.refuse(429, retry_after=60)
        return True
    return False


class Reads:
    """Notes the reads of one request, and fails the one with this number. The indexes' own go to `others`."""

    def __init__(self, others, number=None, failure=None):
        self.paths, self._others, self._number, self._failure = [], others, number, failure

    def __call__(self, exchange):
        if exchange.path.startswith("/clusters/*/"):
            return self._others(exchange)
        self.paths.append(exchange.path)
        if failing := len(self.paths) - 1 == self._number:
            FAILURES[self._failure](exchange)
        return failing


INDEXES = pytest.mark.parametrize("index", ["warm", "cold", "throttled"])


def with_index(kcp, index):
    if index == "throttled":
        kcp.fault = throttle_the_label_s_watches
    return gateway_of(kcp, indexed=index != "cold")


@INDEXES
@pytest.mark.parametrize(
    ("name", "way"),  # the two ways differ only in how they read the target
    [*((name, "relay") for name in SCENES), ("the_object", "webhook"), ("its_service_account", "webhook")],
)
@on_virtual_time
async def test_a_delete_is_refused_whichever_read_fails(name, way, index):
    kcp, target, code = staged(name)
    async with with_index(kcp, index) as gateway:
        delete, others = getattr(gateway, way), kcp.fault
        kcp.fault = whole = Reads(others)
        assert (await delete(target)).code == code
        assert whole.paths
        for number, path in enumerate(whole.paths):
            for failure in FAILURES:
                kcp.fault = Reads(others, number, failure)
                refusal = await delete(target)
                assert refusal, f"allowed after {failure} for {path}"
                assert refusal.code in (code, 503), f"{refusal} after {failure} for {path}"


@INDEXES
@pytest.mark.parametrize("name", SCENES)
@on_virtual_time
async def test_without_its_guard_each_scene_is_allowed(name, index):
    kcp, target, _ = staged(name, guard=None)
    async with with_index(kcp, index) as gateway:
        assert (await gateway.relay(target), await gateway.webhook(target)) == (None, None)


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("name", ["the_owner_of_a_custom_resource", "its_service_account", "a_workspace_two_above"])
@on_virtual_time
async def test_a_delete_is_refused_whichever_read_of_the_index_s_start_fails(name, failure):
    for number in count():
        kcp, target, code = staged(name)
        sent = count()

        def fail_one(exchange, number=number, sent=sent):
            return next(sent) == number and (FAILURES[failure](exchange) or True)

        kcp.fault = fail_one
        async with gateway_of(kcp) as gateway:
            if next(sent) <= number:
                break
            refusal = await gateway.relay(target)
            assert refusal, f"allowed after read {number} had failed"
            assert refusal.code == code
    assert number > 20


@pytest.mark.parametrize("failure", FAILURES)
@on_virtual_time
async def test_a_guard_that_the_index_has_not_heard_of_yet_binds_whichever_read_fails(failure):
    kcp, owner, _ = staged("the_owner_of_a_custom_resource", guard=None)
    async with gateway_of(kcp) as gateway:
        kcp.add("team", SECRET, "new", "approval", [owner])
        gateway.admission.guarded_objects.note_write("team", SECRET)
        kcp.fault = whole = Reads(kcp.fault)
        assert (await gateway.relay(owner)).code == 403
        for number in range(len(whole.paths)):
            gateway.admission.guarded_objects.note_write("team", SECRET)
            kcp.fault = Reads(lambda _: False, number, failure)
            assert await gateway.relay(owner), whole.paths[number]


@INDEXES
@pytest.mark.parametrize("failure", FAILURES)
@on_virtual_time
async def test_neither_a_collection_nor_a_write_gets_past_a_guard_that_cannot_be_read(index, failure):
    kcp, precious, _ = staged("the_object")
    unguarded = b'{"metadata": {"name": "precious", "labels": {}}}'
    async with with_index(kcp, index) as gateway:
        others = kcp.fault
        for request in (
            {"target": precious.path.removesuffix("/precious")},
            {"target": precious, "method": "PATCH", "body": unguarded},
        ):
            kcp.fault = others
            assert (await gateway.relay(**request)).code == 403
            kcp.fault = Reads(others, 0, failure)
            assert (await gateway.relay(**request)).code == 503


@on_virtual_time
async def test_one_429_while_the_index_is_cold_is_a_503_that_names_the_kind():
    kcp, account, _ = staged("its_service_account")
    async with gateway_of(kcp, indexed=False) as gateway:
        kcp.fault = lambda exchange: exchange.path.endswith("/secrets") and not exchange.refuse(429)
        refusal = await gateway.relay(account)
    assert (refusal.code, "secrets cannot be read" in refusal.message) == (503, True)


@on_virtual_time
async def test_the_dry_run_that_checks_access_is_sent_again_if_its_connection_has_just_closed():
    kcp, precious, _ = staged("the_object")
    answer, dry_runs = kcp.answer, count()

    async def close_once(exchange):
        return exchange.reset() if exchange.method == "DELETE" and not next(dry_runs) else await answer(exchange)

    async with gateway_of(kcp) as gateway:
        await gateway.relay(precious, User("ann"))  # leaves a connection to take
        kcp.answer = close_once
        assert ((await gateway.relay(precious, User("ann"))).code, next(dry_runs)) == (403, 2)


@on_virtual_time
async def test_a_kind_whose_watch_cache_is_filling_is_listed_without_the_selector():
    def filling(exchange):
        if refused := exchange.path.endswith("/widgets") and "labelSelector" in exchange.query:
            exchange.reply(429, {"message": "storage is (re)initializing"})
        return refused

    for guard, code in (("approval", 403), (None, None)):
        kcp, owner, _ = staged("the_owner_of_a_custom_resource", guard)
        kcp.fault = filling
        async with gateway_of(kcp) as gateway:
            assert getattr(await gateway.relay(owner), "code", None) == code


@pytest.mark.parametrize(
    ("listed_before", "sweep"),
    [pytest.param(True, None, id="listed-before"), pytest.param(False, 503, id="never-listed")],
)
@on_virtual_time
async def test_a_crd_that_stays_broken_stops_only_the_deletes_that_would_sweep_it_unread(listed_before, sweep):
    kcp = GuardedKcp()
    team, crd, plain = kcp.workspace("root", "team"), kcp.define("team"), kcp.add("team", CONFIGMAP, "plain")

    def broken(exchange):
        return exchange.path.endswith("/widgets") and not exchange.refuse(500)

    async def codes():
        return [getattr(await gateway.relay(one), "code", None) for one in (plain, crd, team.namespace, team)]

    kcp.fault = kcp.fault if listed_before else broken
    async with gateway_of(kcp) as gateway:
        kcp.fault = broken
        kcp.cut_watches()
        await asyncio.sleep(10)
        assert await codes() == [503] * 4
        await asyncio.sleep(120)
        assert await codes() == [None, sweep, sweep, sweep]
        kcp.fault = lambda exchange: exchange.path.endswith("/widgets") and not exchange.refuse(429)
        assert await codes() == [503] * 4


@INDEXES
@on_virtual_time
async def test_the_last_owner_that_stays_cannot_be_taken_away_whichever_read_fails(index):
    kcp, _, _ = staged("the_last_owner_that_stays")
    precious = kcp.objects[-1]
    after = {"metadata": precious.meta | {"ownerReferences": precious.meta["ownerReferences"][:1]}}
    async with with_index(kcp, index) as gateway:
        write, others = partial(gateway.relay, precious, method="PATCH", body=json.dumps(after).encode()), kcp.fault
        kcp.fault = whole = Reads(others)
        assert (await write()).code == 403
        for (number, path), failure in product(enumerate(whole.paths), FAILURES):
            kcp.fault = Reads(others, number, failure)
            assert await write(), f"allowed after {failure} for {path}"
