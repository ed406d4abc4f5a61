"""The order in which a restore creates objects. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import Enum, auto

from proxy.api.objects import BINDINGS
from routing.requestinfo import CRDS
from vwgate.archive.kinds import EXPORTS, LOGICAL_CLUSTERS, WORKSPACE_TYPES, WORKSPACES
from vwgate.archive.verification import Entry

_RBAC = "rbac.authorization.k8s.io"
_ADMISSION = "admissionregistration.k8s.io"


class Tier(Enum):
    """Each is finished before the next begins."""

    CLUSTER = auto()  # its required groups are in force before anyone has a role
    NAMESPACES = auto()
    IDENTITIES = auto()  # before its APIExport, for which kcp would generate another
    SCHEMAS = auto()
    EXPORTS = auto()
    BINDINGS = auto()
    ROLES = auto()
    GRANTS = auto()
    TYPES = auto()
    CHILDREN = auto()
    CONTENT = auto()
    QUOTAS = auto()  # from here on, each could refuse or change what was admitted once already
    WEBHOOKS = auto()
    POLICIES = auto()


_TIERS = {
    LOGICAL_CLUSTERS: Tier.CLUSTER,
    "namespaces": Tier.NAMESPACES,
    CRDS: Tier.SCHEMAS,
    "apiresourceschemas.apis.kcp.io": Tier.SCHEMAS,
    "apiconversions.apis.kcp.io": Tier.SCHEMAS,
    EXPORTS: Tier.EXPORTS,
    BINDINGS: Tier.BINDINGS,
    "serviceaccounts": Tier.ROLES,
    f"roles.{_RBAC}": Tier.ROLES,
    f"clusterroles.{_RBAC}": Tier.ROLES,
    f"rolebindings.{_RBAC}": Tier.GRANTS,
    f"clusterrolebindings.{_RBAC}": Tier.GRANTS,
    WORKSPACE_TYPES: Tier.TYPES,
    "resourcequotas": Tier.QUOTAS,
    "limitranges": Tier.QUOTAS,
    f"mutatingwebhookconfigurations.{_ADMISSION}": Tier.WEBHOOKS,
    f"validatingwebhookconfigurations.{_ADMISSION}": Tier.WEBHOOKS,
}


def by_tier(
    entries: Sequence[Entry], identities: Collection[tuple[str, str]], children: Collection[str]
) -> dict[Tier, list[Entry]]:
    """`identities` has the namespace and name of each APIExport's Secret, and `children` the Workspaces' names."""
    tiers: dict[Tier, list[Entry]] = {tier: [] for tier in Tier}
    for entry in entries:
        resource = str(entry.resource)
        if resource == "secrets" and (entry.namespace, entry.name) in identities:
            tier = Tier.IDENTITIES
        elif resource == WORKSPACES and entry.name in children:
            tier = Tier.CHILDREN
        else:
            tier = _TIERS.get(resource, Tier.POLICIES if entry.resource.group == _ADMISSION else Tier.CONTENT)
        tiers[tier].append(entry)
    return tiers


def owners_first(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Batches in which each object follows its owners. Those in or below a cycle of owners make the last batch."""
    present = {entry.uid for entry in entries}
    dependents, missing, batch = defaultdict(list), {}, []
    for entry in entries:
        owners = present.intersection(entry.owners)
        for owner in owners:
            dependents[owner].append(entry)
        if owners:
            missing[entry] = len(owners)
        else:
            batch.append(entry)
    batches = []
    while batch:
        batches.append(batch)
        batch = []
        for dependent in (found for owner in batches[-1] for found in dependents.pop(owner.uid, ())):
            missing[dependent] -= 1
            if not missing[dependent]:
                del missing[dependent]
                batch.append(dependent)
    return [*batches, [*missing]] if missing else batches
