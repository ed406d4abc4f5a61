"""What a DELETE would take with it."""

from collections.abc import Iterator, Mapping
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
    """One object in a plan. `takes` are those that go because it does, so plans are graphs and may have cycles."""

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
    takes: list["PlannedObject"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.resource}/{self.name}" + (f" in {self.namespace}" if self.namespace else "")

    @property
    def guard(self) -> str | None:
        return self.labels.get(GUARD_LABEL)

    @property
    def generated(self) -> bool:
        """Whether the control plane made it unasked, so that it shows no use."""
        return (
            self.name in _GENERATED_NAMES.get(self.resource, ())
            or self.name.startswith(_GENERATED_PREFIXES.get(self.resource, ()))
            or any(label in self.labels for label in _GENERATED_LABELS)
        )

    def reach(self) -> Iterator["PlannedObject"]:
        """Itself and all that goes with it, nearest first, leaving out what is already on its way."""
        found, seen = [] if self.terminating else [self], {self}
        for planned in found:
            yield planned
            for taken in planned.takes:
                if taken not in seen and not taken.terminating:
                    seen.add(taken)
                    found.append(taken)

    def users(self) -> Iterator["PlannedObject"]:
        """What shows that it is in use. A CRD is generated from whatever owns it, so only its instances count."""
        generated = {planned for planned in self.takes if planned.resource == CRDS and planned.cluster == self.cluster}
        return (
            planned for planned in self.reach() if not (planned is self or planned in generated or planned.generated)
        )


@dataclass(frozen=True)
class Plan:
    targets: list[PlannedObject]  # one, or a collection's
    made: float  # in seconds since 1970, by which approvals expire
    unread: Mapping[str, str] = field(default_factory=dict)  # what could not be listed, and why
