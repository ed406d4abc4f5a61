import pytest

from routing.apierrors import StatusError
from routing.operations import Operation, parse_operation
from routing.route import parse_route


def parsed(line):
    route = parse_route(*line.split())
    return parse_operation(route.method, route.segments)


@pytest.mark.parametrize(
    ("line", "operation", "workspace"),
    [
        ("GET /vwgate/v1/workspaces", Operation.STATUS, ""),
        ("GET /vwgate/v1/workspaces/root:a", Operation.WHY, "root:a"),
        ("POST /vwgate/v1/workspaces/purge/undelete", Operation.UNDELETE, "purge"),
        ("POST /vwgate/v1/workspaces/c1/purge", Operation.PURGE, "c1"),
        ("POST /vwgate/v1/workspaces/c1/legalholds", Operation.SET_LEGAL_HOLD, "c1"),
        ("DELETE /vwgate/v1/workspaces/c1/legalholds", Operation.CLEAR_LEGAL_HOLDS, "c1"),
        ("GET /vwgate/v1/legalholds", Operation.LIST_LEGAL_HOLDS, ""),
        ("DELETE /vwgate/v1/pause", Operation.RESUME, ""),
    ],
)
def test_the_gateway_and_the_commands_agree(line, operation, workspace):
    assert parsed(line) == (operation, workspace)
    assert f"{operation.method} {operation.target(workspace)}" == line


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("GET /vwgate/v1/workspaces/c1/purge", 404),
        ("POST /vwgate/v1/workspaces/c1/purge/now", 404),
        ("GET /vwgate/v1/legalholds/c1", 404),
        ("GET /vwgate/v1", 404),
        ("POST /vwgate/v1/workspaces/*/purge", 400),
    ],
)
def test_anything_else_is_refused(line, code):
    with pytest.raises(StatusError) as refusal:
        parsed(line)
    assert refusal.value.code == code
