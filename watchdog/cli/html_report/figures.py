"""The four large numbers at the top of the page."""

from typing import NamedTuple

from watchdog.core import fmt
from watchdog.core.runs.report import Outcome, Report
from watchdog.core.runs.wording import LEAST_S, cost, has_cost, percent, share_of_wall


class Figure(NamedTuple):
    """One large number, with a line above it and a line below."""

    label: str
    value: str
    detail: str
    tone: str = "plain"


def figures(report: Report) -> list[Figure]:
    training_s = report.seconds.training
    held = cost(report, report.wall_s - report.queued_s) if has_cost(report) else ""
    return [
        Figure("Wall time", fmt.duration(report.wall_s), held),
        Figure("Useful training", share_of_wall(report, training_s), _amount(report, training_s)),
        _interruptions(report),
        _slow_steps(report),
    ]


def _amount(report: Report, seconds: float) -> str:
    return cost(report, seconds) if has_cost(report) else fmt.duration(seconds)


def _interruptions(report: Report) -> Figure:
    if report.lost_s < LEAST_S:
        return Figure("Lost to failures", "0%", "nothing stalled or was redone")
    share, detail = share_of_wall(report, report.lost_s), _amount(report, report.lost_s - report.queued_s)
    if report.redone_steps:
        detail += f", {fmt.count(report.redone_steps, 'step')}"
    if report.seconds.stalled or any(attempt.outcome == Outcome.FAILED for attempt in report.history):
        return Figure("Lost to failures", share, detail, "bad")
    return Figure("Lost to restarts", share, detail, "warn")


def _slow_steps(report: Report) -> Figure:
    label = "Lost to slow steps"
    if not report.slowdowns:
        return Figure(label, "0%", "no cause found") if report.slowdown_steps else Figure(label, "?", "not measured")
    share = min(sum(slowdown.share for slowdown in report.slowdowns), 1)
    return Figure(label, percent(share), f"of training: {_amount(report, share * report.seconds.training)}", "warn")
