"""Decides whether a roll call still counts although the daemon that made it stood still meanwhile."""

_FIRST_ALLOWED_S = 1.0
_MOST_ALLOWED_S = 8.0  # Load does not explain a longer freeze, and the answers from before it are too old.


class OwnFreezes:
    """The daemon's freezes during its roll calls.

    After a freeze the answers may be old, so the roll call is made again. But an overloaded daemon stands still in
    every roll call, and must still end a broken job. So each roll call that is spoilt doubles the freeze that the next
    may have, until one has none.
    """

    def __init__(self) -> None:
        self.longest_s = 0.0  # Since the nodes were first asked.
        self._allowed_s = 0.0

    def record(self, frozen_s: float) -> None:
        self.longest_s = max(self.longest_s, frozen_s)

    def begin_roll_call(self) -> None:
        self._allowed_s = self._allowed_s if self.longest_s else 0
        self.longest_s = 0

    def check_roll_call(self) -> bool:
        """Return whether the roll call still counts. If it does not, allow the next a longer freeze."""
        if self.longest_s <= self._allowed_s:
            return True
        self._allowed_s = min(max(2 * self._allowed_s, _FIRST_ALLOWED_S), _MOST_ALLOWED_S)
        return False
