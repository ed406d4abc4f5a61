"""These tests run on the stand-in, or on real kcp if VWGATE_KCP names its binary."""

from contextlib import closing

import pytest

from tests.support.kcp import LIFT_DELAY, TENANCY, Shard, ok, unique
from tests.support.kubernetes import plain_kubernetes
from tests.support.replicas import Replica
from tests.support.saboteur import Saboteur
from tests.support.shards import sharded_kcp
from tests.support.side_by_side import run_marked_tests
from tests.support.tenancy import Tenancy
from tests.support.workspaces import Platform
from vwgate.ops.doctor.checks import type_problems
from vwgate.sandbox import Sandbox

TYPES = f"/clusters/root{TENANCY}/workspacetypes"


def running(folder, **options):
    flags = [f"--hold-lift-delay={LIFT_DELAY}s", f"--audit-log-path={folder}/audit.log"]
    with Sandbox(folder, serve_flags=flags, **options) as box:
        yield box
    assert "Traceback" not in box.children["gateway"].log.read_text()


def delete_mistaken_types(box):
    """Other modules share the sandbox, and their `vwgate doctor` would report these."""
    with box.client("shard-admin", box.shards[0]) as master:
        for found in ok(master.get(TYPES))["items"]:
            if any(type_problems(found)):
                ok(master.delete(f"{TYPES}/{found['metadata']['name']}"))


@pytest.fixture(scope="session")
def box(tmp_path_factory):
    yield from running(tmp_path_factory.mktemp("vwgate"))


@pytest.fixture(scope="session")
def two_shards(tmp_path_factory):
    yield from running(tmp_path_factory.mktemp("two-shards"), shards=2)


@pytest.fixture(scope="module", params=["box", "two_shards"] if sharded_kcp() else ["box"])
def platform(request):
    """The shared sandbox, and then two shards of real kcp if its programs are there."""
    with closing(Platform(request.getfixturevalue(request.param))) as platform:
        yield platform
    delete_mistaken_types(platform.box)


@pytest.fixture(scope="session")
def shard(box):
    return Shard(box.client("shard-admin", box.shards[0]))


@pytest.fixture(scope="session")
def master(box):
    return box.client("shard-admin")


@pytest.fixture(scope="session")
def controller(box):
    return box.client("user-1")


@pytest.fixture(scope="session")
def new_type(box):
    """Makes a type whose terminator user-1 may act as, and returns that terminator."""

    def create(**spec):
        terminator = box.admin.create_type(unique(), **{"terminator": True} | spec)
        box.admin.grant("user-1", terminator)
        return terminator

    return create


@pytest.fixture(scope="module")
def tenancy(box):
    yield Tenancy(box)
    delete_mistaken_types(box)


@pytest.fixture(scope="module")
def outcomes(request):
    return run_marked_tests(request)


@pytest.fixture(scope="session")
def spied(box):
    """A gateway that reaches the backend through a saboteur, under a base path, and logs everything."""
    saboteur = Saboteur(box, base_path="/base")
    with Replica(box, "--no-holds", "--log-level=debug", backend=saboteur.url) as replica:
        yield replica, saboteur
    saboteur.close()
    assert not [token for token in box.tokens.values() if token in replica.child.log.read_text()]


@pytest.fixture
def replica(spied, saboteur):
    return spied[0]


@pytest.fixture
def saboteur(spied):
    spied[1].seen.clear()
    yield spied[1]
    spied[1].faults.clear()


@pytest.fixture(scope="session")
def kubernetes(box):
    with plain_kubernetes(box) as url:
        yield url
