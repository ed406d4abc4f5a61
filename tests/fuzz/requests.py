"""A request's URL, query and body."""

import json
from contextlib import suppress
from urllib.parse import unquote

from authz.guards.bodies import propagation_policy, reach_of
from authz.patches import APPLY, JSON_PATCH, MERGE, parse_write
from authz.status_rule import status_change
from routing.accept import accepts_gzip, negotiate
from routing.apierrors import StatusError
from routing.lifecycle import TERMINATING, Audience
from routing.operations import Operation, parse_operation
from routing.options import list_options, write_options
from routing.positions import parse_continue, parse_position
from routing.route import Kind, parse_route
from routing.selectors import matches, parse_field_selector, parse_label_selector
from tests.fuzz.inputs import CONDITION, CURRENT, text

A = Audience(TERMINATING, "root:a")
LC = "/apis/core.kcp.io/v1alpha1/logicalclusters"
METHODS = ("GET", "POST", "DELETE", "PUT")
WRITES = [("patch", MERGE), ("patch", JSON_PATCH), ("patch", APPLY), ("update", "application/json")]


def router(data):
    method = ("GET", "PATCH", "PUT", "DELETE")[data[0] % 4]
    route = parse_route(method, text(data[1:]))
    target = route.target(route.cluster)
    path, _, query = target.partition("?")
    assert target.isascii()
    assert not set(target) & set(" \r\n#")
    assert query == text(data[1:]).partition("?")[2]
    assert unquote(path) == "/" + "/".join([*(["clusters", route.cluster] if route.cluster else []), *route.segments])
    again = parse_route(method, target)
    assert (again.audience, again.cluster, again.info) == (None, route.cluster, route.info)
    assert route.kind is not Kind.CONTENT or not unquote(path).split("/", 3)[-1].startswith(
        (LC[1:] + "/", "clusters/", "services/")
    )
    with suppress(StatusError):
        write_options(route.query, apply=False)
    list_options(route.query, watch=route.kind is Kind.WATCH)


def operations(data):
    """The gateway does what a command would have asked for with that URL, and to nothing but a workspace."""
    method, url = METHODS[data[0] % len(METHODS)], text(data[1:])
    if (route := parse_route(method, url)).kind is Kind.DELETION:
        operation, workspace = parse_operation(route.method, route.segments)
        assert (operation.method, unquote(operation.target(workspace))) == (
            method,
            unquote(url.partition("?")[0]).removesuffix("/"),
        )
        assert not workspace or parse_route("GET", f"/clusters/{workspace}/api").cluster == workspace != "*"


def selectors(data):
    parse = parse_label_selector if data[0] % 2 else parse_field_selector
    matches(parse(text(data[1:])), {"a": "1", "b": ""})


def accept(data):
    accepts_gzip(text(data))
    negotiate(text(data[1:]), is_list=bool(data[0] % 2))


def tokens(data):
    continuation = parse_continue(text(data[1:])) if data[0] % 2 else None
    assert continuation is None or parse_continue(continuation.token()) == continuation
    assert parse_position(continuation.version if continuation else text(data[1:]), ["a", "b"]).keys() == {"a", "b"}


def status(data):
    (verb, media_type), lenient = WRITES[data[0] % 4], bool(data[0] & 4)
    with suppress(StatusError):
        reach_of(verb, media_type, data[1:])
    propagation_policy({}, "", data[1:])
    write = parse_write(verb, media_type, data[1:])
    assert isinstance(write.names_version, bool)
    change = status_change(CURRENT, write, A, allow_conditions=lenient)
    assert change.pop("terminators", ["root:b"]) == ["root:b"]
    conditions = change.pop("conditions", [CONDITION]) if lenient else [CONDITION]
    assert [
        {key: value for key, value in c.items() if value} for c in conditions if c["type"].startswith("Workspace")
    ] == [CONDITION]
    assert not change
    assert CURRENT["status"]["terminators"] == ["root:a", "root:b"]


OPERATIONS = [
    {"op": op, "path": "/status/terminators/0", "from": "/status/phase", "value": "root:a"}
    for op in ("test", "copy", "move", "add", "replace", "remove")
]
SEEDS = {
    router: [
        f"0{A.prefix}/clusters/*{LC}?watch=1&limit=2&resourceVersion=a~1_b~2&labelSelector=a%3Db&continue=e30",
        f"1/shards/a{A.prefix}/clusters/root%3Aorg{LC}/cluster/status?dryRun=All",
        f"3{A.prefix}/clusters/c/api/v1/watch/namespaces/n/secrets?fieldSelector=metadata.name%3Dx",
        "0/services/apiexport/root/x/clusters/c/api/v1/secrets",
    ],
    operations: [
        f"{chr(METHODS.index(operation.method))}{operation.target('root:a')}?dryRun" for operation in Operation
    ],
    selectors: ["1a=b,c!=d,!e,f in (g,h),x.io/i notin (),j>1", "0a=b\\,c,d!=e,f==g"],
    accept: ["0application/json;as=Table;g=meta.k8s.io;v=v1;q=0.9,*/*,gzip"],
    tokens: ["1eyJ2ZXJzaW9uIjoiYX4xX2J-MiIsImFmdGVyIjoieCJ9", "0a~1_b~2"],
    status: [
        *(f"{kind}{json.dumps(CURRENT)}" for kind in "02347"),
        *(f"{kind}{json.dumps([operation])}" for kind in "15" for operation in OPERATIONS),
        "2apiVersion: core.kcp.io/v1alpha1\nkind: LogicalCluster\n"
        "status: {terminators: [!!str root:b], <<: {a: 0x1f}}\n",
    ],
}
