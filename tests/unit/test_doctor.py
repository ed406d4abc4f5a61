import pytest

from proxy.client.overview import Oddity, Overview
from vwgate.kubeconfig import Connection
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.doctor import type_problems
from vwgate.ops.hold_checks import overview_findings

HOLD = {"vwgate/hold-content": "true"}


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        pytest.param(HOLD | {"vwgate/stage": "10", "vwgate/retain-for": "7d"}, [], id="readable"),
        pytest.param({"vwgate/hold-content": "True"}, [("warn", True, '"true" or "false"')], id="misspelt-hold"),
        pytest.param(HOLD | {"vwgate/stage": "one"}, [("fail", True, "an integer")], id="stage"),
        pytest.param({"vwgate/retain-for": "a week; or so"}, [("fail", True, "2h or 7d")], id="retention"),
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
