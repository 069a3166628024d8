"""What each tool of goodput.py adds to the trainer."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from goodput_schedule import DECLARED_TIMEOUT_S, NODES, TIMEOUT_S

_QUICK = timedelta(seconds=0.05)  # For all of NVRx's in-process monitors.


class Tool:
    """No tool: the collectives keep torch's default timeout, and a signal ends the rank."""

    timeout: timedelta | None = None  # For the all-reduce of each step.
    has_notice = False  # This rank has been told of a preemption. The step's all-reduce tells the others.

    def run(self, train: Callable[[], None]) -> None:
        train()

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, load: Callable[[], int]) -> int:
        """Restore the latest state, and return its step."""
        return load()

    def start(self) -> None:
        """Begin to watch. Every rank is about to take its first step."""

    def after_step(self, step: int, save: Callable[[], None]) -> None:
        pass

    def declared_pause(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def stop(self) -> None:
        """Exit after the save that a notice asked for."""
        os._exit(75)

    def _take_notice_by(self, number: int) -> None:
        signal.signal(number, lambda *_: setattr(self, "has_notice", True))


class Torchrun(Tool):
    """A short timeout for collectives. The notice is SIGUSR1, so that SIGTERM still ends a hung rank at once."""

    timeout = timedelta(seconds=TIMEOUT_S)

    def start(self) -> None:
        self._take_notice_by(signal.SIGUSR1)


class LmResiliency(Tool):
    """A checkpoint in memory after every step, which lm-resiliency's own handlers write out as a rank ends."""

    timeout = timedelta(seconds=TIMEOUT_S)

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, load: Callable[[], int]) -> int:
        from lm_resiliency import InMemoryCkptConfig, enable_resiliency

        loaded = load()
        settings = InMemoryCkptConfig(replication_jump=1, disk_flush_interval=1, run_id="goodput", pin_memory=False)
        group = dist.new_group(backend="gloo")
        handle = enable_resiliency(
            model, optimizer, interval=1, enable_detection=False, checkpoint=settings, group=group
        )
        if handle.recovered_step < 0:
            handle._restore_step(loaded)  # It has no public way to be told the step that the script has loaded.
        return handle.step_count


class Nvrx(Tool):
    """NVRx's sections: one for a step, and one with a long timeout for a declared pause."""

    def start(self) -> None:
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        self._take_notice_by(signal.SIGUSR1)
        self._client = RankMonitorClient()
        self._client.init_workload_monitoring(num_warmup_iters=0)
        self._client.start_section("step")

    def after_step(self, step: int, save: Callable[[], None]) -> None:
        self._switch("step", "step")

    @contextlib.contextmanager
    def declared_pause(self) -> Iterator[None]:
        self._switch("step", "pause")
        yield
        self._switch("pause", "step")

    def _switch(self, old: str, new: str) -> None:
        self._client.end_section(old)
        self._client.start_section(new)


class NvrxInProcess(Tool):
    """NVRx's in-process restart, which calls the training function again. Its launcher replaces a dead process."""

    def run(self, train: Callable[[], None]) -> None:
        from nvidia_resiliency_ext import inprocess

        def call(wrapper: inprocess.CallWrapper = None) -> None:
            self._wrapper = wrapper
            train()

        del os.environ["LOCAL_RANK"]  # Otherwise a restart first checks the GPU's links, which fails with no GPU.
        intervals = ("monitor_thread", "monitor_process", "heartbeat", "progress_watchdog")
        inprocess.Wrapper(
            store_kwargs={"port": int(os.environ["GOODPUT_STORE_PORT"])},
            initialize=inprocess.initialize.RetryController(min_world_size=NODES),
            soft_timeout=timedelta(seconds=TIMEOUT_S),
            hard_timeout=timedelta(seconds=TIMEOUT_S + 1),  # Time for an interrupted rank to reach the restart.
            last_call_wait=_QUICK,
            termination_grace_time=_QUICK,
            **{f"{name}_interval": _QUICK for name in intervals},
        )(call)()

    @property
    def timeout(self) -> timedelta | None:
        """NVRx aborts a collective on NCCL. On gloo it cannot, so there the collective must time out by itself."""
        return timedelta(seconds=TIMEOUT_S) if dist.get_backend() == "gloo" else None

    def start(self) -> None:
        self._take_notice_by(signal.SIGUSR1)
        self._wrapper.ping()

    def after_step(self, step: int, save: Callable[[], None]) -> None:
        self._wrapper.ping()

    @contextlib.contextmanager
    def declared_pause(self) -> Iterator[None]:
        with self._wrapper.disable_hang_protection():
            yield
        self._wrapper.ping()


class Meshdog(Tool):
    """meshdog's beat(), should_save() and phase()."""

    def __init__(self) -> None:
        import watchdog

        self._watchdog = watchdog

    def after_step(self, step: int, save: Callable[[], None]) -> None:
        self._watchdog.beat(step)
        if request := self._watchdog.should_save():
            try:
                with request:
                    save()
            except SystemExit:
                self.stop()

    def declared_pause(self) -> contextlib.AbstractContextManager:
        return self._watchdog.phase("pause", timeout=DECLARED_TIMEOUT_S)


TOOLS = {tool.__name__: tool for tool in (Tool, Torchrun, LmResiliency, Nvrx, NvrxInProcess, Meshdog)}
