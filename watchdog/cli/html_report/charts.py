"""Lays out the timeline and the graph of step times. Every position and size is a percentage of the chart's."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from watchdog.core import fmt
from watchdog.core.grouping import group_by
from watchdog.core.runs.report import AttemptSummary, Part, Report, Span, StepTimePoint

_MAX_LANES = 8  # With more attempts, all share one lane.
# A lane with more spans than both of these is drawn as columns, because its widened boxes would hide the training.
_FEW_BOXES, _BOXES_PER_PERCENT = 12, 4
_COLUMNS = 120
# The least width of each part's boxes, so that saves and failures still show in a long job.
_THINNEST = {Part.TRAINING: 0, Part.STALLED: 0.25, Part.RESTARTING: 0.25, Part.REDONE: 0.25}
_PIXEL = 0.12  # That of the other parts.
_MAX_TICKS = 6
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_INTERVALS_S = (
    *(1, 2, 5, 10, 15, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * _DAY for days in (1, 2, 4, 7, 14, 28)),
)


class Box(NamedTuple):
    """A rectangle in the colour of one part."""

    part: str
    x: float
    width: float
    y: float = 0
    height: float = 100
    tip: str = ""


class Lane(NamedTuple):
    """One row of the timeline."""

    label: str
    boxes: list[Box]
    is_summed: bool  # Whether the boxes are columns that show each part's share, and not single spans.


class Tick(NamedTuple):
    """A label on an axis."""

    at: float
    text: str


class StepChart(NamedTuple):
    """The graph of step times, with one line for each attempt."""

    lines: str  # An SVG path.
    areas: str
    ticks: list[Tick]  # Measured from the top.
    cut_off: int  # How many points are above the top.


def position(report: Report, at_s: float) -> float:
    """Return where a moment, in seconds since the job started, is on the time axis."""
    return min(max(100 * at_s / report.wall_s, 0), 100) if report.wall_s > 0 else 0


def step_time_text(seconds: float) -> str:
    """Return "42 ms", "1.25 s" or "2m05s"."""
    if seconds >= _MINUTE:
        return fmt.duration(seconds)
    return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"


def lanes(report: Report) -> list[Lane]:
    """Return a lane for each attempt, or one for all of them if there are many."""
    by_attempt = group_by(report.timeline, lambda span: span.attempt)
    if len(by_attempt) > _MAX_LANES:
        return [_lane(report, "All attempts", report.timeline)]
    return [_lane(report, f"Attempt {number}", spans) for number, spans in by_attempt.items()]


def _lane(report: Report, label: str, spans: Sequence[Span]) -> Lane:
    extent = position(report, spans[-1].end_s) - position(report, spans[0].start_s)
    if len(spans) > max(_FEW_BOXES, _BOXES_PER_PERCENT * extent):
        return Lane(label, list(_columns(report, spans)), is_summed=True)
    boxes = []
    for span in sorted(spans, key=lambda span: _THINNEST.get(span.part, _PIXEL)):  # Widened boxes go on top.
        x = position(report, span.start_s)
        width = max(position(report, span.end_s) - x, _THINNEST.get(span.part, _PIXEL))
        tip = f"{span.part}: {fmt.duration(span.end_s - span.start_s)} from {clock_text(report, span.start_s)}"
        boxes.append(Box(span.part, min(x, 100 - width), width, tip=tip))
    return Lane(label, boxes, is_summed=False)


def _columns(report: Report, spans: Sequence[Span]) -> Iterator[Box]:
    """Divide the spans' time into equal columns, and stack the parts of each, with training at the bottom."""
    start, end = position(report, spans[0].start_s), position(report, spans[-1].end_s)
    if end <= start:
        return
    count = math.ceil(_COLUMNS * (end - start) / 100)
    width = (end - start) / count
    shares: list[dict[str, float]] = [defaultdict(float) for _ in range(count)]
    for span in spans:
        left, right = ((position(report, at_s) - start) / width for at_s in (span.start_s, span.end_s))
        for index in range(int(left), min(math.ceil(right), count)):
            shares[index][span.part] += min(right, index + 1) - max(left, index)
    for index, column in enumerate(shares):
        y = 100.0
        for part in Part.ALL:
            if (height := 100 * column[part]) > 0:
                y -= height
                # Each column reaches under the next, or rounding would leave thin lines between them.
                yield Box(part, start + index * width, width * min(1.5, count - index), max(y, 0), height)


