"""A plain Kubernetes control plane, and a real garbage collector for any cluster."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tests.support.kcp import RBAC, ok, unique
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.files import ADMIN_GROUP
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child
from vwgate.sandbox.standin.bootstrap import binding


@contextmanager
def plain_kubernetes(box):
    """Gives the URL of a kube-apiserver that knows the sandbox's CA and users."""
    folder, port = box.directory, free_port()
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    admission = yaml.safe_load((Path(__file__).parents[2] / "deploy/guards-admission.yaml").read_text())
    admission["plugins"][0]["configuration"]["kubeConfigFile"] = str(folder / "webhook.kubeconfig")
    (folder / "admission.yaml").write_text(yaml.safe_dump(admission))
    # It calls webhooks as admin.
    (folder / "webhook.kubeconfig").write_text(
        yaml.safe_dump({"users": [{"name": "*", "user": {"token": box.tokens["admin"]}}]})
    )
    commands = {
        "etcd": (
            *(f"--data-dir={folder}/{unique()}", "--unsafe-no-fsync", f"--listen-peer-urls={peer}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        ),
        "kube-apiserver": (
            *(
                f"--etcd-servers={etcd}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                f"--secure-port={port}",
            ),
            *(
                f"--tls-cert-file={folder}/tls.crt",
                f"--tls-private-key-file={folder}/tls.key",
                "--authorization-mode=RBAC",
            ),
            *(f"--token-auth-file={folder}/tokens.csv", f"--admission-control-config-file={folder}/admission.yaml"),
            *(f"--service-account-{key}-file={folder}/service-accounts.key" for key in ("key", "signing-key")),
            *("--service-account-issuer=https://kubernetes", "--endpoint-reconciler-type=none"),
            "--disable-admission-plugins=ServiceAccount",
        ),
    }
    with ExitStack() as stack:
        for name, flags in commands.items():
            child = Child(f"plain-{name}", (find_binary(name), *flags), folder)
            stack.callback(child.stop)
        client = box.client("shard-admin", f"https://127.0.0.1:{port}")
        await_child(child, lambda: client.get("/readyz").is_success)
        ok(client.post(f"{RBAC}/clusterrolebindings", json=binding({"name": "admins"}, "Group", [ADMIN_GROUP])))
        yield f"https://127.0.0.1:{port}"


@contextmanager
def garbage_collector(box, server):
    command = (
        *(find_binary("kube-controller-manager"), f"--kubeconfig={box.kubeconfig('shard-admin', server)}"),
        *("--controllers=garbagecollector,namespace", "--leader-elect=false", "--secure-port=0"),
        *("--feature-gates=WatchListClient=false", "--kube-api-qps=500", "--kube-api-burst=500"),
    )
    child = Child(unique("collector"), command, box.directory)
    try:
        yield
    finally:
        child.stop()
