"""The commands in the docs, as they stand."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.kcp import TENANCY, ok, refusal, run
from tests.support.tenancy import Tenancy, eventually, metric
from vwgate.sandbox import Sandbox
from vwgate.sandbox.binaries import find_binary

ROOT = Path(__file__).parents[2]


def steps(page):
    return "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text()))


def follow(box, folder, script, kubeconfig=None):
    for name in ("examples", "deploy"):
        (folder / name).symlink_to(ROOT / name)
    env = {"KUBECONFIG": kubeconfig or box.gateway_kubeconfig, "KUBECACHEDIR": folder / "cache", "TMPDIR": folder}
    return run(["bash", "-euo", "pipefail", "-c", script], cwd=folder, env=env)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("guides/terminator", ["root:acme left with a balance of 42", "1 passed"]),
        (
            "guides/restore",
            ["+  bread: '300'", "exit status 1", "1 created", "1 overwritten", "Restored root:bakery-copy"],
        ),
        ("operate/runbook", ["terminator root:forgotten", "finalizer example.com/bucket", "root:stuck released"]),
        (
            "guides/guards",
            ["guard approval refuses", "refused, as it should be", "the books are closed", 'namespace "books" deleted'],
        ),
    ],
)
def test_page(box, tmp_path, page, printed):
    output = follow(box, tmp_path, steps(page))
    assert [text for text in printed if text not in output] == []


def test_the_tenant_type_retains_then_archives_then_bills(box, tmp_path):
    # Other tests share the sandbox, and expect user-1 to have no rights over workspaces.
    prepare = f"""
        PATH={shlex.quote(str(Path(find_binary("age-keygen", "age")).parent))}:$PATH
        trap 'kill $(jobs -p) || true; kubectl delete clusterrolebinding tenant-acme' EXIT
    """
    output = follow(box, tmp_path, prepare + steps("guides/tenant-type"))
    assert "root:acme undeleted" in output
    assert "root:acme was open from 2" in output
    [bill], [manifest] = (tmp_path / "bills").iterdir(), (tmp_path / "archives").glob("*/*.json")
    assert manifest.parent.name == bill.name
    assert manifest.stat().st_mtime <= bill.stat().st_mtime


def test_kubectl_prints_what_the_readme_shows(box, tenancy, tmp_path):
    def shape(text):
        """Without the ages, which differ from run to run."""
        return [re.sub(r"\d\w*[sm]$", "", line).split() for line in text.splitlines()]

    holder = tenancy.holder()
    tenancy.create(holder).await_protection()
    held = tenancy.create(holder).fill()
    held.await_protection()
    held.delete()
    held.await_turn(holder)
    readme = (ROOT / "README.md").read_text().replace("https://vwgate.example.com", box.gateway)
    readme = readme.replace("root:cleanup", holder).replace("root:acme", f"root:{held.name}")
    session = re.search(r"(?ms)^```console\n(.*?)^```", readme.replace("32prtzk6mxul2peh", held.cluster))[1]
    script = "\n".join(re.findall(r"(?m)^\$ (.*)", session))
    printed = run(["bash", "-euc", script], env={"KUBECONFIG": box.kubeconfig("user-1"), "KUBECACHEDIR": tmp_path})
    held.release(holder)
    assert shape(printed) == shape(re.sub(r"(?m)^\$ .*\n", "", session))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A sandbox with the history and the webhook, installed as the manual says."""
    folder = tmp_path_factory.mktemp("webhook")
    secret, register = steps("install/webhook").split("gateway=https://vwgate.kcp.svc")
    run(["bash", "-euc", secret], cwd=folder)
    with Sandbox(folder, serve_flags=["--history", f"--webhook-secret-file={folder}/webhook-secret"]) as box:
        report = follow(box, folder, f"gateway={box.gateway}{register}", box.admin_kubeconfig)
        assert re.findall(r"(?m)^(\w+) +history ", report) == ["ok"]
        with box.client("shard-admin", box.shards[0]) as direct, box.client("shard-admin") as gateway:

            def is_called():
                ok(direct.delete(f"/clusters/root{TENANCY}/workspacetypes/universal?dryRun=All"))
                return metric(gateway, "vwgate_requests_total", route="admission", code="200")

            eventually(is_called, "the webhook")
        yield box
    assert "Traceback" not in box.children["gateway"].log.read_text()


def test_the_history_has_the_user_of_a_delete_at_kcp_and_the_archive(recording, tmp_path):
    script = "trap 'kill $(jobs -p) || true' EXIT\n" + steps("guides/history")
    output = follow(recording, tmp_path, script, recording.admin_kubeconfig)
    [archive] = (tmp_path / "archives").glob("*/*.tar.zst")
    assert re.search(r"(?m)^\S+ +delete +<none> +admin ", output)
    assert re.search(rf"(?m)^\S+ +release +root:archived +admin +archive {archive} sha256:", output)
    assert re.search(rf"(?m)^{archive.parent.name}\.\S+ +1 ", output)


def test_the_webhook_hears_the_control_plane_and_never_stops_it(recording):
    tenancy, groups = Tenancy(recording), ("system:masters", "system:kcp:logical-cluster-admin")
    controller = [("Impersonate-User", "a-controller"), *(("Impersonate-Group", group) for group in groups)]
    heard, unheard = workspaces = [tenancy.create(), tenancy.create()]
    eventually(lambda: all(workspace.record for workspace in workspaces), "the records")
    with recording.client("shard-admin", recording.shards[0]) as direct, recording.client("shard-admin") as gateway:

        def users():
            items = ok(gateway.get("/vwgate/v1/history", params={"workspace": heard.cluster}))["items"]
            return [step.get("by") for item in items for step in item["steps"] if step["step"] == "delete"]

        ok(direct.delete(heard.url, headers=controller))
        eventually(lambda: users() == ["a-controller"], "the user")
        with tenancy.gateway_stopped():
            assert "failed calling webhook" in refusal(direct.delete(unheard.url), 500)
            ok(direct.delete(unheard.url, headers=controller))
