import ast
import re
import subprocess
import sys
from pathlib import Path

import click
import msgspec
import pytest
import yaml

from proxy.reports.status_row import Row
from routing.lifecycle import INITIALIZING, TERMINATING
from tests.support.reference import commands, reference
from vwgate.cli import main

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SOURCE = [
    path
    for folder in ("authz", "bench", "deploy", "examples", "proxy", "routing", "vwgate")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".py", ".yaml", ".json", ".tpl", ".go", ".sh")
]


def resolves(target, anchor):
    if not (anchor and target.exists()):
        return target.exists()
    prose = re.sub(r"(?ms)^```.*?^```", "", target.read_text())
    return anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", prose)]


def test_the_flag_reference_is_true():
    page = "docs/reference/flags.md"
    assert (ROOT / page).read_text() == reference(), f"python -m tests.support.reference > {page}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text)
    assert [(path, anchor) for path, anchor in links if not resolves(page.parent / (path or page.name), anchor)] == []
    assert [path for path in re.findall(r"`(\w+/[\w/]+\.py)`", text) if not (ROOT / path).exists()] == []


def test_the_pages_that_messages_and_comments_name_exist():
    named = {link for path in SOURCE for link in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text())}
    assert named
    assert [(path, anchor) for path, anchor in named if not resolves(ROOT / path, anchor)] == []


def test_help_imports_nothing_slow():
    script = "import sys, vwgate.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "asyncio", "kubernetes_asyncio", "rich", "yaml"} & set(loaded)


def test_the_index_has_every_page():
    listed = set(re.findall(r"\]\(([\w/-]+\.md)\)", (DOCS / "README.md").read_text()))
    assert listed == {str(page.relative_to(DOCS)) for page in PAGES if page.name != "README.md"}


def literals():
    """Each string in the product's code and in its admission policies."""
    yield from re.findall(r"'(vwgate/[\w-]+)'", (ROOT / "deploy/policies.yaml").read_text())
    for path in SOURCE:
        if path.suffix == ".py" and not {"bench", "examples", "sandbox"} & set(path.relative_to(ROOT).parts):
            nodes = ast.walk(ast.parse(path.read_text()))
            yield from (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def tabled():
    """The names in the first column of the table of annotations, labels and verbs."""
    cells = re.findall(r"(?m)^\| (.*?) \|", (DOCS / "reference/annotations.md").read_text())
    return set(re.findall(r"`(.*?)`", " ".join(cells)))


def test_the_table_has_the_annotations_and_labels_of_the_source():
    texts = set(literals())
    written = {text for text in texts if re.fullmatch(r"vwgate/[a-z-]*[a-z]", text)}
    listed = {name for name in tabled() if name.startswith("vwgate/")}
    assert written - listed == set()
    # Some audit annotations are put together from the prefix and the name of what was done.
    assert {name for name in listed - written if name.removeprefix("vwgate/") not in texts} == set()


def test_the_table_has_the_verbs_of_the_source_and_of_the_roles():
    code = "".join(path.read_text() for path in SOURCE if path.suffix == ".py")
    asked = re.findall(r'(?:\bAction\(\s*|_VERB = )"([a-z-]+)"(?!, path=)', code)
    roles = yaml.safe_load_all((ROOT / "deploy/roles.yaml").read_text())
    granted = [verb for role in roles for rule in role["rules"] for verb in rule["verbs"]]
    kubernetes = {"get", "list", "watch", "create", "update", "patch", "delete", "deletecollection", "access"}
    verbs = {*asked, *granted, TERMINATING.verb, INITIALIZING.verb, "use"} - kubernetes
    assert verbs == {name for name in tabled() if "/" not in name}


def test_no_role_for_root_reaches_the_history():
    """Its ConfigMaps are in root, where the examples and the guides apply their roles."""
    manifests = [path.read_text() for path in (ROOT / "deploy/roles.yaml", *(ROOT / "examples").glob("*.yaml"))]
    manifests += [text for page in PAGES for text in re.findall(r"(?ms)-f - <<'END'\n(.*?)^END", page.read_text())]
    roles = [each for text in manifests for each in yaml.safe_load_all(text) if each["kind"] == "ClusterRole"]
    rules = [(role["metadata"]["name"], rule) for role in roles for rule in role["rules"]]
    assert {"vwgate-on-call", "approve-deletions", "tenant-acme"} < dict(rules).keys()
    unnamed = [(name, rule.get("resources", ())) for name, rule in rules if "resourceNames" not in rule]
    assert [name for name, resources in unnamed if {"*", "configmaps"} & {*resources}] == []


def test_the_architecture_places_every_package():
    placed = set(
        re.findall(r"`((?:vwgate|proxy|authz|routing)/(?:\w+/)*)`", (DOCS / "contribute/architecture.md").read_text())
    )
    packages = {f"{path.parent.relative_to(ROOT)}/" for path in SOURCE if path.name == "__init__.py"}
    assert placed == packages - {"bench/", "examples/"}


def test_the_reference_has_each_field_of_status():
    named = set(re.findall(r"`(\w+)`", (DOCS / "reference/output.md").read_text()))
    assert {field.encode_name for field in msgspec.structs.fields(Row)} - named == set()


def test_the_commands_and_flags_in_the_examples_exist():
    flags = {
        name: {flag for option in command.params for flag in option.opts}
        for name, command in commands(main)
        if not isinstance(command, click.Group)
    }
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = "".join(re.findall(r"(?ms)^```(?:sh|console)\n(.*?)^```", text))
    examples = re.findall(r"(?m)^(?:\$ )?vwgate ((?:archives |legal-hold )?[\w-]+)(.*?)(?: -- | \| | # |$)", lines)
    used = {(name, flag) for name, rest in examples for flag in re.findall(r" (--\w[\w-]*)", rest)}
    assert ("undelete", "--since") in used
    assert {name for name, _ in examples} - flags.keys() == set()
    assert {(name, flag) for name, flag in used if flag not in flags[name]} == set()
