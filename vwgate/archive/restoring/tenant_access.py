"""Who administers a restored workspace, and the gates that kcp puts before its RBAC. No I/O."""

import msgspec

from proxy.api.decoding import decode
from vwgate.archive.raw_json import fields_of

OWNER_ANNOTATION = "experimental.tenancy.kcp.io/owner"
REQUIRED_GROUPS = "authorization.kcp.io/required-groups"
OBJECT_LIMIT = "core.kcp.io/max-total-objects"
ADMIN_BINDING = ("clusterrolebindings.rbac.authorization.k8s.io", "workspace-admin")

_KEPT_EXTRAS = ("authentication.kcp.io/cluster-name", "authentication.kcp.io/scopes")  # both only narrow a user


class Creator(msgspec.Struct, omit_defaults=True):
    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _CreatedSpec(msgspec.Struct, rename="camel"):
    created_by: Creator = msgspec.field(default_factory=Creator)


def creator_of(logical_cluster: bytes) -> Creator:
    """Never from the owner annotation, which the workspace's admins can edit."""
    return decode(fields_of(logical_cluster).get("spec", b"{}"), _CreatedSpec).created_by


def owner_annotation(creator: Creator) -> dict[str, str]:
    """kcp heeds it only from system:masters. Controllers act as this user, so no privileged group or warrant passes."""
    name = creator.username
    if not name or (name.startswith("system:") and not name.startswith("system:serviceaccount:")):
        return {}
    groups = [group for group in creator.groups if group == "system:authenticated" or not group.startswith("system:")]
    extra = {key: values for key, values in creator.extra.items() if key in _KEPT_EXTRAS}
    return {OWNER_ANNOTATION: msgspec.json.encode(Creator(name, creator.uid, groups, extra)).decode()}


def admin_binding_name(binding: bytes, old_cluster: str, creator: str) -> str:
    """kcp keeps setting workspace-admin back to the workspace's creator, so any other admins need a second binding."""
    subjects = decode(fields_of(binding).get("subjects", b"[]"), list[dict[str, str]])
    if not creator or [(one.get("kind"), one.get("name")) for one in subjects] == [("User", creator)]:
        return ADMIN_BINDING[1]
    return f"{ADMIN_BINDING[1]}-{old_cluster}"
