"""The chart and the alert rules, against real servers."""

import json
import re
from pathlib import Path

import httpx
import yaml

from tests.support.kcp import APPLY, ok, run, unique
from vwgate.cli import main
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child

ROOT = Path(__file__).parents[2]


def test_the_chart_is_valid_restricted_and_passes_only_real_flags(box, kubernetes):
    settings = "image.repository=vwgate,clientCASecret=a,frontProxyCASecret=b,shardKubeconfigSecrets.beta=c"
    rendered = run(
        [find_binary("helm", "kubernetes-helm"), "template", "vwgate", ROOT / "deploy/chart", "--set", settings]
    )
    documents = {document["kind"]: document for document in yaml.safe_load_all(rendered)}
    assert documents.keys() == {"Deployment", "Service", "PodDisruptionBudget"}
    client, namespace = box.client("shard-admin", kubernetes), unique()
    ok(
        client.post(
            "/api/v1/namespaces",
            json={"metadata": {"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}},
        )
    )
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "vwgate"},
        "spec": documents["Deployment"]["spec"]["template"]["spec"],
    }
    for document in (*documents.values(), pod):
        api = "api" if document["apiVersion"] == "v1" else "apis"
        path = f"/{api}/{document['apiVersion']}/namespaces/{namespace}/{document['kind'].lower()}s/vwgate"
        ok(client.patch(f"{path}?dryRun=All&fieldManager=test&fieldValidation=Strict", json=document, headers=APPLY))
    [container] = pod["spec"]["containers"]
    flags = {flag for option in main.commands["serve"].params for flag in option.opts}
    assert {argument.partition("=")[0] for argument in container["args"][1:]} <= flags
    mounted = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert set(re.findall(r"(/etc/vwgate/[^/]+)/", " ".join(container["args"]))) == mounted - {"/tmp"}


def test_a_real_prometheus_scrapes_the_gateway_and_alerts_on_a_stuck_deletion(box, shard, new_type, tmp_path):
    shard.terminating(terminator := new_type())
    impatient = (ROOT / "deploy/alerts.yaml").read_text().replace("> 1800", "> 1").replace("for: 5m", "for: 0s")
    (tmp_path / "alerts.yaml").write_text(impatient)
    scrape = {
        "job_name": "vwgate",
        "scheme": "https",
        "tls_config": {"ca_file": str(box.ca)},
        "authorization": {"credentials": box.tokens["shard-admin"]},
        "static_configs": [{"targets": [box.gateway.removeprefix("https://")]}],
    }
    pace = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": pace, "rule_files": ["alerts.yaml"], "scrape_configs": [scrape]})
    )
    address = f"127.0.0.1:{free_port()}"
    command = (find_binary("prometheus", "prometheus"), f"--web.listen-address={address}")
    prometheus = Child("prometheus", command, tmp_path, cwd=tmp_path)

    def firing():
        alerts = (
            httpx.get(f"http://{address}/api/v1/alerts", trust_env=False).raise_for_status().json()["data"]["alerts"]
        )
        return [
            alert["labels"]
            for alert in alerts
            if alert["state"] == "firing" and alert["labels"].get("name") == terminator
        ]

    try:
        await_child(prometheus, firing)
        assert firing() == [{"alertname": "WorkspaceDeletionStuck", "name": terminator, "severity": "warning"}]
    finally:
        prometheus.stop()
