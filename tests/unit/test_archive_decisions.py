"""What an archive reads, and what a restore makes of it."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from proxy.api.objects import Resource
from vwgate.archive import kinds
from vwgate.archive.layout import Manifest
from vwgate.archive.restoring.ordering import Tier, by_tier, owners_first
from vwgate.archive.restoring.rewriting import differences, draft_of
from vwgate.archive.snapshot import next_limit
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.store.catalog import StoredArchive, choose_child
from vwgate.archive.tarball import Packer
from vwgate.archive.verification import Entry
from vwgate.errors import UserError

CRD = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")
BINDING = Resource("apis.kcp.io", "v1alpha2", "apibindings", "APIBinding")
WORKSPACE = Resource("tenancy.kcp.io", "v1alpha1", "workspaces", "Workspace")
SECRET = Resource("", "v1", "secrets", "Secret")
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def entry(name, *owners, resource=SECRET):
    return Entry(resource, "default", name, name, owners, None)


def encoded(document):
    return json.dumps(document).encode()


def sent(resource, document, moved=None):
    return json.loads(draft_of(resource, encoded(document), moved or {}).body([]))


def test_a_workspace_loses_what_tied_it_to_the_old_cluster():
    theirs = [
        "vwgate/record",
        "vwgate/status",
        "kcp.io/cluster",
        "core.kcp.io/shard",
        "internal.tenancy.kcp.io/cluster",
    ]
    theirs += ["internal.tenancy.kcp.io/shard", "experimental.tenancy.kcp.io/owner"]
    metadata = {
        "name": "a",
        "uid": "u",
        "resourceVersion": "3",
        "deletionTimestamp": "2026-01-01T00:00:00Z",
        "annotations": dict.fromkeys([*theirs, "example.com/team"], "x"),
        "labels": {"tenancy.kcp.io/phase": "Ready"},
        "finalizers": ["vwgate/hold", "vwgate/deletion", "core.kcp.io/logicalcluster", "example.com/mine"],
    }
    spec = {"cluster": "c", "URL": "https://old", "type": {"path": "root:old", "name": "team"}}
    assert sent(WORKSPACE, {"metadata": metadata, "spec": spec, "status": {}}, {"root:old": "root:new"}) == {
        "apiVersion": "tenancy.kcp.io/v1alpha1",
        "kind": "Workspace",
        "metadata": {"name": "a", "annotations": {"example.com/team": "x"}, "finalizers": ["example.com/mine"]},
        "spec": {"type": {"path": "root:new", "name": "team"}},
    }


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        pytest.param("kubernetes.io/service-account-token", {"extra": "eA=="}, id="a-token-is-issued-again"),
        pytest.param("Opaque", {"token": "eA==", "extra": "eA=="}, id="any-other-is-kept"),
    ],
)
def test_secrets(kind, data):
    secret = {"metadata": {"name": "a"}, "type": kind, "data": {"token": "eA==", "extra": "eA=="}}
    assert sent(SECRET, secret)["data"] == data


@pytest.mark.parametrize(
    ("live", "different"),
    [
        pytest.param(b'{"data":{"b":2, "a":1},"metadata":{"name":"a","uid":"new"}}', [], id="same"),
        pytest.param(b'{"data":{"a":1},"metadata":{"name":"a"}}', ["data"], id="data"),
        pytest.param(b'{"metadata":{"name":"a","labels":{"a":"b"}}}', ["metadata.labels", "data"], id="labels-too"),
    ],
)
def test_differences(live, different):
    wanted = draft_of(SECRET, b'{"metadata":{"name":"a"},"data":{"a":1,"b":2}}', {})
    assert differences(wanted, draft_of(SECRET, live, {})) == different


def test_owners_come_first_and_a_cycle_last():
    entries = [entry("c", "a", "b"), entry("b", "a"), entry("x", "y"), entry("y", "x"), entry("a", "gone")]
    assert [[one.name for one in batch] for batch in owners_first(entries)] == [["a"], ["b"], ["c"], ["x", "y"]]


def test_the_order_of_kinds():
    order = [
        entry("a", resource=Resource("", "v1", "namespaces")),
        entry("identity"),
        entry("a", resource=CRD),
        entry("a", resource=Resource("apis.kcp.io", "v1alpha2", "apiexports")),
        entry("a", resource=BINDING),
        entry("a", resource=Resource("rbac.authorization.k8s.io", "v1", "rolebindings")),
        entry("child", resource=WORKSPACE),
        entry("ordinary"),
        entry("a", resource=Resource("admissionregistration.k8s.io", "v1", "validatingwebhookconfigurations")),
        entry("a", resource=Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicies")),
    ]
    tiers = by_tier(order[::-1], {("default", "identity")}, {"child"})
    assert [one for tier in Tier for one in tiers[tier]] == order


def crd(*versions, condition="True"):
    spec = {"group": "x.io", "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"}}
    spec["versions"] = [{"name": name, "served": served, "storage": stored} for name, served, stored in versions]
    return {
        "metadata": {"name": "things.x.io"},
        "spec": spec,
        "status": {"conditions": [{"type": "Established", "status": condition}]},
    }


@pytest.mark.parametrize(
    ("document", "versions"),
    [
        pytest.param(crd(("v2", True, False), ("v1", True, True)), ["v1"], id="the-storage-version"),
        pytest.param(crd(("v1", False, True), ("v2", True, False)), ["v2"], id="unless-it-is-not-served"),
        pytest.param(crd(("v1", True, True), condition="False"), [], id="never-established"),
    ],
)
def test_the_version_in_which_a_crd_is_read(document, versions):
    assert [resource.version for resource in kinds.defined_by(CRD, encoded(document), {})] == versions


def test_what_cannot_be_read_fails_the_archive():
    with pytest.raises(UserError, match="serves no version"):
        kinds.defined_by(CRD, encoded(crd(("v1", False, True))), {})
    with pytest.raises(UserError, match="cannot be complete"):
        kinds.require_complete({"secrets": [SECRET]})


def test_a_bound_resource_needs_no_discovery():
    binding = {"status": {"boundResources": [{"group": "x.io", "resource": "things", "storageVersions": ["v1"]}]}}
    assert kinds.defined_by(BINDING, encoded(binding | {"metadata": {}}), {}) == [Resource("x.io", "v1", "things")]


def test_pages_shrink_for_large_objects():
    assert [next_limit(100, 100 * size) for size in (100, 30_000, 10**7)] == [1000, 52, 1]


def made(minute, series="", cluster="child", parent="top"):
    """An archive of a backup, or without a series one of the terminator."""
    moment = NOON + timedelta(minutes=minute)
    times = {"started_at": moment, "finished_at": moment, "deleted_at": None if series else NOON}
    rest = {
        "path": "",
        "type": "",
        "revision": "1",
        "objects": 0,
        "encrypted": False,
        "size": 1,
        "sha256": "",
        "tar_size": 1,
    }
    return StoredArchive(None, "", Manifest(version=1, cluster=cluster, parent=parent, series=series, **times, **rest))


@pytest.mark.parametrize(
    ("series", "candidates", "chosen"),
    [
        pytest.param("a", [made(1, "b"), made(5, "a"), made(9)], 1, id="of-the-same-backup"),
        pytest.param("", [made(1, "b"), made(5), made(6), made(7, "c")], 2, id="the-last-of-the-terminator"),
        pytest.param("a", [made(-9, "b"), made(2, "c"), made(8, "d")], 1, id="or-else-the-nearest"),
        pytest.param("", [made(1, parent="someone-else")], None, id="never-the-child-of-another"),
        pytest.param("", [made(1, cluster="other")], None, id="never-a-misfiled-one"),
    ],
)
def test_which_archive_of_a_child_is_restored(series, candidates, chosen):
    parent = made(0, series, "top", "root").manifest
    assert choose_child(parent, "child", candidates) is (None if chosen is None else candidates[chosen])


@pytest.mark.parametrize(
    ("spec", "children"),
    [
        pytest.param({"cluster": "c2", "type": {"name": "t"}}, {"child": "c2"}, id="a-cluster"),
        pytest.param({"cluster": "c2", "mount": {}}, {}, id="a-mount"),
        pytest.param({"cluster": "root:mount", "type": {"name": "t"}}, {}, id="a-path-could-lead-to-a-mount-s-url"),
        pytest.param({"cluster": "No name", "type": {"name": "t"}}, {}, id="other-text-does-not-stop-the-archive"),
    ],
)
def test_which_claims_an_archive_notes_as_children(spec, children):
    with closing(TemporaryStream()) as stream:
        packer = Packer(stream, 0)
        packer.add(WORKSPACE, [encoded({"metadata": {"name": "child"}, "spec": spec})])
        described = made(0, "s", "top", "root").manifest.described()
        del described["version"], described["objects"]
        assert packer.finish(**described).children == children
