import json

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from authz.documents import from_yaml
from authz.patches import APPLY, JSON_PATCH, MERGE, merge_patch, parse_write
from authz.status_rule import status_change
from routing.apierrors import StatusError
from routing.lifecycle import INITIALIZING, Audience
from tests.support.objects import WHEN, A, document

KCP_CONDITION = {"type": "WorkspaceContentDeleted", "status": "False", "lastTransitionTime": WHEN}
OWN_CONDITION = {"type": "Archived", "status": "True", "lastTransitionTime": WHEN}
CURRENT = document(terminators=["root:a", "root:b", "root:c"], initializers=["root:a"], conditions=[KCP_CONDITION])
RELEASE = {"terminators": ["root:b", "root:c"]}
TYPE = {"apiVersion": "core.kcp.io/v1alpha1", "kind": "LogicalCluster"}


def judge(body, media_type=MERGE, *, audience=A, allow_conditions=False):
    verb = "update" if media_type == "application/json" else "patch"
    write = parse_write(verb, media_type, body if isinstance(body, bytes) else json.dumps(body).encode())
    return status_change(CURRENT, write, audience, allow_conditions=allow_conditions)


def refusal(*args, **options):
    with pytest.raises(StatusError) as raised:
        judge(*args, **options)
    return raised.value


@pytest.mark.parametrize(
    ("body", "media_type", "change"),
    [
        pytest.param({"status": RELEASE}, MERGE, RELEASE, id="merge"),
        pytest.param([{"op": "remove", "path": "/status/terminators/0"}], JSON_PATCH, RELEASE, id="json"),
        pytest.param(TYPE | {"status": RELEASE}, APPLY, RELEASE, id="apply"),
        pytest.param(CURRENT | {"status": CURRENT["status"] | RELEASE}, "application/json", RELEASE, id="put"),
        pytest.param(
            {"status": RELEASE, "spec": {"x": 1}, "metadata": {"finalizers": []}}, MERGE, RELEASE, id="outside"
        ),
        pytest.param({}, MERGE, {}, id="nothing"),
        pytest.param({"status": {"URL": "", "conditions": [KCP_CONDITION | {"reason": ""}]}}, MERGE, {}, id="empties"),
    ],
)
def test_allowed(body, media_type, change):
    assert judge(body, media_type) == change


def test_yaml_timestamps_stay_text():
    body = f"""\ufeffapiVersion: core.kcp.io/v1alpha1\r
kind: LogicalCluster\r
status:\r
  terminators: [root:b, "root:c"]\r
  conditions: [{{type: WorkspaceContentDeleted, status: "False", lastTransitionTime: {WHEN}}}]\r
"""
    assert judge(body.encode(), APPLY) == RELEASE


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(["root:a", "root:c"], id="removes-a-peer"),
        pytest.param(["root:c"], id="removes-a-peer-too"),
        pytest.param(None, id="removes-all"),
        pytest.param(["root:c", "root:b"], id="reorders"),
        pytest.param(["root:b", "root:b"], id="swaps-a-peer-for-a-repeat"),
        pytest.param(["root:b", "root:c", "root:d"], id="adds"),
        pytest.param("root:b", id="not-a-list"),
    ],
)
def test_other_lists_are_refused_in_kcp_s_words(after):
    error = refusal({"status": {"terminators": after}})
    assert error.code == 422
    assert 'only removing the "root:a" terminator is supported' in error.message


@pytest.mark.parametrize(
    "change",
    [{"phase": "Ready"}, {"URL": "x"}, {"initializers": []}, {"conditions": None}, {"Terminators": ["x"]}],
    ids=lambda change: next(iter(change)),
)
def test_a_release_cannot_carry_another_change(change):
    error = refusal({"status": RELEASE | change})
    assert (error.code, error.details["causes"][0]["field"]) == (422, f"status.{next(iter(change))}")


def test_an_initializer_may_change_only_its_own_list():
    initializer = Audience(INITIALIZING, "root:a")
    assert judge({"status": {"initializers": None}}, audience=initializer) == {"initializers": []}
    assert refusal({"status": RELEASE}, audience=initializer).code == 422


