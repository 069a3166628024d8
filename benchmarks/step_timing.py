"""Measures what timing a job's steps costs: in the trainer, and on the node that compares the most ranks."""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import msgspec
from harness.daemons import start_nodes
from harness.jobs import ForkServer, Job
from harness.made_up_steps import rank_times
from harness.processes import ending_what_is_started

from watchdog.core.mesh import packets
from watchdog.core.slowdowns.measurement import Measurement
from watchdog.core.slowdowns.orders import NodeTimes
from watchdog.core.slowdowns.schedule import MOST_RANKS, most_steps

# Two ranks on two cores. Each computes in Python, which is the worst case: every sample takes the GIL from it.
SCRIPT = """
    def hook_cpu_s():
        task = next(task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "meshdog\\n")
        return int((task / "schedstat").read_text().split()[0]) / 1e9

    for step in range(STEPS + 50):
        if step == 50:
            began, cpu_s = time.monotonic(), hook_cpu_s()
        for _ in range(1500 if RANK else int(1500 * WORK)):
            sum(range(1000))
        sync()
        watchdog.beat(step)
    seconds = time.monotonic() - began
    Path(f"result-{RANK}").write_text(f"{seconds / STEPS} {(hook_cpu_s() - cpu_s) / seconds}")
"""


def in_the_trainer(runs: int) -> None:
    print(
        "| Job | Step, not timed | Step, timed | Hook's thread, not timed | Hook's thread, timed |\n" + "|---" * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
        nodes, forks = start_nodes(Path(folder)), ForkServer()
        for name, work in (("Equal ranks", 1), ("One rank waits half of the time", 0.5)):
            steps, cpus = ([], []), ([], [])
            for run in range(2 * runs):
                script, env = f"\n    STEPS, WORK = 300, {work}{SCRIPT}", {"MESHDOG_DISABLE_STEP_TIMING": 1 - run % 2}
                job = Job(Path(folder), nodes, script, forks=forks, size=2, timeouts={}, env=env)
                job.statuses()
                step_s, cpu = map(float, job.read("result-0").split())
                steps[run % 2].append(step_s * 1000)
                cpus[run % 2].append(cpu)
            cells = [f"{statistics.median(ms):.2f} ms ({min(ms):.2f}-{max(ms):.2f})" for ms in steps]
            print(
                f"| {name} |", " | ".join([*cells, *(f"{statistics.median(cpu):.1%} of a core" for cpu in cpus)]), "|"
            )


def at_scale(size: int) -> None:
    def slow(rank: int, step: int) -> float:
        return 0.025 * (rank == 5)

    answers = []
    for first in range(0, size, 8):  # Made node by node, so that the memory below is that of the comparison alone.
        times = rank_times(8, most_steps(size), work=slow)
        if first:
            times[5] = times[4]
        times = [msgspec.structs.replace(one, rank=first + index) for index, one in enumerate(times)]
        answers.append(packets.seal(NodeTimes(tuple(times)), [b"key"], b"answer"))
    before_kib, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    measurement = Measurement(size)
    for answer in answers:
        measurement.add(packets.unseal(answer, NodeTimes, [b"key"], b"answer").times)
    result, _ = measurement.analyse()
    mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib) / 1024
    print(f"{size} ranks: {sum(map(len, answers)) / 1e6:.1f} MB, {time.process_time() - began:.1f} s, {mib:.0f} MiB")
    print([(one.cause, one.ranks, one.share) for one in result.found] if result else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=MOST_RANKS)
    options = parser.parse_args()
    at_scale(options.ranks)
    if options.runs:
        in_the_trainer(options.runs)


if __name__ == "__main__":
    main()
