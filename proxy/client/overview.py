"""What `status` and `doctor` learn about all workspaces."""

from collections.abc import Iterable

import msgspec

from proxy.client.directory import Directory
from proxy.client.standing import Progress, Row, progress_of
from proxy.client.subject import Subject


class Oddity(msgspec.Struct):
    path: str
    cluster: str
    shard: str
    cause: str = ""


class Overview(msgspec.Struct):
    items: list[Row] = []  # the workspaces that are deleted or initializing
    unseen: list[str] = []
    failed: bool = False  # something that this user may see could not be read
    inactive: list[Oddity] = []
    unreadable: list[Oddity] = []


def is_notable(subject: Subject) -> bool:
    inactive = subject.cluster is not None and subject.cluster.inactive
    return inactive or bool(subject.unreadable) or progress_of(subject) is not Progress.LIVING


async def take_overview(directory: Directory, subjects: Iterable[Subject]) -> Overview:
    overview = Overview()
    for subject in filter(is_notable, subjects):
        row = await directory.row(subject)
        if row.state is not Progress.LIVING:
            overview.items.append(row)
        if row.inactive:
            overview.inactive.append(Oddity(row.path, row.cluster, row.shard))
        if subject.unreadable:
            overview.unreadable.append(Oddity(row.path, row.cluster, row.shard, subject.unreadable))
    return overview