def parts_bar(report: Report) -> list[Box]:
    """Return the parts' totals, side by side."""
    seconds = report.seconds.by_part()
    edges = [position(report, at_s) for at_s in itertools.accumulate(seconds.values(), initial=0)]
    return [
        Box(part, left, right - left) for part, (left, right) in zip(seconds, itertools.pairwise(edges), strict=True)
    ]


def clock_text(report: Report, at_s: float) -> str:
    """Return a moment of the job in local time, with the date if the job may have more than one."""
    return time.strftime("%b %d %H:%M" if report.wall_s > _DAY else "%H:%M:%S", time.localtime(report.started + at_s))


def time_ticks(report: Report) -> list[Tick]:
    """Return round moments of local time. Those at the very ends are left out, because their labels would not fit."""
    fitting = (interval_s for interval_s in _INTERVALS_S if report.wall_s / interval_s <= _MAX_TICKS)
    interval_s = next(fitting, None) or math.ceil(report.wall_s / _MAX_TICKS / _DAY) * _DAY
    ticks = []
    for nominal_s in range(0, math.ceil(report.wall_s) + interval_s, interval_s):
        # Clocks may change during a job, so each tick is rounded by the offset at its own time.
        local = report.started + time.localtime(report.started + nominal_s).tm_gmtoff
        at_s = nominal_s + -local % min(interval_s, _DAY)
        moment = time.localtime(round(report.started + at_s))
        if interval_s < _MINUTE:
            form = "%H:%M:%S"
        else:
            form = "%b %d" if interval_s >= _DAY or moment[3:5] == (0, 0) else "%H:%M"
        if 3 < (at := position(report, at_s)) < 97:
            ticks.append(Tick(at, time.strftime(form, moment)))
    return ticks


def step_chart(report: Report) -> StepChart:
    """Lay out the step times, of which there must be at least one. A few very slow ones must not flatten the rest."""
    times = sorted(point.step_s for point in report.step_times)
    highest = max(min(times[-1], 2 * times[int(0.95 * (len(times) - 1))]), 1e-6)
    unit = 10 ** math.floor(math.log10(highest / 4))
    interval = next(unit * factor for factor in (1, 2, 5, 10) if 4 * unit * factor >= highest)
    count = math.floor(highest / interval) + 1
    top = count * interval

    def place(point: StepTimePoint) -> tuple[float, float]:
        return position(report, point.at_s), max(100 - 100 * point.step_s / top, 0)

    lines, areas = [], []
    for points in group_by(report.step_times, lambda point: point.attempt).values():
        places = [place(point) for point in points]
        path = "M" + " ".join(f"{x:.2f},{y:.1f}" for x, y in places)
        lines.append(f"{path}h0")  # With round caps, this shows an attempt that has a single point.
        areas.append(f"{path}V100H{places[0][0]:.2f}Z")
    ticks = [Tick(100 - 100 * index / count, step_time_text(index * interval)) for index in range(count + 1)]
    return StepChart("".join(lines), "".join(areas), ticks, sum(step_s > top for step_s in times))


def steps_text(attempt: AttemptSummary) -> str:
    """Return an attempt's steps by the script's labels, as in "100 to 250", or else how many it took."""
    if attempt.first_step is None or attempt.last_step is None:
        return fmt.count(attempt.steps, "step")
    return f"{attempt.first_step:,} to {attempt.last_step:,}"
