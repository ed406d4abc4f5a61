"""Whatever goes wrong, the terminator releases nothing, and leaves nothing that passes for an archive."""

import base64
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.support.archives import Space, archives_in, archiving_type
from tests.support.kcp import CONFIGMAPS, run, vwgate
from vwgate.sandbox.processes import Child, free_port

VWGATE = (sys.executable, "-m", "vwgate")


@pytest.fixture(scope="module")
def held(box):
    """A deleted workspace and its terminator. It is larger than a page, and than one part of an upload."""
    terminator = archiving_type(box)
    space = Space.new(box, terminator)
    for number in range(12):
        space.add(CONFIGMAPS, f"large-{number}", binaryData={"noise": base64.b64encode(os.urandom(900_000)).decode()})
    space.delete_for(terminator)
    return space, terminator


@pytest.fixture
def command(box, held, key):
    def words(store, server=None):
        flags = ("--to", store, "--recipient", key.public, "--once", "--kubeconfig", box.kubeconfig("user-1", server))
        return [*VWGATE, "archive", held[1], *flags]

    return words


def assert_kept(held):
    space, terminator = held
    assert space.waits_for(terminator)
    assert space.box.admin.workspace(space.name)


def listed(minio, store):
    return json.loads(run([*VWGATE, "archives", "list", store, "-o", "json"], env=minio.env))["items"]


@pytest.mark.parametrize(
    ("piece", "status", "message"),
    [
        pytest.param("/apis/coordination.k8s.io/v1", 503, "cannot read the API group coordination", id="group-503"),
        pytest.param("/secrets?", 403, "cannot list secrets", id="kind-403"),
    ],
)
def test_an_api_that_cannot_be_read(held, command, saboteur, tmp_path, piece, status, message):
    saboteur.answer(piece, status, text="no")
    assert message in run(command(tmp_path, saboteur.url), code=1)
    assert [*tmp_path.iterdir()] == []
    assert_kept(held)


@contextmanager
def stalling(minio, trigger):
    """The variables for a relay to the store, and an event. The relay goes silent at a request that has `trigger`."""
    stalled, sockets = threading.Event(), [socket.create_server(("127.0.0.1", 0))]

    def pump(source, sink, is_request):
        with suppress(OSError):
            while data := source.recv(65536):
                if is_request and trigger in data:
                    stalled.set()
                    return
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            while client := sockets[0].accept()[0]:
                server = socket.create_connection(minio.address.split(":"))
                sockets.extend((client, server))
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    address = f"127.0.0.1:{sockets[0].getsockname()[1]}"
    yield {name: value.replace(minio.address, address) for name, value in minio.env.items()}, stalled
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
        one.close()


def test_an_archiver_that_is_killed_before_the_manifest(held, command, minio, tmp_path):
    bucket = minio.bucket()
    with stalling(minio, b".age.json HTTP/") as (env, stalled):
        archiver = Child(
            "archiver", ["/usr/bin/env", *map("=".join, env.items()), *command(f"s3://{bucket}")], tmp_path
        )
        reached = stalled.wait(60)
        archiver.stop()
    assert reached, archiver.log.read_text()
    [key] = [key for key in minio.keys(bucket) if not key.startswith("_")]
    assert listed(minio, f"s3://{bucket}") == []
    assert "has no manifest" in run([*VWGATE, "archives", "verify", f"s3://{bucket}/{key}"], env=minio.env, code=1)
    assert_kept(held)


def test_a_store_that_is_slow(held, command, minio):
    store = f"s3://{minio.bucket()}"
    with stalling(minio, b"partNumber=2") as (env, _):
        assert "cannot write s3://" in run(command(store), env=env | {"AWS_TIMEOUT": "2s"}, code=1)
    assert listed(minio, store) == []
    assert_kept(held)


def test_a_store_that_is_full(held, command, minio):
    bucket = minio.bucket()
    quota = json.dumps({"quota": 1024, "size": 1024, "quotatype": "hard"}).encode()
    minio.request("PUT", "/minio/admin/v3/set-bucket-quota", f"bucket={bucket}", quota).raise_for_status()
    assert "cannot write s3://" in run(command(f"s3://{bucket}"), env=minio.env, code=1)
    assert listed(minio, f"s3://{bucket}") == []
    assert_kept(held)


def test_a_disk_that_is_full(held, command, tmp_path):
    output = run(["bash", "-c", 'ulimit -f 4096; exec "$@"', "-", *command(tmp_path)], code=1)
    assert "make room, or set TMPDIR" in output
    assert archives_in(tmp_path) == []
    assert_kept(held)


def test_a_store_that_is_down_or_refuses(held, command, minio):
    store, nowhere = f"s3://{minio.bucket()}", f"127.0.0.1:{free_port()}"
    down = {name: value.replace(minio.address, nowhere) for name, value in minio.env.items()}
    for env in (down, minio.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}):
        assert f"error: cannot use {store}" in run(command(store), env=env, code=1)
    assert_kept(held)


def test_content_that_is_not_held_does_not_pass_for_an_archive(box, tmp_path):
    terminator = archiving_type(box, hold=False)
    space = Space.new(box, terminator)
    space.delete_for(terminator)
    output = vwgate(box.kubeconfig("user-1"), "archive", terminator, "--to", tmp_path, "--plaintext", "--once", code=1)
    assert "vwgate/hold-content" in output
    assert archives_in(tmp_path) == []


def test_at_last_two_copies_write_to_a_bucket_with_object_lock(box, held, command, minio, key):
    space, _ = held
    bucket = minio.bucket(locked=True)
    store, env = f"s3://{bucket}/some/prefix", minio.env | {"KUBECONFIG": box.gateway_kubeconfig}
    copies = [subprocess.Popen(command(store), env=os.environ | minio.env) for _ in range(2)]
    assert 0 in [copy.wait() for copy in copies]  # the slower one may find the workspace released under it
    box.admin.wait_until_gone(space.name)

    items = listed(minio, store)
    assert {(item["cluster"], item["path"]) for item in items} == {(space.cluster, space.path)}
    versions = [key for key in minio.keys(bucket) if "/_" not in key]
    assert len(versions) == len(set(versions)) == 2 * len(items)
    assert {minio.request("HEAD", f"/{bucket}/{one}").headers["x-amz-object-lock-mode"] for one in versions} == {
        "COMPLIANCE"
    }
    run([*VWGATE, "restore", items[0]["url"], "--into", space.path, "--identity", key.file], env=env)
    names = {item["metadata"]["name"] for item in Space(box, space.path).get(CONFIGMAPS)["items"]}
    assert names >= {f"large-{number}" for number in range(12)}
