"""Prints `meshdog report`: what happened, what it cost, and what to do."""

import time

from watchdog.cli.views.text_views import line
from watchdog.core import fmt
from watchdog.core.runs import wording
from watchdog.core.runs.report import PART_MEANINGS, AttemptSummary, Outcome, Part, Report

_MAX_ATTEMPTS = 12
_BAR_WIDTH = 20
_PART_COLOURS = {Part.TRAINING: "green", Part.STALLED: "red", Part.RESTARTING: "red", Part.REDONE: "red"}
_OUTCOME_COLOURS = {Outcome.FINISHED: "green", Outcome.RUNNING: "green", Outcome.FAILED: "red"}


def show(report: Report) -> None:
    line((wording.headline(report, f"Job {report.job}"), "bold"))
    line((", ".join(_facts(report)), "dim"))
    _show_parts(report)
    _show_attempts(report)
    _show_slowdowns(report)
    _show_advice(report)
    if report.notes:
        _title("Notes")
    for note in report.notes:
        line(f"  {note}")


def _title(text: str) -> None:
    line()
    line((text, "bold"))


def _when(report: Report, after_s: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(pattern, time.localtime(report.started + after_s))


def _facts(report: Report) -> list[str]:
    gpus = f" with {fmt.count(report.gpus, 'GPU')}" if report.gpus else ""
    facts = [
        f"Started {_when(report, 0, '%Y-%m-%d %H:%M:%S %Z')}",
        f"{fmt.count(report.world_size, 'rank')} on {fmt.count(report.nodes, 'node')}{gpus}",
        fmt.count(report.steps, "step"),
        fmt.count(report.saves, "save"),
    ]
    return [*facts, *([f"scheduler job {report.scheduler_job}"] if report.scheduler_job else []), f"id {report.id}"]


def _show_parts(report: Report) -> None:
    _title("Where the time went")
    shown = {part: s for part, s in report.seconds.by_part().items() if s >= wording.LEAST_S or part == Part.TRAINING}
    costs = {part: f"{wording.cost_of_part(report, part)}  " if wording.has_cost(report) else "" for part in shown}
    width = max(map(len, costs.values()))
    for part, seconds in shown.items():
        bar = "#" * round(_BAR_WIDTH * seconds / (report.wall_s or 1))
        figures = f"{fmt.duration(seconds):>8} {wording.share_of_wall(report, seconds):>6}  {costs[part]:>{width}}"
        drawn = f"{bar:{_BAR_WIDTH}}", _PART_COLOURS.get(part, "yellow")
        line(f"  {part:10}{figures}", drawn, (f"  {PART_MEANINGS[part]}", "dim"))
    if report.queued_s >= 1:
        line(f"  For {fmt.duration(report.queued_s)} of `restarting` the job was queued or not running, at no cost.")


def _steps_text(attempt: AttemptSummary) -> str:
    if attempt.first_step is None:
        taken = fmt.count(attempt.steps, "step") if attempt.steps else "no step"
    else:
        taken = f"steps {attempt.first_step} to {attempt.last_step}"
    return f"{taken}, {attempt.redone_steps:,} lost" if attempt.redone_steps else taken


def _show_attempts(report: Report) -> None:
    if report.attempts == 1 and not report.history[0].kind:
        return
    _title("Attempts")
    if (hidden := report.attempts - _MAX_ATTEMPTS) > 0:
        line(f"  {fmt.count(hidden, 'earlier attempt')} not shown; --json and --html have more")
    for attempt in report.history[-_MAX_ATTEMPTS:]:
        outcome = f"{attempt.outcome:8}", f"bold {_OUTCOME_COLOURS.get(attempt.outcome, 'yellow')}"
        length = fmt.duration(attempt.end_s - attempt.start_s)
        line(
            f"  {attempt.number:<3}{_when(report, attempt.start_s)} {length:>8}  ", outcome, f"  {_steps_text(attempt)}"
        )
        if attempt.kind:
            line(f"     {attempt.kind}, incident {attempt.incident}: {attempt.headline}")


def _show_slowdowns(report: Report) -> None:
    if not (report.slowdowns or report.slowdown_steps or report.slowdown_note):
        return
    _title("Why steps are slow")
    for slowdown in report.slowdowns:
        ranks = f" ({wording.slow_ranks(slowdown)})" if slowdown.ranks else ""
        won_s = slowdown.share * report.seconds.training
        gain = f"{wording.percent(slowdown.share)} of training, or {wording.cost(report, won_s)}, could be won back."
        line((f"  {wording.CAUSES.get(slowdown.cause, slowdown.cause)}{ranks}", "yellow"), f": {gain}")
        if slowdown.summary:
            line(f"    {slowdown.summary}")
        if slowdown.place:
            line(f"    Where: {slowdown.place}")
        line(f"    {slowdown.advice}")
    if report.slowdown_steps and not report.slowdowns:
        line(f"  No cause was found in {fmt.count(report.slowdown_steps, 'step')}.")
    if report.slowdown_note:
        line(f"  {report.slowdown_note}")


def _show_advice(report: Report) -> None:
    failure = next((each for each in reversed(report.history) if each.kind and each.outcome != Outcome.STOPPED), None)
    if failure is None and not report.advice:
        return
    _title("What to do")
    if failure is not None:
        line(f"  See the evidence for the {failure.kind} verdict, and how to fix its cause:")
        line((f"    meshdog explain {failure.incident}", "bold"))
    for advice in report.advice:
        line(f"  {advice.text}")
        if advice.setting:
            line((f"    {advice.setting}", "bold"))
