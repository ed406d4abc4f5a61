"""A sandbox with several shards, for a fixture of module scope."""

import os
import shutil

from vwgate.sandbox import Sandbox
from vwgate.sandbox.sharded_kcp import missing_programs


def sharded_kcp():
    """The kcp that VWGATE_KCP names, if it has its front-proxy and cache server beside it."""
    kcp = shutil.which(os.environ.get("VWGATE_KCP", ""))
    return kcp if kcp and not missing_programs(kcp) else ""


def sharded_sandbox(folder, shards=2, **options):
    """Real kcp if VWGATE_KCP names one with its front-proxy and cache server beside it, or else the stand-in."""
    return Sandbox(folder, kcp=sharded_kcp(), shards=shards, **options)


def on(shard):
    """The part of a Workspace's spec that places its cluster, as in create_workspace("a", **on("shard-1"))."""
    return {"location": {"selector": {"matchLabels": {"name": shard}}}}
