"""The trainer that every contender runs: `peer_trainer.py TOOL FAULT STEP`."""

import contextlib
import fcntl
import itertools
import os
import sys
import time
from datetime import timedelta

import torch
import torch._dynamo  # Import it now, or DDP would while other jobs are being timed.
import torch.distributed as dist
from trainer_tools import (
    CULPRIT,
    PAUSE_BUDGET_S,
    STEP_S,
    WORLD_SIZE,
    Bare,
    Meshdog,
    NvrxHeartbeats,
    NvrxSections,
    inject_fault,
    write_marker,
)

TOOL, FAULT, FAULT_STEP = sys.argv[1], sys.argv[2], int(sys.argv[3])
RANK = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
STEPS_AFTER_PAUSE = 5


class ShortTimeout(Bare):
    """No watchdog, and a 1 s timeout for collectives. A declared pause uses a group with a longer one."""

    timeout = timedelta(seconds=1)

    def start(self) -> None:
        if FAULT == "declared":
            self.pause_group = dist.new_group(timeout=timedelta(seconds=PAUSE_BUDGET_S))


def train(tool: Bare) -> None:
    dist.init_process_group("gloo", rank=RANK, world_size=WORLD_SIZE, timeout=tool.timeout)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tool.start()
    is_pause = FAULT in ("computing", "declared", "idle")
    for step in range(FAULT_STEP + STEPS_AFTER_PAUSE) if is_pause else itertools.count():
        time.sleep(STEP_S)
        if step == FAULT_STEP and FAULT == "declared":
            with tool.pause():
                if RANK == CULPRIT:
                    inject_fault(FAULT)
                dist.barrier(tool.pause_group)
        elif step == FAULT_STEP and RANK == CULPRIT:
            inject_fault(FAULT)
        # Under no_sync(), the other ranks do not notice that a rank has died, as would be the case with NCCL.
        with model.no_sync() if FAULT == "crash" and step >= FAULT_STEP else contextlib.nullcontext():
            model(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        tool.beat(step)
    write_marker(f"finished-{RANK}", "")
    dist.barrier()
    os._exit(0)  # Tearing down DDP on gloo can hang, and the end of a healthy job is not what is measured.


def main() -> None:
    nvrx = NvrxSections if FAULT == "declared" else NvrxHeartbeats
    tool = {"bare": Bare, "timeout": ShortTimeout, "meshdog": Meshdog, "nvrx": nvrx}[TOOL]()
    write_marker(f"pid-{RANK}", os.getpid())
    with open("gate") as gate:  # The benchmark holds this lock until no other job is starting.
        fcntl.flock(gate, fcntl.LOCK_SH)
    train(tool)


if __name__ == "__main__":
    main()