@pytest.mark.parametrize(
    "conditions",
    [
        pytest.param([OWN_CONDITION], id="drops-kcp's"),
        pytest.param([KCP_CONDITION | {"status": "True"}], id="edits-kcp's"),
        pytest.param([KCP_CONDITION, KCP_CONDITION | {"status": "True"}], id="repeats-kcp's"),
        pytest.param([KCP_CONDITION, OWN_CONDITION | {"type": "ContentHeld"}], id="forges-the-gateway's"),
        pytest.param([KCP_CONDITION, OWN_CONDITION | {"type": "Ready"}], id="forges-ready"),
        pytest.param([KCP_CONDITION, 7], id="not-a-condition"),
        pytest.param([KCP_CONDITION, {"status": "True"}], id="without-a-type"),
        pytest.param(7, id="not-a-list"),
    ],
)
def test_only_its_own_conditions(conditions):
    own = {"conditions": [KCP_CONDITION, OWN_CONDITION]}
    assert judge({"status": own}, allow_conditions=True) == own
    assert refusal({"status": own}).code == 422
    assert refusal({"status": {"conditions": conditions}}, allow_conditions=True).code == 422


@pytest.mark.parametrize(
    ("body", "media_type", "code"),
    [
        pytest.param({"metadata": {"resourceVersion": "0"}, "status": RELEASE}, MERGE, 409, id="old-version"),
        pytest.param({"metadata": {"uid": "other"}, "status": RELEASE}, MERGE, 409, id="other-uid"),
        pytest.param({}, "application/strategic-merge-patch+json", 415, id="strategic"),
        pytest.param(b"{", MERGE, 400, id="broken-json"),
        pytest.param(b'{"a":"\xff"}', MERGE, 400, id="not-utf-8"),
        pytest.param([], MERGE, 400, id="merge-of-a-list"),
        pytest.param({"status": RELEASE}, APPLY, 400, id="apply-without-a-kind"),
        pytest.param([{"op": "test", "path": "/status/phase", "value": "x"}], JSON_PATCH, 422, id="failed-test"),
        pytest.param([{"op": "test", "path": "/kind", "value": "x"}] * 10_001, JSON_PATCH, 413, id="many-operations"),
        pytest.param(
            [{"op": "copy", "from": "/status", "path": f"/status/{n}"} for n in range(99)], JSON_PATCH, 413, id="copies"
        ),
        pytest.param(b"[" * 100_000, MERGE, 413, id="deep-json"),
        pytest.param(b'{"a":' * 102 + b"1" + b"}" * 102, MERGE, 413, id="past-the-depth-limit"),
        pytest.param(b"[" * 200 + b"]" * 200, APPLY, 413, id="deep-yaml"),
        pytest.param({"a": [0] * 100_000}, MERGE, 413, id="many-values"),
        pytest.param(b"[" + b"0," * 100_000 + b"]", APPLY, 413, id="many-yaml-values"),
        pytest.param({"status": []}, MERGE, 422, id="status-is-a-list"),
        pytest.param({"metadata": [1]}, MERGE, 400, id="metadata-is-a-list"),
        pytest.param([{"op": "replace", "path": "", "value": 7}], JSON_PATCH, 400, id="replaces-it-by-a-number"),
        pytest.param([{"op": "remove"}], JSON_PATCH, 400, id="no-path"),
        pytest.param([{"path": "/status"}], JSON_PATCH, 400, id="no-op"),
        pytest.param({}, JSON_PATCH, 400, id="json-patch-of-an-object"),
        pytest.param(CURRENT | {"kind": "Secret"}, "application/json", 400, id="put-of-another-kind"),
        pytest.param(b"a: &a [1, 1]\nb: [*a, *a]", APPLY, 400, id="yaml-alias"),
        pytest.param(b"a: !!bool maybe", APPLY, 400, id="yaml-tag-that-does-not-fit"),
    ],
)
def test_bad_writes(body, media_type, code):
    assert refusal(body, media_type).code == code


