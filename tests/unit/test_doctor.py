from datetime import timedelta

import msgspec
import pytest
import yaml

from proxy.api.records import State
from proxy.reports.overview import Oddity, Overview
from proxy.reports.status_row import Surroundings, row_of
from tests.support.guards import DEPLOY
from tests.support.pairs import THEN, pair, record
from vwgate.kubeconfig import Connection
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.doctor.checks import type_problems
from vwgate.ops.doctor.history_check import webhook_gaps
from vwgate.ops.doctor.holds import overview_findings
from vwgate.ops.doctor.webhook_coverage import WebhookEntry
from vwgate.ops.policies import documents, is_within

HOLD = {"vwgate/hold-content": "true"}


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        pytest.param(HOLD | {"vwgate/stage": "10", "vwgate/retain-for": "7d"}, [], id="readable"),
        pytest.param({"vwgate/hold-content": "True"}, [("warn", True, '"true" or "false"')], id="misspelt-hold"),
        pytest.param(HOLD | {"vwgate/stage": "one"}, [("fail", True, "an integer")], id="stage"),
        pytest.param({"vwgate/retain-for": "a week; or so"}, [("fail", True, "2h or 7d")], id="retention"),
        pytest.param({"vwgate/retain_for": "7d"}, [("fail", True, "vwgate/retain-for?")], id="misspelt-key"),
        pytest.param({"vwgate/x; y": "7d"}, [("fail", True, "remove it")], id="unknown-key"),
        pytest.param({"vwgate/stage": "1"}, [("warn", False, "remove vwgate/stage")], id="stage-without-a-hold"),
        pytest.param({"vwgate/include-children": "true"}, [("warn", False, "include-children")], id="children-too"),
    ],
)
def test_annotations(annotations, expected):
    metadata = {"name": "archive", "annotations": {"kcp.io/cluster": "root"} | annotations}
    found = [*type_problems({"metadata": metadata, "spec": {"terminator": True}})]
    assert [(one.result, one.fails) for one in found] == [wanted[:2] for wanted in expected]
    assert all(one.remedy.endswith(wanted[2]) for one, wanted in zip(found, expected, strict=True))


def test_inactive_clusters_and_unreadable_records_are_named():
    lines = CommandLines(Connection(), "https://gateway")
    overview = Overview(inactive=[Oddity("root:a", "c1", "east")], unreadable=[Oddity("root:b", "c2", "", "version 3")])
    inactive, unreadable = overview_findings(overview, lines)
    assert (inactive.result, unreadable.result) == ("fail", "fail")
    assert all(word in inactive.detail for word in ("root:a", "c1", 'shard "east"'))
    assert all(word in unreadable.detail for word in ("root:b", "version 3"))
    assert [one.result for one in overview_findings(Overview(), lines)] == ["ok"]


def test_postponed_ends_and_unconfirmed_workspaces_are_named():
    lines = CommandLines(Connection(), "https://gateway")
    late = record(
        state=State.RETAINED, deleted_at=THEN, retention={"root:t": "1h"}, retained_until=THEN + timedelta(days=2)
    )
    row = row_of(pair(late), Surroundings("root:a"), THEN)
    overview = Overview(items=[row], unconfirmed=[Oddity("root:b", "", "", "it claims c1; set the owner back")])
    postponed, unconfirmed, _ = overview_findings(overview, lines)
    assert (postponed.result, unconfirmed.result, unconfirmed.remedy) == ("warn", "fail", "set the owner back")
    assert all(word in postponed.detail for word in ("root:a", "2020-01-03T00:00:00Z"))
    assert "root:b" in unconfirmed.detail


@pytest.mark.parametrize(
    ("edit", "current"),
    [
        pytest.param(lambda spec: spec["matchConstraints"].update(matchPolicy="Equivalent"), True, id="defaulted"),
        pytest.param(lambda spec: spec["validations"].pop(), False, id="lacks-a-rule"),
        pytest.param(lambda spec: spec["variables"][0].update(expression="true"), False, id="another-expression"),
    ],
)
def test_a_policy_is_compared_with_this_release_s(edit, current):
    installed = documents()[0]["spec"]
    edit(installed)
    assert is_within(documents()[0]["spec"], installed) is current


@pytest.mark.parametrize(
    ("entries", "gap"),
    [
        pytest.param(slice(None), None, id="as-shipped"),
        pytest.param(slice(2), "leaves out some", id="without-the-control-plane"),
        pytest.param(slice(1, 2), "will have no user", id="only-writes"),
    ],
)
def test_the_history_needs_a_webhook_for_every_delete_of_a_workspace(entries, gap):
    shipped = yaml.safe_load((DEPLOY / "guards-webhook.yaml").read_text())["webhooks"]
    found = webhook_gaps(msgspec.convert(shipped[entries], list[WebhookEntry]))
    assert [(one.fails, f"{gap}" in one.detail) for one in found] == ([(False, True)] if gap else [])
