"""Directives: instructions that start on one node and apply to the whole job for a limited time.

A job has at most one directive of each kind, and a new one replaces it. Every gossip message carries the sender's
directives, so a node that misses one, or joins later, still gets it. Nodes also pass on kinds that they do not know.
A job can use `MAX_DIRECTIVES` kinds besides the pause. A kind still counts after it has ended, so that its end spreads.
"""

import math

import msgspec

from watchdog.core.mesh.wire import MAX_DIRECTIVES, Directive

PAUSE = "pause"  # Hold every timer of the job. It has no payload.
_SERIAL_STEP = 1 << 22  # A serial is a counter times this, plus the directive's length in seconds, which is less.


class Directives:
    """The latest directive of each kind that this node knows for one job."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Directive, float]] = {}  # With the time at which it ends.

    def start(self, kind: str, seconds: float, now: float, payload: str = "") -> None:
        """Start a directive on this node. With zero seconds, end the current one of that kind.

        Raise an error if it exceeds a limit of the wire format, because peers would refuse every message that has it.
        """
        if not self._has_room(kind):
            raise ValueError(f"a job can have only {MAX_DIRECTIVES} kinds of directive besides the pause")
        # If two nodes each start one before receiving the other's, the longer gets the higher serial and wins.
        serial = (self._version(kind)[0] // _SERIAL_STEP + 1) * _SERIAL_STEP + math.ceil(seconds)
        self._latest[kind] = (msgspec.convert([kind, serial, seconds, payload], Directive), now + seconds)

    def merge(self, directive: Directive, now: float) -> None:
        """Adopt a peer's directive if it is newer than ours. If the serials are equal, the higher payload wins."""
        kind = directive.kind
        if self._has_room(kind) and (directive.serial, directive.payload) > self._version(kind):
            ends_at = now + directive.left_s if directive.left_s else min(self.ends_at(kind), now)
            self._latest[kind] = (directive, ends_at)

    def ends_at(self, kind: str) -> float:
        """Return when the directive of this kind ends or ended, or minus infinity if there has been none."""
        return self._latest[kind][1] if kind in self._latest else -math.inf

    def to_send(self, now: float) -> dict[str, Directive]:
        """Return every directive by kind, with the time that it has left, which is 0 if it has ended."""
        return {
            kind: Directive(kind, directive.serial, max(0.0, ends_at - now), directive.payload)
            for kind, (directive, ends_at) in self._latest.items()
        }

    def _has_room(self, kind: str) -> bool:
        return kind == PAUSE or kind in self._latest or len(self._latest.keys() - {PAUSE}) < MAX_DIRECTIVES

    def _version(self, kind: str) -> tuple[int, str]:
        directive = self._latest[kind][0] if kind in self._latest else Directive(kind, 0, 0)
        return directive.serial, directive.payload
