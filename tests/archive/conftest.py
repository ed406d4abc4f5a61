"""`make test-archive`. These tests run on the stand-in, or on real kcp if VWGATE_KCP names its binary."""

from collections import namedtuple

import pyrage
import pytest

from tests.support.archives import archiving_type
from tests.support.kcp import vwgate
from tests.support.minio import Minio
from tests.support.saboteur import Saboteur
from vwgate.sandbox import Sandbox

Key = namedtuple("Key", "identity public file")


@pytest.fixture(scope="session")
def box(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("vwgate")) as box:
        yield box
    assert "Traceback" not in box.children["gateway"].log.read_text()


@pytest.fixture(scope="session")
def admin(box):
    """Runs a command as kcp's admin, and returns what it printed."""
    return lambda *words, **options: vwgate(box.gateway_kubeconfig, *words, **options)


@pytest.fixture(scope="session")
def key(tmp_path_factory):
    identity, file = pyrage.x25519.Identity.generate(), tmp_path_factory.mktemp("key") / "key.txt"
    file.write_text(f"# a comment, as age-keygen writes\n{identity}\n")
    return Key(identity, str(identity.to_public()), file)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    minio = Minio(tmp_path_factory.mktemp("minio"))
    yield minio
    minio.child.stop()


@pytest.fixture(scope="session")
def terminator(box):
    return archiving_type(box)


@pytest.fixture
def saboteur(box):
    """It stands between a command and the gateway."""
    saboteur = Saboteur(box, backend=box.gateway)
    yield saboteur
    saboteur.close()
