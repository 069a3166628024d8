"""A node's log of hardware faults: those that are open, and those that closed recently."""

from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from watchdog.core.hardware import Fault, FaultSeverity

MAX_FAULTS = 256
_REMEMBERED_S = 2 * 3600  # Longer than any default timeout, so that a verdict can still cite a closed fault.
_UNKNOWN_AGE_S = 1e9  # The age of a fault that may always have been there, since JSON has no infinity.
_SEVERITIES = list(FaultSeverity)


@dataclass(eq=False)
class FaultEntry:
    """One fault in the log, with its times on the node's monotonic clock."""

    fault: Fault
    after: float  # The fault began or recurred later than this, and no later than `seen_at`.
    seen_at: float
    held_at: float  # When it was last seen to be present. It is remembered for `_REMEMBERED_S` after that.
    open_until: float
    first_seen_at: float

    def at(self, now: float) -> Fault:
        """Return the fault with its ages as of `now`, which other nodes can read without sharing this clock."""
        is_open, oldest_s = now < self.open_until, min(now - self.after, _UNKNOWN_AGE_S)
        age_s, first_age_s = now - self.seen_at, now - self.first_seen_at
        return replace(self.fault, open=is_open, age_s=age_s, oldest_s=oldest_s, first_age_s=first_age_s)

    def importance(self, now: float) -> tuple[bool, int, float]:
        """Return a sort key that is highest for an open fault, then for the most serious, then for the newest."""
        return now < self.open_until, _severity_order(self.fault), self.seen_at

    def is_remembered(self, now: float) -> bool:
        return now < max(self.open_until, self.held_at + _REMEMBERED_S)


def _severity_order(fault: Fault) -> int:
    return _SEVERITIES.index(fault.severity)


class FaultLog:
    """The node's faults, each under a key that its source chooses. When full, it drops the least important."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, FaultEntry] = {}

    def record_event(self, key: Hashable, fault: Fault, after: float, now: float, open_s: float) -> None:
        """Record an event, such as an Xid, and keep it open for `open_s`. A repeat in that time updates its entry."""
        entry = self.entries.get(key)
        if entry is not None and now < entry.open_until:
            if _severity_order(fault) > _severity_order(entry.fault) or not set(fault.pids) <= set(entry.fault.pids):
                entry.first_seen_at = now  # The fault has got worse, or has hit another process.
            entry.fault, entry.after, entry.open_until = fault, max(entry.after, after), now + open_s
            entry.seen_at = entry.held_at = now
            return
        self.entries[key] = FaultEntry(fault, after, now, now, now + open_s, now)
        if len(self.entries) > MAX_FAULTS:
            del self.entries[min(self.entries, key=lambda key: self.entries[key].importance(now))]

    def record_condition(self, key: Hashable, fault: Fault | None, after: float, now: float) -> None:
        """Record a condition, such as throttling. It stays open until this is called with None for `fault`."""
        entry = self.entries.get(key)
        if entry is not None and now < entry.open_until:
            entry.fault, entry.held_at = fault or entry.fault, now
            entry.open_until = entry.open_until if fault else now
        elif fault is not None:
            self.record_event(key, fault, after, now, float("inf"))

    def faults(self, now: float) -> list[Fault]:
        """Forget old faults, and return the rest: the open ones first, then the most serious, then the newest."""
        self.entries = {key: entry for key, entry in self.entries.items() if entry.is_remembered(now)}
        ordered = sorted(self.entries.values(), key=lambda entry: entry.importance(now), reverse=True)
        return [entry.at(now) for entry in ordered]
