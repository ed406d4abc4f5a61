"""The stored forms, which every later release must read, and who sees a cluster because of them."""

import json
from datetime import timedelta

import pytest

from proxy.api.core import has_terminating_phase
from proxy.api.durations import parse_duration
from proxy.api.kcp import home_cluster
from proxy.api.logicalcluster import parse_cluster
from proxy.api.records import State, UnreadableRecordError, as_living, parse_record, sign
from proxy.api.summary import conditions, summary
from proxy.api.tenancy import parse_type, parse_workspace
from routing.lifecycle import TERMINATING
from tests.support.objects import A, B, document

KEY = b"key"
DELETED = "2026-01-01T00:00:00Z"
# Every field of version 2. This text must never change.
STORED = (
    '{"version":2,"changedAt":"2026-01-08T00:00:01.000002Z","cluster":"c1","shard":"beta","parent":"p1",'
    '"parentShard":"root","name":"team","uid":"u1","type":["root","tenant"],"childShards":["beta"],"state":"Held",'
    '"since":"2026-01-08T00:00:00Z","deletedAt":"2026-01-01T00:00:00Z","withParent":true,"frozen":true,'
    '"problems":["p"],"holders":["root:a","root:b"],"stages":{"root:b":10},"inheritedByChildren":["root:a"],'
    '"turns":{"root:a":"2026-01-08T00:00:00Z"},"released":["root:c"],"overdue":["root:a"],"skipped":["root:c"],'
    '"retention":{"root:tenant":"7d"},"retainedUntil":"2026-01-08T00:00:00Z","retentionEnded":true,"purged":true,'
    '"legalHolds":[{"reason":"case 7","by":"pat","at":"2026-01-02T00:00:00Z","freeze":true}],"underLegalHold":true,'
    '"manifest":{"kind":"Workspace"}}'
)
SIGNATURE = "839a488e88ee4caf9aa07ac8bf33844f61c396fcf7f73be9bd552068913195da"  # by openssl dgst -hmac


def cluster(text=STORED, signature=None, *, name="c1", deleted=False, **status):
    annotations = {"vwgate/record": text, "vwgate/record-signature": signature or sign(KEY, text)}
    found = document(name, terminators=["root:a", "root:b"], deleted=deleted, annotations=annotations, **status)
    return parse_cluster(json.dumps(found).encode(), KEY)


def edited(**fields):
    return json.dumps(json.loads(STORED) | fields)


def test_version_2_opens_whole():
    record = parse_record({"vwgate/record": STORED, "vwgate/record-signature": SIGNATURE}, "c1", KEY)
    assert record.encode() == STORED
    assert (record.state, record.holders, record.legal_holds[0].reason) == (State.HELD, ("root:a", "root:b"), "case 7")


@pytest.mark.parametrize("name", ["newField", "unknown"])
def test_fields_of_a_later_release_are_kept(name):
    [hold] = json.loads(STORED)["legalHolds"]
    text = edited(**{name: {"a": [1]}}, legalHolds=[hold | {name: "b"}])
    record = parse_record({"vwgate/record": text}, "c1")
    assert json.loads(record.encode()) == json.loads(text)
    assert json.loads(as_living(record).encode())[name] == {"a": [1]}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("", id="empty"),
        pytest.param(STORED[:-1], id="cut-short"),
        pytest.param(edited(version=3), id="later-version"),
        pytest.param(edited(version=3, newReasonToWait=True), id="later-version-with-a-new-field"),
        pytest.param(edited(newField=True, legalHolds=[1]), id="new-field-and-damage"),
        pytest.param(edited(state="Sleeping"), id="unknown-state"),
        pytest.param(edited(retainedUntil="2026-01-08T00:00:00"), id="time-without-zone"),
        pytest.param("[" * 20_000, id="deep"),
    ],
)
def test_a_record_that_is_not_wholly_understood_is_unreadable(text):
    with pytest.raises(UnreadableRecordError):
        parse_record({"vwgate/record": text}, "c1")


@pytest.mark.parametrize(
    ("found", "audiences"),
    [
        pytest.param(cluster(), (A,), id="its-turn"),
        pytest.param(cluster(signature="0" * 64), (), id="wrong-signature"),
        pytest.param(cluster(signature="é"), (), id="odd-signature"),
        pytest.param(cluster(edited(turns={"root:b": DELETED}), SIGNATURE), (), id="edited-by-the-tenant"),
        pytest.param(cluster(name="c2"), (), id="copied-from-another-cluster"),
        pytest.param(cluster(edited(state="Retained")), (), id="retained"),
        pytest.param(cluster(deleted=True), (A, B), id="swept"),
        pytest.param(cluster("{", deleted=True), (A, B), id="swept-with-a-damaged-record"),
    ],
)
def test_who_sees_a_cluster(found, audiences):
    assert found.audiences == audiences


