"""The deletions that truly happened, and whether the history in root tells them.

Of the product it knows the documented format of an entry and of a record.
"""

import asyncio
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.simulation.fake_kcp import (
    CLUSTERS,
    CONFIG_MAPS,
    NAMESAKE,
    OWN,
    WORKSPACES,
    decode,
    finalizers_of,
    is_deleted,
)
from tests.simulation.gateway import RECORD, Replica

SWEPT, UNDELETED, LOST = "Swept", "Undeleted", "Lost"
_ASKED_FOR = ("release", "purge", "undelete", "legal-hold-set", "legal-hold-cleared")


class Request(NamedTuple):
    step: str
    by: str
    terminator: str = ""


@dataclass
class Deletion:
    """Of one Workspace. An undelete makes another."""

    cluster: str
    uid: str
    paths: set  # that it has had since, as an undelete may rename an ancestor
    type: str
    protected: bool = False
    by_gateway: bool = False
    outcomes: set = field(default_factory=lambda: {None})  # those that its entry may have; None while it is under way
    owed: list = field(default_factory=list)  # the requests that kcp stored, each with its time
    excused: Counter = field(default_factory=Counter)  # its entry may have these, or not

    def __str__(self):
        return f"the deletion of {self.cluster} ({self.uid})"

    def excuse(self, is_excused):
        self.excused.update(request for request, at in self.owed if is_excused(request, at))
        self.owed = [(request, at) for request, at in self.owed if not is_excused(request, at)]


def _entry(config_map):
    return decode(config_map["data"]["deletion.json"])


def _requests(entry):
    steps = (step for step in entry.get("steps", ()) if step["step"] in _ASKED_FOR)
    return Counter(Request(step["step"], step.get("by", ""), step.get("terminator", "")) for step in steps)


def _each_release_once(owed):
    """After a restore a terminator releases again. That is a new step only if it says something new."""
    asked = Counter(request for request, _ in owed)
    return Counter({request: 1 if request.terminator else count for request, count in asked.items()})


def _record(found):
    return decode(found["metadata"]["annotations"].get(RECORD, "{}"))


