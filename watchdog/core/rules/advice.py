"""The advice on a wait: how to allow it if it was expected, and what to do if it was not."""

from collections.abc import Sequence

from watchdog.core import fmt, stack_reading
from watchdog.core.limits import variable
from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Budget
from watchdog.core.view import View

_WHILE_IT_RUNS = (
    "If not, `meshdog stacks` shows where each rank is, `meshdog pause` gives you time to look,"
    " and `meshdog kill` ends the job now."
)


def how_to_allow(budget: Budget, view: View) -> str:
    """Return advice that names the setting that would have allowed a longer wait."""
    if budget.phase is not None:
        return f"If this wait is expected, raise timeout= of watchdog.phase({budget.phase!r})."
    if budget.name in ("deadlock", "teardown"):
        return f"To wait longer, raise {variable(budget.name)}."
    if any(rank.automatic for rank in view.ranks.values()):  # The script does not call meshdog.
        return f"If this pause is expected, raise {variable(budget.name)}."
    return f"If this pause is expected, wrap it in watchdog.phase(...) or raise {variable(budget.name)}."


def for_a_stall(budget: Budget, view: View) -> str:
    """Return the advice for a job that is waiting, and has not been ended yet."""
    allow = how_to_allow(budget, view)
    return f"{allow} {_WHILE_IT_RUNS if allow.startswith('If ') else _WHILE_IT_RUNS.replace('If not', 'Meanwhile')}"


def for_a_hang(allow: str, ranks: Sequence[RankReport], is_working: bool = False) -> str:
    """Return `allow`, and then what to do if the culprit, or one of several suspects, should not have paused."""
    if not ranks:
        return allow
    if len(ranks) > 1:
        check = f"compare the stacks of {fmt.ranks(rank.rank for rank in ranks)}, and look for the one that differs"
    else:
        check = _what_to_check(ranks[0], is_working)
    return f"{allow} {'If not' if allow.startswith('If ') else 'Otherwise'}, {check}."


def _what_to_check(rank: RankReport, is_working: bool) -> str:
    """Return where to look for the cause. Any user may read it, so it names no file."""
    who = f"rank {rank.rank}"
    if rank.stopped:
        return f"find what stopped {who} on {rank.node}: a signal, a debugger or a frozen cgroup"
    if rank.thread_error or rank.in_flight or rank.other_errors:
        return f"start from the exception in {who}"
    if any(process.state == "disk-sleep" for process in filter(None, (rank.process, *rank.workers))):
        return f"check the disks and network file systems of {rank.node}, on which {who} is blocked"
    if stack_reading.waits_for(rank.stack) == stack_reading.LOADER:
        return f"look at the dataset code and the storage from which {who} loads its batches"
    if is_working:
        return f"look for a loop that never ends where {who} is working"
    if rank.has_waited_outside:
        return f"check the service or storage that {who} waits for, and give that call a timeout"
    return f"look at the stack of {who} for a call that never returns, and restart from the last checkpoint"
