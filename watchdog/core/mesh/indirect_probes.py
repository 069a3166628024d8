"""Indirect probes that this node makes for others: who waits to hear of whom."""

_MAX_RELAYS = 64
_RELAY_S = 1.0


class IndirectProbes:
    def __init__(self) -> None:
        self._until: dict[tuple[str, str], float] = {}

    def begin(self, asker: str, target: str, now: float) -> bool:
        """Whether there was room for it."""
        if len(self._until) >= _MAX_RELAYS:
            return False
        self._until[asker, target] = now + _RELAY_S
        return True

    def heard(self, member: str, now: float) -> list[str]:
        """Those that still wait to hear of it. Each is told once."""
        askers = []
        for (asker, target), until in list(self._until.items()):
            if target == member or now > until:
                del self._until[asker, target]
                if now <= until:
                    askers.append(asker)
        return askers