@pytest.mark.parametrize(
    ("body", "media_type", "names_version"),
    [
        ({"metadata": {"resourceVersion": "1"}}, MERGE, True),
        ({"metadata": {"uid": "u"}}, MERGE, False),
        ([{"op": "test", "path": "/metadata/resourceVersion", "value": "1"}], JSON_PATCH, True),
        ([{"op": "remove", "path": "/status/terminators/0"}], JSON_PATCH, False),
    ],
)
def test_whether_a_write_is_conditional(body, media_type, names_version):
    assert (
        parse_write("patch", f"{media_type}; charset=utf-8", json.dumps(body).encode()).names_version is names_version
    )


def test_the_first_condition_can_be_added_and_the_last_removed():
    def change(before, after):
        write = parse_write("patch", MERGE, json.dumps({"status": {"conditions": after}}).encode())
        return status_change(document(conditions=before), write, A, allow_conditions=True)

    assert change(None, [OWN_CONDITION]) == {"conditions": [OWN_CONDITION]}
    assert change([OWN_CONDITION], None) == {"conditions": []}


def test_a_merge_patch_puts_an_object_where_there_was_none():
    assert merge_patch({"a": 1}, {"a": {"b": 2}, "c": {"d": None}}) == {"a": {"b": 2}, "c": {}}


def test_the_limit_on_copies_is_for_all_of_them_together():
    copies = [{"op": "copy", "from": "/spec/big", "path": "/spec/copy"}] * 3
    assert refusal([{"op": "add", "path": "/spec/big", "value": "x" * 100_000}, *copies], JSON_PATCH).code == 413


def test_a_json_patch_gives_the_same_result_when_it_is_tried_again():
    steps = [{"op": "add", "path": "/spec/list", "value": []}, {"op": "add", "path": "/spec/list/-", "value": 1}]
    write = parse_write("patch", JSON_PATCH, json.dumps(steps).encode())
    assert [write.result(CURRENT)["spec"]["list"] for _ in range(2)] == [[1], [1]]


def test_yaml_s_depth_counts_what_is_open_and_no_sibling():
    assert from_yaml(b"[" + b"[]," * 200 + b"]") == [[]] * 200
    assert refusal(b"[[]," * 150 + b"]" * 150, APPLY).code == 413


NAMES = st.sampled_from(["root:a", "root:b", "root:c", "root:d"])
FIELDS = st.sampled_from(["terminators", "initializers", "phase", "conditions", "URL"])
VALUES = st.none() | st.just(RELEASE["terminators"]) | st.lists(NAMES, max_size=4) | NAMES | st.just([KCP_CONDITION])
POINTERS = st.builds(
    "/{}{}".format, FIELDS.map("status/{}".format) | st.just("spec"), st.sampled_from(["", "/0", "/1", "/-"])
)
STEPS = st.fixed_dictionaries(
    {
        "op": st.sampled_from(["add", "remove", "replace", "move", "copy"]),
        "path": POINTERS,
        "from": POINTERS,
        "value": VALUES,
    }
)
WRITES = st.one_of(
    st.tuples(
        st.dictionaries(FIELDS, VALUES, max_size=2).map(lambda s: TYPE | {"status": s}), st.sampled_from([MERGE, APPLY])
    ),
    st.tuples(
        st.dictionaries(FIELDS, VALUES, max_size=2).map(lambda s: {"status": CURRENT["status"] | s}),
        st.just("application/json"),
    ),
    st.tuples(st.lists(STEPS, max_size=3), st.just(JSON_PATCH)),
)


@given(WRITES)
def test_no_accepted_write_changes_anything_but_the_caller_s_entry(write):
    body, media_type = write
    try:
        change = judge(body, media_type)
    except StatusError as error:
        assert error.code == 422  # noqa: PT017 - either outcome is right, and each has its check
        return
    assert change in ({}, RELEASE)
    # What the caller asked for is what is written: nothing of it was silently dropped.
    asked = jsonpatch.apply_patch(CURRENT, body) if media_type == JSON_PATCH else merge_patch(CURRENT, body)
    assert {key: value for key, value in asked["status"].items() if value} == CURRENT["status"] | change
