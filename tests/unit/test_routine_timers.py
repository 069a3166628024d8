"""Routine work shares the daemon's wake-ups."""

import asyncio

from watchdog.daemon.base.routine_timers import end_rests_before, rest


def test_a_tick_ends_only_the_rests_that_are_due_before_the_next_one_and_a_rest_needs_no_tick():
    async def main():
        soon, later = asyncio.ensure_future(rest(1000)), asyncio.ensure_future(rest(3000))
        await rest(0.001)
        end_rests_before(asyncio.get_running_loop().time() + 2000)
        await asyncio.wait_for(soon, 60)
        assert not later.done()

    asyncio.run(main())
