"""From an archived object to the one that a restore creates, and how a live object differs from it. No I/O."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from proxy.api import kcp, records
from proxy.api.decoding import decode, prune
from proxy.api.objects import BINDINGS, EVENTS, Resource
from routing.requestinfo import CRDS
from vwgate.archive.kinds import EXPORTS, LOGICAL_CLUSTERS, WORKSPACE_TYPES, WORKSPACES, Doc
from vwgate.archive.raw_json import fields_of, joined, same_json
from vwgate.archive.restoring.field_managers import FieldManager
from vwgate.archive.restoring.tenant_access import OBJECT_LIMIT, REQUIRED_GROUPS
from vwgate.archive.verification import ArchivedMeta

_RESERVED_KEY = re.compile(
    r"kcp\.io/(cluster|path|shard)|core\.kcp\.io/shard|tenancy\.kcp\.io/phase|experimental\.tenancy\.kcp\.io/owner"
    r"|([^/]*\.)?internal\.([^/]*\.)?kcp\.io/.*"
    r"|vwgate/(record|record-signature|status|lift-holds|deletion-(proposal|approval|override))"
)
_API_OF_KCP = re.compile(r"(.*\.)?(apis|cache|core|migration|tenancy|topology)\.kcp\.io")
_SERVER_FINALIZERS = {
    *records.OWN_FINALIZERS,
    records.KCP_FINALIZER,
    "apis.kcp.io/apibinding-finalizer",
    # These three are steps of a deletion that was under way.
    "customresourcecleanup.apiextensions.k8s.io",
    "foregroundDeletion",
    "orphan",
}
_SIGNING_REQUESTS = "certificatesigningrequests.certificates.k8s.io"
_SLICES = ("apiexportendpointslices.apis.kcp.io", "clustercachedresourceendpointslices.cache.kcp.io")
_WITH_REFERENCES = {WORKSPACES, WORKSPACE_TYPES, BINDINGS, EXPORTS, *_SLICES}
_REFERENCES = ("path", "identityHash")
_SERVER_STATUS = {
    *("namespaces", "resourcequotas", CRDS),
    *("validatingadmissionpolicies.admissionregistration.k8s.io", "apiservices.apiregistration.k8s.io"),
}
_SERVER_STATUS_GROUPS = {
    *("apis.kcp.io", "cache.kcp.io", "core.kcp.io", "tenancy.kcp.io", "topology.kcp.io"),
    "flowcontrol.apiserver.k8s.io",
}
_SERVER_LABELS = {"kube-aggregator.kubernetes.io/automanaged", "apiserver.kubernetes.io/identity"}
_TOKEN_TYPE = b'"kubernetes.io/service-account-token"'
_TOKEN_KEYS = {"token", "ca.crt", "namespace", "kubernetes.io/service-account.uid"}
_NOT_COMPARED = ("apiVersion", "kind", "status")


class StoredMeta(ArchivedMeta):
    resource_version: str = ""
    deletion_timestamp: str = ""
    managed_fields: list[FieldManager] | None = None


class Draft(NamedTuple):
    """An object without what belongs to the server that had it."""

    meta: StoredMeta
    fields: dict[str, bytes]  # all but the metadata

    @property
    def managers(self) -> list[FieldManager]:
        return self.meta.managed_fields or []

    def body(self, owners: list[Doc], version: str = "") -> bytes:
        """For a creation."""
        unset: Doc = {"uid": "", "resource_version": version, "deletion_timestamp": "", "managed_fields": None}
        return Draft(msgspec.structs.replace(self.meta, owner_references=owners or None, **unset), self.fields).whole()

    def whole(self) -> bytes:
        return joined(self.fields | {"metadata": msgspec.json.encode(self.meta)})


def meta_of(raw: bytes) -> StoredMeta:
    return decode(fields_of(raw)["metadata"], StoredMeta)


def draft_of(resource: Resource, raw: bytes, moved: Mapping[str, str]) -> Draft:
    """`moved` has each new path, cluster name and identity hash, by its old one."""
    name, fields = str(resource), fields_of(raw)
    meta = decode(fields.pop("metadata"), StoredMeta)
    meta.labels, meta.annotations = _own(name, meta.labels), _own(name, meta.annotations)
    if name == LOGICAL_CLUSTERS:  # all else on it is kcp's
        meta, fields = StoredMeta(meta.name, labels=meta.labels, annotations=meta.annotations), {}
    meta.finalizers = [one for one in meta.finalizers or () if one not in _SERVER_FINALIZERS] or None
    fields["apiVersion"] = msgspec.json.encode(f"{resource.group}/{resource.version}".removeprefix("/"))
    fields["kind"] = msgspec.json.encode(resource.kind)
    if name in _SERVER_STATUS or resource.group in _SERVER_STATUS_GROUPS:
        fields.pop("status", None)
        meta.managed_fields = [one for one in meta.managed_fields or () if not one.subresource] or None
    if name in _WITH_REFERENCES and "spec" in fields:
        spec = _relocated(decode(prune(fields["spec"]), Doc), moved)
        own = {key: value for key, value in spec.items() if name != WORKSPACES or key not in ("cluster", "URL")}
        fields["spec"] = msgspec.json.encode(own)
    if name == "secrets" and fields.get("type") == _TOKEN_TYPE:  # the old token is for the old cluster
        data = decode(fields.pop("data", b"{}"), dict[str, str])
        fields["data"] = msgspec.json.encode({key: value for key, value in data.items() if key not in _TOKEN_KEYS})
        meta.annotations = {k: v for k, v in (meta.annotations or {}).items() if k not in _TOKEN_KEYS} or None
    return Draft(meta, fields)


def is_reserved(key: str) -> bool:
    """Whether a label or an annotation is one that kcp or the gateway sets, for this very object."""
    return bool(_RESERVED_KEY.fullmatch(key))


def _own(resource: str, pairs: dict[str, str] | None) -> dict[str, str] | None:
    def is_kept(key: str) -> bool:
        if resource in (WORKSPACES, LOGICAL_CLUSTERS) and key.startswith("vwgate/"):
            return key == "vwgate/guard"
        if resource == LOGICAL_CLUSTERS and key.partition("/")[0].endswith("kcp.io"):
            return key in (REQUIRED_GROUPS, OBJECT_LIMIT)
        return not is_reserved(key)

    return {key: value for key, value in (pairs or {}).items() if is_kept(key)} or None


def _relocated(value: Any, moved: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {
            key: moved.get(inner, inner) if key in _REFERENCES and isinstance(inner, str) else _relocated(inner, moved)
            for key, inner in value.items()
        }
    return [_relocated(inner, moved) for inner in value] if isinstance(value, list) else value


def reason_to_skip(resource: Resource, meta: ArchivedMeta, cluster: str) -> str:
    name = str(resource)
    if name in EVENTS:
        return "it is about the old workspace"
    if name == _SIGNING_REQUESTS:
        return "the server would make it your request, and could approve it by your rights"
    of_kcp = resource.group == "apis.kcp.io" or (name, meta.namespace) == ("secrets", "kcp-system")
    made = (
        name in ("componentstatuses", "shards.core.kcp.io")
        or (name, meta.name) == ("configmaps", "kube-root-ca.crt")
        or (cluster == kcp.ROOT and of_kcp and _API_OF_KCP.fullmatch(meta.name))
        or not _SERVER_LABELS.isdisjoint(meta.labels or ())
    )
    return "the server makes it" if made else ""


def relinked(meta: ArchivedMeta, uids: Mapping[str, str]) -> list[Doc]:
    """The references to those owners that have a new UID. Any other would get the object garbage-collected."""
    return [
        owner | {"uid": uids[uid]} for owner in meta.owner_references or () if (uid := str(owner.get("uid"))) in uids
    ]


def differences(wanted: Draft, live: Draft) -> list[str]:
    """The fields that differ, apart from the status and the owners, which are written later."""
    names = sorted({*wanted.fields, *live.fields}.difference(_NOT_COMPARED))
    return [
        *(
            f"metadata.{name}"
            for name in ("labels", "annotations", "finalizers")
            if getattr(wanted.meta, name) != getattr(live.meta, name)
        ),
        *(name for name in names if not same_json(wanted.fields.get(name, b"null"), live.fields.get(name, b"null"))),
    ]


def same_status(one: Draft, other: Draft) -> bool:
    return same_json(one.fields.get("status", b"{}"), other.fields.get("status", b"{}"))


def is_serving(resource: Resource, raw: bytes) -> bool | None:
    """Whether a CRD, an APIExport or an APIBinding is ready for what depends on it. None for any other object."""
    if str(resource) not in (CRDS, EXPORTS, BINDINGS):
        return None
    status = decode(fields_of(raw).get("status", b"{}"), _ApiStatus)
    established = any((c.get("type"), c.get("status")) == ("Established", "True") for c in status.conditions or ())
    return established or bool(status.identity_hash) or status.phase == "Bound"


class _ApiStatus(msgspec.Struct, rename="camel"):
    conditions: list[Doc] | None = None
    identity_hash: str = ""
    phase: str = ""


def text_at(raw: bytes, *path: str) -> str:
    """The string at this path in an object, or nothing."""
    value = decode(raw)
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def export_of(binding: bytes) -> tuple[str, str]:
    """The path and the name of the APIExport that an APIBinding binds."""
    export = ("spec", "reference", "export")
    return text_at(binding, *export, "path"), text_at(binding, *export, "name")
