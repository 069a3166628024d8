"""Which processes to signal when a job is ended, and when."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from watchdog.core.limits import Limits
from watchdog.core.processes.command_lines import is_launcher
from watchdog.core.samples import RankReport

P = TypeVar("P")
LAUNCHER_DEPTH = 3  # How many of a rank's ancestors to search, since a shell or wrapper may be its parent.
OWN_EXIT_S = 1.0  # A failed rank is already exiting. SIGTERM waits this long, so that it keeps its own exit status.


@dataclass(frozen=True)
class KillTarget(Generic[P]):
    """A condemned rank, with those of its processes that still run and that its user could signal."""

    process: P | None
    descendants: tuple[P, ...] = ()
    has_exited: bool = False
    has_failed: bool = False


def to_terminate(targets: Iterable[KillTarget[P]], waited_s: float) -> list[P]:
    """Return the processes to send SIGTERM to now: each rank, and its descendants only once the rank has exited."""
    due: list[P] = []
    for target in targets:
        if target.has_exited:
            due += target.descendants
        elif target.process is not None and not (target.has_failed and waited_s < OWN_EXIT_S):
            due.append(target.process)
    return due


def to_kill(targets: Iterable[KillTarget[P]]) -> list[P]:
    """Return the processes to send SIGKILL to: all that are left."""
    return [process for target in targets for process in (target.process, *target.descendants) if process is not None]


def launcher_among(ancestors: Iterable[tuple[P, Sequence[str], bool]]) -> P | None:
    """Return a rank's launcher, given (process, command line, whether the rank's user owns it) for its ancestors."""
    return next((process for process, command, is_owned in ancestors if is_owned and is_launcher(command)), None)


def is_protected(rank: RankReport, limits: Limits, ending_s: float) -> bool:
    """Return whether a kill that began `ending_s` ago must still wait for this rank to finish a protected phase."""
    if not rank.alive or rank.phase is None or not rank.phase.protected or rank.error or rank.abort:
        return False
    if max(rank.quiet_s, ending_s) >= rank.phase.timeout_s(limits.busy):
        return False
    if rank.waiting:
        return rank.quiet_s < limits.stall
    idle_s = min(rank.quiet_s, rank.activity_age_s)
    return idle_s < limits.stall or (rank.outside_age_s < limits.stall and idle_s < limits.external_s)
