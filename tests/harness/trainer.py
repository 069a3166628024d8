"""What the tests' training scripts share. Each script starts with `from trainer import *`."""

import ctypes
import os
import signal
import subprocess  # noqa: F401
import sys  # noqa: F401
import threading
import time
from pathlib import Path

import watchdog

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAST = RANK == WORLD - 1
STALL = float(os.environ["TEST_STALL"])
LONG = 3 * STALL + 0.5
FAULT_STEP = 12
Path(f"pid-{RANK}").write_text(str(os.getpid()))

if os.environ["TEST_TORCH"] == "1":
    import torch
    import torch.distributed as dist

    BACKEND = os.environ.get("TEST_BACKEND", "gloo")
    DEVICE = torch.device("cpu")
    if "nccl" in BACKEND:
        from cuda_helpers import *  # noqa: F403
        from cuda_helpers import choose_gpu
        from cuda_steps import *  # noqa: F403

        DEVICE = choose_gpu(RANK, WORLD)
        watchdog.init()  # Before the first group, so that it turns an older torch's recorder on.
    if os.environ.get("TEST_OWN_GROUP") != "1":
        dist.init_process_group(BACKEND)

    def sync(group=None):
        dist.all_reduce(value := torch.ones(4, device=DEVICE), group=group)
        value.cpu()  # NCCL's call returns at once, and the rank waits only when it reads the result.

    def spin(group=None):
        """As NCCL's waiters do."""
        work = dist.all_reduce(torch.ones(4, device=DEVICE), group=group, async_op=True)
        while not work.is_completed():
            pass
else:
    _round = 0

    def sync():
        """A barrier that no watchdog can see into."""
        global _round
        _round += 1
        Path(f"sync-{_round}-{RANK}").touch()
        while not all(os.path.exists(f"sync-{_round}-{rank}") for rank in range(WORLD)):
            time.sleep(0.02)


def mark(name):
    Path(f"{name}.{RANK}").write_text(str(time.monotonic()))
    os.replace(f"{name}.{RANK}", name)


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def steps(count=10**9, together=sync, pace=0.03):
    for step in range(count):
        time.sleep(pace)
        yield step
        if together:
            together()
        watchdog.beat(step)


def faulty(step, rank=WORLD - 1):
    if hit := (step, rank) == (FAULT_STEP, RANK):
        mark("fault")
    return hit


def train(fault, together=sync):
    for step in steps(together=together):
        if faulty(step):
            fault()


def warm_up(count=12, together=sync):
    for _ in steps(count, together):
        pass


def save_if_asked(step, every=None, save=lambda: None):
    """A save adds its step, its reason and whether it is a stop to the rank's file `saves-RANK`."""
    if request := watchdog.should_save(every):
        with request:
            save()
            with open(f"saves-{RANK}", "a") as file:
                print(step, request.reason, request.stop, file=file)


def train_and_save(together=sync, pace=0.03, **options):
    for step in range(10**9):
        time.sleep(pace)
        if together:
            together()
        watchdog.beat(step)
        save_if_asked(step, **options)
        if step == 3:
            Path(f"socket-{RANK}").write_text(os.environ.get("MESHDOG_SOCKET", "none"))


def sleep_for_ever():
    while True:
        time.sleep(3600)


def compute(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(range(1000))


def compute_natively(seconds):
    """Burn a core in one native call, with the GIL released."""
    libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    threading.Timer(seconds, libc.pthread_spin_unlock, [lock]).start()
    libc.pthread_spin_lock(lock)


def write_slowly(name, seconds):
    until = time.monotonic() + seconds
    with open(name, "wb", buffering=0) as file:
        while time.monotonic() < until:
            file.write(b"x" * 4096)
            time.sleep(0.1)
        file.write(b"whole")


def keep_sockets_open():
    """So that gloo's peers notice a death as little as NCCL's do."""
    if (pid := os.fork()) == 0:
        sleep_for_ever()
    Path("keeper").write_text(str(pid))


def die_silently(number=signal.SIGKILL):
    keep_sockets_open()
    os.kill(os.getpid(), number)


def train_until_told(fault=sleep_for_ever, together=sync, rank=WORLD - 1):
    """The file `strike` brings the fault on one rank, and the file `finish` a clean end on all."""
    for _ in steps(together=together):
        if rank == RANK and os.path.exists("strike") and not os.path.exists("fault"):
            mark("fault")
            fault()
        stop = torch.tensor([float(os.path.exists("finish"))], device=DEVICE)
        dist.all_reduce(stop)
        if stop:
            break
