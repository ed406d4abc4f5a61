"""Which workspaces `unhold` frees and in what order, and which it must leave alone. No I/O."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from proxy.api.records import State
from proxy.api.walk import walk
from proxy.reports.observed_pair import ObservedPair


class UnholdPlan(NamedTuple):
    levels: list[list[str]]  # the deepest first, since kcp sweeps the children of a parent that is lifted
    doomed: set[str]  # those of them that are deleted, or below one that is deleted and lifted
    left: dict[str, str]  # why each of the others stays

    @property
    def summary(self) -> str:
        count = sum(map(len, self.levels))
        return f"{count} workspaces, of which {len(self.doomed)} are deleted and lose their content at once"


def obstacle(pair: ObservedPair) -> str:
    """Why neither this workspace, nor those above and below it, may be freed."""
    # An old manifest sets the Workspace's record back. The copy may be forged, but doubt keeps the hold.
    records = [record for record in (pair.record, pair.cluster and pair.cluster.record) if record]
    if pair.is_unconfirmed:  # without the gateway's finalizer, kcp would delete that cluster with it
        return "claims a cluster that does not name it as its owner; vwgate why has the remedy"
    if not pair.workspace_seen:
        return "is claimed by a Workspace that it does not name as its owner; vwgate doctor has the remedy"
    if pair.unreadable:
        return f"has a record that cannot be read ({pair.unreadable})"
    if any(record.state is State.UNDELETING for record in records):
        return "is being undeleted; let a gateway finish that"
    if any(record.legal_holds for record in records) and not pair.is_swept:
        return "is under a legal hold; clear it with vwgate legal-hold clear, while a gateway runs"
    return ""


def ancestors(pairs: Mapping[str, ObservedPair], key: str) -> list[str]:
    return [*walk([key], lambda below: {pairs[below].place[0]} & pairs.keys())][1:]


def plan_unhold(pairs: Mapping[str, ObservedPair], marked: Collection[str], paths: Mapping[str, str]) -> UnholdPlan:
    concerned = {*marked, *(key for key, pair in pairs.items() if pair.is_unconfirmed)}
    obstacles = {key: why for key in concerned if (why := obstacle(pairs[key]))}
    above = {key: ancestors(pairs, key) for key in concerned}
    left = {key: f"it {why}" for key, why in obstacles.items()}
    for key, why in sorted(obstacles.items()):
        for ancestor in above[key]:
            left.setdefault(ancestor, f"{paths[key]}, below it, {why}")
    for key in marked:
        if cause := next((ancestor for ancestor in above[key] if ancestor in obstacles), None):
            left.setdefault(key, f"{paths[cause]}, above it, {obstacles[cause]}")

    freed = {key for key in marked if key not in left}
    levels: dict[int, list[str]] = {}
    for key in sorted(freed):
        levels.setdefault(len(above[key]), []).append(key)
    deleted = {key for key in freed if pairs[key].is_deleted}
    return UnholdPlan(
        [levels[depth] for depth in sorted(levels, reverse=True)],
        {key for key in freed if deleted.intersection((key, *above[key]))},
        {key: why for key, why in left.items() if key in marked},
    )
