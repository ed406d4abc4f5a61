"""The history of one deletion, and the ConfigMap that stores it. docs/reference/history.md has the format. No I/O."""

import hashlib
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.decoding import decode
from routing.targets import join_path

VERSION = 1
NAMESPACE = "vwgate-history"  # in root
CLUSTER_LABEL = "vwgate/cluster"
PATH_LABEL = "vwgate/path-hash"  # a label cannot hold a path
GATEWAY_USER = "system:vwgate"
MAX_REASON = 1024
MAX_NAME = 320

NAMESPACES = join_path("clusters", kcp.ROOT, "api", "v1", "namespaces")
CONFIG_MAPS = NAMESPACES + join_path(NAMESPACE, "configmaps")

_KEY = "deletion.json"
_MAX_STEPS = 32  # of terminators, and as many others
_MAX_USERS = 4
_MAX_PATH = 2048
_ARCHIVE = re.compile(r"archive (.+) sha256:([0-9a-f]{64})")


class Outcome(StrEnum):
    SWEPT = "Swept"
    UNDELETED = "Undeleted"
    LOST = "Lost"


class Archive(NamedTuple):
    url: str
    sha256: str

    def as_reason(self) -> str:
        """How a release names it."""
        return f"archive {self.url} sha256:{self.sha256}"


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    at: datetime
    step: str  # delete, purge, undelete, legal-hold-set, legal-hold-cleared, release, skip or lift
    by: str = ""
    reason: str = ""
    terminator: str = ""

    @property
    def archive(self) -> Archive | None:
        """Only its terminator vouches for it, and that may be a tenant's."""
        named = _ARCHIVE.fullmatch(self.reason) if self.terminator else None
        return Archive(*named.groups()) if named else None


