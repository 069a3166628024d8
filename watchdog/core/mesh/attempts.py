"""Attempts: which processes belong together, and so which ones a verdict may touch.

Each node names an attempt with a random nonce, and nodes that meet keep the lowest. A node remembers
every name that an attempt has had, so a verdict under any of them finds the same processes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from watchdog.core.verdicts import Attempt, Verdict

_ROUNDS_KEPT = 8
_NAMES_KEPT = 8192
_WAKING_S = 0.05
_FROZEN_S = 1.0  # A busy machine can make a daemon stand still for less.
_BEATS_TO_JOIN = 2  # One may be the end of a step of the earlier attempt.


@dataclass(eq=False)
class Holder:
    """A process in a rank slot."""

    slot: int
    started_at: float  # Never earlier than the truth.
    alive: bool = True
    condemned: bool = False
    beats: int = 0  # Those that this daemon has seen it make, since it came into the current round.
    registered_at: float = -math.inf  # When it got its slot, or its start if that was under an earlier daemon.
    stepped_at: float | None = None  # When this daemon first saw it step.
    unproven: bool = False  # It was training before this daemon knew it, and has not been seen to since.
    origin: "Round | None" = None  # The round in which it fails, until it has trained in the current one.


@dataclass(eq=False)
class Round:
    """This node's share of one attempt."""

    attempt: Attempt
    names: set[str]
    holders: dict[int, Holder] = field(default_factory=dict)
    verdict: Verdict | None = None
    closed_at: float | None = None  # When it was condemned, or its last process here ended.
    advanced: bool = False  # A rank on some node has been seen to step.
    observed: bool = False  # Its verdict sends no signals.

    def living(self) -> list[Holder]:
        return [holder for holder in self.holders.values() if holder.alive]

    def began_before(self, moment: float | None) -> bool:
        holders = self.holders.values() if self.verdict else self.living()
        return moment is not None and any(holder.started_at < moment for holder in holders)


