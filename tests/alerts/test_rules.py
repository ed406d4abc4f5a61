"""deploy/alerts.yaml, evaluated by Prometheus's own promtool."""

import shutil
from pathlib import Path

import yaml

from tests.support.kcp import run

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/alerts.yaml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
DAY, RISING = "86400x10", "0+1x10"


def oldest(state):
    return {f'vwgate_oldest_deletion_seconds{{state="{state}"}}': DAY, f'vwgate_deletions{{state="{state}"}}': "1x10"}


CASES = [
    ({"vwgate_content_lost_total": RISING}, "WorkspaceDeletedWithoutItsHold"),
    ({'vwgate_hold_steps_total{step="missed"}': RISING}, "WorkspaceDeletedWithoutItsHold"),
    ({'vwgate_hold_steps_total{step="restore"}': RISING}, "WorkspaceTerminatorRestored"),
    ({'vwgate_hold_steps_total{step="skip"}': RISING}, "WorkspaceTerminatorSkipped"),
    ({'vwgate_hold_steps_total{step="lift"}': RISING, "vwgate_content_lost_total": "3x10"}, None),
    ({'vwgate_oldest_waiting_seconds{role="terminator",name="root:a"}': DAY}, "WorkspaceDeletionStuck"),
    ({'vwgate_overdue_workspaces{name="root:a"}': "1x10"}, "WorkspaceTerminatorOverdue"),
    (oldest("finalizing"), "WorkspaceFinalizerStuck"),
    (oldest("pending"), "WorkspaceDeletionPending"),
    (oldest("undeleting"), "WorkspaceDeletionPending"),
    (oldest("held"), "WorkspaceDeletionStalled"),
    (oldest("waiting_for_children"), None),
    (oldest("retained") | oldest("legal_hold"), None),
    ({'vwgate_index_age_seconds{shard="root"}': DAY}, "VwgateShardSilent"),
    ({'vwgate_watch_age_seconds{shard="root",resource="workspacetypes"}': DAY}, "VwgateWatchStale"),
    ({'vwgate_watch_age_seconds{shard="root",resource="workspacetypes"}': "6x10"}, None),
    ({'vwgate_inactive_clusters{shard="root"}': "1x10"}, "VwgateClusterInactive"),
    ({'vwgate_unreadable_objects{shard="root"}': "1x10"}, "VwgateObjectUnreadable"),
    ({"vwgate_failing_holds": "1x10"}, "VwgateHoldsFailing"),
    ({"vwgate_audit_failures_total": RISING}, "VwgateAuditFailing"),
    ({"vwgate_watchers": "stale"}, "VwgateAbsent"),
]


def test_each_alert_fires_for_its_cause_and_no_other(tmp_path):
    promtool = shutil.which("promtool")
    assert promtool, "put promtool on PATH; it comes with Prometheus"
    tests = [
        {
            "name": " ".join(series),
            "interval": "1m",
            "input_series": [{"series": k, "values": v} for k, v in ({"vwgate_watchers": "0x10"} | series).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "10m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for series, alert in CASES
    ]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    assert "SUCCESS" in run([promtool, "test", "rules", tmp_path / "tests.yaml"])
    assert {alert for _, alert in CASES if alert} == ALERTS.keys()
