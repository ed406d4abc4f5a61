"""A plan: the graph of all objects that a DELETE would remove."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from routing.requestinfo import CRDS

GUARD_LABEL = "vwgate/guard"
IF_USED = "if-used"
APPROVAL = "approval"

_SYSTEM_NAMESPACES = ("kube-system", "kube-public", "kube-node-lease", "kcp-system")
_GENERATED_LABELS = ("kubernetes.io/bootstrapping", "kube-aggregator.kubernetes.io/automanaged")
_GENERATED_NAMES = {
    "namespaces": ("default", *_SYSTEM_NAMESPACES),
    "serviceaccounts": ("default",),
    "configmaps": (
        "kube-root-ca.crt",
        "kube-apiserver-legacy-service-account-token-tracking",
        "extension-apiserver-authentication",
    ),
    "services": ("kubernetes",),
    "endpoints": ("kubernetes",),
    "servicecidrs.networking.k8s.io": ("kubernetes",),
    "clusterrolebindings.rbac.authorization.k8s.io": ("workspace-admin",),
    "logicalclusters.core.kcp.io": ("cluster",),
}
_GENERATED_PREFIXES = {
    "secrets": ("default-token-",),
    "leases.coordination.k8s.io": ("apiserver-",),
    "ipaddresses.networking.k8s.io": ("",),
    "apibindings.apis.kcp.io": ("tenancy.kcp.io", "topology.kcp.io", "cache.kcp.io"),
}


@dataclass(eq=False, slots=True)
class PlannedObject:
    """One object in a plan. `takes` lists the objects that deleting it would remove, and may lead back to it."""

    cluster: str
    resource: str  # plural.group
    namespace: str
    name: str
    uid: str
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    terminating: bool = False
    managers: tuple[str, ...] = ()
    terminators: tuple[str, ...] = ()
    unread: Collection[str] = ()  # the APIs that could not be read, and may have more objects that it takes
    takes: list["PlannedObject"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.resource}/{self.name}" + (f" in {self.namespace}" if self.namespace else "")

    @property
    def guard(self) -> str | None:
        return self.labels.get(GUARD_LABEL)

    @property
    def generated(self) -> bool:
        """Whether the control plane creates this object by itself. If so, it does not count for an if-used guard."""
        return (
            self.name in _GENERATED_NAMES.get(self.resource, ())
            or self.name.startswith(_GENERATED_PREFIXES.get(self.resource, ()))
            or any(label in self.labels for label in _GENERATED_LABELS)
        )

    def cascade(self) -> Iterator["PlannedObject"]:
        """This object and all that deleting it would remove, nearest first. Those already terminating are left out."""
        found, seen = [] if self.terminating else [self], {self}
        for planned in found:
            yield planned
            for taken in planned.takes:
                if taken not in seen and not taken.terminating:
                    seen.add(taken)
                    found.append(taken)

    def users(self) -> Iterator["PlannedObject"]:
        """The objects that make this one count as in use. A CRD that it owns does not count, but its objects do."""
        generated = {planned for planned in self.takes if planned.resource == CRDS and planned.cluster == self.cluster}
        return (
            planned for planned in self.cascade() if not (planned is self or planned in generated or planned.generated)
        )


@dataclass(frozen=True)
class Plan:
    targets: list[PlannedObject]  # the object that the DELETE names, or the members of its collection
    planned_at: float  # in seconds since 1970; an approval that expires before this does not count
    unread: Mapping[str, str] = field(default_factory=dict)  # what could not be listed, and why
