"""`make bench`: prints the tables of docs/operate/performance.md, and draws its plot."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import matplotlib.pyplot as plt

from bench import scalability
from bench.archives import measure_archives, measure_large_restore, measure_restores
from bench.comparison import behind_front_proxy, compare
from bench.guard_cost import measure_guards
from bench.history_cost import measure_history
from bench.large_store import measure_store
from bench.many_workspaces import measure_silent_connections, measure_workspaces
from bench.population import Population
from bench.protection import measure_protection
from bench.runs import OBJECTS, measure_many, measure_runs
from vwgate.sandbox import Sandbox


def print_table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    cells = [[number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    cells.insert(1, ["---"] * len(cells[0]))
    print("\n".join(f"| {' | '.join(row)} |" for row in cells), end="\n\n", flush=True)


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1 if value >= 2 else 2}f}"


def side_by_side(folder: Path, sizes: list[int], plot: Path) -> None:
    with Sandbox(folder) as box:
        baseline = "kcp's own virtual workspace" if box.kcp else "the stand-in's API server, asked directly"
        print(f"The baseline is {baseline}.")
        if not box.kcp:
            print("Set VWGATE_KCP to compare with kcp.")
        results = compare(box, sizes)
    print_table(
        ("Work", "Of", "Gateway", "Baseline", "Times as fast"),
        (
            (
                row.work,
                size,
                f"{number(row.gateway)} {row.unit}",
                f"{number(row.baseline)} {row.unit}",
                row.ratio,
            )
            for rows in zip(*results.values(), strict=True)
            for size, row in zip(results, rows, strict=True)
        ),
    )
    draw({size: {row.work: row.ratio for row in rows} for size, rows in results.items()}, baseline, plot)


def front_proxy(folder: Path) -> None:
    if not os.environ.get("VWGATE_KCP"):
        print("Set VWGATE_KCP to compare with kcp behind its front-proxy.")
        return
    with Sandbox(folder, shards=2) as box:
        rows = [(row.work, row.gateway, row.baseline, row.ratio) for row in behind_front_proxy(box)]
    print_table(("Behind kcp-front-proxy", "Gateway, a second", "kcp, a second", "Times as fast"), rows)


def draw(results: Mapping[str, Mapping[str, float]], baseline: str, path: Path) -> None:
    """Plots the ratios, which are given by the number of clusters with the protocol, and then by the kind of work."""
    figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
    height = 0.8 / len(results)
    for offset, (size, ratios) in enumerate(results.items()):
        places = [n + offset * height for n in range(len(ratios))]
        bars = axes.barh(places, [*ratios.values()], height, label=size)
        axes.bar_label(bars, [*map(number, ratios.values())], padding=3, fontsize=8)
    axes.set_yticks([n + 0.4 - height / 2 for n in range(len(ratios))], [*ratios])
    highest = max(max(ratios.values()) for ratios in results.values())
    axes.set(xscale="log", xlabel=f"times as fast as {baseline}", xlim=(0.5, highest * 1.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def scale(folder: Path) -> None:
    columns = {}
    with Sandbox(folder, kcp="") as box:
        population = Population(box)
        for size in (1_000, 10_000):
            population.grow(size)
            columns[f"{size:,} clusters"] = (
                scalability.start_up_and_lists(box, population)
                | scalability.metadata_list(box)
                | scalability.longest_waits(box, population)
            )
        print_columns(columns)
        print_columns({"At 10,000 clusters": scalability.other_costs(box)})


def shards(folder: Path) -> None:
    columns = {}
    for count in (1, 3):
        with Sandbox(folder, kcp="", shards=count) as box:
            population = Population(box)
            population.grow(1_000)
            columns[f"1,000 clusters on {count}"] = scalability.start_up_and_lists(box, population)
    print_columns(columns)


def archives(folder: Path, objects: int) -> None:
    with Sandbox(folder) as box:
        print(f"{objects:,} ConfigMaps on {'kcp' if box.kcp else 'the stand-in'}.")
        measurements = [*measure_archives(box, objects)]
    print_table(
        ("Work", "vwgate, s", "vwgate, MB", "kubectl, s", "kubectl, MB", "Times as fast"),
        (
            (work, *ours, *((*theirs, theirs.seconds / ours.seconds) if theirs else [""] * 3))
            for work, ours, theirs in measurements
        ),
    )


def restores(folder: Path, objects: int, measure: Callable[[Sandbox, int], Mapping[str, float]]) -> None:
    with Sandbox(folder) as box:
        print_columns({f"{objects:,} ConfigMaps on {'kcp' if box.kcp else 'the stand-in'}": measure(box, objects)})


def runs(folder: Path, count: int) -> None:
    if not os.environ.get("VWGATE_KCP"):
        print("Runs of backup --all need VWGATE_KCP, since the stand-in starts a server for each workspace.\n")
        return
    with Sandbox(folder) as box:
        print_columns({f"{count:,} workspaces of {OBJECTS} objects, on kcp": measure_runs(box, count)})


def history(folder: Path, count: int) -> None:
    if not os.environ.get("VWGATE_KCP"):
        print("Set VWGATE_KCP to measure what the history costs kcp's etcd.\n")
        return
    with Sandbox(folder, serve_flags=["--history"]) as box:
        print_columns({f"A history of {count:,} deletions, on kcp": measure_history(box, count)})


def workspaces(folder: Path) -> None:
    print_columns({f"{size:,} workspaces": measure_workspaces(folder, size) for size in (10_000, 100_000)})


def protection(folder: Path) -> None:
    with Sandbox(folder) as box:
        print(f"New workspaces while 200 others are being deleted, on {'kcp' if box.kcp else 'the stand-in'}.")
        print_columns(measure_protection(box))


def guards(folder: Path) -> None:
    with Sandbox(folder) as box:
        for title, columns in measure_guards(box):
            print(f"{title}, on {'kcp' if box.kcp else 'the stand-in'}.")
            print_columns(columns)


def print_columns(columns: Mapping[str, Mapping[str, float]]) -> None:
    names = next(iter(columns.values()))
    print_table(("", *columns), ((name, *(column[name] for column in columns.values())) for name in names))


PARTS: dict[str, Callable[[Path, argparse.Namespace], None]] = {
    "compare": lambda folder, flags: side_by_side(folder, flags.sizes, flags.plot),
    "front-proxy": lambda folder, _: front_proxy(folder),
    "scale": lambda folder, _: scale(folder),
    "shards": lambda folder, _: shards(folder),
    "archives": lambda folder, flags: archives(folder, flags.objects),
    "restores": lambda folder, flags: restores(folder, flags.objects, measure_restores),
    "large-restore": lambda folder, flags: restores(folder, 10 * flags.objects, measure_large_restore),
    "runs": lambda folder, flags: runs(folder, flags.tenants),
    "many-runs": lambda folder, _: print_columns({"backup --all of 10,000, on a fake": measure_many(folder, 10_000)}),
    "store": lambda folder, _: print_columns({"100,000 archives on a disk": measure_store(folder, 10_000, 10)}),
    "history": lambda folder, flags: history(folder, flags.deletions),
    "workspaces": lambda folder, _: workspaces(folder),
    "silent": lambda folder, _: print_columns({"2,000 silent connections": measure_silent_connections(folder)}),
    "protection": lambda folder, _: protection(folder),
    "guards": lambda folder, _: guards(folder),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000], help="for the comparison")
    parser.add_argument("--objects", type=int, default=10_000, help="for the archives")
    parser.add_argument("--tenants", type=int, default=300, help="for the runs")
    parser.add_argument("--deletions", type=int, default=10_000, help="for the history")
    parser.add_argument("--plot", type=Path, default=Path("build/performance.png"))
    flags = parser.parse_args()
    print(f"{os.cpu_count()} cores, shared by the clients, the gateway and the backend.", flush=True)
    for name in [flags.only] if flags.only else PARTS:
        with tempfile.TemporaryDirectory(prefix="vwgate-bench-") as folder:
            PARTS[name](Path(folder), flags)


if __name__ == "__main__":
    main()
