"""The history of a deletion: as it is stored, as its writers merge it, and as it is asked for."""

import json
from contextlib import suppress
from datetime import datetime, timedelta
from types import SimpleNamespace

import atheris
import msgspec

from proxy.api.decoding import decode
from proxy.api.durations import timestamp
from proxy.api.history import (
    CLUSTER_LABEL,
    MAX_REASON,
    PATH_LABEL,
    Archive,
    ConfigMap,
    Deletion,
    Outcome,
    Step,
    UnreadableHistoryError,
    config_map,
    merged,
    parse_deletion,
    path_hash,
)
from proxy.handlers.history_reader import HistoryReader, _since
from proxy.http.dry_run import is_dry_delete
from routing.selectors import matches, parse_label_selector
from routing.targets import first, parse_query
from tests.fuzz.inputs import AT, EDGES

START = datetime.fromisoformat(AT)
STEPS = ("delete", "purge", "undelete", "legal-hold-set", "legal-hold-cleared", "release", "skip", "lift")


def depth(terminator):
    return terminator.count(":")


def stored(document):
    return decode(json.dumps(document).encode(), ConfigMap)


def deletions(data):
    """What can be read can be shown, and is the same after it was written again."""
    before = stored({"metadata": {}, "data": {"deletion.json": data.decode(errors="replace")}})
    try:
        deletion = parse_deletion(before)
    except UnreadableHistoryError:
        return
    assert parse_deletion(stored(config_map(deletion, before))) == deletion
    for moment in (deletion.deleted_at, deletion.last_step_at, *(step.at for step in deletion.steps)):
        timestamp(moment)
    assert [step.step for step in merged(deletion, deletion, depth).steps].count("delete") == 1


def _telling(choices):
    def one(*options):
        return choices.PickValueInList([*options])

    def moment():
        return START + timedelta(seconds=choices.ConsumeIntInRange(0, 40))

    def step():
        terminator = "root:" * one(1, 2) + str(choices.ConsumeIntInRange(0, 40))
        kind = one(*STEPS)
        if kind == "lift":
            return Step(moment(), kind)
        return Step(moment(), kind, user(), one("", "r" * 2000), terminator * (kind in ("release", "skip")))

    def user():
        return one("", "a", "b", "c" * 400)

    outcome = one(None, *Outcome)
    return Deletion(
        path=one("a", "root:a"),
        cluster="c",
        type="root:t",
        uid="u",
        parent="root",
        deleted_at=START,
        outcome=outcome,
        changed_at=outcome and moment(),
        **{field: tuple(filter(None, [user()])) for field in ("relayed", "reviewed")},
        steps=tuple(step() for _ in range(one(0, 1, 3, 40))),
    )


def merges(data):
    """Writers come late, twice and in any order. No step is doubled, invented or silently lost."""
    choices = atheris.FuzzedDataProvider(data)
    tellings, whole = [_telling(choices) for _ in range(choices.ConsumeIntInRange(1, 4))], None
    for telling in tellings:
        whole = merged(whole, telling, depth)
        assert whole.truncated or merged(whole, telling, depth) == whole
    kinds = [step.step for step in whole.steps]
    assert (kinds.count("delete"), kinds.count("lift") <= 1, len(kinds) <= 66) == (1, True, True)
    assert len({*whole.steps}) == len(whole.steps)
    assert all(len(step.reason) <= MAX_REASON for step in whole.steps if step.step != "delete")

    def acts(steps):
        return {step.terminator or (step.at, step.step) for step in steps if step.step not in ("delete", "lift")}

    told = acts(step for telling in tellings for step in telling.steps)
    assert acts(whole.steps) <= told if whole.truncated else acts(whole.steps) == told
    ends = [telling for telling in tellings if telling.outcome]
    assert whole.outcome == (max(reversed(ends), key=lambda one: one.changed_at).outcome if ends else None)
    users = {*(one for t in tellings for one in t.relayed)} or {*(one for t in tellings for one in t.reviewed)}
    assert whole.steps[kinds.index("delete")].by == (users.pop()[:320] if len(users) == 1 else "")


def reasons(data):
    """A release's reason names exactly one archive, the one that the archiver put there."""
    reason = data.decode(errors="replace")
    found = Step(START, "release", reason=reason, terminator="root:a").archive
    assert found is None or (found.as_reason(), len(bytes.fromhex(found.sha256))) == (reason, 32)
    if reason.isprintable():
        archive = Archive(reason, "0" * 64)
        assert Step(START, "release", reason=archive.as_reason(), terminator="root:a").archive == archive
        assert Step(START, "purge", reason=archive.as_reason()).archive is None


def history_queries(data):
    """A caller's text adds nothing to the selector, which finds its workspace's entries and no other's."""
    query = parse_query(data.decode(errors="replace"))
    if since := _since(first(query, "since")):
        assert _since(since.isoformat()) == since
        assert since.utcoffset() is not None
    if workspace := first(query, "workspace"):
        selector = parse_label_selector(HistoryReader(SimpleNamespace(path_of=str), None)._selector(workspace))
        assert len(selector) == 1
        assert not matches(selector, {CLUSTER_LABEL: f"{workspace}x", PATH_LABEL: path_hash(f"{workspace}:x")})
        assert (
            matches(selector, {CLUSTER_LABEL: workspace, PATH_LABEL: path_hash(workspace)}) or workspace[:5] == "user:"
        )


def dry_deletes(data):
    """No DELETE that kcp carries out passes for a dry run, which would leave its user out of the history."""
    is_dry = is_dry_delete({"dryRun": ("All",)}, data)
    with suppress(ValueError, RecursionError):
        assert not is_dry or msgspec.json.decode(data, type=dict).get("dryRun")


DELETION = msgspec.to_builtins(merged(None, _telling(atheris.FuzzedDataProvider(bytes(range(3, 200, 2)))), depth))
SEEDS = {
    deletions: [json.dumps(DELETION | {"deletedAt": at, "later": [1]}) for at in (AT, *EDGES)],
    merges: [bytes(range(256)), bytes(range(3, 256, 4)) * 20],
    history_queries: [f"workspace={name}&since={AT}" for name in ("root:a:b", "c", "user:a", "system:a", "a" * 63)],
    dry_deletes: [
        '{"kind":"DeleteOptions","dryRun":["All"],"dryRun":[]}',
        '{"a":{"dryRun":["All"]},"<<":{}}',
        "dryRun: [All]",
    ],
    reasons: [Archive("s3://bucket/c/a.tar.zst.age", "f" * 64).as_reason()],
}
