"""The chart's gateway and archiver behind the front-proxy of a sharded kcp whose CAs share one root.

The shards publish their own addresses, and the front-proxy has the shipped mapping.
"""

import base64
import json
import re
import sys
from pathlib import Path

import httpx
import pyrage
import pytest
import yaml

from tests.support.archives import READ_ALL, archives_in, members
from tests.support.chart import mount, render
from tests.support.kcp import CONFIGMAPS, LC, RBAC, WHOAMI, at, ok, refusal, run, unique, vwgate
from tests.support.pki import Issued
from tests.support.replicas import Replica
from tests.support.shards import on
from tests.support.tenancy import SECRETS, UNIVERSAL, Tenancy, eventually, metric
from vwgate.sandbox import Sandbox
from vwgate.sandbox.processes import Child
from vwgate.sandbox.sharded_kcp import ShardedKcp

pytestmark = pytest.mark.real_kcp

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCS = DEPLOY.with_name("docs")
ROOT_CA = Issued("root-ca", is_ca=True)
SERVERS, CLIENTS, PROXIES = map(ROOT_CA.authority, ("server-ca", "client-ca", "requestheader-client-ca"))
VALUES = {
    "clientCASecret": "client-ca",
    "frontProxyCASecret": "requestheader-client-ca",
    "extraArgs": ["--authentication-drop-groups=system:masters,system:kcp:logical-cluster-admin"],
}
HISTORY = {"history": {"enabled": True}, "webhookSecret": "vwgate-webhook"}
WEBHOOK_SECRET = b"0123456789abcdef" * 4 + b"\n"
AS_ADMIN = {"X-Remote-User": "admin", "X-Remote-Group": "system:kcp:admin"}
APIS = "/apis/apis.kcp.io/v1alpha1"


def kubeconfig(server, issued):
    """As in both guides, it trusts the CA of the serving certificates, and not the root above that."""
    files = (SERVERS.secret["tls.crt"], issued.secret["tls.crt"], issued.secret["tls.key"])
    ca, certificate, key = (base64.b64encode(data).decode() for data in files)
    document = {
        "current-context": "own",
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "clusters": [{"name": "own", "cluster": {"server": server, "certificate-authority-data": ca}}],
        "users": [{"name": "own", "user": {"client-certificate-data": certificate, "client-key-data": key}}],
    }
    return yaml.safe_dump(document).encode()


class CertManagerKcp(ShardedKcp):
    def write_files(self):
        super().write_files()
        path = self._config / "mapping.yaml"
        [to_shards] = [entry for entry in yaml.safe_load(path.read_text()) if entry["path"] == "/clusters/"]
        shipped = yaml.safe_load((DEPLOY / "front-proxy-mapping.yaml").read_text())
        ours = [to_shards | {"path": entry["path"], "backend": self._gateway} for entry in shipped]
        path.write_text(yaml.safe_dump([to_shards, *ours]))

    def shard_flags(self, name):
        return [flag for flag in super().shard_flags(name) if not flag.startswith("--shard-virtual-workspace-url")]

    def _authority(self, name):
        authority = {"client-ca": CLIENTS, "requestheader-ca": PROXIES}[name]
        (self._config / f"{name}.crt").write_bytes(authority.secret["tls.crt"])
        return authority

    def _issue(self, authority, user, group):
        secret = authority.issue(user, group).secret
        for ending in ("crt", "key"):
            (self._config / f"{user}.{ending}").write_bytes(secret[f"tls.{ending}"])


class ChartInstallation(Sandbox):
    def __init__(self, directory):
        super().__init__(directory, shards=2)
        shards = dict(zip(self.shard_names, self.shards, strict=True))
        self._sharded = CertManagerKcp(self.kcp, self.directory, shards, self.gateway)
        self.front_proxy, self.values = self._sharded.front_proxy, VALUES | HISTORY

    def _prepare(self):
        super()._prepare()
        SERVERS.issue("kcp").mount(self.directory)

    def serve_command(self, port=None):
        secrets = {
            "vwgate-kubeconfig": {"kubeconfig": kubeconfig(self.shards[0], CLIENTS.issue("vwgate", "system:masters"))},
            "vwgate-tls": SERVERS.issue("vwgate").secret,
            "vwgate-webhook": {"secret": WEBHOOK_SECRET},
            "client-ca": CLIENTS.secret,
            "requestheader-client-ca": PROXIES.secret,
        }
        arguments = mount(render(self.values)["Deployment/vwgate"], secrets, self.directory / unique("pod"))
        loopback = ("--bind-address=127.0.0.1", f"--secure-port={port or self._ports[0]}")
        return [sys.executable, "-m", "vwgate", *arguments, *loopback]

    def certificate_client(self, issued, server):
        tls = issued.client_context(self.directory / unique("client"), self.ca)
        return httpx.Client(base_url=server, verify=tls, timeout=60, trust_env=False)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with ChartInstallation(tmp_path_factory.mktemp("installation")) as box:
        box.admin.client.base_url = box.front_proxy
        yield box
    log = box.children["gateway"].log.read_text()
    assert "Traceback" not in log
    assert "-ca-file" not in log, "a warning about the CAs"


