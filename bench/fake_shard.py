"""`python -m bench.fake_shard FOLDER PORT SIZE`: a root shard on loopback that serves a Forest to a real gateway.

It makes each object when it is asked for, and stores only those that were written. It runs no controllers, and allows
everything. The paths under /bench are for the benchmark itself.
"""

import asyncio
import base64
import hmac
import ssl
import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from authz.patches import merge_patch
from bench import forest
from bench.forest import Doc, Forest
from proxy.api import kcp

CLUSTERS, WORKSPACES, TYPES = "logicalclusters", "workspaces", "workspacetypes"
_BARE = (kcp.ROOT, "system:shard")  # the second is where a pause is stored
_IDENTITY = b"the identity of tenancy.kcp.io"
_ANSWER_SECONDS = 0.003  # for a request about one object, so that requests overlap as they do on kcp
_PHASES = {"properties": {"status": {"properties": {"phase": {"enum": ["Terminating"]}}}}}
_FIXED = {
    kcp.TENANCY_EXPORT: {
        "spec": {"identity": {"secretRef": {"namespace": "kcp-system", "name": "tenancy"}}},
        "status": {"identityHash": "identity"},
    },
    "/clusters/root/api/v1/namespaces/kcp-system/secrets/tenancy": {
        "data": {"key": base64.b64encode(_IDENTITY).decode()}
    },
    kcp.CORE_SCHEMA: {"components": {"schemas": {"v1alpha1.LogicalCluster": _PHASES}}},
    "/clusters/root/apis": {"groups": []},
    "/clusters/root/api/v1": {"resources": []},
}
_ALLOWED = {"status": {"allowed": True, "authenticated": True, "user": {"username": "bench"}}}

Key = tuple[str, int | str]  # a resource, and a workspace's number or else a name


class FakeShard:
    def __init__(self, size: int) -> None:
        self._forest = Forest(size, hmac.digest(_IDENTITY, b"vwgate record signature", "sha256"))
        self._revision = size + 1
        self._compacted = 0
        self._written: dict[Key, Doc] = {}
        self._events: defaultdict[str, list[tuple[int, bytes]]] = defaultdict(list)
        self._changed = asyncio.Event()
        self._counts: Counter[str] = Counter(requests=0, writes=0, most_at_once=0, held=0, listed=0)
        self._in_flight = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path.startswith("/bench/"):
            return _json(await self._control(request))
        if request.path in _FIXED or request.path.endswith("reviews"):
            return _json(_FIXED.get(request.path, _ALLOWED))
        _, _, cluster, *rest = request.path.split("/")
        resource, name, *_ = (*rest[2 if rest[0] == "api" else 3 :], "")
        resource = resource.partition(":")[0]
        if "watch" in request.query:
            return await self._watch(request, resource)
        if not name and cluster in ("*", *_BARE) and "vwgate/parent" not in request.query.get("labelSelector", ""):
            return _json(self._list(request, cluster, resource))
        self._counts["requests"] += 1
        self._in_flight += 1
        self._counts["most_at_once"] = max(self._counts["most_at_once"], self._in_flight)
        try:
            await asyncio.sleep(_ANSWER_SECONDS)
            return await self._about_one(request, cluster, resource, name)
        finally:
            self._in_flight -= 1

    async def _about_one(self, request: web.BaseRequest, cluster: str, resource: str, name: str) -> web.Response:
        if request.method == "POST":  # an Event
            return _json({})
        if not name:
            return _json(self._list(request, cluster, resource))
        subject = cluster if resource == CLUSTERS else name
        key = (resource, subject if resource == TYPES or subject in _BARE else forest.number_of(subject))
        if request.method == "GET":
            return _json(self._get(key))
        patch, old = msgspec.json.decode(await request.read()), self._get(key)
        if patch["metadata"].get("resourceVersion") not in (None, old["metadata"]["resourceVersion"]):
            return _json({"message": "the object has been modified"}, 409)
        self._counts["writes"] += 1
        self._counts["held"] += patch.get("status", {}).get("phase") == "Terminating"
        self._written[key] = new = self._publish(resource, merge_patch(old, patch))
        return _json(new)

    async def _control(self, request: web.BaseRequest) -> Doc:
        """The counts since it was last asked.

        With `until`, it first moves the end of every retention there. With `compact`, each watch's next gets 410.
        """
        if "compact" in request.query:
            self._revision += 1
            self._compacted = self._revision
        if "until" in request.query:
            self._forest.end_retentions_at(datetime.fromtimestamp(int(request.query["until"]), UTC))
            for number in filter(forest.is_retained, range(self._forest.size)):
                for resource in (WORKSPACES, CLUSTERS):
                    self._written.pop((resource, number), None)
                    self._written[resource, number] = self._publish(resource, self._get((resource, number)))
                await asyncio.sleep(0)
        counts, self._counts = self._counts, Counter(dict.fromkeys(self._counts, 0))
        return dict(counts)

    def _get(self, key: Key) -> Doc:
        resource, which = key
        if key in self._written:
            return self._written[key]
        if isinstance(which, str):
            return self._forest.type(which) if resource == TYPES else self._forest.bare_cluster(which)
        return self._forest.cluster(which) if resource == CLUSTERS else self._forest.workspace(which)

    def _list(self, request: web.BaseRequest, cluster: str, resource: str) -> Doc:
        metadata = {"resourceVersion": str(self._revision)}
        if resource == "shards":
            return {"metadata": metadata, "items": [{"metadata": {"name": kcp.ROOT}}] if cluster == kcp.ROOT else []}
        _, _, parent = request.query.get("labelSelector", "").partition("vwgate/parent=")
        members: Sequence[int | str] = [*forest.TYPES] if resource == TYPES else ()
        if resource in (CLUSTERS, WORKSPACES):
            everywhere = cluster == "*" and not parent
            members = range(self._forest.size) if everywhere else self._forest.children(parent or cluster)
        start = int(request.query.get("continue", 0))
        end = start + int(request.query.get("limit", len(members)))
        self._counts["listed"] += len(members[start:end])
        items = [self._get((resource, one)) for one in members[start:end]]
        if end < len(members):
            metadata["continue"] = str(end)
        elif resource == CLUSTERS and not parent:
            items += (self._get((CLUSTERS, name)) for name in _BARE)
        return {"metadata": metadata, "items": items}

    def _publish(self, resource: str, document: Doc) -> Doc:
        self._revision += 1
        document = document | {"metadata": document["metadata"] | {"resourceVersion": str(self._revision)}}
        line = msgspec.json.encode({"type": "MODIFIED", "object": document}) + b"\n"
        self._events[resource].append((self._revision, line))
        self._changed.set()
        self._changed = asyncio.Event()
        return document

    async def _watch(self, request: web.BaseRequest, resource: str) -> web.StreamResponse:
        if int(request.query["resourceVersion"]) < self._compacted:
            return _json({"message": "too old resource version"}, 410)
        events, response = self._events[resource], web.StreamResponse()
        sent = bisect_right(events, int(request.query["resourceVersion"]), key=lambda event: event[0])
        await response.prepare(request)
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(int(request.query["timeoutSeconds"])):
                while True:
                    if lines := [line for _, line in events[sent : sent + 100]]:
                        sent += len(lines)
                        await response.write(b"".join(lines))
                    else:
                        await self._changed.wait()
        return response


def _json(document: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(document), content_type="application/json")


async def serve(folder: Path, port: int, size: int) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    handler = web.Server(FakeShard(size).handle, access_log=None)
    await (await asyncio.get_running_loop().create_server(handler, "127.0.0.1", port, ssl=tls)).serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
