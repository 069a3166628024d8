"""Timers for routine work, which the daemon's tick runs a little early. A wake-up costs more than most such work."""

import asyncio
from weakref import WeakKeyDictionary

_waiting: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[asyncio.Event, float]] = WeakKeyDictionary()


async def rest(seconds: float, wake: asyncio.Event | None = None) -> None:
    """Sleep for `seconds`, or only until the last tick before that, or until `wake` is set."""
    loop, wake = asyncio.get_running_loop(), wake or asyncio.Event()
    waiting, timer = _waiting.setdefault(loop, {}), loop.call_later(seconds, wake.set)
    waiting[wake] = timer.when()
    try:
        await wake.wait()
    finally:
        timer.cancel()
        del waiting[wake]


def end_rests_before(next_tick_at: float) -> None:
    """End the rests that would otherwise wake the daemon before its next tick."""
    for wake, due_at in _waiting.get(asyncio.get_running_loop(), {}).items():
        if due_at < next_tick_at:
            wake.set()
