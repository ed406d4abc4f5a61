"""The rules by which one deletion takes other objects, and the walk that they share."""

import pytest

from proxy.api.objects import Item, MetaWithOwners, OwnerReference
from proxy.api.walk import Frontier, walk
from proxy.cascade.planner import graph_of
from proxy.cascade.rules import ACCOUNT_NAME, ACCOUNT_UID, Dependencies, KnownObjects, has_effect
from tests.support.guarded_kcp import ACCOUNT, BINDING, CLUSTER, CONFIGMAP, CRD, NAMESPACE, ROLE, SECRET, WIDGET

SERVICE, ENDPOINTS = (CONFIGMAP._replace(plural=plural, kind=plural) for plural in ("services", "endpoints"))
GOING = {"deletion_timestamp": "2026-01-01T00:00:00Z"}
ORPHANS, WAITS = ({"finalizers": ("other", name)} for name in ("orphan", "foregroundDeletion"))


def item(name, *owners, of=CONFIGMAP, namespace="n", uid=None, **meta):
    references = tuple(OwnerReference(o.meta.uid, o.resource.api_version, o.resource.kind, o.meta.name) for o in owners)
    return Item(of, MetaWithOwners(name, namespace * of.namespaced, uid or name, owner_references=references, **meta))


def taken(target, policy, *others, **known):
    """The UIDs of all that a plan has besides the target, or None if the deletion changes nothing."""
    objects = KnownObjects([*others, target], [CONFIGMAP, ROLE], **known)
    planned = graph_of("c", [target], Dependencies(objects).cascade([target], policy))[0]
    return None if planned.terminating else {one.uid for one in planned.cascade()} - {planned.uid}


TOP, OTHER, GONE = item("top"), item("other"), item("gone")
CHILD = item("child", TOP)
ROBOT = item("robot", of=ACCOUNT)


def token(uid=None):
    return item("token", of=SECRET, annotations={ACCOUNT_NAME: "robot"} | ({ACCOUNT_UID: uid} if uid else {}))


def chain(**middle):
    return (one := item("middle", TOP, **middle)), item("leaf", one)


@pytest.mark.parametrize(
    ("target", "policy", "others", "expected"),
    [
        pytest.param(TOP, "", [CHILD, OTHER], {"child"}, id="a-dependent"),
        pytest.param(TOP, "Orphan", [CHILD], set(), id="orphaned"),
        pytest.param(item("top", **ORPHANS), "", [CHILD], set(), id="orphaned-by-a-finalizer"),
        pytest.param(item("top", **ORPHANS), "Background", [CHILD], {"child"}, id="the-policy-beats-the-finalizer"),
        pytest.param(TOP, "", chain()[::-1], {"middle", "leaf"}, id="a-chain"),
        pytest.param(TOP, "", chain(**ORPHANS), {"middle"}, id="the-middle-orphans"),
        pytest.param(TOP, "Foreground", chain(**ORPHANS), {"middle", "leaf"}, id="unless-its-owner-waits"),
        pytest.param(item("top", **WAITS), "", chain(**ORPHANS), {"middle", "leaf"}, id="or-waits-by-a-finalizer"),
        pytest.param(TOP, "", [OTHER, item("x", TOP, OTHER)], set(), id="another-owner-stays"),
        pytest.param(TOP, "", [item("x", GONE, TOP)], {"x"}, id="the-other-is-gone"),
        pytest.param(TOP, "Orphan", [item("x", GONE, TOP)], {"x"}, id="orphaned-to-an-owner-that-is-gone"),
        pytest.param(TOP, "Orphan", [item("other", **GOING), item("x", OTHER, TOP)], {"x"}, id="or-that-lingers"),
        pytest.param(TOP, "", [item("other", namespace="m"), item("x", TOP, OTHER)], {"x"}, id="or-is-elsewhere"),
        pytest.param(TOP, "", [item("x", TOP, namespace="m")], set(), id="a-dependent-elsewhere"),
        pytest.param(role := item("role", of=ROLE), "", [item("x", role)], {"x"}, id="a-cluster-scoped-owner"),
        pytest.param(role, "", [item("x", role, of=ROLE)], {"x"}, id="of-a-cluster-scoped-object"),
        pytest.param(role, "", [item("x", role, GONE, of=ROLE)], set(), id="that-names-a-namespaced-owner-too"),
        pytest.param(TOP, "", [item("a", TOP, item("b")), item("b", item("a"))], set(), id="a-ring-keeps-itself"),
        pytest.param(ROBOT, "Orphan", [token()], {"token"}, id="a-token"),
        pytest.param(ROBOT, "", [token("robot")], {"token"}, id="a-token-with-its-uid"),
        pytest.param(ROBOT, "", [token("earlier")], set(), id="a-token-of-an-earlier-account"),
        pytest.param(ROBOT, "", [token()._replace(resource=CONFIGMAP), item("x", of=SECRET)], set(), id="no-token"),
        pytest.param(
            item("s", of=SERVICE), "", [item("s", of=ENDPOINTS, uid="e"), item("s", uid="c")], {"e"}, id="endpoints"
        ),
        pytest.param(
            space := item("n", of=NAMESPACE), "Orphan", [TOP, item("x", namespace="m")], {"top"}, id="a-namespace"
        ),
        pytest.param(item("cluster", of=CLUSTER), "", [space, TOP, role], {"n", "top", "role"}, id="a-cluster"),
        pytest.param(crd := item("widgets.example.com", of=CRD), "", [item("w", of=WIDGET), TOP], {"w"}, id="a-crd"),
        pytest.param(
            crd, "", [w := item("w", of=WIDGET, **ORPHANS), item("x", w)], {"w", "x"}, id="a-sweep-does-not-orphan"
        ),
        pytest.param(item("configmaps", of=CRD), "", [TOP], set(), id="no-crd-defines-a-core-kind"),
        pytest.param(TOP, "", [item("n", of=NAMESPACE, **GOING)], None, id="its-namespace-is-going"),
        pytest.param(item("x", GONE), "", [], None, id="its-owner-is-gone"),
        pytest.param(CHILD, "", [item("top", **GOING, **WAITS)], None, id="its-owner-waits-for-it"),
        pytest.param(CHILD, "", [item("top", **WAITS)], set(), id="its-owner-would-wait"),
        pytest.param(CHILD, "", [item("top", **GOING)], set(), id="its-owner-lingers"),
        pytest.param(item("x", item("w", of=WIDGET)), "", [], set(), id="its-owner-s-kind-is-unknown"),
        pytest.param(item("x", GONE, of=ROLE), "", [], set(), id="the-collector-ignores-it"),
        pytest.param(item("top", **GOING), "", [CHILD], None, id="a-second-delete"),
        pytest.param(item("top", **GOING, **ORPHANS), "Background", [CHILD], {"child"}, id="that-stops-orphaning"),
        pytest.param(item("top", **GOING, **ORPHANS), "Orphan", [CHILD], None, id="that-goes-on-orphaning"),
    ],
)
def test_what_a_deletion_takes(target, policy, others, expected):
    assert taken(target, policy, *others) == expected


