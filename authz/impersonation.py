"""Whom a caller asks to be, and which reviews kcp would ask before it agreed."""

import re
from collections.abc import Iterator

from multidict import MultiMapping

from authz.authentication import extra_in
from authz.reviews import Action
from authz.users import ANONYMOUS, AUTHENTICATED, CLUSTER_EXTRA, LIFECYCLE_GROUPS, MASTERS, User, impersonation_headers
from routing.apierrors import StatusError, excerpt
from routing.requestinfo import RequestInfo

MAX_IDENTITY = 32 * 1024  # characters; each part becomes a review, and a key in their cache

_AUTHENTICATION = "authentication.k8s.io"
_UNAUTHENTICATED = "system:unauthenticated"
_SCOPES = "authentication.kcp.io/scopes"
_WARRANT = "authorization.kcp.io/warrant"
_PRIVILEGED_GROUPS = frozenset(
    {
        MASTERS,
        AUTHENTICATED,
        "system:kcp:admin",
        "system:kcp:external-logical-cluster-admin",
        "system:kcp:logical-cluster-admin",
        "system:kcp:tenancy:workspace-bootstrapper",
    }
)
_LABEL = "[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_ACCOUNT = re.compile(rf"system:serviceaccount:(?=[^:]{{1,63}}:.{{1,253}}\Z)({_LABEL}):({_LABEL}(?:\.{_LABEL})*)")
_EXTRA_KEY = re.compile(rf"(?=[^/]{{1,253}}/){_LABEL}(?:\.{_LABEL})*/[a-z0-9/._~%!$&'()*+,;=:-]+")


def wanted_user(headers: MultiMapping[str]) -> User | None:
    """The user in the Impersonate-* headers, exactly as it is written there."""
    if not any(header[:12].lower() == "impersonate-" for header in headers):
        return None
    wanted = User(
        headers.get("Impersonate-User", ""),
        headers.get("Impersonate-Uid", ""),
        tuple(headers.getall("Impersonate-Group", ())),
        tuple(sorted((key, tuple(values)) for key, values in extra_in(headers, "Impersonate-Extra-").items())),
    )
    if not any(wanted):
        return None
    if not wanted.name:
        raise StatusError(400, "groups, extras and a UID can be impersonated only with a user; add --as")
    if sum(len(name) + len(value) for name, value in impersonation_headers(wanted)) > MAX_IDENTITY:
        raise StatusError(431, f"the Impersonate-* headers may have {MAX_IDENTITY} bytes in all; send fewer")
    return wanted


def check_privileges(caller: User, wanted: User, cluster: str) -> None:
    """Refuses what would give a caller outside system:masters rights beyond `cluster`, whatever RBAC allows there.

    kcp checks only the privileged groups. But a scope confines neither a lifecycle group, nor a warrant, nor the global
    name that kcp gives to another cluster's service account.
    """
    for group in wanted.groups:
        if group.startswith(LIFECYCLE_GROUPS) or (group in _PRIVILEGED_GROUPS and group not in caller.groups):
            raise _not_allowed(f"only its members may impersonate the group {excerpt(group)}")
    for key, values in wanted.extra:
        # The case is ignored, because kcp loses it when it passes an identity on.
        if key.lower() == _WARRANT or (key.lower() == CLUSTER_EXTRA and values != (cluster,)):
            raise _not_allowed(f"the extra {excerpt(key)} would carry rights from outside this workspace")


def _not_allowed(why: str) -> StatusError:
    return StatusError(403, f"forbidden: impersonation is not allowed for the requestor: {why}; leave it out")


def plain_actions(wanted: User) -> list[Action]:
    """What lets a caller be this user in any request."""
    return [*_each_part(wanted, "impersonate", "")]


def constrained_actions(wanted: User, info: RequestInfo) -> list[Action]:
    """What lets a caller be this user in this one request. Empty if Kubernetes has no such mode for the user."""
    if _ACCOUNT.fullmatch(wanted.name):
        mode, fits = "serviceaccount", wanted == User(wanted.name)
    else:
        plain_extras = all(_EXTRA_KEY.fullmatch(key) and all(values) for key, values in wanted.extra)
        mode, fits = "user-info", plain_extras and all(wanted.groups) and not wanted.name.startswith("system:node:")
    verb, name = f"impersonate-on:{mode}:{info.verb}", info.name or info.selected_name
    path = "" if info.resource else info.path
    request = Action(verb, info.group, info.resource, name, info.namespace, path, info.subresource)
    return [request, *_each_part(wanted, f"impersonate:{mode}", _AUTHENTICATION)] if fits else []


def _each_part(wanted: User, verb: str, api_group: str) -> Iterator[Action]:
    if account := _ACCOUNT.fullmatch(wanted.name):
        yield Action(verb, api_group, "serviceaccounts", account[2], account[1])
    else:
        yield Action(verb, api_group, "users", wanted.name)
    if wanted.uid:
        yield Action(verb, _AUTHENTICATION, "uids", wanted.uid)
    yield from (Action(verb, api_group, "groups", group) for group in wanted.groups)
    for key, values in wanted.extra:
        yield from (Action(verb, _AUTHENTICATION, "userextras", value, subresource=key) for value in values)


def impersonated(caller: User, wanted: User, scope: str) -> User:
    """The user as kcp would see it. With a `scope`, its name and groups count in that cluster alone."""
    user = wanted._replace(impersonator=caller)
    if not user.groups and (account := _ACCOUNT.fullmatch(user.name)):
        user = user._replace(groups=("system:serviceaccounts", f"system:serviceaccounts:{account[1]}"))
    if _UNAUTHENTICATED not in user.groups:
        user = user.with_group(_UNAUTHENTICATED if user.name == ANONYMOUS else AUTHENTICATED)
    extra = dict(user.extra)
    if scope:
        extra[_SCOPES] = (*extra.get(_SCOPES, ()), f"cluster:{scope}")
    return user._replace(extra=tuple(sorted(extra.items())))
