"""What `meshdog report` says about a job. docs/json.md explains the keys."""

from typing import Final

from msgspec import Struct

from watchdog.core.slowdowns.slowdown import Slowdown


class Part:
    """The parts into which a job's time is divided. They are the fields of `Seconds`."""

    TRAINING: Final = "training"
    STARTUP: Final = "startup"
    SAVING: Final = "saving"
    PHASES: Final = "phases"
    STALLED: Final = "stalled"
    RESTARTING: Final = "restarting"
    REDONE: Final = "redone"
    ALL: Final = (TRAINING, STARTUP, SAVING, PHASES, STALLED, RESTARTING, REDONE)


PART_MEANINGS: Final = {
    Part.TRAINING: "steps that were kept",
    Part.STARTUP: "from each launch to its first step",
    Part.SAVING: "saves and protected phases",
    Part.PHASES: "other phases, and exiting",
    Part.STALLED: "waiting before a verdict",
    Part.RESTARTING: "from a verdict until the next attempt's ranks started",
    Part.REDONE: "steps that were trained, and then lost",
}


class Outcome:
    """How an attempt, or a whole job, has ended."""

    RUNNING: Final = "running"
    FINISHED: Final = "finished"
    FAILED: Final = "failed"  # It has a verdict, or a rank exited with an error.
    STOPPED: Final = "stopped"  # It was preempted or cancelled, or it saved and stopped.
    UNKNOWN: Final = "unknown"  # Its daemon did not see it end.


class Seconds(Struct, frozen=True):
    """A stretch of wall time, divided into parts."""

    training: float = 0
    startup: float = 0
    saving: float = 0
    phases: float = 0
    stalled: float = 0
    restarting: float = 0
    redone: float = 0

    def by_part(self) -> dict[str, float]:
        return {part: getattr(self, part) for part in Part.ALL}


class Span(Struct, frozen=True):
    """A stretch of the timeline. In a long job, short stretches of one part that lie close together are joined."""

    part: str
    attempt: int  # From 1. The wait for a restart belongs to the attempt that follows it.
    start_s: float  # Since the job started.
    end_s: float


class StepTimePoint(Struct, frozen=True):
    """The mean time of the steps that led up to one moment, without saves and phases."""

    at_s: float  # Since the job started.
    attempt: int
    step: int | None  # The script's label.
    step_s: float


class AttemptSummary(Struct, frozen=True):
    """One attempt of the job."""

    number: int
    start_s: float  # Since the job started.
    end_s: float
    outcome: str
    kind: str = ""  # The kind of its verdict.
    incident: str = ""  # The id of its verdict.
    headline: str = ""
    steps: int = 0  # How many it took.
    first_step: int | None = None  # The script's labels. None if it gives none, or if meshdog counted the steps.
    last_step: int | None = None
    redone_steps: int = 0  # How many of its steps were lost.


class Advice(Struct, frozen=True):
    """A change that the job's own history supports."""

    topic: str  # `timeouts` or `checkpoints`.
    text: str
    setting: str = ""  # What to set or call, ready to paste.


class Report(Struct, frozen=True, kw_only=True):
    """Where one job's time went, across its attempts."""

    job: str
    wall_s: float
    attempts: int
    seconds: Seconds  # Adds up to `wall_s`.
    slowdowns: tuple[Slowdown, ...] = ()  # Largest first.
    slowdown_steps: int = 0  # How many steps were compared. With none, an empty `slowdowns` says nothing.
    slowdown_note: str = ""  # What could not be measured, and how to change that.
    id: str = ""  # Names this job among others of the same name.
    outcome: str = Outcome.UNKNOWN  # That of the last attempt.
    started: float = 0  # Unix time.
    uid: int = 0
    world_size: int = 1
    nodes: int = 0
    gpus: int = 0  # 0 if it uses none, or if they could not be read.
    scheduler_job: str = ""
    lost_s: float = 0  # What failures cost: `stalled`, `restarting`, `redone`, and every start-up but the first.
    queued_s: float = 0  # The part of `restarting` in which the job held no GPUs, as in a scheduler's queue.
    steps: int = 0  # Taken in all attempts, including the lost ones.
    redone_steps: int = 0
    saves: int = 0
    longest_pause_s: float = 0  # The longest time without progress, outside phases, from which it recovered.
    history: tuple[AttemptSummary, ...] = ()  # Oldest first. Of very many attempts, only the latest.
    timeline: tuple[Span, ...] = ()  # In order, without gaps, from 0 to `wall_s`.
    step_times: tuple[StepTimePoint, ...] = ()
    incidents: tuple[str, ...] = ()  # The ids of its verdicts and warnings, oldest first.
    advice: tuple[Advice, ...] = ()
    notes: tuple[str, ...] = ()  # What the figures rest on, where that is less than a measurement.
