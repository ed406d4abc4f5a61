"""The quick start's way from `kcp start` to a working terminator, as it stands but for the ports."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.archives import members
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.processes import Child, free_port

pytestmark = pytest.mark.real_kcp

ROOT = Path(__file__).parents[2]
STEPS = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/install/quick-start.md").read_text())
PUBLISH = "--shard-virtual-workspace-url https://127.0.0.1:8443"


def follow(script, folder, kcp_flags=""):
    """What the script printed. The servers that it leaves running end with it."""
    kcp, work, programs = shutil.which(os.environ["VWGATE_KCP"]), folder / "work", folder / "bin"
    work.mkdir()
    programs.mkdir()
    etcd = f"--embedded-etcd-client-port={free_port()} --embedded-etcd-peer-port={free_port()}"
    (programs / "kcp").write_text(f'#!/bin/sh\nexec {shlex.quote(kcp)} "$@" {etcd} {kcp_flags}\n')
    (programs / "kcp").chmod(0o700)
    ports = {"6443": str(free_port()), "8443": str(free_port())}
    script = re.sub("|".join(ports), lambda found: ports[found[0]], script)
    path = [programs, Path(sys.executable).parent, Path(find_binary("kubectl")).parent, os.environ["PATH"]]
    env = (f"PATH={os.pathsep.join(map(str, path))}", f"KUBECACHEDIR={folder}/cache", "no_proxy=127.0.0.1")
    shell = Child("shell", ["env", *env, "bash", "-euo", "pipefail", "-c", script], folder, cwd=work)
    try:
        assert shell.process.wait(560) == 0, shell.log.read_text()
    finally:
        shell.stop()
    assert "Traceback" not in (work / "vwgate.log").read_text()
    return shell.log.read_text()


@pytest.mark.parametrize("publishes", [True, False], ids=["as-written", "without-publishing-the-gateway"])
def test_the_terminator_finds_the_content_and_releases(tmp_path, publishes):
    script = "".join(STEPS)
    assert PUBLISH in script
    script = script + "vwgate doctor" if publishes else script.replace(PUBLISH, "")
    afterwards = """
        kubectl get apiexportendpointslice tenancy.kcp.io -o jsonpath='{.status.endpoints[*].url}' > ../url
        grep -q :8443/ ../url && echo through the gateway || echo at kcp
        kill %2 && wait %2
    """
    printed = follow(script + afterwards, tmp_path)
    assert re.search(r"(?m)^books +Active ", printed)
    assert "validatingadmissionpolicybinding.admissionregistration.k8s.io/vwgate-workspaces created" in printed
    assert "/services/apiexport/" in (tmp_path / "url").read_text()
    assert ("through the gateway" if publishes else "at kcp") in printed


def test_cached_resources_work_with_the_flags_in_the_docs(tmp_path):
    [flags] = re.findall(r"(?m)^--shard-client-cert-file.*", (ROOT / "docs/install/front-proxy.md").read_text())
    certificates, start = STEPS[:2]
    shard = "issue shard -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:false -subj /O=system:masters/CN=shard\n"
    provide = f"""
        retry() {{ for _ in $(seq 60); do "$@" && return; sleep 1; done; false; }}
        retry kubectl apply -f {shlex.quote(str(Path(__file__).with_name("cached-resource.yaml")))}
        kubectl wait workspace/shop --timeout=2m --for=jsonpath='{{.status.phase}}'=Ready
        shop() {{ kubectl --server https://127.0.0.1:6443/clusters/root:shop "$@"; }}
        shop create -f - <<< '
            apiVersion: apis.kcp.io/v1alpha2
            kind: APIBinding
            metadata: {{name: sizes}}
            spec: {{reference: {{export: {{path: root, name: sizes}}}}}}'
        retry shop get sizes.example.com small -o name
        vwgate backup root:shop --to archives --plaintext
        kill %2 && wait %2
        shop get sizes.example.com small || echo it needs the gateway
        vwgate backup --all --context shard-base --to archives --plaintext
        vwgate backup root:shop --context shard-base --to archives --plaintext
    """
    printed = follow(certificates + shard + start + provide, tmp_path, f"--feature-gates=CacheAPIs=true {flags}")
    assert re.search(r"(?m)^size.example.com/small$", printed)
    assert "it needs the gateway" in printed
    archives = [*(tmp_path / "work/archives").glob("*/*.tar.zst")]
    with_sizes = {file.parent.name for file in archives if "objects/sizes.example.com/small.json" in members(file)}
    assert (len(archives), with_sizes) == (4, {"root"})
