"""The alert rules and the dashboard, with a real Prometheus in front of the gateway."""

import json
import re
from pathlib import Path

import httpx
import yaml

from tests.support.chart import dashboard_queries
from tests.support.kcp import RBAC, ok, unique
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child

ROOT = Path(__file__).parents[2]


def scrapers_token(box):
    """A token of a new ServiceAccount in root that has only the role vwgate-metrics."""
    name, roles = unique(), yaml.safe_load_all((ROOT / "deploy/roles.yaml").read_text())
    [role] = [role for role in roles if role["metadata"]["name"] == "vwgate-metrics"]
    binding = {
        "metadata": {"name": name},
        "roleRef": {"kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": name}],
    }
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    box.admin.create("root", f"{RBAC}/clusterroles", role | {"metadata": {"name": name}})
    box.admin.create("root", f"{RBAC}/clusterrolebindings", binding)
    box.admin.create("root", accounts, {"metadata": {"name": name}})
    return box.admin.create("root", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]


def test_the_dashboard_names_only_metrics_that_the_gateway_has(master):
    queries = " ".join(query for panel in dashboard_queries().values() for query in panel)
    assert set(re.findall(r"vwgate_\w+", queries)) <= set(re.findall(r"# TYPE (\w+)", master.get("/metrics").text))


def test_a_real_prometheus_scrapes_the_gateway_and_shows_a_stuck_deletion(box, shard, new_type, tmp_path):
    shard.terminating(terminator := new_type())
    impatient = (ROOT / "deploy/alerts.yaml").read_text().replace("> 1800", "> 1").replace("for: 5m", "for: 0s")
    (tmp_path / "alerts.yaml").write_text(impatient)
    scrape = {
        "job_name": "vwgate",
        "scheme": "https",
        "tls_config": {"ca_file": str(box.ca)},
        "authorization": {"credentials": scrapers_token(box)},
        "static_configs": [{"targets": [box.gateway.removeprefix("https://")]}],
    }
    pace = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": pace, "rule_files": ["alerts.yaml"], "scrape_configs": [scrape]})
    )
    address = f"127.0.0.1:{free_port()}"
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    command = (find_binary("prometheus", "prometheus"), *flags)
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

    def empty_panels():
        def answer(query):
            return ok(httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False))["data"]

        return {title for title, each in dashboard_queries().items() if not all(answer(q)["result"] for q in each)}

    try:
        await_child(prometheus, firing)
        assert firing() == [{"alertname": "WorkspaceDeletionStuck", "name": terminator, "severity": "warning"}]
        # A rate needs a second scrape. No terminator need be overdue.
        wait_for(lambda: empty_panels() <= {"Overdue by terminator"}, "every panel to have data")
    finally:
        prometheus.stop()
