"""After a kill: which of the job's GPUs still have memory in use, and whose it is."""

import asyncio
import time

from collectors import processes
from watchdog.core import fmt
from watchdog.core.hardware import Gpu, GpuProcess
from watchdog.daemon.base.tasks import until
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.ranks.rank import Rank

_RELEASE_S = 5.0  # The driver frees a large context some time after its process has gone.
_UNOWNED_BYTES = 1 << 30  # An idle GPU shows some hundreds of MiB on older drivers.
_MAX_HOLDERS = 4


async def still_held(ranks: list[Rank], monitor: HardwareMonitor) -> list[str]:
    uuids = {uuid for rank in ranks for uuid in rank.gpus.uuids}
    indices = sorted(gpu.index for gpu in monitor.state.gpus.values() if gpu.uuid in uuids)
    deadline, lines = time.monotonic() + _RELEASE_S, []
    while indices:
        answered = await _read_afresh(indices, monitor, deadline)
        gpus = [monitor.state.gpus[index] for index in indices]
        lines = [line for gpu in gpus if (line := _held(gpu, ranks, monitor, gpu.index in answered))]
        if not lines or time.monotonic() + 1 >= deadline:
            break
        await asyncio.sleep(0.5)
    return lines


async def _read_afresh(indices: list[int], monitor: HardwareMonitor, deadline: float) -> list[int]:
    asked_at = time.monotonic()
    monitor.collectors.hasten()
    wait_s = max(deadline - asked_at, monitor.fresh_s)
    await until(lambda: all(monitor.state.gpu_read_at[index] >= asked_at for index in indices), wait_s)
    return [index for index in indices if monitor.state.gpu_read_at[index] >= asked_at]


def _held(gpu: Gpu, ranks: list[Rank], monitor: HardwareMonitor, answered: bool) -> str | None:
    used = gpu.value("memory_used_bytes")
    if not answered or (used is None and gpu.processes is None):
        return f"{gpu.title} cannot be asked whether its memory was freed"
    if gpu.processes:
        largest = sorted(gpu.processes, key=lambda each: -(each.memory_bytes or 0))
        holders = [_holder(each, ranks, monitor) for each in largest[:_MAX_HOLDERS]]
        more = [f"{len(largest) - _MAX_HOLDERS} more"] * (len(largest) > _MAX_HOLDERS)
        return f"{gpu.title} still has memory held: {'; '.join(holders + more)}"
    if used is not None and used > _UNOWNED_BYTES:
        return f"{gpu.title} still has {fmt.size(used)} in use, by no process that NVML shows; it may need a reset"
    return None


def _holder(holder: GpuProcess, ranks: list[Rank], monitor: HardwareMonitor) -> str:
    amount = "some" if holder.memory_bytes is None else fmt.size(holder.memory_bytes)
    if not monitor.sees_host_pids:
        return f"{amount} by the driver's pid {holder.pid}"
    process = processes.find(holder.pid)
    if process is None or (state := process.state()) is None:
        return f"{amount} by pid {holder.pid}, which has gone"
    ours = any(process == rank.process or process in rank.tree.descendants for rank in ranks)
    whose = "of this job" if ours else f"not of this job, uid {(process.status_field('Uid') or ['?'])[0]}"
    return f"{amount} by pid {holder.pid} ({fmt.printable(state.command)}, {whose})"
