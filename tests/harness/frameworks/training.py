"""The flags and files that the two training scripts in this folder share. Tests and a benchmark run them.

Each rank writes these in the current folder, with its rank at the end of the name:
    pid, socket         Its process id, and its daemon's socket.
    steps               A line for each optimizer step that it finishes, with the step.
    saves               A line for each checkpoint that it begins, with the step.
    weights, unbroken   A digest of the final weights: of the run itself, and of the run that --compare adds.
"""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist

WIDTH, BATCH, BATCHES = 8, 4, 26  # BATCHES is for one rank and one epoch.
ACCUMULATE = 2


def parse_flags(*handlers):
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoints", help="the folder to save in, and to resume from if it has a checkpoint")
    parser.add_argument("--handler", choices=("meshdog", *handlers), default="meshdog", help="what saves on SIGTERM")
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--step-s", type=float, default=0, help="how long to sleep in each step")
    parser.add_argument("--compare", action="store_true", help="then train as many steps again, from the start")
    return parser.parse_args()


def write(name, value, mode="w"):
    with open(f"{name}-{dist.get_rank()}", mode) as file:
        file.write(str(value))


def record(name, step):
    write(name, f"{step}\n", "a")


def announce():
    write("pid", os.getpid())
    write("socket", os.environ.get("MESHDOG_SOCKET", ""))


def samples():
    """Return the data set of two ranks."""
    return torch.randn(2 * BATCHES * BATCH, WIDTH, generator=torch.Generator().manual_seed(1))


def run(train, flags):
    """Call `train(folder, step_s)` once, or with --compare twice, and write the digest of each model it returns."""
    runs = {"weights": (flags.checkpoints, flags.step_s), "unbroken": ("unbroken", 0)}
    for name in ("weights", "unbroken") if flags.compare else ("weights",):
        weights = torch.cat([weight.detach().flatten() for weight in train(*runs[name]).parameters()])
        assert weights.isfinite().all()
        write(name, hashlib.sha256(weights.numpy().tobytes()).hexdigest())
    dist.barrier()
    dist.destroy_process_group()


def pause(step_s):
    time.sleep(step_s / ACCUMULATE)
