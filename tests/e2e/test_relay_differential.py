"""The same requests to the backend and through the gateway. docs/reference/differences.md says where they differ."""

import http.client
import json
import ssl
from contextlib import closing
from urllib.parse import quote, urlsplit

import pytest

from tests.support.accounts import account_client
from tests.support.guards import APPROVAL, may
from tests.support.kcp import CONFIGMAPS, LC, MERGE, RBAC, TENANCY, Watch, name_of, ok, refusal, unique

ROOT = "/clusters/root"
ROLES = f"{ROOT}{RBAC}/clusterroles"


@pytest.fixture(scope="module")
def admin(box):
    return box.client("admin")


@pytest.fixture(scope="module")
def direct(box):
    return box.client("admin", box.shards[0])


@pytest.mark.parametrize(
    "name",
    [
        *(
            "CORP\\pat",
            "..\\..",
            "a b ",
            "a+b",
            "a?watch=1",
            "a#b",
            "a;b=c&d",
            "a:b@c",
            "<a>\"'`",
            "{a}|[b]^",
            "...",
            "*",
        ),
        *("é", "名前😀", "\ufffd", "a\tb", "a\r\nHost: b", "a\x00b", "\x1b[2J\x7f"),
    ],
    ids=ascii,
)
def test_every_name_that_the_backend_accepts(admin, direct, name):
    name = unique() + name
    url = f"{ROLES}/{quote(name)}"
    created = ok(direct.post(ROLES, json={"metadata": {"name": name}}))
    assert ok(admin.get(url)) == ok(direct.get(url)) == created
    assert ok(admin.patch(url, json={"metadata": {"labels": {"a": "b"}}}, headers=MERGE)) == ok(direct.get(url))
    ok(admin.delete(url))
    refusal(direct.get(url), 404)


def test_a_guard_protects_an_object_of_any_name(box, admin, direct):
    name = unique() + "\\p\nat"
    url = f"{ROLES}/{quote(name)}"
    ok(admin.post(ROLES, json={"metadata": {"name": name, "labels": APPROVAL}}))
    assert "approv" in refusal(admin.delete(url), 403)
    ok(direct.delete(url))


def exchange(box, server, method, target, headers):
    """The target goes out as it is written, where httpx would tidy it."""
    tls = ssl.create_default_context(cafile=box.ca)
    lines = {"Host": "kcp", "Authorization": f"Bearer {box.tokens['admin']}", "Content-Length": "0"} | headers
    with closing(http.client.HTTPSConnection(urlsplit(server).netloc, context=tls, timeout=60)) as connection:
        head = f"{method} {target} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        connection.send(head.encode() + b"\r\n")
        with http.client.HTTPResponse(connection.sock, method=method) as response:
            response.begin()
            kind, body = response.headers["Content-Type"], response.read()
    if body.startswith(b'{"kind":"Status"'):  # the gateway encodes the refusal of a dry run anew
        return response.status, {key: value for key, value in json.loads(body).items() if value}
    return response.status, kind, body


@pytest.fixture(scope="module")
def subject(box):
    name = unique()
    box.admin.create("root", CONFIGMAPS, {"metadata": {"name": name}})
    return name


REQUESTS = """
GET {object}
GET {object}/
GET {object}?
GET {object}?pretty=true
GET {object}?timeout=5s
GET {object}?a=%zz;b&&=&c
GET {object}?a=|{{}}"\\
GET {object}?a={long}
GET {object}/status
GET {object}/a/b/c
GET {object}:x
GET {maps}/%C3%A9
GET {maps}/{long}
GET /clusters/%72oot/%61pi/v1/namespaces/default/configmaps/{name}
GET /clusters/root/api/v1/namespaces/default/configmaps:hash/{name}
GET {maps}?labelSelector=(
GET {maps}?fieldSelector=a
GET {maps}?limit=x
GET {maps}?watch=1&resourceVersion=x
GET /clusters/root/api/v1/proxy/namespaces/default/configmaps/{name}
GET /clusters/root/api/v2/configmaps
GET /clusters/root/api/v1/
GET /clusters/root/apis/rbac.authorization.k8s.io/
GET /clusters/root/apis/no.such.group/v1/things
GET /clusters/root/version
GET /clusters/root/version/
GET /clusters/root/livez/ping
GET /clusters/root/nothing
GET /clusters/root/openapi/v3/apis/coordination.k8s.io/v1
GET /clusters/root/openapi/v3/apis/no.such.group/v1?hash=OLD
GET /version
HEAD {object}
HEAD /clusters/root/version
OPTIONS {object}
TRACE {object}
POST {object}
POST {maps}
PUT {maps}
PATCH {object}
DELETE {maps}/absent
DELETE {object}?dryRun=All
DELETE {object}?dryRun=x
"""
SCHEMA = f"{ROOT}/openapi/v3/apis/coordination.k8s.io/v1"
CASES = [(line, {}) for line in REQUESTS.strip().splitlines()] + [
    ("GET {object}", {"Accept": "application/yaml"}),
    ("GET {object}", {"Accept": "application/vnd.kubernetes.protobuf"}),
    ("GET {object}", {"Accept": "text/html"}),
    ("GET {object}", {"Connection": "close"}),
    ("GET {object}", {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}),
    ("GET {object}", {"Connection": "Upgrade", "Upgrade": "SPDY/3.1"}),
    ("GET {object}", {"Upgrade": "websocket"}),
    ("GET {object}", {"Impersonate-User": ""}),
    ("GET {object}", {"Impersonate-Nothing": "x"}),
    (f"GET {SCHEMA}", {"Range": "bytes=0-9"}),
    (f"GET {SCHEMA}", {"Range": "bytes=0-9", "If-Range": '"old"'}),
    (f"GET {SCHEMA}", {"If-None-Match": "*"}),
    (f"GET {SCHEMA}", {"If-Unmodified-Since": "Sat, 01 Jan 2000 00:00:00 GMT"}),
]


