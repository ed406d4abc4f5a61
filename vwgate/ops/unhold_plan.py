"""Which workspaces `unhold` frees and in what order, and which it must leave alone. No I/O."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from proxy.api.records import State
from proxy.client.subject import Subject


class UnholdPlan(NamedTuple):
    levels: list[list[str]]  # the deepest first, since kcp sweeps the children of a parent that is lifted
    doomed: set[str]  # those of them that are deleted, or below one that is deleted and lifted
    left: dict[str, str]  # why each of the others stays

    @property
    def summary(self) -> str:
        count = sum(map(len, self.levels))
        return f"{count} workspaces, of which {len(self.doomed)} are deleted and lose their content at once"


def obstacle(subject: Subject) -> str:
    """Why neither this workspace, nor those above and below it, may be freed."""
    # Whoever can edit a Workspace can wipe its record. Its copy may then be forged, but doubt keeps the hold.
    record = subject.record or (subject.cluster.record if subject.cluster else None)
    if subject.unreadable:
        return f"has a record that cannot be read ({subject.unreadable})"
    if record and record.state is State.UNDELETING:
        return "is being undeleted; let a gateway finish that"
    if record and record.legal_holds and not subject.is_swept:
        return "is under a legal hold; clear it with vwgate legal-hold clear, while a gateway runs"
    return ""


def ancestors(subjects: Mapping[str, Subject], key: str) -> Iterator[str]:
    seen = {key}
    while (key := subjects[key].place[0]) in subjects and key not in seen:
        seen.add(key)
        yield key


def plan_unhold(subjects: Mapping[str, Subject], marked: Collection[str], paths: Mapping[str, str]) -> UnholdPlan:
    obstacles = {key: why for key in marked if (why := obstacle(subjects[key]))}
    above = {key: [*ancestors(subjects, key)] for key in marked}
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
    deleted = {key for key in freed if subjects[key].is_deleted}
    return UnholdPlan(
        [levels[depth] for depth in sorted(levels, reverse=True)],
        {key for key in freed if deleted.intersection((key, *above[key]))},
        {key: why for key, why in left.items() if key in marked},
    )
