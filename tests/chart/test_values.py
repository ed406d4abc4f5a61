"""What the chart makes of its values, and which it refuses."""

import json
import shutil

import pytest
import yaml

from tests.support.chart import CHART, RefusedError, pod_of, render, volume_files

RELEASED = yaml.safe_load((CHART.parents[1] / "tests/unit/released.yaml").read_text())["chart values"]
ARCHIVER = {"enabled": True, "terminator": "root:a", "to": "s3://a", "kubeconfigSecret": "a", "recipients": ["age1a"]}
MOUNT = {"extraVolumeMounts": [{"name": "disk", "mountPath": "/data/"}]}
DISK = MOUNT | {"extraVolumes": [{"name": "disk", "persistentVolumeClaim": {"claimName": "a"}}]}
CERT_MANAGERS = {"tls.crt": b"the CA", "tls.key": b"its key", "ca.crt": b"the root"}


def archiver(**changes):
    return {"archiver": ARCHIVER | changes}


def backup(**changes):
    return {"backup": {"enabled": True, "to": "s3://a", "recipients": ["age1a"]} | changes}


def volumes(values):
    return {volume["name"]: volume for volume in pod_of(render(values)["Deployment/vwgate"])["volumes"]}


@pytest.mark.parametrize(("value", "volume"), [("clientCA", "client-ca"), ("frontProxyCA", "front-proxy-ca")])
@pytest.mark.parametrize(
    ("name", "key", "secret", "trusted"),
    [
        pytest.param("ca", "", CERT_MANAGERS, b"the CA", id="cert-manager"),
        pytest.param("ca", "", {"ca.crt": b"the CA"}, b"the CA", id="only-ca.crt"),
        pytest.param("ca", "", {"tls.crt": b"the CA"}, b"the CA", id="only-tls.crt"),
        pytest.param("ca", "ca.crt", CERT_MANAGERS, b"the root", id="a-named-key"),
        pytest.param("vwgate-tls", "", CERT_MANAGERS, b"the root", id="the-serving-certificates-secret"),
    ],
)
def test_the_ca_is_the_one_that_kcp_reads_and_its_key_stays_out(value, volume, name, key, secret, trusted):
    files = volume_files(volumes({f"{value}Secret": name, f"{value}Key": key})[volume], {name: secret})
    assert files["ca.crt"] == trusted
    assert b"its key" not in files.values()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"frontProxyCASecert": "a"}, "frontProxyCASecert"),
        ({"monitoring": {"enable": True}}, "enable"),
        ({"monitoring": {"enabled": "false"}}, "monitoring.enabled"),
        ({"resources": {"limit": {"memory": "2Gi"}}}, "limit"),
        ({"paused": "false"}, "paused"),
        ({"history": {"enabled": "false"}}, "history.enabled"),
        ({"history": {"ttl": "1y"}}, "history.ttl"),
        ({"history": {"ttl": 0}}, "history.ttl"),
        ({"history": {"enabled": True}, "extraArgs": [1, "--no-holds"]}, "either history.enabled or --no-holds"),
        ({"history": {"enabled": True}, "extraArgs": ["--webhook-only"]}, "either history.enabled or --webhook-only"),
        ({"webhookSecret": "a", "extraArgs": ["--no-guards"]}, "either webhookSecret or --no-guards"),
        ({"replicas": "two"}, "replicas"),
        ({"tlsSecret": "kcp/vwgate-tls"}, "tlsSecret"),
        ({"extraArgs": "--no-guards"}, "extraArgs"),
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"networkPolicy": {"from": [{"podSelector": {"app": "a"}}]}}, "podSelector"),
        ({"certificate": {"enabled": True}}, "set certificate.issuerRef.name"),
        ({"monitoring": {"enabled": True}}, "needs a credential"),
        ({"monitoring": {"enabled": True, "tokenSecret": "a", "clientCertSecret": "b"}}, "set either"),
        ({"monitoring": {"enabled": True, "clientCertSecret": "a"}}, "set clientCASecret"),
        (backup(to=""), "set backup.to"),
        (backup(recipients=[]), "set either backup.recipients"),
        (backup(to="/tmp/archives"), "lost with the pod: mount a persistent volume there with backup.extraVolumes"),
        (backup(types=["tenant"]), "types"),
        (backup(prune={"keepDayly": 7}), "keepDayly"),
        (backup(prune={"keepDeleted": "1y"}), "keepDeleted"),
        (archiver(terminator=""), "set archiver.terminator"),
        (archiver(kubeconfigSecret=""), "set archiver.kubeconfigSecret"),
        (archiver(to=""), "set archiver.to"),
        (archiver(recipients=[]), "set either"),
        (archiver(plaintext=True), "set either"),
        (archiver(recipients=["ssh-ed25519 AAAA"]), "recipients"),
        (archiver(to="/tmp/archives"), "lost with the pod"),
        (archiver(to="file:///tmp/archives", **DISK), "lost with the pod"),
        (archiver(to="/data/../tmp", **DISK), "lost with the pod"),
        (archiver(to="/database", **DISK), "lost with the pod"),
        (archiver(to="/data", extraVolumes=[{"name": "disk", "emptyDir": {}}], **MOUNT), "lost with the pod"),
        (archiver(to="/data", extraVolumes=[{"name": "disk"}], **MOUNT), "lost with the pod"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_is_refused_by_its_name(values, message):
    with pytest.raises(RefusedError, match=message):
        render(values)


@pytest.mark.parametrize("to", ["/data", "/data/kcp/", "file:///data/kcp", "gs://archives"])
def test_a_store_that_outlives_the_pod_is_accepted(to):
    [container] = pod_of(render(archiver(to=to, **DISK))["Deployment/vwgate-archiver"])["containers"]
    assert f"--to={to}" in container["args"]


def test_runs_do_not_overlap_and_prune_only_by_a_rule():
    cron = render(backup())["CronJob/vwgate-backup"]
    assert (cron["spec"]["concurrencyPolicy"], cron["spec"]["schedule"]) == ("Forbid", "0 2 * * *")
    assert [container["name"] for container in pod_of(cron)["containers"]] == ["backup"]
    values = backup(types=["root:a"], prune={"keepDaily": 7, "keepLast": "0", "keepDeleted": "365d"})
    cron = render(values | {"kubeconfigContext": "base"})["CronJob/vwgate-backup"]
    connection = "--kubeconfig=/etc/vwgate/kubeconfig/kubeconfig --context=base"
    assert [" ".join(container["args"]) for container in pod_of(cron)["containers"]] == [
        f"backup --all --to=s3://a {connection} --recipient=age1a --type=root:a",
        f"archives prune s3://a --yes {connection} --keep-daily=7 --keep-deleted=365d",
    ]


@pytest.mark.parametrize("paused", [True, False])
def test_replicas_can_start_paused(paused):
    [container] = pod_of(render({"paused": paused})["Deployment/vwgate"])["containers"]
    assert ("--paused" in container["args"]) is paused


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        pytest.param({"extraArgs": ["--no-holds", "--no-guards"]}, [], id="off-by-default"),
        pytest.param({"history": {"ttl": "30d"}}, [], id="only-a-ttl"),
        pytest.param({"history": {"enabled": True}}, ["--history", "--history-ttl=400d"], id="on"),
        pytest.param({"history": {"enabled": True, "ttl": "0s"}}, ["--history", "--history-ttl=0s"], id="for-ever"),
    ],
)
def test_the_history_is_kept_only_if_it_is_enabled(values, flags):
    [container] = pod_of(render(values)["Deployment/vwgate"])["containers"]
    assert [flag for flag in container["args"] if flag.startswith("--history")] == flags


