"""What the tests of guards set up."""

import base64
from pathlib import Path

import yaml

from tests.support.kcp import RBAC, ok, unique
from vwgate.sandbox.standin.bootstrap import binding

DEPLOY = Path(__file__).parents[2] / "deploy"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
IF_USED, APPROVAL = ({"vwgate/guard": value} for value in ("if-used", "approval"))
ACCESS = {"nonResourceURLs": ["/"], "verbs": ["access"]}


def crd(plural, scope="Cluster", **metadata):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {"name": f"{plural}.example.com", **metadata},
        "spec": {
            "group": "example.com",
            "scope": scope,
            "names": {"plural": plural, "kind": plural[:-1].capitalize()},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def owned_by(*owners):
    return [
        {key: o[key] for key in ("apiVersion", "kind")} | {key: o["metadata"][key] for key in ("name", "uid")}
        for o in owners
    ]


def grant(client, user, *rules):
    name = unique()
    ok(client.post(f"{RBAC}/clusterroles", json={"metadata": {"name": name}, "rules": [*rules, ACCESS]}))
    ok(client.post(f"{RBAC}/clusterrolebindings", json=binding({"name": name}, "User", [user], name)))
    return name


def may(*verbs, on, group=""):
    return {"apiGroups": [group], "resources": [on], "verbs": verbs}


def install_webhook(box, client, replica, secret="", resources=None):
    manifest = yaml.safe_load((DEPLOY / "guards-webhook.yaml").read_text())
    for webhook in manifest["webhooks"]:
        webhook["clientConfig"] = {
            "url": f"{replica.url}/vwgate/admission/{secret}".rstrip("/"),
            "caBundle": base64.b64encode(box.ca.read_bytes()).decode(),
        }
        webhook["rules"][0] |= {"resources": resources} if resources else {}
    ok(client.post(WEBHOOKS, json=manifest))
