"""Which requests may leave HTTP for another protocol."""

from collections.abc import Iterable

from routing.route import Kind, Route

_WEBSOCKET = "websocket"
_PROTOCOLS = (_WEBSOCKET, "spdy/3.1")


def upgrade_of(route: Route, connection: Iterable[str], offer: str) -> str:
    """The protocol to switch to. Any other offer is ignored: h2c would carry requests that the gateway cannot see."""
    if "upgrade" not in (option.strip() for option in ",".join(connection).lower().split(",")):
        return ""
    if route.kind is Kind.WATCH:
        return offer if offer.lower() == _WEBSOCKET else ""
    return offer if route.kind in (Kind.PASS, Kind.CONTENT) and offer.lower() in _PROTOCOLS else ""
