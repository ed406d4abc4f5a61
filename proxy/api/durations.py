"""Ages and durations, written as kubectl writes them."""

from datetime import UTC, datetime


def seconds_since(timestamp: str) -> float:
    return max((datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds(), 0.0) if timestamp else 0.0


def short_duration(seconds: float) -> str:
    """In kubectl's manner: 45s, 3m20s, 5h12m, 9d."""
    for unit, size, lesser, lesser_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        count, rest = divmod(int(seconds), size)
        if count >= 2:
            return f"{count}{unit}" + (f"{rest // lesser_size}{lesser}" if count < 8 and rest >= lesser_size else "")
    return f"{int(seconds)}s"
