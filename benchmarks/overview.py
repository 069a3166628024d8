"""What an answer about a hung job of 16,384 ranks costs the daemon: the whole status, and the live views' overview.

The ranks' reports are made up, and the roll call's connections are left out.
"""

import asyncio
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness.live_views import MadeUpJob, large_view, serving

from watchdog.core.limits import Limits
from watchdog.core.view import NodeReport
from watchdog.daemon.api import overview_cache, status
from watchdog.daemon.api.commands import ANYBODY


async def measure(name, work):
    """The loop's CPU time in all, and the most of it that passed with no turn for another task."""
    totals, longest = [], []
    for _ in range(5):
        task, marks = asyncio.ensure_future(work()), [time.thread_time()]
        while not task.done():
            await asyncio.sleep(0)
            marks.append(time.thread_time())
        totals.append(marks[-1] - marks[0])
        longest.append(max(after - before for before, after in itertools.pairwise(marks)))
    cpu_ms, held_ms = (1000 * statistics.median(each) for each in (totals, longest))
    print(f"{name:26} {len(task.result()) / 1000:8,.0f} kB {cpu_ms:7.1f} ms of CPU {held_ms:7.1f} ms at a stretch")


async def main(view, control):
    job = MadeUpJob(view, "large")
    answers = [
        msgspec.msgpack.encode(NodeReport(node, Limits(), tuple(view.among(range(8 * n, 8 * n + 8))), hardware=its))
        for n, (node, its) in enumerate(view.hardware.items())
    ]
    decoder = msgspec.msgpack.Decoder(NodeReport)

    async def decode():
        reports = []
        for answer in answers:
            reports.append(decoder.decode(answer))
            await asyncio.sleep(0)
        return b"".join(answers)

    async def whole():
        return json.dumps(await status._status(job, view))

    async def fresh():
        return msgspec.json.encode((await overview_cache.summarise(job, view)).entry)

    async def kept():
        return msgspec.json.encode(await control.overview(ANYBODY))

    await measure("decoding the roll call", decode)
    await measure("status", whole)
    await measure("overview, a new reading", fresh)
    await kept()
    await measure("overview, the kept one", kept)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(large_view(), folder) as served:
        served.wait(main(served.view, served.control))
