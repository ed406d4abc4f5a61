"""The audit log outlasts its own file's troubles, and has each release that took effect."""

import asyncio
import json
import stat
import threading

import pytest

from tests.support.kcp import LC, at, entry, listed, ok
from tests.support.replicas import Replica
from tests.support.tenancy import eventually, metric


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("audit") / "audit.log"


@pytest.fixture(scope="module")
def audited(box, spied, path):
    with Replica(box, "--no-holds", f"--audit-log-path={path}", backend=spied[1].url) as replica:
        yield replica


def list_and_await_its_event(audited, path):
    response = audited.master.get(at(entry()) + LC)
    ok(response)
    eventually(lambda: path.is_file() and response.headers["Audit-Id"] in path.read_text(), "the event")


def test_a_file_that_is_renamed_away_is_made_again_for_its_owner_only(audited, path):
    list_and_await_its_event(audited, path)
    rotated = path.rename(path.with_suffix(".1"))
    list_and_await_its_event(audited, path)
    assert [stat.S_IMODE(file.stat().st_mode) for file in (rotated, path)] == [0o600, 0o600]


def test_a_file_that_cannot_be_written_is_reported_and_stops_nothing(audited, path):
    assert metric(audited.master, "vwgate_audit_failures_total") == 0
    path.unlink()
    path.mkdir(exist_ok=True)  # unlike a mode, this stops root too
    for _ in range(3):
        ok(audited.master.get(at(entry()) + LC))
    eventually(lambda: metric(audited.master, "vwgate_audit_failures_total") >= 3, "the metric")
    assert len([line for line in audited.logs() if line["level"] == "error" and line["path"] == str(path)]) == 1
    path.rmdir()
    list_and_await_its_event(audited, path)


@pytest.mark.parametrize("hold", [True, False], ids=["holder", "plain-terminator"])
def test_a_release_is_recorded_although_its_client_hung_up(tenancy, shard, audited, saboteur, path, hold):
    terminator, arrived, left = tenancy.new_type(terminator=True, hold=hold), threading.Event(), threading.Event()
    workspace = tenancy.protected(terminator) if hold else tenancy.create(terminator)
    workspace.delete()
    workspace.await_turn(terminator, audited.master)
    if not hold:
        shard.swept(workspace.cluster)  # or kcp's own writes would make this one a conflict

    async def delay(request):
        if request.method == "PATCH" and not arrived.is_set():
            arrived.set()
            await asyncio.to_thread(left.wait, 60)
            await asyncio.sleep(0.5)  # for the gateway to see the closed connection

    saboteur.faults["/clusters/"] = delay
    body = b'{"status":{"terminators":[]}}'
    line = f"PATCH {at(terminator, workspace.cluster)}{LC}/cluster/status"
    with audited.connect() as connection:
        headers = ("Content-Type: application/merge-patch+json", f"Content-Length: {len(body)}")
        connection.sendall(audited.head(line, *headers) + body)
        assert arrived.wait(60)
    left.set()

    def releases():
        events = map(json.loads, path.read_text().splitlines())
        return [event for event in events if event["annotations"].get("vwgate/released") == terminator]

    [event] = eventually(releases, "the audit event")
    assert (event["user"]["username"], event["annotations"]["vwgate/cluster"]) == ("shard-admin", workspace.cluster)
    eventually(lambda: not listed(audited.master, terminator), "the release to take effect")
