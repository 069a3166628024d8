"""Measures the time from a fault in mid-run until both nodes have its warning, on gloo and at default settings.

The fault comes in the step of a fingerprint, once the powers of two have thinned out, so it waits longest for the next.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.daemons import start_nodes
from harness.jobs import ForkServer
from harness.processes import ending_what_is_started
from harness.training_jobs import TrainingJob

SCRIPT = """
net = tensor_parallel(Net()) if FAULT == "drift" else Net()
model = net if FAULT == "drift" else DDP(net)
watchdog.watch(model)
optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", enabled=FAULT == "scaled_nan")
dist.barrier()
began = time.monotonic()
for step in range(10**9):
    fault = FAULT if step >= FIRST else None
    if step == FIRST and LAST:
        Path("step_s").write_text(str((time.monotonic() - began) / step))
        mark("fault")
    inputs = batch(step, 0 if FAULT == "drift" or fault == "seed" else RANK)
    inputs *= torch.nan if LAST and fault in ("nan", "scaled_nan") else 1
    backward(net if fault == "bypass" else model, inputs, scaler.scale)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if fault in ("update", "drift") and step == FIRST and LAST:
        local(net.down.bias).add_(0.001)
    watchdog.beat(step)
    time.sleep(max(0, began + (step + 1) * STEP_S - time.monotonic()))
"""
# The name in the script, the warning, and its culprits.
FAULTS: dict[str, tuple[str, str, list[int]]] = {
    "Bypassed wrapper": ("bypass", "diverged", []),
    "Update on rank 3 only": ("update", "diverged", [3]),
    "Replicated DTensor drifts on rank 3": ("drift", "diverged", [3]),
    "One seed on every rank": ("seed", "same_data", []),
    "NaN on rank 3": ("nan", "nonfinite", [3]),
    "NaN on rank 3, with a GradScaler": ("scaled_nan", "nonfinite", [3]),
}
_SHORTEST_GAP_S = 5.0  # Fingerprints are a power of two of steps apart: the first that takes longer than this.


def script(fault: str, step_s: float) -> str:
    gap = 2 ** max(0, math.floor(math.log2(_SHORTEST_GAP_S / step_s)) + 1)
    return f"FAULT, STEP_S, FIRST = {fault!r}, {step_s}, {3 * gap}\n{SCRIPT}"


def measure(job: TrainingJob, kind: str, culprits: list[int]) -> str:
    """Return a cell of the table, and end the job."""
    job.wait(lambda: (job.folder / "fault").exists(), "the fault", timeout=600, interval=0.2)
    warning = job.warned(kind)
    seconds = time.monotonic() - float(job.read("fault"))
    is_right = [culprit["rank"] for culprit in warning["culprits"]] == culprits and job.kinds() == {kind}
    for process in job.running():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    cell = f"{seconds:.1f} s (steps of {float(job.read('step_s')):.3f} s)"
    return cell if is_right else f"{cell}, wrong: {'; '.join(one['headline'] for one in job.nodes[0].incidents(job))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=float, nargs="+", default=[0.01, 0.3, 2.0], help="seconds for each step")
    parser.add_argument("--only", default="", help="run only the rows whose name contains this text")
    options = parser.parse_args()
    names = [name for name in FAULTS if options.only in name]
    cells: dict[str, list[str]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started(), ThreadPoolExecutor(len(FAULTS)) as pool:
        nodes, forks = start_nodes(Path(folder)), ForkServer()
        for step_s in options.steps:
            # Jobs with long steps mostly sleep, so they can share the machine.
            for together in [names] if step_s >= 0.2 else [[name] for name in names]:
                measuring = {}
                for name in together:
                    fault, kind, culprits = FAULTS[name]
                    job = TrainingJob(Path(folder), nodes, forks, script(fault, step_s), timeouts={})
                    measuring[name] = pool.submit(measure, job, kind, culprits)
                for name, cell in measuring.items():
                    cells[name].append(cell.result())
                    print(f"{name}: {cells[name][-1]}", file=sys.stderr)
    print("| Fault |", " | ".join(f"Steps of {step_s} s" for step_s in options.steps), "|")
    print("|---" * (1 + len(options.steps)) + "|")
    for name in names:
        print(f"| {name} | {' | '.join(cells[name])} |")


if __name__ == "__main__":
    main()
