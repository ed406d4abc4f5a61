"""The rendered objects, as a real API server with the real CRDs takes them."""

import re

import pytest
import yaml

from tests.support.chart import CHART, pod_of, render
from tests.support.kcp import run
from vwgate.cli import main

GUIDES = CHART.parents[1] / "docs/install"
SCHEDULING = {
    "nodeSelector": {"pool": "kcp"},
    "tolerations": [{"key": "kcp", "operator": "Exists"}],
    "affinity": {
        "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "a", "labelSelector": {}}]}
    },
    "priorityClassName": "system-cluster-critical",
}
EXTRAS = {
    "extraEnv": [{"name": "A", "value": "b"}],
    "extraVolumes": [{"name": "extra", "configMap": {"name": "extra"}}],
    "extraVolumeMounts": [{"name": "extra", "mountPath": "/etc/extra"}],
}
EVERYTHING = {
    **SCHEDULING,
    **EXTRAS,
    "image": {"repository": "vwgate", "pullPolicy": "Always", "pullSecrets": [{"name": "registry"}]},
    "kubeconfigContext": "shard-base",
    "clientCASecret": "clients",
    "clientCAKey": "bundle.pem",
    "frontProxyCASecret": "proxies",
    "webhookSecret": "webhook",
    "history": {"enabled": True, "ttl": "3650d"},
    "shardKubeconfigSecrets": {"beta": "beta"},
    "podLabels": {"team": 1, "app.kubernetes.io/name": "other"},
    "podAnnotations": {"a": "b"},
    "service": {"type": "NodePort", "annotations": {"a": "b"}},
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
    "certificate": {
        "enabled": True,
        "issuerRef": {"name": "servers", "kind": "ClusterIssuer"},
        "dnsNames": ["vwgate.example.com"],
        "ipAddresses": ["192.0.2.1"],
        "duration": "2160h",
        "renewBefore": "360h",
    },
    "monitoring": {"enabled": True, "tokenSecret": "token", "labels": {"release": "a"}, "dashboard": {"enabled": True}},
    "networkPolicy": {
        "enabled": True,
        "from": [{"namespaceSelector": {"matchLabels": {"a": "b"}}}],
        "egress": [{"ports": [{"port": 53, "protocol": "UDP"}]}, {"to": [{"podSelector": {}}]}],
    },
    "archiver": {
        **EXTRAS,
        "enabled": True,
        "terminator": "root:archived",
        "to": "s3://archives/kcp",
        "plaintext": True,
        "kubeconfigSecret": "archiver",
        "envSecret": "store",
        "serviceAccountName": "archiver",
        "extraArgs": ["--timeout=1h"],
    },
    "backup": {
        **EXTRAS,
        "enabled": True,
        "timeZone": "Europe/Paris",
        "to": "s3://archives/kcp",
        "recipients": ["age1a", "age1b"],
        "types": ["root:tenant"],
        "prune": {"keepLast": 1, "keepDaily": 7, "keepWeekly": 5, "keepMonthly": 12, "keepDeleted": "365d"}
        | {"kubeconfigSecret": "pruner"},
        "envSecret": "store",
        "serviceAccountName": "backup",
    },
}


@pytest.fixture(scope="module")
def objects():
    return render(EVERYTHING)


def dry_run(cluster, documents, code=0):
    command = ("create", "--namespace=kcp", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-")
    env = {"KUBECONFIG": cluster, "KUBECACHEDIR": cluster.parent / "cache"}
    return run(["kubectl", *command], input=yaml.safe_dump_all(documents), env=env, code=code)


def check(cluster, objects):
    """The objects are valid, their pods are restricted, and each container has real flags and the files they name."""
    deployments = [each for each in objects if each["kind"] in ("Deployment", "CronJob")]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": each["metadata"], "spec": pod_of(each)} for each in deployments
    ]
    assert dry_run(cluster, [*objects, *pods]).count("created") == len(objects) + len(pods)
    for container in (each for pod in pods for each in pod["spec"]["containers"]):
        command, arguments = main, [*container["args"]]
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        flags = {flag for option in command.params for flag in option.opts}
        assert {argument.partition("=")[0] for argument in arguments if argument.startswith("-")} <= flags
        mounted = {mount["mountPath"] for mount in container["volumeMounts"]}
        assert set(re.findall(r"(/etc/vwgate/[^/]+)/", " ".join(arguments))) <= mounted


def selected(selector, objects):
    templates = {key: each["spec"]["template"] for key, each in objects.items() if each["kind"] == "Deployment"}
    templates["backup"] = objects["CronJob/vwgate-backup"]["spec"]["jobTemplate"]["spec"]["template"]
    return [key for key, template in templates.items() if selector.items() <= template["metadata"]["labels"].items()]


