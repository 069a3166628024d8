"""The findings of the kind `preempted`: a job that was told to stop, and that nothing in it is to blame for."""

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.failures import Failure
from watchdog.core.saves.time_limits import ALLOW_LONGER
from watchdog.core.verdicts import PREEMPTED, Cause, Finding, Kind

CAUSE = Cause.REQUEST  # Of a stop. It wins over the exits and broken connections that follow from it.
BAD_SAVE = "bad_save"  # The signature of a stop whose save may hold bad weights.
_WHY = {
    "signal": "after a SIGTERM",
    "time_limit": "before its time limit",
    "requested": "on request",
}
_ENDED_FROM_OUTSIDE = (Kind.CRASH, Kind.LEFT_EARLY, Kind.NODE_LOST)
_SAVE_FIRST = "To save before such a stop, call watchdog.should_save() in every step"
_NO_ERROR = "If the job's output shows no error, the save had too little time."


def stopped(reason: str, step: int | None, caution: str = "") -> Finding:
    """Return the finding for a job whose ranks have all saved, and are exiting. Its `failure.step` is the save's.

    `caution` says why that save may hold bad weights, if it may.
    """
    headline = f"every rank {fmt.saved(step)}, to stop {_WHY.get(reason, 'on request')}"
    advice = "Start the job again to resume from that save."
    if caution:
        headline, advice = f"{headline}, but {caution}", "Resume from an earlier save, not from the one at the stop."
    failure = Failure(BAD_SAVE if caution else "", step)
    return Finding(
        Kind.ABORT, headline, advice=advice, cause=CAUSE, cancelled=True, new_kind=PREEMPTED, failure=failure
    )


def unconfirmed(node: str, problem: str = "") -> Finding:
    """Return the finding for a SIGTERM that no save followed. With no `problem`, it is one to store before the save.

    SIGKILL may end the sidecar together with the ranks, and nothing could be reported afterwards.
    """
    headline = f"it got SIGTERM on {node}, and no save was confirmed after that"
    if problem:
        return Finding(Kind.CRASH, headline, notes=(problem,), cancelled=True, new_kind=PREEMPTED)
    note = "this was stored as the save began: if the job has gone, SIGKILL cut the save short"
    return Finding(Kind.CRASH, headline, notes=(note,), advice=ALLOW_LONGER, cancelled=True, new_kind=PREEMPTED)


def instead_of(finding: Finding, was_signalled: bool, is_saving: bool) -> Finding:
    """Return `preempted` in place of a finding that a signal from outside explains, or else the finding itself.

    `was_signalled` says that `meshdog run` got the signal. An exception stays a crash, and so does Ctrl-C on a rank.
    """
    is_explained = was_signalled and not finding.cancelled and finding.cause is not Cause.EXCEPTION
    if finding.kind not in _ENDED_FROM_OUTSIDE or not (is_explained or finding.new_kind == PREEMPTED):
        return replace(finding, cancelled=True) if was_signalled else finding
    what = "it was ended before it had saved" if is_saving else "it was told to stop"
    save_first = f"{_SAVE_FIRST}." if was_signalled else f"{_SAVE_FIRST}, and send the signal to `meshdog run`."
    return Finding(
        finding.kind,
        f"{what}: {finding.headline}",
        detail=finding.detail,
        advice=f"{_NO_ERROR} {ALLOW_LONGER}" if is_saving else save_first,
        cause=finding.cause,
        cancelled=True,
        new_kind=PREEMPTED,
    )