@pytest.mark.parametrize(("line", "headers"), CASES, ids=lambda value: ascii(value))
def test_the_same_answer(box, subject, line, headers):
    maps = ROOT + CONFIGMAPS
    method, target = line.format(maps=maps, object=f"{maps}/{subject}", name=subject, long="x" * 20_000).split()
    ours, theirs = (exchange(box, server, method, target, headers) for server in (box.gateway, box.shards[0]))
    assert ours == theirs


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        pytest.param({"authorization": "Bearer second"}, 401, id="two-tokens"),
        pytest.param({"Authorization": "Bearer {token} more"}, 401, id="text-after-the-token"),
        pytest.param(
            {"Content-Type": "a/b", "content-type": "c/d"}, 400, id="a-single-header-twice", marks=pytest.mark.real_kcp
        ),
    ],
)
def test_headers_that_only_the_backend_accepts(box, subject, headers, code):
    headers = {name: value.format(token=box.tokens["admin"]) for name, value in headers.items()}
    target = f"{ROOT}{CONFIGMAPS}/{subject}"
    assert [exchange(box, server, "GET", target, headers)[0] for server in (box.gateway, box.shards[0])] == [code, 200]


def test_an_outdated_hash_gets_the_current_schema(admin, direct):
    assert direct.get(SCHEMA, params={"hash": "OLD"}).status_code == 301
    response = admin.get(SCHEMA, params={"hash": "OLD"})
    assert ok(response) == ok(direct.get(SCHEMA))
    assert "immutable" not in response.headers.get("Cache-Control", "")


def test_a_schema_s_redirect_is_not_followed_either(replica, saboteur):
    saboteur.answer("openapi", 301, headers={"Location": f"{saboteur.url}/target"})
    response = replica.master.get(SCHEMA, params={"hash": "OLD"})
    refusal(response, 502)
    assert ("Location" in response.headers, saboteur.sent("target")) == (False, [])


@pytest.mark.parametrize("home", ["root", pytest.param("another", marks=pytest.mark.real_kcp)])
def test_a_service_account_needs_no_cluster_in_its_path(box, direct, home):
    cluster = home if home == "root" else box.admin.create_workspace(unique())
    account, plain, guarded = account_client(box, cluster, may("*", on="configmaps")), unique(), unique()
    ok(account.post(CONFIGMAPS, json={"metadata": {"name": plain}}))
    assert ok(account.get(f"{CONFIGMAPS}/{plain}")) == ok(direct.get(f"/clusters/{cluster}{CONFIGMAPS}/{plain}"))
    ok(account.delete(f"{CONFIGMAPS}/{plain}"))

    box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": guarded, "labels": APPROVAL}})
    for prefix in ("", "/shards/root"):
        assert "approv" in refusal(account.delete(f"{prefix}{CONFIGMAPS}/{guarded}"), 403)
    ok(direct.delete(f"/clusters/{cluster}{CONFIGMAPS}/{guarded}"))


def test_a_service_account_without_a_cluster_cannot_end_a_retention(box):
    name = unique()
    box.admin.create_workspace(name, box.admin.create_type(name, annotations={"vwgate/retain-for": "1h"}))
    rules = may("list", on="configmaps"), may("patch", on="workspaces", group="tenancy.kcp.io")
    account, patch = account_client(box, "root", *rules), {"metadata": {"finalizers": None}}
    response = account.patch(f"{TENANCY}/workspaces/{name}", json=patch, headers=MERGE)
    assert "keeps this workspace's retention" in refusal(response, 403)


