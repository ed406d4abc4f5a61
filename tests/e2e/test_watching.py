import socket
from contextlib import ExitStack

import pytest

from tests.support.kcp import LC, Watch, at, entry, name_of, ok, release
from vwgate.sandbox.admin import wait_for

STREAMING_LIST = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan", "allowWatchBookmarks": "true"}


def is_a(kind):
    return lambda event: event["type"] == kind


def test_added_modified_deleted_and_nothing_of_others(master, shard):
    a, b = entry(), entry()
    with Watch(master, at(a) + LC) as watch:
        shard.create(a), shard.terminating(b)
        cluster = shard.terminating(a, b)
        released = release(master, a, cluster)
        events = watch.until(is_a("DELETED"))
    assert {name_of(event["object"]) for event in events} == {cluster}
    assert [event["type"] for event in events] == ["ADDED", *["MODIFIED"] * max(len(events) - 2, 1), "DELETED"]
    versions = [int(event["object"]["metadata"]["resourceVersion"]) for event in events]
    assert versions == sorted(set(versions))
    assert versions[-1] == int(released["metadata"]["resourceVersion"])


def test_a_watch_goes_on_from_a_list_on_another_replica(master, replica, shard):
    a = entry()
    old = shard.terminating(a)
    version = ok(master.get(at(a) + LC))["metadata"]["resourceVersion"]
    new = shard.terminating(a)
    release(master, a, old)
    with Watch(replica.master, at(a) + LC, resourceVersion=version) as watch:
        events = [(e["type"], name_of(e["object"])) for e in watch.until(is_a("DELETED")) if e["type"] != "MODIFIED"]
    assert events == [("ADDED", new), ("DELETED", old)]


def test_a_label_selector_adds_and_deletes(master, shard):
    a = entry()
    cluster = shard.terminating(a)
    with Watch(master, at(a, cluster) + LC, labelSelector="picked") as watch:
        shard.label(cluster, picked="yes")
        shard.label(cluster, picked=None)
        assert watch.until(is_a("DELETED"))[0]["type"] == "ADDED"


@pytest.mark.parametrize("count", [0, 2])
def test_initial_events_end_with_their_bookmark(master, shard, count):
    a = entry()
    clusters = {shard.terminating(a) for _ in range(count)}
    with Watch(master, at(a) + LC, **STREAMING_LIST) as watch:
        *added, end = watch.until(is_a("BOOKMARK"))
    assert {name_of(event["object"]) for event in added} == clusters
    assert end["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}
    assert end["object"]["kind"] == "LogicalCluster"


def test_no_initial_events_on_request_and_a_bookmark_at_once_and_at_the_end(master, shard):
    a = entry()
    shard.swept(shard.terminating(a))
    with Watch(master, at(a) + LC, **STREAMING_LIST | {"sendInitialEvents": "false", "timeoutSeconds": 1}) as watch:
        assert [event["type"] for event in watch.rest()] == ["BOOKMARK", "BOOKMARK"]
    assert not watch.broke


@pytest.mark.parametrize(("version", "code"), [("1", 410), ("99999999999", 504)])
def test_a_version_that_cannot_be_served_is_an_error_event(master, version, code):
    with Watch(master, at(entry()) + LC, resourceVersion=version) as watch:
        assert [(event["type"], event["object"]["code"]) for event in watch.rest()] == [("ERROR", code)]


def grow(shard, cluster, size, mark="x"):
    condition = {
        "type": "Padding",
        "status": "True",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
        "message": mark * size,
    }
    shard.patch(cluster, {"status": {"conditions": [condition]}}, "/status")


def test_a_huge_event_arrives_whole(master, shard):
    a = entry()
    cluster = shard.terminating(a)
    with Watch(master, at(a) + LC) as watch:
        grow(shard, cluster, 1_400_000)
        events = watch.until(lambda event: "Padding" in str(event["object"]["status"].get("conditions")))
    assert "x" * 1_400_000 in [c.get("message") for c in events[-1]["object"]["status"]["conditions"]]
    release(master, a, cluster)


def test_many_watchers_share_one_upstream_watch(replica, saboteur, shard):
    def upstream():
        """Without the one that looks for guards."""
        targets = [seen.target for seen in [*saboteur.open.values()]]
        return [target for target in targets if LC in target and "watch=" in target and "guard" not in target]

    a = entry()
    with ExitStack() as stack:
        watches = [stack.enter_context(Watch(replica.master, at(a) + LC, resourceVersion="0")) for _ in range(20)]
        cluster = shard.terminating(a)
        assert {name_of(watch.next()["object"]) for watch in watches} == {cluster}
        # The gateway renews its watch every few seconds, so for a moment there may be none, or two.
        wait_for(lambda: len(upstream()) == 1, "the gateway to have one watch of its own")


def test_a_watcher_that_stops_reading_is_dropped_and_delays_nobody(replica, shard):
    def watchers():
        return next(
            line for line in replica.master.get("/metrics").text.splitlines() if line.startswith("vwgate_watchers")
        )

    a = entry()
    cluster = shard.terminating(a)
    with replica.connect() as stuck, Watch(replica.master, at(a) + LC) as healthy:
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stuck.sendall(replica.head(f"GET {at(a)}{LC}?watch=1"))
        wait_for(lambda: watchers() == "vwgate_watchers 2.0", "both watchers")
        for mark in "abcdefghij":
            grow(shard, cluster, 1_000_000, mark)
            healthy.until(lambda event: mark * 100 in str(event))  # noqa: B023
        wait_for(lambda: watchers() == "vwgate_watchers 1.0", "the slow watcher to be dropped")
        release(replica.master, a, cluster)
        assert healthy.until(is_a("DELETED"))
