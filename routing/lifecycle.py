"""What differs between the start and the end of a workspace's life. All other code serves both."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

_LABEL_KEY_LENGTH = 63


@dataclass(frozen=True, eq=False)
class Lifecycle:
    service: str  # the URL segment after /services/
    role: str
    verb: str  # on the WorkspaceType
    phase: str  # of a cluster that waits for this role

    @property
    def field(self) -> str:
        """The list in a LogicalCluster's status."""
        return f"{self.role}s"

    @property
    def rules_field(self) -> str:
        """The content rules in a WorkspaceType's spec."""
        return f"{self.role}Permissions"

    @property
    def group_prefix(self) -> str:
        return f"system:kcp:{self.role}:"

    @property
    def label_prefix(self) -> str:
        return f"{self.role}.internal.kcp.io/"


TERMINATING = Lifecycle("terminatingworkspaces", "terminator", "terminate", "Terminating")
INITIALIZING = Lifecycle("initializingworkspaces", "initializer", "initialize", "Initializing")
LIFECYCLES = (TERMINATING, INITIALIZING)

# The phases in which kcp honours a lifecycle group.
LIFECYCLE_PHASES = frozenset({"Initializing", "Terminating", "Deleting"})


class Audience(NamedTuple):
    """One terminator or initializer: the party to whom a cluster is visible."""

    lifecycle: Lifecycle
    name: str

    def __str__(self) -> str:
        return f'{self.lifecycle.role} "{self.name}"'

    @property
    def prefix(self) -> str:
        return f"/services/{self.lifecycle.service}/{self.name}"

    @property
    def type_cluster(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def type_name(self) -> str:
        return self.name.rpartition(":")[2]

    @property
    def group(self) -> str:
        return self.lifecycle.group_prefix + self.name

    @property
    def label(self) -> tuple[str, str]:
        """The label by which kcp mirrors this entry. It trails the status, so it never decides visibility."""
        digest = hashlib.sha224(self.name.encode()).hexdigest()
        return (self.lifecycle.label_prefix + digest)[:_LABEL_KEY_LENGTH], digest
