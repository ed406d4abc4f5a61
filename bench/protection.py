"""Measures how soon a new workspace gets the gateway's finalizer while many others are being deleted."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from authz.patches import MERGE
from proxy.api import kcp
from proxy.api.records import DELETION_FINALIZER, KCP_FINALIZER
from routing.lifecycle import TERMINATING, Audience
from vwgate.endpoint import cluster_of
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

_HOLDER = Audience(TERMINATING, "root:held")
_WORKSPACES = kcp.tenancy_path(kcp.ROOT, "workspaces")
_PAUSE_SECONDS = 0.2  # between two new workspaces
_MOST_NEW = 100  # fewer are created if the deletions end first
_PATIENCE_SECONDS = 600
_PROBE = "probe"


@dataclass
class Sightings:
    """When a watch on kcp first showed each thing, by the Workspace's name."""

    created: dict[str, float] = field(default_factory=dict)
    finalized: dict[str, float] = field(default_factory=dict)  # it has the gateway's finalizer
    protected: dict[str, float] = field(default_factory=dict)  # and kcp's too
    gone: dict[str, float] = field(default_factory=dict)
    probe_exposed: float | None = None
    probe_waits: list[float] = field(default_factory=list)
    finished: bool = False

    def watch(self, client: httpx.Client) -> None:
        version = "0"
        while not self.finished:
            query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "10"}
            with client.stream("GET", _WORKSPACES, params=query) as response:
                for event in map(json.loads, response.raise_for_status().iter_lines()):
                    moment, metadata = time.perf_counter(), event["object"]["metadata"]
                    name, version = metadata["name"], metadata["resourceVersion"]
                    self.created.setdefault(name, moment)
                    if DELETION_FINALIZER in metadata.get("finalizers", ()):
                        self.finalized.setdefault(name, moment)
                    if protected := {KCP_FINALIZER, DELETION_FINALIZER} <= set(metadata.get("finalizers", ())):
                        self.protected.setdefault(name, moment)
                    if name == _PROBE and name in self.protected:
                        self._note_probe(moment, protected=protected)
                    if event["type"] == "DELETED":
                        self.gone[name] = moment

    def _note_probe(self, moment: float, *, protected: bool) -> None:
        if not protected:
            self.probe_exposed = self.probe_exposed or moment
        elif self.probe_exposed:
            self.probe_waits.append(moment - self.probe_exposed)
            self.probe_exposed = None


def measure_protection(box: Sandbox, deletions: int = 200) -> dict[str, dict[str, float]]:
    box.admin.grant("user-1", box.admin.create_type(_HOLDER.type_name, hold=True, terminator=True))
    doomed, seen = [f"doomed-{number}" for number in range(deletions)], Sightings()
    with (
        box.client("admin", box.shards[0]) as admin,
        box.client("user-1") as terminator,
        ThreadPoolExecutor(3) as background,
        ThreadPoolExecutor(8) as threads,
    ):
        helpers = [background.submit(seen.watch, admin)]
        try:
            box.admin.create_workspace(_PROBE, _HOLDER.name)  # which waits until kcp knows the type
            list(threads.map(lambda name: _create(admin, name), doomed))
            wait_for(lambda: _all_ready(admin) and len(seen.protected) > deletions, "the workspaces", _PATIENCE_SECONDS)
            helpers.append(background.submit(_release_all, terminator, seen))
            deleting = threads.map(lambda name: admin.delete(f"{_WORKSPACES}/{name}").raise_for_status(), doomed)
            probing = background.submit(_expose_probe, admin, seen, deletions)
            posted = _create_meanwhile(admin, seen, deletions)
            probing.result()
            list(deleting)
            wait_for(lambda: posted.keys() <= seen.finalized.keys(), "the new finalizers", _PATIENCE_SECONDS)
        finally:
            seen.finished = True
            for helper in helpers:
                helper.result()
    return {
        "From sending the POST": _percentiles([seen.finalized[name] - posted[name] for name in posted]),
        "From its creation": _percentiles([seen.finalized[name] - seen.created[name] for name in posted]),
        "From a finalizer's removal until it is back": _percentiles(seen.probe_waits),
    }


def _expose_probe(admin: httpx.Client, seen: Sightings, deletions: int) -> None:
    """A living workspace that has lost the finalizer has content, and so more to lose than a new one."""
    patch = {"metadata": {"finalizers": [KCP_FINALIZER]}}
    while len(seen.probe_waits) < _MOST_NEW and len(seen.gone) < deletions and not seen.finished:
        before = len(seen.probe_waits)
        admin.patch(f"{_WORKSPACES}/{_PROBE}", json=patch, headers={"Content-Type": MERGE}).raise_for_status()
        wait_for(lambda before=before: len(seen.probe_waits) > before, "the finalizer to come back")  # type: ignore[misc]
        time.sleep(_PAUSE_SECONDS / 2)


def _create(admin: httpx.Client, name: str) -> None:
    spec = {"type": {"path": kcp.ROOT, "name": _HOLDER.type_name}}
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}, "spec": spec}
    admin.post(_WORKSPACES, json=document).raise_for_status()


def _all_ready(admin: httpx.Client) -> bool:
    time.sleep(1)
    items = admin.get(_WORKSPACES).raise_for_status().json()["items"]
    return all(item.get("status", {}).get("phase") == "Ready" for item in items)


def _create_meanwhile(admin: httpx.Client, seen: Sightings, deletions: int) -> dict[str, float]:
    posted = {}
    for name in (f"new-{number}" for number in range(_MOST_NEW)):
        if len(seen.gone) == deletions:
            break
        posted[name] = time.perf_counter()
        _create(admin, name)
        time.sleep(max(posted[name] + _PAUSE_SECONDS - time.perf_counter(), 0))
    return posted


def _release_all(terminator: httpx.Client, seen: Sightings) -> None:
    patch, headers = {"status": {"terminators": []}}, {"Content-Type": MERGE}
    while not seen.finished:
        time.sleep(0.2)
        listed = terminator.get(f"{_HOLDER.prefix}{kcp.ALL_CLUSTERS}?resourceVersion=0").raise_for_status()
        for item in listed.json()["items"]:
            with suppress(httpx.TransportError):  # one that is not released now is in the next list
                terminator.patch(
                    _HOLDER.prefix + kcp.cluster_path(cluster_of(item), "status"), json=patch, headers=headers
                )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    ranks = {"median, ms": 0.5, "99th percentile, ms": 0.99, "slowest, ms": 1}
    found = {name: ordered[math.ceil(rank * len(ordered)) - 1] * 1000 for name, rank in ranks.items()}
    return {"samples": len(ordered), **found}
