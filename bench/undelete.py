"""`python -m bench.undelete`: how long an undelete takes on real kcp, until each workspace answers its owner again."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for

_LIMITS = {1: 2.0, 100: 10.0}  # seconds, by the number of workspaces in the tree
_CHILDREN = 10  # of each workspace, so a tree of 100 has three levels
_SETTLE_SECONDS = 5  # a mistake is noticed after kcp's controllers have dealt with the deletion


class Tree:
    """Its workspaces are spread over the shards in turn. The user admin creates them, and so is their owner."""

    def __init__(self, box: Sandbox, size: int) -> None:
        self.box, self.name = box, f"tree-{size}"
        self.clusters = [self._create(self.name, "root:retained", "root", 0)]
        with ThreadPoolExecutor(4) as threads:
            while len(self.clusters) < size:
                level = range(len(self.clusters), min(size, len(self.clusters) * _CHILDREN + 1))
                self.clusters += [*threads.map(self._create_child, level)]

    def time_undelete(self) -> float:
        self.box.admin.delete_workspace(self.name)
        self._await_all(403)
        time.sleep(_SETTLE_SECONDS)
        started = time.monotonic()
        self.box.admin.client.post(f"/vwgate/v1/workspaces/root:{self.name}/undelete").raise_for_status()
        self._await_all(200)
        return time.monotonic() - started

    def _create_child(self, number: int) -> str:
        return self._create(f"child-{number}", "root:universal", self.clusters[(number - 1) // _CHILDREN], number)

    def _create(self, name: str, type_name: str, parent: str, number: int) -> str:
        shard = self.box.shard_names[(number + 1) % len(self.box.shards)]
        placed = {"location": {"selector": {"matchLabels": {"name": shard}}}} if len(self.box.shards) > 1 else {}
        return self.box.admin.create_workspace(name, type_name, parent=parent, **placed)

    def _await_all(self, code: int) -> None:
        with ThreadPoolExecutor(4) as threads:
            for _ in threads.map(partial(self._await, code), self.clusters):
                pass

    def _await(self, code: int, cluster: str) -> None:
        url = f"/clusters/{cluster}/api/v1/namespaces/default"
        wait_for(lambda: self.box.admin.client.get(url).status_code == code, f"{cluster} to answer {code}", 300)


def measure(kcp: str, shards: int, rounds: int) -> bool:
    """Prints a row for each size of tree, and returns whether each round kept to its limit."""
    kept = True
    with tempfile.TemporaryDirectory(prefix="vwgate-bench-") as folder, Sandbox(folder, kcp=kcp, shards=shards) as box:
        universal = {"with": [{"path": "root", "name": "universal"}]}
        box.admin.create_type("retained", annotations={"vwgate/retain-for": "7d"}, extend=universal)
        for size, limit in _LIMITS.items():
            tree = Tree(box, size)
            seconds = [tree.time_undelete() for _ in range(rounds)]
            kept &= max(seconds) < limit
            times = (f"{value:.2f} s" for value in (statistics.median(seconds), max(seconds)))
            _print_row([shards, size, *times, f"{limit:g} s", f"{os.getloadavg()[0]:.1f}"])
    return kept


def _print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kcp", default=os.environ.get("VWGATE_KCP"), help="kcp's binary; the default is VWGATE_KCP")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not options.kcp:
        parser.error("this measures real kcp; set VWGATE_KCP to the path of its binary")
    if min(options.rounds, *options.shards) < 1:
        parser.error("--rounds and --shards must be at least 1")
    _print_row(["Shards", "Workspaces", "Median", "Slowest", "Limit", "Load average"])
    _print_row(["---"] * 6)
    results = [measure(options.kcp, shards, options.rounds) for shards in options.shards]
    if not all(results):
        sys.exit("an undelete took longer than its limit")


if __name__ == "__main__":
    main()
