"""The chart, its alert rules and its dashboard, checked by Helm, promtool and a real API server."""

import io
import os
import shutil
import zipfile

import httpx
import pytest
import yaml

from tests.support.kcp import ok, run
from tests.support.kubernetes import plain_kubernetes
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.files import write_credentials

# Both projects publish their CRDs in their Go modules.
CRDS = {
    ("github.com/cert-manager/cert-manager", "v1.20.2"): ["deploy/crds/cert-manager.io_certificates.yaml"],
    ("github.com/prometheus-operator/prometheus-operator", "v0.85.0"): [
        "example/prometheus-operator-crd/monitoring.coreos.com_servicemonitors.yaml",
        "example/prometheus-operator-crd/monitoring.coreos.com_prometheusrules.yaml",
    ],
}
GO_PROXY = os.environ.get("GOPROXY", "").split(",")[0] or "https://proxy.golang.org"


def published_crds():
    for (module, version), paths in CRDS.items():
        answer = httpx.get(f"{GO_PROXY}/{module}/@v/{version}.zip", follow_redirects=True, timeout=120)
        with zipfile.ZipFile(io.BytesIO(answer.raise_for_status().content)) as files:
            yield from (yaml.safe_load(files.read(f"{module}@{version}/{path}")) for path in paths)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The kubeconfig of a Kubernetes with those CRDs, whose namespace kcp admits only restricted pods."""
    box = Sandbox(tmp_path_factory.mktemp("cluster"), kcp="")  # for its certificates and users; it is not started
    box.tokens = write_credentials(box.directory)
    with plain_kubernetes(box) as url, box.client("shard-admin", url) as client:
        restricted = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        ok(client.post("/api/v1/namespaces", json={"metadata": {"name": "kcp", "labels": restricted}}))
        for crd in published_crds():
            ok(client.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=crd))
            path = f"/apis/{crd['spec']['group']}/v1/{crd['spec']['names']['plural']}"
            wait_for(lambda path=path: client.get(path).is_success, path)
        yield box.kubeconfig("shard-admin", url)


@pytest.fixture
def promtool(tmp_path):
    """Runs Prometheus's unit tests on some rules."""
    assert shutil.which("promtool"), "put promtool on PATH; it comes with Prometheus"

    def check(rules, tests):
        (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
        (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
        return run(["promtool", "test", "rules", tmp_path / "tests.yaml"])

    return check
