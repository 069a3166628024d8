"""Measures `should_save()`: what a call costs, how soon a save begins, and whether failing daemons can split one."""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import save_faults
from harness.daemons import Daemon, start_nodes
from harness.jobs import ForkServer, Job
from harness.processes import ending_what_is_started
from harness.saves import ask_to_save, training
from overhead import call_cost, spread

TIMED = "train_and_save(pace={step_s}, save=lambda: mark(f'began-{{RANK}}'))"
_SPARE_S = 0.5  # The target is two steps plus this.


def cost(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    node = Daemon(folder, "node0").ready()
    yield "| Measure | Median (range) |\n|---|---|"
    for arguments in ("", 'every="15m"'):
        for measure, figure in call_cost(node, f"should_save({arguments})", "should_save", "every=None", arguments):
            yield f"| {measure} | {figure} |"


def delay_s(job: Job, ask: Callable[[Daemon, Job], dict[str, object]], step_s: float) -> float:
    """Ask at a random moment, on the node that does not lead, and return the time until the last rank began to save."""
    time.sleep(random.uniform(0.2, 0.2 + step_s))
    asked_at = time.monotonic()
    answer = ask(job.nodes[-1], job)
    assert answer["saved"], answer
    return max(float(job.read(f"began-{rank}")) for rank in range(job.size)) - asked_at


def delay(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    nodes, forks = start_nodes(folder), ForkServer()
    yield "| Step | Target | From the request on the daemon's socket | From the start of `meshdog save` |"
    yield "|---|---|---|---|"
    for step_s in options.steps:
        with ending_what_is_started():
            job = training(Job(folder, nodes, TIMED.format(step_s=step_s), forks=forks, timeouts={}))
            times = [[delay_s(job, ask, step_s) for _ in range(options.runs)] for ask in (save_faults.ask, ask_to_save)]
        figures = " | ".join(spread(values, 3, " s") for values in times)
        yield f"| {step_s:g} s | {2 * step_s + _SPARE_S:g} s | {figures} |"


PARTS = {"cost": cost, "delay": delay, "faults": save_faults.run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--steps", type=float, nargs="+", default=[0.01, 0.1, 1], help="delay: step lengths in seconds")
    parser.add_argument("--runs", type=int, default=20, help="delay: requests for each figure")
    parser.add_argument("--requests", type=int, default=1000, help="faults: requests over all jobs")
    parser.add_argument("--faults", nargs="+", choices=save_faults.FAULTS, help="faults: only these")
    parser.add_argument("--seed", type=int, default=0, help="faults: the seed of the choice of faults")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if "faults" in (options.parts or PARTS) and os.geteuid() != 0:
        parser.error("faults needs root, for network namespaces; name the other parts")
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
            for line in PARTS[name](Path(folder), options):
                print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
