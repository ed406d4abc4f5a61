"""One number for all objects of a workspace, which any write changes. No I/O.

An archive's comes from the objects in it, and is compared with one from lists of metadata. So whatever either has
missed makes the two differ.
"""

import hashlib

import msgspec

from proxy.api import kcp


class _ManagerTime(msgspec.Struct, gc=False):
    time: str | None = None


class _StampedMeta(msgspec.Struct, rename="camel", gc=False):
    uid: str = ""
    resource_version: str = ""
    # After a restore of etcd, another write can get the same resourceVersion. It does not get the same time.
    managed_fields: list[_ManagerTime] | None = None
    annotations: kcp.ClusterAnnotation | None = None


class Stamped(msgspec.Struct, gc=False):
    """Any object, of which only what tells its versions apart is decoded."""

    metadata: _StampedMeta

    @property
    def cluster(self) -> str:
        return self.metadata.annotations.cluster if self.metadata.annotations else ""

    @property
    def term(self) -> int:
        """What it adds to the sum, in any order. One that is not stored, such as a ComponentStatus, adds nothing."""
        meta = self.metadata
        if not meta.resource_version:
            return 0
        stamp = " ".join([meta.uid, meta.resource_version, *(write.time or "" for write in meta.managed_fields or ())])
        return int.from_bytes(hashlib.sha256(stamp.encode()).digest())


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
