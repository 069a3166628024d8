"""Checks after a kill which of the job's GPUs still have memory in use, and which processes hold it."""

import asyncio
import contextlib
import time
from collections.abc import Iterable

from collectors import processes
from watchdog.core import fmt
from watchdog.core.hardware import Gpu, GpuProcess
from watchdog.core.health import freed_memory
from watchdog.core.health.freed_memory import UNOWNED_BYTES, GpuHistory
from watchdog.daemon.base.tasks import until
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.ranks.rank import Rank

_RELEASE_S = 5.0  # The driver frees a large CUDA context only some time after its process has exited.
_MAX_LISTED = 4
_AGAIN_S = 0.1  # Between readings while a restart waits for the memory.


async def still_held(ranks: list[Rank], monitor: HardwareMonitor) -> list[str]:
    """Wait a short time for the ranks' GPUs to be freed. Return a kill note for each GPU that is not."""
    indices = _indices(ranks, monitor)
    deadline, lines = time.monotonic() + _RELEASE_S, []
    while indices:
        answered = await _read_again(indices, monitor, deadline)
        gpus = [monitor.state.gpus[index] for index in indices]
        lines = [line for gpu in gpus if (line := _describe_gpu(gpu, ranks, monitor, gpu.index in answered))]
        if not lines or time.monotonic() + 1 >= deadline:
            break
        await asyncio.sleep(0.5)
    return lines


async def wait_until_freed(
    ranks: list[Rank], monitor: HardwareMonitor, before_kill: Iterable[Gpu], timeout_s: float
) -> Gpu | None:
    """Wait until the GPUs of ranks that have exited no longer hold their memory. Return a GPU that still does."""
    indices, deadline = _indices(ranks, monitor), time.monotonic() + timeout_s
    earlier, state = {gpu.index: gpu for gpu in before_kill}, monitor.state

    def is_held(gpu: Gpu) -> bool:
        pids = frozenset(rank.process.pid for rank in ranks if gpu.uuid in rank.gpus.uuids)
        history = GpuHistory(state.first_gpus[gpu.index], earlier.get(gpu.index), pids)
        return freed_memory.is_held(gpu, history, _has_exited if monitor.sees_host_pids else None)

    while indices:
        answered = await _read_again(indices, monitor, time.monotonic())
        indices = [index for index in answered if is_held(state.gpus[index])]
        if indices and time.monotonic() >= deadline:
            return state.gpus[indices[0]]
        await asyncio.sleep(_AGAIN_S if indices else 0)
    return None


def _has_exited(pid: int) -> bool:
    """Return whether a process has exited. /proc may hide another user's, and a failed read shows nothing."""
    with contextlib.suppress(OSError):
        process = processes.find(pid)
        return not (processes.Process(pid, 0).is_hidden() if process is None else process.is_alive())
    return False


def _indices(ranks: list[Rank], monitor: HardwareMonitor) -> list[int]:
    uuids = {uuid for rank in ranks for uuid in rank.gpus.uuids}
    return sorted(gpu.index for gpu in monitor.state.gpus.values() if gpu.uuid in uuids)


async def _read_again(indices: list[int], monitor: HardwareMonitor, deadline: float) -> list[int]:
    """Wake the collectors, and return those of these GPU indices that get a new NVML reading in time."""
    asked_at = time.monotonic()
    monitor.collectors.wake_working()
    wait_s = max(deadline - asked_at, monitor.fresh_s)
    await until(lambda: all(monitor.state.gpu_read_at[index] >= asked_at for index in indices), wait_s)
    return [index for index in indices if monitor.state.gpu_read_at[index] >= asked_at]


def _describe_gpu(gpu: Gpu, ranks: list[Rank], monitor: HardwareMonitor, answered: bool) -> str | None:
    """Return the kill note for a GPU, or None if its memory is free."""
    used = gpu.value("memory_used_bytes")
    if not answered or (used is None and gpu.processes is None):
        return f"{gpu.title} cannot be asked whether its memory was freed"
    if gpu.processes:
        largest = sorted(gpu.processes, key=lambda process: -(process.memory_bytes or 0))
        listed = "; ".join(_describe_process(process, ranks, monitor) for process in largest[:_MAX_LISTED])
        more = f"; {len(largest) - _MAX_LISTED} more" if len(largest) > _MAX_LISTED else ""
        return f"{gpu.title} still has memory held: {listed}{more}"
    if used is not None and used > UNOWNED_BYTES:
        return f"{gpu.title} still has {fmt.size(used)} in use, by no process that NVML shows; it may need a reset"
    return None


def _describe_process(listed: GpuProcess, ranks: list[Rank], monitor: HardwareMonitor) -> str:
    amount = "some" if listed.memory_bytes is None else fmt.size(listed.memory_bytes)
    if not monitor.sees_host_pids:
        return f"{amount} by the driver's pid {listed.pid}"
    process = processes.find(listed.pid)
    if process is None or (state := process.state()) is None:
        return f"{amount} by pid {listed.pid}, which has gone"
    ours = any(process == rank.process or process in rank.tree.descendants for rank in ranks)
    whose = "of this job" if ours else f"not of this job, uid {(process.status_field('Uid') or ['?'])[0]}"
    return f"{amount} by pid {listed.pid} ({fmt.printable(state.command)}, {whose})"
