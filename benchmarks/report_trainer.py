"""The job of report_accuracy.py. It starts slowly, evaluates, saves, hangs once and resumes, and logs when.

Rank 0 appends `PART TIME [STEP]` to the file `truth` as each stretch of time ends.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

STARTUP_S, STEP_S, SAVE_S, EVALUATION_S = 2.0, 0.1, 1.5, 2.0
STEPS, SAVE_EVERY, EVALUATE_AT, HANG_AT = 160, 50, 70, 90
STYLE, ON_GPU = os.environ["STYLE"], bool(os.environ.get("ON_GPU"))
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if STYLE != "unchanged":
    import watchdog


def log(part: str, step: object = "", at: float | None = None) -> None:
    if RANK == 0:
        with open("truth", "a") as file:
            print(part, at or time.time(), step, file=file)


def started_at() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def phase(name: str, protect: bool) -> Iterator[None]:
    with watchdog.phase(name, protect=protect) if STYLE != "unchanged" else contextlib.nullcontext():
        yield


def together() -> None:
    dist.all_reduce(value := torch.ones(1, device=device))
    value.cpu()


def save(next_step: int) -> None:
    """Rank 0 saves alone, and the others wait for it."""
    if RANK == 0:
        with phase("checkpoint", protect=True):
            time.sleep(SAVE_S)
            Path("checkpoint").write_text(str(next_step))
    together()


log("restarting", at=started_at())
device = torch.device("cuda", RANK) if ON_GPU else torch.device("cpu")
if ON_GPU:
    from cuda_helpers import gpu_work

    torch.cuda.set_device(device)
# torchrun keeps its store across a restart, with the addresses of the old ranks in it.
store, _, _ = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"hung-{os.path.exists('hung')}", store)
dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=RANK, world_size=WORLD)
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
first = int(Path("checkpoint").read_text()) if os.path.exists("checkpoint") else 0
time.sleep(STARTUP_S)
together()
log("startup")
for step in range(first, STEPS):
    if step == HANG_AT and RANK == WORLD - 1 and not os.path.exists("hung"):
        Path("hung").touch()
        time.sleep(3600)
    if ON_GPU:  # The host runs ahead, and waits for the GPU only now and then.
        gpu_work(STEP_S)
        dist.all_reduce(torch.ones(1, device=device))
        if step % 5 == 4:
            torch.cuda.synchronize()
    else:
        time.sleep(STEP_S)
        together()
    optimizer.step()
    if STYLE != "unchanged":
        watchdog.beat(step if STYLE == "labels" else None)
    if not ON_GPU or step % 5 == 4:
        log("training", step)
    if step + 1 == EVALUATE_AT:
        with phase("evaluation", protect=False):
            time.sleep(EVALUATION_S)
        log("phases" if STYLE != "unchanged" else "training", step)
    if (step + 1) % SAVE_EVERY == 0:
        save(step + 1)
        log("saving" if STYLE != "unchanged" else "training", step)
if RANK == 0:
    Path("exiting").write_text(str(os.getpid()))
dist.destroy_process_group()
