"""`make fuzz`: feeds one parser to atheris. Any error but its own refusal, and any disagreement, is a finding."""

import hashlib
import json
import sys
import tarfile
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import unquote

import atheris
import msgspec

with atheris.instrument_imports(
    include=["routing", "authz", "proxy.api", "vwgate.archive", "jsonpatch", "jsonpointer"]
):
    from authz.guards.bodies import propagation_policy, reach_of
    from authz.patches import APPLY, JSON_PATCH, MERGE, parse_write
    from authz.status_rule import status_change
    from proxy.api.durations import now, parse_duration, timestamp
    from proxy.api.logicalcluster import parse_cluster
    from proxy.api.records import RECORD_ANNOTATION, UnreadableRecordError, parse_record
    from proxy.api.summary import summary
    from routing.accept import accepts_gzip, negotiate
    from routing.apierrors import StatusError
    from routing.lifecycle import TERMINATING, Audience
    from routing.options import list_options, write_options
    from routing.positions import parse_continue, parse_position
    from routing.route import Kind, parse_route
    from routing.selectors import matches, parse_field_selector, parse_label_selector
    from vwgate.archive import layout
    from vwgate.archive.spool import Spool, TemporaryStream
    from vwgate.archive.tarball import zstd
    from vwgate.archive.verification import _unpack

A = Audience(TERMINATING, "root:a")
LC = "/apis/core.kcp.io/v1alpha1/logicalclusters"
CONDITION = {"type": "WorkspaceInitialized", "status": "True"}
CURRENT = {
    "apiVersion": "core.kcp.io/v1alpha1",
    "kind": "LogicalCluster",
    "metadata": {"name": "cluster", "resourceVersion": "1", "uid": "u"},
    "status": {"phase": "Terminating", "terminators": ["root:a", "root:b"], "conditions": [CONDITION]},
}
WRITES = [("patch", MERGE), ("patch", JSON_PATCH), ("patch", APPLY), ("update", "application/json")]


def text(data):
    return data.decode(errors="surrogateescape")  # as aiohttp does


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


def durations(data):
    if (duration := parse_duration(text(data))) is not None:
        assert duration >= timedelta(0)
        timestamp(now() + duration)
        longer = parse_duration(text(data) + "1h")
        assert longer is None or longer >= duration


def records(data):
    annotations = {"kcp.io/cluster": "c", RECORD_ANNOTATION: data.decode(errors="replace")}
    document = CURRENT | {"metadata": CURRENT["metadata"] | {"annotations": annotations}}
    cluster = parse_cluster(json.dumps(document).encode(), None)
    for audience in cluster.audiences:
        cluster.waiting_since(audience)
    assert parse_cluster(json.dumps(document).encode(), b"key").record is None  # it has no signature
    with suppress(UnreadableRecordError):
        if record := parse_record(annotations, "c"):
            assert parse_record({RECORD_ANNOTATION: record.encode()}, "c") == record
            summary(record)


def tar_of(*members):
    blocks = []
    for name, raw in members:
        header = tarfile.TarInfo(name)
        header.size = len(raw)
        blocks += [header.tobuf(tarfile.USTAR_FORMAT), raw, bytes(-len(raw) % 512)]
    return b"".join(blocks) + bytes(1024)


def archives(data):
    """Checksums would stop nearly every change, so each mode damages one layer and computes the others."""
    mode, rest = data[0] % 5, data[1:]
    raw = rest if mode == 0 else OBJECT
    index = (rest if mode == 1 else json.dumps(INDEX).encode()).replace(
        b"DIGEST", hashlib.sha256(raw).hexdigest().encode()
    )
    tar = bytearray(tar_of((MEMBER, raw), (layout.INDEX_MEMBER, index)))
    if mode == 2:
        tar[: len(rest[:512])] = rest[:512]
        tar[148:156] = b"%06o\0 " % tarfile.calc_chksums(tar[:512])[0]
    with closing(TemporaryStream()) as stream, closing(Spool()) as spool, suppress(layout.BadArchiveError):
        manifest = layout.parse_versioned(rest if mode == 3 else json.dumps(MANIFEST).encode(), layout.Manifest, "it")
        stream.write(rest if mode == 4 else zstd.compress(tar))
        _, (entry,) = _unpack(stream, msgspec.structs.replace(manifest, tar_size=len(tar)), spool)
        assert (entry.namespace, entry.name) == ("default", "a")
        assert mode == 2 or zstd.decompress(spool.get(entry.slot)) == raw


