"""kcp's etcd goes back to when a workspace was retained. It has been undeleted since, and its old end has passed."""

import shutil
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import psutil
import pytest

from tests.support.kcp import LC, Shard, Watch, at, entry, name_of, ok, unique
from tests.support.tenancy import metric
from tests.support.workspaces import Platform
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

RETENTION = "25s"  # also the time that is left to undelete it after the restore


@contextmanager
def suspended(child):
    parent = psutil.Process(child.process.pid)
    processes = [parent, *parent.children()]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def etcd_folder(box):
    return box.directory / "data" / ("etcd-server" if box.kcp else "etcd")


def revision(shard):
    return int(shard.label("root", written=unique())["metadata"]["resourceVersion"])


def restore(story):
    box = story.box
    box.children["backend"].stop()
    shutil.rmtree(etcd_folder(box))
    shutil.copytree(story.copy, etcd_folder(box))
    box.children["backend"].start()
    box.await_backend()


def served(client, path):
    """The answer, or None if it says to come back: kcp refuses lists for a moment after it has started."""
    response = client.get(path)
    return None if response.status_code == 503 and "Retry-After" in response.headers else ok(response)


def assert_still_retained(story, client):
    record = story.workspace.await_record(lambda record: record.retained_until > story.old_end, "a later end")
    assert record.state == "Retained"
    wait_for(lambda: metric(client, "vwgate_postponed_retentions") == 1, "the metric")
    assert not story.workspace.is_swept()
    ok(story.workspace.undelete(client))
    story.workspace.await_back()
    assert story.workspace.await_event("RetentionPostponed")["type"] == "Warning"


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("restored")) as box, closing(Platform(box)) as platform:
        shard, terminator = Shard(box.client("shard-admin", box.shards[0])), entry()
        shard.swept(kept := shard.terminating(terminator))
        workspace = platform.root.child(platform.new_type(retain_for=RETENTION))
        old_end = workspace.retain().retained_until
        workspace.await_frozen()
        with suspended(box.children["backend"]):
            copy = shutil.copytree(etcd_folder(box), box.directory / "copy")
        ok(workspace.undelete())
        workspace.await_back()
        shard.label(kept, written="since")
        lost = shard.terminating(terminator)
        wait_for(lambda: datetime.now(UTC) > old_end, "the old end")
        yield SimpleNamespace(
            box=box,
            shard=shard,
            copy=copy,
            workspace=workspace,
            old_end=old_end,
            terminator=terminator,
            kept=kept,
            lost=lost,
        )


def test_a_gateway_that_reconnects_when_the_revision_has_caught_up(story):
    master = story.box.client("shard-admin")
    before = ok(master.get(at(story.terminator) + LC))
    assert set(map(name_of, before["items"])) == {story.kept, story.lost}
    with suspended(story.box.children["gateway"]):
        reached = revision(story.shard)
        time.sleep(10)  # a shorter silence is taken for a slow server, and the stand-in restarts in less
        restore(story)
        while revision(story.shard) <= reached:
            pass
    with Watch(master, at(story.terminator) + LC, resourceVersion=before["metadata"]["resourceVersion"]) as watch:
        assert watch.until(lambda event: event["type"] == "ERROR")[-1]["object"]["code"] == 410
    after = wait_for(lambda: served(master, at(story.terminator) + LC), "kcp's watch cache")
    assert set(map(name_of, after["items"])) == {story.kept}
    assert_still_retained(story, master)


def test_a_gateway_that_starts_paused(story):
    box, gateway = story.box, story.box.children["gateway"]
    gateway.stop()
    restore(story)
    gateway.command.append("--paused")
    gateway.start()
    box.await_gateway()
    master = box.client("shard-admin")
    assert metric(master, "vwgate_paused") == 1
    assert_still_retained(story, master)


@pytest.mark.real_kcp
def test_a_stored_pause_outlasts_a_restart_of_kcp(story):
    """kcp writes the LogicalCluster that has the pause again each time it starts."""
    box = story.box
    ok(box.client("shard-admin").post("/vwgate/v1/pause", json={"reason": "a restart"}))
    box.children["backend"].stop()
    box.children["backend"].start()
    box.await_backend()
    assert "a restart" in story.shard.get("system:shard")["metadata"]["annotations"]["vwgate/pause"]
