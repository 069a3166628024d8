"""Whether the kernel killed a rank for memory, when all it gives is a count for the rank's whole cgroup."""

# The first tick that is read after a kill may have been written just before it.
_TICKS_TO_SURVIVE = 2


class OomKills:
    """A kill was another process's only once the rank's hook has ticked after it.

    That the process still exists proves nothing: freeing a large rank's memory takes seconds.
    """

    def __init__(self, kills: int) -> None:
        self._survived = self._kills = kills
        self._ticks_at_kill = 0

    def note(self, kills: int, ticks: int) -> None:
        if kills != self._kills:
            self._kills, self._ticks_at_kill = kills, ticks
        elif ticks >= self._ticks_at_kill + _TICKS_TO_SURVIVE:
            self._survived = kills

    def explains_death(self, kills: int) -> bool:
        return kills > self._survived
