from urllib.parse import quote, unquote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from routing.apierrors import StatusError
from routing.lifecycle import INITIALIZING, TERMINATING, Audience
from routing.route import Kind, parse_route

V = "/services/terminatingworkspaces/root:a"
API = "/apis/core.kcp.io/v1alpha1"
LC = f"{API}/logicalclusters"


@pytest.mark.parametrize(
    ("method", "target", "kind"),
    [
        pytest.param("GET", f"{V}/clusters/*{LC}", Kind.LIST, id="list"),
        pytest.param("GET", f"{V}/clusters/%2A{LC}/", Kind.LIST, id="encoded-star-and-trailing-slash"),
        pytest.param("GET", f"{V}{LC}", Kind.LIST, id="published-url"),
        pytest.param(
            "GET", f"/services/terminatingworkspaces/root%3Aa{API}/%6cogicalclusters", Kind.LIST, id="encoded"
        ),
        pytest.param("GET", f"/shards/root{V}{LC}", Kind.LIST, id="one-shard"),
        pytest.param("GET", f"{V}{LC}?watch=False", Kind.LIST, id="watch-false"),
        pytest.param("GET", f"{V}{LC}?watch=0&watch=1", Kind.LIST, id="first-value-wins"),
        pytest.param("GET", f"{V}{LC}?a=b;watch=1", Kind.LIST, id="semicolon-is-no-separator"),
        pytest.param("GET", f"{V}{LC}?watch", Kind.WATCH, id="empty-is-true"),
        pytest.param("GET", f"{V}{LC}?%77atch=yes", Kind.WATCH, id="encoded-key"),
        pytest.param("GET", f"{V}/clusters/c{API}/watch/logicalclusters", Kind.WATCH, id="legacy-watch"),
        pytest.param("GET", f"{V}/clusters/c{API}/watch/logicalclusters/cluster", Kind.WATCH, id="legacy-named-watch"),
        pytest.param("GET", f"{V}/clusters/root:org{LC}/cluster/status", Kind.GET, id="get-status-by-path"),
        pytest.param("GET", f"{V}{LC}/cluster", Kind.UNSUPPORTED, id="get-in-wildcard"),
        pytest.param("PATCH", f"{V}/clusters/c{LC}/cluster/status", Kind.STATUS, id="patch-status"),
        pytest.param("PUT", f"{V}/clusters/c{LC}/cluster/status/", Kind.STATUS, id="put-status"),
        pytest.param("PATCH", f"{V}/clusters/c{LC}/cluster", Kind.UNSUPPORTED, id="patch-object"),
        pytest.param("DELETE", f"{V}/clusters/c{LC}", Kind.UNSUPPORTED, id="delete-collection"),
        pytest.param("GET", f"{V}/clusters/c{API}/proxy/logicalclusters/cluster", Kind.UNSUPPORTED, id="proxy-verb"),
        pytest.param("PATCH", f"{V}/clusters/c{LC}/cluster/status/x", Kind.MISSING, id="surplus-segment"),
        pytest.param("PUT", f"{V}/clusters/c/apis/core.kcp.io/v9/logicalclusters/cluster", Kind.MISSING, id="version"),
        pytest.param("PUT", f"{V}/clusters/c{API}/namespaces/x/logicalclusters/cluster", Kind.MISSING, id="namespaced"),
        pytest.param("GET", f"{V}/clusters/*/api/v1/secrets", Kind.MISSING, id="content-in-wildcard"),
        pytest.param("GET", f"{V}/clusters/c/api/v1/secrets", Kind.CONTENT, id="content"),
        pytest.param("GET", f"{V}/clusters/c/apis/apps/v1", Kind.DISCOVERY, id="discovery"),
        pytest.param("POST", f"{V}/clusters/c/apis", Kind.CONTENT, id="a-write-is-never-discovery"),
        pytest.param("GET", "/readyz?verbose", Kind.PROBE, id="probe"),
        pytest.param("GET", "/clusters/root/readyz", Kind.PASS, id="a-workspace's-probe"),
        pytest.param("GET", "/services/apiexport/root/x/clusters/*/api/v1/secrets", Kind.PASS, id="other-service"),
    ],
)
def test_kind(method, target, kind):
    assert parse_route(method, target).kind is kind