@pytest.fixture(scope="module")
def tenancy(box):
    return Tenancy(box)


def commands(page):
    return re.findall(r"(?m)^\$ (.*)", page)


def shell(script, kubeconfig, folder):
    env = {"KUBECONFIG": kubeconfig, "KUBECACHEDIR": kubeconfig.with_name("cache")}
    return run(["bash", "-euo", "pipefail", "-c", script], env=env, cwd=folder)


def whoami(client, headers):
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    return client.post(f"/clusters/root{WHOAMI}", json=review, headers=headers)


@pytest.mark.parametrize("server", ["front_proxy", "gateway"])
def test_the_archiver_with_a_client_certificate_archives_and_releases(box, tenancy, tmp_path, server):
    holder = tenancy.holder(terminatorPermissions=READ_ALL)
    box.admin.grant("archiver", holder)
    workspaces = [tenancy.held(holder, **on(shard)) for shard in box.shard_names]
    identity, store = pyrage.x25519.Identity.generate(), tmp_path / "etc/vwgate/archives"
    archiver = {
        "enabled": True,
        "terminator": holder,
        "to": "/etc/vwgate/archives/kcp",
        "recipients": [str(identity.to_public())],
        "kubeconfigSecret": "archiver",
        "extraVolumes": [{"name": "archives", "persistentVolumeClaim": {"claimName": "archives"}}],
        "extraVolumeMounts": [{"name": "archives", "mountPath": "/etc/vwgate/archives"}],
    }
    secrets = {"archiver": {"kubeconfig": kubeconfig(getattr(box, server), CLIENTS.issue("archiver"))}}
    arguments = mount(render(VALUES | {"archiver": archiver})["Deployment/vwgate-archiver"], secrets, tmp_path)
    child = Child("archiver", [sys.executable, "-m", "vwgate", *arguments], tmp_path)
    try:
        eventually(lambda: child.require_running() or all(one.swept for one in workspaces), "the releases")
    finally:
        child.stop()
    assert len(archives_in(store / "kcp")) == len(workspaces)
    for workspace in workspaces:
        workspace.await_gone()
        [archive] = store.glob(f"kcp/{workspace.cluster}/*.age")
        ledgers = [
            data for name, data in members(archive, identity).items() if "configmaps" in name and "ledger" in name
        ]
        assert [workspace.cluster.encode() in ledger for ledger in ledgers] == [True]


def test_undelete_through_the_front_proxy(box, tenancy, tmp_path):
    for role in yaml.safe_load_all((DEPLOY / "roles.yaml").read_text()):
        ok(box.admin.client.put(f"/clusters/root{RBAC}/clusterroles/{role['metadata']['name']}", json=role))
    binding = {
        "metadata": {"name": "support"},
        "roleRef": {"kind": "ClusterRole", "name": "vwgate-undelete"},
        "subjects": [{"kind": "Group", "name": "support"}],
    }
    box.admin.create("root", f"{RBAC}/clusterrolebindings", binding)
    retaining = tenancy.new_type(UNIVERSAL, annotations={"vwgate/retain-for": "1h"})
    workspace = tenancy.protected(retaining, **on("shard-1"))
    workspace.delete()
    eventually(lambda: workspace.condition == ("True", "Retained"), "the retention")
    for group in ("support", "tenants"):
        (tmp_path / group).write_bytes(kubeconfig(f"{box.front_proxy}/clusters/root", CLIENTS.issue("pat", group)))

    undelete = ("undelete", f"root:{workspace.name}", "--yes")
    assert "pat" in vwgate(tmp_path / "tenants", *undelete, code=1)
    assert f"root:{workspace.name} undeleted" in vwgate(tmp_path / "support", *undelete)
    ledger = f"/clusters/root:{workspace.name}{CONFIGMAPS}/ledger"
    eventually(lambda: box.admin.client.get(ledger).is_success, "the owner to get in again")
    workspace.assert_intact()


