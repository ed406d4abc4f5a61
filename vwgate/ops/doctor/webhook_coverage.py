"""`doctor`'s check that a webhook covers each guard, so that a client cannot get past it by talking to kcp."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from proxy.api import kcp
from proxy.api.objects import NAMESPACES, WORKSPACES, ApiBinding, Item, Resource
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from routing.apierrors import StatusError, excerpt
from vwgate.ops.doctor.finding import Finding
from vwgate.ops.guards import guard_search
from vwgate.ops.session import Session

_CHECK = "guards"
_CONFIGURATIONS = Resource("admissionregistration.k8s.io", "v1", "validatingwebhookconfigurations")
_BINDINGS = Resource("apis.kcp.io", "v1alpha1", "apibindings")
_MAX_FINDINGS = 10
_NOT_THE_API = (401, 403, 429)  # these answers say nothing about the API


class _RuleWithOperations(msgspec.Struct, rename="camel"):
    operations: tuple[str, ...] = ()
    api_groups: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()


class _Service(msgspec.Struct):
    path: str = ""


class _ClientConfig(msgspec.Struct):
    url: str = ""
    service: _Service = msgspec.field(default_factory=_Service)


class WebhookEntry(msgspec.Struct, rename="camel"):
    client_config: _ClientConfig
    rules: tuple[_RuleWithOperations, ...] = ()
    failure_policy: str = "Fail"
    match_conditions: tuple[object, ...] = ()


class _Configuration(msgspec.Struct):
    webhooks: tuple[WebhookEntry, ...] = ()


def covers(webhooks: Iterable[WebhookEntry], operation: str, resource: Resource) -> bool:
    """Selectors and match conditions are not evaluated."""
    return any(
        {"*", operation} & {*rule.operations}
        and {"*", resource.group} & {*rule.api_groups}
        and {"*", "*/*", resource.plural} & {*rule.resources}
        for webhook in webhooks
        if "/vwgate/admission" in webhook.client_config.url + webhook.client_config.service.path
        and webhook.failure_policy == "Fail"
        for rule in webhook.rules
    )


async def webhooks_in(backend: Backend, cluster: str) -> list[WebhookEntry]:
    found = await pager.items(backend, kcp.prefix_of(cluster) + _CONFIGURATIONS.path(), _Configuration)
    return [webhook for configuration in found for webhook in configuration.webhooks]


def _ways_past(cluster: str, guarded: Item) -> Iterator[tuple[str, Resource]]:
    """The requests that would remove the guard, or its object."""
    yield from (("DELETE", guarded.resource), ("UPDATE", guarded.resource))
    if guarded.meta.namespace:
        yield "DELETE", Resource("", "v1", NAMESPACES)
    if cluster not in ("", kcp.ROOT):
        yield "DELETE", WORKSPACES


class _WebhookSources:
    """kcp takes a resource's webhooks from the workspace of its APIExport, or else from the object's own."""

    def __init__(self, session: Session) -> None:
        self._backend = session.backend
        self._webhooks: dict[str, list[WebhookEntry]] = {}
        self._bindings: dict[str, Sequence[ApiBinding]] = {}

    async def source_of(self, cluster: str, resource: Resource) -> str:
        if not (cluster and resource.group):
            return cluster
        if resource.group == WORKSPACES.group:
            return kcp.ROOT
        if cluster not in self._bindings:
            try:
                path = kcp.prefix_of(cluster) + _BINDINGS.path()
                self._bindings[cluster] = await pager.items(self._backend, path, ApiBinding)
            except BackendError as error:
                if error.code != 404:
                    raise
                self._bindings[cluster] = ()
        providers = (one for one in self._bindings[cluster] if str(resource) in map(str, one.resources))
        return next((one.status.api_export_cluster_name for one in providers), cluster)

    async def webhooks(self, cluster: str) -> list[WebhookEntry]:
        if cluster not in self._webhooks:
            self._webhooks[cluster] = await webhooks_in(self._backend, cluster)
        return self._webhooks[cluster]


async def check_webhooks(session: Session) -> list[Finding]:
    search = guard_search(session)
    try:
        if not (whole := await search.all_shards()):
            await search.workspace(session.cluster or kcp.ROOT)
    except StatusError as error:
        return [Finding(_CHECK, "unseen", error.message)]
    sources = _WebhookSources(session)
    unseen = {api for api, error in search.unseen.items() if error.code in _NOT_THE_API}
    broken = sorted(f"{api} ({excerpt(error.message)})" for api, error in search.unseen.items() if api not in unseen)
    uncovered: dict[str, dict[str, str]] = defaultdict(dict)  # by where the webhook belongs, and then by UID
    for cluster, guarded in search.found:
        try:
            for operation, resource in _ways_past(cluster, guarded):
                source = await sources.source_of(cluster, resource)
                if not covers(await sources.webhooks(source), operation, resource):
                    gap = f"{guarded} in cluster {cluster}, by {operation} of {resource}"
                    uncovered[source].setdefault(guarded.meta.uid, gap)
        except StatusError:
            unseen.add(f"the webhooks for cluster {cluster}")
    found = [
        Finding(
            _CHECK,
            "warn",
            f"no webhook covers {len(gaps)} of the guards, so a client that talks to kcp itself gets past "
            + next(iter(gaps.values())),
            f"apply deploy/guards-webhook.yaml in cluster {source}",
        )
        for source, gaps in sorted(uncovered.items(), key=lambda entry: (entry[0] != kcp.ROOT, entry[0]))
    ]
    if more := len(found[_MAX_FINDINGS:]):
        remedy = "mend those above, and run this again"
        found[_MAX_FINDINGS:] = [Finding(_CHECK, "warn", f"{more} more clusters lack the webhook", remedy)]
    if broken:
        what = f"{len(broken)} APIs cannot be listed, so the gateway may miss their guards when an owner is deleted: "
        remedy = "serve a version of each, and mend its conversion webhook or its APIService"
        found.append(Finding(_CHECK, "warn", what + ", ".join(broken[:_MAX_FINDINGS]), remedy))
    if unseen:
        return [*found, Finding(_CHECK, "unseen", f"{len(unseen)} lists could not be read, such as {min(unseen)}")]
    where = "" if whole else " in this workspace"
    return found or [Finding(_CHECK, "ok", f"{len(search.found)} guards{where}, and none without a webhook")]
