"""The daemon's helpers for asyncio tasks."""

import asyncio

import pytest

from watchdog.daemon.base.tasks import map_concurrently


@pytest.mark.parametrize(("count", "expected_tasks"), [(0, 0), (2, 2), (50, 4)])
def test_concurrent_calls_keep_their_order_and_use_no_more_tasks_than_the_limit(count, expected_tasks):
    tasks = set()

    async def double(number):
        tasks.add(asyncio.current_task())
        for _ in range(count - number):  # Later calls finish first.
            await asyncio.sleep(0)
        return 2 * number

    assert asyncio.run(map_concurrently(double, range(count), 4)) == [2 * number for number in range(count)]
    assert len(tasks) == expected_tasks
