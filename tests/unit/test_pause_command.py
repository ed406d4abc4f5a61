from datetime import timedelta

import pytest

from proxy.api.durations import now
from proxy.api.records import State
from proxy.reports.status_row import Surroundings, row_of
from tests.support.pairs import THEN, pair, record
from vwgate.ops.pause import waits_for_resume

RETAINED = {"state": State.RETAINED, "retention": {"root:t": "1h"}}


@pytest.mark.parametrize(
    ("fields", "counted"),
    [
        pytest.param(RETAINED | {"retained_until": THEN}, True, id="past-its-end"),
        pytest.param(RETAINED | {"retained_until": now() + timedelta(days=9)}, False, id="within-retention"),
        pytest.param(RETAINED | {"retained_until": THEN, "under_legal_hold": True}, False, id="legal-hold"),
        pytest.param({"state": State.RETAINED, "retention": {"root:t": "a week"}}, False, id="unreadable-retention"),
        pytest.param({"state": State.RETAINED}, True, id="kept-only-by-the-pause"),
        pytest.param({"state": State.HELD}, True, id="held"),
        pytest.param({"state": State.UNDELETING}, False, id="coming-back"),
    ],
)
def test_resume_counts_the_deletions_that_go_on(fields, counted):
    assert waits_for_resume(row_of(pair(record(**fields)), Surroundings("root:a"), now())) is counted
