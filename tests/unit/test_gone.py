"""What `why` and `undelete` make of the history, and how `history` reads it."""

import shlex
from datetime import timedelta

import msgspec
import pytest

from proxy.api.history import GATEWAY_USER, Archive, HistoryItem, HistoryPage, Outcome, Step
from proxy.reports.status_row import Surroundings, row_of
from tests.support.clock import on_virtual_time
from tests.support.pairs import THEN, pair
from tests.support.wire import CollectionServer
from vwgate.archive.store.folder import Folder
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.gone import Loss, account, parent_among
from vwgate.ops.history_pages import read_history

FILE = "20200101T000000Z-0123456789abcdef.tar.zst"
LIVING = row_of(pair(key="new", deleted=False), Surroundings("root:a"), THEN)


@pytest.fixture(autouse=True)
def no_kubeconfig(monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)


def deletion(path="root:a", cluster="c1", *, day=0, by="alice", outcome=Outcome.SWEPT, **archives):
    """deletion(root="/x") has a release by root:archive that names /x. It ends a day after it began."""
    at = THEN + timedelta(days=day)
    named = [Step(at, "release", "", Archive(url, "0" * 64).as_reason(), f"{t}:archive") for t, url in archives.items()]
    steps = (Step(at, "delete", by), *named, Step(at + timedelta(days=1), "lift"))
    return HistoryItem(path=path, cluster=cluster, type="", deleted_at=at, outcome=outcome, steps=steps)


def told(*losses):
    return [*account(losses, CommandLines(Connection(), "https://gateway"))]


def commands(*losses):
    return [shlex.split(line)[3:] for line in told(*losses) if line.startswith("  $ ")]


@pytest.mark.parametrize(
    ("url", "offered"),
    [
        pytest.param(f"s3://b/c1/{FILE}", True, id="bucket"),
        pytest.param(f"/it's $(x); y/c1/{FILE}", True, id="odd-folder"),
        pytest.param(f"s3://b/c2/{FILE}", False, id="another-tenant's"),
        pytest.param(f"s3://b/c1/../c2/{FILE}", False, id="another-tenant's-by-dots"),
        pytest.param(f"--server=https://127.0.0.1/c1/{FILE}", False, id="flag"),
        pytest.param("/", False, id="no-file"),
    ],
)
def test_only_its_own_archive_gets_a_command(url, offered):
    assert commands(Loss(deletion(root=url))) == [[url, "--into=root:a", "--recursive"]] * offered


def test_the_platform_s_terminator_comes_first_and_another_is_doubted():
    lines = told(Loss(deletion(c9=f"/x/c1/{FILE}", root=f"/y/c1/{FILE}")))
    named = [(line.split()[1], "tenant's" in line) for line in lines if "Terminator" in line]
    assert named == [("root:archive", False), ("c9:archive,", True)]


def test_the_user_chooses_the_key_and_a_path_in_place_of_one_that_is_taken():
    [words] = commands(Loss(deletion(root=f"/x/c1/{FILE}.age"), LIVING))
    assert [word.partition(":?")[0] for word in words[1:]] == ["--recursive", "--into=${INTO", "--identity=${IDENTITY"]


@pytest.mark.parametrize(
    ("parent", "by", "restored"),
    [
        pytest.param(Loss(deletion(root=f"/x/c1/{FILE}")), GATEWAY_USER, ["a"], id="with-its-parent"),
        pytest.param(Loss(deletion(root=f"/x/c1/{FILE}")), "bob", ["a", "a:b"], id="before-its-parent"),
        pytest.param(Loss(deletion(root=f"/y/c1/{FILE}")), GATEWAY_USER, ["a", "a:b"], id="another-store"),
        pytest.param(Loss(deletion()), GATEWAY_USER, ["a:b"], id="parent-without-archive"),
        pytest.param(Loss(deletion(root=f"/x/c1/{FILE}"), LIVING), GATEWAY_USER, ["a:b"], id="parent's-path-taken"),
    ],
)
def test_a_child_is_restored_with_its_parent_or_after_it(parent, by, restored):
    child = Loss(deletion("root:a:b", "c2", by=by, root=f"/x/c2/{FILE}"))
    assert [words[1] for words in commands(parent, child)] == [f"--into=root:{path}" for path in restored]


@pytest.mark.parametrize(
    ("day", "by", "expected"),
    [
        pytest.param(10, GATEWAY_USER, "second", id="with-it"),
        pytest.param(15, GATEWAY_USER, "second", id="after-its-retention"),
        pytest.param(5, "bob", "second", id="before-it"),
        pytest.param(25, "bob", None, id="its-parent-lives"),
    ],
)
def test_a_child_belongs_to_one_of_the_clusters_that_had_its_parent_s_path(day, by, expected):
    undone = deletion(cluster="undone", day=6, outcome=Outcome.UNDELETED)
    parents = [deletion(cluster="first"), undone, deletion(cluster="second", day=10), deletion(cluster="third", day=20)]
    found = parent_among(parents, deletion("root:a:b", day=day, by=by))
    assert (found and found.cluster) == expected


@pytest.mark.parametrize("url", ["s3://key:secret@b/x", "s3://b/x?X-Amz-Signature=s", "az://c/x?sig=s", "gs://k@b"])
def test_the_url_that_a_release_names_has_no_place_for_a_credential(url):
    with pytest.raises(UserError, match="is no store"):
        Folder(url)


class Gateway(CollectionServer):
    def __init__(self, pages):
        super().__init__()
        self.pages = pages

    async def other(self, exchange):
        if page := self.pages.get(exchange.query.get("continue")):
            exchange.reply(200, msgspec.to_builtins(page))
        else:
            exchange.refuse(404)


@on_virtual_time
async def test_all_pages_are_read_and_sorted():
    early, late = deletion(), deletion(day=1)
    first, last = HistoryPage(items=[late], token="a&b", unreadable=["x"]), HistoryPage(items=[early], unreadable=["y"])
    gateway = Gateway({None: first, "a&b": HistoryPage(items=[], token="c"), "c": last})
    assert await read_history(gateway.backend, "root:a") == HistoryPage(items=[early, late], unreadable=["x", "y"])
    assert [request.query["workspace"] for request in gateway.requests] == ["root:a"] * 3


@on_virtual_time
async def test_a_gateway_without_the_route_is_named_as_an_earlier_release():
    with pytest.raises(UserError, match="earlier release"):
        await read_history(Gateway({}).backend)
