"""Attempts: which processes belong together, and so which ones a verdict may touch.

Each node names an attempt with a random nonce, and nodes that meet keep the lowest. A node remembers
every name that an attempt has had, so a verdict under any of them finds the same processes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from watchdog.core.verdicts import AttemptId, Verdict

_ATTEMPTS_KEPT = 8
_NAMES_KEPT = 8192
_WAKING_S = 0.05
_FROZEN_S = 1.0  # A busy machine can make a daemon stand still for less.
_BEATS_TO_JOIN = 2  # One may be the end of a step of the earlier attempt.


@dataclass(eq=False)
class Assignment:
    """A process in a rank slot."""

    rank: int
    started_at: float  # Never earlier than the truth.
    alive: bool = True
    condemned: bool = False
    beats: int = 0  # Those that this daemon has seen it make, since it came into the current round.
    registered_at: float = -math.inf  # When it got its slot, or its start if that was under an earlier daemon.
    stepped_at: float | None = None  # When this daemon first saw it step.
    not_seen_to_step: bool = False  # It was training before this daemon knew it, and has not been seen to since.
    origin: "LocalAttempt | None" = None  # The round in which it fails, until it has trained in the current one.


@dataclass(eq=False)
class LocalAttempt:
    """This node's share of one attempt."""

    id: AttemptId
    names: set[str]
    assignments: dict[int, Assignment] = field(default_factory=dict)
    verdict: Verdict | None = None
    closed_at: float | None = None  # When it was condemned, or its last process here ended.
    advanced: bool = False  # A rank on some node has been seen to step.
    observed: bool = False  # Its verdict sends no signals.

    def living(self) -> list[Assignment]:
        return [assignment for assignment in self.assignments.values() if assignment.alive]

    def began_before(self, moment: float | None) -> bool:
        assignments = self.assignments.values() if self.verdict else self.living()
        return moment is not None and any(assignment.started_at < moment for assignment in assignments)


