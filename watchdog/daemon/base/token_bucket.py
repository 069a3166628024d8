"""A token bucket."""

from watchdog.daemon.base.tasks import clock


class TokenBucket:
    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._at = burst, clock()

    def spend(self, amount: float = 1) -> bool:
        """Whether there was enough. A negative amount is a credit."""
        now = clock()
        self._left, self._at = min(self._burst, self._left + (now - self._at) * self._per_second), now
        if amount > self._left:
            return False
        self._left -= amount
        return True
