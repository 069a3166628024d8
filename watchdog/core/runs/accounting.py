"""Makes a job's report from the records of its attempts."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.grouping import group_by
from watchdog.core.runs import advice, attempt_time, lineage
from watchdog.core.runs.attempt_time import Piece
from watchdog.core.runs.record import RunRecord
from watchdog.core.runs.report import AttemptSummary, Outcome, Part, Report, Seconds, Span, StepTimePoint
from watchdog.core.slowdowns.slowdown import MAX_RANKS, Slowdown

MAX_HISTORY = 200
_MAX_STRETCHES = 600  # Of all attempts together, for the timeline and the step times.
_MAX_INCIDENTS = 500
_SMALLEST_SHARE = 0.01  # A cause that one short attempt had is not worth showing.
_UNSEEN_S = 5  # Training that no daemon saw is worth a note from this length.


def report_of(records: list[RunRecord]) -> Report:
    """Return the report on a job. `records` has one for each of its attempts, oldest first."""
    first, last = records[0], records[-1]
    # While its nodes come back one by one, torchrun may start ranks and replace them at once. That is restarting.
    records = [record for record in records if record.meter.steps or record.kind or record is first or record is last]
    kept = _kept_steps(records)
    timeline, points, totals = _Timeline(), [], []
    history, started = [], first.started - first.launch_s
    for number, (record, kept_steps) in enumerate(zip(records, kept, strict=True), 1):
        # Clocks differ between nodes, and a launcher may start new ranks before the old ones are gone.
        wait = Piece(Part.RESTARTING if number > 1 else Part.STARTUP, record.started - started - timeline.end_s)
        own = [*attempt_time.pieces(record, kept_steps, record is last, max(1, _MAX_STRETCHES // len(records)))]
        if record is not last:
            own = _cut(own, records[number].started - record.started)
        timeline.add(wait, number)
        start_s = timeline.end_s if number > 1 else 0
        for piece in own:
            timeline.add(piece, number)
            if piece.step_s > 0:
                label = piece.label if record.labels else None
                points.append(StepTimePoint(round(timeline.end_s, 3), number, label, round(piece.step_s, 6)))
        totals.append(_by_part(own))
        history.append(_summary(record, number, start_s, timeline.end_s, kept_steps))
    seconds = Seconds(**{part: round(total_s, 3) for part, total_s in timeline.totals.items()})
    later_startups_s = sum(total[Part.STARTUP] for total in totals[1:])
    measured = [record.slowdowns for record in records if record.slowdowns.steps]
    report = Report(
        job=last.job,
        wall_s=round(sum(seconds.by_part().values()), 3),
        attempts=len(records),
        seconds=seconds,
        slowdowns=_slowdowns(records, [total[Part.TRAINING] + total[Part.REDONE] for total in totals]),
        slowdown_steps=sum(slowdowns.steps for slowdowns in measured),
        slowdown_note=(measured[-1] if measured else last.slowdowns).note,
        id=first.id,
        outcome=last.outcome,
        started=round(started, 3),
        uid=last.uid,
        world_size=last.world_size,
        nodes=last.nodes,
        gpus=next((record.gpus for record in reversed(records) if record.gpus), 0),
        scheduler_job=last.scheduler_job,
        lost_s=round(seconds.stalled + seconds.restarting + seconds.redone + later_startups_s, 3),
        queued_s=round(min(sum(_queued_s(*pair) for pair in pairwise(records)), seconds.restarting), 3),
        steps=sum(attempt.steps for attempt in history),
        redone_steps=sum(attempt.redone_steps for attempt in history),
        saves=sum(record.meter.saves for record in records),
        longest_pause_s=round(max(record.meter.longest_pause_s for record in records), 3),
        history=tuple(history[-MAX_HISTORY:]),
        timeline=timeline.spans(),
        step_times=tuple(points),
        incidents=tuple(incident for record in records for incident in record.incidents)[-_MAX_INCIDENTS:],
        notes=tuple(dict.fromkeys(_notes(records, kept))),
    )
    return replace(report, advice=advice.for_job(report, records))


class _Timeline:
    """Pieces laid end to end."""

    def __init__(self) -> None:
        self.end_s = 0.0
        self.totals = dict.fromkeys(Part.ALL, 0.0)
        self._spans: list[Span] = []

    def add(self, piece: Piece, attempt: int) -> None:
        if piece.seconds <= 0:
            return
        start_s, self.end_s = self.end_s, self.end_s + piece.seconds
        self.totals[piece.part] += piece.seconds
        if self._spans and (self._spans[-1].part, self._spans[-1].attempt) == (piece.part, attempt):
            start_s = self._spans.pop().start_s
        self._spans.append(Span(piece.part, attempt, start_s, self.end_s))

    def spans(self) -> tuple[Span, ...]:
        wall_s = round(sum(round(total_s, 3) for total_s in self.totals.values()), 3)
        starts = [min(round(span.start_s, 3), wall_s) for span in self._spans]
        bounds = zip(self._spans, pairwise([*starts, wall_s]), strict=True)
        return tuple(replace(span, start_s=start, end_s=end) for span, (start, end) in bounds if start < end)


def _by_part(pieces: list[Piece]) -> dict[str, float]:
    return {part: sum(piece.seconds for piece in pieces if piece.part == part) for part in Part.ALL}


def _cut(pieces: list[Piece], most_s: float) -> list[Piece]:
    """Return the pieces of the first `most_s` seconds."""
    kept = []
    for piece in pieces:
        kept.append(piece._replace(seconds=max(0, min(piece.seconds, most_s))))
        most_s -= piece.seconds
    return kept


def _kept_steps(records: list[RunRecord]) -> list[float | None]:
    """Return for each attempt how many of its steps were kept, or None if none is known to be lost.

    The labels at which later attempts began are proof. Without them, a job is taken to resume from its last save.
    """
    kept: list[float | None] = []
    resumed: int | None = None  # The lowest label at which a later attempt began.
    saves = any(record.meter.saves for record in records)
    for record in reversed(records):
        if record.labels is not None and resumed is not None:
            kept.append(attempt_time.steps_before(record, resumed))
        elif saves and record.was_cut_short(record is records[-1]):
            kept.append(record.meter.saved_steps)
        else:
            kept.append(None)
        if record.labels is not None:
            resumed = record.labels[0] if resumed is None else min(resumed, record.labels[0])
    return kept[::-1]


def _summary(record: RunRecord, number: int, start_s: float, end_s: float, kept_steps: float | None) -> AttemptSummary:
    first_step, last_step = record.labels or (None, None)
    return AttemptSummary(
        number,
        round(start_s, 3),
        round(end_s, 3),
        record.outcome,
        record.kind,
        record.verdict,
        record.headline,
        record.meter.steps,
        first_step,
        last_step,
        0 if kept_steps is None else record.meter.steps - round(kept_steps),
    )


def _queued_s(earlier: RunRecord, later: RunRecord) -> float:
    """Return for how long between two attempts the job had given its GPUs back."""
    is_same_run = bool(later.scheduler_job) and (later.scheduler_job, later.requeues) == (
        earlier.scheduler_job,
        earlier.requeues,
    )
    if is_same_run or lineage.shares_a_launcher(earlier, later):
        return 0
    return max(0, later.started - later.launch_s - earlier.ended)


def _slowdowns(records: list[RunRecord], trained_s: list[float]) -> tuple[Slowdown, ...]:
    """Combine the slowdowns of the attempts that were measured, each weighted by how long it trained."""
    measured = [(record.slowdowns, weight) for record, weight in zip(records, trained_s, strict=True)]
    measured = [(slowdowns, weight) for slowdowns, weight in measured if slowdowns.steps and weight > 0]
    total = math.fsum(weight for _, weight in measured)
    weighted = [replace(one, share=one.share * weight / total) for each, weight in measured for one in each.found]
    combined = []
    for alike in group_by(weighted, lambda slowdown: slowdown.cause).values():
        largest, ranks = max(alike, key=lambda slowdown: slowdown.share), {r for one in alike for r in one.ranks}
        count = max(len(ranks), *(slowdown.rank_count for slowdown in alike))
        share = round(sum(slowdown.share for slowdown in alike), 3)
        combined.append(replace(largest, share=share, ranks=tuple(sorted(ranks)[:MAX_RANKS]), rank_count=count))
    return tuple(sorted((one for one in combined if one.share >= _SMALLEST_SHARE), key=lambda one: -one.share))


def _notes(records: list[RunRecord], kept: list[float | None]) -> Iterator[str]:
    first, last = records[0], records[-1]
    for index, (record, kept_steps) in enumerate(zip(records, kept, strict=True)):
        is_proven = record.labels is not None and any(later.labels for later in records[index + 1 :])
        if record.meter.steps > record.meter.saved_steps and record.was_cut_short(record is last) and not is_proven:
            yield _redone_note(record, kept_steps)
    if Counter(lineage.link(*pair) for pair in pairwise(records))[lineage.Link.NAME]:
        yield "Runs count as one job here because they have one name and one command, and each followed a failure."
    if first.requeues:
        yield "The job was requeued before the first attempt shown. The records of its earlier runs are not here."
    if any(record.outcome == Outcome.UNKNOWN for record in records):
        yield "A daemon stopped before its attempt ended, so that attempt is counted only until it was last seen."
    if (unwatched_s := sum(record.meter.unwatched_s for record in records)) >= 1:
        yield f"No daemon ran for {fmt.duration(unwatched_s)}. Phases in that time count as training, but saves do not."
    if any(each.meter.first_steps > 2 and attempt_time.unseen_training_s(each) > _UNSEEN_S for each in records):
        yield "The job was training before a daemon found it, so its start-up is estimated from its step time."
    if any(record.first_rank and record.nodes > 2 for record in records):
        yield "Rank 0's node has the best record. Here, short saves and phases of other nodes may count as training."
    if any(record.meter.last.is_rough for record in records):
        yield "No rank of this node beat or stepped an optimizer, so the number of steps and their times are rough."
    if last.outcome == Outcome.FINISHED and not any(record.meter.steps for record in records):
        yield "No step was seen, so all the time counts as start-up. Call `watchdog.beat(step)` in every step."


def _redone_note(record: RunRecord, kept_steps: float | None) -> str:
    if kept_steps is None and record.labels is not None:
        return "No save was seen, so `redone` has the steps of the last failure only once the job resumes."
    if record.labels is not None:
        return "`redone` includes the steps since the last save, which are lost unless the script saved in another way."
    why = "The script's step numbers repeat" if record.meter.labels_repeat else "meshdog counted the steps itself"
    fix = "Give `watchdog.beat(step)` the global step to have it measured."
    if kept_steps is None:
        return f"{why} and saw no save, so `redone` is not known, and any lost steps count as training. {fix}"
    return f"{why}, so `redone` assumes that the job resumes from its last save. {fix}"
