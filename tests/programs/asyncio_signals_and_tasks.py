"""An asyncio loop gets its signal, and holds only the program's tasks."""

import asyncio
import os
import signal

from _training import train


async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await asyncio.to_thread(train)
    os.kill(os.getpid(), signal.SIGTERM)
    await stop.wait()
    print("stopped", len(asyncio.all_tasks()))


asyncio.run(main())
