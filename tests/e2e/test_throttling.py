"""When kcp answers 429, the gateway waits for as long as Retry-After says."""

import time
from collections import Counter
from itertools import pairwise

import pytest
from aiohttp import web

from proxy.api.records import PARENT_LABEL
from tests.support.guards import crd
from tests.support.kcp import ok, unique
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from tests.support.tenancy import eventually

CRDS = "/clusters/root/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@pytest.fixture
def saboteur(box):
    """Not the shared one, which also carries another replica's requests."""
    saboteur = Saboteur(box)
    yield saboteur
    saboteur.close()


def too_many_requests(seconds):
    status = {"kind": "Status", "code": 429, "reason": "TooManyRequests", "details": {"retryAfterSeconds": seconds}}
    return web.json_response(status, status=429, headers={"Retry-After": str(seconds)})


def test_a_start_outlasts_refusals(box, saboteur):
    answers, asked = [web.Response(status=500), too_many_requests(2), None], []

    async def refuse(_request):
        asked.append(time.monotonic())
        return answers.pop(0) if answers else None

    saboteur.faults["/openapi/v3"] = refuse
    with Replica(box, backend=saboteur.url):
        assert asked[2] - asked[1] >= 2


def test_each_watch_asks_once_and_then_waits(box, tenancy, saboteur):
    plurals, label, admin = [f"{unique()}s" for _ in range(100 if box.kcp else 10)], unique(), tenancy.direct("root")

    def watches():
        return [seen.target for seen in [*saboteur.open.values()] if "watch=true" in seen.target]

    async def refuse(request):
        # The hold controller may still be busy with other tests' workspaces, and two of those can need the same read.
        selector = request.query.get("labelSelector", "")
        revision_read = request.query.get("limit") == "1"  # with which each watch in root starts again
        if revision_read or (request.path.startswith("/clusters/*/") and PARENT_LABEL not in selector):
            refused.append(((request.path, selector), request.protocol))
        return too_many_requests(60)

    try:
        with Replica(box, backend=saboteur.url):
            for plural in plurals:
                ok(admin.post(CRDS, json=crd(plural, labels={label: "x"})))
            eventually(lambda: all(plural in str(watches()) for plural in plurals), "a watch for each CRD")
            refused = []
            saboteur.faults["/"] = refuse
            cut = saboteur.cut()
            eventually(lambda: all(plural in str(refused) for plural in plurals), "the watches to be refused")
            time.sleep(6)  # longer than the longest backoff without a Retry-After
            delivered = Counter(collection for collection, connection in refused if connection not in cut)
            assert [collection for collection, count in delivered.items() if count > 1] == []
    finally:
        ok(admin.delete(CRDS, params={"labelSelector": label}))


def test_a_refused_write_waits_however_often_its_workspace_changes(box, tenancy, saboteur):
    holder, attempts = tenancy.holder(), []

    async def refuse_twice(request):
        if request.method == "PATCH" and len(attempts) < 3:
            attempts.append(time.monotonic())
            return too_many_requests(2) if len(attempts) < 3 else None
        return None

    def poke():
        throttled.patch(labels={"poked": unique()})
        return len(attempts) == 3

    with tenancy.gateway_stopped():
        throttled = tenancy.create(holder)
        saboteur.faults[throttled.url] = refuse_twice
        with Replica(box, backend=saboteur.url):
            eventually(poke, "the third attempt")
            throttled.await_protection()
    assert min(later - earlier for earlier, later in pairwise(attempts)) >= 2
