"""Turns one attempt's record into a sequence of parts, now that it is known how it ended and what was lost."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from watchdog.core.runs.meter import Stretch
from watchdog.core.runs.record import RunRecord
from watchdog.core.runs.report import Outcome, Part

_LONG_STEPS = 2  # A wait that ends in a crash is a stall only if it is this many steps long, and `_NOISE_S` more.
_NOISE_S = 0.5
_STEP_TIME_WINDOW_S = 5
_ERROR_TO_VERDICT_S = 3  # A collective that times out counts as progress, just before the crash that it causes.


class Piece(NamedTuple):
    """Time that belongs to one part."""

    part: str
    seconds: float
    step_s: float = 0  # The mean time of the steps that end with this piece, if there are any.
    label: int | None = None


def steps_before(record: RunRecord, label: int) -> float:
    """Return how many steps an attempt had taken before the one with this label."""
    assert record.labels is not None
    goal, steps, reached = label - record.stride, 0, record.labels[0] - record.stride
    for stretch in _stretches(record):
        if stretch.label is not None and stretch.label >= label:
            return steps + stretch.steps * max(0, goal - reached) / (stretch.label - reached or 1)
        steps, reached = steps + stretch.steps, reached if stretch.label is None else stretch.label
    return steps


def unseen_training_s(record: RunRecord) -> float:
    """Return the time of the steps that were over when the first was seen. A beat comes at the end of its step."""
    return min(record.meter.startup_s, record.meter.first_steps * record.meter.step_s)


def _stretches(record: RunRecord) -> list[Stretch]:
    if not record.meter.stretches:
        return []
    first, *others = record.meter.stretches
    return [replace(first, training=unseen_training_s(record), steps=record.meter.first_steps), *others]


def _fewer(stretches: list[Stretch], most: int) -> list[Stretch]:
    while len(stretches) > most:
        pairs = zip(stretches[::2], stretches[1::2], strict=False)
        stretches = [first.joined(second) for first, second in pairs] + stretches[len(stretches) // 2 * 2 :]
    return stretches


def pieces(record: RunRecord, kept_steps: float | None, is_last: bool, most_stretches: int) -> Iterator[Piece]:
    """Yield an attempt's time in order. Steps after the first `kept_steps` were lost, unless that is None."""
    meter, stretches = record.meter, _stretches(record)
    yield Piece(Part.STARTUP, meter.startup_s - unseen_training_s(record))
    kept, lost = _split(stretches, meter.steps if kept_steps is None else kept_steps)
    for part, some in ((Part.TRAINING, kept), (Part.REDONE, lost)):
        for index, stretch in enumerate(fewer := _fewer(some, most_stretches)):
            yield Piece(part, stretch.training, _step_s_around(fewer, index) if stretch.steps else 0, stretch.label)
            yield Piece(Part.SAVING, stretch.saving)
            yield Piece(Part.PHASES, stretch.phases)
            yield Piece(Part.STALLED, stretch.stalled)
    gap, stalled_s = _without_stall(record)
    if not meter.steps:
        yield Piece(Part.STARTUP, gap.total_s)
    else:
        yield Piece(Part.SAVING, gap.saving)
        yield Piece(Part.PHASES, gap.phases)
        yield Piece(_part_after_last_step(record, kept_steps), gap.training)
    yield Piece(Part.STALLED, stalled_s)
    if (after := meter.after_verdict) is not None:
        yield Piece(Part.SAVING, after.saving)
        yield Piece(Part.PHASES if is_last else Part.RESTARTING, after.phases)


def _step_s_around(stretches: list[Stretch], index: int) -> float:
    """Return the mean step time of a stretch. Widen a short one, since its ends are known only to within a tick."""
    for reach in range(len(stretches)):
        window = stretches[max(0, index - reach) : index + reach + 1]
        if (training_s := sum(stretch.training for stretch in window)) >= _STEP_TIME_WINDOW_S:
            break
    return training_s / sum(stretch.steps for stretch in window)


def _split(stretches: list[Stretch], steps: float) -> tuple[list[Stretch], list[Stretch]]:
    """Divide stretches after a number of steps. A save at the end of the divided stretch goes with the kept steps."""
    for index, stretch in enumerate(stretches):
        if steps < stretch.steps:
            kept_s, kept_steps = stretch.training * steps / stretch.steps, round(steps)
            kept = replace(stretch, training=kept_s, steps=kept_steps, label=None)
            lost = Stretch(stretch.training - kept_s, steps=stretch.steps - kept_steps, label=stretch.label)
            if not kept_steps:
                return stretches[:index], stretches[index:]
            return [*stretches[:index], kept], [lost, *stretches[index + 1 :]]
        steps -= stretch.steps
    return stretches, []


def _part_after_last_step(record: RunRecord, kept_steps: float | None) -> str:
    has_saved_and_stopped = record.outcome == Outcome.STOPPED and record.meter.saved_steps == record.meter.steps
    if record.outcome == Outcome.FINISHED or record.is_exiting or has_saved_and_stopped:
        return Part.PHASES
    return Part.TRAINING if kept_steps is None else Part.REDONE


def _without_stall(record: RunRecord) -> tuple[Stretch, float]:
    """Return the time since the last step, less the wait with which it ended, and the length of that wait."""
    meter = record.meter
    gap, quiet = replace(meter.gap or Stretch()), meter.quiet or Stretch()
    if record.is_stall:  # Even a phase is a stall, if it never ends.
        stalled = Stretch(
            min(gap.training, quiet.training), min(gap.saving, quiet.saving), min(gap.phases, quiet.phases)
        )
    elif record.outcome in (Outcome.FAILED, Outcome.STOPPED) and meter.steps and not record.is_exiting:
        wait_s, wait_ended_s = meter.last_wait
        has_just_ended = record.training_ended - record.started - wait_ended_s < _ERROR_TO_VERDICT_S
        waited_s = min(gap.training, quiet.training + (wait_s if has_just_ended else 0))
        stalled = Stretch(waited_s if waited_s > _LONG_STEPS * meter.step_s + _NOISE_S else 0)
    else:
        stalled = Stretch()
    rest = Stretch(gap.training - stalled.training, gap.saving - stalled.saving, gap.phases - stalled.phases)
    return rest, stalled.total_s