@pytest.mark.timeout(60)
def test_a_ring_of_owners_goes_with_its_namespace():
    assert taken(item("n", of=NAMESPACE), "", item("a", item("b")), item("b", item("a"))) == {"a", "b"}


def test_an_owner_that_orphans_is_not_blamed_for_what_goes_for_another_reason():
    account = item("robot", of=ACCOUNT, **GOING)
    owned = item("token", TOP, of=SECRET, annotations={ACCOUNT_NAME: "robot"})
    assert taken(TOP, "Orphan", account, owned) == set()


def test_a_binding_takes_the_kinds_that_it_provides():
    namesake = item("namesake", of=WIDGET._replace(group="other.example.com"))
    assert taken(item("b", of=BINDING), "", item("w", of=WIDGET), namesake, bound={"b": [WIDGET]}) == {"w"}


def test_a_secret_of_another_type_is_no_token():
    assert taken(ROBOT, "", token(), not_tokens={"token"}) == set()


def test_an_owner_in_a_version_that_is_not_served_keeps_nothing():
    widget = item("w", of=WIDGET)
    both = widget, item("x", widget, TOP)
    assert (taken(TOP, "", *both), taken(TOP, "", *both, unserved={("example.com/v1", "Widget")})) == (set(), {"x"})


def test_only_deletions_that_are_under_way_doom_an_object():
    assert [Dependencies(KnownObjects([top, CHILD], [])).is_going(CHILD) for top in (TOP, item("top", **GOING))] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("meta", "policy", "effect"),
    [
        ({}, "Orphan", True),
        (GOING, "Background", False),
        (GOING, "Foreground", True),
        (GOING | ORPHANS, "Background", True),
        (GOING | ORPHANS, "", False),
    ],
)
def test_a_second_delete_has_an_effect_only_if_it_takes_more(meta, policy, effect):
    assert has_effect(item("top", **meta), policy) is effect


def test_a_walk_takes_each_key_once_and_the_nearest_first():
    links = {"a": "bcA", "b": "da", "c": "C", "d": "b"}
    assert "".join(walk("aA", links.__getitem__, str.lower)) == "abcd"
    assert "".join(walk("aA", lambda node: links.get(node, ""))) == "aAbcdC"


def test_a_frontier_can_grow_after_it_has_run_dry():
    frontier = Frontier("abc")
    assert [frontier.take(2), frontier.take(2), frontier.take(2)] == [["a", "b"], ["c"], []]
    frontier.extend("ad")
    assert [*frontier] == ["d"]
