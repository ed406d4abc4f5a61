"""The gateway's side of `status`, on a cache that the test fills."""

import json
from types import SimpleNamespace

from proxy.handlers import inspection
from proxy.reports import directory
from routing.route import parse_route
from tests.support.clock import on_virtual_time
from tests.unit.test_scaling import cached_forest, calls_in_each_turn


@on_virtual_time
async def test_other_requests_run_while_it_lists_many_workspaces(monkeypatch):
    async def allows(*_):
        return True

    handler = inspection.Inspection(cached_forest(3000), SimpleNamespace(allows=allows), None, None)
    call = SimpleNamespace(route=parse_route("GET", "/vwgate/v1/workspaces"), user=None)
    with (
        calls_in_each_turn(monkeypatch, inspection, "is_notable") as sifted,
        calls_in_each_turn(monkeypatch, directory, "row_of") as rows,
    ):
        answer = await handler.serve(call)
    assert [row["state"] for row in json.loads(answer.body)["items"]] == ["Retained"] * 300
    assert max(rows.values()) == 1
    assert max(sifted.values()) <= 250