@pytest.mark.parametrize(
    ("extra", "name", "path", "sent"),
    [
        pytest.param(["c"], "system:serviceaccount:n:a", "/api/v1/asked", "/clusters/c/api/v1/asked", id="its-own"),
        pytest.param(["c"], "system:serviceaccount:n:a", "/clusters/d/asked", "/clusters/d/asked", id="another"),
        pytest.param(["c"], "system:serviceaccount:n:a", "/services/x/asked", "/services/x/asked", id="a-service"),
        pytest.param(["c"], "pat", "/asked", "/asked", id="no-service-account"),
        pytest.param(["*"], "system:serviceaccount:n:a", "/asked", "/asked", id="wildcard"),
        pytest.param(["c", "d"], "system:serviceaccount:n:a", "/asked", "/asked", id="two-clusters"),
    ],
)
def test_which_requests_get_the_account_s_cluster(replica, saboteur, extra, name, path, sent):
    user = {"username": name, "extra": {"authentication.kcp.io/cluster-name": extra}}
    saboteur.answer("tokenreviews", 201, text=json.dumps({"status": {"authenticated": True, "user": user}}))
    saboteur.answer("asked", 200, text="{}")
    ok(replica.master.get(path, headers={"Authorization": f"Bearer {unique()}"}))
    assert [seen.target for seen in saboteur.sent("asked")] == [f"/base{sent}"]


@pytest.fixture(scope="module")
def known(box):
    box.admin.create_workspace(name := unique())
    return f"root:{name}"


@pytest.fixture(scope="module")
def stranger(box):
    """A service account, because other tests give the sandbox's users rights. On kcp, anyone may look in root."""
    return account_client(box, "root", may("list", on="configmaps"))


@pytest.mark.parametrize("path", ["nothing:below", pytest.param("{known}:nothing:below", marks=pytest.mark.real_kcp)])
def test_only_those_who_may_look_learn_that_a_path_is_unknown(master, stranger, known, path):
    url = f"/clusters/{path.format(known=known)}{CONFIGMAPS}"
    assert "check the path" in refusal(master.get(url), 404)
    assert "access denied" in refusal(stranger.get(url), 403)


def test_a_reader_of_workspaces_is_told_of_a_typo(admin):
    assert "check the path" in refusal(admin.get(f"/clusters/root:nothing{CONFIGMAPS}"), 404)


@pytest.mark.real_kcp
@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", CONFIGMAPS),
        ("GET", f"{CONFIGMAPS}?watch=1&fieldSelector=metadata.name%3Dx"),
        ("DELETE", f"{RBAC}/clusterroles/CORP%5Cpat"),
        ("PUT", f"{TENANCY}/workspaces/x/status"),
        ("GET", "/api"),
    ],
)
def test_an_unknown_path_is_refused_as_kcp_refuses_a_known_one(box, stranger, known, method, path):
    theirs = stranger.request(method, f"{box.shards[0]}/clusters/{known}{path}")
    refusal(theirs, 403)
    assert stranger.request(method, f"/clusters/{known}:nothing{path}").json() == theirs.json()


def test_each_shard_has_a_cluster_of_its_own(shard, direct):
    shard.patch("system:shard", {"metadata": {"annotations": {"example.com/note": (note := unique())}}})
    everything = {name_of(item): item for item in ok(shard.client.get(f"/clusters/*{LC}"))["items"]}
    assert everything["system:shard"]["metadata"]["annotations"]["example.com/note"] == note
    refusal(direct.get(f"/clusters/system:shard{LC}/cluster"), 403)


STREAMED = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan", "allowWatchBookmarks": "true"}


@pytest.mark.parametrize("query", [{}, STREAMED], ids=["no-version", "initial-events"])
def test_a_content_watch_needs_no_version(box, admin, query):
    name = unique()
    box.admin.create("root", CONFIGMAPS, {"metadata": {"name": name}})
    ok(admin.post(ROLES, json={"metadata": {"name": name}}))  # now etcd is ahead of the last ConfigMap
    with Watch(admin, ROOT + CONFIGMAPS, fieldSelector=f"metadata.name={name}", **query) as watch:
        assert watch.next()["type"] == "ADDED"
        if query:
            assert watch.next()["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}
        ok(admin.delete(f"{ROOT}{CONFIGMAPS}/{name}"))
        watch.until(lambda event: event["type"] == "DELETED")