class HistoryItem(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """A deletion as `vwgate history` shows it."""

    path: str
    cluster: str
    type: str
    deleted_at: datetime
    outcome: Outcome | None = None  # None while it is under way
    steps: tuple[Step, ...] = ()
    truncated: bool = False  # it had more steps


class HistoryPage(msgspec.Struct, kw_only=True):
    """The answer of the route."""

    items: list[HistoryItem]
    token: str = msgspec.field(default="", name="continue")
    unreadable: list[str] = []  # the names of ConfigMaps
    recording: bool = False  # this replica has --history
    failure: str = ""  # why its last write failed, if it did


class Deletion(HistoryItem, frozen=True, kw_only=True, rename="camel"):
    """As it is stored, or a part of that: each writer merges in what it knows."""

    version: int = VERSION
    uid: str  # of the Workspace. An undelete makes a new one, so it is deleted at most once
    parent: str
    changed_at: datetime | None = None  # of the record that gave the outcome
    with_parent: bool = False
    relayed: tuple[str, ...] = ()  # the users whose DELETE passed the gateway, and was accepted
    reviewed: tuple[str, ...] = ()  # the users whose DELETE the webhook allowed at that moment

    @property
    def name(self) -> str:
        return f"{self.cluster}.{self.uid}"

    @property
    def last_step_at(self) -> datetime:
        return max((self.deleted_at, *(step.at for step in self.steps)))


class UnreadableHistoryError(ValueError):
    """It is damaged, or a later release wrote it."""


class ConfigMap(kcp.Object):
    data: dict[str, str] = msgspec.field(default_factory=dict)


def parse_deletion(stored: ConfigMap) -> Deletion:
    try:
        deletion = decode(stored.data.get(_KEY, "").encode(), Deletion)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UnreadableHistoryError(f"{_KEY} cannot be read: {str(error)[:200]}") from None
    if deletion.version != VERSION:
        raise UnreadableHistoryError(f"{_KEY} has version {deletion.version}, not {VERSION}")
    times = (deletion.deleted_at, deletion.changed_at, *(step.at for step in deletion.steps))
    if any(moment and moment.tzinfo is None for moment in times):
        raise UnreadableHistoryError(f"{_KEY} has a time without a zone")
    return deletion


def config_map(deletion: Deletion, stored: ConfigMap | None) -> dict[str, Any]:
    """To create it, or as a merge patch of the stored one, which keeps the fields that a later release wrote."""
    kept = decode(stored.data[_KEY].encode(), dict[str, msgspec.Raw]) if stored else {}
    fields = kept | msgspec.to_builtins(deletion)
    labels = {CLUSTER_LABEL: deletion.cluster, PATH_LABEL: path_hash(deletion.path)}
    metadata = {"name": deletion.name, "labels": labels}
    if stored:
        metadata["resourceVersion"] = stored.metadata.resource_version
    return {"metadata": metadata, "data": {_KEY: msgspec.json.encode(fields).decode()}}


def path_hash(path: str) -> str:
    return hashlib.sha224(path[:_MAX_PATH].encode()).hexdigest()


def merged(old: Deletion | None, new: Deletion, depth: Callable[[str], int]) -> Deletion:
    """Writers may come late, twice and in any order. `depth` says how far below root a terminator's type is."""
    old = old or replace(new, steps=())
    is_later = new.changed_at is not None and (old.changed_at is None or new.changed_at >= old.changed_at)
    latest = new if is_later else old
    same_moment = new.deleted_at == old.deleted_at  # otherwise a Workspace was deleted after its cluster had been
    whole = replace(
        old,
        path=max(old.path, new.path, key=lambda path: path.count(":"))[:_MAX_PATH],  # an ancestor may have gone
        type=(old.type or new.type)[:_MAX_PATH],
        outcome=latest.outcome,
        changed_at=latest.changed_at,
        with_parent=old.with_parent or new.with_parent,
        relayed=_users(old.relayed, new.relayed if same_moment else ()),
        reviewed=_users(old.reviewed, new.reviewed if same_moment else ()),
    )
    steps = _each_once(step for step in (*old.steps, *new.steps) if step.step not in ("delete", "lift"))
    # A tenant can give its workspace any number of terminators, and those of the platform must not make way for them.
    first = {step.terminator: step for step in reversed(steps)}
    releases = [step for step in steps if step.terminator]
    releases.sort(key=lambda step: (step is not first[step.terminator], depth(step.terminator)))
    others = sorted((step for step in steps if not step.terminator), key=lambda step: step.step.startswith("legal"))
    lifts = [step for step in (*old.steps, *latest.steps) if step.step == "lift" and whole.outcome][-1:]
    kept = (_delete_step(whole), *others[:_MAX_STEPS], *releases[:_MAX_STEPS], *lifts)
    return replace(
        whole,
        steps=tuple(sorted(kept, key=lambda step: step.at)),
        truncated=old.truncated or max(len(releases), len(others)) > _MAX_STEPS,
    )


def _users(old: tuple[str, ...], new: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name[:MAX_NAME] for name in (*old, *new)))[:_MAX_USERS]


def _each_once(steps: Iterable[Step]) -> list[Step]:
    """The first telling of a step stays, unless a later one knows its user.

    After a restore of etcd a terminator releases again, and may name another archive. That is another step.
    """
    found: dict[object, Step] = {}
    for told in steps:
        step = Step(told.at, told.step, told.by[:MAX_NAME], told.reason[:MAX_REASON], told.terminator[:MAX_NAME])
        found.setdefault((step.terminator, step.by, step.reason) if step.terminator else step, step)
    named = {step.terminator for step in found.values() if step.terminator and step.by}
    return [step for step in found.values() if step.by or step.terminator not in named]


def _delete_step(deletion: Deletion) -> Step:
    """Of several DELETEs in one moment only one took effect, and nothing tells which."""
    if deletion.with_parent:
        return Step(deletion.deleted_at, "delete", GATEWAY_USER, "its parent was deleted")
    users = deletion.relayed or deletion.reviewed
    if len(users) > 1:
        return Step(deletion.deleted_at, "delete", reason=f"several users sent a DELETE: {', '.join(users)}")
    return Step(deletion.deleted_at, "delete", *users)
