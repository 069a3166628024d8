"""One cause of slow steps, and how much of the training time could be won back."""

from typing import Final

from watchdog.core.samples import Sample

MAX_RANKS = 256  # Of the ranks that one slowdown lists.


class Cause:
    """The causes of slow steps. They are strings, so that a later release can add more."""

    INPUT: Final = "input"
    GARBAGE_COLLECTION: Final = "garbage_collection"
    SLOW_RANK: Final = "slow_rank"
    UNEVEN_WORK: Final = "uneven_work"
    PIPELINE_STAGE: Final = "pipeline_stage"
    UNKNOWN: Final = "unknown"
    ALL: Final = (INPUT, GARBAGE_COLLECTION, SLOW_RANK, UNEVEN_WORK, PIPELINE_STAGE, UNKNOWN)


class Slowdown(Sample, frozen=True, omit_defaults=False):
    """One cause of slow steps."""

    cause: str
    ranks: tuple[int, ...]  # The ranks that keep the job waiting. In a large job, only the first of them.
    share: float  # The part of the training time that removing the cause would save, from 0 to 1.
    advice: str
    summary: str = ""  # What was seen, in one sentence.
    place: str = ""  # The line of the script on which the time goes, if that is known.
    rank_count: int = 0  # How many ranks keep the job waiting.


class Slowdowns(Sample, frozen=True):
    """What is known of why an attempt's steps are slow."""

    found: tuple[Slowdown, ...] = ()  # Largest first.
    steps: int = 0  # How many steps were compared. With none, an empty `found` says nothing.
    note: str = ""  # What could not be measured, and how to change that.


class Stragglers(Sample, frozen=True):
    """The slowdowns that a few ranks have caused throughout the latest steps, largest first."""

    found: tuple[Slowdown, ...] = ()
    is_partial: bool = False  # Some ranks' waits could not be timed, so an empty `found` says nothing.
