"""A phase on an async generator covers its pauses, and it and a coroutine work as they would without."""

import asyncio
import inspect

from _training import LONG_S, train

import watchdog


@watchdog.phase("connect")
async def connect():
    await asyncio.sleep(0.01)
    return "connected"


@watchdog.phase("stream")
async def rollouts():
    try:
        print((yield "first"))
        await asyncio.sleep(LONG_S)
        yield "second"
    finally:
        print("closed")


async def main():
    stream = rollouts()
    print(await connect(), await anext(stream), await stream.asend("sent"))
    await stream.aclose()
    print("after closing")


train()
asyncio.run(main())
assert inspect.isasyncgenfunction(rollouts) and inspect.iscoroutinefunction(connect)
