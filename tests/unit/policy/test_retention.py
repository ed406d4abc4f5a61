import pytest

from proxy.deletion.policy import retention
from proxy.deletion.policy.facts import Descendant, Lineage, Presence
from tests.support.facts import DAY, A, B, absent, at, facts, known, living, retained, times

ABOVE = {"lineage_above": Lineage((B,))}
GRANTS = known(B, retain_children="2h")


@pytest.mark.parametrize(
    ("given", "recorded", "expected"),
    [
        pytest.param(facts(types=known(retain="2h")), {A: "1h"}, {A: "2h"}, id="longer"),
        pytest.param(facts(types=known(retain="1h")), {A: "2h"}, {A: "1h"}, id="shorter"),
        pytest.param(facts(types=known(retain="1h", settles_in=1)), {A: "2h"}, {A: "2h"}, id="shorter-and-not-settled"),
        pytest.param(
            facts(types=known(retain="90m", recent=[known(retain="2h")])), {}, {A: "2h"}, id="longer-a-moment-ago"
        ),
        pytest.param(
            facts(types=known(retain="10h", settles_in=1)), {A: "9h"}, {A: "10h"}, id="by-length-and-not-by-spelling"
        ),
        pytest.param(facts(types=known(retain="0")), {}, {}, id="zero"),
        pytest.param(facts(types=absent(Presence.REMOVED)), {A: "1h"}, {}, id="removed"),
        pytest.param(facts(types=absent(Presence.REMOVED, settles_in=1)), {A: "1h"}, {A: "1h"}, id="just-removed"),
        pytest.param(facts(types=absent(Presence.SWEPT)), {A: "1h"}, {A: "1h"}, id="swept"),
        pytest.param(facts(), {B: "1h"}, {}, id="no-longer-extended"),
        pytest.param(
            facts(lineage=Lineage((A,), complete=False)), {A: "1h", B: "1h"}, {B: "1h"}, id="a-type-between-is-missing"
        ),
        pytest.param(facts(types=known(settles_in=1)), {B: "1h"}, {B: "1h"}, id="a-type-between-has-just-changed"),
        pytest.param(facts(types=GRANTS, **ABOVE), {}, {B: "2h"}, id="from-above"),
        pytest.param(facts(types=known(B, retain="2h"), **ABOVE), {}, {}, id="an-ancestor-s-own"),
        pytest.param(facts(types=known(retain_children="2h")), {}, {}, id="only-for-its-children"),
        pytest.param(facts(types=GRANTS), {B: "2h"}, {}, id="no-longer-above"),
        pytest.param(
            facts(types=GRANTS, lineage_above=Lineage(complete=False)),
            {B: "2h"},
            {B: "2h"},
            id="a-type-above-is-missing",
        ),
    ],
)
def test_a_living_workspace_s_retention(given, recorded, expected):
    assert retention.own_retention(given, recorded, may_lift=True) == expected


@pytest.mark.parametrize(
    ("types", "descendant", "expected"),
    [
        pytest.param(known(B, retain="2h"), Descendant(None, Lineage((B,)), True), {B: "2h"}, id="its-type"),
        pytest.param(known(B, retain="2h"), Descendant(None, Lineage((B,)), False), {}, id="deleted-earlier"),
        pytest.param(known(B), Descendant(living(retention={B: "2h"}), Lineage(), True), {B: "2h"}, id="its-record"),
        pytest.param(
            absent(Presence.SWEPT, B),
            Descendant(living(retention={B: "2h"}), Lineage(), True),
            {B: "2h"},
            id="swept-type",
        ),
        pytest.param(
            GRANTS, Descendant(living(retention={B: "2h"}), Lineage(), True), {}, id="only-if-deleted-by-itself"
        ),
    ],
)
def test_what_a_descendant_adds_to_a_deletion(types, descendant, expected):
    given = facts(types=types, descendants=(descendant,))
    assert retention.subtree_retention(given, living(retention={A: "1h"})) == {A: "1h"} | expected


@pytest.mark.parametrize(
    ("types", "value", "expected"),
    [
        pytest.param(known(retain="2h"), "1h", {A: "1h"}, id="fixed-at-the-deletion"),
        pytest.param(known(retain="2h"), "soon", {A: "2h"}, id="corrected"),
        pytest.param(known(retain_children="2h"), "soon", {A: "2h"}, id="corrected-above"),
        pytest.param(known(retain="2h", settles_in=1), "soon", {A: "soon"}, id="not-settled"),
        pytest.param(known(), "soon", {}, id="taken-off"),
        pytest.param(absent(Presence.REMOVED), "soon", {}, id="removed"),
    ],
)
def test_after_a_deletion_only_an_unreadable_value_changes(types, value, expected):
    assert retention.corrected(facts(types=types), {A: value}) == expected


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        pytest.param({}, at(3600), id="its-length-again"),
        pytest.param({"retention": {A: "1h", B: "30d"}}, at(DAY), id="at-most-a-day"),
        pytest.param({"retention": {}}, at(DAY), id="it-had-no-length"),
        pytest.param({"retained_until": at(-5)}, None, id="seen"),
        pytest.param({"retained_until": None}, None, id="no-end"),
        pytest.param({"retention_ended": True}, None, id="terminators-may-have-run"),
        pytest.param({"purged": True}, None, id="purged"),
        pytest.param({"under_legal_hold": True}, None, id="a-legal-hold-was-cleared"),
    ],
)
def test_an_end_that_was_not_seen_is_postponed(fields, end):
    record = retained(**{"retained_until": at(-6)} | fields)
    assert retention.postponed_end(facts(times=times(reached=-1, watched_since=-5)), record) == end


def test_correcting_one_value_keeps_the_others():
    assert retention.corrected(facts(types=known(B, retain="2h")), {A: "3h", B: "soon"}) == {A: "3h", B: "2h"}
