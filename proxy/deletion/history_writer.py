"""Writes the history of deletions to root, and expires it. Nothing of it is kept in memory."""

import asyncio
import base64
import hmac
import sys
from contextlib import suppress
from datetime import timedelta

import msgspec
import structlog
from cachetools import LRUCache
from cryptography.fernet import Fernet, InvalidToken
from msgspec.structs import replace

from authz.patches import MERGE
from proxy.api import history, kcp
from proxy.api.decoding import decode
from proxy.api.history import CONFIG_MAPS, NAMESPACE, ConfigMap, Deletion, UnreadableHistoryError
from proxy.api.records import Record
from proxy.cache.lookup import Lookup
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.backoff import Backoff
from proxy.client.retry import is_conflict, with_retries
from proxy.deletion.environment import Environment
from proxy.deletion.evidence import LiveReader, LocatedPair, cached_objects, reachable
from proxy.deletion.policy.facts import Facts
from proxy.deletion.policy.history_entries import Act, deletion_of, is_due, lets_go, record_at, steps_of
from proxy.deletion.policy.steps import Step
from routing.apierrors import StatusError, unavailable
from routing.targets import join_path

_MAX_ACTS = 8  # in a record; before one more is added, they are moved to the history
_BACKOFF = Backoff(0.005, 0.2)
_LONGEST_WAIT = 6 * 3600.0  # between two looks for what has expired

log = structlog.get_logger()


class HistoryWriter:
    def __init__(self, environment: Environment, signing_key: bytes, ttl: float) -> None:
        self.failure = ""  # of the last write
        self._environment, self._lookup, self._ttl = environment, environment.lookup, ttl
        # Tenants can read a record, and must not learn from it who the operators are, or where the archives.
        self._cipher = Fernet(base64.urlsafe_b64encode(hmac.digest(signing_key, b"steps", "sha256")))
        self._written: LRUCache[str, int] = LRUCache(4096)  # the fingerprint of what was last merged into each

    async def before(self, objects: LocatedPair, facts: Facts, step: Step | None) -> None:
        """Stores what is due. A failure stops only a step that lets go of the record, or a look that found none."""
        deletion = deletion_of(facts, self._lookup.path_of(objects.parent), self._acts(record_at(facts, step)), step)
        if deletion is None:
            return
        if lets_go(facts, step):
            await self.store(deletion)
        elif is_due(facts, deletion) and self._written.get(deletion.name) != self._fingerprint(deletion):
            with suppress(*([StatusError] if step else [])):
                await self.store(deletion)

    async def with_act(self, objects: LocatedPair, facts: Facts, record: Record, act: Act) -> Record:
        """The act is stored in the same write as its effect, so neither can be there without the other."""
        if facts.living:
            return record
        acts = self._acts(facts.record)
        if len(acts) >= _MAX_ACTS and (deletion := deletion_of(facts, self._lookup.path_of(objects.parent), acts)):
            await self.store(deletion)
            acts = []
        acts += steps_of(act, facts.record, record, facts.now)
        return replace(record, steps=self._cipher.encrypt(msgspec.json.encode(acts)).decode())

    def _acts(self, record: Record | None) -> list[history.Step]:
        with suppress(InvalidToken):
            if record and record.steps:
                return decode(self._cipher.decrypt(record.steps), list[history.Step])
        return []

    async def store(self, deletion: Deletion) -> None:
        try:
            await with_retries(lambda: self._merge(deletion), is_conflict, attempts=10, backoff=_BACKOFF)
        except (StatusError, UnreadableHistoryError) as error:
            self.failure = f"ConfigMap {NAMESPACE}/{deletion.name} in root cannot be written: {error}"
            raise unavailable(self.failure) from error
        self.failure, self._written[deletion.name] = "", self._fingerprint(deletion)

    def _fingerprint(self, deletion: Deletion) -> int:
        """It changes with each outage of root, which may have been restored meanwhile."""
        return hash((deletion, self._lookup.root.watched_since))

    async def _merge(self, deletion: Deletion) -> None:
        root, path = reachable(self._lookup.root), CONFIG_MAPS + join_path(deletion.name)
        raw = await root.get(path, deletion.name)
        stored = decode(raw, ConfigMap) if raw else None
        old = history.parse_deletion(stored) if stored else None
        new = history.merged(old, replace(deletion, path=await self._whole_path(deletion.path)), self._depth)
        if stored is None:
            await _create(root.backend, history.config_map(new, None))
        elif new != old:
            await root.backend.call("PATCH", path, history.config_map(new, stored), content_type=MERGE)

    async def _whole_path(self, path: str) -> str:
        """A path begins at the first ancestor that is gone, and the entry of that one has the rest."""
        top, names = kcp.split_path(path)
        if (known := self._lookup.cluster(top)) and not known.owner_uid:  # root, or a user's home
            return path
        selector, above = f"{history.CLUSTER_LABEL}={top}", []
        for stored in await pager.items(self._lookup.root.backend, CONFIG_MAPS, ConfigMap, labelSelector=selector):
            with suppress(UnreadableHistoryError):
                above.append(history.parse_deletion(stored))
        return ":".join([max(above, key=lambda entry: entry.deleted_at).path, *names]) if above else path

    def _depth(self, terminator: str) -> int:
        home = terminator.rpartition(":")[0]
        return self._lookup.path_of(home).count(":") if self._lookup.cluster(home) else sys.maxsize

    async def expire(self, ready: asyncio.Event) -> None:
        await ready.wait()
        while True:
            wait = min(max(self._ttl / 4, 1), _LONGEST_WAIT)
            try:
                async for page in pager.pages(self._lookup.root.backend, CONFIG_MAPS, ConfigMap):
                    for stored in page.items or ():
                        await self._delete_if_expired(stored)
            except StatusError as error:
                log.warning("old history could not be deleted, and is tried again", error=error.message)
                wait = min(wait, 300)
            await asyncio.sleep(wait)

    async def _delete_if_expired(self, stored: ConfigMap) -> None:
        environment, lookup = self._environment, self._lookup
        try:
            deletion = history.parse_deletion(stored)
        except UnreadableHistoryError:
            return
        if environment.times(lookup.root).reached - deletion.last_step_at < timedelta(seconds=self._ttl):
            return
        if environment.paused or _may_be_needed(lookup, deletion) or await LiveReader(lookup).paused():
            return
        options = {"preconditions": {"resourceVersion": stored.metadata.resource_version}}
        try:
            await lookup.root.backend.call("DELETE", CONFIG_MAPS + join_path(stored.metadata.name), options)
        except BackendError as error:
            if not is_conflict(error):  # another replica was first
                raise


async def _create(root: Backend, config_map: object) -> None:
    try:
        await root.call("POST", CONFIG_MAPS, config_map)
    except BackendError as error:
        if error.code == 404:
            await root.call("POST", history.NAMESPACES, {"metadata": {"name": NAMESPACE}})
        raise


def _may_be_needed(lookup: Lookup, deletion: Deletion) -> bool:
    """Whether it is still under way, or a legal hold covers the place where it was."""
    line = (deletion.cluster, deletion.parent, *lookup.ancestors(deletion.parent))
    records = filter(None, (cached_objects(lookup, key).record for key in line))
    return not lookup.fresh or any(record.legal_holds or record.uid == deletion.uid for record in records)
