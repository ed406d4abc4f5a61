"""deploy/alerts.yaml and the chart's PrometheusRule, evaluated by Prometheus's own promtool."""

from pathlib import Path

import yaml

from tests.support.chart import render

ROOT = Path(__file__).parents[2]
RULES = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())
DAY, RISING = "86400x10", "0+1x10"


def oldest(state):
    return {f'vwgate_oldest_deletion_seconds{{state="{state}"}}': DAY, f'vwgate_deletions{{state="{state}"}}': "1x10"}


CASES = [
    ({"vwgate_content_lost_total": RISING}, "WorkspaceDeletedWithoutItsHold"),
    ({'vwgate_hold_steps_total{step="missed"}': RISING}, "WorkspaceDeletedWithoutItsHold"),
    ({'vwgate_hold_steps_total{step="restore"}': RISING}, "WorkspaceTerminatorRestored"),
    ({'vwgate_hold_steps_total{step="skip"}': RISING}, "WorkspaceTerminatorSkipped"),
    ({'vwgate_hold_steps_total{step="lift"}': RISING, "vwgate_content_lost_total": "3x10"}, None),
    ({"vwgate_postponed_retentions": "0x9 1"}, "WorkspaceRetentionPostponed"),
    ({"vwgate_unconfirmed_workspaces": "1x10"}, "WorkspaceUnconfirmed"),
    (
        {"vwgate_unconfirmed_workspaces": "0x8 1 1", "vwgate_postponed_retentions": "0x10", "vwgate_paused": "0x10"},
        None,
    ),
    ({'vwgate_clock_skew_seconds{shard="root"}': "61x10"}, "VwgateClockSkew"),
    ({'vwgate_clock_skew_seconds{shard="root"}': "-61x10"}, "VwgateClockSkew"),
    ({'vwgate_clock_skew_seconds{shard="root"}': "59x10", 'vwgate_clock_skew_seconds{shard="a"}': "-59x10"}, None),
    ({"vwgate_paused": "1x10"}, "VwgatePaused"),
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


def scraped(series, labels):
    """The series of a running gateway, with the labels that Prometheus gives its target."""
    return [
        {"series": f"{name}{{{labels}}}".replace("}{", ","), "values": values}
        for name, values in ({"vwgate_watchers": "0x10"} | series).items()
    ]


def case(series, alert):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "10m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    return {"name": series[-1]["series"], "interval": "1m", "input_series": series, "promql_expr_test": [firing]}


def test_each_alert_fires_for_its_cause_and_no_other(promtool):
    assert "SUCCESS" in promtool(RULES, [case(scraped(series, 'job="a"'), alert) for series, alert in CASES])
    assert {alert for _, alert in CASES if alert} == {rule["alert"] for rule in RULES["groups"][0]["rules"]}


def test_the_charts_alerts_fire_for_their_own_release_only(promtool):
    rules = render({"monitoring": {"enabled": True, "tokenSecret": "a"}})["PrometheusRule/vwgate"]["spec"]
    ours, theirs = 'namespace="kcp",service="vwgate"', 'namespace="staging",service="vwgate"'
    well = {'vwgate_index_age_seconds{shard="root"}': "1x10"}
    tests = [case(scraped(well, theirs) + scraped(series, ours), alert) for series, alert in CASES]
    tests += [case(scraped({}, ours) + scraped(series, theirs), None) for series, _ in CASES]
    assert "SUCCESS" in promtool(rules, tests)


def test_the_alerts_of_the_backup(promtool):
    backup = {"enabled": True, "to": "s3://a", "plaintext": True}
    rules = render({"monitoring": {"enabled": True, "tokenSecret": "a"}, "backup": backup})["PrometheusRule/vwgate"]
    hour = 3600
    cases = [  # the times of its creation, its last start and its last success, and whether it runs now
        ((-99 * hour, -2 * hour, -hour, 0), None),
        ((-99 * hour, -hour, -24 * hour, 1), None),
        ((-hour, None, None, 0), None),
        ((-99 * hour, -hour, -24 * hour, 0), "VwgateBackupFailed"),
        ((-2 * hour, -hour, None, 0), "VwgateBackupFailed"),
        ((-99 * hour, -28 * hour, -27 * hour, 0), "VwgateBackupMissing"),
        ((-27 * hour, None, None, 0), "VwgateBackupMissing"),
        ((None, None, None, None), "VwgateBackupMissing"),
    ]
    names = ("created", "status_last_schedule_time", "status_last_successful_time", "status_active")

    def series(values, namespace):
        labels = f'{{namespace="{namespace}",cronjob="vwgate-backup"}}'
        known = [(name, value) for name, value in zip(names, values, strict=True) if value is not None]
        return [{"series": f"kube_cronjob_{name}{labels}", "values": f"{value}x10"} for name, value in known]

    others = scraped({}, 'namespace="kcp",service="vwgate"') + series(cases[0][0], "staging")
    assert "SUCCESS" in promtool(
        rules["spec"], [case(others + series(values, "kcp"), alert) for values, alert in cases]
    )
