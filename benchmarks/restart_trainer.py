"""The trainer of restarts.py: `restart_trainer.py TOOL TIMEOUT_S`. It resumes from a checkpoint, and never finishes.

Its last rank injects the fault that the benchmark writes to the file `inject`.
"""

import contextlib
import itertools
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from trainer_tools import CULPRIT, STEP_S, Bare, Meshdog, NvrxHeartbeats, inject_fault, write_marker

TOOL, TIMEOUT_S, RANK = sys.argv[1], float(sys.argv[2]), int(os.environ["RANK"])


def take_fault() -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return Path("inject").rename("injected").read_text()
    return None


def main() -> None:
    write_marker(f"started-{os.getpid()}", RANK)
    tool = {"timeout": Bare, "meshdog": Meshdog, "nvrx": NvrxHeartbeats}[TOOL]()
    dist.init_process_group("gloo")
    model, first_step = torch.nn.Linear(32, 32), 0
    if os.path.exists("checkpoint"):
        weights, first_step = torch.load("checkpoint")
        model.load_state_dict(weights)
    dist.barrier()  # The ranks start further apart than the short timeout allows.
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT_S)) if TOOL == "timeout" else None
    tool.start()
    for step in itertools.count(first_step):
        time.sleep(STEP_S)
        if RANK == CULPRIT and (fault := take_fault()):
            inject_fault(fault)
        model(torch.randn(8, 32)).square().mean().backward()
        # DDP and torch.optim import torch._dynamo, which would double the time that every tool's ranks take to start.
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=group)
            parameter.data -= 0.01 * parameter.grad
        model.zero_grad()
        if step == first_step:
            write_marker(f"stepped-{os.getpid()}", time.monotonic())
        tool.beat(step)
        if RANK == 0:
            torch.save((model.state_dict(), step + 1), "checkpoint.part")
            os.replace("checkpoint.part", "checkpoint")


if __name__ == "__main__":
    main()
