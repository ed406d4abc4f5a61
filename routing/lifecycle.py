"""The names that differ between terminators and initializers. With these, the same code can serve both."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

_LABEL_KEY_LENGTH = 63


@dataclass(frozen=True, eq=False)
class Lifecycle:
    service: str  # the URL segment after /services/
    role: str  # terminator or initializer
    verb: str  # the RBAC verb that a controller needs on the WorkspaceType
    phase: str  # the phase of a cluster that waits for such a controller

    @property
    def field(self) -> str:
        """The field of a LogicalCluster's status that lists the controllers that it waits for."""
        return f"{self.role}s"

    @property
    def rules_field(self) -> str:
        """The field of a WorkspaceType's spec that says what its controller may do to a workspace's content."""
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

# kcp gives a group such as system:kcp:terminator:<name> access to a cluster only in these phases.
LIFECYCLE_PHASES = frozenset({"Initializing", "Terminating", "Deleting"})


class Audience(NamedTuple):
    """One terminator or initializer, such as the terminator root:archive. It sees the clusters that wait for it."""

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
        """The key and value of the label that kcp puts on each cluster whose status lists this name.

        kcp updates the label some time after the status, so the gateway decides visibility by the status alone.
        """
        digest = hashlib.sha224(self.name.encode()).hexdigest()
        return (self.lifecycle.label_prefix + digest)[:_LABEL_KEY_LENGTH], digest
