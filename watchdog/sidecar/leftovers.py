"""Removing what a run of the command leaves besides its processes: GPU memory, and torch's store file."""

import asyncio
import contextlib
import os
from functools import partial

from watchdog.core.failures import NextStep
from watchdog.core.retries.decision import exit_because
from watchdog.daemon.actions import gpu_memory_check
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.control.registry import Registry

_GRACES_FOR_MEMORY = 3  # GPU memory is waited for this many times as long as a process is after SIGTERM.
_UNLINK_S = 5  # The file may be on a network file system that hangs.


async def remove(registry: Registry, ending: Ending | None, grace_s: float) -> NextStep | None:
    """Call this once the run's processes have exited. Return the step that ends the job if memory is not freed."""
    host, ranks = registry.host, [rank for job in registry.jobs.values() for rank in job.ranks.values()]
    for path in {rank.hook.identity.store_file for rank in ranks} - {""}:
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(in_thread(partial(os.unlink, path)), _UNLINK_S)
    report = ending.before_kill if ending is not None else None
    before_kill = report.hardware.gpus if report is not None and report.hardware is not None else ()
    gpu = await gpu_memory_check.wait_until_freed(ranks, host.hardware, before_kill, _GRACES_FOR_MEMORY * grace_s)
    if gpu is None:
        return None
    return exit_because(f"{gpu.title} of {host.node} did not free the job's memory", [host.node])
