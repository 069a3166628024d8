"""The work for views takes turns on the event loop, runs in one thread, and is shared by those who ask at once."""

import asyncio
import itertools
import threading
import weakref
from types import SimpleNamespace

import msgspec
import pytest
from harness.dispatchers import on_a_loop, wait

from watchdog.core.samples import Phase
from watchdog.daemon.base import low_priority
from watchdog.daemon.base.gradual_freeing import freed_gradually
from watchdog.daemon.base.json_chunks import CHUNK_BYTES, json_chunks
from watchdog.daemon.base.low_priority import SharedCall, compute_in_order, give_way
from watchdog.daemon.base.tasks import compute


@on_a_loop
async def test_all_views_together_get_one_turn_in_a_pass_of_the_loop(monkeypatch):
    clock, work_by_pass = SimpleNamespace(ms=0), [0]
    monkeypatch.setattr(low_priority, "clock", lambda: clock.ms / 1000)

    async def view():
        for _ in range(30):
            await give_way()
            clock.ms += 1
            work_by_pass[-1] += 1

    views = asyncio.gather(*(view() for _ in range(10)))
    while not views.done():
        await asyncio.sleep(0)
        work_by_pass.append(0)
    assert sum(work_by_pass) == 300
    assert max(work_by_pass) <= 5


@on_a_loop
async def test_views_wait_for_each_other_and_the_judge_waits_for_none():
    began, may_end = [], threading.Event()

    def view():
        began.append(True)
        may_end.wait(60)

    views = asyncio.gather(*(compute_in_order(view) for _ in range(3)))
    await wait(lambda: began)
    assert (await compute(lambda: "verdict"), len(began)) == ("verdict", 1)
    may_end.set()
    await views
    assert len(began) == 3


@on_a_loop
async def test_all_who_ask_during_a_call_share_the_next_even_if_it_fails_or_one_gives_up():
    calls, may_end = [], asyncio.Event()

    async def call():
        calls.append(True)
        await may_end.wait()
        if len(calls) == 1:
            raise OSError
        return len(calls)

    shared = SharedCall(call)
    first = asyncio.ensure_future(shared.result())
    await wait(lambda: calls)
    impatient, *later = (asyncio.ensure_future(shared.result()) for _ in range(50))
    await asyncio.sleep(0)
    impatient.cancel()
    may_end.set()
    assert await asyncio.gather(*later) == [2] * 49
    assert isinstance(first.exception(), OSError)


NODE = msgspec.Raw(msgspec.json.encode({"node": "é" * 1000}))
VALUES = {
    "empty": {"a": [], "b": {}, 'c"': None},
    "numbers as keys": {1: {2: 3}},
    "deep": [[[[[[[1, {"a": (2, float("inf"))}]]]]]], Phase("save")],
    "large": {"result": {"jobs": [{"job": "a", "node_details": [NODE] * 500}]}},
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
@on_a_loop
async def test_chunks_are_small_and_add_up_to_the_json(value):
    chunks = [chunk async for chunk in json_chunks(value, end=b"\n")]
    assert b"".join(chunks) == msgspec.json.encode(value) + b"\n"
    assert max(map(len, chunks)) < 2 * CHUNK_BYTES


@on_a_loop
async def test_a_large_dict_that_a_thread_drops_is_freed_over_many_passes_of_the_loop():
    held = [freed_gradually({number: asyncio.Event() for number in range(1000)})]
    alive, counts = weakref.WeakSet(held[0].values()), [1000]
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    for _ in range(100):
        counts.append(len(alive))
        await asyncio.sleep(0)
    assert counts[-1] == 0
    assert max(before - after for before, after in itertools.pairwise(counts)) < 100
