"""What has been promised for each workspace, kept apart from the product's records, and the checks of it."""

import math
import time
from dataclasses import dataclass, field

from tests.simulation.gateway import LIFT_DELAY

ROUNDING = 1.0  # a deletionTimestamp has whole seconds
IN_FLIGHT = 1.0  # a step whose evidence was read just before a legal hold was set on a relative may still land


@dataclass
class TypePromise:
    home: str
    name: str
    holds: bool = False
    retains: float = 0
    stage: int = 0
    skipped_after: float = math.inf
    includes_children: bool = False
    bases: tuple = ()
    lifted_at: float = math.inf  # when its owner's removal will have stood for the lift delay

    @property
    def entry(self):
        return f"{self.home}:{self.name}"

    @property
    def in_force(self):
        return time.time() < self.lifted_at

    def lift(self):
        self.lifted_at = min(self.lifted_at, time.time() + LIFT_DELAY.total_seconds())


@dataclass(eq=False)
class WorkspacePromise:
    cluster: str
    parent: "WorkspacePromise | None"
    types: list
    children: list = field(default_factory=list)
    known_to_gateway: bool = False  # without the policies, nothing is promised until a gateway has seen it
    released: set = field(default_factory=set)
    deleted_at: float | None = None  # by a user
    retained: list = field(default_factory=list)  # the types that retain that deletion
    purged: bool = False
    legal_hold_since: float | None = None
    swept: bool = False

    def ancestors(self):
        return [self.parent, *self.parent.ancestors()] if self.parent else []

    def descendants(self):
        return [one for child in self.children for one in (child, *child.descendants())]

    def going_with_it(self):
        living = [child for child in self.children if child.deleted_at is None and not child.swept]
        return [self, *(one for child in living for one in child.going_with_it())]

    def deletion(self):
        """The nearest workspace, itself included, that a user has deleted."""
        return next((one for one in (self, *self.ancestors()) if one.deleted_at is not None), None)

    def holders(self):
        inherited = [t for a in self.ancestors() for t in a.types if t.includes_children]
        owed = [t for t in (*self.types, *inherited) if t.holds and t.in_force and t.entry not in self.released]
        since = min(
            (one.deleted_at for one in (self, *self.ancestors()) if one.deleted_at is not None), default=math.inf
        )
        return [t for t in owed if time.time() < since + t.skipped_after] if self.known_to_gateway else []

    def retention_left(self):
        longest = max((t.retains for t in self.retained if t.in_force), default=0)
        return 0 if self.purged or self.deleted_at is None else self.deleted_at + longest - ROUNDING - time.time()

    def under_legal_hold(self):
        relatives = (*self.ancestors(), *self.descendants())
        return self.legal_hold_since is not None or any(
            one.legal_hold_since is not None and one.legal_hold_since < time.time() - IN_FLIGHT for one in relatives
        )

    def early(self):
        """Why no terminator may run for it yet, if that is so."""
        deletion = self.deletion()
        if deletion is None:
            return "nobody has deleted it"
        return "it is retained" if self.known_to_gateway and deletion.retention_left() > 0 else ""

    def wrong_to_sweep(self):
        if self.known_to_gateway and self.under_legal_hold():
            return "it is under a legal hold"
        if self.holders():
            return f"{[t.entry for t in self.holders()]} have not released it"
        below = [
            one.cluster for one in self.descendants() if not one.swept and (one.holders() or one.retention_left() > 0)
        ]
        return f"{below} are held below it" if below else self.early()

    def wrong_to_show(self, terminator):
        """Before the sweep."""
        stage = next((t.stage for t in self.holders() if t.entry == terminator), -math.inf)
        earlier = [t.entry for t in self.holders() if t.stage < stage and t in self.types]
        return f"{earlier} come before it" if earlier else self.early()
