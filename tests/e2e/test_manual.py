"""The commands in the docs, as they stand."""

import re
from pathlib import Path

import pytest

from tests.support.kcp import run

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("tutorial", ["root:acme left with a balance of 42", "1 passed"]),
        ("runbook", ["terminator root:forgotten", "finalizer example.com/bucket", "root:stuck released"]),
        (
            "guards",
            ["guard approval refuses", "refused, as it should be", "the books are closed", 'namespace "books" deleted'],
        ),
    ],
)
def test_page(box, tmp_path, page, printed):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text()))
    env = {"KUBECONFIG": box.gateway_kubeconfig, "KUBECACHEDIR": tmp_path / "cache", "TMPDIR": tmp_path}
    output = run(["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, env=env)
    assert [text for text in printed if text not in output] == []
