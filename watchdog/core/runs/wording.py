"""Puts a report into words, for the terminal, the HTML page and the last lines of `meshdog run`."""

from collections import Counter

from watchdog.core import fmt
from watchdog.core.runs.report import Outcome, Part, Report
from watchdog.core.slowdowns.slowdown import Cause, Slowdown
from watchdog.core.verdicts import PREEMPTED

LEAST_S = 0.05  # Less would be shown as "0.0s".
CAUSES = {
    Cause.INPUT: "Waiting for input",
    Cause.GARBAGE_COLLECTION: "Garbage collection",
    Cause.SLOW_RANK: "A slow rank",
    Cause.UNEVEN_WORK: "Uneven work",
    Cause.PIPELINE_STAGE: "A heavy pipeline stage",
    Cause.UNKNOWN: "Cause unknown",
}
_OPENINGS = {
    Outcome.RUNNING: "is still running after",
    Outcome.FINISHED: "finished after",
    Outcome.FAILED: "failed after",
    Outcome.STOPPED: "was stopped after",
}
_NOUNS = {
    "hang": ("hang", "hangs"),
    "crash": ("crash", "crashes"),
    "desync": ("desync", "desyncs"),
    "startup": ("failed start", "failed starts"),
    "teardown": ("hang at exit", "hangs at exit"),
    "manual": ("manual kill", "manual kills"),
    "gpu_fault": ("GPU fault", "GPU faults"),
    "node_lost": ("lost node", "lost nodes"),
    PREEMPTED: ("preemption", "preemptions"),
}
_FAILURE, _STOP = ("failure", "failures"), ("stop", "stops")


def percent(share: float) -> str:
    """Return "12%" or "0.4%". Only all of something is "100%", and only none of it is "0%"."""
    if 0 < share < 0.0005:
        return "<0.1%"
    if 0.9995 <= share < 1 - 1e-9:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.995 <= share < 0.9995 else f"{share:.0%}"


def share_of_wall(report: Report, seconds: float) -> str:
    return percent(seconds / report.wall_s if report.wall_s > 0 else 0)


def has_cost(report: Report) -> bool:
    """Return whether `cost` says more than the time does. For one rank with no GPU it does not."""
    return report.gpus > 0 or report.world_size > 1


def cost(report: Report, seconds: float) -> str:
    """Return what a stretch of the job's time comes to on all its GPUs, or else on all its ranks."""
    holder, total_s = ("GPU", seconds * report.gpus) if report.gpus else ("rank", seconds * report.world_size)
    units = ((3600, "hours"), (60, "minutes"))
    size_s, unit = next(((size_s, unit) for size_s, unit in units if total_s >= size_s), (1, "seconds"))
    amount = total_s / size_s
    return f"{amount:,.{0 if amount >= 100 else 1}f} {holder} {unit}"


def cost_of_part(report: Report, part: str) -> str:
    """Return the `cost` of one part. Time in a queue costs nothing."""
    return cost(report, report.seconds.by_part()[part] - (report.queued_s if part == Part.RESTARTING else 0))


def slow_ranks(slowdown: Slowdown) -> str:
    """Return "rank 3". If the ranks that keep the job waiting are too many to list, return their number."""
    count = max(slowdown.rank_count, len(slowdown.ranks))
    if count > len(slowdown.ranks) or len(fmt.spans(slowdown.ranks)) > 8:
        return fmt.count(count, "rank")
    return fmt.ranks(slowdown.ranks) if count else ""


def _interruptions(report: Report) -> Counter[tuple[str, str]]:
    """Count the attempts that did not finish, by the noun for their end."""
    return Counter(
        _NOUNS.get(attempt.kind, _STOP if attempt.outcome == Outcome.STOPPED else _FAILURE)
        for attempt in report.history
        if attempt.kind or attempt.outcome in (Outcome.FAILED, Outcome.STOPPED)
    )


def _cause_of_loss(report: Report) -> str:
    """Return "A hang" or "2 hangs and a crash". If that would be long or incomplete, return a general word."""
    counts = _interruptions(report)
    if not counts:  # In observe mode, or while the job still runs, time is lost although no attempt has ended.
        return "Restarts" if report.seconds.restarting else "Stalls"
    if len(counts) > 2 or len(report.history) < report.attempts:
        return "Failures and restarts"
    text = " and ".join(f"a {nouns[0]}" if n == 1 else fmt.count(n, *nouns) for nouns, n in counts.most_common())
    return text[0].upper() + text[1:]


def headline(report: Report, subject: str = "The job") -> str:
    """Return "The job finished after 3h20m and 2 attempts. A hang cost 8m20s, or 8.9 GPU hours."."""
    attempts = f" and {report.attempts:,} attempts" if report.attempts > 1 else ""
    opening = (
        f"{subject} {_OPENINGS.get(report.outcome, 'was last seen after')} {fmt.duration(report.wall_s)}{attempts}."
    )
    if (lost_s := report.lost_s) >= LEAST_S:
        held = f", or {cost(report, lost_s - report.queued_s)}" if has_cost(report) else ""
        return f"{opening} {_cause_of_loss(report)} cost {fmt.duration(lost_s)}{held}."
    if report.outcome in (Outcome.FINISHED, Outcome.RUNNING):
        return f"{opening} No time was lost to failures."
    return opening


def closing_lines(report: Report, more: str) -> list[str]:
    """Return the two or three lines with which `meshdog run` ends. `more` says where to find the rest."""
    shown = sorted(report.seconds.by_part().items(), key=lambda item: (item[0] != Part.TRAINING, -item[1]))
    large = [(part, s) for part, s in shown if part == Part.TRAINING or s >= 0.005 * report.wall_s]
    parts = f"its time: {', '.join(f'{part} {share_of_wall(report, seconds)}' for part, seconds in large)}."
    first = headline(report, f"job {fmt.printable(report.job, 200)}")
    if not report.slowdowns:
        return [first, f"{parts} {more}"]
    slowest = report.slowdowns[0]
    ranks = f" ({slow_ranks(slowest)})" if slowest.ranks else ""
    cause = f"{CAUSES.get(slowest.cause, slowest.cause).lower()}{ranks}"
    return [first, parts, f"{percent(slowest.share)} of training could be won back: {cause}. {more}"]
