"""Puts meshdog's callbacks, and Lightning's and Transformers' own SIGTERM handlers, through the same preemption.

Two nodes train on gloo under torchrun, each with one rank and a loader worker. At a random moment one node gets
SIGTERM, and after the grace period SIGKILL. The nodes take turns. With --slurm, the callbacks run up to a time limit.
"""

import argparse
import contextlib
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
from harness.framework_jobs import FrameworkJob
from harness.processes import ending_what_is_started, is_running
from harness.sidecars import RUN
from preemption_checkpoints import READERS, Checkpoint
from preemption_slurm import run_on_slurm

HANDLERS = {  # By name: the framework, and the --handler of its script.
    "lightning-meshdog": ("lightning", "meshdog"),
    "lightning-own": ("lightning", "own"),
    "lightning-on-exception": ("lightning", "on-exception"),
    "transformers-meshdog": ("transformers", "meshdog"),
    "transformers-jit": ("transformers", "own"),
}
TARGETS = ("launcher", "rank", "all")  # The node's first process as on Kubernetes, its rank, or all as on Slurm.
_STEP_S = 0.2
_MOMENT_S = 3  # The signal comes within this time of the third step. It is longer than an epoch.
_AFTER_KILL_S = 10  # For the other node to notice that its peer has gone.
_BEFORE_KILL_S = 1  # Look for a hung rank this early, because torchrun sends its own SIGKILL after 30 s too.
_AT_ONCE = 4  # Trials that overlap. Only one starts or trains at a time, and the others wait for their ends.
_starting = threading.Lock()


@dataclass(frozen=True)
class Outcome:
    """What one trial ended with. Each pair has the preempted node first."""

    node: int
    checkpoint: Checkpoint | None
    saves: tuple[list[int], ...]  # The steps at which each rank began a save.
    last_step: int
    hung: bool  # A rank was still there just before the SIGKILL, or on the other node some time after it.
    statuses: tuple[int | None, ...]


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def family(*parents: psutil.Process) -> list[psutil.Process]:
    """Return the processes and their descendants."""
    found = list(parents)
    for parent in parents:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += parent.children(recursive=True)
    return found


def wait_until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)


def run_trial(folder: Path, name: str, target: str, trial: int, options: argparse.Namespace) -> Outcome:
    (framework, handler), node = HANDLERS[name], (trial + 1) % 2
    order, checkpoints = (node, 1 - node), folder / f"{name}-{target}-{trial}"
    with _starting:
        job = FrameworkJob(folder, framework, checkpoints, f"--handler={handler}", f"--step-s={_STEP_S}", timeouts={})
        job.start_torchruns(RUN if handler == "meshdog" else ())
        job.wait(lambda: all(len(job.recorded("steps", rank)) >= 3 for rank in order), "the third step")
        launchers = [psutil.Process(process.pid) for process in job.processes]
        ranks = [psutil.Process(int(job.read(f"pid-{rank}"))) for rank in range(job.size)]
        time.sleep(random.Random(f"{options.seed}-{trial}").uniform(0, _MOMENT_S))
        nodes = [family(launcher) for launcher in launchers]
        send({"launcher": [launchers[node]], "rank": [ranks[node]], "all": nodes[node]}[target], signal.SIGTERM)
        kill_at = time.monotonic() + options.grace
    wait_until(lambda: not is_running(ranks[node].pid), kill_at - _BEFORE_KILL_S)
    hung = is_running(ranks[node].pid)
    wait_until(lambda: job.processes[node].poll() is not None and not is_running(ranks[node].pid), kill_at)
    send(family(*nodes[node]), signal.SIGKILL)
    wait_until(lambda: all(process.poll() is not None for process in job.processes), kill_at + _AFTER_KILL_S)
    hung |= is_running(ranks[1 - node].pid)
    statuses = tuple(job.processes[index].poll() for index in order)
    send(family(*nodes[1 - node]), signal.SIGKILL)
    saves = tuple(job.recorded("saves", rank) for rank in order)
    last_step = max(job.recorded("steps", rank)[-1] for rank in order)
    outcome = Outcome(node, READERS[framework](checkpoints), saves, last_step, hung, statuses)
    print(f"{name}, {target}, {job.folder.name}: {outcome}", file=sys.stderr)
    return outcome


def counted(values: Iterable[object]) -> str:
    return ", ".join(f"{value} (x{count})" for value, count in Counter(values).most_common())


def row(name: str, target: str, outcomes: list[Outcome]) -> str:
    def share(test: Callable[[Outcome], object]) -> str:
        return f"{sum(bool(test(outcome)) for outcome in outcomes)}/{len(outcomes)}"

    cells = (
        name,
        target,
        share(lambda outcome: outcome.checkpoint),
        share(lambda outcome: outcome.checkpoint and outcome.checkpoint.is_complete),
        share(lambda outcome: outcome.saves[0] and outcome.saves[0] == outcome.saves[1]),
        share(lambda outcome: outcome.hung),
        counted(outcome.last_step - outcome.checkpoint.step if outcome.checkpoint else "all" for outcome in outcomes),
        counted("/".join(map(str, outcome.statuses)).replace("None", "running") for outcome in outcomes),
    )
    return f"| {' | '.join(cells)} |"


def compare(folder: Path, options: argparse.Namespace) -> None:
    cells = [(name, target) for name in options.handlers for target in options.targets]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        # Take turns, so that a change in the machine's load affects every handler alike.
        rounds = [
            {cell: pool.submit(run_trial, folder, *cell, trial, options) for cell in cells}
            for trial in range(options.trials)
        ]
    print("| Handler | SIGTERM to | Loads | Complete | Both ranks saved, at one step | Hung | Steps lost | Exits |")
    print("|---" * 8 + "|")
    for cell in cells:
        print(row(*cell, [futures[cell].result() for futures in rounds]))
    print("\nComplete: it has all that an exact resume needs. Exits: of the preempted node, then of the other.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=6, help="for each handler and target")
    parser.add_argument("--handlers", nargs="+", choices=HANDLERS, default=list(HANDLERS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS[:2], help="what gets the SIGTERM")
    parser.add_argument("--grace", type=float, default=30, help="seconds from SIGTERM to SIGKILL")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slurm", action="store_true", help="run the callbacks on Slurm instead; needs root")
    parser.add_argument("--minutes", type=int, default=1, help="Slurm's time limit; a busy machine needs more")
    parser.add_argument("--keep", action="store_true", help="keep the folder with the logs and checkpoints")
    options = parser.parse_args()
    if min(options.trials, options.grace, options.minutes) <= 0:
        parser.error("--trials, --grace and --minutes must be positive")
    print(", ".join(f"{package} {version(package)}" for package in ("torch", "lightning", "transformers")) + "\n")
    with contextlib.ExitStack() as stack:
        name = tempfile.mkdtemp(prefix="md-") if options.keep else stack.enter_context(tempfile.TemporaryDirectory())
        (folder := Path(name)).chmod(0o755)
        print(f"The logs are in {folder}", file=sys.stderr)
        stack.enter_context(ending_what_is_started())
        frameworks = [HANDLERS[name][0] for name in options.handlers if name.endswith("meshdog")]
        if not options.slurm:
            compare(folder, options)
        elif not run_on_slurm(folder, frameworks, options.minutes):
            sys.exit(1)


if __name__ == "__main__":
    main()