def test_the_guides_controller_runs_as_a_service_account_with_its_type_outside_root(box, tenancy, tmp_path):
    page = (DOCS / "guides/service-account.md").read_text().replace("/etc/cleanup", str(tmp_path))
    (tmp_path / "cleanup.yaml").write_text(re.search(r"(?ms)^# cleanup.yaml\n(.*?)^```", page)[1])
    apply, *prepare, start = commands(page)
    platform = box.admin.create_workspace("platform", **on("shard-1"))
    eventually(lambda: box.admin.client.get(f"/clusters/root:platform{CONFIGMAPS}").is_success, "the front-proxy")
    admin = box.kubeconfig("admin", f"{box.front_proxy}/clusters/root:platform")
    shell(apply, admin, tmp_path)
    eventually(lambda: "data" in ok(box.admin.client.get(f"/clusters/{platform}{SECRETS}/cleanup-token")), "the token")
    shell("\n".join(prepare), admin, tmp_path)

    workspaces = [tenancy.protected(f"{platform}:cleanup", **on(shard)) for shard in box.shard_names]
    for workspace in workspaces:
        workspace.delete()
        workspace.await_turn(f"{platform}:cleanup", box.admin.client)
    printed = shell(start.replace(" -- ", " --once -- "), tmp_path / "none", tmp_path)
    assert len(re.findall(r"(?m)default +ledger ", printed)) == len(workspaces)
    for workspace in workspaces:
        workspace.await_gone()


@pytest.mark.parametrize("guide", ["kcp-operator.md", "kcp-chart.md"])
def test_a_guide_installs_the_policies_and_its_prometheus_gets_in(box, guide):
    admin = box.kubeconfig("admin", f"{box.front_proxy}/clusters/root")
    scraper = box.certificate_client(CLIENTS.issue(user := unique("prometheus")), box.gateway)
    shell("vwgate policies | kubectl delete --ignore-not-found -f -", admin, DEPLOY.parent)
    check = commands((DOCS / "install" / guide).read_text().partition("## 4. ")[2])
    printed = " ".join(shell("\n".join(check), admin, DEPLOY.parent).split())
    assert f"it answers at {box.front_proxy}" in printed
    assert "ok policies this release's admission policies are installed" in printed

    refusal(box.certificate_client(CLIENTS.issue("pat"), box.gateway).get("/metrics"), 403)
    [grant] = [line for line in commands((DOCS / "install/chart.md").read_text()) if "clusterrolebinding" in line]
    shell(re.sub(r"(binding|--user) vwgate-metrics", rf"\1 {user}", grant), admin, DEPLOY.parent)
    eventually(lambda: "vwgate_watchers" in scraper.get("/metrics").text, "the grant")


def test_with_the_guides_webhook_a_delete_at_any_shard_has_its_user(box, tenancy, tmp_path):
    page = (DOCS / "install/webhook.md").read_text()
    [flag] = re.findall(r"--set \S+", page)
    assert render(VALUES, *flag.split()) == render(VALUES | HISTORY)
    (tmp_path / "deploy").symlink_to(DEPLOY)
    (tmp_path / "webhook-secret").write_bytes(WEBHOOK_SECRET)
    (tmp_path / "ca.crt").write_bytes(SERVERS.issue("vwgate").secret["ca.crt"])
    admin = box.kubeconfig("admin", f"{box.front_proxy}/clusters/root")
    register = re.findall(r"(?ms)^```sh\n(.*?)^```", page)[-1].replace("https://vwgate.kcp.svc", box.gateway)

    def history(workspace):
        items = json.loads(vwgate(admin, "history", workspace.cluster, "-o", "json"))["items"]
        return [step.get("by") for item in items for step in item["steps"] if step["step"] == "delete"]

    def delete_at_kcp(workspace):
        def is_heard():
            before = metric(scraper, "vwgate_requests_total", route="admission", code="200")
            box.admin.client.delete(f"{workspace.url}?dryRun=All")
            return metric(scraper, "vwgate_requests_total", route="admission", code="200") > before

        eventually(lambda: workspace.record and is_heard(), "its protection, and the webhook")
        ok(box.admin.client.delete(workspace.url))
        eventually(lambda: history(workspace) == ["admin"], "the user")

    scraper = box.client("admin")
    parents = [tenancy.create(**on(shard)) for shard in box.shard_names]
    shell(register, admin, tmp_path)
    try:
        for parent in parents:
            delete_at_kcp(tenancy.create(parent=parent.cluster))
    finally:
        shell(commands(page)[-1], admin, tmp_path)


