import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support.kcp import APPLY, ok, run, unique
from vwgate.cli import main
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child

ROOT = Path(__file__).parents[2]
PINNED = ("--quiet", f"--constraint={ROOT}/constraints.txt")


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


def test_a_wheel_and_a_git_url_install_and_the_demo_runs_from_there(source, tmp_path):
    run([sys.executable, "-m", "venv", tmp_path / "env"])
    pip, program = tmp_path / "env/bin/pip", tmp_path / "env/bin/vwgate"
    run([pip, "install", "--no-compile", *PINNED, f"vwgate[sandbox] @ git+file://localhost{source}"])
    assert re.fullmatch(r"vwgate \d+\.\d+\.\d+\n", run([program, "--version"], cwd=tmp_path))
    run([pip, "wheel", "--quiet", "--no-deps", f"--wheel-dir={tmp_path}", f"git+file://{source}"])
    run([pip, "install", "--quiet", "--force-reinstall", "--no-deps", *tmp_path.glob("*.whl")])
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


def test_the_dockerfile_is_clean_and_its_install_steps_work(source, tmp_path):
    run(["hadolint", ROOT / "Dockerfile"])
    steps = (ROOT / "Dockerfile").read_text().replace("\\\n", "").replace("/opt/vwgate", f"{tmp_path}/env")
    (tmp_path / "src").mkdir()
    for *names, target in (line.split() for line in re.findall(r"(?m)^COPY ([^-].*)", steps)):
        run(["cp", "-r", *names, tmp_path / "src" / target], cwd=source)
    run(["sh", "-ec", *re.findall(r"(?m)^RUN (.*)", steps)], cwd=tmp_path / "src", env={"PIP_NO_COMPILE": "off"})
    run([tmp_path / "env/bin/python", "-c", "import vwgate.gateway, vwgate.kit.controller"], cwd=tmp_path)
    assert "sandbox" in run([tmp_path / "env/bin/vwgate", "demo"], cwd=tmp_path, code=1)


def test_the_chart_is_valid_restricted_and_passes_only_real_flags(box, kubernetes):
    settings = "image.repository=vwgate,clientCASecret=a,frontProxyCASecret=b,shardKubeconfigSecrets.beta=c"
    rendered = run(
        [find_binary("helm", "kubernetes-helm"), "template", "vwgate", ROOT / "deploy/chart", "--set", settings]
    )
    documents = {document["kind"]: document for document in yaml.safe_load_all(rendered)}
    assert documents.keys() == {"Deployment", "Service", "PodDisruptionBudget"}
    client, namespace = box.client("shard-admin", kubernetes), unique()
    ok(
        client.post(
            "/api/v1/namespaces",
            json={"metadata": {"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}},
        )
    )
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "vwgate"},
        "spec": documents["Deployment"]["spec"]["template"]["spec"],
    }
    for document in (*documents.values(), pod):
        api = "api" if document["apiVersion"] == "v1" else "apis"
        path = f"/{api}/{document['apiVersion']}/namespaces/{namespace}/{document['kind'].lower()}s/vwgate"
        ok(client.patch(f"{path}?dryRun=All&fieldManager=test&fieldValidation=Strict", json=document, headers=APPLY))
    [container] = pod["spec"]["containers"]
    flags = {flag for option in main.commands["serve"].params for flag in option.opts}
    assert {argument.partition("=")[0] for argument in container["args"][1:]} <= flags
    mounted = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert set(re.findall(r"(/etc/vwgate/[^/]+)/", " ".join(container["args"]))) == mounted - {"/tmp"}


def test_a_real_prometheus_scrapes_the_gateway_and_alerts_on_a_stuck_deletion(box, shard, new_type, tmp_path):
    shard.terminating(terminator := new_type())
    impatient = (ROOT / "deploy/alerts.yaml").read_text().replace("> 1800", "> 1").replace("for: 5m", "for: 0s")
    (tmp_path / "alerts.yaml").write_text(impatient)
    scrape = {
        "job_name": "vwgate",
        "scheme": "https",
        "tls_config": {"ca_file": str(box.ca)},
        "authorization": {"credentials": box.tokens["shard-admin"]},
        "static_configs": [{"targets": [box.gateway.removeprefix("https://")]}],
    }
    pace = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": pace, "rule_files": ["alerts.yaml"], "scrape_configs": [scrape]})
    )
    address = f"127.0.0.1:{free_port()}"
    command = (find_binary("prometheus", "prometheus"), f"--web.listen-address={address}")
    prometheus = Child("prometheus", command, tmp_path, cwd=tmp_path)

    def firing():
        alerts = (
            httpx.get(f"http://{address}/api/v1/alerts", trust_env=False).raise_for_status().json()["data"]["alerts"]
        )
        return [
            alert["labels"]
            for alert in alerts
            if alert["state"] == "firing" and alert["labels"].get("name") == terminator
        ]

    try:
        await_child(prometheus, firing)
        assert firing() == [{"alertname": "WorkspaceDeletionStuck", "name": terminator, "severity": "warning"}]
    finally:
        prometheus.stop()
