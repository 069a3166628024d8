"""A node's memory of its hardware concerns: those that hold, and those that lately did."""

from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from watchdog.core.hardware import Concern, Severity

MAX_CONCERNS = 256
_REMEMBERED_S = 2 * 3600  # Longer than any default timeout, so that a verdict can still cite it.
_ANCIENT_S = 1e9  # JSON has no infinity.
_GRAVITY = list(Severity)


@dataclass(eq=False)
class Entry:
    concern: Concern
    after: float  # It began or recurred later than this, and no later than `seen_at`.
    seen_at: float
    held_at: float
    open_until: float
    first_seen_at: float

    def at(self, now: float) -> Concern:
        is_open, oldest_s = now < self.open_until, min(now - self.after, _ANCIENT_S)
        age_s, first_age_s = now - self.seen_at, now - self.first_seen_at
        return replace(self.concern, open=is_open, age_s=age_s, oldest_s=oldest_s, first_age_s=first_age_s)


def gravity(concern: Concern) -> int:
    return _GRAVITY.index(concern.severity)


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}

    def happened(self, key: Hashable, concern: Concern, after: float, now: float, open_s: float) -> None:
        """An event. One that recurs while it is open stays the same entry."""
        entry = self.entries.get(key)
        if entry is not None and now < entry.open_until:
            if gravity(concern) > gravity(entry.concern) or not set(concern.pids) <= set(entry.concern.pids):
                entry.first_seen_at = now  # It has got worse, or has struck another process.
            entry.concern, entry.after, entry.open_until = concern, max(entry.after, after), now + open_s
            entry.seen_at = entry.held_at = now
            return
        self.entries[key] = Entry(concern, after, now, now, now + open_s, now)
        if len(self.entries) > MAX_CONCERNS:
            del self.entries[min(self.entries, key=lambda each: self._worth(self.entries[each], now))]

    def holds(self, key: Hashable, concern: Concern | None, after: float, now: float) -> None:
        """A state, which is open until it is given as None."""
        entry = self.entries.get(key)
        if entry is not None and now < entry.open_until:
            entry.concern, entry.held_at = concern or entry.concern, now
            entry.open_until = entry.open_until if concern else now
        elif concern is not None:
            self.happened(key, concern, after, now, float("inf"))

    def concerns(self, now: float) -> list[Concern]:
        """The gravest first."""
        self.entries = {
            key: entry
            for key, entry in self.entries.items()
            if now < max(entry.open_until, entry.held_at + _REMEMBERED_S)
        }
        ordered = sorted(self.entries.values(), key=lambda entry: self._worth(entry, now), reverse=True)
        return [entry.at(now) for entry in ordered]

    @staticmethod
    def _worth(entry: Entry, now: float) -> tuple[bool, int, float]:
        return now < entry.open_until, gravity(entry.concern), entry.seen_at