@pytest.mark.parametrize("server", ["front_proxy", "gateway"])
@pytest.mark.parametrize(
    "tenant",
    [CLIENTS.issue("pat"), CLIENTS.issue("kcp-front-proxy"), CLIENTS.issue("pat", "system:masters")],
    ids=["plain", "named-as-the-front-proxy", "in-system-masters"],
)
def test_a_tenants_certificate_with_identity_headers_is_refused(box, server, tenant):
    url, name = at("root:universal") + LC, tenant.certificate.subject.rdns[-1].rfc4514_string().removeprefix("CN=")
    ok(box.certificate_client(PROXIES.issue("kcp-front-proxy"), box.gateway).get(url, headers=AS_ADMIN))
    client = box.certificate_client(tenant, getattr(box, server))
    assert f'user "{name}" may not' in refusal(client.get(url, headers=AS_ADMIN), 403)


def test_it_is_refused_even_with_the_shared_root_as_the_front_proxys_ca(box, monkeypatch):
    monkeypatch.setattr(
        box,
        "values",
        {"frontProxyCASecret": "requestheader-client-ca", "frontProxyCAKey": "ca.crt", "frontProxyNames": []},
    )
    with Replica(box, "--no-holds") as replica:
        for issued in (CLIENTS.issue("pat"), PROXIES.issue("kcp-front-proxy")):
            assert "not ca.crt" in refusal(whoami(box.certificate_client(issued, replica.url), AS_ADMIN), 401)
        assert [line for line in replica.logs() if "can name any user" in line["event"]]


def test_a_front_proxy_without_a_common_name_is_told_why_and_passes_with_the_guides_value(box, monkeypatch):
    nameless = PROXIES.issue("")
    assert "no common name" in refusal(whoami(box.certificate_client(nameless, box.gateway), AS_ADMIN), 401)
    monkeypatch.setattr(box, "values", VALUES | {"frontProxyNames": []})
    with Replica(box, "--no-holds") as replica:
        answers = [
            whoami(box.certificate_client(one, replica.url), AS_ADMIN) for one in (nameless, CLIENTS.issue("pat"))
        ]
    assert [ok(answer)["status"]["userInfo"]["username"] for answer in answers] == ["admin", "pat"]


def test_an_apiexport_keeps_working_while_the_gateway_is_stopped(box, tenancy):
    admin, names = box.admin, {"kind": "Widget", "listKind": "WidgetList", "plural": "widgets", "singular": "widget"}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"type": "object"}}
    schema = {"group": "example.com", "names": names, "scope": "Cluster", "versions": [version]}

    def create(cluster, collection, kind, name, **spec):
        typed = {"apiVersion": "/".join(collection.split("/")[2:4]), "kind": kind, "metadata": {"name": name}}
        admin.create(cluster, collection, typed | ({"spec": spec} if spec else {}))

    def provided():
        endpoints = admin.client.get(f"/clusters/root{APIS}/apiexportendpointslices/widgets").json()
        urls = [endpoint["url"] for endpoint in endpoints.get("status", {}).get("endpoints", ())]
        lists = [admin.client.get(f"{url}/clusters/*/apis/example.com/v1/widgets").json() for url in urls]
        return {item["metadata"]["name"] for found in lists for item in found.get("items", ())}

    with tenancy.gateway_stopped():
        assert admin.client.get(at("root:universal") + LC).status_code == 502
        create("root", f"{APIS}/apiresourceschemas", "APIResourceSchema", "first.widgets.example.com", **schema)
        create(
            "root", f"{APIS}/apiexports", "APIExport", "widgets", latestResourceSchemas=["first.widgets.example.com"]
        )
        for shard in box.shard_names:
            consumer = tenancy.create(**on(shard)).cluster
            export = {"export": {"path": "root", "name": "widgets"}}
            create(consumer, f"{APIS}/apibindings", "APIBinding", "widgets", reference=export)
            create(consumer, "/apis/example.com/v1/widgets", "Widget", shard)
        eventually(lambda: provided() == set(box.shard_names), "the provider to see each shard's widget")