class Attempts:
    def __init__(self, new_nonce: Callable[[], str]) -> None:
        self._new_nonce = new_nonce
        self.rounds: list[Round] = []
        self._blind = (0.0, -math.inf)
        self.open(1)

    @property
    def current(self) -> Round:
        return self.rounds[-1]

    def named(self, nonce: str) -> Round | None:
        return next((each for each in reversed(self.rounds) if nonce in each.names), None)

    def open(self, number: int, nonce: str | None = None) -> Round:
        """Begin a later attempt. That condemns nothing: live, uncondemned processes carry over."""
        living = self.current.living() if self.rounds else []
        carried = {holder.slot: holder for holder in living if self.current.observed or not holder.condemned}
        for holder in carried.values():
            holder.origin = holder.origin or (self.current if holder.beats else None)
            holder.condemned, holder.beats = False, 0
        attempt = Attempt(number, nonce or self._new_nonce())
        self.rounds = [*self.rounds[1 - _ROUNDS_KEPT :], Round(attempt, {attempt.nonce}, carried)]
        return self.current

    def seat(self, holder: Holder, now: float, held_elsewhere: bool = False) -> Round | None:
        """Give a new process its slot. None while another live process here has it."""
        current = self.current
        before = current.holders.get(holder.slot)
        if before is not None and before.alive and not before.condemned:
            return None
        # A slow starter belongs to the attempt that closed while it was still importing torch.
        newcomer = current.closed_at is not None and holder.started_at >= current.closed_at
        if before is not None or newcomer or (held_elsewhere and current.advanced and not current.holders):
            current = self.open(current.attempt.number + 1)
        current.holders[holder.slot] = holder
        holder.registered_at = holder.started_at if holder.unproven else self._earliest(now)
        holder.condemned = current.verdict is not None
        launched_with = (each for each in current.living() if holder.unproven or holder.started_at < each.registered_at)
        if origin := next((each.origin for each in launched_with if each.origin), None):
            origin.holders[holder.slot], holder.origin, holder.unproven = holder, origin, False
        if current.verdict is None:
            current.closed_at = None
        return current

    def beaten(self, holder: Holder, now: float) -> None:
        """Once a process trains in the current attempt, verdicts on earlier ones no longer touch it."""
        holder.beats, holder.unproven = holder.beats + 1, False
        holder.stepped_at = holder.stepped_at or self._earliest(now)
        if holder.beats == _BEATS_TO_JOIN and self.current.holders.get(holder.slot) is holder:
            holder.origin, self.current.advanced = None, True
            for earlier in self.rounds[:-1]:
                if earlier.holders.get(holder.slot) is holder:
                    del earlier.holders[holder.slot]

    def set_aside(self, holders: list[Holder]) -> None:
        """Give processes that do not seem to belong to the current attempt a round of their own to fail in."""
        attempt = Attempt(max(1, self.current.attempt.number - 1), self._new_nonce())
        origin = Round(attempt, {attempt.nonce}, {holder.slot: holder for holder in holders})
        self.rounds = [*self.rounds[1 - _ROUNDS_KEPT : -1], origin, self.current]
        for holder in holders:
            holder.origin, holder.unproven, holder.beats = origin, False, 0

    def send_back(self, holder: Holder) -> None:
        """A carried process has ended or failed, which is its own attempt's affair."""
        if self.current.holders.get(holder.slot) is holder:
            del self.current.holders[holder.slot]

    def withdraw(self, holder: Holder) -> None:
        """The process turned out to belong elsewhere."""
        for each in self.rounds:
            if each.holders.get(holder.slot) is holder:
                del each.holders[holder.slot]

    def stood_still(self, since: float, now: float) -> None:
        """What the daemon learns as it wakes may have happened at any time since."""
        self._blind = (since, now + _WAKING_S)

    def was_frozen_at(self, moment: float) -> bool:
        since, until = self._blind
        return since < moment < until and until - since > _FROZEN_S

    def _earliest(self, now: float) -> float:
        return self._blind[0] if now < self._blind[1] else now

    def exited(self, holder: Holder, now: float) -> None:
        holder.alive = False
        if self.current.closed_at is None and self.current.holders and not self.current.living():
            self.current.closed_at = self._earliest(now)

    def meet(self, theirs: Attempt, closed: bool, closed_after: float | None) -> None:
        """Another node is at this attempt. If it has closed, that was no earlier than `closed_after`."""
        current = self.current
        if self.named(theirs.nonce) or theirs.number < current.attempt.number:
            return
        if closed and not current.began_before(closed_after):
            if closed_after is not None and current.closed_at is None and current.living():
                self.open(theirs.number + 1)  # Theirs is an earlier run.
        elif theirs.number > current.attempt.number:
            self.open(theirs.number, theirs.nonce)
        elif current.closed_at is None:
            self.also_named(current, theirs.nonce)

    def also_named(self, round: Round, nonce: str) -> None:
        if len(round.names) < _NAMES_KEPT:
            round.names.add(nonce)
        round.attempt = Attempt(round.attempt.number, min(round.attempt.nonce, nonce))

    def condemn(self, verdict: Verdict, now: float, issued_after: float | None = None) -> Round | None:
        """The round for which this verdict is news, if any.

        A verdict under an unknown name applies only if a process here provably began before it.
        """
        round = self.named(verdict.attempt.nonce)
        if round is None:
            number = verdict.attempt.number
            if number < self.current.attempt.number or not self.current.began_before(issued_after):
                return None
            if number > self.current.attempt.number and self.current.verdict is not None:
                return self._renumber(verdict) if any(h.unproven for h in self.current.holders.values()) else None
            round = self.current if number == self.current.attempt.number else self.open(number)
            self.also_named(round, verdict.attempt.nonce)
        if round.verdict is not None and round.verdict.precedence <= verdict.precedence:
            return None
        if round.verdict is None:
            round.closed_at = self._earliest(now) if round.closed_at is None else round.closed_at
            for holder in round.holders.values():
                if round is self.current or not verdict.observe:
                    holder.condemned = True
                if round is not self.current and holder.condemned:
                    self.send_back(holder)
        round.verdict = verdict
        return round

    def _renumber(self, theirs: Verdict) -> Round:
        """This daemon had restarted, and gave its own verdict before it had learnt the attempt's name."""
        round = self.current
        assert round.verdict is not None
        round.attempt = theirs.attempt
        round.names.add(theirs.attempt.nonce)
        round.verdict = min(replace(round.verdict, attempt=theirs.attempt), theirs, key=lambda each: each.precedence)
        return round

    def rearm(self) -> None:
        """A job that was only observed has recovered, and its next failure is a new incident."""
        self.open(self.current.attempt.number + 1)
