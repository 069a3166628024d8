"""Decisions that a node makes from its own ranks alone, at once and without a roll call."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from watchdog.core.rules.deaths import first_cause, is_victim, needs_roll_call
from watchdog.core.rules.hardware import gpu_fault
from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Cause, Finding, Kind, Trait


def failure_verdict(failed: list[RankReport], is_paused: bool) -> Finding | None:
    """Return the verdict for these failed ranks, or None if it needs a roll call. Only `abort()` ends a paused job."""
    if is_paused and not any(rank.abort for rank in failed):
        return None
    return first_cause([rank for rank in failed if is_victim(rank) or not needs_roll_call(rank)])


def better_cause(verdict: Finding, ranks: list[RankReport]) -> Finding | None:
    """Return these ranks' own failure, if any, to replace a verdict that rests on victims' errors or a timeout."""
    return first_cause(ranks) if verdict.cause >= Cause.INFERRED else None


def may_blame_a_gpu(verdict: Finding | None, is_settled: bool, is_paused: bool) -> bool:
    """Return whether a GPU fault may end the attempt, or replace its verdict.

    A rank's error often arrives before the driver's report of the fault that caused it.
    """
    if verdict is None:
        return not is_paused
    return not is_settled and verdict.cause > Cause.HARDWARE


def gpu_verdict(ranks: Iterable[RankReport], verdict: Finding | None) -> Finding | None:
    """Return the verdict for a GPU fault on these ranks. It forbids a restart if the verdict that it replaces did."""
    if (fault := gpu_fault(ranks)) is None:
        return None
    return replace(fault, restart=fault.restart and (verdict is None or verdict.restart))


def has_recovered(verdict: Finding, beating: Collection[int]) -> bool:
    """Return whether a job in observe mode trains again. `beating` are the ranks here that beat after its verdict."""
    blamed = {culprit.rank for culprit in verdict.culprits if verdict.kind is not Kind.NODE_LOST}
    return verdict.kind.has(Trait.MAY_RECOVER) and any(not blamed or rank in blamed for rank in beating)
