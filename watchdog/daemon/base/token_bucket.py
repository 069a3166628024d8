"""Rate limiting."""

from watchdog.daemon.base.tasks import clock


class TokenBucket:
    """Holds up to `burst` tokens, and gains `per_second` of them each second."""

    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._tokens, self._refilled_at = burst, clock()

    def spend(self, amount: float = 1) -> bool:
        """Take tokens if there are enough, and return whether there were. A negative amount adds tokens."""
        now = clock()
        self._tokens = min(self._burst, self._tokens + (now - self._refilled_at) * self._per_second)
        self._refilled_at = now
        if amount > self._tokens:
            return False
        self._tokens -= amount
        return True
