"""The pause of all deletions, as kcp stores it. No I/O."""

from datetime import datetime
from typing import Any

import msgspec

from proxy.api.decoding import decode

PAUSE_ANNOTATION = "vwgate/pause"  # on the LogicalCluster of the root shard's system:shard
_CREATE_ONLY = "bootstrap.kcp.io/create-only"  # without it, kcp drops that object's annotations each time it starts


class Pause(msgspec.Struct, frozen=True):
    reason: str = ""
    by: str = ""
    at: datetime | None = None


def parse_pause(text: str | None) -> Pause | None:
    """One that cannot be read pauses all the same."""
    if text is None:
        return None
    try:
        return decode(text.encode(), Pause)
    except (msgspec.DecodeError, UnicodeError):
        return Pause(text[:512])


def pause_patch(pause: Pause | None) -> dict[str, Any]:
    text = msgspec.json.encode(pause).decode() if pause else None
    return {"metadata": {"annotations": {PAUSE_ANNOTATION: text, _CREATE_ONLY: "true" if pause else None}}}
