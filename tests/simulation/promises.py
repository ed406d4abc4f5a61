"""What has been promised for each workspace, kept apart from the product's records. It follows the manual alone."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests.simulation.gateway import LIFT_DELAY

DAY = 86400
ROUNDING = 1.0  # a deletionTimestamp has whole seconds
IN_FLIGHT = 1.2  # a step whose evidence was read just before a pause, or a relative's legal hold, may still land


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
    retains_children: float = 0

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
    now: Callable[[], float]  # the true time, or kcp's if that is earlier
    children: tuple = ()
    known_to_gateway: bool = False  # without the policies, nothing is promised until a gateway has seen it
    released: set = field(default_factory=set)
    deleted_at: float | None = None  # by a user
    retained: tuple = ()  # the types that retain that deletion, each with its number of seconds
    postponed_at: float = -math.inf
    first_turn_at: float = math.inf  # before `deleted_at`, if kcp's clock or the parent's shard has been set back
    purged: bool = False
    legal_hold_since: float | None = None
    hold_freezes: bool = False
    may_be_frozen: bool = False  # someone has given a reason, at some time
    swept: bool = False
    lost: bool = False  # kcp took its cluster by itself: at a tenant's word, or in a restore
    record: dict = field(default_factory=dict)  # the last that a gateway composed; it says what became of a request
    seen: tuple = ()  # each record that was ever on its objects, with its signature, for a tenant to replay

    def copy(self):
        return replace(self, released=set(self.released))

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

    def delete(self):
        if self.lost:
            return
        self.deleted_at, self.purged, self.postponed_at, self.may_be_frozen = self.now(), False, -math.inf, True
        own = [(t, t.retains) for one in self.going_with_it() if one.known_to_gateway for t in one.types]
        granted = [(t, t.retains_children) for above in self.ancestors() for t in above.types if self.known_to_gateway]
        # One that goes with an ancestor has been retained with that.
        self.retained = () if self.parent and self.parent.deletion() else (*own, *granted)
        for above in self.ancestors():  # within one second, kcp's timestamps do not say which came first
            if above.deleted_at and self.deleted_at - above.deleted_at < ROUNDING:
                remaining = [t for one in above.going_with_it() for t in one.types]
                above.retained = tuple((t, n) for t, n in above.retained if t in remaining or n != t.retains)

    def lose(self):
        self.deleted_at = self.deleted_at or self.now()
        self.lost, self.swept, self.may_be_frozen, self.retained, self.legal_hold_since = True, True, True, (), None

    def forget_what_has_ended(self):
        """A clock that is set back does not bring back a retention, or a holder that was skipped."""
        self.retained = self.retained if self.retention_left() > 0 else ()
        self.released |= {t.entry for t in self._owed() if self.known_to_gateway and t not in self.holders()}

    def _owed(self):
        inherited = [t for a in self.ancestors() for t in a.types if t.includes_children]
        return [t for t in (*self.types, *inherited) if t.holds and t.in_force and t.entry not in self.released]

    def holders(self):
        deletions = [one.deleted_at for one in (self, *self.ancestors()) if one.deleted_at is not None]
        since = min(self.first_turn_at, *deletions) if deletions else math.inf
        return [t for t in self._owed() if self.now() < since + t.skipped_after] if self.known_to_gateway else []

    def retention(self):
        """Its length, in seconds."""
        lengths = (seconds for t, seconds in self.retained if t.in_force)
        return 0 if self.purged or self.deleted_at is None else max(lengths, default=0)

    def retention_left(self):
        if not (length := self.retention()):
            return 0
        return max(self.deleted_at + length, self.postponed_at + min(length, DAY)) - ROUNDING - self.now()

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

    def must_be_frozen(self):
        """Once the gateway has had time."""
        if self.swept or not self.known_to_gateway:
            return False
        if any(one.legal_hold_since and one.hold_freezes for one in (self, *self.ancestors())):
            return True
        deletion = self.deletion()
        return bool(deletion and not deletion.lost and (deletion.retention_left() > 0 or deletion.under_legal_hold()))
