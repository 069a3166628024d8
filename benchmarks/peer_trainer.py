"""The trainer that every contender runs: `peer_trainer.py TOOL FAULT STEP`. Each tool's calls are in its own class."""

import contextlib
import fcntl
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Import it now, or DDP would while other jobs are being timed.
import torch.distributed as dist

TOOL, FAULT, FAULT_STEP = sys.argv[1], sys.argv[2], int(sys.argv[3])
RANK = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
WORLD_SIZE, CULPRIT = 4, 3
STEP_S, PAUSE_S, PAUSE_BUDGET_S = 0.05, 10, 60  # The pause is far above the 1 s timeouts, and well within its budget.
STEPS_AFTER_PAUSE = 5


class Bare:
    """No watchdog, and torch's default timeout for collectives."""

    timeout = None
    pause_group = None

    def start(self) -> None:
        pass

    def beat(self, step: int) -> None:
        pass

    def pause(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()


class ShortTimeout(Bare):
    """No watchdog, and a 1 s timeout for collectives. A declared pause uses a group with a longer one."""

    timeout = timedelta(seconds=1)

    def start(self) -> None:
        if FAULT == "declared":
            self.pause_group = dist.new_group(timeout=timedelta(seconds=PAUSE_BUDGET_S))


class Meshdog(Bare):
    """meshdog's beat() and phase()."""

    def __init__(self) -> None:
        import watchdog

        self.beat = watchdog.beat
        self.pause = lambda: watchdog.phase("pause", timeout=PAUSE_BUDGET_S)


class NvrxHeartbeats(Bare):
    """NVRx's heartbeats."""

    def __init__(self) -> None:
        from nvidia_resiliency_ext import fault_tolerance

        self.client = fault_tolerance.RankMonitorClient()

    def start(self) -> None:
        self.client.init_workload_monitoring()

    def beat(self, step: int) -> None:
        self.client.send_heartbeat()


class NvrxSections(NvrxHeartbeats):
    """NVRx's sections. Heartbeats have only one timeout, so a trainer that declares a pause needs these instead."""

    def start(self) -> None:
        super().start()
        self.client.start_section("step")

    def beat(self, step: int) -> None:
        self._switch("step", "step")

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        self._switch("step", "pause")
        yield
        self._switch("pause", "step")

    def _switch(self, old: str, new: str) -> None:
        self.client.end_section(old)
        self.client.start_section(new)


def write_marker(name: str, value: object) -> None:
    Path(f"{name}.part").write_text(str(value))
    os.replace(f"{name}.part", name)


def inject_fault() -> None:
    write_marker("fault", time.monotonic())
    match FAULT:
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "crash":
            raise RuntimeError("a bad batch")
        case "sleep":
            time.sleep(10**6)
        case "sigstop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "computing":
            until = time.monotonic() + PAUSE_S
            while time.monotonic() < until:
                sum(range(1000))
        case "declared" | "idle":
            time.sleep(PAUSE_S)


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
                    inject_fault()
                dist.barrier(tool.pause_group)
        elif step == FAULT_STEP and RANK == CULPRIT:
            inject_fault()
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
