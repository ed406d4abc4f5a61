"""`vwgate archives list` on a large store. Only manifests are read, so each archive is one byte."""

import json
import statistics
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from bench.archives import measure
from vwgate.archive import layout

_TURNS = 5


def fill(store: Path, workspaces: int, each: int) -> None:
    (store / layout.PATHS_FOLDER).mkdir(parents=True)
    for number in range(workspaces):
        cluster, path = f"{number:016}", f"root:tenant-{number}"
        (store / cluster).mkdir()
        (store / layout.path_file(cluster, path)).touch()
        for day in range(each):
            at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
            manifest = layout.Manifest(
                version=layout.FORMAT_VERSION,
                cluster=cluster,
                path=path,
                type="root:universal",
                parent="root",
                revision="1",
                series=str(day),
                started_at=at,
                finished_at=at,
                deleted_at=None,
                objects=0,
                confirmed=True,
                encrypted=True,
                size=1,
                sha256="0" * 64,
                tar_size=1,
            )
            file = store / cluster / layout.archive_name(at, f"{day:016}", encrypted=True)
            file.write_bytes(b"x")
            Path(f"{file}{layout.MANIFEST_SUFFIX}").write_bytes(msgspec.json.encode(manifest))


def measure_store(folder: Path, workspaces: int, each: int) -> dict[str, float]:
    def listing(store: Path, *flags: str) -> list[str]:
        return [sys.executable, "-m", "vwgate", "archives", "list", str(store), "-o", "json", *flags]

    fill(large := folder / "large-store", workspaces, each)
    fill(small := folder / "small-store", 1, each)
    one = ("--workspace", "root:tenant-0")
    if len(json.loads(subprocess.check_output(listing(large, *one)))["items"]) != each:
        raise RuntimeError("the workspace's archives were not found")
    turns = [[measure(listing(store, *one), folder).seconds for store in (large, small)] for _ in range(_TURNS)]
    among_many, alone = map(statistics.median, zip(*turns, strict=True))
    everything = measure(listing(large), folder).seconds
    return {
        "archives list --workspace, s": among_many,
        "The same in a store of only that workspace, s": alone,
        "archives list of everything, s": everything,
        "Times as fast as listing everything": everything / among_many,
    }
