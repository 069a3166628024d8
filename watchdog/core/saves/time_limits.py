"""How long before a time limit to ask for a save, and whether a step and a save fit the time that there will be."""

import math
import re

from watchdog.core import fmt
from watchdog.core.limits import variable

_MARGIN = 2  # A step or a save may take this many times as long as the longest so far.
_EXIT_S = 30  # For the agreement and an exit that takes all of `grace`, if the job is long enough to spare it.
_UNMEASURED_S = 30  # The least time for a save that has never been measured, if the job is long enough to spare it.
_SLURM_TIME = re.compile(r"(?:(?:(\d{1,6})-)?(\d{1,6}):)?(\d{1,2}):(\d{1,2})")
ALLOW_LONGER = (
    "To allow longer between SIGTERM and SIGKILL, raise terminationGracePeriodSeconds on Kubernetes, KillWait or"
    " GraceTime on Slurm, --time of `docker stop`, or TimeoutStopSec of a systemd unit."
)


def lead_s(step_s: float, save_s: float, length_s: float, timeout_s: float) -> float:
    """Return how long before the end of a job of this length to ask. `save_s` is 0 if no save has been measured.

    It is never much more than the `save` timeout, so that one very long step cannot stop a job hours early.
    """
    guess_s = min(max(_UNMEASURED_S, length_s / 10), length_s / 3)
    for_the_save_s = _MARGIN * save_s or guess_s
    return min(_MARGIN * step_s + for_the_save_s, timeout_s) + _exit_s(length_s)


def _exit_s(length_s: float) -> float:
    return min(_EXIT_S, length_s / 10)


def may_stop(left_s: float, length_s: float, observe: bool, has_own_signal: bool) -> bool:
    """Return whether the save before Slurm's time limit also stops the job.

    A trainer with its own handler for SIGUSR1 may requeue itself on Slurm's warning signal, as Lightning does. So it
    is stopped only at the last moment, when that signal would have come.
    """
    return not observe and (not has_own_signal or left_s <= _exit_s(length_s))


def misfits(step_s: float, save_s: float, left_s: float, timeout_s: float, kill_wait_s: float) -> dict[str, str]:
    """Return a warning for each limit that a step and a save exceed, by the limit's name. Infinity means no limit."""
    limits = {
        "time limit": (left_s, "is left until the time limit; give the job more time"),
        "timeout": (timeout_s, f"is allowed by the `save` timeout; raise {variable('save')}"),
        "KillWait": (kill_wait_s, "passes from Slurm's SIGTERM to its SIGKILL; ask for a longer KillWait or GraceTime"),
    }
    needed = f"a step and a save take {fmt.duration(step_s + save_s)}"
    if not save_s:
        needed = f"a step alone takes {fmt.duration(step_s)}"
    return {
        name: f"{needed}, but only {fmt.duration(max(limit_s, 0))} {text}"
        for name, (limit_s, text) in limits.items()
        if step_s + save_s > limit_s
    }


def time_left_s(squeue_output: str, job_id: str) -> float | None:
    """Return a job's time left from the lines of `squeue -o '%A %L'`: infinity if it has no limit, None if unknown."""
    for listed_id, _, left in (line.strip().partition(" ") for line in squeue_output.splitlines()):
        if listed_id == job_id and left == "UNLIMITED":
            return math.inf
        if listed_id == job_id and (found := _SLURM_TIME.fullmatch(left)):
            days, hours, minutes, seconds = map(int, found.groups("0"))
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None


def kill_wait_s(slurm_config: str) -> float:
    """Return KillWait from the output of `scontrol show config`, or infinity if it is not there."""
    found = re.search(r"(?m)^KillWait\s*=\s*(\d{1,9})", slurm_config)
    return int(found[1]) if found else math.inf
