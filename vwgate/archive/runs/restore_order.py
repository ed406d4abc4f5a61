"""The order in which the workspaces of a run are created. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from proxy.api.decoding import decode
from proxy.api.walk import walk
from vwgate.archive.store.run_catalog import RunEntry


class _AtPath(msgspec.Struct):
    path: str = ""
    name: str = ""


class _Extension(msgspec.Struct):
    types: list[_AtPath] | None = msgspec.field(default=None, name="with")


class _NeedsSpec(msgspec.Struct):
    extend: _Extension | None = None
    bindings: list[_AtPath] | None = msgspec.field(default=None, name="defaultAPIBindings")


class _TypeWithNeeds(msgspec.Struct):
    spec: _NeedsSpec = msgspec.field(default_factory=_NeedsSpec)


class TypeNeeds(NamedTuple):
    """What must be there before a workspace of a type can become Ready."""

    extends: list[str]  # each as PATH:NAME
    providers: list[str]  # the paths of its default APIBindings' exports


def needs_of(workspace_type: bytes, home: str) -> TypeNeeds:
    try:
        spec = decode(workspace_type, _TypeWithNeeds).spec
    except msgspec.DecodeError:  # an object of a tenant's own CRD of that name
        return TypeNeeds([], [])
    bases = spec.extend.types if spec.extend else None
    return TypeNeeds(
        [f"{base.path or home}:{base.name}" for base in bases or ()], [one.path or home for one in spec.bindings or ()]
    )


def ranks(entries: Sequence[RunEntry], types: Mapping[tuple[str, str], TypeNeeds]) -> dict[str, int]:
    """Each cluster comes after its parent, and after those that have its types and their APIExports.

    `types` is by cluster and name. A type may have been edited so that these make a circle; then the parents decide.
    """
    clusters = {entry.path: entry.cluster for entry in entries} | {entry.cluster: entry.cluster for entry in entries}

    def located(type_name: str) -> tuple[str, str]:
        home, _, name = type_name.rpartition(":")
        return clusters.get(home, ""), name

    def bases(key: tuple[str, str]) -> Iterator[tuple[str, str]]:
        return map(located, types[key].extends if key in types else ())

    waits_for, awaited_by = {}, defaultdict(list)
    for entry in entries:
        needed = {clusters.get(entry.parent, "")}
        for key in walk([located(entry.type)], bases):
            needed |= {key[0], *(clusters.get(path, "") for path in (types[key].providers if key in types else ()))}
        waits_for[entry.cluster] = needed - {"", entry.cluster}
        for other in waits_for[entry.cluster]:
            awaited_by[other].append(entry.cluster)

    depth = {entry.cluster: entry.path.count(":") for entry in entries}
    ranked: dict[str, int] = {}
    ready, rank = [cluster for cluster, others in waits_for.items() if not others], 0
    while len(ranked) < len(waits_for):
        ready = ready or [min(waits_for.keys() - ranked.keys(), key=lambda cluster: (depth[cluster], cluster))]
        ranked |= dict.fromkeys(ready, rank)
        freed = {one for cluster in ready for one in awaited_by[cluster]} - ranked.keys()
        ready, rank = [one for one in freed if waits_for[one] <= ranked.keys()], rank + 1
    return ranked
