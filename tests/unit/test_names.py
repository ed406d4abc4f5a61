"""A name in the source stands for one thing, so a reader who knows it can find it."""

import ast
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = [path for package in ("routing", "authz", "proxy", "vwgate") for path in (ROOT / package).rglob("*.py")]


def twins(named):
    """The names that are the same but for an ending, each with its files."""
    by_stem = defaultdict(list)
    for name, path in named:
        by_stem[re.sub(r"(?:ing|ed|es|s|e)?$", "", name.lstrip("_").lower(), count=1)].append(
            f"{path.relative_to(ROOT)}:{name}"
        )
    return [sorted(places) for places in by_stem.values() if len(places) > 1]


def test_near_twins_are_found():
    assert (
        len(twins([(name, ROOT) for name in ("relay", "relayed", "Proof", "_Proof", "cache", "caching", "shard")])) == 3
    )


def test_no_two_files_share_a_name():
    """A file in cli has the name of its command, and so has the file that does the command's work."""
    named = (path for path in SOURCE if not path.stem.startswith("__") and path.parent != ROOT / "vwgate" / "cli")
    assert twins((path.stem, path) for path in named) == []


def test_no_two_classes_share_a_name():
    nodes = ((node, path) for path in SOURCE for node in ast.walk(ast.parse(path.read_text())))
    assert twins((node.name, path) for node, path in nodes if isinstance(node, ast.ClassDef)) == []
