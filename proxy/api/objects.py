"""Objects of any kind, known by their metadata, and the CRDs and APIBindings that define kinds."""

from typing import Any, NamedTuple, Self

import msgspec

from proxy.api import kcp
from routing.targets import join_path

BINDINGS = "apibindings.apis.kcp.io"
CLUSTERS = "logicalclusters.core.kcp.io"
NAMESPACES = "namespaces"
EVENTS = ("events", "events.events.k8s.io")


class Resource(NamedTuple):
    group: str
    version: str
    plural: str
    kind: str = ""
    namespaced: bool = False
    aliases: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @classmethod
    def discovered(cls, group_version: str, entry: dict[str, Any]) -> Self:
        group, _, version = group_version.rpartition("/")
        aliases = (entry.get("singularName") or entry["kind"].lower(), *(entry.get("shortNames") or ()))
        return cls(group, version, entry["name"], entry["kind"], entry["namespaced"], aliases)

    def path(self, namespace: str = "", name: str = "") -> str:
        api = ("apis", self.group, self.version) if self.group else ("api", self.version)
        inside = ("namespaces", namespace) if namespace and self.namespaced else ()
        return join_path(*api, *inside, self.plural, *([name] if name else ()))


WORKSPACES = Resource("tenancy.kcp.io", "v1alpha1", "workspaces")
CRD_RESOURCE = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition")


class OwnerReference(msgspec.Struct, frozen=True, rename="camel"):
    uid: str
    api_version: str = ""
    kind: str = ""
    name: str = ""

    @property
    def group_kind(self) -> tuple[str, str]:
        return self.api_version.rpartition("/")[0], self.kind


class _ManagedFieldsEntry(msgspec.Struct):
    manager: str = ""


class MetaWithOwners(kcp.Meta):
    owner_references: tuple[OwnerReference, ...] = ()
    managed_fields: tuple[_ManagedFieldsEntry, ...] = ()


class Described(msgspec.Struct):
    """Any object, of which only the metadata is decoded."""

    metadata: MetaWithOwners


class ObjectKey(NamedTuple):
    resource: str  # plural.group
    namespace: str
    name: str


class Item(NamedTuple):
    resource: Resource
    meta: MetaWithOwners

    @property
    def key(self) -> ObjectKey:
        return ObjectKey(str(self.resource), self.meta.namespace, self.meta.name)

    def __str__(self) -> str:
        return f"{self.resource}/{self.meta.name}" + (f" in {self.meta.namespace}" if self.meta.namespace else "")


class _CrdVersion(msgspec.Struct):
    name: str
    served: bool = False
    storage: bool = False


class _CrdNames(msgspec.Struct):
    plural: str
    kind: str


class _CrdSpec(msgspec.Struct):
    group: str
    scope: str
    names: _CrdNames
    versions: list[_CrdVersion]


class _CrdCondition(msgspec.Struct):
    type: str = ""
    status: str = ""


class _CrdStatus(msgspec.Struct):
    conditions: list[_CrdCondition] | None = None


class Crd(kcp.Object):
    spec: _CrdSpec
    status: _CrdStatus = msgspec.field(default_factory=_CrdStatus)

    def has_condition(self, name: str) -> bool:
        return _CrdCondition(name, "True") in (self.status.conditions or ())

    @property
    def established(self) -> bool:
        return self.has_condition("Established")

    @property
    def served(self) -> bool:
        """Without a served version its objects are still stored, and nobody can read them."""
        return any(version.served for version in self.spec.versions)

    @property
    def resource(self) -> Resource:
        """At the version that is stored if that is served, since reading it needs no conversion webhook."""
        spec = self.spec
        version = max(spec.versions, key=lambda version: (version.served, version.storage))
        return Resource(spec.group, version.name, spec.names.plural, spec.names.kind, spec.scope == "Namespaced")


class _BoundResource(msgspec.Struct, rename="camel"):
    resource: str
    group: str = ""
    storage_versions: list[str] | None = None


class _BindingStatus(msgspec.Struct, rename="camel"):
    bound_resources: list[_BoundResource] | None = None
    api_export_cluster_name: str = ""


class ApiBinding(kcp.Object):
    status: _BindingStatus = msgspec.field(default_factory=_BindingStatus)

    @property
    def resources(self) -> list[Resource]:
        return [
            Resource(bound.group, (bound.storage_versions or [""])[-1], bound.resource)
            for bound in self.status.bound_resources or ()
        ]
