"""Guards where a tenant's Workspaces, owners or kinds are not what they should be."""

import json

import pytest

from authz.users import User
from proxy.api.decoding import decode
from proxy.api.objects import Described, Item
from proxy.cascade.planner import plan
from tests.support.clock import on_virtual_time
from tests.support.guarded_kcp import CONFIGMAP, ROLE, SECRET, WIDGET, GuardedKcp, gateway_of

# A loop without an await would never let an asyncio timeout fire.
pytestmark = pytest.mark.timeout(60)
LATER = "2999-01-01T00:00:00Z"


def approve(target, *covered):
    uid, covers = target.meta["uid"], [one.meta["uid"] for one in covered]
    target.meta["annotations"] |= {
        "vwgate/deletion-proposal": json.dumps({"by": "a", "uid": uid, "at": LATER}),
        "vwgate/deletion-approval": json.dumps({"by": "b", "uid": uid, "covers": covers, "expires": LATER}),
    }


async def preview(kcp, target):
    async def locate(_cluster):
        return kcp.backend

    item = Item(target.resource, decode(json.dumps(target.document).encode(), Described).metadata)
    return await plan(locate, target.cluster, [item], "Background")


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("claim", ["victim", "root", "root:victim", "*"])
@on_virtual_time
async def test_a_claim_on_a_guarded_cluster_is_refused_in_words_that_tell_nothing_of_it(claim, indexed):
    kcp = GuardedKcp()
    kcp.workspace("root", "team"), kcp.workspace("root", "victim")
    mount = kcp.mount("team", "mount", claim)
    approve(mount, kcp.add("victim", CONFIGMAP, "precious", "approval"))
    async with gateway_of(kcp, indexed=indexed) as gateway:
        refusal = await gateway.relay(mount)
    assert refusal.code == 409
    assert not [word for word in ("precious", "configmap", "victim", "approval") if word in refusal.message]
    assert not [request.path for request in kcp.requests if "root:victim" in request.path]


@on_virtual_time
async def test_a_deleted_claimant_does_not_lift_the_guards_of_the_cluster_that_it_claims():
    kcp = GuardedKcp()
    kcp.workspace("root", "team")
    victim, precious = kcp.workspace("root", "victim"), kcp.add("victim", CONFIGMAP, "precious", "approval")
    approve(kcp.mount("team", "mount", "victim", deletionTimestamp=LATER), precious)
    async with gateway_of(kcp) as gateway:
        assert [(await gateway.relay(one)).code for one in (precious, victim, victim.own)] == [403] * 3


@on_virtual_time
async def test_a_guarded_mount_does_not_guard_the_cluster_that_it_claims():
    kcp = GuardedKcp()
    kcp.workspace("root", "team"), kcp.mount("team", "mount", "victim", guard="approval")
    victim = kcp.workspace("root", "victim")
    async with gateway_of(kcp) as gateway:
        assert (await gateway.relay(victim), await gateway.relay(victim.own)) == (None, None)


@pytest.mark.parametrize(("verbs", "code"), [({"override-guards"}, None), (set(), 409)])
@on_virtual_time
async def test_an_override_deletes_a_workspace_that_its_cluster_disowns(verbs, code):
    kcp = GuardedKcp()
    team, kcp.granted = kcp.workspace("root", "team"), verbs
    team.own.document["spec"]["owner"]["uid"] = "another"
    kcp.add("team", CONFIGMAP, "precious", "approval")
    override = {"by": "operator", "uid": team.meta["uid"], "expires": LATER, "reason": "the contract ended"}
    team.meta["annotations"]["vwgate/deletion-override"] = json.dumps(override)
    async with gateway_of(kcp) as gateway:
        assert getattr(await gateway.relay(team, User("operator")), "code", None) == code
        assert gateway.notes.get("vwgate/reason") == (None if code else "the contract ended")


@pytest.mark.parametrize("claim", ["victim", "team", "root:victim"])
@pytest.mark.parametrize("is_mount", [True, False])
@on_virtual_time
async def test_a_preview_lists_nothing_in_a_cluster_that_is_only_claimed(claim, is_mount):
    kcp = GuardedKcp()
    team, _ = kcp.workspace("root", "team"), kcp.workspace("root", "victim")
    kcp.add("victim", CONFIGMAP, "precious")
    forged = kcp.mount("team", "forged", claim)
    forged.document["spec"] |= {} if is_mount else {"mount": None, "type": {"name": "universal"}}
    found = await preview(kcp, team)
    assert sorted(one.name for one in found.targets[0].cascade()) == ["default", "forged", "team"]
    assert [*found.unread] == ["workspaces.tenancy.kcp.io/forged"]


