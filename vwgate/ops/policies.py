"""The admission policies for `root`. They are written in policies.yaml, whose comments users get to see."""

from importlib.resources import files
from typing import Any

import yaml

from proxy.api import kcp
from routing.targets import join_path

_PLURALS = {
    "ValidatingAdmissionPolicy": "validatingadmissionpolicies",
    "ValidatingAdmissionPolicyBinding": "validatingadmissionpolicybindings",
}


def manifest() -> str:
    return files("vwgate.ops").joinpath("policies.yaml").read_text(encoding="utf-8")


def documents() -> list[dict[str, Any]]:
    """Each policy, followed by its binding."""
    return list(yaml.safe_load_all(manifest()))


def path_of(document: dict[str, Any]) -> str:
    plural = _PLURALS[document["kind"]]
    return join_path(
        "clusters", kcp.ROOT, "apis", *document["apiVersion"].split("/"), plural, document["metadata"]["name"]
    )


def is_within(shipped: object, installed: object) -> bool:
    """Whether the two differ only by fields that the server has added, which are its defaults."""
    if isinstance(shipped, dict) and isinstance(installed, dict):
        return all(is_within(value, installed.get(key)) for key, value in shipped.items())
    if isinstance(shipped, list) and isinstance(installed, list):
        return len(shipped) == len(installed) and all(map(is_within, shipped, installed))
    return shipped == installed