class Ledger:
    def __init__(self, kcp, workspaces, faults):
        self._kcp, self._workspaces, self._faults = kcp, workspaces, faults
        self.deletions = {}  # by the Workspace's UID
        self._latest = {}  # the deletion that each cluster is in, or was in last
        self._uids = {}  # of each cluster's latest Workspace
        self._places = {}  # the parent, the name and the type of each Workspace, by its UID
        self._namesakes = {}  # whether each is deleted, by its Workspace's UID
        self._asking = {}  # by task
        self._holds = set()  # each that was set; it is told in the entries of all that it delays

    def entries(self, deletion=None, objects=None):
        stored = (_entry(found) for key, found in (objects or self._kcp.objects).items() if key[0] == CONFIG_MAPS)
        return [entry for entry in stored if deletion is None or entry["uid"] == deletion.uid]

    @contextmanager
    def asking(self, request):
        """A request is accepted once kcp has stored its record, whatever its user is told."""
        self._asking[task := asyncio.current_task()] = request
        try:
            yield
        finally:
            self._asking.pop(task, None)

    def observe(self, key, old, new):
        if key[0] == CONFIG_MAPS:
            self._entry_changes(old, new)
        elif key[0] == WORKSPACES and (cluster := self._kcp.made_for.get((new or old)["metadata"]["uid"])):
            self._workspace_changes(cluster, old, new)
        elif key[0] == CLUSTERS and key[2] != NAMESAKE and key[1] in self._workspaces and old and new:
            self._cluster_changes(key[1], old, new)
        elif key[0] == CLUSTERS and key[2] == NAMESAKE and new:
            self._namesake_changes(new)
        if key[0] == WORKSPACES and new and new["metadata"]["uid"] in self._namesakes:
            self._namesakes[new["metadata"]["uid"]] |= is_deleted(new)

    def _namesake_changes(self, cluster):
        """It is a workspace like any other once it alone has the name, and until then the gateway ignores it."""
        uid = cluster["spec"]["owner"]["uid"]
        if uid in self._kcp.made_for:
            self._faults.append(f"a namesake was taken for {self._kcp.made_for[uid]}")
        self._namesakes[uid] = self._namesakes.get(uid) or is_deleted(cluster)

    def _begin(self, cluster, uid):
        self._latest[cluster] = self._deletion(cluster, uid)
        return self._latest[cluster]

    def _deletion(self, cluster, uid):
        return self.deletions.setdefault(uid, Deletion(cluster, uid, {self._path(uid)}, self._places[uid][2]))

    def _path(self, uid):
        parent, name, _ = self._places[uid]
        return f"{self._path(self._uids[parent]) if parent != 'root' else parent}:{name}"

    def _name(self, cluster, workspace):
        meta, reference = workspace["metadata"], workspace["spec"]["type"]
        type_ = f"{reference['path']}:{reference['name']}"
        self._places[meta["uid"]] = meta["annotations"]["kcp.io/cluster"], meta["name"], type_
        self._uids[cluster] = meta["uid"]
        self._note_paths()

    def _note_paths(self):
        for deletion in self.deletions.values():
            deletion.paths.add(self._path(deletion.uid))

    def _workspace_changes(self, cluster, old, new):
        by_gateway = isinstance(self._kcp.actor, Replica)
        if new and new["metadata"]["uid"] not in self._places:
            self._name(cluster, new)
        if old is None:
            if by_gateway:
                self._lift(self._latest[cluster], {UNDELETED})
            return
        if not is_deleted(old) and (new is None or is_deleted(new)):
            deletion = self._begin(cluster, old["metadata"]["uid"])
            deletion.protected = OWN[1] in finalizers_of(old)
            # Once the gateway has marked a child, nothing tells whose DELETE came first.
            deletion.by_gateway = by_gateway or _record(old).get("withParent", False)
        if by_gateway:
            deletion = self.deletions[old["metadata"]["uid"]] if is_deleted(old) else None
            self._accept(deletion)
            if deletion and OWN[1] in finalizers_of(old) and not (new and OWN[1] in finalizers_of(new)):
                if _record(old) or self._kcp.cluster(cluster):
                    self._lift(deletion, self._outcomes_of_lift(deletion, old))
                else:  # its cluster went before any record, so nothing tells it from a false claim
                    deletion.protected = False

    def _outcomes_of_lift(self, deletion, workspace):
        cluster = self._kcp.cluster(deletion.cluster)
        if not cluster or is_deleted(cluster):
            return deletion.outcomes - {None}
        return {UNDELETED if _record(workspace).get("state") == "Undeleting" else SWEPT}

    def _cluster_changes(self, name, old, new):
        by_gateway, keys = isinstance(self._kcp.actor, Replica), self._kcp.workspaces_of(name)
        if by_gateway:
            self._accept(self._latest.get(name))
        if is_deleted(old) or not is_deleted(new):
            return
        stored = self._kcp.objects[keys[0]] if keys else None
        deletion = self._begin(name, stored["metadata"]["uid"]) if stored else self._latest[name]
        if by_gateway:
            self._lift(deletion, {SWEPT})
        elif deletion.outcomes != {SWEPT}:  # kcp has gone round the gateway
            promise = self._workspaces[name]
            owed = promise.holders() or promise.retention_left() > 0 or promise.legal_hold_since
            deletion.outcomes = {LOST} if owed and promise.known_to_gateway else {SWEPT, LOST}

    def _accept(self, deletion):
        if request := self._asking.pop(asyncio.current_task(), None):
            if request.step == "legal-hold-set":
                self._holds.add(request)
            if deletion:
                deletion.owed.append((request, time.time()))

    def _lift(self, deletion, outcomes):
        deletion.outcomes = outcomes
        self._check(deletion, "was lifted, but")

    def _entry_changes(self, old, new):
        if new is None:
            self._faults.append(f"the entry {old['metadata']['name']} was removed")
            return
        entry, before = _entry(new), _entry(old) if old else {}
        deletion = self.deletions.get(entry["uid"])
        if self._namesakes.get(entry["uid"]):
            return
        if deletion is None or deletion.cluster != entry["cluster"]:
            self._faults.append(f"an entry tells of a deletion that never happened: {entry}")
            return
        if before.get("uid", deletion.uid) != deletion.uid:
            self._faults.append(f"{deletion} took the entry of another")
        elif lost := _requests(before) - _requests(entry):
            self._faults.append(f"{deletion} lost {[*lost]} from its entry")
        if entry["path"] not in deletion.paths or entry["type"] != deletion.type:
            self._faults.append(f"{deletion} is of {deletion.paths}, a {deletion.type}, and its entry says {entry}")
        allowed = deletion.excused + Counter(request for request, _ in deletion.owed)
        if extra := [one for one in _requests(entry) - allowed if one not in self._holds]:
            self._faults.append(f"{deletion} has {extra} in its entry, which it did not accept, or not so often")
        users = [step.get("by") for step in entry["steps"] if step["step"] == "delete"]
        if users != [None] and not (deletion.by_gateway and users == ["system:vwgate"]):
            self._faults.append(f"{deletion} is put down to {users}")

    def _check(self, deletion, when):
        entries = self.entries(deletion)
        outcome = entries[0].get("outcome") if entries else None
        # The entry comes before the lift, and a pause may come between the two.
        ahead = {SWEPT} if None in deletion.outcomes and self._is_released(deletion) else set()
        if len(entries) > 1 or outcome not in deletion.outcomes | ahead:
            told = f"{len(entries)} entries, with the outcome {outcome}"
            self._faults.append(f"{deletion} {when} has {told} and not one of {deletion.outcomes}")
        elif outcome and (missing := _each_release_once(deletion.owed) - _requests(entries[0])):
            self._faults.append(f"{deletion} {when} its entry lacks {[*missing]}")

    def _is_released(self, deletion):
        pair = self._pair(self._kcp.objects, deletion.uid, deletion.cluster)
        return any(_record(found).get("state") == "Released" for found in pair if found)

    def check_at_rest(self):
        for deletion in self.deletions.values():
            # Beside a namesake, a cluster that is gone may as well have moved. The Workspace stays until it is clear.
            in_doubt = not self._kcp.cluster(deletion.cluster) and self._has_namesake(deletion.cluster)
            if (deletion.protected or self.entries(deletion)) and not in_doubt:
                self._check(deletion, "is at rest, and")

    def _has_namesake(self, cluster):
        return (CLUSTERS, cluster, NAMESAKE) in self._kcp.objects

    def records_were_wiped(self, cluster):
        """Its own admin has removed both, and with them the requests that had not reached the entry."""
        if deletion := self._latest.get(cluster):
            deletion.excuse(lambda *_: True)

    def restore(self, copied_at, before):
        """`before` has kcp's objects as they were until the restore. It excuses nothing that the restore left alone."""
        now = self._kcp.objects
        for uid, name in self._kcp.made_for.items():
            stored, cluster = self._pair(now, uid, name)
            swept = not cluster or is_deleted(cluster)
            self._uids |= {name: uid} if stored else {}
            if uid not in self.deletions and stored and not is_deleted(stored) and not swept:
                continue
            deletion = self._deletion(name, uid)
            in_the_copy = cluster and _record(cluster).get("uid") == uid and not self._kcp.workspaces_of(name)
            if (stored and is_deleted(stored)) or in_the_copy:
                self._latest[name] = deletion
            entries = [self.entries(deletion, objects) or [{}] for objects in (before, now)]
            if entries[0] != entries[1]:
                taken = _requests(entries[0][0]) - _requests(entries[1][0])
                deletion.excuse(lambda request, _, taken=taken: request in taken)
                # A write may land after the restore.
                deletion.outcomes = deletion.outcomes | {one[0].get("outcome") for one in entries}
            if (stored, cluster) != self._pair(before, uid, name):
                deletion.excuse(lambda _, at: at >= copied_at)
                deletion.outcomes = deletion.outcomes | {None} | ({SWEPT, LOST} if swept else set())
        self._note_paths()

    @staticmethod
    def _pair(objects, uid, cluster):
        stored = next((found for found in objects.values() if found["metadata"]["uid"] == uid), None)
        return stored, objects.get((CLUSTERS, cluster, "cluster"))
