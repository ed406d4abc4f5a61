"""Chooses the user whom the gateway impersonates when a controller asks for a workspace's content."""

from functools import lru_cache

import msgspec

from authz.users import MASTERS, User
from routing.apierrors import StatusError, excerpt
from routing.lifecycle import Audience
from routing.requestinfo import RequestInfo


class Rule(msgspec.Struct, frozen=True, rename="camel"):
    """An RBAC PolicyRule."""

    verbs: tuple[str, ...] = ()
    api_groups: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    resource_names: tuple[str, ...] = ()
    non_resource_urls: tuple[str, ...] = msgspec.field(default=(), name="nonResourceURLs")

    def allows(self, info: RequestInfo) -> bool:
        if info.verb not in self.verbs and "*" not in self.verbs:
            return False
        if not info.resource:
            return any(
                url == info.path or (url.endswith("*") and info.path.startswith(url.rstrip("*")))
                for url in self.non_resource_urls
            )
        sub = info.subresource
        spellings = {"*", f"{info.resource}/{sub}", f"*/{sub}"} if sub else {"*", info.resource}
        return (
            (info.group in self.api_groups or "*" in self.api_groups)
            and not spellings.isdisjoint(self.resources)
            and (not self.resource_names or (info.name or info.selected_name) in self.resource_names)
        )


def rules_allow(rules: tuple[Rule, ...], info: RequestInfo) -> bool:
    return any(rule.allows(info) for rule in rules)


@lru_cache(maxsize=256)
def lifecycle_user(caller: User, audience: Audience) -> User:
    """The caller in the lifecycle group. kcp lets that group do anything, so authorize the request first."""
    return caller.without_group(MASTERS).with_group(audience.group)


def content_user(
    caller: User, audience: Audience, rules: tuple[Rule, ...], owner: User | None, info: RequestInfo
) -> User:
    """If the type has rules, checks them and returns the caller in the lifecycle group. If not, returns the owner."""
    if rules:
        if not rules_allow(rules, info):
            what = "/".join(filter(None, (info.group, info.resource, info.subresource))) or info.path
            raise StatusError(
                403,
                f"no rule of {audience} allows {excerpt(info.verb)} on {excerpt(what)}; "
                f'add one to spec.{audience.lifecycle.rules_field} of WorkspaceType "{audience.type_name}"',
            )
        return lifecycle_user(caller, audience)
    if owner is None or not owner.name:
        raise StatusError(
            403,
            "the workspace has no owner to act as (spec.createdBy is empty, as it is when system:masters creates one); "
            f'set spec.{audience.lifecycle.rules_field} on WorkspaceType "{audience.type_name}" to reach its content',
        )
    return owner.without_group(MASTERS)
