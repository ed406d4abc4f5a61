"""Resource versions and continue tokens. They refer to no state in the gateway, so any replica can resume from one."""

import base64
import re
from collections.abc import Collection, Mapping

import msgspec

from routing.apierrors import StatusError, excerpt, expired

# The last resourceVersion that a client has seen of each shard. A missing shard counts as 0, for nothing seen.
Position = Mapping[str, int]

_PLAIN = re.compile(r"[0-9]{1,19}")
_SHARD_VERSION = re.compile(r"([a-z0-9][-a-z0-9.]{0,252})~([0-9]{1,19})")


def format_position(position: Position) -> str:
    """The resourceVersion for clients: a plain number for one shard, and the form `beta~34_root~12` for several."""
    if len(position) == 1:
        return str(*position.values())
    return "_".join(f"{shard}~{version}" for shard, version in sorted(position.items()))


def is_plain(text: str) -> bool:
    return _PLAIN.fullmatch(text) is not None


def check_version(text: str) -> None:
    if text and not is_plain(text) and not all(_SHARD_VERSION.fullmatch(part) for part in text.split("_")):
        raise StatusError(400, f"invalid resource version {excerpt(text)}; send one that this server gave you")


def parse_position(text: str, shards: Collection[str]) -> dict[str, int]:
    check_version(text)
    if is_plain(text):
        if len(shards) != 1:
            raise expired(f"{text} is one object's version, which does not say how far the other shards had come")
        return dict.fromkeys(shards, int(text))
    named = {shard: int(version) for shard, version in _SHARD_VERSION.findall(text)}
    if unknown := named.keys() - set(shards):
        raise expired(f"shard {excerpt(min(unknown))} is not served here")
    return dict.fromkeys(shards, 0) | named


class Continuation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a continue token holds. The next page has the clusters whose names sort after `after`, as of `version`."""

    version: str
    after: str

    def token(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode().rstrip("=")


def parse_continue(token: str) -> Continuation:
    try:
        data = base64.b64decode(token + "=" * (-len(token) % 4), altchars=b"-_", validate=True)
        continuation = msgspec.json.decode(data, type=Continuation)
    except ValueError:
        raise StatusError(400, "invalid continue token; send it as it came, or list again without it") from None
    check_version(continuation.version or "missing")
    return continuation
