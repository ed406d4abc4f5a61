"""A pytest plugin, loaded with vwgate, that gives tests a gateway and a backend."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from vwgate.sandbox import Sandbox


@pytest.fixture(scope="session")
def vwgate_sandbox(tmp_path_factory: pytest.TempPathFactory) -> Iterator["Sandbox"]:
    """One sandbox for the whole run. VWGATE_KCP chooses a real kcp in place of the stand-in."""
    from vwgate.sandbox import Sandbox  # it needs the extra, which other projects' test runs must not

    with Sandbox(tmp_path_factory.mktemp("vwgate")) as sandbox:
        yield sandbox
