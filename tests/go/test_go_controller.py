"""The Go example. It needs Go, so `make test-go` runs it, and `make test` does not."""

from pathlib import Path

import pytest

from tests.support.kcp import Shard, listed, run
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.processes import Child

SOURCE = Path(__file__).parents[2] / "examples/go-controller"
RULES = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]}]


def drain(box, program):
    terminator = box.admin.create_type("counted", terminator=True, terminatorPermissions=RULES)
    box.admin.grant("user-1", terminator)
    shards = [Shard(box.client("shard-admin", url)) for url in box.shards]
    first = [shard.terminating(terminator) for shard in (shards * 2)[:3]]
    kubeconfig = box.kubeconfig("user-1", box.virtual_url(terminator))
    controller = Child("go", (program, f"-kubeconfig={kubeconfig}", f"-terminator={terminator}"), box.directory)

    def released(clusters):
        controller.require_running()
        return all(f"released {cluster}" in controller.log.read_text() for cluster in clusters)

    try:
        wait_for(lambda: released(first), "the first releases", 120)
        assert f"synced: {len(first)} waiting" in controller.log.read_text()
        box.children["gateway"].stop()
        meanwhile = shards[-1].terminating(terminator)
        box.children["gateway"].start()
        wait_for(lambda: released([meanwhile]), "the release after the restart", 120)
        assert listed(box.client("user-1"), terminator) == set()
    finally:
        controller.stop()


@pytest.mark.timeout(1200)
def test_it_syncs_survives_a_restart_and_releases(tmp_path):
    run(["go", "build", "-o", tmp_path / "controller", "."], cwd=SOURCE, timeout=900)
    sandbox = Sandbox(tmp_path / "one")
    # Real kcp has one shard here. The stand-in has three, which the same program must drain through one URL.
    with sandbox if sandbox.kcp else Sandbox(tmp_path / "three", shards=3) as box:
        drain(box, tmp_path / "controller")
