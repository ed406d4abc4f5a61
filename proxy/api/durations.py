"""Times and durations, as Kubernetes and Go write them."""

import re
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h|d)"
_MAX_SECONDS = 1000 * 365 * 86400  # a date must still be able to hold the sum


def parse_duration(text: str) -> timedelta | None:
    """Go's durations without a sign, and days. None if the text is not one."""
    return _parse(text) if len(text) <= 64 else None


@lru_cache(maxsize=256)
def _parse(text: str) -> timedelta | None:
    if not re.fullmatch(f"0|(?:{_TERM})+", text):
        return None
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text))
    return timedelta(seconds=min(seconds, _MAX_SECONDS))


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


def in_utc(moment: datetime) -> datetime:
    """An offset can put a time of the year 1 or 9999 beyond what a date can hold."""
    try:
        return moment.astimezone(UTC)
    except (OverflowError, ValueError):
        return (datetime.min if moment.year == 1 else datetime.max).replace(tzinfo=UTC)


def timestamp(moment: datetime) -> str:
    return in_utc(moment).isoformat()[:19] + "Z"


def seconds_since(moment: str) -> float:
    return max((now() - datetime.fromisoformat(moment)).total_seconds(), 0.0) if moment else 0.0


def short_duration(seconds: float) -> str:
    """In kubectl's manner: 45s, 3m20s, 5h12m, 9d."""
    for unit, size, lesser, lesser_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        count, rest = divmod(int(seconds), size)
        if count >= 2:
            return f"{count}{unit}" + (f"{rest // lesser_size}{lesser}" if count < 8 and rest >= lesser_size else "")
    return f"{int(seconds)}s"
