"""Asks Slurm when a job's time limit ends, and how long it waits between SIGTERM and SIGKILL."""

import contextlib
import math
import os
import subprocess
import time

from watchdog.core.saves import time_limits
from watchdog.daemon.base.tasks import clock, in_thread

_COMMAND_S = 10  # A busy controller answers slowly. The last known limit applies meanwhile.


async def ends_at(job_id: str) -> float | None:
    """Return when the job's time limit ends, on the event loop's clock, or None if `squeue` cannot say."""
    asked_at = clock()
    left_s = time_limits.time_left_s(
        await _output("squeue", "--noheader", f"--jobs={job_id}", "--format=%A %L"), job_id
    )
    return None if left_s is None else asked_at + left_s


def ends_at_by_variable(end_time: str) -> float:
    """Return the same from SLURM_JOB_END_TIME, which does not follow a later change of the limit."""
    return clock() + int(end_time) - time.time() if end_time.isdecimal() and int(end_time) else math.inf


async def kill_wait_s() -> float:
    return time_limits.kill_wait_s(await _output("scontrol", "show", "config"))


async def _output(*command: str) -> str:
    def run() -> str:
        # A user's defaults for squeue, such as SQUEUE_PARTITION, could hide the job.
        env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_S)
        return done.stdout.decode(errors="replace")

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return await in_thread(run)
    return ""
