"""The status rule: a controller may remove its own entry from a LogicalCluster's status, and nothing else."""

from typing import Any

from authz.patches import Write
from routing.apierrors import StatusError, excerpt, invalid
from routing.lifecycle import Audience

HELD_CONDITION = "ContentHeld"
OVERDUE_CONDITION = "TerminatorOverdue"
OWN_CONDITIONS = (HELD_CONDITION, OVERDUE_CONDITION)  # those that the gateway writes

_RESERVED_CONDITIONS = ("Workspace", "LogicalCluster", "APIBindings")  # prefixes of those that kcp writes


def status_change(
    current: dict[str, Any], write: Write, audience: Audience, *, allow_conditions: bool
) -> dict[str, Any]:
    """The status fields to write, with their new values. Empty if the write changes nothing."""
    produced = write.result(current)
    _check_preconditions(current["metadata"], produced.get("metadata") or {})
    before, after = _present(current.get("status")), produced.get("status")
    if not isinstance(after, dict | None):
        raise _invalid("status", "must be an object")
    after = _present(after)
    own = audience.lifecycle.field

    change: dict[str, Any] = {}
    if before.get(own) != after.get(own):
        change = release(current, audience)
        if after.get(own, []) != change[own]:
            problem = f'only removing the "{audience.name}" {audience.lifecycle.role} is supported'
            raise _invalid(f"status.{own}", f"Invalid value: {excerpt(after.get(own, []))}: {problem}")
    for field in sorted((before.keys() | after.keys()) - {own}):
        if field == "conditions":
            if _conditions(before.get(field, [])) == _conditions(after.get(field, [])):
                continue
            _check_conditions(before.get(field, []), after.get(field, []), allowed=allow_conditions)
            change[field] = after.get(field, [])
        elif before.get(field) != after.get(field):
            raise _invalid(f"status.{excerpt(field)[1:-1]}", f"may not be changed by {audience}")
    return change


def release(current: dict[str, Any], audience: Audience) -> dict[str, Any]:
    """The change that removes the audience's entry and keeps the others in their order."""
    field = audience.lifecycle.field
    return {field: [entry for entry in current["status"].get(field) or [] if entry != audience.name]}


def _check_preconditions(current: dict[str, Any], named: dict[str, Any]) -> None:
    for key in ("resourceVersion", "uid"):
        if named.get(key) and named[key] != current.get(key):
            raise conflict()


def conflict() -> StatusError:
    return StatusError(
        409,
        'Operation cannot be fulfilled on logicalclusters.core.kcp.io "cluster": the object has been modified; '
        "please apply your changes to the latest version and try again",
        {"name": "cluster", "group": "core.kcp.io", "kind": "logicalclusters"},
    )


def _check_conditions(before: list[Any], after: Any, *, allowed: bool) -> None:
    if not allowed:
        raise _invalid("status.conditions", "may not be changed unless the gateway runs with --allow-status-conditions")
    if not isinstance(after, list) or not all(isinstance(c, dict) and isinstance(c.get("type"), str) for c in after):
        raise _invalid("status.conditions", "must be a list of conditions, each with a type")
    if _reserved(before) != _reserved(after):
        raise _invalid("status.conditions", "the conditions of kcp and of the gateway may not be changed")


def _reserved(conditions: list[dict[str, Any]]) -> list[Any]:
    mine = [
        condition
        for condition in conditions
        if condition["type"].startswith(_RESERVED_CONDITIONS) or condition["type"] in ("Ready", *OWN_CONDITIONS)
    ]
    return sorted(map(_present, mine), key=lambda condition: condition["type"])


def _conditions(conditions: Any) -> Any:
    if not isinstance(conditions, list):
        return conditions
    return [_present(condition) if isinstance(condition, dict) else condition for condition in conditions]


def _present(fields: dict[str, Any] | None) -> dict[str, Any]:
    """Typed clients drop empty fields and others spell them out. Both mean the same."""
    return {key: value for key, value in (fields or {}).items() if value not in (None, "", [])}


def _invalid(field: str, problem: str) -> StatusError:
    return invalid(field, problem, kind="LogicalCluster", group="core.kcp.io", name="cluster")
