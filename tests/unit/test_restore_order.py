"""The order in which `restore --all` creates workspaces."""

import json

import pytest

from vwgate.archive.runs.restore_order import needs_of, ranks
from vwgate.archive.store.run_catalog import RunEntry


def entry(path, type_name="root:universal"):
    parent, _, name = path.rpartition(":")
    return RunEntry(path=path, cluster=name, parent=parent.rpartition(":")[2], type=type_name if parent else "")


def workspace_type(home, extends=(), providers=()):
    bases = [dict(zip(("path", "name"), base.rsplit(":", 1), strict=True)) for base in extends]
    spec = {"extend": {"with": bases}, "defaultAPIBindings": [{"path": path, "export": "x"} for path in providers]}
    return needs_of(json.dumps({"spec": spec}).encode(), home)


@pytest.mark.parametrize(
    ("type_name", "types"),
    [
        pytest.param("root:z:deep:t", {}, id="its-type-is-in-a-cousin"),
        pytest.param("deep:t", {}, id="named-by-its-cluster"),
        pytest.param("root:t", {("root", "t"): workspace_type("root", ["root:z:deep:u"])}, id="a-type-that-it-extends"),
        pytest.param(
            "root:t",
            {
                ("root", "t"): workspace_type("root", [":u"]),
                ("root", "u"): workspace_type("root", ["root:t"], ["root:z:deep"]),
            },
            id="the-export-of-a-base-in-a-circle-of-types",
        ),
    ],
)
def test_a_workspace_comes_after_what_its_type_needs(type_name, types):
    entries = [entry("root"), entry("root:a", type_name), entry("root:a:b"), entry("root:z"), entry("root:z:deep")]
    assert ranks(entries, types) == {"root": 0, "z": 1, "deep": 2, "a": 3, "b": 4}


def test_in_a_circle_the_parent_comes_first():
    entries = [entry("root"), entry("root:a", "root:t"), entry("root:a:apis"), entry("root:c", "root:lost:t")]
    types = {("root", "t"): workspace_type("root", providers=["root:a:apis"])}
    assert ranks(entries, types) == {"root": 0, "c": 1, "a": 2, "apis": 3}
