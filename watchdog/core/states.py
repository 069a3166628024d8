"""The states of jobs and ranks, and the actions of incidents. Their values appear in JSON and in metrics."""

from enum import Enum

from watchdog.core.samples import RankReport

MOVING_S = 0.5  # A rank counts as running for this long after progress, which is more than the slowest tick.
WORKED_S = 3  # A quiet rank counts as working for this long after work, so that gaps between samples do not show.


class _Named(str, Enum):
    """An enum that prints as its value on every Python version."""

    def __str__(self) -> str:
        return str(self.value)


class JobStatus(_Named):
    """What a job is doing."""

    STARTING = "starting"  # No rank has taken a step yet.
    RUNNING = "running"
    WAITING = "waiting"  # No rank makes progress, and a timeout is running.
    STALLED = "stalled"  # It has waited long enough for a `stall` warning. Only metrics use this.
    UNEVEN = "uneven"  # Some ranks make progress, and others do not.
    DEADLOCKED = "deadlocked"  # Ranks wait for something that cannot happen.
    SILENT = "silent"  # A node seems to be lost.
    PAUSED = "paused"  # By `meshdog pause`.
    HELD = "held"  # No short timeout runs, for example because of a debugger.
    FAILING = "failing"  # A rank has exited with an error, and the others have time to save.
    FAILED = "failed"  # A verdict is due at once.
    FINISHING = "finishing"  # Training is over, and the ranks are exiting.
    FINISHED = "finished"
    OBSERVED = "observed"  # It has a verdict, but is in observe mode.
    ENDING = "ending"  # It has a verdict, and its ranks are being killed.
    ENDED = "ended"


class RankStatus(_Named):
    """What a rank is doing. The statuses are listed from worst to best."""

    DEAD = "dead"  # It has raised, aborted or exited with an error.
    SILENT = "silent"  # Its node has stopped answering.
    UNWATCHED = "unseen"  # No daemon reports it.
    STOPPED = "stopped"  # By a signal or a debugger.
    IDLE = "idle"
    PHASE = "phase"
    WORKING = "working"  # It makes no progress, but uses the CPU, the GPU or I/O.
    WAITING = "waiting"  # For other ranks.
    STARTING = "starting"
    RUNNING = "running"
    DONE = "done"  # It has finished training, or has exited cleanly.


class Action(_Named):
    """What meshdog did about an incident."""

    KILLED = "killed"
    OBSERVED = "observed"  # It gave a verdict, and sent no signal.
    WARNED = "warned"


class Outcome(_Named):
    """Why a warning is no longer open."""

    RESOLVED = "resolved"  # Its cause went away.
    KILLED = "killed"  # A verdict ended the job.
    OBSERVED = "observed"  # The job got a verdict, which ended nothing.
    JOB_ENDED = "job_ended"  # The ranks exited or were replaced, with no verdict.
    PAUSED = "paused"  # By `meshdog pause`.
    DAEMON_STOPPED = "daemon_stopped"  # So nothing more is known.


def rank_status(rank: RankReport, is_waiting: bool, is_stopped: bool = False) -> RankStatus:
    """Return a watched rank's status. Pass `is_stopped` if the report has no process state to show it."""
    if rank.abort is not None or rank.error is not None:
        return RankStatus.DEAD
    if rank.exit is not None:
        return RankStatus.DONE if rank.exit.is_clean else RankStatus.DEAD
    if is_stopped or rank.stopped or rank.debugger:
        return RankStatus.STOPPED
    if rank.phase is not None:
        return RankStatus.PHASE
    if rank.finished:
        return RankStatus.DONE
    if rank.quiet_s < MOVING_S:
        return RankStatus.RUNNING if rank.beats else RankStatus.STARTING
    if is_waiting:
        return RankStatus.WAITING
    return RankStatus.WORKING if rank.activity_age_s < min(rank.quiet_s, WORKED_S) else RankStatus.IDLE
