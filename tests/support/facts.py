"""Facts about one workspace, for tests of the pure decisions. By default its two objects agree with its record."""

from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from proxy.api.durations import timestamp
from proxy.api.logicalcluster import Cluster
from proxy.api.records import DELETION_FINALIZER, KCP_FINALIZER, LegalHold, Record, State, TypeReference
from proxy.api.summary import conditions
from proxy.api.tenancy import WorkspaceInfo, WorkspaceType
from proxy.deletion.policy.facts import Facts, Lineage, Presence, Times, TypeFacts

A, B = "root:a", "root:b"
DAY = 86400
TYPE = TypeReference("root", "a")
PROTECTED = (KCP_FINALIZER, DELETION_FINALIZER)


def at(seconds):
    """From the moment of the decision."""
    return datetime(2027, 1, 1, 12, tzinfo=UTC) + timedelta(seconds=seconds)


NOW, DELETED_AT = at(0), at(-100)
HOLD, FREEZING_HOLD = LegalHold("case", "counsel", at(-50)), LegalHold("raid", "counsel", at(-50), freeze=True)


def times(*, reached=0, watched_since=-DAY):
    return Times(NOW, at(reached), at(watched_since))


def known(entry=A, *, settles_in=0, recent=(), **annotations):
    """A type that is present, as in `known(hold="true", retain="1h")`."""
    current = WorkspaceType(entry, **{f"{name}_annotation": value for name, value in annotations.items()})
    return {entry: TypeFacts(Presence.PRESENT, current, tuple(one[entry].current for one in recent), settles_in)}


def absent(presence, entry=A, settles_in=0):
    return {entry: TypeFacts(presence, settles_in=settles_in)}


def living(**fields):
    places = {"cluster": "c", "shard": "beta", "parent": "p", "parent_shard": "root", "name": "n", "uid": "u"}
    return Record(**{"version": 2, "changed_at": at(-60), "type": TYPE} | places | fields)


def retained(**fields):
    kept = {"retention": {A: "1h"}, "retained_until": at(3500), "frozen": True}
    return living(**{"state": State.RETAINED, "since": DELETED_AT, "deleted_at": DELETED_AT} | kept | fields)


def past_retention(state, **fields):
    return living(**{"state": state, "since": at(-60), "deleted_at": DELETED_AT, "retention_ended": True} | fields)


def held(**fields):
    return past_retention(**{"state": State.HELD, "holders": (A,), "turns": {A: at(-60)}} | fields)


def workspace(record=None, **fields):
    deleted = timestamp(DELETED_AT) if record and record.state is not State.LIVING else ""
    found = WorkspaceInfo("p", "n", 1, "c", PROTECTED, deleted, "u", TYPE, "beta", record=record, claim="c", choice="c")
    return replace(found, **fields)


def cluster(record=None, **fields):
    found = Cluster("c", 1, "Ready", (), owner_uid="u")
    if record:
        phase = "Ready" if record.state in (State.LIVING, State.UNDELETING) else "Terminating"
        shown = {"phase": "Unavailable" if record.frozen else phase, "terminators": record.holders}
        found = replace(found, record=record, conditions=conditions(record), **shown)
    return replace(found, **fields)


def facts(record=None, types=None, *, deleted=False, **fields):
    """`types` are added to A and B, which ask for nothing. A is the workspace's own."""
    own = workspace(record, deleted=timestamp(DELETED_AT)) if deleted else workspace(record)
    objects = {"workspace": own, "cluster": cluster(record), "shard": "beta", "parent_shard": "root"}
    rest = {"times": times(), "types": known(A) | known(B) | (types or {}), "lineage": Lineage((A,))}
    return Facts(**objects | rest | fields)
