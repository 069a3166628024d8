"""The demo's training script: `demo_trainer.py FAULT FAULT_STEP LAST_STEP torch|plain [repeat]`."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import watchdog

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ.get("MESHDOG_RESTART_COUNT", 0))
STEPS_PER_CHECKPOINT = 15


def ddp_step() -> Callable[[int], None]:
    import torch
    import torch.distributed as dist
    import torch.distributed.nn  # DDP imports it later, and it would then keep the process group alive for ever.

    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(step: int) -> None:
        inputs = torch.randn(64, 16)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()

    return train


def wait_for_the_others(step: int) -> None:
    """Wait until every rank has reached this step. It is a barrier made of files, for ranks without torch."""
    Path(f"step-{ATTEMPT}-{step}-{RANK}").touch()
    while not all(Path(f"step-{ATTEMPT}-{step}-{rank}").exists() for rank in range(WORLD_SIZE)):
        time.sleep(0.02)


def load_batch(fault: str) -> None:
    time.sleep(0.05)
    if not fault:
        return
    Path(f"fault-{ATTEMPT}").write_text(str(time.monotonic()))
    if fault == "hang":
        time.sleep(3600)
    elif fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "abort":
        watchdog.abort("loss is NaN")
    elif fault == "desync":
        sys.modules["torch.distributed"].barrier()
    elif fault == "crash":
        raise ValueError("corrupt sample in shard 17")
    else:
        if os.fork() == 0:  # The child keeps gloo's sockets open, so other ranks miss the death, as with NCCL.
            time.sleep(3600)
        os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    fault, fault_step, last_step, backend, *repeat = sys.argv[1:]
    is_faulty = RANK == WORLD_SIZE - 1 and (ATTEMPT == 0 or bool(repeat))
    first_step = int(Path("checkpoint").read_text()) + 1 if Path("checkpoint").exists() else 1
    train = ddp_step() if backend == "torch" else wait_for_the_others
    Path(f"pid-{RANK}").write_text(str(os.getpid()))
    for step in range(first_step, int(last_step) + 1):
        load_batch(fault if step == int(fault_step) and is_faulty else "")
        train(step)
        watchdog.beat(step)
        if step == first_step:
            Path(f"trained-{ATTEMPT}-{RANK}").write_text(f"{step} {time.monotonic()}")
        if RANK == 0 and step % STEPS_PER_CHECKPOINT == 0:
            Path("checkpoint.part").write_text(str(step))
            os.replace("checkpoint.part", "checkpoint")
        if fault == "preempt" and (request := watchdog.should_save()):
            with request:  # After a SIGTERM, leaving this block exits once every rank has saved.
                Path(f"checkpoint-{RANK}").write_text(str(step))
    watchdog.done()
    if backend == "torch":
        # gloo's threads can abort or hang the exit, unless destroy_process_group() drops the group's last reference.
        del train
        gc.collect()
        sys.modules["torch.distributed"].destroy_process_group()


if __name__ == "__main__":
    main()
