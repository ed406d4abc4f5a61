"""Checks an installation, and gives a remedy for each thing that is wrong."""

import re
import ssl
from collections.abc import AsyncIterator, Iterator

import msgspec

from authz.content_rules import Rule
from authz.reviews import Action, lifecycle_action
from proxy.api import kcp
from proxy.api.core import has_terminating_phase
from proxy.api.decoding import decode, prune
from proxy.api.tenancy import parse_type
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from routing.apierrors import StatusError
from routing.lifecycle import LIFECYCLES, Audience
from routing.requestinfo import RequestInfo
from routing.targets import join_path
from vwgate.endpoint import Doc, Endpoint, by_cluster_name, cluster_of
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection
from vwgate.locator import Obstacle, Served, is_shard_itself, published_base, same_server, visit
from vwgate.ops.doctor.clock_skew import check_clocks
from vwgate.ops.doctor.finding import Finding
from vwgate.ops.doctor.history_check import check_history
from vwgate.ops.doctor.holds import annotation_findings, check_holds
from vwgate.ops.doctor.webhook_coverage import check_webhooks
from vwgate.ops.session import Session, open_session

_SCHEDULABLE = re.compile(r"[a-z0-9]{2}(?:[-a-z0-9]*[a-z0-9])?")
_RBAC = ("apis", "rbac.authorization.k8s.io", "v1")


async def examine(connection: Connection, audience: Audience | None) -> list[Finding]:
    server = connection.load().server
    found = [Finding("reachability", "ok", f"{server} answers")]
    try:
        async with open_session(connection, audience) as session:
            credential = await session.backend.credentials.current()
            verified = credential.tls is not None and credential.tls.verify_mode != ssl.CERT_NONE
            found.append(
                Finding("TLS", "ok", "the server's certificate is verified")
                if verified
                else Finding("TLS", "warn", "the server is not verified", "use https, and set certificate-authority")
            )
            async for finding in _inside(session, audience):
                found.append(finding)
    except StatusError as error:
        if isinstance(error.__cause__, ssl.SSLError):
            remedy = (
                "pass the CA that signed it with --certificate-authority, and use a name that is on the certificate"
            )
            return [*found, Finding("TLS", "fail", str(error.__cause__), remedy)]
        remedy = "check that the gateway is running and ready, and that --server or the kubeconfig has its address"
        return [Finding("reachability", "fail", error.message, remedy)]
    except UserError as error:
        return [*found, Finding("credential", "fail", str(error), "renew it, or pass --context or --token")]
    return found


async def _inside(session: Session, audience: Audience | None) -> AsyncIterator[Finding]:
    yield await _gateway(session)
    try:
        audience = await by_cluster_name(session.backend, audience) if audience else None
    except UserError as error:
        detail, _, remedy = str(error).rpartition("; ")
        yield Finding("grants", "fail", detail, remedy)
        audience = None
    home = audience.type_cluster if audience else session.cluster or kcp.ROOT
    user = (
        (await session.review(home, "authentication.k8s.io", "SelfSubjectReview", {}))
        .get("userInfo", {})
        .get("username")
    )
    yield Finding("credential", "ok", f'accepted as "{user}"' if user else "accepted")
    yield await _version(session.backend, home)
    if clock := await check_clocks(session, home):
        yield clock
    async for finding in _shards(session):
        yield finding
    if audience:
        yield await _own_grant(session, audience, user or "USER")
    async for finding in check_holds(session):
        yield finding
    for finding in (*await check_webhooks(session), *await check_history(session)):
        yield finding
    types, whole = await _types(session)
    if types and not whole:
        yield Finding("types", "unseen", "only those of root and of the current workspace could be listed")
    if not types:
        yield Finding("types", "unseen", "this user may not list WorkspaceTypes")
        return
    problems = [problem for document in types for problem in type_problems(document)]
    for problem in problems or [Finding("types", "ok", f"kcp can schedule all {len(types)} that this user can see")]:
        yield problem
    for finding in await _grants(session, types):
        yield finding


