"""What the gateway reads from the core.kcp.io API besides LogicalClusters: Shards, and the schema."""

from typing import Any, NamedTuple

import msgspec

from proxy.api import kcp
from proxy.api.decoding import decode
from routing.lifecycle import TERMINATING


class ShardAddress(NamedTuple):
    name: str
    url: str


class _ShardSpec(msgspec.Struct):
    base_url: str = msgspec.field(default="", name="baseURL")


class _ShardObject(kcp.Object):
    spec: _ShardSpec = msgspec.field(default_factory=_ShardSpec)


def parse_shard(raw: bytes) -> ShardAddress:
    found = decode(raw, _ShardObject)
    return ShardAddress(found.metadata.name, found.spec.base_url)


def has_terminating_phase(schema: dict[str, Any]) -> bool:
    """Judged by the schema, since a build from source reports no usable version."""
    for name, definition in schema.get("components", {}).get("schemas", {}).items():
        if name.endswith(".LogicalCluster"):
            phase = definition.get("properties", {}).get("status", {}).get("properties", {}).get("phase", {})
            return TERMINATING.phase in phase.get("enum", ())
    return False