def test_by_default_the_chart_needs_no_crd(cluster):
    objects = render()
    assert objects.keys() == {"Deployment/vwgate", "Service/vwgate", "PodDisruptionBudget/vwgate"}
    check(cluster, [*objects.values()])


def test_every_object_is_valid(cluster, objects):
    assert len(objects) == 10
    check(cluster, [*objects.values()])


@pytest.mark.parametrize("kind", ["Certificate", "ServiceMonitor", "PrometheusRule"])
def test_the_server_would_notice_a_wrong_field(cluster, objects, kind):
    wrong = objects[f"{kind}/vwgate"] | {"spec": objects[f"{kind}/vwgate"]["spec"] | {"typo": 1}}
    assert 'unknown field "spec.typo"' in dry_run(cluster, [wrong], code=1)


@pytest.mark.parametrize("guide", ["kcp-operator.md", "kcp-chart.md"])
def test_the_values_and_certificates_in_a_guide_are_valid(cluster, guide):
    pages = (GUIDES / guide).read_text() + (GUIDES / "chart.md").read_text()
    blocks = re.findall(r"(?ms)^```yaml\n# ([\w.-]+)\n(.*?)^```", pages)
    values = {}
    for text in (text for name, text in blocks if name == "vwgate-values.yaml"):
        values |= yaml.safe_load(text)
    documents = [each for _, text in blocks for each in yaml.safe_load_all(text)]
    own = [each for each in documents if each.get("kind") in ("Certificate", "Secret")]
    objects = render(values)
    assert "ServiceMonitor/vwgate" in objects
    check(cluster, [*objects.values(), *own])


@pytest.mark.parametrize("guide", ["kcp-operator.md", "kcp-chart.md"])
def test_a_guide_has_the_shipped_mapping(guide):
    mapping = re.search(r"(?ms)^  additionalPathMappings:\n(.*?)^```", (GUIDES / guide).read_text())[1]
    shipped = yaml.safe_load((CHART.parent / "front-proxy-mapping.yaml").read_text())
    assert yaml.safe_load(mapping) == [entry for entry in shipped if entry["path"] != "/shards/"]


def test_nothing_that_is_meant_for_the_gateway_selects_another_pod(objects):
    selectors = [
        objects["Service/vwgate"]["spec"]["selector"],
        objects["Deployment/vwgate"]["spec"]["selector"]["matchLabels"],
        objects["PodDisruptionBudget/vwgate"]["spec"]["selector"]["matchLabels"],
        objects["NetworkPolicy/vwgate"]["spec"]["podSelector"]["matchLabels"],
        pod_of(objects["Deployment/vwgate"])["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"],
    ]
    assert [selected(selector, objects) for selector in selectors] == [["Deployment/vwgate"]] * len(selectors)


@pytest.mark.parametrize("name", ["Deployment/vwgate", "Deployment/vwgate-archiver", "CronJob/vwgate-backup"])
def test_scheduling_and_extras_reach_the_pod(objects, name):
    pod = pod_of(objects[name])
    container = pod["containers"][-1]
    assert {key: pod[key] for key in SCHEDULING} == SCHEDULING
    assert [container["env"], pod["volumes"][-1:], container["volumeMounts"][-1:]] == [*EXTRAS.values()]


def test_prometheus_finds_the_service_and_can_verify_it(objects):
    monitor, service, certificate = (objects[f"{kind}/vwgate"] for kind in ("ServiceMonitor", "Service", "Certificate"))
    [endpoint] = monitor["spec"]["endpoints"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert [endpoint["port"]] == [port["name"] for port in service["spec"]["ports"]]
    assert {endpoint["tlsConfig"]["serverName"], "vwgate.example.com"} < set(certificate["spec"]["dnsNames"])
    assert endpoint["tlsConfig"]["ca"]["secret"] == {"name": certificate["spec"]["secretName"], "key": "ca.crt"}
    assert endpoint["authorization"] == {"credentials": {"name": "token", "key": "token"}}
    assert monitor["metadata"]["labels"]["release"] == objects["PrometheusRule/vwgate"]["metadata"]["labels"]["release"]


def test_a_network_policy_without_peers_admits_only_its_namespace(objects):
    default = render({"networkPolicy": {"enabled": True}})["NetworkPolicy/vwgate"]["spec"]
    assert (default["policyTypes"], default["ingress"][0]["from"]) == (["Ingress"], [{"podSelector": {}}])
    given, values = objects["NetworkPolicy/vwgate"]["spec"], EVERYTHING["networkPolicy"]
    assert given["policyTypes"] == ["Ingress", "Egress"]
    assert (given["ingress"][0]["from"], given["egress"]) == (values["from"], values["egress"])
