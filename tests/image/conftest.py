"""Builds the Dockerfile with buildah. That needs no container engine and no registry, but it needs root."""

import asyncio
import os
import re
import shutil
import ssl
from pathlib import Path

import pytest
import rattler

from tests.support.kcp import run

ROOT = Path(__file__).parents[2]
PYTHON, DEBIAN = re.search(r"ARG BASE=python:(\d+\.\d+)\.\d+-slim-(\w+)", (ROOT / "Dockerfile").read_text()).groups()
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="session")
def buildah(tmp_path_factory):
    """The start of a command, with a store of its own."""
    assert shutil.which("buildah"), "install buildah"
    store = tmp_path_factory.mktemp("store")
    yield ["buildah", "--storage-driver=vfs", f"--root={store}/root", f"--runroot={store}/run"]
    shutil.rmtree(store)


@pytest.fixture(scope="session")
def base(buildah):
    """Like the Dockerfile's own base: the same Debian with no compiler, and the same Python in /usr/local."""
    assert shutil.which("mmdebstrap"), "install mmdebstrap"
    container = run([*buildah, "from", "scratch"]).strip()
    files = Path(run([*buildah, "mount", container]).strip())
    packages = "base-files,coreutils,dash,libc-bin,netbase"
    mirror = os.environ.get("DEBIAN_MIRROR")
    run(["mmdebstrap", "--variant=extract", f"--include={packages}", DEBIAN, files, *([mirror] if mirror else [])])
    asyncio.run(install_python(files / "usr/local"))

    # pip reaches the index as it does on this machine.
    (files / CA_BUNDLE[1:]).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, files / CA_BUNDLE[1:])
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "PIP_CERT": CA_BUNDLE}
    env |= {name: value for name, value in os.environ.items() if name == "PIP_INDEX_URL"}
    run([*buildah, "config", *(f"--env={name}={value}" for name, value in env.items()), container])
    run([*buildah, "commit", "--rm", container, "localhost/base"])
    return "localhost/base"


async def install_python(prefix):
    records = await rattler.solve(
        ["conda-forge"], [f"python={PYTHON}"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


@pytest.fixture(scope="session")
def image(buildah, base):
    options = ("--isolation=chroot", "--pull-never", f"--build-arg=BASE={base}", "--tag=localhost/vwgate")
    run([*buildah, "build", *options, ROOT])
    return "localhost/vwgate"
