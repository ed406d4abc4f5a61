"""The same queries to the gateway and to the real API server, about a cluster that both show."""

import json

import pytest

from tests.support.kcp import LC, at, entry, refusal

JSON = "application/json"
TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
PARTIAL = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
WATCH = "watch=1&timeoutSeconds=1&"

QUERIES = """
limit=1
limit=0
limit=-1
limit=x
limit=
limit=1;x
timeoutSeconds=x
watch=false
resourceVersion=0
resourceVersion=0&limit=5
resourceVersion={rv}
resourceVersion={rv}&resourceVersionMatch=NotOlderThan
resourceVersion={rv}&resourceVersionMatch=Exact
resourceVersion=0&resourceVersionMatch=Exact
resourceVersion=0&resourceVersionMatch=Other
resourceVersion=abc
resourceVersion=-1
resourceVersion=99999999999&resourceVersionMatch=NotOlderThan
resourceVersionMatch=NotOlderThan
sendInitialEvents=true
continue=garbage
continue=garbage&resourceVersion=0&resourceVersionMatch=NotOlderThan
labelSelector=tier%3Dgold
labelSelector=tier!%3Dgold
labelSelector=tier+in+(gold,silver),!other
labelSelector=tier+notin+()
labelSelector=tier%3E1
labelSelector=tier%3Ex
labelSelector=tier+in+gold
labelSelector=tier,
labelSelector=%3Dgold
labelSelector=a/b/c
labelSelector=in
labelSelector=tier%3Din
labelSelector=tier%3Dgold&labelSelector=other
fieldSelector=metadata.name%3Dcluster
fieldSelector=metadata.name!%3Dcluster
fieldSelector=metadata.name%3D%3Dother
fieldSelector=status.phase%3DReady
fieldSelector=metadata.name
fieldSelector=,
{watch}resourceVersion=0
{watch}resourceVersion={rv}
{watch}resourceVersion=0&labelSelector=tier%3Dsilver
{watch}resourceVersion=0&fieldSelector=metadata.name%3Dcluster
{watch}labelSelector=(
{watch}sendInitialEvents=true
{watch}resourceVersionMatch=NotOlderThan
{watch}sendInitialEvents=true&resourceVersionMatch=Exact&resourceVersion={rv}
"""
CASES = [("?" + query, JSON) for query in QUERIES.splitlines()] + [
    ("", TABLE),
    ("?includeObject=Object", TABLE),
    ("?includeObject=None", TABLE),
    ("?includeObject=Other", TABLE),
    ("", TABLE + "beta1"),
    ("", PARTIAL.replace("Metadata", "MetadataList")),
    ("", PARTIAL),
    ("", "text/html"),
    ("", "application/vnd.kubernetes.protobuf"),
    ("/cluster", JSON),
    ("/cluster", TABLE),
    ("/cluster", PARTIAL),
    ("/other", JSON),
    ("?{watch}resourceVersion=0", TABLE),
    ("?{watch}resourceVersion=0", PARTIAL),
]


@pytest.fixture(scope="module")
def subject(shard, master):
    terminator = entry()
    cluster = shard.terminating(terminator, labels={"tier": "gold"})
    return terminator, cluster, shard.swept(cluster)["metadata"]["resourceVersion"]


def shape(document):
    """All but what must differ: a list's own version, the words of a message, and a table's columns."""
    if "type" in document:
        return document["type"], shape(document["object"])
    kind = (document["apiVersion"], document["kind"])
    if document["kind"] == "Status":
        return kind, document["code"], document["reason"]
    if document["kind"] == "Table":
        return kind, [row["object"] for row in document["rows"]]
    return (kind, document["items"] or []) if "items" in document else document


def shapes(response):
    is_stream = response.is_success and "watch=1" in str(response.url)
    return [shape(json.loads(text)) for text in (response.text.splitlines() if is_stream else [response.text])]


@pytest.mark.parametrize(("suffix", "accept"), CASES)
def test_same_code_and_shape(master, shard, subject, suffix, accept):
    terminator, cluster, version = subject
    suffix = suffix.format(rv=version, watch=WATCH)
    ours, theirs = (
        client.get(prefix + LC + suffix, headers={"Accept": accept})
        for client, prefix in ((master, at(terminator, cluster)), (shard.client, f"/clusters/{cluster}"))
    )
    assert ours.status_code == theirs.status_code, (ours.text, theirs.text)
    if "json" in theirs.headers["Content-Type"]:
        assert shapes(ours) == shapes(theirs)
    else:  # the API server words some refusals in another format, and the gateway always in JSON
        refusal(ours, theirs.status_code)
