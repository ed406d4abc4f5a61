"""The gateway, its alert rules and its docs name the same metrics."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/alerts.yaml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}


def test_the_gateway_has_each_metric_that_a_rule_reads_and_the_docs_have_all(master):
    served = set(re.findall(r"(?m)^# TYPE (vwgate_\w+)(?<!_created) ", master.get("/metrics").text))
    assert {name for rule in ALERTS.values() for name in re.findall(r"vwgate_\w+", rule["expr"])} <= served
    assert [name for name in served if f"`{name}`" not in (ROOT / "docs/operate/monitoring.md").read_text()] == []
    assert [name for name in ALERTS if f"`{name}`" not in (ROOT / "docs/operate/runbook.md").read_text()] == []
