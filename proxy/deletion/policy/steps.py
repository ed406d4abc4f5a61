"""The writes that the policy can ask for. Each is conditional on the version of the object that it was decided on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from proxy.api.logicalcluster import Condition
from proxy.api.records import Record
from proxy.deletion.policy.facts import Evidence


@dataclass(frozen=True)
class UpdateWorkspace:
    finalizers: tuple[str, ...]
    record: Record | None


@dataclass(frozen=True)
class UpdateCopy:
    """Writes the record to the LogicalCluster, or removes it."""

    record: Record | None


@dataclass(frozen=True)
class UpdateStatus:
    phase: str
    terminators: tuple[str, ...]
    conditions: tuple[Condition, ...]


@dataclass(frozen=True)
class DeleteWorkspace:
    """For a child of a deleted workspace."""


@dataclass(frozen=True)
class DeleteCluster:
    """For a released cluster whose Workspace is gone, since kcp would never delete it."""


@dataclass(frozen=True)
class CreateWorkspace:
    """The last write of an undelete."""

    manifest: dict[str, Any]
    record: Record


Step = UpdateWorkspace | UpdateCopy | UpdateStatus | DeleteWorkspace | DeleteCluster | CreateWorkspace


class NextStep(NamedTuple):
    step: Step
    evidence: Evidence = Evidence.NONE
