"""The kubeconfig that `vwgate kubeconfig` prints."""

from dataclasses import replace
from datetime import UTC, datetime

import jwt

from proxy.api.durations import timestamp
from vwgate.kubeconfig import Context


def for_controller(context: Context, server: str, token_file: str | None) -> Context:
    """A token file or a plugin is named, and not read, so that its credential stays current."""
    context = context.at(server).portable()
    return replace(context, user={"tokenFile": token_file}) if token_file else context


def expiry_warning(context: Context) -> str:
    """Empty unless a token that says when it expires is written into the kubeconfig."""
    token = context.user.get("token") or ((context.user.get("auth-provider") or {}).get("config") or {}).get("id-token")
    try:
        expiry = datetime.fromtimestamp(jwt.decode(token or "", options={"verify_signature": False})["exp"], UTC)
    except (jwt.InvalidTokenError, KeyError, TypeError, ValueError, OverflowError):
        return ""
    return (
        f"The token in this kubeconfig expires at {timestamp(expiry)}. To name a file that is kept current in its "
        "place, such as a pod's projected token, pass --token-file."
    )
