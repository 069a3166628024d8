"""Counts the attempts that three faults waste, and the nodes wrongly excluded, on a real Slurm of three nodes.

An ordinary user's job of two gloo ranks runs under torchrun on two of the nodes. It needs root, to start Slurm.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.batch_jobs import EXAMPLES, BatchJob
from harness.processes import ending_what_is_started, wait_for
from harness.slurm import Slurm, needs_slurm

_EARLIER_EXAMPLE = "d2252e5:examples/requeue.sbatch"  # The last that requeued on every exit status of 75.
_STALL_S, _GLOO_TIMEOUT_S, _LONGEST_S = 10, 30, 900
_FAULTS = {"hang": "A hang, once", "bug": "A bug at one step", "node": "A CUDA error on one node"}
_CONTENDERS = {"meshdog": "meshdog", "torchrun": "`torchrun --max-restarts`", "requeue": "Requeue on 75"}
_TORCHRUN = """
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
exec torchrun --nnodes=2 --max-restarts="$1" --rdzv-backend=c10d --rdzv-endpoint="$first:29400" \\
  --rdzv-conf=is_host=$((SLURM_NODEID == 0)) --rdzv-id="$SLURM_JOB_ID" train.py
"""
# It saves every 5 steps, and the fault is at step 12. The bad node is the second of the job's first allocation.
_TRAINER = f"""
import datetime, os, time
from pathlib import Path

import torch, torch.distributed as dist

fault, node, saved = os.environ["FAULT"], os.environ["SLURMD_NODENAME"], Path("saved")
with open(f"starts-{{os.environ['SLURM_NODEID']}}", "a") as starts:
    print(node, file=starts)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds={_GLOO_TIMEOUT_S}))
for step in range(int(saved.read_text()) if saved.exists() else 0, 20):
    time.sleep(0.1)
    if step == 12 and fault == "hang" and dist.get_rank() == 1 and not os.path.exists("hung"):
        Path("hung").touch()
        time.sleep(3600)
    if step == 12 and fault == "bug" and dist.get_rank() == 1:
        raise ValueError("a bad batch")
    if step == 12 and fault == "node" and node == Path("starts-1").read_text().split()[0]:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    dist.all_reduce(torch.ones(4))
    if step % 5 == 4 and dist.get_rank() == 0:
        Path("saving").write_text(str(step + 1))
        os.replace("saving", saved)
dist.destroy_process_group()
"""


class Result(NamedTuple):
    ending: str
    attempts: int
    wasted: int  # The attempts after the first that failed too.
    requeues: int
    right_exclusions: int
    wrong_exclusions: int
    seconds: float


def batch_script(contender: str) -> str | None:
    if contender == "requeue":
        return subprocess.check_output(["git", "-C", EXAMPLES, "show", _EARLIER_EXAMPLE], text=True)
    return 'srun "$@"' if contender == "torchrun" else None


def run_job(folder: Path, fault: str, contender: str, limit: int) -> Result:
    slurm = Slurm(folder, nodes=3).add_user()
    env = {"FAULT": fault, "MAX_RESTARTS": limit, "RESTARTS_IN_PLACE": limit, "MESHDOG_TIMEOUT_STALL": _STALL_S}
    if contender == "torchrun":  # By default, its restarted ranks read the last attempt's addresses, and often fail.
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = 1
    job = BatchJob(folder, slurm, script=batch_script(contender), CUDA_VISIBLE_DEVICES="", **env)
    (job.folder / "train.py").write_text(_TRAINER)
    began = time.monotonic()
    job.add_command("launch", _TORCHRUN).submit(command=("launch", limit if contender == "torchrun" else 0))
    wait_for(lambda: not slurm.ask("squeue", "--noheader"), job.log, _LONGEST_S, interval=1)
    state, status, requeues, excluded = job.outcome()
    starts = [(job.folder / f"starts-{index}").read_text().split() for index in range(2)]
    attempts, is_finished = max(map(len, starts)), state == "COMPLETED"
    right = int(fault == "node" and starts[1][0] in excluded)
    ending, wasted = "finished" if is_finished else f"exit {status}", max(0, attempts - 1 - is_finished)
    result = Result(ending, attempts, wasted, requeues, right, len(excluded) - right, time.monotonic() - began)
    print(f"{fault}, {contender}: {result}\n{job.log()}", file=sys.stderr, flush=True)
    return result


def print_row(fault: str, contender: str, results: list[Result]) -> None:
    """Print the range of each count over the trials, and the median time."""
    endings, *counts, seconds = zip(*results, strict=True)
    ending = ", ".join(f"{name} ({endings.count(name)} of {len(endings)})" for name in sorted(set(endings)))
    ranges = ("-".join(map(str, sorted({min(values), max(values)}))) for values in counts)
    cells = (_FAULTS[fault], _CONTENDERS[contender], ending, *ranges, f"{statistics.median(seconds):.0f}")
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=_FAULTS, default=list(_FAULTS))
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=list(_CONTENDERS))
    parser.add_argument("--limit", type=int, default=3, help="the most restarts, and the most requeues (default: 3)")
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    if options.trials < 1 or options.limit < 0:
        parser.error("--trials must be at least 1, and --limit at least 0")
    if needs_slurm.args[0]:
        sys.exit(f"This {needs_slurm.kwargs['reason']}")
    print("| Fault | Retried by | End | Attempts | Wasted | Requeues | Right exclusions | Wrong exclusions | Seconds |")
    print("|---" * 9 + "|")
    for fault in options.faults:
        for contender in options.contenders:
            results = []
            for _ in range(options.trials):
                with tempfile.TemporaryDirectory(prefix="md-") as folder, ending_what_is_started():
                    Path(folder).chmod(0o755)
                    results.append(run_job(Path(folder), fault, contender, options.limit))
            print_row(fault, contender, results)


if __name__ == "__main__":
    main()
