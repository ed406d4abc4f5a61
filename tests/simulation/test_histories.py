"""A sample of the random histories. `make simulate` runs 10,000."""

from tests.simulation.histories import failure_of

ONCE_FAILED = (1902, 2048, 2150, 2343, 2403, 6276, 9629)


def test_no_history_breaks_a_promise_and_each_deletion_ends():
    assert [*filter(None, map(failure_of, [*range(300), *ONCE_FAILED]))] == []