class Attempts:
    def __init__(self, new_nonce: Callable[[], str]) -> None:
        self._new_nonce = new_nonce
        self.history: list[LocalAttempt] = []
        self._blind = (0.0, -math.inf)
        self.open(1)

    @property
    def current(self) -> LocalAttempt:
        return self.history[-1]

    def named(self, nonce: str) -> LocalAttempt | None:
        return next((each for each in reversed(self.history) if nonce in each.names), None)

    def open(self, number: int, nonce: str | None = None) -> LocalAttempt:
        """Begin a later attempt. That condemns nothing: live, uncondemned processes carry over."""
        living = self.current.living() if self.history else []
        carried = {
            assignment.rank: assignment for assignment in living if self.current.observed or not assignment.condemned
        }
        for assignment in carried.values():
            assignment.origin = assignment.origin or (self.current if assignment.beats else None)
            assignment.condemned, assignment.beats = False, 0
        attempt = AttemptId(number, nonce or self._new_nonce())
        self.history = [*self.history[1 - _ATTEMPTS_KEPT :], LocalAttempt(attempt, {attempt.nonce}, carried)]
        return self.current

    def assign(self, assignment: Assignment, now: float, held_elsewhere: bool = False) -> LocalAttempt | None:
        """Give a new process its slot. None while another live process here has it."""
        current = self.current
        before = current.assignments.get(assignment.rank)
        if before is not None and before.alive and not before.condemned:
            return None
        # A slow starter belongs to the attempt that closed while it was still importing torch.
        newcomer = current.closed_at is not None and assignment.started_at >= current.closed_at
        if before is not None or newcomer or (held_elsewhere and current.advanced and not current.assignments):
            current = self.open(current.id.number + 1)
        current.assignments[assignment.rank] = assignment
        assignment.registered_at = assignment.started_at if assignment.not_seen_to_step else self._earliest(now)
        assignment.condemned = current.verdict is not None
        launched_with = (
            each
            for each in current.living()
            if assignment.not_seen_to_step or assignment.started_at < each.registered_at
        )
        if origin := next((each.origin for each in launched_with if each.origin), None):
            origin.assignments[assignment.rank], assignment.origin, assignment.not_seen_to_step = (
                assignment,
                origin,
                False,
            )
        if current.verdict is None:
            current.closed_at = None
        return current

    def beaten(self, assignment: Assignment, now: float) -> None:
        """Once a process trains in the current attempt, verdicts on earlier ones no longer touch it."""
        assignment.beats, assignment.not_seen_to_step = assignment.beats + 1, False
        assignment.stepped_at = assignment.stepped_at or self._earliest(now)
        if assignment.beats == _BEATS_TO_JOIN and self.current.assignments.get(assignment.rank) is assignment:
            assignment.origin, self.current.advanced = None, True
            for earlier in self.history[:-1]:
                if earlier.assignments.get(assignment.rank) is assignment:
                    del earlier.assignments[assignment.rank]

    def set_aside(self, assignments: list[Assignment]) -> None:
        """Give processes that do not seem to belong to the current attempt a round of their own to fail in."""
        attempt = AttemptId(max(1, self.current.id.number - 1), self._new_nonce())
        origin = LocalAttempt(attempt, {attempt.nonce}, {assignment.rank: assignment for assignment in assignments})
        self.history = [*self.history[1 - _ATTEMPTS_KEPT : -1], origin, self.current]
        for assignment in assignments:
            assignment.origin, assignment.not_seen_to_step, assignment.beats = origin, False, 0

    def send_back(self, assignment: Assignment) -> None:
        """A carried process has ended or failed, which is its own attempt's affair."""
        if self.current.assignments.get(assignment.rank) is assignment:
            del self.current.assignments[assignment.rank]

    def withdraw(self, assignment: Assignment) -> None:
        """The process turned out to belong elsewhere."""
        for each in self.history:
            if each.assignments.get(assignment.rank) is assignment:
                del each.assignments[assignment.rank]

    def stood_still(self, since: float, now: float) -> None:
        """What the daemon learns as it wakes may have happened at any time since."""
        self._blind = (since, now + _WAKING_S)

    def was_frozen_at(self, moment: float) -> bool:
        since, until = self._blind
        return since < moment < until and until - since > _FROZEN_S

    def _earliest(self, now: float) -> float:
        return self._blind[0] if now < self._blind[1] else now

    def exited(self, assignment: Assignment, now: float) -> None:
        assignment.alive = False
        if self.current.closed_at is None and self.current.assignments and not self.current.living():
            self.current.closed_at = self._earliest(now)

    def meet(self, theirs: AttemptId, closed: bool, closed_after: float | None) -> None:
        """Another node is at this attempt. If it has closed, that was no earlier than `closed_after`."""
        current = self.current
        if self.named(theirs.nonce) or theirs.number < current.id.number:
            return
        if closed and not current.began_before(closed_after):
            if closed_after is not None and current.closed_at is None and current.living():
                self.open(theirs.number + 1)  # Theirs is an earlier run.
        elif theirs.number > current.id.number:
            self.open(theirs.number, theirs.nonce)
        elif current.closed_at is None:
            self.also_named(current, theirs.nonce)

    def also_named(self, attempt: LocalAttempt, nonce: str) -> None:
        if len(attempt.names) < _NAMES_KEPT:
            attempt.names.add(nonce)
        attempt.id = AttemptId(attempt.id.number, min(attempt.id.nonce, nonce))

    def condemn(self, verdict: Verdict, now: float, issued_after: float | None = None) -> LocalAttempt | None:
        """The round for which this verdict is news, if any.

        A verdict under an unknown name applies only if a process here provably began before it.
        """
        attempt = self.named(verdict.attempt.nonce)
        if attempt is None:
            number = verdict.attempt.number
            if number < self.current.id.number or not self.current.began_before(issued_after):
                return None
            if number > self.current.id.number and self.current.verdict is not None:
                return (
                    self._renumber(verdict)
                    if any(h.not_seen_to_step for h in self.current.assignments.values())
                    else None
                )
            attempt = self.current if number == self.current.id.number else self.open(number)
            self.also_named(attempt, verdict.attempt.nonce)
        if attempt.verdict is not None and attempt.verdict.precedence <= verdict.precedence:
            return None
        if attempt.verdict is None:
            attempt.closed_at = self._earliest(now) if attempt.closed_at is None else attempt.closed_at
            for assignment in attempt.assignments.values():
                if attempt is self.current or not verdict.observe:
                    assignment.condemned = True
                if attempt is not self.current and assignment.condemned:
                    self.send_back(assignment)
        attempt.verdict = verdict
        return attempt

    def _renumber(self, theirs: Verdict) -> LocalAttempt:
        """This daemon had restarted, and gave its own verdict before it had learnt the attempt's name."""
        attempt = self.current
        assert attempt.verdict is not None
        attempt.id = theirs.attempt
        attempt.names.add(theirs.attempt.nonce)
        attempt.verdict = min(
            replace(attempt.verdict, attempt=theirs.attempt), theirs, key=lambda each: each.precedence
        )
        return attempt

    def rearm(self) -> None:
        """A job that was only observed has recovered, and its next failure is a new incident."""
        self.open(self.current.id.number + 1)
