"""Decides whether a Slurm job goes back in the queue, from the verdicts of this run and of its earlier runs."""

from collections.abc import Sequence
from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from watchdog.common.shm_layout import EXIT_FINAL, EXIT_RETRY
from watchdog.core import fmt
from watchdog.core.failures import Next, NextStep
from watchdog.core.incident import Incident
from watchdog.core.retries.decision import combine, decide, with_next_step, without_progress
from watchdog.core.saves.preemption import BAD_SAVE
from watchdog.core.verdicts import PREEMPTED


class JobState(Enum):
    """What Slurm has done with the job. The values are for messages."""

    RUNNING = "it runs"
    TIMED_OUT = "it reached its time limit without a stop after a save"
    CANCELLED = "it was cancelled, or Slurm has ended it"
    PREEMPTED = "it was preempted, and Slurm's own rules apply to that"
    REQUEUED = "it has been requeued already"
    NO_REQUEUE = "Slurm does not allow that for this job; submit it with sbatch --requeue"


class Run(Struct, frozen=True):
    """One run of a batch script, as it stands when the script asks for a requeue."""

    verdicts: Sequence[Incident] = ()  # Oldest first.
    state: JobState = JobState.RUNNING
    requeues: int = 0  # How often the job has been requeued, for any reason.
    status: int | None = None  # The exit status of the wrapped command, if there is one and it has exited.
    was_signalled: bool = False  # The batch script was told to stop.


class RequeueLimits(Struct, frozen=True):
    requeues: int
    runs_without_progress: int


class Requeue(Struct, frozen=True):
    """Whether to requeue a job."""

    is_wanted: bool
    why: str  # To follow "because".
    status: int  # The exit status of `meshdog requeue`.
    exclude: tuple[str, ...] = ()  # The nodes to leave out, those of the last verdict first.
    verdicts: tuple[Incident, ...] = ()  # This run's, for the history file.


def decide_requeue(run: Run, earlier_runs: Sequence[Sequence[Incident]], limits: RequeueLimits) -> Requeue:
    """Return whether to requeue a job. `earlier_runs` are the verdicts of each of its earlier runs, oldest first."""
    wanted = _from_verdicts(run, earlier_runs) if run.verdicts else _from_status(run)
    if not wanted.is_wanted:
        return wanted
    if run.state not in (JobState.RUNNING, JobState.TIMED_OUT):
        why = run.state.value
    elif run.was_signalled and run.state is JobState.RUNNING:
        why = "its batch script was told to stop"
    elif run.requeues >= limits.requeues:
        why = f"it has been requeued {fmt.count(run.requeues, 'time')}, and --max-requeues is {limits.requeues}"
    elif (stuck := _runs_without_progress([*earlier_runs, wanted.verdicts])) >= limits.runs_without_progress:
        why = f"it has made no progress in its last {fmt.count(stuck, 'run')}; see `meshdog incidents`"
    else:
        return wanted
    return Requeue(False, why, wanted.status, verdicts=wanted.verdicts)


def silent_nodes(verdicts: Sequence[Incident]) -> tuple[str, ...]:
    """Return the nodes whose tasks are not worth waiting for: `meshdog run` has ended the job without them."""
    step = verdicts[-1].next_step if verdicts else NextStep()
    return step.silent_nodes if step.final and step.action != Next.RESTART else ()


def _from_status(run: Run) -> Requeue:
    """With no verdict to read, go by the exit status. The job may store its incidents out of this node's reach."""
    if (status := run.status) in (EXIT_RETRY, EXIT_FINAL):
        return Requeue(status == EXIT_RETRY, f"its command exited with {status}, and no verdict says more", status)
    is_ended = run.state not in (JobState.RUNNING, JobState.NO_REQUEUE)
    return Requeue(False, run.state.value if is_ended else "no verdict ended it", status or 0)


def _from_verdicts(run: Run, earlier_runs: Sequence[Sequence[Incident]]) -> Requeue:
    *before, last = run.verdicts
    incident = f"incident {last.id} ({last.kind})"
    if _went_on(last, run.status):
        return Requeue(False, f"it went on after {incident}, and no verdict ended it", run.status or 0)
    step = last.next_step
    if step.action not in (Next.REPLACE_NODE, Next.BUG, Next.STOP):  # Without --restarts, nothing looked for a repeat.
        step = combine([step, decide(last, [verdict for verdicts in (*earlier_runs, before) for verdict in verdicts])])
    verdicts = (*before, with_next_step(last, step))
    reason = step.text.partition(", because ")[2] or step.text
    if step.forbids_retry:
        return Requeue(False, f"{reason}; see {incident}", EXIT_FINAL, verdicts=verdicts)
    exclude = dict.fromkeys(node for verdict in reversed(verdicts) for node in verdict.next_step.exclude)
    why = f"{reason}; see {incident}" if step.exclude else f"{incident} allows a retry"
    return Requeue(True, why, EXIT_RETRY, tuple(exclude), verdicts)


def _went_on(verdict: Incident, status: int | None) -> bool:
    """Return whether the job went on after its last verdict."""
    # A script's own loop or fallback may have finished the job. But ranks that save and stop may exit with 0 too.
    if status == 0 and verdict.kind != PREEMPTED:
        return True
    return verdict.next_step.action == (Next.RESTART if verdict.next_step.final else Next.LAUNCHER_RESTART)


def _without_lost_steps(verdict: Incident) -> Incident:
    """Return a stop whose run has no good save as one before the first step, because all its steps must be repeated."""
    is_lost = verdict.failure.signature == BAD_SAVE and verdict.last_save is None
    return replace(verdict, failure=replace(verdict.failure, step=None)) if is_lost else verdict


def _runs_without_progress(runs: Sequence[Sequence[Incident]]) -> int:
    """Return how many runs in a row, up to the last, have not got past an earlier run's last verdict.

    A run that stopped, and has a good save, has made progress. One that names a new node to leave out deserves another
    try.
    """
    counted: list[Sequence[Incident]] = []
    named: set[str] = set()
    for verdicts in ([_without_lost_steps(verdict) for verdict in run] for run in runs):
        nodes = {node for verdict in verdicts for node in verdict.next_step.exclude}
        if not verdicts or (verdicts[-1].kind == PREEMPTED and verdicts[-1].last_save is not None):
            counted = []
        else:
            counted = [verdicts] if nodes - named else [*counted, verdicts]
        named |= nodes
    if not counted:
        return 0
    *earlier, last = (verdict for verdicts in counted for verdict in verdicts)
    not_passed = without_progress(last, earlier)
    return next((len(counted) - 1 - index for index, run in enumerate(counted) if run[-1] in not_passed), 0)
