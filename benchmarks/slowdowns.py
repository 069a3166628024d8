"""Injects each cause of slow steps at three sizes, beside healthy runs, and scores what meshdog says.

Each slowed loop is run again with the advice applied. What that gains is the true share, against which the forecast is
compared. The loops sleep, or run the stand-in GPU's sleeping kernel, so that four ranks fit on two cores.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.cuda_jobs import ROOT, STAND_IN_GPUS, CudaEnv, CudaForkServer, CudaJob
from harness.daemons import start_nodes
from harness.jobs import ForkServer, Job
from harness.processes import ending_what_is_started
from harness.slow_jobs import slow_script, slowdowns

from watchdog.core.slowdowns.slowdown import Cause

NONE = "none"
# By loop: its cause, and the ranks that must be named, if it is certain which.
LOOPS: dict[str, tuple[str, list[int] | None]] = {
    "slow_input": (Cause.INPUT, [2]),
    "slow_input_everywhere": (Cause.INPUT, [0, 1, 2, 3]),
    "garbage_collection": (Cause.GARBAGE_COLLECTION, None),
    "slow_rank": (Cause.SLOW_RANK, [2]),
    "uneven_work": (Cause.UNEVEN_WORK, []),
    "pipeline_stage": (Cause.PIPELINE_STAGE, [3]),
    "healthy": (NONE, []),
}


class Run(NamedTuple):
    """What one job showed."""

    step_s: float
    found: list[dict[str, Any]]
    stragglers: int


def finish(job: Job, seconds: float) -> Run:
    job.wait(lambda: (job.folder / "step_s").exists(), "the first steps", timeout=120)
    time.sleep(seconds)
    found, stragglers = slowdowns(job), sum(one["kind"] == "straggler" for one in job.nodes[0].incidents(job))
    job.touch("finish")
    if any(job.statuses()):
        raise RuntimeError(job.log())
    return Run(float(job.read("step_s")), found, stragglers)


def print_tables(runs: dict[tuple[str, float], tuple[Run, Run]]) -> None:
    causes, said = [*Cause.ALL, NONE], {loop: Counter[str]() for loop, _ in runs}
    errors, left_over = [], 0
    print("| Injected | Size | Said | Forecast | Gain with the advice | Straggler warnings |\n" + "|---" * 6 + "|")
    for (loop, size), (slowed, fixed) in runs.items():
        first = slowed.found[0] if slowed.found else {"cause": NONE, "ranks": [], "share": 0}
        gain = 1 - fixed.step_s / slowed.step_s if loop != "healthy" else 0
        has_other_ranks = first["cause"] == LOOPS[loop][0] and LOOPS[loop][1] not in (None, first["ranks"])
        said[loop]["other ranks" if has_other_ranks else first["cause"]] += 1
        errors += [abs(first["share"] - gain)] if loop != "healthy" else []
        left_over += bool(fixed.found)
        text = "; ".join(f"{one['cause']} {one['ranks']} {one['share']}" for one in slowed.found) or NONE
        text += f"; after the advice: {fixed.found[0]['cause']} {fixed.found[0]['share']}" if fixed.found else ""
        print(f"| {loop} | {size} | {text} | {first['share']:.1%} | {gain:.1%} | {slowed.stragglers} |")
    causes.append("other ranks")
    print(f"\n| Injected | {' | '.join(causes)} |\n" + "|---" * (1 + len(causes)) + "|")
    for loop, counts in said.items():
        print(f"| {loop} | {' | '.join(str(counts[cause] or '') for cause in causes)} |")
    print(f"\nRight: {sum(counts[LOOPS[loop][0]] for loop, counts in said.items())} of {len(runs)}.")
    if errors:
        print(f"Error of the share: median {statistics.median(errors):.1%}, largest {max(errors):.1%}.")
    print(f"Runs with the advice applied that were still given a cause: {left_over} of {len(runs)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=Path, help="run on the stand-in GPU, from this environment")
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.1, 0.2, 0.35], help="shares of time to waste")
    parser.add_argument("--seconds", type=float, default=15, help="for each run")
    parser.add_argument("--only", default="", help="run only the loops whose name contains this text")
    options = parser.parse_args()
    runs = {}
    with tempfile.TemporaryDirectory() as name, ending_what_is_started(), ThreadPoolExecutor(2) as pool:
        folder, kind, forks = Path(name), Job, None
        if options.cuda:
            env = CudaEnv.read(ROOT / options.cuda, STAND_IN_GPUS)
            variables = {"LD_PRELOAD": ROOT / options.cuda / "stand-in/libcuda.so.1", "STAND_IN_GPU_PROXY": 0}
            kind, forks = CudaJob, CudaForkServer(env.with_variables(**variables))
        nodes, forks = start_nodes(folder), forks or ForkServer()
        for loop in (loop for loop in LOOPS if options.only in loop):
            for size in options.sizes:
                scripts = (slow_script(loop, size, fixed) for fixed in (False, True))
                jobs = [kind(folder, nodes, script, forks=forks, timeouts={}) for script in scripts]
                slowed, fixed = pool.map(finish, jobs, [options.seconds] * 2)
                runs[loop, size] = slowed, fixed
                print(loop, size, [(one["summary"], one["place"]) for one in slowed.found], file=sys.stderr)
    print_tables(runs)


if __name__ == "__main__":
    main()
