"""A Kubernetes API gateway for kcp, and a library for writing its terminators and initializers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vwgate.errors import UserError
    from vwgate.kit.controller import Controller
    from vwgate.kit.retry_after import RetryAfter
    from vwgate.kit.workspace import Workspace
    from vwgate.kubeconfig import Connection

__all__ = ["Connection", "Controller", "RetryAfter", "UserError", "Workspace"]

_HOMES = {
    "Connection": "kubeconfig",
    "Controller": "kit.controller",
    "RetryAfter": "kit.retry_after",
    "UserError": "errors",
    "Workspace": "kit.workspace",
}


def __getattr__(name: str) -> Any:
    """Imports on first use: kubernetes-asyncio takes a second to load, and the command line must not wait for it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
