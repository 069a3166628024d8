"""Chooses the steps at which a reading is taken, so that ranks choose the same ones without communicating."""

_LONGEST_S = 10.0


class Schedule:
    """Picks steps 0, 1, 2, 4 and so on, and then the multiples of the largest power of two that takes under 10 s.

    Ranks whose clocks put them either side of that limit still share every multiple of the larger power.
    """

    def __init__(self) -> None:
        self._multiple_at: list[float] = []  # By exponent: when the count was last a multiple of that power.

    def is_due(self, count: int, now: float) -> bool:
        """Return whether to take a reading. Call this for every count, in order."""
        power = count & -count
        powers = power.bit_length()  # How many powers of two the count is a multiple of.
        began = self._multiple_at[powers - 1] if 0 < powers <= len(self._multiple_at) else now
        self._multiple_at[:powers] = [now] * powers
        return count == power or now - began > _LONGEST_S / 2
