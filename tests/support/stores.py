"""Stores that are filled without a server."""

import json
import secrets
from contextlib import closing
from datetime import UTC, datetime, timedelta

from proxy.client.backend import BackendError
from routing.apierrors import unavailable
from vwgate.archive.layout import Manifest
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.store.catalog import publish
from vwgate.archive.store.run_catalog import BackupRun, RunEntry
from vwgate.archive.tarball import Packer
from vwgate.ops.archives import StoreSweep

START = datetime(2026, 1, 1, 12, tzinfo=UTC)


def day(number):
    return START + timedelta(days=number)


def header(cluster, path, parent="root", at=START, **more):
    fixed = {"type": "root:universal", "revision": "1", "series": secrets.token_hex(8), "deleted_at": None}
    moments = {"started_at": at, "finished_at": at}
    return fixed | moments | {"cluster": cluster, "path": path, "parent": parent, "confirmed": True} | more


async def put(folder, *names, **more):
    """Stores a whole archive that has no objects."""
    with closing(TemporaryStream()) as content:
        packer = Packer(content, 0)
        index = packer.finish(**header(*names, **more))
        about = {"size": content.size, "sha256": content.digest.hexdigest(), "tar_size": packer.tar_size}
        return await publish(folder, content, Manifest(**index.described(), encrypted=False, **about))


def run_of(at, *archives, **more):
    entries = [
        RunEntry(path=m.path, cluster=m.cluster, parent=m.parent, archive=key, checked_at=at) for _, key, m in archives
    ]
    return BackupRun(
        **{"series": secrets.token_hex(8), "started_at": at, "finished_at": at, "workspaces": entries} | more
    )


class FakeGateway:
    """A session with as much of a gateway as prune and erase ask for."""

    def __init__(self):
        self.holds, self.living, self.paused, self.may_inspect = [], set(), False, True

    def hold(self, path, cluster, **more):
        fixed = {"state": "Living", "reason": "case 7", "by": "counsel", "at": "2026-01-01T00:00:00Z"}
        self.holds.append(fixed | {"path": path, "cluster": cluster} | more)

    async def require_gateway(self):
        return self

    async def call(self, _method, target):
        if self.holds is None:
            raise unavailable("a shard has not been read")
        return json.dumps({"paused": self.paused} if target.endswith("pause") else {"items": self.holds}).encode()

    async def inspect(self, _operation, workspace):
        if self.may_inspect and workspace not in self.living:
            raise BackendError(404, "there is no such workspace")
        return b"{}" if self.may_inspect else None

    def sweep(self, folder, *, dry_run=False, confirm=lambda _: None):
        self.warnings = []
        return StoreSweep(self, folder, dry_run, confirm, self.warnings.append)
