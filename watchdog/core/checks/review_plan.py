"""Who reviews the whole job, when, and which nodes a review must wait for.

One node may be alone in seeing a fault, or thousands may see it at once. Either way the request goes up a tree to the
first node in the order of ids, so that one review runs, and soon. If none begins, the nodes take turns.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from watchdog.common.check_protocol import CheckKind
from watchdog.core.checks.comparisons import Comparison
from watchdog.core.checks.readings import NodeReadings
from watchdog.core.verdicts import DIVERGED, SAME_DATA

_SHOULD_DIFFER = (CheckKind.LOSSES, CheckKind.SHARDS)
_ASKED_BY = 16  # How many nodes pass their requests to one node.
_FIRST_NODES = 3  # So many of the first nodes are tried, since one may be lost, or of an earlier release.
_TURN_S, _TURN_S_PER_NODE = 0.5, 0.001  # Time for a review to reach the next node, so that it need not start its own.
_REST_S, _REST_S_PER_NODE = 6.0, 0.005  # From the start of a review, so longer than one takes.
_MAX_DOUBLINGS = 7
_SAMPLE_S_PER_NODE, _ALWAYS_SAMPLED_NODES = 6.0, 4


class Reason(NamedTuple):
    """Why a review is wanted: to raise a warning of this kind, or if one is open, to resolve or correct it."""

    kind: str
    is_open: bool


def positions_to_ask(position: int) -> list[int]:
    """Return the places in the order of the nodes to ask for a review, one after another until one accepts."""
    return [other for other in dict.fromkeys([position // _ASKED_BY, *range(_FIRST_NODES)]) if other < position]


def sample_interval_s(nodes: int) -> float:
    """Return the least time between roll calls that carry readings. It keeps the caller's traffic flat."""
    return _SAMPLE_S_PER_NODE * max(0, nodes - _ALWAYS_SAMPLED_NODES)


def needed_for(reasons: Iterable[Reason], node: NodeReadings) -> NodeReadings:
    """Return the readings that a review needs for these reasons. A large job's others would only slow it down."""
    kinds = {reason.kind for reason in reasons}
    series = (one for one in node.series if (SAME_DATA if one.kind in _SHOULD_DIFFER else DIVERGED) in kinds)
    return replace(node, series=tuple(series))


def nodes_behind(comparisons: Iterable[Comparison], nodes: Mapping[str, NodeReadings]) -> set[str]:
    """Return the keys of the nodes that may yet add a reading to one of these comparisons, if it lacks any."""
    wanted = {(one.series.kind, one.index) for one in comparisons if not one.is_complete}

    def is_behind(node: NodeReadings, kind: str, index: int) -> bool:
        there = {
            one.rank for one in node.series if one.kind == kind and one.readings and one.readings[-1].index >= index
        }
        return not there or any(one.rank not in there for one in node.series)

    return {key for key, node in nodes.items() if any(is_behind(node, kind, index) for kind, index in wanted)}


class ReviewSchedule:
    """Decides when this node asks for a review, and when it runs one itself.

    The rest after a review doubles with each that changes nothing. Each reason has its own, so that a suspicion which
    is never confirmed does not delay the review of another fault.
    """

    def __init__(self) -> None:
        self._planned: dict[Reason, float] = {}  # When to begin, if this is the first node.
        self._asked: set[Reason] = set()
        self._rests: dict[Reason, tuple[float, float]] = {}  # When the rest ends, and its length.

    def want(self, reasons: Iterable[Reason], now: float) -> None:
        for reason in reasons:
            self._planned.setdefault(reason, max(now, self._rests.get(reason, (now, 0))[0]))

    def withdraw(self, reasons: Iterable[Reason]) -> None:
        """Plan no review for these reasons, because they no longer hold."""
        for reason in reasons:
            self._planned.pop(reason, None)
            self._asked.discard(reason)

    @property
    def is_idle(self) -> bool:
        return not self._planned

    def take_requests(self, now: float) -> tuple[Reason, ...]:
        """Return the reasons to pass up the tree now. Each is returned once for each review."""
        reasons = tuple(reason for reason, at in self._planned.items() if now >= at and reason not in self._asked)
        self._asked.update(reasons)
        return reasons

    def due(self, nodes: int, position: int, now: float) -> tuple[Reason, ...]:
        """Return the reasons to review the job now. `position` is this node's place in the order."""
        wait_s = max(_TURN_S, nodes * _TURN_S_PER_NODE) * math.log2(1 + position)
        return tuple(reason for reason, at in self._planned.items() if now >= at + wait_s)

    def record_review(self, reasons: Collection[Reason], nodes: int, now: float) -> None:
        """Record that this node or another has begun a review. It counts as fruitless until `record_change`."""
        self.withdraw(reasons)
        shortest_s = _REST_S + nodes * _REST_S_PER_NODE
        for reason in reasons:
            ends_at, last_s = self._rests.get(reason, (-math.inf, 0))
            if now >= ends_at - last_s / 2:  # An earlier call belongs to the same review.
                has_lasted = now < ends_at + last_s
                rest_s = min(2 * last_s, shortest_s * 2**_MAX_DOUBLINGS) if has_lasted else shortest_s
                self._rests[reason] = (now + rest_s, rest_s)

    def record_change(self, kinds: Collection[str]) -> None:
        """Record that the warnings of these kinds have been raised, corrected or resolved."""
        reasons = [Reason(kind, is_open) for kind in kinds for is_open in (False, True)]
        self.withdraw(reasons)
        for reason in reasons:
            self._rests.pop(reason, None)