async def _gateway(session: Session) -> Finding:
    location = session.location
    if obstacle := location.obstacle:
        return Finding("gateway", "fail", f"{obstacle.cause}. Holds cannot be seen at kcp itself", obstacle.remedy)
    if location.served is Served.NOTHING:
        detail, _, remedy = location.caveat.rpartition("; ")
        return Finding("gateway", "warn", detail, remedy)
    if await session.gateway() is None:
        detail, _, remedy = session.gateway_advice.rpartition("; ")
        return Finding("gateway", "warn", f"{detail}, so undelete, purge and legal-hold do not work", remedy)
    return Finding("gateway", "ok", f"it answers at {location.url}")


async def _version(backend: Backend, cluster: str) -> Finding:
    try:
        version = (await backend.read(join_path("clusters", cluster, "version"))).get("gitVersion")
        schema = await backend.read(join_path("clusters", cluster, "openapi", "v3", *kcp.CORE))
    except BackendError as error:
        return Finding("kcp version", "unseen", error.message)
    if has_terminating_phase(schema):
        return Finding("kcp version", "ok", f"{version} has the Terminating phase, which holds and content access need")
    return Finding("kcp version", "fail", f"{version} has no Terminating phase", "upgrade kcp to v0.32 or later")


async def _shards(session: Session) -> AsyncIterator[Finding]:
    if session.shards is None:
        yield Finding("published URLs", "unseen", "this user may not list the shards")
        return
    visited: dict[str, Served | Obstacle] = {}
    for shard in session.shards:
        name = shard["metadata"]["name"]
        yield await _published(session, shard, f"/shards/{name}" if len(session.shards) > 1 else "", visited)
        if session.is_gateway:
            try:
                await session.backend.call("GET", join_path("shards", name, "version"))
            except StatusError as error:
                if error.code != 403:
                    remedy = f"start the shard, or give the gateway --shard-kubeconfig {name}=FILE"
                    yield Finding("shards", "fail", error.message, remedy)


async def _published(session: Session, shard: Doc, suffix: str, visited: dict[str, Served | Obstacle]) -> Finding:
    name, url = shard["metadata"]["name"], shard["spec"].get("virtualWorkspaceURL", "").rstrip("/")
    base, location = published_base(url), session.location
    if base not in visited:
        visited[base] = Served.NOTHING if is_shard_itself(shard) else await _served_at(session, base)
    if isinstance(found := visited[base], Obstacle):
        remedy = found.remedy if location.obstacle else "check that controllers can reach it, and trust its certificate"
        return Finding("published URLs", "fail", f'shard "{name}": {found.cause}', remedy)
    if found is Served.NOTHING and location.served is Served.LIFECYCLE:  # this keeps API providers off the gateway
        detail = f'shard "{name}" publishes {url or "its own address"}, where a controller sees no held workspace'
        return Finding("published URLs", "warn", detail, f"give each terminator the address {location.url}")
    if found is Served.NOTHING:
        problem = "is not served by the gateway"
    elif not url.endswith(suffix):
        problem = "is not this shard's alone, so a controller that watches every URL would see each cluster twice"
    else:
        return Finding("published URLs", "ok", f'shard "{name}" publishes {url}')
    gateway = "<gateway>" if location.served is Served.NOTHING else location.url
    remedy = f"start it with --shard-virtual-workspace-url={gateway}{suffix}"
    return Finding("published URLs", "fail", f'shard "{name}" publishes {url}, which {problem}', remedy)


async def _served_at(session: Session, url: str) -> Served | Obstacle:
    if same_server(url, session.location.url):
        return session.location.obstacle or session.location.served
    found = await visit(session.backend, url)
    if isinstance(found, Obstacle):
        return found
    found.backend.close()
    return found.served