@pytest.mark.parametrize(
    "target",
    [
        f"{V}/clusters/c/../d/api",
        f"{V}/clusters/c/%2e%2E/d/api",
        f"{V}/clusters/c/./api",
        f"{V}/clusters/c//api",
        f"{V}/clusters/c%2Fapi",
        f"{V}/clusters/c/api%252Fv1",
        f"{V}/clusters/c/api\\v1",
        f"{V}/clusters/c/api%00",
        f"{V}/clusters/c/api%ff",
        f"{V}/clusters/c/api/v1/things/%ff",
        f"{V}/clusters/c/api/v1/things/\udcff",
        f"{V}/clusters/c/api/v1/things%5Cx/name",
        f"{V}/clusters/c/api/v1/things/name/status%0A",
        f"{V}/clusters/c/api%2",
        f"{V}/clusters/c/api#x",
        f"{V}/clusters/C/api",
        f"{V}/clusters/c/clusters/d/api/v1/secrets",
        f"{V}/clusters/c/services/apiexport/root/x",
        f"{V}/clusters/c{LC}:hash/cluster",
        f"{V}{LC}?watch=fal%C5%BFe",
        f"/clusters/root{V}{LC}",
        f"/{V}{LC}",
        "/services/terminatingworkspaces/a%20b/api",
        f"https://elsewhere{V}{LC}",
    ],
)
def test_ambiguous_targets_are_refused(target):
    with pytest.raises(StatusError) as refusal:
        parse_route("GET", target)
    assert refusal.value.code == 400


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/api/v1/namespaces/n/pods/p/log", ("get", "", "n", "pods", "p", "log")),
        ("GET", "/api/v1/namespaces/n", ("get", "", "n", "namespaces", "n", "")),
        ("PUT", "/api/v1/namespaces/n/finalize", ("update", "", "n", "namespaces", "n", "finalize")),
        ("GET", "/api/v1/watch/namespaces/n/secrets", ("watch", "", "n", "secrets", "", "")),
        ("DELETE", "/apis/g/v1/things", ("deletecollection", "g", "", "things", "", "")),
        ("POST", "/apis/g/v1", ("post", "", "", "", "", "")),
    ],
)
def test_request_info(method, path, expected):
    info = parse_route(method, f"{V}/clusters/c{path}").info
    assert (info.verb, info.group, info.namespace, info.resource, info.name, info.subresource) == expected


@given(st.text(min_size=1).filter(lambda name: name not in (".", "..") and not set(name) & set("/%")))
@example("CORP\\pat")
@example("line\r\nbreak\x00\ufffd")
def test_every_name_that_kubernetes_allows_is_read_and_sent_on(name):
    route = parse_route("DELETE", f"{V}/clusters/c/apis/g/v1/roles/{quote(name)}")
    assert (route.kind, route.info.name) == (Kind.CONTENT, name)
    assert route.target("c") == f"/clusters/c/apis/g/v1/roles/{quote(name, safe=':*@')}"


def test_a_path_may_have_any_depth():
    assert parse_route("GET", f"/clusters/root{':a' * 100}/api").cluster.count(":") == 100


WORDS = "clusters services shards api apis v1 watch namespaces secrets status c root:x * logicalclusters"
PIECES = st.sampled_from(
    [*WORDS.split(), "core.kcp.io/v1alpha1", "", ".", "..", "%2e", "%2F", "%25", "%3F", ";", "%C3%A9"]
)
SEGMENTS = st.lists(PIECES | st.tuples(PIECES, PIECES).map("".join), max_size=7).map("/".join)


@given(
    st.sampled_from(["GET", "PATCH", "DELETE"]),
    st.sampled_from([f"{V}/clusters/c/", f"{V}/clusters/c/api/v1/", f"{V}/", "/clusters/c/", "/"]),
    SEGMENTS,
    st.sampled_from(["", "?watch=1", "?a=%2F+b&a=;"]),
)
def test_the_router_reads_a_path_as_it_sends_it_on(method, prefix, rest, query):
    try:
        route = parse_route(method, prefix + rest + query)
    except StatusError as refusal:
        assert refusal.code in (400, 404)  # noqa: PT017 - either outcome is right, and each has its check
        return
    path, _, sent_query = route.target(route.cluster).partition("?")
    as_the_backend_reads = unquote(path).split("/")[1:]
    assert as_the_backend_reads == ([*(["clusters", route.cluster] if route.cluster else []), *route.segments] or [""])
    assert not {".", ".."} & set(as_the_backend_reads)
    assert sent_query == query[1:]
    again = parse_route(method, route.target(route.cluster))
    assert (again.audience, again.shard, again.cluster, again.info) == (None, "", route.cluster, route.info)


def test_labels_are_kcp_s():
    digest = "38e7732cde2d692db77aa02ff9191566864333f33580d861066abb16"  # sha224sum
    assert Audience(TERMINATING, "root:example").label == (f"terminator.internal.kcp.io/{digest[:36]}", digest)
    assert Audience(INITIALIZING, "root:example").label == (f"initializer.internal.kcp.io/{digest[:35]}", digest)
    assert Audience(TERMINATING, "root:a:b").label != Audience(TERMINATING, "root:a.b").label
