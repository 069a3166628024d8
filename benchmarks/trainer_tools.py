"""What the benchmarks' trainers share: each tool's calls, and the faults."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

WORLD_SIZE, CULPRIT = 4, 3
STEP_S, PAUSE_S, PAUSE_BUDGET_S = 0.05, 10, 60  # The pause is far above the 1 s timeouts, and well within its budget.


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


def inject_fault(fault: str) -> None:
    write_marker("fault", time.monotonic())
    match fault:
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
