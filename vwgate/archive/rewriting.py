"""From an archived object to the one that a restore creates, and how a live object differs from it. No I/O."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from proxy.api import records
from proxy.api.decoding import decode, prune
from proxy.client.inventory import BINDINGS, Resource
from routing.requestinfo import CRDS
from vwgate.archive.kinds import EXPORTS, LOGICAL_CLUSTERS, WORKSPACE_TYPES, WORKSPACES, Doc, has_condition
from vwgate.archive.raw_json import fields_of, joined, same_json
from vwgate.archive.verification import ArchivedMeta

RESTORED_ANNOTATION = "vwgate/restored-from"  # on a Workspace: the cluster whose archive filled it

_KCP_KEY = re.compile(
    r"kcp\.io/(cluster|path|shard)|core\.kcp\.io/shard|tenancy\.kcp\.io/phase|experimental\.tenancy\.kcp\.io/owner"
    r"|([^/]*\.)?internal\.([^/]*\.)?kcp\.io/.*"
)
_GATEWAY_KEYS = {records.RECORD_ANNOTATION, records.STATUS_ANNOTATION, records.SIGNATURE_ANNOTATION}
_SERVER_FINALIZERS = {
    *records.OWN_FINALIZERS,
    records.KCP_FINALIZER,
    "apis.kcp.io/apibinding-finalizer",
    # These three are steps of a deletion that was under way.
    "customresourcecleanup.apiextensions.k8s.io",
    "foregroundDeletion",
    "orphan",
}
_SLICES = ("apiexportendpointslices.apis.kcp.io", "clustercachedresourceendpointslices.cache.kcp.io")
_WITH_PATHS = {WORKSPACES, WORKSPACE_TYPES, BINDINGS, *_SLICES}
_SERVER_STATUS = {
    *("namespaces", "resourcequotas", CRDS, "certificatesigningrequests.certificates.k8s.io"),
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


class Draft(NamedTuple):
    """An object without what belongs to the server that had it."""

    meta: ArchivedMeta
    fields: dict[str, bytes]  # all but the metadata

    def body(self, owners: list[Doc]) -> bytes:
        meta = msgspec.structs.replace(self.meta, uid="", owner_references=owners or None)
        return joined(self.fields | {"metadata": msgspec.json.encode(meta)})


def draft_of(resource: Resource, raw: bytes, moved: Mapping[str, str]) -> Draft:
    """`moved` has the new path or cluster name of each workspace that is being restored, by its old one."""
    name, fields = str(resource), fields_of(raw)
    meta = decode(fields.pop("metadata"), ArchivedMeta)
    meta.labels, meta.annotations = _own(meta.labels), _own(meta.annotations)
    meta.finalizers = [one for one in meta.finalizers or () if one not in _SERVER_FINALIZERS] or None
    fields["apiVersion"] = msgspec.json.encode(f"{resource.group}/{resource.version}".removeprefix("/"))
    fields["kind"] = msgspec.json.encode(resource.kind)
    if name in _SERVER_STATUS or resource.group in _SERVER_STATUS_GROUPS:
        fields.pop("status", None)
    if name in _WITH_PATHS and "spec" in fields:
        spec = _relocated(decode(prune(fields["spec"]), Doc), moved)
        own = {key: value for key, value in spec.items() if name != WORKSPACES or key not in ("cluster", "URL")}
        fields["spec"] = msgspec.json.encode(own)
    if name == "secrets" and fields.get("type") == _TOKEN_TYPE:  # the old token is for the old cluster
        data = decode(fields.pop("data", b"{}"), dict[str, str])
        fields["data"] = msgspec.json.encode({key: value for key, value in data.items() if key not in _TOKEN_KEYS})
        meta.annotations = {key: value for key, value in (meta.annotations or {}).items() if key not in _TOKEN_KEYS}
    return Draft(meta, fields)


def _own(pairs: dict[str, str] | None) -> dict[str, str] | None:
    kept = {k: v for k, v in (pairs or {}).items() if k not in _GATEWAY_KEYS and not _KCP_KEY.fullmatch(k)}
    return kept or None


def _relocated(value: Any, moved: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {
            key: moved.get(inner, inner) if key == "path" and isinstance(inner, str) else _relocated(inner, moved)
            for key, inner in value.items()
        }
    return [_relocated(inner, moved) for inner in value] if isinstance(value, list) else value


def reason_to_skip(resource: Resource, meta: ArchivedMeta) -> str:
    name = str(resource)
    if name in ("events", "events.events.k8s.io"):
        return "it is about the old workspace"
    made = (
        name in (LOGICAL_CLUSTERS, "componentstatuses")
        or (name, meta.name) == ("configmaps", "kube-root-ca.crt")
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


def has_written_status(raw: bytes) -> bool:
    """Whether anyone has written to the object's status subresource."""
    managers = decode(fields_of(raw)["metadata"]).get("managedFields") or ()
    return any(manager.get("subresource") == "status" for manager in managers)


def is_serving(resource: Resource, raw: bytes) -> bool | None:
    """Whether a CRD, an APIExport or an APIBinding is ready for what depends on it. None for any other object."""
    if str(resource) not in (CRDS, EXPORTS, BINDINGS):
        return None
    status = decode(fields_of(raw).get("status", b"{}"), _ApiStatus)
    established = has_condition({"status": {"conditions": status.conditions}}, "Established")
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
