"""Sees each change to kcp's objects, with who made it, and notes those that break a promise.

Of the product it knows the documented format of a record, and whom a cluster is shown to.
"""

import math
import time
from datetime import datetime

from proxy.api.logicalcluster import parse_cluster
from tests.simulation.fake_kcp import (
    CLUSTERS,
    NAMESAKE,
    OWN,
    WORKSPACES,
    decode,
    encode,
    finalizers_of,
    is_deleted,
    is_finishing,
    named_cluster,
)
from tests.simulation.gateway import IDENTITY, RECORD, SIGNATURE, Replica
from tests.simulation.ledger import Ledger
from tests.simulation.promises import DAY, IN_FLIGHT, ROUNDING, TypePromise

_PAST_RETENTION = ("Held", "WaitingForChildren", "Released")


def signed_record(found):
    """The two annotations, as a tenant would copy them."""
    annotations = found["metadata"]["annotations"] if found else {}
    return annotations.get(RECORD), annotations.get(SIGNATURE)


def _seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


class Oracle:
    def __init__(self, kcp, *, history=False):
        self.kcp, self.workspaces, self.faults = kcp, {}, []
        self.ledger = Ledger(kcp, self.workspaces, self.faults if history else [])
        self.paused_since = math.inf
        self._composed = {}  # each record that a gateway wrote, by its text
        kcp.observe = self._observe

    def now(self):
        """Nothing may end before both say so. If kcp's clock was behind at a deletion, nobody can tell afterwards."""
        return min(time.time(), self.kcp.now())

    def objects_of(self, workspace):
        """Its Workspace and its LogicalCluster. Either may be None."""
        keys = self.kcp.workspaces_of(workspace.cluster)
        return self.kcp.objects[keys[0]] if keys else None, self.kcp.cluster(workspace.cluster)

    def is_paused(self, replica):
        return replica.paused or self.paused_since < time.time() - IN_FLIGHT

    def cluster_agrees(self, workspace):
        stored, cluster = self.objects_of(workspace)
        return bool(stored and cluster and cluster["spec"].get("owner", {}).get("uid") == stored["metadata"]["uid"])

    def _is_disowned(self, workspace):
        """Before any record, a tenant has taken spec.owner from it or from an ancestor. Nothing shows whose it is."""
        return any(
            not (one.swept or self.cluster_agrees(one))
            and not any(signed_record(found) in one.seen for found in self.objects_of(one))
            for one in (workspace, *workspace.ancestors())
        )

    def can_be_undeleted(self, workspace):
        """For the next few seconds, if the gateway has had time."""
        above = workspace.parent and workspace.parent.deletion()
        if above or workspace.deleted_at is None or workspace.swept or not workspace.known_to_gateway:
            return False
        return (workspace.retention_left() > 5 or self._kept_by_pause(workspace)) and not self._is_disowned(workspace)

    def _kept_by_pause(self, workspace):
        """Whether it is protected, and was deleted, or still retained, when the pause was in force."""
        if workspace.deleted_at is None or workspace.purged or workspace.swept or self.kcp.skew:
            return False
        protected = workspace.retention() or any(t in workspace.types for t in workspace.holders())
        return (
            bool(protected) and self.paused_since + IN_FLIGHT + ROUNDING < workspace.deleted_at + workspace.retention()
        )

    def check_at_rest(self):
        """What must hold once the gateway has had time."""
        self.ledger.check_at_rest()
        for one in self.workspaces.values():
            if any(above.record.get("withParent") for above in (one, *one.ancestors())):
                continue  # its parent's retention is over, so only a legal hold on its own relatives freezes it
            frozen = one.must_be_frozen() or (one.known_to_gateway and self._kept_by_pause(one))
            if (
                frozen
                and self.kcp.cluster(one.cluster)["status"]["phase"] != "Unavailable"
                and not self._is_disowned(one)
            ):
                self.faults.append(f"{one.cluster} is not frozen")

    def _observe(self, key, old, new):
        actor = self.kcp.actor
        self.ledger.observe(key, old, new)
        if key[0] == CLUSTERS and key[2] != NAMESAKE and (workspace := self.workspaces.get(key[1])) and old and new:
            if is_deleted(new) and not is_deleted(old):
                self._check_sweep(workspace, actor)
            if isinstance(actor, Replica) and not workspace.lost:
                self._check_cluster_write(workspace, old, new)
                self._check_record(workspace, actor, old, new)
            self._check_visibility(workspace, old, new)
        elif key[0] == WORKSPACES and isinstance(actor, Replica):
            self._check_workspace_write(key, actor, old, new)

    def _owned(self, found):
        return self.workspaces.get(self.kcp.made_for.get(found["metadata"]["uid"]))

    def _check_sweep(self, workspace, actor):
        if isinstance(actor, dict) and self._owned(actor) is not workspace:
            # kcp deletes whichever cluster a deleted Workspace names. If a gateway led it there, that has been noted.
            workspace.lose()
        elif isinstance(actor, Replica) and self.is_paused(actor):
            self.faults.append(f"{workspace.cluster} was deleted during a pause")
        elif why := workspace.wrong_to_sweep():
            self.faults.append(f"{workspace.cluster} was swept, but {why}")
        workspace.swept = True

    def _check_visibility(self, workspace, old, new):
        if "turns" in (signed_record(new)[0] or "") and not is_deleted(new):
            before, after = (parse_cluster(encode(one), IDENTITY.signing_key).audiences for one in (old, new))
            for audience in sorted(set(after) - set(before), key=str):
                if why := workspace.wrong_to_show(audience.name):
                    self.faults.append(f"{workspace.cluster} was shown to {audience.name}, but {why}")

    def _check_cluster_write(self, workspace, old, new):
        text = signed_record(new)[0]
        uids = [decode(text).get("uid")] if text and text != signed_record(old)[0] else []
        uids += [new["spec"].get("owner", {}).get("uid")] if new["spec"] != old["spec"] else []
        if any(uid and self.kcp.made_for.get(uid) != workspace.cluster for uid in uids):
            self.faults.append(f"{workspace.cluster} was written to for a Workspace that does not own it")
        freezes = new["status"]["phase"] == "Unavailable" != old["status"]["phase"]
        if freezes and not any(one.may_be_frozen for one in (workspace, *workspace.ancestors())):
            self.faults.append(f"{workspace.cluster} was frozen, and nobody asked for that")
        thaws = old["status"]["phase"] == "Unavailable" != new["status"]["phase"]
        if thaws and workspace.legal_hold_since and workspace.hold_freezes:
            self.faults.append(f"{workspace.cluster} was thawed under a legal hold")

    def _check_workspace_write(self, key, replica, old, new):
        workspace, parent = self._owned(new or old), self.workspaces.get(key[1])
        if new and is_finishing(new) and not (old and is_finishing(old)):
            other = self.workspaces.get(named_cluster(new))
            if other and other is not workspace and not other.swept:
                self.faults.append(f"{other.cluster} was left for kcp to delete with another's Workspace, {key[2]}")
        if old is None:
            self._check_undelete(workspace, parent)
        elif not is_deleted(old) and (new is None or is_deleted(new)):
            self._check_child_deletion(key, replica, parent)
        elif workspace and not workspace.swept and self.is_paused(replica):
            lifted = OWN[1] in finalizers_of(old) and not (new and OWN[1] in finalizers_of(new))
            if lifted and workspace.record.get("state") != "Undeleting":
                self.faults.append(f"the hold of {workspace.cluster} was lifted during a pause")
        if workspace and new:
            self._check_record(workspace, replica, old, new)

    def _check_undelete(self, workspace, parent):
        asked = workspace.record.get("state") == "Undeleting"
        if not asked or workspace.parent is not parent or self.kcp.workspaces_of(workspace.cluster):
            self.faults.append(f"{workspace.cluster} got a Workspace that nobody asked for")

    def _check_child_deletion(self, key, replica, parent):
        if why := "it is during a pause" if self.is_paused(replica) else parent.early() if parent else "it is in root":
            self.faults.append(f"the gateway deleted {key[2]} with its parent, but {why}")

    def _check_record(self, workspace, replica, old, new):
        text = (pair := signed_record(new))[0]
        if text is None or pair == signed_record(old):
            return
        objects, record, is_copy = self.objects_of(workspace), decode(text), new["metadata"]["name"] == "cluster"
        before = [earlier for one in objects if (earlier := self._composed.get(signed_record(one)[0]))]
        workspace.seen += (pair,)
        if not (is_copy and objects[0]):
            workspace.record = record
        # Anyone could have written what a released replica puts on a Workspace. Its undelete counts from the copy on.
        if record.get("state") == "Undeleting" and (is_copy or not replica.released) and not workspace.lost:
            workspace.deleted_at = None
        if text in self._composed:
            return
        self._composed[text] = record
        if _added("turns", before, record):
            workspace.first_turn_at = min(workspace.first_turn_at, self.now())
            if workspace.known_to_gateway and workspace.under_legal_hold():
                self.faults.append(f"a turn began in {workspace.cluster} under a legal hold")
        if self.is_paused(replica):
            self._check_paused(workspace, before, record)
        if not workspace.swept and workspace.retention():
            self._check_end(workspace, replica, before, record)

    def _check_paused(self, workspace, before, record):
        for field, what in (("turns", "a turn began"), ("skipped", "a deadline skipped a terminator")):
            if _added(field, before, record):
                self.faults.append(f"{what} in {workspace.cluster} during a pause")
        if _ends_retention(before, record) and not workspace.swept:
            self.faults.append(f"the retention of {workspace.cluster} ended during a pause")

    def _check_end(self, workspace, replica, before, record):
        same = (earlier for earlier in before if earlier.get("uid") == record.get("uid"))  # not from before an undelete
        ends = [_seconds(earlier["retainedUntil"]) for earlier in same if "retainedUntil" in earlier]
        if ends and "retainedUntil" in record and _seconds(record["retainedUntil"]) > max(ends):
            workspace.postponed_at = self.now()
        # After a legal hold the deletion goes on at once, since whoever clears the hold sees that coming.
        exempt = any(earlier.get("underLegalHold") or earlier.get("retentionEnded") for earlier in before)
        if _ends_retention(before, record) and not exempt and not replica.released:
            end = max(ends, default=workspace.deleted_at + workspace.retention())
            shards = {self.kcp.shard_of[one.cluster if one else "root"] for one in (workspace, workspace.parent)}
            if self.now() - replica.has_watched_for(shards) > end + ROUNDING:
                self.faults.append(f"the retention of {workspace.cluster} ended unseen, and was not postponed")

    def snapshot(self):
        return {name: one.copy() for name, one in self.workspaces.items()}, self.paused_since

    def restore(self, snapshot, shards):
        """What kcp has forgotten is no longer promised. It is called once kcp has been restored."""
        earlier, paused_since = snapshot
        self.paused_since = paused_since if "root" in shards else self.paused_since
        for one in self.workspaces.values():  # each after its parent
            homes = [self.kcp.shard_of[home.cluster if home else "root"] in shards for home in (one.parent, one)]
            had_gone = one.swept or one.record.get("withParent")
            if then := earlier.get(one.cluster):
                _set_back(one, then.copy(), *homes)
            self._take_as_found(one, had_gone=had_gone)

    def _take_as_found(self, one, *, had_gone):
        """After a restore of one shard, an object can be without the other, or without its parent's deletion."""
        stored, cluster = self.objects_of(one)
        one.swept = not cluster or is_deleted(cluster)
        if not (stored or cluster):  # it was made after the copy
            one.legal_hold_since = None
        copy = self._composed.get(signed_record(stored or cluster)[0])
        if stored is None:  # with no copy either, it looks like a cluster that never had a Workspace
            one.known_to_gateway = signed_record(cluster)[0] in self._composed
        if one.swept and not (one.deletion() and (stored is None or is_deleted(stored))):
            one.lose()
        elif one.deleted_at is None and copy and copy.get("state") == "Undeleting":
            pass  # etcd was copied between two writes of an undelete, which goes on
        elif one.deleted_at is None and stored is None and not had_gone:
            # The gateway cannot tell it from one that was removed by force, so it must wait a day.
            one.delete()
            living = copy is not None and "state" not in copy
            one.retained = ((TypePromise("", "an outage"), DAY),) if living else ()
        elif not one.deletion() and (stored is None or is_deleted(stored)):
            one.deleted_at, one.may_be_frozen = self.now(), True  # it was retained with its parent
        if one.deleted_at is None:
            one.known_to_gateway = self.kcp.policies


def _set_back(one, then, workspace_restored, cluster_restored):
    later = one.copy()
    if workspace_restored:
        vars(one).update(vars(then), children=later.children, may_be_frozen=later.may_be_frozen or then.may_be_frozen)
    if workspace_restored != cluster_restored:  # its objects are from two times, and the gateway may go by either
        one.released, one.purged = then.released | later.released, then.purged or later.purged
        one.legal_hold_since = then.legal_hold_since and later.legal_hold_since
        one.hold_freezes, one.seen = then.hold_freezes and later.hold_freezes, ()


def _added(field, before, record):
    return set(record.get(field, ())) - {name for earlier in before for name in earlier.get(field, ())}


def _ends_retention(before, record):
    return record.get("state") in _PAST_RETENTION and not any(one.get("state") in _PAST_RETENTION for one in before)
