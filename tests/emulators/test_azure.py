"""`make emulators`: az:// against Azurite. With an endpoint and a dummy key, no library looks for another."""

import base64
import hmac
import os
from contextlib import closing, suppress
from email.utils import formatdate
from pathlib import Path

import httpx
import pytest

from tests.support.stores import FakeGateway, day, put, run_of
from vwgate.archive.spool import Spool, TemporaryStream
from vwgate.archive.store.catalog import complete_keys, create_checked, locate
from vwgate.archive.store.folder import Folder
from vwgate.archive.store.keeping import KeepRules
from vwgate.archive.store.run_catalog import last_run, write_run
from vwgate.archive.store.search import choose_archive
from vwgate.archive.verification import verify
from vwgate.errors import UserError
from vwgate.sandbox.admin import wait_for
from vwgate.sandbox.processes import Child, free_port

AZURITE = Path(__file__).parents[2] / "build/emulators/node_modules/.bin/azurite-blob"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    key, port, place = b"not a secret", free_port(), tmp_path_factory.mktemp("azurite")
    env = {"AZURE_STORAGE_ACCOUNT_NAME": "tester", "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(key).decode()}
    flags = ("--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--disableTelemetry")
    child = Child(
        "azurite", ["/usr/bin/env", f"AZURITE_ACCOUNTS={':'.join(env.values())}", AZURITE, *flags], place, place
    )
    env |= {"AZURE_STORAGE_ENDPOINT": (endpoint := f"http://127.0.0.1:{port}/tester"), "AZURE_ALLOW_HTTP": "true"}

    def make_container():
        child.require_running()
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), "/tester/tester/archives", "restype:container"]
        signature = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256")).decode()
        headers["authorization"] = f"SharedKey tester:{signature}"
        with suppress(httpx.TransportError):
            return httpx.put(
                f"{endpoint}/archives?restype=container", headers=headers, trust_env=False
            ).raise_for_status()

    wait_for(make_container, "Azurite", 120)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        yield Folder("az://archives/kcp")
    child.stop()


async def test_archives_are_written_found_read_and_deleted(folder):
    for _ in range(2):
        await folder.check_writable()
    made = [await put(folder, "acme", "root:acme", at=day(number)) for number in range(2)]
    await write_run(folder, run := run_of(day(1), made[1]))
    assert await last_run(folder) == run
    chosen = await choose_archive(folder, "root:acme", day(0), pytest.fail)
    with closing(Spool()) as spool:
        assert (await verify(await locate(chosen.url), [], spool)).stored.manifest == made[0].manifest
    await FakeGateway().sweep(folder).prune(KeepRules(last=1))
    assert await complete_keys(folder) == {made[1].key}
    assert (await FakeGateway().sweep(folder).erase("root:acme")).left == []
    assert [key for key in await folder.files() if "acme" in key] == []


@pytest.mark.parametrize("size", [10, 12 * 2**20], ids=["one-part", "three-parts"])
async def test_a_file_reads_back(folder, size):
    with closing(TemporaryStream()) as content:
        content.write(data := os.urandom(size))
        await create_checked(folder, f"file-{size}", content)
    assert b"".join([part async for part in folder.read(f"file-{size}", size)]) == data


async def test_a_file_is_not_overwritten(folder):
    await folder.touch("taken")
    with closing(TemporaryStream()) as content:
        content.write(b"other")
        with pytest.raises(UserError, match="cannot write"):
            await create_checked(folder, "taken", content)
