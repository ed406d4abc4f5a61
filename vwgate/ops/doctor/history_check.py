"""`doctor`'s check of the history of deletions."""

from collections.abc import Iterable

from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.history import NAMESPACE
from proxy.api.objects import WORKSPACES
from routing.apierrors import StatusError
from vwgate.errors import UserError
from vwgate.ops.doctor.finding import Finding
from vwgate.ops.doctor.webhook_coverage import WebhookEntry, covers, webhooks_in
from vwgate.ops.history_pages import read_page
from vwgate.ops.session import Session

_CHECK = "history"


async def check_history(session: Session) -> list[Finding]:
    if (gateway := await session.gateway()) is None:
        return []
    try:
        page = await read_page(gateway, workspace=kcp.ROOT)  # which is never deleted, so the answer is small
    except (StatusError, UserError) as error:
        return [Finding(_CHECK, "unseen", str(error))]
    if not page.recording:
        return [Finding(_CHECK, "ok", "deletions are not recorded; vwgate serve --history records them")]
    found = Finding(_CHECK, "ok", "deletions are recorded")
    if page.failure:
        remedy = f"let the gateway write ConfigMaps in root's namespace {NAMESPACE}: check quotas, webhooks and etcd"
        found = Finding(_CHECK, "fail", f"it cannot be stored, so deletions and undeletes wait: {page.failure}", remedy)
    try:
        return [found, *webhook_gaps(await webhooks_in(session.backend, kcp.ROOT))]
    except StatusError as error:
        return [found, Finding(_CHECK, "unseen", f"whether a webhook covers DELETEs of Workspaces: {error.message}")]


def webhook_gaps(webhooks: Iterable[WebhookEntry]) -> list[Finding]:
    """An entry tells the history whatever its failure policy. Two with conditions are taken to cover all users."""
    told = [one for one in webhooks if covers([replace(one, failure_policy="Fail")], "DELETE", WORKSPACES)]
    if not told:
        detail = "no webhook in root covers DELETEs of Workspaces, so one that goes straight to kcp will have no user"
    elif len(told) == 1 and told[0].match_conditions:
        detail = "the webhook in root leaves out some DELETEs of Workspaces, so their users cannot be relied on"
    else:
        return []
    return [Finding(_CHECK, "warn", detail, f"apply this release's deploy/guards-webhook.yaml in cluster {kcp.ROOT}")]
