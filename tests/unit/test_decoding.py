"""Decoding JSON that nests deeper than Python can follow."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.api import kcp
from proxy.api.decoding import MAX_DEPTH, decode, prune

texts = st.text('[]{}"\\,:é\n', max_size=6)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def emptied(value, depth=1):
    if not isinstance(value, list | dict):
        return value
    if depth == MAX_DEPTH:
        return type(value)()
    if isinstance(value, list):
        return [emptied(member, depth + 1) for member in value]
    return {key: emptied(member, depth + 1) for key, member in value.items()}


@given(values, texts, st.integers(0, 2**80), st.integers(MAX_DEPTH - 4, MAX_DEPTH + 4), st.booleans())
def test_prune_empties_the_deep_levels_and_changes_nothing_else(value, text, shapes, levels, twice):
    for level in range(levels):
        value = [text, value, []] if shapes >> level & 1 else {text: value, "after": text}
    value = [value, value] if twice else value
    assert json.loads(prune(json.dumps(value, ensure_ascii=False).encode())) == emptied(value)


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")], ids=["arrays", "objects"])
def test_the_fields_around_a_value_that_nests_10_000_deep_are_read(opening, closing):
    raw = b'{"spec":%b1%b,"metadata":{"name":"deep"}}' % (opening * 10_000, closing * 10_000)
    assert decode(raw)["metadata"]["name"] == decode(raw, kcp.Object).metadata.name == "deep"


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "raw",
    [
        pytest.param(b"[" * 100_000, id="never-closed"),
        pytest.param(b"[" * 100_000 + b'"' + b'\\"' * 200_000, id="a-string-that-never-ends"),
        pytest.param(b'["\xff"]', id="not-utf-8"),
        pytest.param(b"", id="empty"),
    ],
)
def test_what_is_not_json_is_a_decode_error(raw):
    with pytest.raises(msgspec.DecodeError):
        decode(raw)
