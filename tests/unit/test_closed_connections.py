"""MinIO closes the connection on which it refused a write, and obstore repeats no conditional write."""

import obstore
import pytest
from obstore.exceptions import GenericError

from tests.support.stores import put
from vwgate.archive.store.folder import Folder
from vwgate.errors import UserError


def fail_manifests(monkeypatch, times):
    real, failures = obstore.put, [GenericError("HTTP error: error sending request")] * times

    def failing(store, key, *more, **options):
        if key.endswith(".json") and failures:
            raise failures.pop()
        return real(store, key, *more, **options)

    monkeypatch.setattr(obstore, "put", failing)


async def test_a_write_on_a_closed_connection_is_sent_again(tmp_path, monkeypatch):
    fail_manifests(monkeypatch, 1)
    made = await put(Folder(str(tmp_path)), "org", "root:org")
    assert (tmp_path / f"{made.key}.json").is_file()


async def test_it_is_sent_again_only_once(tmp_path, monkeypatch):
    fail_manifests(monkeypatch, 2)
    with pytest.raises(UserError, match="error sending request"):
        await put(Folder(str(tmp_path)), "org", "root:org")
