"""The objects that make a kube-apiserver look like a workspace or a shard."""

import base64
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import yaml

from vwgate.sandbox.standin.rest import Doc
from vwgate.sandbox.standin.wellknown import MASTERS, TENANCY_GROUP

OWN_LABEL = "kubernetes.io/bootstrapping"  # part of the server, so the sweep leaves these objects alone
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
ADMISSION = "/apis/admissionregistration.k8s.io/v1"

_KINDS = {entry["kind"]: entry for entry in yaml.safe_load(files(__package__).joinpath("crds.yaml").read_bytes())}


def own(name: str) -> Doc:
    return {"name": name, "labels": {OWN_LABEL: "stand-in"}}


def crd(kind: str, scope: str = "Cluster") -> Doc:
    entry, plural = _KINDS[kind], f"{kind.lower()}s"
    schema = entry.get("schema", {"type": "object", "x-kubernetes-preserve-unknown-fields": True})
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "metadata": own(f"{plural}.{entry['group']}"),
        "spec": {
            "group": entry["group"],
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "shortNames": entry.get("shortNames", [])},
            "versions": [version | {"subresources": {"status": {}}}],
        },
    }


def binding(metadata: Doc, kind: str, names: Iterable[str], role: str = "cluster-admin") -> Doc:
    return {
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name} for name in names],
    }


def tenant_role() -> Doc:
    """What kcp lets a workspace's admin do to its own LogicalCluster."""
    resources = ["logicalclusters", "logicalclusters/status"]
    rule = {"apiGroups": ["core.kcp.io"], "resources": resources, "verbs": ["get", "list", "watch", "patch", "update"]}
    return {"metadata": own("tenant"), "rules": [rule]}


def admission_webhook(url: str, ca: bytes) -> Doc:
    rule = {"apiGroups": [TENANCY_GROUP], "apiVersions": ["*"], "resources": ["*"], "operations": ["CREATE", "UPDATE"]}
    webhook = {
        "name": "tenancy.stand-in.invalid",
        "clientConfig": {"url": url, "caBundle": base64.b64encode(ca).decode()},
        "rules": [rule],
        # Updates by system:masters, which include all of the stand-in's own, need no call.
        "matchConditions": [
            {"name": "needed", "expression": f"oldObject == null || !('{MASTERS}' in request.userInfo.groups)"}
        ],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    # It has this sandbox's address. Kubernetes' label for what a server maintains keeps a restore from copying it.
    labels = {OWN_LABEL: "stand-in", "kube-aggregator.kubernetes.io/automanaged": "true"}
    return {"metadata": {"name": "stand-in", "labels": labels}, "webhooks": [webhook]}


def typed(kind: str, metadata: Doc, **spec: Any) -> Doc:
    return {"apiVersion": f"{_KINDS[kind]['group']}/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
