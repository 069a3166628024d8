"""The length of the gaps in which a rank spends most of its time, if it has such gaps.

The step time does not give that if the host runs ahead of the GPU: its beats then come in bursts, while its
collectives finish one long step apart.
"""

from collections import deque

_SHORTEST_S = 1.0  # The views show no shorter gap anyway.
_KEPT = 4


class RecurringGaps:
    """A rank's last few long gaps."""

    def __init__(self) -> None:
        self._gaps: deque[tuple[float, float]] = deque(maxlen=_KEPT)  # When each began, and its length.

    def record(self, began_at: float, now: float) -> None:
        """Record a gap that has just ended."""
        if now - began_at >= _SHORTEST_S:
            self._gaps.append((began_at, now - began_at))

    def length_s(self, progress_at: float) -> int:
        """Return the second longest of them, or 0 unless they fill half the time up to the rank's last progress."""
        lengths = sorted(length for _, length in self._gaps)
        if len(lengths) < 2 or 2 * sum(lengths) < progress_at - self._gaps[0][0]:
            return 0
        return round(lengths[-2])
