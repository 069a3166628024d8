"""Measures real daemons on loopback: how fast many of them end a crashed job, and whether short jobs cause leaks."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
from harness.daemons import Daemon, start_nodes
from harness.jobs import Job
from harness.processes import clean_env, ending_what_is_started, wait_for

LIGHT_RANK = "for step in steps(together=None, pace=0.2): pass"
SHORT_JOB = """
import os, sys, time, watchdog
watchdog.beat(0)
time.sleep(0.1)
watchdog.beat(1)
if sys.argv[1] == "crash" and os.environ["RANK"] == "1":
    raise ValueError
"""


def crash_among(count: int, runs: int) -> None:
    """Print the time from a rank's SIGKILL until all ranks are gone, in a job on `count` daemons."""
    times = []
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
        nodes = start_nodes(Path(folder), count)
        for run in range(runs):
            job = Job(Path(folder), nodes, LIGHT_RANK, size=2 * count, timeouts={})
            job.watched(count - 1)
            culprit = (run * 13 + 5) % job.size
            os.kill(job.pid(culprit), signal.SIGKILL)
            began = time.monotonic()
            job.statuses()
            times.append(job.ended_at - began)
            job.verdict("crash", [culprit])
    print(f"{count} daemons, {2 * count} ranks, {runs} runs: all ranks gone after a median of", end=" ")
    print(f"{statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f} s), with one verdict on every node\n")


def short_jobs(count: int) -> None:
    """Run `count` short jobs on one daemon, a tenth of which crash, and print the daemon's resource use."""
    print("| Jobs so far | Resident, MiB | Descriptors | Threads | Metric series |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
        node = Daemon(Path(folder), "node0").ready()
        process = psutil.Process(node.process.pid)
        for number in range(count + 1):
            if number % (count // 4) == 0:
                wait_for(lambda: not node.metric("meshdog_jobs"), "jobs to be forgotten", timeout=200, interval=1)
                series = sum(not line.startswith("#") for line in node.get("/metrics").splitlines())
                counts = (process.num_fds(), process.num_threads(), series)
                print(
                    f"| {number} | {process.memory_info().rss / 2**20:.1f} | {' | '.join(map(str, counts))} |",
                    flush=True,
                )
            if number < count:
                env = {"MESHDOG_SOCKET": node.socket, "MESHDOG_JOB": f"job{number}", "WORLD_SIZE": 2}
                command = [sys.executable, "-c", SHORT_JOB, "crash" if number % 10 == 0 else "finish"]
                quietly = {"stderr": subprocess.DEVNULL}
                for rank in [subprocess.Popen(command, env=clean_env(**env, RANK=n), **quietly) for n in range(2)]:
                    rank.wait()
        assert node.log.count("watching job") == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--daemons", type=int, default=32, help="how many daemons; 0 skips the crash")
    parser.add_argument("--runs", type=int, default=5, help="how many crashes")
    parser.add_argument("--jobs", type=int, default=1000, help="how many short jobs; 0 skips them")
    options = parser.parse_args()
    if options.daemons:
        crash_among(options.daemons, options.runs)
    if options.jobs:
        short_jobs(options.jobs)


if __name__ == "__main__":
    main()
