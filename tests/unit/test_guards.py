import json

import pytest

from authz.guards.approvals import ObjectState, check_write
from authz.guards.bodies import Reach, propagation_policy, reach_of
from authz.guards.graph import Plan, PlannedObject
from authz.guards.verdicts import decide
from authz.patches import APPLY, JSON_PATCH, MERGE
from authz.users import User
from routing.apierrors import StatusError
from routing.targets import parse_query


def thing(name, guard=None, *takes, resource="things", **fields):
    return PlannedObject(
        "c", resource, "", name, name, {"vwgate/guard": guard} if guard is not None else {}, takes=[*takes], **fields
    )


def code(target, user=None):
    return next((verdict.code for verdict in decide(Plan([target], 0), user or User("u"), ["admins"])), None)


def approved(uid, covers, by="b", expires="2999-01-01T00:00:00Z"):
    """In the form that releases have stored, which must keep its meaning."""
    return {
        "vwgate/deletion-proposal": json.dumps({"by": "a", "uid": uid, "at": "2026-01-01T00:00:00Z", "reason": ""}),
        "vwgate/deletion-approval": json.dumps({"by": by, "uid": uid, "covers": covers, "expires": expires}),
    }


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        pytest.param(thing("t", None, thing("x")), None, id="no-guard"),
        pytest.param(thing("t", "if-used"), None, id="unused"),
        pytest.param(thing("t", "if-used", thing("x")), 409, id="used"),
        pytest.param(thing("t", "if-used", thing("default", resource="serviceaccounts")), None, id="only-a-default"),
        pytest.param(thing("t", "if-used", thing("x", terminating=True)), None, id="its-user-is-going"),
        pytest.param(thing("t", None, thing("g", "if-used", thing("x"))), 409, id="below-the-target"),
        pytest.param(thing("t", "if-used", thing("x"), terminating=True), None, id="already-terminating"),
        pytest.param(thing("t", "if-used", thing("g", "approval")), 403, id="approval-is-graver"),
        pytest.param(thing("t", None, thing("g", "approval"), annotations=approved("t", ["g"])), None, id="approved"),
        pytest.param(thing("t", "approval", annotations=approved("earlier", ["t"])), 403, id="re-created"),
        pytest.param(thing("t", "approval", annotations=approved("t", ["t"], by="a")), 403, id="self-approved"),
        pytest.param(thing("t", "approval", annotations=approved("t", ["t"], expires="soon")), 403, id="unreadable"),
        pytest.param(thing("t", None, thing("g", "Approval")), 422, id="misspelt"),
        pytest.param(thing("t", ""), 422, id="empty"),
    ],
)
def test_decide(target, expected):
    assert code(target) == expected


def test_who_passes():
    used, precious = thing("t", "if-used", thing("x")), thing("t", "approval")
    cascader, master = User("u", groups=("admins",)), User("u", groups=("system:masters",))
    collector = User("system:serviceaccount:kube-system:generic-garbage-collector")
    namesake = User.of(collector.name, extra={"authentication.kcp.io/cluster-name": ["tenant"]})
    assert [code(used, user) for user in (cascader, master, collector, namesake)] == [None, 409, None, 409]
    assert [code(precious, user) for user in (cascader, master, collector, namesake)] == [403, 403, None, 403]


def test_a_new_object_may_carry_only_the_records_of_an_earlier_one():
    def create(uid):
        created = thing("t", "approval", annotations=approved(uid, ["t"]))
        return check_write(None, ObjectState(created, frozenset()), "a", 0)

    assert create("earlier") == set()
    with pytest.raises(StatusError, match="start unapproved"):
        create("t")


def test_an_ownership_cycle_ends():
    first = thing("first", "if-used")
    first.takes.append(thing("second", None, first))
    assert [planned.name for planned in first.users()] == ["second"]


@pytest.mark.parametrize(
    ("verb", "content_type", "body", "reach"),
    [
        ("create", "application/json", b'{"metadata":{"labels":{"a":"b"}}}', Reach.NONE),
        ("create", "application/vnd.kubernetes.protobuf", b"k8s\0vwgate/guard", Reach.MARKS),
        ("create", "application/yaml", b'metadata: {labels: {"\\x76wgate/guard": x}}', Reach.MARKS),
        ("create", "application/cbor", b"\x7fbvwdgate\xff", Reach.MARKS),
        ("patch", MERGE, b'{"status":{"a":1}}', Reach.NONE),
        ("patch", MERGE, b'{"metadata":{"labels":null}}', Reach.LABELS),
        ("patch", MERGE, b'{"metadata":{"owner\\u0052eferences":[]}}', Reach.LABELS),
        ("patch", MERGE, b'{"metadata":{"annotations":{"vw\\u0067ate/x":""}}}', Reach.MARKS),
        ("patch", MERGE, b'{"metadata":{"annotations":{"kubernetes.io\\/service-account.name":"x"}}}', Reach.LABELS),
        ("patch", APPLY, b"kind: ConfigMap", Reach.LABELS),
    ],
)
def test_reach(verb, content_type, body, reach):
    assert reach_of(verb, content_type, body) is reach


@pytest.mark.parametrize("path", ["", "/metadata", "/metadata/annotations", "/metadata/labels/vwgate~1guard"])
def test_a_copy_cannot_smuggle_a_record(path):
    with pytest.raises(StatusError, match="forge"):
        reach_of("patch", JSON_PATCH, json.dumps([{"op": "move", "from": "/spec/x", "path": path}]).encode())


@pytest.mark.parametrize(
    ("query", "body", "expected"),
    [
        ("propagationPolicy=Orphan", b"", "Orphan"),
        ("orphanDependents=true", b"", "Orphan"),
        ("orphanDependents=false", b"", "Background"),
        ("propagationPolicy=Orphan", b"{}", ""),
        ("", b'{"orphanDependents":true}', "Orphan"),
        ("", b'{"PropagationPolicy":"Orphan"}', ""),
        ("propagationPolicy=Orphan", b"k8s\0", "Foreground"),
    ],
)
def test_propagation_policy(query, body, expected):
    assert propagation_policy(parse_query(query), "application/json", body) == expected
