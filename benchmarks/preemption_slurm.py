"""Runs each callback on a real Slurm up to its time limit, and compares the weights with an unbroken run's."""

import os
import sys
from pathlib import Path

from harness.framework_jobs import FrameworkJob
from harness.processes import ending_what_is_started, wait_for
from harness.sidecars import BIN
from harness.slurm import Slurm, needs_slurm

_REQUEUE = Path(__file__).parents[1] / "examples/requeue.sbatch"
_STEPS = 40
_UNUSED_S = 20  # meshdog stops a job at least this long before its limit, if it has never measured a save.
_MOST_RUNS = 10
_GOES_ON = ("PENDING", "RUNNING", "COMPLETING", "REQUEUED", "CONFIGURING")


def run_job(folder: Path, framework: str, minutes: int) -> bool:
    """Print one framework's row, and return whether its job was requeued and ended with the right weights."""
    length, pace = f"--steps={_STEPS}", f"--step-s={(60 * minutes - _UNUSED_S) / _STEPS}"
    unbroken = FrameworkJob(folder, framework, folder / "unbroken", length, timeouts={}).start_ranks()
    if unbroken.statuses() != [0, 0]:
        sys.exit(f"The unbroken run failed:\n{unbroken.log()}")
    slurm = Slurm(folder)
    env = slurm.env | {"MESHDOG_JOB": None, "MESHDOG_BIND": None, "PATH": f"{BIN}:{os.environ['PATH']}"}
    env |= {"MASTER_ADDR": "n0", "MASTER_PORT": 29500}
    job = FrameworkJob(folder, framework, folder / "checkpoints", length, pace, timeouts={}, **env)
    flags = ["--nodes=2", "--ntasks-per-node=1", f"--time={minutes}", "--output=log0"]
    job.start(*slurm.inside, "sbatch", *flags, _REQUEUE, sys.executable, *job.command, node="any")
    longest_s = 60 * minutes * _MOST_RUNS
    wait_for(lambda: slurm.job().get("JobState", "PENDING") not in _GOES_ON, job.log, longest_s, interval=1)
    fields, saves = slurm.job(), [job.recorded("saves", rank) for rank in range(job.size)]
    is_equal = fields["JobState"] == "COMPLETED" and len(job.digests("weights") | unbroken.digests("weights")) == 1
    repeated = len(steps := job.recorded("steps", 0)) - len(set(steps))
    kinds = sorted({verdict["kind"] for verdict in job.verdicts()})
    cells = (framework, fields["JobState"], fields["Restarts"], *saves, repeated, ", ".join(kinds), is_equal)
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if not is_equal:
        print(job.log(), file=sys.stderr)
    return is_equal and fields["Restarts"] != "0"


def run_on_slurm(folder: Path, frameworks: list[str], minutes: int) -> bool:
    if needs_slurm.args[0]:
        sys.exit(f"--slurm {needs_slurm.kwargs['reason']}")
    print("| Callback | Job | Requeues | Rank 0 saved at | Rank 1 saved at | Steps redone | Verdicts | Same weights |")
    print("|---" * 8 + "|")
    results = []
    for framework in frameworks:
        (own := folder / framework).mkdir()
        with ending_what_is_started():
            results.append(run_job(own, framework, minutes))
    return all(results)
