"""The dashboard's queries, evaluated by promtool. tests/e2e/test_deployment.py runs them on a gateway's own metrics."""

import json

from tests.support.chart import CHART, dashboard_queries, render

# What each of two replicas reports.
SERIES = {
    'vwgate_deletions{state="held"}': "3x10",
    'vwgate_deletions{state="finalizing"}': "1x10",
    'vwgate_deletions{state="retained"}': "20x10",
    'vwgate_deletions{state="legal_hold"}': "5x10",
    'vwgate_oldest_deletion_seconds{state="held"}': "90x10",
    'vwgate_oldest_deletion_seconds{state="retained"}': "86400x10",
    'vwgate_waiting_workspaces{role="terminator",name="root:a"}': "3x10",
    'vwgate_oldest_waiting_seconds{role="terminator",name="root:a"}': "80x10",
    'vwgate_overdue_workspaces{name="root:a"}': "2x10",
    'vwgate_overdue_workspaces{name="root:b"}': "4x10",
    'vwgate_hold_steps_total{step="skip"}': "1x10",
    'vwgate_hold_steps_total{step="lift"}': "0+1x10",
    'vwgate_index_age_seconds{shard="root"}': "6x10",
    'vwgate_requests_total{route="list",code="200"}': "0+60x10",
    "vwgate_legal_holds": "7x10",
    "vwgate_content_lost_total": "0+1x10",
    "vwgate_failing_holds": "1x10",
    "vwgate_watchers": "9x10",
    "vwgate_paused": "1x10",
    "vwgate_postponed_retentions": "2x10",
    "vwgate_unconfirmed_workspaces": "3x10",
    'vwgate_clock_skew_seconds{shard="root"}': "-70x10",
}
SHOWN = {
    "Waiting": {"{}": 4},
    "Longest wait": {"{}": 90},
    "Retained": {"{}": 20},
    "Legal holds": {"{}": 7},
    "Overdue": {"{}": 6},
    "Content lost": {"{}": 20},
    "Workspaces by controller": {'{role="terminator",name="root:a"}': 3},
    "Longest wait by controller": {'{role="terminator",name="root:a"}': 80},
    "Deletions by state": {'{state="held"}': 3, '{state="finalizing"}': 1},
    "Longest time by state": {'{state="held"}': 90},
    "Retained workspaces": {'{state="retained"}': 20, '{state="legal_hold"}': 5},
    "Longest retained": {'{state="retained"}': 86400},
    "Overdue by terminator": {'{name="root:a"}': 2, '{name="root:b"}': 4},
    "Skipped, restored and missed in the last hour": {'{step="skip"}': 0},
    "Watch age by shard": {'{shard="root"}': 6},
    "Requests by code": {'{code="200"}': 2},
    "Failing holds": {"{}": 1},
    "Paused": {"{}": 1},
    "Postponed retentions": {"{}": 2},
    "Unconfirmed workspaces": {"{}": 3},
    "Clock skew": {'{instance="a",shard="root"}': -70, '{instance="b",shard="root"}': -70},
}


def test_each_panel_shows_the_right_figure_for_two_replicas(promtool):
    targets = ('{job="vwgate",instance="a"}', '{job="vwgate",instance="b"}', '{job="another"}')
    series = [
        {"series": (name + target).replace("}{", ","), "values": "1000+1x10" if "another" in target else values}
        for name, values in SERIES.items()
        for target in targets
    ]
    checks = [
        {
            "expr": query,
            "eval_time": "10m",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in SHOWN[title].items()],
        }
        for title, queries in dashboard_queries().items()
        for query in queries
    ]
    assert "SUCCESS" in promtool(
        {"groups": []}, [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    )
    assert dashboard_queries().keys() == SHOWN.keys()


def test_the_chart_hands_the_dashboard_to_grafanas_sidecar():
    config_map = render({"monitoring": {"dashboard": {"enabled": True}}})["ConfigMap/vwgate-dashboard"]
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(config_map["data"]["vwgate.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
