"""The times that each rank measures for its steps, and the table in which the ranks' steps are compared."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median_low
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from watchdog.core.samples import Sample

MAX_STEPS = 4000  # Of one rank, in one message and in one measurement.
_MAX_PLACES = 16
_SHORTEST_ROW_S = 0.012  # Shorter steps get too few samples each, so they are added up.
_PAUSE_FACTOR = 3  # A step that takes this many times as long as usual may hold a pause, such as an evaluation.
_RARE = 0.08  # Long steps that are more frequent than this are part of the training.
_RUNS_AHEAD = 1.25  # Python may run ahead of the GPU if its mean step is this many times its median one.
_NEARLY = 0.25  # Two times are nearly the same if they differ by less than this part.

_Count = Annotated[int, Meta(ge=0, lt=2**53)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]
_Text = Annotated[str, Meta(max_length=1200)]


class StepTimes(Sample, frozen=True, array_like=True, gc=False):
    """One step of one rank. Delays that the GPU's queued work hides are left out."""

    beat: _Count  # The number of the beat that began it.
    has_collective: bool
    step_us: _Count
    collective_us: _Count = 0  # Waiting in collectives.
    transfer_us: _Count = 0  # Waiting in sends and receives.
    input_us: _Count = 0
    collector_us: _Count = 0  # In the garbage collector.
    send_us: _Count = 0  # On a GPU, the part of `transfer_us` that was in sends. The GPU may have worked meanwhile.
    transfers: _Count = 0  # On a GPU, how many sends or receives it made, whichever is more.


class RankTimes(Sample, frozen=True):
    """Some of one rank's steps."""

    steps: Annotated[tuple[StepTimes, ...], Meta(max_length=MAX_STEPS)] = ()
    # The script's lines on which the most time went: whether each gets input, the line, and its seconds.
    places: Annotated[tuple[tuple[bool, _Text, _Seconds], ...], Meta(max_length=_MAX_PLACES)] = ()
    sample_s: _Seconds = 0  # The time between two samples, which bounds the error of the times.
    on_gpu: bool = False  # Python may run ahead of the GPU, so only the mean of `step_us` says anything.
    waits_are_exact: bool = False  # The waits are not from samples.
    why_no_waits: _Text = ""
    groups: Annotated[tuple[tuple[_Count, _Count, _Count], ...], Meta(max_length=8)] = ()  # Start, stop and stride.
    queued_s: _Seconds = 0  # How long the rank was ready to run but had no CPU. The daemon adds this and the next.
    rank: _Count = 0

    def then(self, later: "RankTimes") -> "RankTimes":
        """Return these steps followed by later ones."""
        seconds: Counter[tuple[bool, str]] = Counter()
        for is_input, place, spent_s in (*self.places, *later.places):
            seconds[is_input, place] += spent_s  # type: ignore[assignment]
        places = tuple((*key, spent_s) for key, spent_s in seconds.most_common(_MAX_PLACES))
        steps, queued_s = (*self.steps, *later.steps)[-MAX_STEPS:], self.queued_s + later.queued_s
        return replace(later, steps=steps, places=places, queued_s=queued_s, groups=later.groups or self.groups)


@dataclass(frozen=True)
class Row:
    """One or more steps in a row that end with the ranks in step. Each list has seconds for each rank."""

    steps: int
    step_s: float
    waits: list[float]
    transfers: list[float]  # The part of `waits` that was in sends and receives.
    inputs: list[float]
    collections: list[float]
    sends: list[float]  # The part of `transfers` during which a GPU may have worked.


@dataclass(frozen=True)
class Table:
    """The steps that every rank has measured, without pauses."""

    ranks: Sequence[RankTimes]
    rows: list[Row]

    @property
    def steps(self) -> int:
        return sum(row.steps for row in self.rows)

    @property
    def seconds(self) -> float:
        return sum(row.step_s for row in self.rows)


def table_of(times: Iterable[RankTimes], from_beat: int = 0) -> Table:
    """Line up the ranks' steps by their beats."""
    ranks = sorted((rank for rank in times if rank.steps), key=lambda rank: rank.rank)
    by_beat = [{step.beat: step for step in rank.steps if step.beat >= from_beat} for rank in ranks]
    shared = sorted(set.intersection(*map(set, by_beat))) if ranks else []
    columns = [[steps[beat] for steps in by_beat] for beat in shared]
    rows = [_row(run) for run in _runs(columns)]
    _move_late_collections(rows)
    if rows and any(rank.on_gpu for rank in ranks):
        rows = _at_the_gpus_pace(rows)
    return Table(ranks, rows and _without_pauses(rows))


