import json
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.handlers.yaml_form import as_yaml
from routing.accept import Form, accepts_gzip, negotiate
from routing.apierrors import StatusError
from routing.positions import Continuation, format_position, parse_continue, parse_position
from routing.selectors import matches, parse_field_selector, parse_label_selector

LABELS = {"tier": "gold", "example.com/size": "7", "empty": ""}


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        ("", True),
        ("tier=gold", True),
        (" tier == gold , !other ", True),
        ("tier!=gold", False),
        ("other!=x", True),
        ("tier in (silver, gold)", True),
        ("tier notin (gold)", False),
        ("empty=", True),
        ("empty in ()", True),
        ("other", False),
        ("example.com/size>6,example.com/size<8", True),
        ("tier>1", False),
    ],
)
def test_label_selector(selector, selected):
    assert matches(parse_label_selector(selector), LABELS) is selected


@pytest.mark.parametrize(
    "selector", ["a=b,", ",", "a b", "a in b", "a in (b", "!a=b", "a>b", "-a", "A/b", "a=b c", "a," * 9000]
)
def test_bad_label_selector(selector):
    with pytest.raises(StatusError) as refusal:
        parse_label_selector(selector)
    assert refusal.value.code == 400


def test_field_selector_escapes():
    assert matches(parse_field_selector(r"metadata.name=a\,b\=c,x!=y"), {"metadata.name": "a,b=c"})
    assert not matches(parse_field_selector("metadata.name==a"), {"metadata.name": "b"})


TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("", ""),
        ("*/*", ""),
        ("application/vnd.kubernetes.protobuf, application/json", ""),
        (f"{TABLE},application/json", "Table"),
        (f"{TABLE};q=0.5,application/json", ""),
        (f"*/*,{METADATA}", "PartialObjectMetadata"),
        ("application/json;as=Table;g=meta.k8s.io;v=v9,application/json", ""),
    ],
)
def test_accept(accept, kind):
    assert negotiate(accept, is_list=False).kind == kind


@pytest.mark.parametrize(
    "accept", ["application/vnd.kubernetes.protobuf", "text/html", METADATA, "application/json;q=0"]
)
def test_nothing_acceptable_for_a_list(accept):
    with pytest.raises(StatusError) as refusal:
        negotiate(accept, is_list=True)
    assert refusal.value.code == 406


@pytest.mark.parametrize(
    ("accept", "is_yaml"),
    [
        ("application/yaml", True),
        ("application/yaml, application/json", True),
        ("application/json, application/yaml", False),
        ("application/yaml;q=0.5, application/json", False),
        ("*/*, application/yaml", True),
        ("application/*", False),
        ("application/yaml;as=Table;g=meta.k8s.io;v=v1", True),
    ],
)
def test_yaml_is_for_all_but_a_watch(accept, is_yaml):
    assert negotiate(accept, is_list=True).yaml is is_yaml
    with pytest.raises(StatusError, match="cannot be YAML") if is_yaml else nullcontext():
        negotiate(accept, is_list=False, is_watch=True)


@pytest.mark.parametrize("text", ["y", "N", "no", "1e3", "0o17", "0x1f", "089", "1_0", "12:30", "2030-01-01", "~", ""])
async def test_text_stays_text_for_any_yaml_parser(text):
    assert await as_yaml(json.dumps({"items": [text]}).encode()) == f"items:\n- '{text}'\n".encode()


@pytest.mark.parametrize("value", ["null", "-1", "[]"])
async def test_rows_may_be_anything_in_yaml(value):
    assert await as_yaml(f'{{"rows": {value}}}'.encode()) == f"rows: {value}\n".encode()


def test_table_rows_carry_metadata_by_default():
    assert negotiate(TABLE, is_list=True) == Form("Table", "meta.k8s.io/v1", "Metadata")


def test_gzip():
    assert [accepts_gzip(value) for value in ("gzip", "br, GZIP;q=0.5", "gzip;q=0", "")] == [True, True, False, False]


@given(
    st.dictionaries(st.sampled_from(["root", "eu-1", "a.b", "7"]), st.integers(0, 2**63), min_size=1),
    st.text(),
)
def test_positions_and_tokens_round_trip(position, after):
    version = format_position(position)
    assert parse_position(version, position) == position
    assert parse_continue(Continuation(version, after).token()) == Continuation(version, after)


@pytest.mark.parametrize(
    ("version", "code"),
    [
        pytest.param("12", 410, id="an-object's-version"),
        pytest.param("a~1_gone~2", 410, id="unknown-shard"),
        pytest.param("a~1_", 400, id="malformed"),
    ],
)
def test_versions_that_cannot_be_placed_on_two_shards(version, code):
    with pytest.raises(StatusError) as refusal:
        parse_position(version, ["a", "b"])
    assert refusal.value.code == code
