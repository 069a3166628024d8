"""Advice on timeouts and on how often to save, where a job's own history supports it. docs/report.md has the rules."""

import math

from watchdog.core import fmt
from watchdog.core.limits import Limits, variable
from watchdog.core.runs.record import RunRecord
from watchdog.core.runs.report import Advice, Outcome, Report
from watchdog.core.verdicts import PREEMPTED

_MARGIN = 4  # A timeout is this many times the longest pause, since a bad day is slower than any seen so far.
_SHORTEST_STALL_S = 30  # Shared storage and networks have hiccups of many seconds.
_SHORTEST_BUSY_S = 300
_FEWEST_STEPS = 20
_LONG_RUN_S = 3600
_CLOSE_ENOUGH = 1.25  # An interval that wastes no more than this times the least possible is left as it is.


def for_job(report: Report, records: list[RunRecord]) -> tuple[Advice, ...]:
    found = (_longer_timeouts(records) or _shorter_timeouts(report, records), _save_interval(report, records))
    return tuple(advice for advice in found if advice is not None)


def _round_up(seconds: float) -> int:
    """Return a time that is easy to read, and at most a fifth or a second longer."""
    unit = next(unit for unit in (3600, 300, 60, 30, 5, 1) if seconds >= 5 * unit or unit == 1)
    return max(1, math.ceil(seconds / unit)) * unit


def _text(seconds: int) -> str:
    """Return a duration in the form that settings take."""
    size, unit = next((size, unit) for size, unit in ((3600, "h"), (60, "m"), (1, "s")) if seconds % size == 0)
    return f"{seconds // size}{unit}"


def _setting(timeouts: dict[str, int]) -> str:
    return " ".join(f"{variable(name)}={_text(seconds)}" for name, seconds in timeouts.items())


def _close_calls(record: RunRecord) -> list[tuple[str, float]]:
    """Return the pauses that got a `stall` warning and then ended, each with the timeout that applied."""
    last = [(record.meter.gap_warned_timeout, record.ending.training)] if record.outcome == Outcome.FINISHED else []
    return [*record.meter.close_calls.items(), *last]


def _longer_timeouts(records: list[RunRecord]) -> Advice | None:
    """Advise a longer timeout if a pause from which the job recovered used more than half of it."""
    timeouts = records[-1].timeouts
    pauses = (pause for record in records for pause in _close_calls(record) if timeouts.get(pause[0]))
    name, pause_s = max(pauses, key=lambda pause: pause[1] / timeouts[pause[0]], default=("stall", 0))
    if pause_s <= records[-1].timeout_s(name) / 2:
        return None
    wanted = {name: _round_up(_MARGIN * pause_s)}
    if wanted[name] > records[-1].timeout_s("busy"):  # It caps the others.
        wanted["busy"] = wanted[name]
    text = (
        f"The job recovered from a pause of {fmt.duration(pause_s)}, and its `{name}` timeout is"
        f" {fmt.duration(timeouts[name])}, so a slower day could end it. Put that code in a `watchdog.phase()`,"
        " or raise the timeout."
    )
    return Advice("timeouts", text, _setting(wanted))