AT = "2026-01-01T00:00:00Z"
RECORD = {"version": 2, "changedAt": AT, "cluster": "c", "parent": "root", "name": "a", "type": ["root", "a"]}
RECORD |= {"holders": ["root:a"], "turns": {"root:a": AT}, "deletedAt": AT, "retainedUntil": AT, "stages": {"a": 1}}
RECORD |= {"legalHolds": [{"reason": "r", "by": "b", "at": AT}], "overdue": ["root:a"], "manifest": {"a": [1.5]}}
MEMBER, OBJECT = "objects/configmaps/default/a.json", b'{"metadata":{"name":"a","namespace":"default"},"a":["]"]}'
HEADER = {"version": 1, "cluster": "c", "path": "root:a", "type": "root:a", "parent": "root", "revision": "7"}
HEADER |= {"series": "s", "startedAt": AT, "finishedAt": AT, "deletedAt": None, "objects": 1}
RESOURCE = {"group": "", "version": "v1", "resource": "configmaps", "kind": "ConfigMap", "members": {MEMBER: "DIGEST"}}
INDEX = HEADER | {"children": {"b": "d"}, "resources": [RESOURCE]}
MANIFEST = HEADER | {"encrypted": False, "size": 1, "sha256": "", "tarSize": 1}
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
    selectors: ["1a=b,c!=d,!e,f in (g,h),x.io/i notin (),j>1", "0a=b\\,c,d!=e,f==g"],
    accept: ["0application/json;as=Table;g=meta.k8s.io;v=v1;q=0.9,*/*,gzip"],
    tokens: ["1eyJ2ZXJzaW9uIjoiYX4xX2J-MiIsImFmdGVyIjoieCJ9", "0a~1_b~2"],
    status: [
        *(f"{kind}{json.dumps(CURRENT)}" for kind in "02347"),
        *(f"{kind}{json.dumps([operation])}" for kind in "15" for operation in OPERATIONS),
        "2apiVersion: core.kcp.io/v1alpha1\nkind: LogicalCluster\n"
        "status: {terminators: [!!str root:b], <<: {a: 0x1f}}\n",
    ],
    durations: ["7d", "1h30m0.5s", ".5ms2µs"],
    records: [json.dumps(RECORD | {"state": state}) for state in ("Retained", "Held", "WaitingForChildren")],
    archives: [
        b"\0" + OBJECT,
        b"\1" + json.dumps(INDEX).encode(),
        b"\2" + tar_of((MEMBER, OBJECT))[:512],
        b"\3" + json.dumps(MANIFEST).encode(),
        b"\4" + zstd.compress(tar_of((MEMBER, OBJECT))),
    ],
}
# Whole words to splice in, which changes of single bytes would hardly ever spell.
WORDS = """
    /services /terminatingworkspaces /initializingworkspaces /clusters /shards /api/v1 /apis /watch /proxy /namespaces
    /core.kcp.io/v1alpha1 /logicalclusters /cluster /status /terminators /conditions /metadata /- /0 /1 /..
    %2F %2A %3A %25 ---
    &watch= &limit= &continue= &timeoutSeconds= &resourceVersion= &resourceVersionMatch= &sendInitialEvents= &dryRun=
    &allowWatchBookmarks= &labelSelector= &fieldSelector= NotOlderThan Exact metadata.name notin != == true false
    ;as=PartialObjectMetadata List ;q= ;g=meta.k8s.io ;v=v1beta1 application/* 99999999999999999999 1e999 -1 NaN
    null, {}, [], "", 1, "root:a", "root:b", "status": "terminators": "conditions": "type": "metadata": "uid":
    "resourceVersion": "op": "path": "from": "value": \\u0000 \\ud800 !!binary !!set !!timestamp &a *a <<: 2026-13-01
    9999-12-31T23:59:59-23:00 0001-01-01T00:00:00+23:00 "ownerReferences": "generateName":
"""


def main(name, corpus, *flags):
    target = next(target for target in SEEDS if target.__name__ == name)
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]):
        Path(corpus, f"seed-{number}").write_bytes(seed if isinstance(seed, bytes) else seed.encode())

    words = Path(f"{corpus}.words")
    words.write_text("".join(f"{json.dumps(word)}\n" for word in WORDS.split()))

    def one(data):
        try:
            target(data or b"0")
        except StatusError as refusal:
            if not 400 <= refusal.code < 500:
                raise
            json.dumps(refusal.status(), ensure_ascii=False).encode()  # it must be sendable

    atheris.Setup([sys.argv[0], corpus, "-timeout=2", f"-dict={words}", f"-artifact_prefix={corpus}-", *flags], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
