"""The slow path of `should_save()`, and the request that it returns."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

from watchdog.common import shm_layout
from watchdog.common.durations import parse_duration
from watchdog.common.save_protocol import WAIT_PHASE, SaveState
from watchdog.common.stderr import print_notice_once
from watchdog.hook.isolation.unpatched import posix, time
from watchdog.hook.phases import Phases
from watchdog.hook.saves import signals
from watchdog.hook.saves.rounds import Order, Rounds
from watchdog.hook.saves.votes import StoreVotes

T = TypeVar("T")
_POLL_S = (0.001, 0.02)  # The shortest and the longest sleep of a waiting rank.
_NOT_ENTERED = (
    "should_save() returned a request that was never entered, so that save does not count;"
    " write `if request := watchdog.should_save():`, and save inside `with request:`"
)


def parse_interval(every: Any) -> float:
    """Return the time between saves in seconds, or infinity for "off". Raise ValueError if it is invalid."""
    if not (seconds := parse_duration(every.total_seconds() if hasattr(every, "total_seconds") else every)):
        raise ValueError("0 leaves no time to train; write a longer one, or off")
    return seconds


class SaveRequest:
    """A request to save now, which every rank gets at the same call of `should_save()`. Save inside `with request:`.

    The block is a protected phase. Leaving it confirms the save, unless the block raises.

    Attributes:
        reason: Why: "requested", "signal", "time_limit", "hardware" or "interval".
        stop: Whether the job stops afterwards. If so, leaving the block waits until every rank has confirmed, and then
            raises `SystemExit(75)`. If some rank does not confirm, training goes on.
    """

    def __init__(self, saves: "Saves", order: Order) -> None:
        self.reason, self.stop = order.reason, order.stop
        self._saves, self._order, self._pid = saves, order, posix.getpid()
        self._phase = SimpleNamespace(name="save", timeout=saves.phase_timeout_s, protect=True)

    def __repr__(self) -> str:
        return f"SaveRequest(reason={self.reason!r}, stop={self.stop})"

    def __enter__(self) -> "SaveRequest":
        self._saves.phases.enter(self._phase)
        if self._is_in(SaveState.OFFERED):
            self._saves.rounds.report(self._order.round, SaveState.SAVING)
        return self

    def __exit__(self, kind: object = None, *details: object) -> None:
        if posix.getpid() != self._pid:  # A child that was forked inside the block shares the rank's memory.
            return
        self._saves.phases.leave(self._phase, has_failed=kind is not None)
        if not self._is_in(SaveState.SAVING):
            return
        if kind is not None or not self._order.stop:
            self._saves.rounds.report(self._order.round, SaveState.SAVED if kind is None else SaveState.RAISED)
        elif self._saves.wait_for_stop(self._order):
            raise SystemExit(shm_layout.EXIT_RETRY)

    def _is_in(self, state: SaveState) -> bool:
        return self._saves.rounds.state == (self._order.round, state)


class Saves:
    """Waits in `should_save()` while a round needs this rank to, and makes the request."""

    def __init__(self, cells: memoryview, phases: Phases, world_size: Callable[[], int]) -> None:
        self._votes = StoreVotes(world_size)
        self.rounds, self.phases, self._cells = Rounds(cells, self._votes), phases, cells
        signals.hold_in_rank()

    @property
    def phase_timeout_s(self) -> float | None:
        return self._cells[shm_layout.SAVE_PHASE_MS] / 1000 or None

    def set_interval(self, every: Any) -> None:
        """Tell the daemon how often to save. An invalid value gives a notice, and no interval."""
        try:
            seconds = parse_interval(every)
        except Exception as error:
            print_notice_once(f"every= of should_save(): {error}. Saving only when asked.")
            seconds = math.inf
        self._cells[shm_layout.SAVE_EVERY_MS] = math.ceil(seconds * 1000) if seconds < 1e12 else 0

    def at_call(self, call: int) -> SaveRequest | Literal[False]:
        round_id, state = self.rounds.state
        if state is SaveState.OFFERED:
            print_notice_once(_NOT_ENTERED)
            self.rounds.report(round_id, SaveState.IGNORED)
        decision = self.rounds.at_call(call, 0)
        if decision is True:
            order = self.rounds.read_order()
            limit_s = order.wait_s + order.store_wait_s
            decision = self._wait(lambda waited_s: self.rounds.at_call(call, waited_s), True, limit_s)
        return SaveRequest(self, decision) if isinstance(decision, Order) else False

    def wait_for_stop(self, order: Order) -> bool:
        """Wait until it is known whether every rank has saved, and return whether the job stops."""
        limit_s = order.timeout_s + 3 * order.wait_s
        try:
            if stops := bool(self._wait(lambda waited_s: self.rounds.should_stop(order, waited_s), None, limit_s)):
                self._keep_store_open(order)
            return stops
        except BaseException:  # Such as Ctrl-C. If the script catches it, later rounds must not find this rank busy.
            self.rounds.report(order.round, SaveState.SAVED)
            raise

    def _keep_store_open(self, order: Order) -> None:
        """Wait while other ranks may need this one's store. It is how a rank with no daemon learns of the stop."""
        counter, wait_s, may_exit = f"{order.round}/stopping", order.wait_s, self._votes.may_exit
        if not may_exit(counter, 1, wait_s):
            self._wait(lambda waited_s: waited_s >= wait_s or may_exit(counter, 0, wait_s), False, wait_s)

    def _wait(self, decide: Callable[[float], T], undecided: object, limit_s: float) -> T:
        """Call `decide` with the time waited so far until it decides. A phase keeps the wait from being a stall."""
        began, phase = time.monotonic(), SimpleNamespace(name=WAIT_PHASE, timeout=2 * limit_s + 1, protect=False)
        self.phases.enter(phase)
        try:
            while (decision := decide(waited_s := time.monotonic() - began)) is undecided:
                time.sleep(min(_POLL_S[0] + waited_s / 20, _POLL_S[1]))
            return decision
        finally:
            self.phases.leave(phase)
