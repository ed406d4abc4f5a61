"""Renders the Helm chart, and lays out a rendered pod's volumes as the kubelet would."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from vwgate.sandbox.binaries import find_binary

CHART = Path(__file__).parents[2] / "deploy/chart"


class RefusedError(Exception):
    """What Helm printed."""


def render(values=None, *flags, chart=CHART):
    """The objects of the release vwgate in the namespace kcp, by keys such as Deployment/vwgate."""
    helm = find_binary("helm", "kubernetes-helm")
    done = subprocess.run(
        [helm, "template", "vwgate", chart, "--namespace=kcp", "--values=-", *flags],
        input=json.dumps({"image": {"repository": "vwgate"}} | (values or {})),
        capture_output=True,
        text=True,
    )
    if done.returncode or done.stderr:
        raise RefusedError(done.stderr)
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in yaml.safe_load_all(done.stdout) if each}


def pod_of(deployment):
    """Of a Deployment or a CronJob."""
    return deployment["spec"].get("jobTemplate", deployment)["spec"]["template"]["spec"]


def volume_files(volume, secrets):
    """The files of one volume. `secrets` maps each Secret's name to its keys and their content."""
    if "secret" in volume:
        sources = [{"name": volume["secret"]["secretName"]} | volume["secret"]]
    else:
        sources = [source["secret"] for source in volume.get("projected", {}).get("sources", ())]
    files = {}
    for source in sources:
        data = secrets[source["name"]]
        items = source.get("items") or [{"key": key, "path": key} for key in data]
        files |= {
            item["path"]: data[item["key"]] for item in items if item["key"] in data or not source.get("optional")
        }
    return files


def mount(deployment, secrets, root):
    """Writes the container's volumes below `root`, and returns its arguments with /etc/vwgate moved there."""
    pod = pod_of(deployment)
    [container] = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for each in container["volumeMounts"]:
        folder = root / each["mountPath"].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in volume_files(volumes[each["name"]], secrets).items():
            (folder / name).write_bytes(content)
    return [argument.replace("/etc/vwgate/", f"{root}/etc/vwgate/") for argument in container["args"]]


def dashboard_queries():
    """The queries of each panel by its title, as Grafana sends them for the job vwgate in any namespace."""
    variables = {"namespace": ".*", "job": "vwgate", "__range": "10m", "__rate_interval": "5m"}
    return {
        panel["title"]: [
            re.sub(r"\$(\w+)", lambda found: variables[found[1]], each["expr"]) for each in panel["targets"]
        ]
        for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]
        if panel["type"] != "row"
    }