@pytest.mark.parametrize("indexed", [True, False])
@on_virtual_time
async def test_workspaces_that_are_each_other_s_parents_and_owners_in_a_ring_are_walked_once(indexed):
    kcp = GuardedKcp()
    first, _ = kcp.workspace("b", "a"), kcp.workspace("a", "b")
    one = kcp.add("b", CONFIGMAP, "one", "approval")
    one.meta["ownerReferences"] = [kcp.add("b", SECRET, "two", owners=[one]).reference()]
    async with gateway_of(kcp, indexed=indexed) as gateway:
        assert (await gateway.relay(first)).code == 403
        assert (await gateway.relay(kcp.objects[-1])).code == 403
    assert "one" in {planned.name for planned in (await preview(kcp, first)).targets[0].cascade()}


@pytest.mark.parametrize("indexed", [True, False])
@on_virtual_time
async def test_an_owner_whose_crd_serves_no_version_is_not_taken_for_gone(indexed):
    kcp = GuardedKcp()
    kcp.workspace("root", "team")
    crd, top = kcp.define("team", served=False), kcp.add("team", ROLE, "top")
    precious = kcp.add("team", CONFIGMAP, "precious", "approval", [kcp.add("team", WIDGET, "middle", owners=[top])])
    elsewhere = kcp.add("team", CONFIGMAP, "plain", namespace="other")
    async with gateway_of(kcp, indexed=indexed) as gateway:
        refusals = [await gateway.relay(one) for one in (precious, top, crd, elsewhere)]
    assert [refusal and refusal.code for refusal in refusals] == [403, 503, 403, None]
    assert "widgets.example.com cannot be read" in refusals[1].message


@on_virtual_time
async def test_an_owner_in_a_version_that_is_served_keeps_its_dependent():
    kcp = GuardedKcp()
    kcp.workspace("root", "team"), kcp.define("team")
    other = kcp.add("team", SECRET, "other")
    kcp.add("team", CONFIGMAP, "precious", "approval", [kcp.add("team", WIDGET, "stays"), other])
    async with gateway_of(kcp) as gateway:
        assert await gateway.relay(other) is None


@on_virtual_time
async def test_a_shard_without_its_shard_object_stops_whatever_would_take_a_workspace_on_it():
    kcp = GuardedKcp()
    team, bystander = kcp.workspace("root", "team"), kcp.workspace("root", "bystander")
    owner, plain = kcp.add("team", ROLE, "owner"), kcp.add("team", ROLE, "plain")
    project = kcp.workspace("team", "project", owners=[owner])
    lost = kcp.workspace("project", "lost", shard="gone")
    inside = kcp.add("lost", CONFIGMAP, "precious", "approval")
    kcp.objects.remove(inside)  # the root shard does not have it
    async with gateway_of(kcp) as gateway:
        for target in (owner, project, lost, team, team.own):
            refusal = await gateway.relay(target)
            assert refusal, target.path
            assert (refusal.code, "shard 'gone' cannot be read" in refusal.message) == (503, True)
        assert (await gateway.webhook(inside)).code == 503
        assert (await gateway.relay(plain), await gateway.relay(bystander)) == (None, None)


@pytest.mark.parametrize(("guard", "code"), [("approval", 403), (None, None)])
@on_virtual_time
async def test_an_inactive_cluster_is_judged_by_the_guards_that_were_last_seen(guard, code):
    kcp = GuardedKcp()
    team = kcp.workspace("root", "team")
    team.own.meta["annotations"]["core.kcp.io/inactive"] = "true"
    kcp.add("team", CONFIGMAP, "precious", guard)
    async with gateway_of(kcp) as gateway:
        kcp.fault = lambda exchange: (
            exchange.path.startswith(("/clusters/*/", "/clusters/team/")) and not exchange.refuse(403)
        )
        kcp.cut_watches()
        assert getattr(await gateway.relay(team), "code", None) == code
