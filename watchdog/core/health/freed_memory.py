"""Decides whether a GPU still holds the memory of ranks that have exited."""

from collections.abc import Callable

from msgspec import Struct

from watchdog.core.hardware import Gpu

UNOWNED_BYTES = 1 << 30  # An idle GPU shows some hundreds of MiB on older drivers.


class GpuHistory(Struct, frozen=True):
    """What is known of one GPU from before the job's ranks exited."""

    first: Gpu  # This node's first reading, which is usually from before the job.
    before_kill: Gpu | None = None
    rank_pids: frozenset[int] = frozenset()  # Of the ranks that used it.


def is_held(gpu: Gpu, history: GpuHistory, has_exited: Callable[[int], bool] | None) -> bool:
    """Return whether the GPU holds memory that the job left. Another job's live process never counts.

    `has_exited` is None in a container, where the driver's pids are the host's and cannot be looked up.
    """
    if not gpu.processes:
        return _used_bytes(gpu) - _used_bytes(history.first) > UNOWNED_BYTES
    new = _pids(gpu) - _pids(history.first)
    if has_exited is not None:
        return any(map(has_exited, new | (_pids(gpu) & history.rank_pids)))
    if history.before_kill is None:
        return bool(new)
    # If as many processes have gone as there were ranks, those that are left are taken for another job's.
    before = _pids(history.before_kill)
    return bool(new & before) and len(before - _pids(gpu)) < len(history.rank_pids)


def _pids(gpu: Gpu) -> set[int]:
    return {listed.pid for listed in gpu.processes or ()}


def _used_bytes(gpu: Gpu) -> float:
    return gpu.value("memory_used_bytes") or 0