def test_a_holder_sees_the_workspace_s_deletion_time_and_waits_from_its_turn():
    assert json.loads(cluster().shown.raw)["metadata"]["deletionTimestamp"] == DELETED
    assert cluster().waiting_since(A) == "2026-01-08T00:00:00Z"


def test_the_condition_alone_shows_a_cluster_to_nobody():
    claim = {"type": "ContentHeld", "status": "True", "message": "Content is kept for: root:a"}
    found = document(deleted=False, phase="Terminating", conditions=[claim])
    assert parse_cluster(json.dumps(found).encode(), KEY).audiences == ()


@pytest.mark.parametrize(
    ("fields", "status", "version_1_holders"),
    [
        pytest.param({"turns": {"root:a": DELETED, "root:b": DELETED}}, "True", {"root:a", "root:b"}, id="held"),
        pytest.param({"state": "Retained"}, "True", set(), id="retained"),
        pytest.param({"state": "WaitingForChildren"}, "True", set(), id="waiting"),
        pytest.param({"state": "Released"}, "False", set(), id="released"),
        pytest.param({"state": "Lost"}, "False", set(), id="lost"),
    ],
)
def test_the_condition_keeps_its_meaning_for_version_1(fields, status, version_1_holders):
    record = parse_record({"vwgate/record": edited(**fields)}, "c1")
    held = conditions(record)[0]
    named = held.message.removeprefix("Content is kept for: ").split(", ")
    assert (held.type, held.status, {"root:a", "root:b"} & set(named)) == ("ContentHeld", status, version_1_holders)
    assert summary(record)


@pytest.mark.parametrize(
    ("spec", "cluster_name"),
    [
        pytest.param({}, "", id="a-mount-has-no-cluster-whatever-its-record-says"),
        pytest.param({"type": {"name": "tenant"}}, "c1", id="a-mount-added-later-ends-no-hold"),
    ],
)
def test_a_workspace_with_a_mount(spec, cluster_name):
    metadata = {"name": "m", "annotations": {"vwgate/record": STORED}}
    mount = {"metadata": metadata, "spec": {"cluster": "c1", "mount": {}} | spec}
    assert parse_workspace(json.dumps(mount).encode()).cluster == cluster_name


def workspace_type(annotations, **spec):
    return parse_type(json.dumps({"metadata": {"name": "t", "annotations": annotations}, "spec": spec}).encode())


@pytest.mark.parametrize(
    ("value", "holds", "problems"),
    [("true", True, 0), ("false", False, 0), ("True", True, 1), ("False", True, 1), ("", True, 1), (" true", True, 1)],
)
def test_only_false_does_not_hold(value, holds, problems):
    known = workspace_type({"vwgate/hold-content": value})
    assert (known.holds, len([*known.problems()])) == (holds, problems)


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        pytest.param("vwgate/retain-children-for", "", id="known"),
        pytest.param("vwgate/deletion-override", "", id="of-a-guard"),
        pytest.param("example.com/retain_for", "", id="not-ours"),
        pytest.param("vwgate/retain_for", "did you mean vwgate/retain-for?", id="misspelt"),
        pytest.param("vwgate/colour", "which has no effect", id="unknown"),
    ],
)
def test_an_unknown_annotation_is_named(key, problem):
    found = "".join(workspace_type({key: "7d"}).problems())
    assert (found.endswith(problem), key in found) == (True, bool(problem))


def test_rules_that_cannot_be_read_allow_nothing_and_end_no_hold():
    known = workspace_type({"vwgate/hold-content": "true"}, terminatorPermissions=[{"verbs": [1]}])
    assert known.holds
    assert [rule.verbs for rule in known.rules(TERMINATING)] == [()]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("0", 0), ("7d", 604800), ("1h30m", 5400), ("1.5h", 5400), (".5m", 30), ("300ms", 0.3), ("1000000µs", 1)],
        *[(text, None) for text in ("", "7", "7 d", "7D", "-1h", "1w", "1h\n", "٣d", "1e3s", "1s" * 40)],
        ("9" * 60 + "d", 1000 * 365 * 86400),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == (None if seconds is None else timedelta(seconds=seconds))


def test_home_cluster_is_kcp_s():
    assert home_cluster("alice") == "v1u4alow0iv9"


@pytest.mark.parametrize(("phases", "supported"), [(["Ready", "Terminating"], True), (["Ready"], False)])
def test_hold_support(phases, supported):
    definition = {"properties": {"status": {"properties": {"phase": {"enum": phases}}}}}
    schema = {"components": {"schemas": {"io.kcp.core.v1alpha1.LogicalCluster": definition}}}
    assert has_terminating_phase(schema) is supported
