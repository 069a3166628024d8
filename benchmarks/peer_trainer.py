"""The one trainer that every contender runs: `peer_trainer.py TOOL FAULT STEP`. A tool's class holds its own lines."""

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
import torch._dynamo  # DDP would import it after the gate.
import torch.distributed as dist

TOOL, FAULT, FAULT_STEP = sys.argv[1], sys.argv[2], int(sys.argv[3])
RANK = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
WORLD_SIZE, CULPRIT = 4, 3
STEP_S, PAUSE_S, PAUSE_BUDGET_S = 0.05, 10, 60
STEPS_AFTER_PAUSE = 5


class Bare:
    timeout = None
    pause_group = None

    def start(self) -> None:
        pass

    def beat(self, step: int) -> None:
        pass

    def pause(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()


class ShortTimeout(Bare):
    timeout = timedelta(seconds=1)

    def start(self) -> None:
        if FAULT == "declared":
            self.pause_group = dist.new_group(timeout=timedelta(seconds=PAUSE_BUDGET_S))


class Meshdog(Bare):
    def __init__(self) -> None:
        import watchdog

        self.beat = watchdog.beat
        self.pause = lambda: watchdog.phase("pause", timeout=PAUSE_BUDGET_S)


class NvrxHeartbeats(Bare):
    def __init__(self) -> None:
        from nvidia_resiliency_ext import fault_tolerance

        self.client = fault_tolerance.RankMonitorClient()

    def start(self) -> None:
        self.client.init_workload_monitoring()

    def beat(self, step: int) -> None:
        self.client.send_heartbeat()


class NvrxSections(NvrxHeartbeats):
    """Heartbeats have one timeout, so a trainer with a pause to declare uses sections in their place."""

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


def note(name: str, value: object) -> None:
    Path(f"{name}.part").write_text(str(value))
    os.replace(f"{name}.part", name)


def strike() -> None:
    note("fault", time.monotonic())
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
                    strike()
                dist.barrier(tool.pause_group)
        elif step == FAULT_STEP and RANK == CULPRIT:
            strike()
        # Peers that only accumulate gradients notice a death as little as NCCL's do.
        with model.no_sync() if FAULT == "crash" and step >= FAULT_STEP else contextlib.nullcontext():
            model(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        tool.beat(step)
    note(f"finished-{RANK}", "")
    dist.barrier()
    os._exit(0)  # Tearing down DDP on gloo can hang, and the end of a healthy job is not what is measured.


def main() -> None:
    nvrx = NvrxSections if FAULT == "declared" else NvrxHeartbeats
    tool = {"bare": Bare, "timeout": ShortTimeout, "meshdog": Meshdog, "nvrx": nvrx}[TOOL]()
    note(f"pid-{RANK}", os.getpid())
    with open("gate") as gate:  # Locked until nothing else is starting.
        fcntl.flock(gate, fcntl.LOCK_SH)
    train(tool)


if __name__ == "__main__":
    main()
