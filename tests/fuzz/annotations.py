"""What the gateway reads from an object's annotations."""

import json
from contextlib import suppress
from datetime import timedelta

from proxy.api.durations import now, parse_duration, timestamp
from proxy.api.logicalcluster import parse_cluster
from proxy.api.records import RECORD_ANNOTATION, UnreadableRecordError, parse_record
from proxy.api.stored_pause import PAUSE_ANNOTATION, parse_pause, pause_patch
from proxy.api.summary import summary
from tests.fuzz.inputs import AT, CURRENT, EDGES, text
from vwgate.ops.pause import PauseState


def durations(data):
    if (duration := parse_duration(text(data))) is not None:
        assert duration >= timedelta(0)
        timestamp(now() + duration)
        longer = parse_duration(text(data) + "1h")
        assert longer is None or longer >= duration


def records(data):
    annotations = {"kcp.io/cluster": "c", RECORD_ANNOTATION: data.decode(errors="replace")}
    document = CURRENT | {"metadata": CURRENT["metadata"] | {"annotations": annotations}}
    cluster = parse_cluster(json.dumps(document).encode(), None)
    for audience in cluster.audiences:
        cluster.waiting_since(audience)
    assert parse_cluster(json.dumps(document).encode(), b"key").record is None  # it has no signature
    with suppress(UnreadableRecordError):
        if record := parse_record(annotations, "c"):
            assert parse_record({RECORD_ANNOTATION: record.encode()}, "c") == record
            summary(record)


def pauses(data):
    """Whatever the annotation holds, deletions are paused, and a command can say so."""
    pause = parse_pause(data.decode(errors="replace"))
    assert parse_pause(pause_patch(pause)["metadata"]["annotations"][PAUSE_ANNOTATION]) == pause is not None
    assert str(PauseState(paused=True, reason=pause.reason, by=pause.by, at=pause.at)).startswith(
        "deletions are paused"
    )


RECORD = {"version": 2, "changedAt": AT, "cluster": "c", "parent": "root", "name": "a", "type": ["root", "a"]}
RECORD |= {"holders": ["root:a"], "turns": {"root:a": AT}, "deletedAt": AT, "retainedUntil": AT, "stages": {"a": 1}}
RECORD |= {"legalHolds": [{"reason": "r", "by": "b", "at": AT}], "overdue": ["root:a"], "manifest": {"a": [1.5]}}
SEEDS = {
    durations: ["7d", "1h30m0.5s", ".5ms2µs"],
    records: [json.dumps(RECORD | {"state": state}) for state in ("Retained", "Held", "WaitingForChildren")],
    pauses: [json.dumps({"reason": "r", "by": "b", "at": at}) for at in (AT, *EDGES)],
}