def _runs(columns: list[list[StepTimes]]) -> Iterable[list[list[StepTimes]]]:
    """Group steps so that each group ends with a collective, as it does not with accumulated gradients."""
    if not columns:
        return
    fewest = math.ceil(_SHORTEST_ROW_S * 1e6 / max(fmean(column[0].step_us for column in columns), 1))
    in_step = [any(step.has_collective or step.transfer_us for step in column) for column in columns]
    needs_collective = sum(in_step) > 1
    run: list[list[StepTimes]] = []
    for column, is_in_step in zip(columns, in_step, strict=True):
        run.append(column)
        if len(run) >= fewest and (is_in_step or not needs_collective):
            yield run
            run = []


def _row(run: list[list[StepTimes]]) -> Row:
    by_rank = list(zip(*run, strict=True))
    return Row(
        len(run),
        median_low(sum(step.step_us for step in steps) for steps in by_rank) / 1e6,
        [sum(step.collective_us + step.transfer_us for step in steps) / 1e6 for steps in by_rank],
        [sum(step.transfer_us for step in steps) / 1e6 for steps in by_rank],
        [sum(step.input_us for step in steps) / 1e6 for steps in by_rank],
        [sum(step.collector_us for step in steps) / 1e6 for steps in by_rank],
        [sum(step.send_us for step in steps) / 1e6 for steps in by_rank],
    )


def _move_late_collections(rows: list[Row]) -> None:
    """Move a garbage collection back by one row if that is where the other ranks waited for it.

    The hook sees a collection only once it is over, and by then the trainer may have issued the step's last collective.
    """
    for earlier, later in pairwise(rows):
        earlier_wait_s, later_wait_s = max(earlier.waits), max(later.waits)
        for rank, seconds in enumerate(later.collections):
            unexplained_s = earlier_wait_s - earlier.waits[rank] - earlier.collections[rank] - earlier.inputs[rank]
            if max(abs(unexplained_s - seconds), later_wait_s - later.waits[rank]) < _NEARLY * seconds:
                earlier.collections[rank] += seconds
                later.collections[rank] = 0


def _at_the_gpus_pace(rows: list[Row]) -> list[Row]:
    """Even out the step times if Python runs ahead, and waits for the GPU only every few steps, such as to log.

    The steps from one such wait to the next take the same time on both. Those before the first and after the last are
    given the usual time.
    """
    lengths = sorted(row.step_s for row in rows)[:-1]  # The longest may be a pause.
    if not lengths or fmean(lengths) < _RUNS_AHEAD * median_low(lengths):
        return rows
    limit_s = max(_PAUSE_FACTOR * median_low(lengths), fmean(lengths))
    if len(waits := [index for index, row in enumerate(rows) if row.step_s > limit_s]) < 2:
        return rows
    periods = [range(start + 1, end + 1) for start, end in pairwise(waits)]
    paces = [sum(rows[i].step_s for i in period) / sum(rows[i].steps for i in period) for period in periods]
    usual_s = median_low(paces)
    # What a period takes beyond the others is a delay or a pause, which stays in the step that had the longest wait.
    seconds = [usual_s * row.steps for row in rows]
    for period, pace_s in zip(periods, paces, strict=True):
        longest = max(period, key=lambda i: max(*rows[i].waits, *rows[i].inputs, *rows[i].collections))
        beyond_s = (pace_s - usual_s) * sum(rows[i].steps for i in period)
        for index in period if beyond_s < 0 else [longest]:
            seconds[index] += beyond_s / len(period) if beyond_s < 0 else beyond_s
    return [dataclasses.replace(row, step_s=step_s) for row, step_s in zip(rows, seconds, strict=True)]


def _without_pauses(rows: list[Row]) -> list[Row]:
    """Drop the rare, long steps that hold an evaluation, a save or a hiccup. Those of the collector recur, and stay."""
    usual_wait_s = median_low(min(row.waits) for row in rows)
    lengths = [max(row.step_s, *row.inputs, max(row.waits) - min(*row.waits, usual_wait_s)) for row in rows]
    limit_s = _PAUSE_FACTOR * median_low(lengths)
    long = {index for index, row in enumerate(rows) if lengths[index] - max(row.collections) > limit_s}
    of_input = {index for index in long if lengths[index] - max(rows[index].inputs) <= limit_s}
    pauses = long - of_input if len(of_input) > 2 else long
    if len(pauses) > max(2, _RARE * len(rows)):
        return rows
    # A rank's pause after its last collective shows again as the others' wait in the next step.
    pauses |= {index + 1 for index in pauses}
    return [row for index, row in enumerate(rows) if index not in pauses]
