"""When a large job is surveyed, and what has to follow from a survey's summary."""

import math
from collections.abc import Hashable, Mapping

from watchdog.core.limits import Limits
from watchdog.core.mesh import tree
from watchdog.core.mesh.summaries import Summary
from watchdog.core.slowdowns.straggler_rule import stands_out
from watchdog.core.warning_rules import SKEW_ROLL_CALLS, skew_floor

MOST_ASKED_IN_FULL = 20  # With more other nodes, routine roll calls would be over 30 s apart, so surveys replace them.
ANSWER_S = 2.0  # For one node's own summary: a second for its hooks, and one for the network.
_FANOUT = 12  # Smaller than that of a roll call, because a relay's connections are steady traffic.
_HOP_S = 1.0
_MISSES_TO_COUNT = 2  # Among thousands of connections one fails now and then, so one incomplete survey is no sign.
_LONGEST_REST_S_PER_NODE = 1.5  # Roll calls this far apart cost the caller the same in a job of any size.


def is_surveyed(nodes: int) -> bool:
    return nodes - 1 > min(MOST_ASKED_IN_FULL, tree.FANOUT)


def fanout() -> int:
    return min(_FANOUT, tree.FANOUT)


def time_for_s(members: int) -> float:
    """Return how long a node may take to survey so many others. Each level has the time to replace a relay."""
    return (ANSWER_S + _HOP_S) * 2.0 ** (tree.levels(members, fanout()) - 1) - _HOP_S


def wait_for_relay_s(members: int) -> float:
    """Return how long to wait for a relay that surveys so many others."""
    return time_for_s(members) + _HOP_S


def suspect_in(summary: Summary) -> int | None:
    """Return the rank that may be a straggler, because it waits clearly less than the others."""
    if (waiting := summary.waiting) is None or waiting.ranks < 2:
        return None
    usual = (waiting.total - waiting.least) / (waiting.ranks - 1)
    return waiting.least_rank if stands_out(waiting.least, usual, waiting.ranks, waiting.ticks) else None


def signs_in(summary: Summary, limits: Limits, took_s: float) -> dict[str, Hashable]:
    """Return what a roll call should look into. The nodes answered within `took_s` of each other."""
    spread = summary.steps[1] - summary.steps[0] if summary.steps else 0
    signs: dict[str, Hashable] = {
        "unusual ranks": summary.unusual and (summary.unusual, summary.unusual_sum),
        "steps apart": spread - took_s // summary.step_s > skew_floor(limits),
        "steps too far apart": spread - took_s // summary.step_s > limits.max_step_skew,
        "collectives apart": summary.has_crossed_marks,
        "warnings": any(summary.warning_ids) and summary.warning_ids,
    }
    return {name: value for name, value in signs.items() if value}


class FollowUps:
    """Decides which surveys a roll call follows.

    New signs get as many in a row as the rules for warnings need. While the signs then stay the same, the rest between
    two doubles, but a timeout that is running still gets its roll call.
    """

    def __init__(self) -> None:
        self._signs: Mapping[str, Hashable] = {}
        self._misses = self._roll_calls = 0
        self._called_at, self._deadline_at = -math.inf, math.inf

    @property
    def has_signs(self) -> bool:
        return bool(self._signs)

    def record_survey(self, signs: Mapping[str, Hashable], has_every_rank: bool) -> None:
        self._misses = 0 if has_every_rank else self._misses + 1
        if self._misses >= _MISSES_TO_COUNT:
            signs = {**signs, "missing ranks": True}
        if signs != self._signs:
            self._signs, self._roll_calls = signs, 0

    def record_roll_call(self, left_s: float, now: float) -> None:
        """Record that a roll call has been judged, and that the first timeout then had `left_s` to run."""
        self._roll_calls, self._called_at, self._deadline_at = self._roll_calls + 1, now, now + left_s

    def is_due(self, interval_s: float, nodes: int, now: float) -> bool:
        """Return whether a roll call should follow the last survey. Surveys are `interval_s` apart."""
        if not self._signs or self._roll_calls <= SKEW_ROLL_CALLS:
            return bool(self._signs)
        rest_s = interval_s * 2.0 ** min(self._roll_calls - SKEW_ROLL_CALLS, 32)
        return now >= self._called_at + min(rest_s, nodes * _LONGEST_REST_S_PER_NODE)

    def until_deadline_s(self, now: float) -> float:
        """Return the time until a timeout that may have to do with the signs expires."""
        return self._deadline_at - now if self._signs else math.inf
