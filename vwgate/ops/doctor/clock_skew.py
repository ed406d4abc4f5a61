"""The part of `doctor` that compares the gateway's clock with kcp's, by the Date headers of their answers."""

import time
from email.utils import parsedate_to_datetime

from proxy.api import kcp
from proxy.api.durations import short_duration
from proxy.client.backend import CALL_SECONDS, Backend
from proxy.client.timeouts import RequestTimeout
from routing.apierrors import StatusError
from routing.operations import Operation
from vwgate.ops.doctor.finding import Finding
from vwgate.ops.session import Session

_MAX_GAP_SECONDS = 60


async def check_clocks(session: Session, home: str) -> Finding | None:
    """None without a gateway. A relayed answer keeps kcp's Date."""
    gateway = await session.gateway()
    if gateway is None:
        return None
    own = await _offset(gateway, "/livez" if session.is_gateway else Operation.GET_PAUSE.target())
    prefixes = {"kcp's": kcp.prefix_of(home)}
    prefixes |= {f'that of shard "{name}"': prefix for name, (_, prefix) in session.shard_places().items() if prefix}
    others = {whose: await _offset(session.backend, f"{prefix}/version") for whose, prefix in prefixes.items()}
    gaps = {whose: own - other for whose, other in others.items() if own is not None and other is not None}
    if not gaps:
        return Finding("clocks", "unseen", "the time of the gateway or of kcp could not be read")
    whose, gap = max(gaps.items(), key=lambda item: abs(item[1]))
    if abs(gap) <= _MAX_GAP_SECONDS:
        return Finding("clocks", "ok", "the gateway's clock is within a minute of kcp's")
    detail = f"the gateway's clock is {short_duration(abs(gap))} {'ahead of' if gap > 0 else 'behind'} {whose}"
    return Finding("clocks", "fail", f"{detail}, so retentions and deadlines end late", "set both clocks by NTP")


async def _offset(backend: Backend, path: str) -> float | None:
    """From this machine's monotonic clock to the server's, so that the time between two requests does not count."""
    try:
        async with RequestTimeout(CALL_SECONDS):
            with await backend.stream(path) as response:
                date = next((value for name, value in response.headers if name.lower() == b"date"), b"")
        return parsedate_to_datetime(date.decode()).timestamp() - time.monotonic()
    except (StatusError, OSError, ValueError):
        return None
