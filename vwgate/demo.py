"""The whole job in a sandbox, with real kubectl and the example controllers. Each step is checked."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

import click
import pyrage

from vwgate.errors import UserError
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child

_EXAMPLES = Path(str(files("vwgate_examples").joinpath("types.yaml"))).parent
_WORKSPACES = {"alpha": "archive", "beta": "billing", "gamma": "tenant"}
_CONTROLLERS = {"root:archive": "user-1", "root:billing": "user-2"}
_VWGATE = (sys.executable, "-m", "vwgate")
_CONFIGMAPS = "/api/v1/namespaces/default/configmaps"
_SWEEP_SECONDS = 7  # by when kcp has emptied a deleted workspace that nothing holds


def run_demo(kcp: str | None) -> None:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="vwgate-demo-") as folder:
        sandbox = Sandbox(folder, kcp=kcp, serve_flags=["--history"])
        _step(f"Start a gateway in front of {'kcp' if sandbox.kcp else 'the stand-in for kcp'}")
        with sandbox:
            _Demo(sandbox).play()
    click.secho(f"\nEvery step held, in {time.monotonic() - started:.0f} s.", fg="green")


def _step(text: str) -> None:
    click.secho(f"\n== {text}", bold=True)


def _check(claim: str, holds: Callable[[], object], timeout: float = 30) -> None:
    try:
        wait_for(holds, claim, timeout)
    except TimeoutError:
        raise UserError(f"this did not hold: {claim}") from None
    click.echo(f"{click.style('ok', fg='green')}: {claim}")


class _Demo:
    def __init__(self, sandbox: Sandbox) -> None:
        self.box = sandbox
        self.kubectl_path = find_binary("kubectl")
        self.clusters: dict[str, str] = {}

    def play(self) -> None:
        self.undelete()
        self.create()
        self.delete()
        self.refuse()
        self.clean_up()
        self.archive()
        self.history()

    def kubectl(self, user: str, path: str, *words: str) -> subprocess.CompletedProcess[str]:
        return self.show(user, path, "kubectl", [self.kubectl_path, f"--cache-dir={self.box.directory}/cache"], words)

    def vwgate(self, user: str, *words: str) -> subprocess.CompletedProcess[str]:
        return self.show(user, "/clusters/root", "vwgate", _VWGATE, words)

    def show(
        self, user: str, path: str, name: str, program: Sequence[str], words: Sequence[str]
    ) -> subprocess.CompletedProcess[str]:
        click.secho(f"{user} at {path}\n$ {shlex.join([name, *words])}", dim=True)
        env = os.environ | {"KUBECONFIG": str(self.box.kubeconfig(user, self.box.gateway + path))}
        done = subprocess.run(
            [*program, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=_EXAMPLES, env=env
        )
        click.echo(done.stdout, nl=False)
        return done

    def as_controller(self, terminator: str, workspace: str, *words: str) -> subprocess.CompletedProcess[str]:
        inside = f"/clusters/{self.clusters[workspace]}" if workspace else ""
        return self.kubectl(_CONTROLLERS[terminator], f"/services/terminatingworkspaces/{terminator}{inside}", *words)

    def sees(self, terminator: str, *names: str) -> None:
        def listed() -> set[str]:
            url = f"{self.box.virtual_url(terminator)}/apis/core.kcp.io/v1alpha1/logicalclusters"
            return {
                item["metadata"]["annotations"]["kcp.io/cluster"] for item in client.get(url).json().get("items", ())
            }

        wanted = {self.clusters[name] for name in names}
        with self.box.client(_CONTROLLERS[terminator]) as client:
            _check(f"{terminator} sees only {' and '.join(names)}", lambda: listed() == wanted)
        shown = self.as_controller(terminator, "", "get", "logicalclusters").stdout
        _check("kubectl shows the same", lambda: {c for c in self.clusters.values() if c in shown} == wanted, 0)

    def undelete(self) -> None:
        admin, ledger = self.box.admin, ("get", "configmap", "ledger", "-o=custom-columns=UID:.metadata.uid,DATA:.data")
        _step("Create root:acme, of a type with vwgate/retain-for: 7d, and put a ledger and a child workspace in it")
        applied = self.kubectl("admin", "/clusters/root", "apply", "-f", "recycle-bin.yaml")
        _check("the type and the grants exist", lambda: applied.returncode == 0, 0)
        acme = admin.create_workspace("acme", "customer")
        shop = admin.create_workspace("shop", parent=acme)
        document = {"metadata": {"name": "ledger"}, "data": {"balance": "42"}}
        admin.create(acme, _CONFIGMAPS, document)
        before = self.kubectl("admin", "/clusters/root:acme", *ledger)
        _check("the ledger can be read", lambda: before.returncode == 0, 0)

        _step(f"Delete root:acme by mistake. kcp alone would empty it within {_SWEEP_SECONDS} s")
        mistake = self.kubectl("user-1", "/clusters/root", "delete", "workspace", "acme", "--wait=false")
        _check("the gateway says that it is retained", lambda: "root:acme is retained until" in mistake.stdout, 0)
        time.sleep(_SWEEP_SECONDS)
        _check("it is frozen", lambda: admin.client.get(f"/clusters/{acme}/api/v1/namespaces").status_code == 403)

        _step("Take the deletion back")
        undeleted = self.vwgate("user-1", "undelete", "root:acme", "--reason=deleted by mistake", "--yes")
        _check("the undelete is accepted", lambda: undeleted.returncode == 0, 0)
        _check("it has thawed", lambda: admin.client.get(f"/clusters/{acme}/api/v1/namespaces").is_success)
        after = self.kubectl("admin", "/clusters/root:acme", *ledger)
        _check("the ledger has the same UID and data", lambda: after.stdout == before.stdout, 0)
        child = admin.workspace("shop", parent=acme)
        _check("root:acme:shop has the same cluster", lambda: child and child["spec"]["cluster"] == shop, 0)

    def create(self) -> None:
        _step("Create two types with a terminator, a third that extends both, and a workspace of each")
        applied = self.kubectl("admin", "/clusters/root", "apply", "-f", "types.yaml", "-f", "rbac.yaml")
        _check("the types and the controllers' grants exist", lambda: applied.returncode == 0, 0)
        for name, type_name in _WORKSPACES.items():
            self.clusters[name] = self.box.admin.create_workspace(name, type_name)
            click.echo(f"root:{name} is of type {type_name}, in cluster {self.clusters[name]}")
        for kind, field in (("configmaps", "data"), ("secrets", "stringData")):
            document = {"metadata": {"name": "ledger"}, field: {"balance": "42"}}
            self.box.admin.create(self.clusters["gamma"], f"/api/v1/namespaces/default/{kind}", document)
        click.echo("root:gamma has a ConfigMap and a Secret, both named ledger")

    def delete(self) -> None:
        _step("Delete all three. Each terminator sees only the workspaces that wait for it now")
        self.kubectl("admin", "/clusters/root", "delete", "workspaces", *_WORKSPACES, "--wait=false")
        deleted = time.monotonic()
        self.sees("root:archive", "alpha", "gamma")
        self.sees("root:billing", "beta")

        _step(f"kcp sweeps a deleted workspace within {_SWEEP_SECONDS} s, but root:archive holds gamma's content")
        time.sleep(max(0, deleted + _SWEEP_SECONDS - time.monotonic()))
        kept = self.as_controller("root:archive", "gamma", "get", "configmaps,secrets", "ledger")
        _check("the tenant's data is still there", lambda: kept.returncode == 0, 0)

    def refuse(self) -> None:
        _step("A controller may remove its own terminator, and nothing else")
        patch = ("patch", "logicalcluster", "cluster", "--subresource=status", "--type=merge")
        refused = self.as_controller("root:archive", "gamma", *patch, "-p", '{"status":{"terminators":[]}}')
        _check("removing root:billing too is refused", lambda: 'only removing the "root:archive"' in refused.stdout, 0)

    def clean_up(self) -> None:
        box = self.box
        _step("Run examples/archive.py. It saves the content and releases, and then it is root:billing's turn")
        inside = ("/usr/bin/env", f"KUBECONFIG={box.kubeconfig('user-1')}", sys.executable, _EXAMPLES / "archive.py")
        box.children["archive"] = Child("archive", inside, box.directory, cwd=box.directory)
        self.sees("root:billing", "beta", "gamma")
        saved = box.directory / "archive" / self.clusters["gamma"] / "default"
        for kind, value in (("configmaps", "42"), ("secrets", "NDI=")):
            path = saved / kind / "ledger"
            data = json.loads(path.read_text())["data"] if path.exists() else None
            _check(f"{path.relative_to(box.directory)} has the data", lambda: data == {"balance": value}, 0)  # noqa: B023

        _step("Run examples/close-bill.sh as root:billing, with vwgate run")
        search_path = f"PATH={Path(self.kubectl_path).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        command = (
            *("/usr/bin/env", search_path, f"KUBECACHEDIR={box.directory}/cache", *_VWGATE, "run"),
            *(f"--kubeconfig={box.kubeconfig('user-2')}", "root:billing", "--", "/bin/sh", _EXAMPLES / "close-bill.sh"),
        )
        box.children["billing"] = Child("billing", command, box.directory, cwd=box.directory)
        for name in _WORKSPACES:
            _check(f"root:{name} is gone", lambda: box.admin.workspace(name) is None, 60)  # noqa: B023
        bills = {path.name for path in (box.directory / "bills").iterdir()}
        _check("beta and gamma were billed", lambda: bills == {self.clusters["beta"], self.clusters["gamma"]}, 0)

    def archive(self) -> None:
        box = self.box
        _step("Run vwgate archive, the ready-made terminator, and delete a tenant that has a child")
        self.kubectl("admin", "/clusters/root", "apply", "-f", "archiver.yaml")
        box.admin.grant("user-1", "root:archived")
        shop = self.clusters["shop"] = box.admin.create_workspace("shop", "archived")
        team = box.admin.create_workspace("team", parent=shop)
        for cluster in (shop, team):
            box.admin.create(cluster, _CONFIGMAPS, {"metadata": {"name": "ledger"}, "data": {"of": cluster}})
        identity, key, store = pyrage.x25519.Identity.generate(), box.directory / "key.txt", box.directory / "store"
        key.write_text(f"{identity}\n")
        words = ("archive", "root:archived", f"--to={store}", f"--recipient={identity.to_public()}")
        click.secho(f"user-1\n$ {shlex.join(['vwgate', *words])} &", dim=True)
        command = (*_VWGATE, *words, f"--kubeconfig={box.kubeconfig('user-1')}")
        box.children["archiver"] = Child("archiver", command, box.directory)
        self.kubectl("admin", "/clusters/root", "delete", "workspace", "shop", "--wait=false")
        _check("root:shop and its child are gone", lambda: box.admin.workspace("shop") is None, 120)

        _step("Restore both from their encrypted archives")
        self.archive_command("archives", "list", str(store))
        url = str(next((store / shop).glob("*.age")))
        self.archive_command("restore", url, "--into=root:shop", f"--identity={key}", "--recursive")
        for path, cluster in (("root:shop", shop), ("root:shop:team", team)):
            data = box.admin.client.get(f"/clusters/{path}{_CONFIGMAPS}/ledger").json().get("data")
            _check(f"{path} has its ledger again", lambda: data == {"of": cluster}, 0)  # noqa: B023

    def history(self) -> None:
        _step("Ask who deleted root:shop, who released it, and where its archive is")
        shown = self.vwgate("admin", "history", "root:shop").stdout
        steps = {words[1]: words[2:] for line in shown.splitlines() if len(words := line.split()) > 1}
        file = next((self.box.directory / "store" / self.clusters["shop"]).glob("*.age"))
        archive = f"{file.resolve()} sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
        _check("admin deleted it", lambda: "admin" in steps.get("delete", ()), 0)
        _check("user-1 released it", lambda: steps.get("release", [])[:2] == ["root:archived", "user-1"], 0)
        _check("the release has the archive's path and SHA-256", lambda: archive in shown, 0)

    def archive_command(self, *words: str) -> None:
        click.secho(f"admin\n$ {shlex.join(['vwgate', *words])}", dim=True)
        variables = os.environ | {"KUBECONFIG": str(self.box.gateway_kubeconfig)}
        done = subprocess.run([*_VWGATE, *words], env=variables)
        _check("it succeeded", lambda: done.returncode == 0, 0)
