"""The sandbox's admin, against a gateway that asks it to try again."""

import httpx
import pytest

from vwgate.sandbox.admin import Admin

BUSY = (503, {"Retry-After": "0"})


def admin_who_gets(answers):
    def answer(_):
        code, headers = answers.pop(0)
        return httpx.Response(code, headers=headers, json={})

    return Admin(httpx.Client(base_url="https://gateway", transport=httpx.MockTransport(answer)))


def test_it_follows_retry_after():
    answers = [BUSY, BUSY, (200, {})]
    admin_who_gets(answers).delete_workspace("a")
    assert answers == []


@pytest.mark.parametrize("answers", [[BUSY] * 10, [(503, {})]], ids=["ten-times", "without-retry-after"])
def test_it_gives_up(answers):
    with pytest.raises(httpx.HTTPStatusError):
        admin_who_gets(answers).delete_workspace("a")
    assert answers == []
