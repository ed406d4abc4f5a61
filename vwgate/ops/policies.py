"""The admission policies for `root`. They are written in policies.yaml, whose comments users get to see."""

from importlib.resources import files
from typing import Any

import yaml


def manifest() -> str:
    return files("vwgate.ops").joinpath("policies.yaml").read_text(encoding="utf-8")


def documents() -> list[dict[str, Any]]:
    """Each policy, followed by its binding."""
    return list(yaml.safe_load_all(manifest()))
