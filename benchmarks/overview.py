"""Measures what the full status and the overview of a hung job of 16,384 ranks cost the daemon.

The ranks' reports are made up, and the roll call's connections are not included.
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
    """Print the size of `work`'s result, its CPU time, and the longest time for which it blocked the event loop."""
    totals, longest = [], []
    for _ in range(5):
        task, marks = asyncio.ensure_future(work()), [time.thread_time()]
        while not task.done():
            await asyncio.sleep(0)
            marks.append(time.thread_time())
        totals.append(marks[-1] - marks[0])
        longest.append(max(after - before for before, after in itertools.pairwise(marks)))
    cpu_ms, blocked_ms = (1000 * statistics.median(times) for times in (totals, longest))
    size_kb = len(task.result()) / 1000
    print(f"{name:26} {size_kb:8,.0f} kB {cpu_ms:7.1f} ms of CPU {blocked_ms:7.1f} ms without yielding")


async def main(view, commands):
    job = MadeUpJob(view, "large")
    answers = [
        msgspec.msgpack.encode(NodeReport(node, Limits(), tuple(view.among(range(8 * n, 8 * n + 8))), hardware=parts))
        for n, (node, parts) in enumerate(view.hardware.items())
    ]
    decoder = msgspec.msgpack.Decoder(NodeReport)

    async def decode():
        reports = []
        for answer in answers:
            reports.append(decoder.decode(answer))
            await asyncio.sleep(0)
        return b"".join(answers)

    async def full_status():
        return json.dumps(await status.job_status(job, view))

    async def new_overview():
        return msgspec.json.encode((await overview_cache.summarise(job, view)).entry)

    async def cached_overview():
        return msgspec.json.encode(await commands.overview(ANYBODY))

    await measure("decoding the roll call", decode)
    await measure("status", full_status)
    await measure("building the overview", new_overview)
    await cached_overview()
    await measure("the cached overview", cached_overview)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(large_view(), folder) as served:
        served.wait(main(served.job.view, served.commands))