def test_released_values_are_accepted_as_people_pass_them():
    flags = (
        "--set=image.repository=a,image.tag=20260101,frontProxyNames=one,clientCASecret=null,resources.limits=null",
        "--set=resources.requests.cpu=1,extraArgs={--max-requests-inflight,10},global.a=b,image.pullSecrets[0].name=a",
        "--set=frontProxyCASecret=a",
        "--set-string=replicas=3,service.port=8443",
    )
    deployment = render(RELEASED, *flags)["Deployment/vwgate"]
    [container] = pod_of(deployment)["containers"]
    assert (deployment["spec"]["replicas"], container["image"]) == (3, "a:20260101")
    assert container["args"][-3:] == ["--requestheader-allowed-names=one", "--max-requests-inflight", "10"]


def test_an_upgrade_that_reuses_the_released_values_needs_no_newer_default(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(json.dumps(RELEASED))
    assert render(chart=chart) == render()
    resources = {"limits": {"memory": "1Gi"}, "requests": {"cpu": "100m", "memory": "256Mi"}}
    more = {
        **archiver(resources=resources),
        **backup(resources=resources),
        "frontProxyCASecret": "a",
        "history": {"enabled": True},
        "certificate": {"enabled": True, "issuerRef": {"name": "a"}},
        "monitoring": {"enabled": True, "tokenSecret": "a", "dashboard": {"enabled": True}},
        "networkPolicy": {"enabled": True},
    }
    assert render(more, chart=chart) == render(more)


def test_the_schema_has_exactly_the_values_that_are_listed():
    def differences(schema, values):
        yield from schema["properties"].keys() ^ values.keys()
        for name, value in values.items():
            if value and "properties" in schema["properties"].get(name, ()):
                yield from differences(schema["properties"][name], value)

    schema, values = (yaml.safe_load((CHART / name).read_text()) for name in ("values.schema.json", "values.yaml"))
    assert set(differences(schema, values)) == {"global", "enabled"}


def test_text_stays_text():
    text = 'a: "b" #c\n{{ d }}, [e]'
    values = {"extraArgs": [text], "podAnnotations": {"a": text}, "kubeconfigContext": text}
    template = render(values)["Deployment/vwgate"]["spec"]["template"]
    assert template["metadata"]["annotations"] == {"a": text}
    assert [arg for arg in template["spec"]["containers"][0]["args"] if "#c" in arg] == [
        f"--context={text}",
        text,
    ]
