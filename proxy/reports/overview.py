"""What `status` and `doctor` learn about all workspaces."""

from collections.abc import Iterable

import msgspec

from proxy.reports.directory import Directory
from proxy.reports.observed_pair import ObservedPair
from proxy.reports.status_row import Progress, Row, progress_of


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
    unconfirmed: list[Oddity] = []

    async def add(self, directory: Directory, pair: ObservedPair) -> None:
        row = await directory.row(pair)
        if row.state is not Progress.LIVING:
            self.items.append(row)
        if row.inactive:
            self.inactive.append(Oddity(row.path, row.cluster, row.shard))
        if pair.unreadable:
            self.unreadable.append(Oddity(row.path, row.cluster, row.shard, pair.unreadable))
        if row.unconfirmed:
            self.unconfirmed.append(Oddity(row.path, row.cluster, row.shard, row.unconfirmed))


def is_notable(pair: ObservedPair) -> bool:
    odd = (pair.cluster and pair.cluster.inactive) or pair.unreadable or pair.is_unconfirmed
    return bool(odd) or progress_of(pair) is not Progress.LIVING


async def take_overview(directory: Directory, pairs: Iterable[ObservedPair]) -> Overview:
    overview = Overview()
    for pair in filter(is_notable, pairs):
        await overview.add(directory, pair)
    return overview
