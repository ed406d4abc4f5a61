"""The whole job in a sandbox, with real kubectl and the example controllers. Each step is checked."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import click

from vwgate.errors import UserError
from vwgate.sandbox import Sandbox
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child

_EXAMPLES = Path(str(files("vwgate_examples").joinpath("types.yaml"))).parent
_WORKSPACES = {"alpha": "archive", "beta": "billing", "gamma": "tenant"}
_CONTROLLERS = {"root:archive": "user-1", "root:billing": "user-2"}
_SWEEP_SECONDS = 7  # by when kcp has emptied a deleted workspace that nothing holds


def run_demo(kcp: str | None) -> None:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="vwgate-demo-") as folder:
        sandbox = Sandbox(folder, kcp=kcp)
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
        self.create()
        self.delete()
        self.refuse()
        self.clean_up()

    def kubectl(self, user: str, path: str, *words: str) -> subprocess.CompletedProcess[str]:
        click.secho(f"{user} at {path}\n$ {shlex.join(['kubectl', *words])}", dim=True)
        kubeconfig = self.box.kubeconfig(user, self.box.gateway + path)
        command = [self.kubectl_path, f"--kubeconfig={kubeconfig}", f"--cache-dir={self.box.directory}/cache", *words]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=_EXAMPLES)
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
            *(
                "/usr/bin/env",
                search_path,
                f"KUBECACHEDIR={box.directory}/cache",
                sys.executable,
                "-m",
                "vwgate",
                "run",
            ),
            *(f"--kubeconfig={box.kubeconfig('user-2')}", "root:billing", "--", "/bin/sh", _EXAMPLES / "close-bill.sh"),
        )
        box.children["billing"] = Child("billing", command, box.directory, cwd=box.directory)
        for name in _WORKSPACES:
            _check(f"root:{name} is gone", lambda: box.admin.workspace(name) is None, 60)  # noqa: B023
        bills = {path.name for path in (box.directory / "bills").iterdir()}
        _check("beta and gamma were billed", lambda: bills == {self.clusters["beta"], self.clusters["gamma"]}, 0)
