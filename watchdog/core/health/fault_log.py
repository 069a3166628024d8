"""A node's memory of its hardware concerns: those that hold, and those that lately did."""

from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from watchdog.core.hardware import Fault, Severity

MAX_CONCERNS = 256
_REMEMBERED_S = 2 * 3600  # Longer than any default timeout, so that a verdict can still cite it.
_ANCIENT_S = 1e9  # JSON has no infinity.
_GRAVITY = list(Severity)


@dataclass(eq=False)
class FaultEntry:
    fault: Fault
    after: float  # It began or recurred later than this, and no later than `seen_at`.
    seen_at: float
    held_at: float
    open_until: float
    first_seen_at: float

    def at(self, now: float) -> Fault:
        is_open, oldest_s = now < self.open_until, min(now - self.after, _ANCIENT_S)
        age_s, first_age_s = now - self.seen_at, now - self.first_seen_at
        return replace(self.fault, open=is_open, age_s=age_s, oldest_s=oldest_s, first_age_s=first_age_s)


def severity_order(fault: Fault) -> int:
    return _GRAVITY.index(fault.severity)


class FaultLog:
    def __init__(self) -> None:
        self.entries: dict[Hashable, FaultEntry] = {}

    def record_event(self, key: Hashable, fault: Fault, after: float, now: float, open_s: float) -> None:
        """An event. One that recurs while it is open stays the same entry."""
        entry = self.entries.get(key)
        if entry is not None and now < entry.open_until:
            if severity_order(fault) > severity_order(entry.fault) or not set(fault.pids) <= set(entry.fault.pids):
                entry.first_seen_at = now  # It has got worse, or has struck another process.
            entry.fault, entry.after, entry.open_until = fault, max(entry.after, after), now + open_s
            entry.seen_at = entry.held_at = now
            return
        self.entries[key] = FaultEntry(fault, after, now, now, now + open_s, now)
        if len(self.entries) > MAX_CONCERNS:
            del self.entries[min(self.entries, key=lambda each: self._worth(self.entries[each], now))]

    def record_condition(self, key: Hashable, fault: Fault | None, after: float, now: float) -> None:
        """A state, which is open until it is given as None."""
        entry = self.entries.get(key)
        if entry is not None and now < entry.open_until:
            entry.fault, entry.held_at = fault or entry.fault, now
            entry.open_until = entry.open_until if fault else now
        elif fault is not None:
            self.record_event(key, fault, after, now, float("inf"))

    def faults(self, now: float) -> list[Fault]:
        """The gravest first."""
        self.entries = {
            key: entry
            for key, entry in self.entries.items()
            if now < max(entry.open_until, entry.held_at + _REMEMBERED_S)
        }
        ordered = sorted(self.entries.values(), key=lambda entry: self._worth(entry, now), reverse=True)
        return [entry.at(now) for entry in ordered]

    @staticmethod
    def _worth(entry: FaultEntry, now: float) -> tuple[bool, int, float]:
        return now < entry.open_until, severity_order(entry.fault), entry.seen_at