def _shorter_timeouts(report: Report, records: list[RunRecord]) -> Advice | None:
    """Advise shorter timeouts if the job has shown its pauses: it has finished, saved twice, or run for long."""
    trained_s, last = report.seconds.training + report.seconds.redone, records[-1]
    has_shown_pauses = report.outcome == Outcome.FINISHED or report.saves > 1 or trained_s >= _LONG_RUN_S
    if report.steps < _FEWEST_STEPS or not has_shown_pauses:
        return None
    seen = [pauses for record in records for pauses in (record.pauses, *record.other_nodes.values())]
    idle_s = max(pauses.idle_s for pauses in seen)
    lag_s = max(pauses.lag_s for pauses in seen) / Limits(stall=1).external_s  # A lower `stall` lowers `external`.
    stall_s = _round_up(max(_SHORTEST_STALL_S, _MARGIN * idle_s, _MARGIN * lag_s))
    busy_s = _round_up(max(_SHORTEST_BUSY_S, 5 * stall_s, _MARGIN * max(pauses.busy_s for pauses in seen)))
    allowed = {"stall": stall_s, "busy": busy_s}
    if not (wanted := {name: new_s for name, new_s in allowed.items() if new_s <= last.timeout_s(name) / 2}):
        return None
    changes = (
        f"`{name}` from {fmt.duration(last.timeout_s(name))} to {_text(new_s)}" for name, new_s in wanted.items()
    )
    facts = f"In {fmt.count(report.steps, 'step')}, its longest pause outside a phase was {fmt.duration(idle_s)}."
    change = f"lower {' and '.join(changes)}, to end a hang sooner."
    if unseen := max(map(_nodes_with_unseen_ends, records)):
        doubt = f"How long the ranks of {fmt.count(unseen, 'node')} took to exit is not known here."
        return Advice("timeouts", f"{facts} {doubt} Only if they took no longer, and it has no rarer pause, {change}")
    return Advice("timeouts", f"{facts} If it has no rarer pause, {change}", _setting(wanted))


def _nodes_with_unseen_ends(record: RunRecord) -> int:
    """Return how many nodes may have had a last wait, such as an upload, after this node's ranks had finished."""
    seen = 1 + sum(pauses.saw_the_end for pauses in record.other_nodes.values())
    return max(0, record.nodes - seen) if record.outcome == Outcome.FINISHED else 0


def best_interval_s(save_s: float, between_failures_s: float) -> float:
    """Return the training time between saves that wastes the least, by Daly's refinement of Young's formula."""
    if save_s >= 2 * between_failures_s:
        return between_failures_s
    ratio = save_s / (2 * between_failures_s)
    return math.sqrt(2 * save_s * between_failures_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_s


def _is_failure(record: RunRecord, is_last: bool) -> bool:
    """Return whether an attempt was ended while it trained, with no time to save, and not by its own user."""
    meter = record.meter
    was_preempted = record.kind == PREEMPTED and meter.saved_steps < meter.steps
    return bool(meter.steps) and record.was_cut_short(is_last) and (record.outcome != Outcome.STOPPED or was_preempted)


def _save_interval(report: Report, records: list[RunRecord]) -> Advice | None:
    """Advise an interval between saves, if both the time of a save and a failure have been seen."""
    failures, seconds = sum(_is_failure(record, record is records[-1]) for record in records), report.seconds
    trained_s = seconds.training + seconds.redone
    if not (failures and report.saves and seconds.saving > 0 and trained_s > 0):
        return None
    save_s, between_s = seconds.saving / report.saves, (trained_s + seconds.saving) / failures
    best_s, now_s = _round_up(best_interval_s(save_s, between_s)), trained_s / (report.saves + failures / 2)

    def waste(interval_s: float) -> float:
        """Return the share of the time that goes on saving, and on steps that are lost."""
        return min(1, save_s / (interval_s + save_s) + interval_s / (2 * between_s))

    seen = f"failed once in {fmt.duration(between_s)}" if failures == 1 else f"failed every {fmt.duration(between_s)}"
    takes = fmt.duration(save_s) if save_s >= 0.1 else "under 0.1s"
    facts = f"A save takes {takes}, the job saves about every {fmt.duration(now_s)}, and it {seen}."
    caution = " One failure says little about the next, so take this as a rough guide." if failures == 1 else ""
    if waste(now_s) <= _CLOSE_ENOUGH * waste(best_s):
        text = f"{facts} At that rate the best interval is {_text(best_s)}, and a change would gain little.{caution}"
        return Advice("checkpoints", text)
    gain = f"would cut the time that goes on saves and lost steps from about {waste(now_s):.0%} to {waste(best_s):.0%}"
    text = f"{facts} At that rate, saving every {_text(best_s)} {gain}.{caution}"
    return Advice("checkpoints", text, f'watchdog.should_save(every="{_text(best_s)}")')
