import json
from itertools import islice

import pytest

from authz.guards.approvals import ObjectState, check_write
from authz.guards.bodies import Reach, propagation_policy, reach_of
from authz.guards.graph import Plan, PlannedObject
from authz.guards.verdicts import decide
from authz.patches import APPLY, JSON_PATCH, MERGE
from authz.users import User
from routing.apierrors import StatusError
from routing.requestinfo import CRDS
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
        pytest.param(thing("t", "approval", annotations=approved("t", ["t"], by="u")), 403, id="the-approver-deletes"),
        pytest.param(thing("t", "if-used", unread=["api"]), 503, id="an-unread-api-may-use-it"),
        pytest.param(thing("t", "if-used", thing("x"), unread=["api"]), 409, id="used-whatever-is-unread"),
        pytest.param(thing("t", "if-used", thing("crd", resource=CRDS)), None, id="only-its-crd"),
        pytest.param(thing("t", "if-used", thing("crd", None, thing("x"), resource=CRDS)), 409, id="its-crd-is-used"),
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
        return check_write(None, ObjectState(created, frozenset()), User("a"), 0)

    assert create("earlier") == set()
    with pytest.raises(StatusError, match="start unapproved"):
        create("t")


def test_a_verdict_names_the_target_and_the_guarded_object():
    target = thing("t", None, guarded := thing("g", "approval"))
    assert [(one.target, one.guarded) for one in decide(Plan([target], 0), User("u"))] == [(target, guarded)]


def test_an_ownership_cycle_below_the_target_ends():
    first = thing("first")
    first.takes.append(thing("second", None, first))
    assert [planned.name for planned in islice(thing("t", None, first).cascade(), 9)] == ["t", "first", "second"]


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
        ("create", "application/yaml", b"kind: ConfigMap", Reach.NONE),
        ("update", "application/vnd.kubernetes.protobuf", b"k8s\0", Reach.LABELS),
        ("patch", f"{MERGE}; charset=utf-8", b'{"status":{"a":1}}', Reach.NONE),
        ("patch", JSON_PATCH, b'[{"op":"copy","from":"/spec/x","path":"/spec/y"}]', Reach.LABELS),
        ("patch", JSON_PATCH, b'[{"op":"remove","path":"/metadata/labels"},7]', Reach.LABELS),
    ],
)
def test_reach(verb, content_type, body, reach):
    assert reach_of(verb, content_type, body) is reach


@pytest.mark.parametrize("path", ["", "/metadata", "/metadata/annotations", "/metadata/labels/vwgate~1guard"])
@pytest.mark.parametrize("op", ["copy", "move"])
def test_a_copy_cannot_smuggle_a_record(path, op):
    with pytest.raises(StatusError, match="forge") as raised:
        reach_of("patch", f"{JSON_PATCH}; x=y", json.dumps([{"op": op, "from": "/spec/x", "path": path}]).encode())
    assert raised.value.code == 403


@pytest.mark.parametrize(
    ("query", "body", "expected"),
    [
        ("propagationPolicy=Orphan", b"", "Orphan"),
        ("orphanDependents=true", b"", "Orphan"),
        ("orphanDependents=false", b"", "Background"),
        ("propagationPolicy=Orphan", b"{}", ""),
        ("", b'{"orphanDependents":true}', "Orphan"),
        ("", b'{"orphanDependents":false}', "Background"),
        ("", b'{"propagationPolicy":"Background"}', "Background"),
        ("", b'{"propagationPolicy":"orphan"}', "Foreground"),
        ("", b"[]", "Foreground"),
        ("", b'{"PropagationPolicy":"Orphan"}', ""),
        ("propagationPolicy=Orphan", b"k8s\0", "Foreground"),
    ],
)
def test_propagation_policy(query, body, expected):
    assert propagation_policy(parse_query(query), "application/json", body) == expected


@pytest.mark.parametrize(
    ("content_type", "expected"),
    [("", "Orphan"), ("application/json; charset=utf-8", "Orphan"), ("application/cbor; x=y", "Foreground")],
)
def test_only_options_that_kcp_reads_as_json_can_orphan(content_type, expected):
    assert propagation_policy({}, content_type, b'{"propagationPolicy":"Orphan"}') == expected
