import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.kcp import run
from vwgate.sandbox.admin import wait_for

ROOT = Path(__file__).parents[2]


def survivors(folder):
    return [
        p.info for p in psutil.process_iter(["cmdline", "status"]) if str(folder) in " ".join(p.info["cmdline"] or ())
    ]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    ignored = shutil.ignore_patterns("__pycache__", "go-controller")
    for name in ("routing", "authz", "proxy", "vwgate", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    run(
        [
            "sh",
            "-c",
            "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm copy",
        ],
        cwd=folder,
    )
    return folder


def test_a_wheel_built_from_a_git_url_installs_and_the_demo_runs_from_there(source, tmp_path):
    run([sys.executable, "-m", "venv", tmp_path / "env"])
    pip, program = tmp_path / "env/bin/pip", tmp_path / "env/bin/vwgate"
    run([pip, "wheel", "--quiet", "--no-deps", f"--wheel-dir={tmp_path}", f"vwgate @ git+file://localhost{source}"])
    [wheel] = tmp_path.glob("*.whl")
    # Compiling every module of every dependency takes longer than all the rest. Python compiles those that are used.
    run([pip, "install", "--quiet", "--no-compile", f"--constraint={ROOT}/constraints.txt", f"{wheel}[sandbox]"])
    assert re.fullmatch(r"vwgate \d+\.\d+\.\d+\n", run([program, "--version"], cwd=tmp_path))
    assert "Every step held" in run([program, "demo"], cwd=tmp_path, env={"TMPDIR": tmp_path})
    assert survivors(tmp_path) == []


def test_the_sandbox_command_writes_its_facts_and_a_kill_leaves_nothing(tmp_path):
    command = [
        sys.executable,
        "-m",
        "vwgate",
        "sandbox",
        f"--dir={tmp_path}",
        "--",
        f"--audit-log-path={tmp_path}/audit",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sandbox:
        try:
            pasted = [sandbox.stdout.readline() for _ in range(5)][2:]
            assert "universal" in run(["sh", "-ec", "".join(pasted)], env={"KUBECACHEDIR": tmp_path / "cache"})
            facts = json.loads((tmp_path / "sandbox.json").read_text())
            assert (sorted(facts), sorted(facts["tokens"])) == (
                ["ca", "gateway", "shards", "tokens"],
                ["admin", "shard-admin", "user-1", "user-2"],
            )
            assert "workspacetypes" in (tmp_path / "audit").read_text()
            assert "is running" in run(command, code=1)
            assert len(survivors(tmp_path)) > 1, "the search for processes must find the sandbox's children"
        finally:
            sandbox.kill()
    assert wait_for(lambda: not survivors(tmp_path), "every child to end", 10)
