"""The image that the Dockerfile builds, run with the arguments and volumes that the chart gives it."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil
import pyrage
import pytest

from tests.support.chart import mount, pod_of, render
from tests.support.kcp import CONFIGMAPS, run, vwgate
from vwgate.sandbox import Sandbox
from vwgate.sandbox.processes import Child
from vwgate.sandbox.sandbox import await_child

ROOT = Path(__file__).parents[2]
USER = 65532


@pytest.fixture(scope="module")
def config(buildah, image):
    return json.loads(run([*buildah, "inspect", "--type=image", image]))["OCIv1"]["config"]


@pytest.fixture(scope="module")
def in_container(buildah, image):
    """Makes the command that runs a program in the image, as the image's own user."""
    container = run([*buildah, "from", "--pull-never", image]).strip()
    return lambda *words, options=(): [*buildah, "run", "--isolation=chroot", *options, container, "--", *words]


@pytest.fixture
def start_pod(in_container, config, tmp_path):
    started = []

    def start(deployment, secrets, *flags):
        """Returns the child that runs the pod's container, and the folder that has its volumes."""
        root = tmp_path / deployment["metadata"]["name"]
        mount(deployment, secrets, root)
        [container] = pod_of(deployment)["containers"]
        for path in root.rglob("*"):  # as the pod's fsGroup and the volumes' modes have it
            os.chown(path, 0, pod_of(deployment)["securityContext"]["fsGroup"])
            path.chmod(0o770 if path.is_dir() else 0o440)
        volumes = [
            f"--volume={root}{each['mountPath']}:{each['mountPath']}:{'ro' if each.get('readOnly') else 'rw'}"
            for each in container["volumeMounts"]
        ]
        command = in_container(*config["Entrypoint"], *container["args"], *flags, options=volumes)
        started.append(Child(root.name, command, tmp_path))
        return started[-1], root

    yield start
    for child in started:  # buildah starts the container in a session of its own
        with suppress(psutil.NoSuchProcess):
            for process in reversed(psutil.Process(child.process.pid).children(recursive=True)):
                process.kill()
        child.stop(grace=5)


def test_the_dockerfile_is_clean():
    run(["hadolint", ROOT / "Dockerfile"])


def test_the_image_has_the_commands_and_no_means_to_change_itself(in_container, config):
    assert "serve" in run(in_container(*config["Entrypoint"], *config["Cmd"]))
    assert "sandbox" in run(in_container(*config["Entrypoint"], "demo"), code=1)
    assert run(in_container("id", "-u")).strip() == str(USER)
    assert "Permission denied" in run(in_container("touch", "/opt/vwgate/bin/vwgate"), code=1)
    assert "No module named pip" in run(in_container("/opt/vwgate/bin/python", "-m", "pip"), code=1)


def test_the_images_gateway_holds_a_workspace_until_its_archiver_has_saved_it(start_pod, tmp_path):
    key = pyrage.x25519.Identity.generate()
    (tmp_path / "key.txt").write_text(str(key))
    archiver = {
        "enabled": True,
        "terminator": "root:archived",
        "to": "/archives",
        "recipients": [str(key.to_public())],
        "kubeconfigSecret": "archiver",
        "extraVolumes": [{"name": "archives", "persistentVolumeClaim": {"claimName": "archives"}}],
        "extraVolumeMounts": [{"name": "archives", "mountPath": "/archives"}],
    }
    objects = render({"kubeconfigContext": "shard-base", "archiver": archiver})
    with Sandbox(tmp_path / "sandbox") as box:
        box.children["gateway"].stop()  # the image's takes its place
        secrets = {
            "vwgate-kubeconfig": {"kubeconfig": box.admin_kubeconfig.read_bytes()},
            "vwgate-tls": {name: (box.directory / name).read_bytes() for name in ("tls.crt", "tls.key")},
            "archiver": {"kubeconfig": box.kubeconfig("user-1").read_bytes()},
        }
        loopback = ("--bind-address=127.0.0.1", f"--secure-port={box.gateway.rpartition(':')[2]}")
        gateway, _ = start_pod(objects["Deployment/vwgate"], secrets, *loopback, "--shutdown-delay-duration=0s")
        client = box.client("shard-admin")
        await_child(gateway, lambda: client.get("/readyz").is_success)
        *_, server = psutil.Process(gateway.process.pid).children(recursive=True)
        assert ("serve" in server.cmdline(), set(server.uids())) == (True, {USER})

        rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
        terminator = box.admin.create_type("archived", hold=True, terminator=True, terminatorPermissions=rules)
        box.admin.grant("user-1", terminator)
        cluster = box.admin.create_workspace("shop", terminator)
        box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}})
        box.admin.delete_workspace("shop")
        child, volumes = start_pod(objects["Deployment/vwgate-archiver"], secrets)
        await_child(child, lambda: box.admin.workspace("shop") is None)

        [archive] = (volumes / "archives").rglob("*.age")
        assert archive.stat().st_uid == USER
        restore = ("restore", archive, "--into=root:copy", f"--identity={tmp_path}/key.txt", "--dry-run")
        assert "ledger" in vwgate(box.gateway_kubeconfig, *restore)

        server.terminate()
        assert gateway.process.wait(30) == 0
        assert "Traceback" not in gateway.log.read_text() + child.log.read_text()
