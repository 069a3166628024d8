"""A rank's events are handled one at a time, and never inside the code that reports them."""

import asyncio

from watchdog.daemon.ranks.events import RankEvents


def test_an_event_that_comes_during_another_is_handled_after_it():
    calls = []

    def handle(process):
        calls.append(f"begin {process}")
        if process == "a":
            events.put("c")
        calls.append(f"end {process}")

    async def run():
        for process in "aba":
            events.put(process)
        assert calls == []
        await asyncio.sleep(0)

    events = RankEvents(handle)
    asyncio.run(run())
    assert calls == ["begin a", "end a", "begin b", "end b", "begin c", "end c"]
