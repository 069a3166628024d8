"""One rank's decisions in a round. They read no clock and never sleep, so the simulator can run them too."""

import math
from typing import NamedTuple

from watchdog.common import shm_layout
from watchdog.common.save_protocol import REASONS, SaveState, Stage, pack, unpack
from watchdog.hook.saves.votes import StoreVotes

_NO, _YES = "no", "yes"
_RECOUNT_S = 0.5  # How often a rank that waits to stop asks the store, in case its daemon has failed.
_LONGEST_STORE_WAIT_S = 300.0  # A network that is down for longer has ended the job anyway.


class Order(NamedTuple):
    """The daemon's latest order, as read from shared memory."""

    round: int
    stage: int
    call: int
    reason: str
    stop: bool
    wait_s: float
    timeout_s: float
    store_wait_s: float  # How long a rank that has given up on its daemon waits for the store to decide.


class Rounds:
    """Follows the daemon's orders, and reports in shared memory what this rank has done about them."""

    def __init__(self, cells: memoryview, votes: StoreVotes) -> None:
        self._cells, self._votes = cells, votes
        self._recount_at_s = 0.0

    def read_order(self) -> Order:
        """Return the latest order. The daemon writes its stage last, so read again if that changes meanwhile."""
        cells = self._cells
        while True:
            packed = cells[shm_layout.SAVE_ORDER]
            call, reason, stop, wait_ms, timeout_ms = cells[shm_layout.SAVE_CALL : shm_layout.SAVE_PHASE_MS]
            if packed == cells[shm_layout.SAVE_ORDER]:
                break
        most_s = cells[shm_layout.COLLECTIVE_TIMEOUT_MS] / 3000 or math.inf  # Other ranks may wait in a collective.
        wait_s, store_wait_s = min(wait_ms / 1000, most_s), min(_LONGEST_STORE_WAIT_S, most_s)
        return Order(*unpack(packed), call, REASONS[reason], bool(stop), wait_s, timeout_ms / 1000, store_wait_s)

    @property
    def state(self) -> tuple[int, SaveState]:
        """The id of the latest round that this rank has taken part in, and what it has done in it."""
        round_id, state = unpack(self._cells[shm_layout.SAVE_STATE])
        return round_id, SaveState(state)

    def report(self, round_id: int, state: SaveState, waited_s: float = 0) -> None:
        self._cells[shm_layout.SAVE_WAITED_MS] = int(waited_s * 1000)
        self._cells[shm_layout.SAVE_STATE] = pack(round_id, state)

    def at_call(self, call: int, waited_s: float) -> Order | bool:
        """Decide at one call of `should_save()`. Return the order to save by, False to go on, or True to wait."""
        order, (round_id, state) = self.read_order(), self.state
        if not order.round or (order.round == round_id and state > SaveState.WAITING):
            return False
        if order.stage == Stage.CANCELLED:
            self.report(order.round, SaveState.DECLINED)
            return False
        if order.stage > Stage.HOLD and call < order.call:
            self.report(order.round, SaveState.TRAINING)
            return False
        is_chosen = order.stage > Stage.HOLD and call == order.call
        if is_chosen and order.stage >= Stage.SAVE:
            return self._vote(order, call, f"{call} {order.reason} {order.stop:d}", order.wait_s)
        if (is_chosen or order.stage == Stage.HOLD) and waited_s < order.wait_s:
            self.report(order.round, SaveState.WAITING, waited_s)
            return True
        # If the network is down, other ranks may be saving already. Only the store can tell, so wait longer for it.
        return self._vote(order, call, _NO, order.store_wait_s if waited_s else order.wait_s)

    def _vote(self, order: Order, call: int, choice: str, timeout_s: float) -> Order | bool:
        """Vote on whether the round goes ahead, and return what the first vote means for this call."""
        first = self._votes.vote(f"{order.round}/save", choice, timeout_s)
        chosen, reason, stop = first.split() if first != _NO else ("0", "", "")
        if int(chosen) != call:
            self.report(order.round, SaveState.TRAINING if int(chosen) > call else SaveState.DECLINED)
            return False
        # A step that meshdog has counted is not the one that the checkpoint holds.
        is_counted = shm_layout.beats_are_automatic(self._cells)
        self._cells[shm_layout.SAVE_STEP] = shm_layout.NO_STEP if is_counted else self._cells[shm_layout.STEP]
        self._cells[shm_layout.SAVE_BEATS] = self._cells[shm_layout.BEATS]
        self.report(order.round, SaveState.OFFERED)
        return order._replace(call=call, reason=reason, stop=stop == "1")

    def should_stop(self, order: Order, waited_s: float) -> bool | None:
        """Decide, after this rank has saved, whether the job stops. Return None to wait for the other ranks."""
        has_all, is_first = False, self.state[1] is SaveState.SAVING
        self.report(order.round, SaveState.WAITING_TO_STOP, waited_s)  # First, since the store may be slow to answer.
        if is_first or waited_s >= self._recount_at_s:
            self._recount_at_s = waited_s + _RECOUNT_S
            has_all = self._votes.has_every_rank(f"{order.round}/saved", int(is_first), order.wait_s)
        stage = self.read_order().stage
        has_all |= stage == Stage.CONFIRMED
        if not has_all and stage < Stage.FAILED and waited_s < order.timeout_s + order.wait_s:
            return None
        choice = _YES if has_all and stage < Stage.FAILED else _NO
        stops = self._votes.vote(f"{order.round}/stop", choice, order.wait_s) == _YES
        self.report(order.round, SaveState.STOPPING if stops else SaveState.SAVED)
        return stops
