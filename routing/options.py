"""The query of a list, a watch or a status write, checked as Kubernetes checks it."""

import re
from dataclasses import dataclass

from routing.apierrors import StatusError, excerpt, invalid
from routing.positions import Continuation, check_version, parse_continue
from routing.selectors import Selector, parse_field_selector, parse_label_selector
from routing.targets import Query, first, flag

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


@dataclass(frozen=True, slots=True)
class ListOptions:
    labels: Selector = ()
    fields: Selector = ()
    version: str = ""  # empty for "most recent", 0 for "any"
    exact: bool = False
    limit: int = 0
    continuation: Continuation | None = None
    timeout: int = 0
    bookmarks: bool = False
    initial_events: bool = False  # the watch starts with an ADDED event for each existing object
    mark_initial_events: bool = False  # the client expects a bookmark after those events


def list_options(query: Query, *, watch: bool) -> ListOptions:
    labels = parse_label_selector(first(query, "labelSelector"))
    fields = parse_field_selector(first(query, "fieldSelector"))
    if unknown := [r.key for r in fields if r.key != "metadata.name"]:
        raise StatusError(400, f"field label not supported: {excerpt(unknown[0])}; select by metadata.name or by label")
    limit, timeout = _integer(query, "limit"), _integer(query, "timeoutSeconds")
    version, match, token = (first(query, key) for key in ("resourceVersion", "resourceVersionMatch", "continue"))
    send_initial = flag(query, "sendInitialEvents") if "sendInitialEvents" in query else None
    if problem := _conflict(version, match, token, send_initial, watch=watch):
        raise invalid(*problem, kind="ListOptions")
    check_version(version)
    no_specific_version = version in ("", "0")
    if token and not watch and not no_specific_version:
        raise StatusError(400, "specifying resourceVersion is not allowed when using continue; leave it out")
    return ListOptions(
        labels,
        fields,
        version,
        exact=not watch and (match == "Exact" or (not match and limit > 0 and not no_specific_version)),
        limit=limit,
        continuation=parse_continue(token) if token and not watch else None,
        timeout=timeout,
        bookmarks=flag(query, "allowWatchBookmarks"),
        initial_events=no_specific_version if send_initial is None else send_initial,
        mark_initial_events=bool(send_initial),
    )


def _conflict(
    version: str, match: str, token: str, send_initial: bool | None, *, watch: bool
) -> tuple[str, str] | None:
    """The field and the problem, if the options are a combination that Kubernetes refuses."""
    if send_initial is not None and not watch:
        return "sendInitialEvents", "is forbidden for list"
    rules = (
        (bool(match and token), "is forbidden when continue is provided"),
        (watch and send_initial is not None and match != "NotOlderThan", "must be NotOlderThan with sendInitialEvents"),
        (watch and send_initial is None and bool(match), "is forbidden for watch unless sendInitialEvents is provided"),
        (not watch and bool(match) and not version, "is forbidden unless resourceVersion is provided"),
        (match not in ("", "Exact", "NotOlderThan"), "must be Exact or NotOlderThan"),
        (match == "Exact" and version == "0", 'Exact is forbidden for resourceVersion "0"'),
    )
    return next((("resourceVersionMatch", problem) for broken, problem in rules if broken), None)


def _integer(query: Query, key: str) -> int:
    text = query.get(key, ("0",))[0]
    if not _INTEGER.fullmatch(text) or abs(int(text)) >= 2**63:
        raise StatusError(400, f"{key} must be an integer, not {excerpt(text)}")
    return max(int(text), 0)


@dataclass(frozen=True, slots=True)
class WriteOptions:
    dry_run: bool
    field_manager: str


def write_options(query: Query, *, apply: bool) -> WriteOptions:
    manager = first(query, "fieldManager")
    rules = (
        ("dryRun", any(value != "All" for value in query.get("dryRun", ())), 'the only supported value is "All"'),
        ("fieldManager", apply and not manager, "is required for apply patch"),
        ("fieldManager", len(manager) > 128 or not manager.isprintable(), "must be at most 128 printable characters"),
        ("force", "force" in query and not apply, "may not be specified for non-apply patch"),
        (
            "fieldValidation",
            first(query, "fieldValidation") not in ("", "Ignore", "Warn", "Strict"),
            "must be Ignore, Warn or Strict",
        ),
    )
    for field, broken, problem in rules:
        if broken:
            raise invalid(field, problem, kind="PatchOptions")
    return WriteOptions("dryRun" in query, manager)
