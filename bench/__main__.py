"""`make bench`: prints the tables of docs/performance.md, and draws its plot."""

import argparse
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import matplotlib.pyplot as plt

from bench import scaling
from bench.comparing import Row, compare
from bench.loading import Load
from vwgate.sandbox import Sandbox


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    cells = [[number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    cells.insert(1, ["---"] * len(cells[0]))
    print("\n".join(f"| {' | '.join(row)} |" for row in cells), end="\n\n", flush=True)


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1 if value >= 2 else 2}f}"


def side_by_side(folder: Path, sizes: list[int], plot: Path) -> None:
    with Sandbox(folder) as box:
        baseline = "kcp's own virtual workspace" if box.kcp else "the stand-in's API server, asked directly"
        print(
            f"The baseline is {baseline}."
            + " Set VWGATE_KCP to compare with kcp; the targets are for that." * (not box.kcp)
        )
        results = compare(box, sizes)
    table(
        ("Work", "Clusters", "Gateway", "Baseline", "Ratio", "Target"),
        (
            (
                row.work,
                f"{size:,}",
                f"{number(row.gateway)} {row.unit}",
                f"{number(row.baseline)} {row.unit}",
                row.ratio,
                f"{row.target:g}" + ", missed" * (row.ratio < row.target and bool(box.kcp)),
            )
            for rows in zip(*results.values(), strict=True)
            for size, row in zip(results, rows, strict=True)
        ),
    )
    draw(results, baseline, plot)


def draw(results: Mapping[int, list[Row]], baseline: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
    height = 0.8 / len(results)
    for offset, (size, rows) in enumerate(results.items()):
        places = [n + offset * height for n in range(len(rows))]
        axes.barh(places, [row.ratio for row in rows], height, label=f"{size:,} clusters")
        for place, row in zip(places, rows, strict=True):  # past the target's mark too
            axes.text(max(row.ratio, row.target) * 1.05, place, number(row.ratio), va="center", fontsize=8)
    middles = [n + 0.4 - height / 2 for n in range(len(rows))]
    axes.scatter([row.target for row in rows], middles, marker="|", s=500, color="black", label="target", zorder=3)
    axes.set_yticks(middles, [row.work for row in rows])
    axes.set(xscale="log", xlabel=f"times as fast as {baseline}", xlim=(0.5, None))
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend(loc="lower right", markerscale=0.5)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def scale(folder: Path) -> None:
    columns = {}
    with Sandbox(folder, kcp="") as box:
        load = Load(box)
        for size in (1_000, 10_000):
            load.grow(size)
            columns[f"{size:,} clusters"] = (
                scaling.basics(box, load) | scaling.proof(box) | scaling.under_strain(box, load)
            )
        by_name(columns)
        by_name({"At 10,000 clusters": scaling.once(box)})


def shards(folder: Path) -> None:
    columns = {}
    for count in (1, 3):
        with Sandbox(folder, kcp="", shards=count) as box:
            load = Load(box)
            load.grow(1_000)
            columns[f"1,000 clusters on {count}"] = scaling.basics(box, load)
    by_name(columns)


def by_name(columns: Mapping[str, Mapping[str, float]]) -> None:
    names = next(iter(columns.values()))
    table(("", *columns), ((name, *(column[name] for column in columns.values())) for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=["compare", "scale", "shards"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 3_000], help="for the comparison")
    parser.add_argument("--plot", type=Path, default=Path("build/performance.png"))
    flags = parser.parse_args()
    print(f"{os.cpu_count()} cores, shared by the clients, the gateway and the backend.", flush=True)
    with tempfile.TemporaryDirectory(prefix="vwgate-bench-") as folder:
        if flags.only in (None, "compare"):
            side_by_side(Path(folder), flags.sizes, flags.plot)
        if flags.only in (None, "scale"):
            scale(Path(folder))
        if flags.only in (None, "shards"):
            shards(Path(folder))


if __name__ == "__main__":
    main()
