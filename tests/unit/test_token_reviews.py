"""Whose TokenReview is believed, as docs/operate/threat-model.md has it."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from proxy.delegation import ShardedReviews
from routing.apierrors import StatusError, unavailable
from tests.support.clock import on_virtual_time


class ReviewingShard:
    """If it accepts a token, it gives its own name as the user's."""

    def __init__(self, name, answer, *, fresh):
        self.name, self.answer, self.asked = name, answer, False
        self.backend, self.cluster_reflector = self, SimpleNamespace(fresh=fresh)

    async def call(self, *_, timeout, **__):
        self.asked = True
        if self.answer == "hangs":
            await asyncio.sleep(timeout)
        if self.answer in ("fails", "hangs"):
            raise unavailable("down")
        status = {"authenticated": True, "user": {"username": self.name}} if self.answer == "accepts" else {}
        return json.dumps({"status": status})


@pytest.mark.parametrize(
    ("fresh", "root_answer", "other_answer", "outcome", "other_is_asked"),
    [
        pytest.param(True, "accepts", "accepts", "root", False, id="healthy"),
        pytest.param(True, "fails", "accepts", 503, False, id="one-failure-is-no-outage"),
        pytest.param(False, "accepts", "accepts", "root", False, id="stale-watch"),
        pytest.param(False, "refuses", "accepts", None, False, id="stale-watch-and-root-refuses"),
        pytest.param(False, "fails", "accepts", "other", True, id="root-is-down"),
        pytest.param(False, "hangs", "accepts", "other", True, id="root-hangs"),
        pytest.param(False, "fails", "refuses", 503, True, id="only-root-can-refuse"),
    ],
)
@on_virtual_time
async def test_review(fresh, root_answer, other_answer, outcome, other_is_asked):
    root, other = ReviewingShard("root", root_answer, fresh=fresh), ReviewingShard("other", other_answer, fresh=True)
    reviews = ShardedReviews(SimpleNamespace(root=root, shards={"other": other, "root": root}), Mock())
    try:
        got = (await reviews.token_review({"token": "t"})).get("user", {}).get("username")
    except StatusError as error:
        got = error.code
    assert (got, other.asked) == (outcome, other_is_asked)