async def _own_grant(session: Session, audience: Audience, user: str) -> Finding:
    try:
        waiting = await Endpoint(session.location.backend, audience).listed()
    except BackendError as error:
        if session.location.obstacle:
            return Finding("grants", "unseen", f"the gateway could not be asked, and kcp says: {error.message}")
        lacking = [
            f'"{action.verb}"'
            for action in (lifecycle_action(audience), Action("access", path="/"))
            if not await session.allows(audience.type_cluster, action)
        ]
        detail = f"this user lacks {' and '.join(lacking)} for {audience}" if lacking else error.message
        return Finding("grants", "fail", detail, _grant_remedy(session, audience, user))
    if session.location.served is Served.NOTHING:
        return Finding("grants", "unseen", f"kcp lets this user act as {audience}, but no gateway was asked")
    return Finding("grants", "ok", f"this user may act as {audience}, for which {len(waiting)} workspaces wait")


def _grant_remedy(session: Session, audience: Audience, user: str) -> str:
    side = ["--initializer"] if audience.lifecycle is not LIFECYCLES[0] else []
    rbac = session.lines.vwgate("kubeconfig", audience.name, *side, "--rbac", user)
    return f"as an admin: {rbac} | {session.lines.kubectl(audience.type_cluster, 'apply', '-f', '-')}"


async def _types(session: Session) -> tuple[list[Doc], bool]:
    """The types that this user can list, and whether those are all."""
    try:
        listed = [await session.everywhere(*place, "workspacetypes") for place in session.shard_places().values()]
    except StatusError:
        return await session.nearby_types(), False
    return [decode(prune(raw)) for shard in listed for raw in shard], True


def type_problems(document: Doc) -> Iterator[Finding]:
    known, spec = parse_type(msgspec.json.encode(document)), document.get("spec", {})
    if any(spec.get(side.role) for side in LIFECYCLES) and not _SCHEDULABLE.fullmatch(document["metadata"]["name"]):
        remedy = "create it again under a name that starts with two letters or digits"
        yield Finding("types", "fail", f"workspaces of type {known.entry} stay in Scheduling for ever", remedy)
    yield from annotation_findings(known, document["metadata"].get("annotations", {}))
    if known.holds and not spec.get("terminator"):
        yield Finding(
            "types", "fail", f"{known.entry} asks for a hold but has no terminator", "set spec.terminator: true"
        )


async def _grants(session: Session, types: list[Doc]) -> list[Finding]:
    audiences = [
        Audience(side, f"{cluster_of(document)}:{document['metadata']['name']}")
        for document in types
        for side in LIFECYCLES
        if document.get("spec", {}).get(side.role)
    ]
    audiences = [audience for audience in audiences if audience.name not in kcp.BUILT_IN_INITIALIZERS]
    found = []
    for cluster in sorted({audience.type_cluster for audience in audiences}):
        try:
            rules = await _bound_rules(session.backend, cluster)
        except StatusError as error:
            found.append(Finding("grants", "unseen", f'the RBAC of cluster "{cluster}": {error.message}'))
            continue
        for audience in (audience for audience in audiences if audience.type_cluster == cluster):
            verb, group, resource, name, *_ = lifecycle_action(audience)
            wanted = RequestInfo(verb, "", group, resource=resource, name=name)
            if not any(verb in rule.verbs and rule.allows(wanted) for rule in rules):
                remedy = _grant_remedy(session, audience, "USER")
                found.append(Finding("grants", "warn", f"only admins may act as {audience}", remedy))
    return found or [
        Finding("grants", "ok", f"each of the {len(audiences)} terminators and initializers has a controller's grant")
    ]


async def _bound_rules(backend: Backend, cluster: str) -> list[Rule]:
    bindings = await pager.items(backend, join_path("clusters", cluster, *_RBAC, "clusterrolebindings"), dict)
    bound = {binding["roleRef"]["name"] for binding in bindings if binding.get("subjects")}
    roles = await pager.items(backend, join_path("clusters", cluster, *_RBAC, "clusterroles"), dict)
    return msgspec.convert(
        [rule for role in roles if role["metadata"]["name"] in bound for rule in role.get("rules") or ()], list[Rule]
    )
