"""The work queue, on virtual time."""

import asyncio
import itertools
import random
from collections import Counter

import pytest

from proxy.client.backend import BackendError
from proxy.client.backoff import Backoff
from proxy.client.workqueue import WorkQueue
from tests.support.clock import elapsed, on_virtual_time


def new_queue(**options):
    """A key's flow is its first letter."""
    return WorkQueue(Backoff(1, 8), flow_of=lambda key: key[0], **options)


async def take(queue, within=0.001, **options):
    try:
        return await asyncio.wait_for(queue.get(**options), within)
    except TimeoutError:
        return None


@pytest.mark.parametrize(
    ("added", "order"),
    [
        pytest.param("a1 a2 a3", "a1 a2 a3", id="first-in-first-out"),
        pytest.param("a1 a2 a1", "a1 a2", id="a-key-is-queued-once"),
        pytest.param("a1 a2 a3 b1 c1 b2", "a1 b1 c1 a2 b2 a3", id="flows-take-turns"),
        pytest.param("a1 b1 a2!", "a2 a1 b1", id="priority-goes-first"),
        pytest.param("a1 a2 a2!", "a2 a1", id="priority-is-raised"),
        pytest.param("a1 a2! a2", "a2 a1", id="priority-is-not-lowered"),
    ],
)
@on_virtual_time
async def test_order(added, order):
    queue, taken = new_queue(), []
    for word in added.split():
        queue.add(word.rstrip("!"), priority=word.count("!"))
    while key := await take(queue):
        taken.append(key)
        queue.done(key)
    assert taken == order.split()


@on_virtual_time
async def test_a_key_that_is_added_while_a_worker_has_it_comes_back_afterwards_with_its_priority():
    queue = new_queue()
    queue.add("a")
    await queue.get()
    queue.add("a", priority=1)
    queue.add("a")
    assert await take(queue) is None
    queue.add("b")
    queue.done("a")
    assert [await take(queue) for _ in range(3)] == ["a", "b", None]


@on_virtual_time
async def test_a_flow_at_its_limit_waits_and_the_others_go_on():
    queue = new_queue(flow_limit=1)
    for key in ("a1", "a2", "b1"):
        queue.add(key)
    assert [await take(queue) for _ in range(3)] == ["a1", "b1", None]
    asyncio.get_running_loop().call_later(1, queue.done, "a1")
    assert await take(queue, within=2) == "a2"


@on_virtual_time
async def test_a_worker_can_be_kept_for_urgent_keys():
    queue = new_queue()
    queue.add("a")
    queue.add_after("b", 5, priority=1)
    assert (await queue.get(min_priority=1), elapsed()) == ("b", 5)


@pytest.mark.parametrize("delays", [(3, 9), (9, 3)])
@on_virtual_time
async def test_the_earliest_delay_wins(delays):
    queue = new_queue()
    for delay in delays:
        queue.add_after("a", delay)
    assert (await queue.get(), elapsed()) == ("a", 3)
    queue.done("a")
    assert await take(queue, within=60) is None


@on_virtual_time
async def test_backoff_doubles_for_each_key_until_it_is_forgotten():
    queue = new_queue()

    async def wait_after_failure(key, error=None):
        started = elapsed()
        queue.add_rate_limited(key, error)
        queue.done(await queue.get())
        return elapsed() - started

    for longest in (1, 2, 4, 8, 8):
        assert 0.8 * longest <= await wait_after_failure("a") <= longest
    assert await wait_after_failure("b") <= 1
    assert 30 <= await wait_after_failure("b", BackendError(429, "", {"retryAfterSeconds": 30})) <= 36
    queue.forget("a")
    assert await wait_after_failure("a") <= 1


@pytest.mark.parametrize("during_the_work", [True, False])
@pytest.mark.parametrize(
    ("add", "fails", "at_once"),
    [
        pytest.param(WorkQueue.add, True, True, id="add-cuts-a-backoff-short"),
        pytest.param(WorkQueue.add_unless_delayed, True, False, id="add-unless-delayed-does-not"),
        pytest.param(WorkQueue.add_unless_delayed, False, True, id="nor-is-it-lost-after-a-success"),
    ],
)
@on_virtual_time
async def test_an_event_and_a_backoff(add, fails, at_once, during_the_work):
    queue = new_queue()
    queue.add("a")
    await queue.get()
    if during_the_work:
        add(queue, "a")
    if fails:
        queue.add_rate_limited("a")
    queue.done("a")
    if not during_the_work:
        add(queue, "a")
    assert (await queue.get(), elapsed() == 0) == ("a", at_once)


@pytest.mark.parametrize("seed", range(30))
@on_virtual_time
async def test_in_any_history_no_add_is_lost_and_no_limit_is_passed(seed):
    chance, queue = random.Random(seed), new_queue(flow_limit=2)
    keys = [flow + number for flow in "abc" for number in "1234"]
    owed, working = set(), set()

    async def worker():
        while True:
            key = await queue.get()
            assert key not in working
            working.add(key)
            owed.discard(key)
            # The limit holds within each of the two priorities.
            assert max(Counter(key[0] for key in working).values()) <= 4
            await asyncio.sleep(chance.random())
            if chance.random() < 0.3:
                owed.add(key)
                queue.add_rate_limited(key)
            working.remove(key)
            queue.done(key)

    async with asyncio.TaskGroup() as tasks:
        workers = [tasks.create_task(worker()) for _ in range(6)]
        for _ in range(200):
            key, priority = chance.choice(keys), chance.randrange(2)
            owed.add(key)
            match chance.randrange(3):
                case 0:
                    queue.add(key, priority)
                case 1:
                    queue.add_unless_delayed(key, priority)
                case 2:
                    queue.add_after(key, chance.random() * 3, priority)
            assert len(queue) <= len(keys)
            await asyncio.sleep(chance.choice([0, 0, 0.1, 0.5]))
        await asyncio.sleep(600)
        for task in workers:
            task.cancel()
    assert (owed, working, len(queue)) == (set(), set(), 0)


@on_virtual_time
async def test_delays_that_end_together_are_spread_over_turns_of_the_loop():
    queue, lengths = new_queue(), [0]
    for number in range(1000):
        queue.add_after(f"a{number}", 5)
    await asyncio.sleep(5)
    for _ in range(50):
        lengths.append(len(queue))
        await asyncio.sleep(0)
    assert lengths[-1] == 1000
    assert max(later - earlier for earlier, later in itertools.pairwise(lengths)) <= 200


@on_virtual_time
async def test_dropped_delays_do_not_pile_up_or_hide_a_later_one():
    queue = new_queue()
    queue.add_after("b", 9000)
    for _ in range(1000):
        queue.add_after("a", 3600)
        queue.forget("a")
    assert len(queue._delays) < 200
    assert (await take(queue, 10_000), elapsed()) == ("b", 9000)


@on_virtual_time
async def test_a_worker_can_be_kept_for_the_least_urgent_keys():
    queue = new_queue()
    queue.add("a1", 0)
    queue.add("a2", -1)
    assert [await take(queue, max_priority=-1) for _ in range(2)] == ["a2", None]
