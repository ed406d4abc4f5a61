import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.reference import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_flag_reference_is_true():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "python -m tests.support.reference > docs/flags.md"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", target.read_text())
        ]
    assert [path for path in re.findall(r"`(\w+/[\w/]+\.py)`", text) if not (ROOT / path).exists()] == []


def test_help_imports_nothing_slow():
    script = "import sys, vwgate.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "asyncio", "kubernetes_asyncio", "rich", "yaml"} & set(loaded)


def test_the_readmes_table_has_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Docs\n")[2]
    assert set(re.findall(r"\(docs/([^)]+)\)", table)) == {page.name for page in PAGES[1:]}
