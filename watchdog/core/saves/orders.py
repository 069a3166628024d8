"""What nodes exchange in a round, and how a node applies an order to one rank. `common/save_protocol.py` has terms."""

from typing import Annotated

from msgspec import Meta

from watchdog.common import shm_layout
from watchdog.common.save_protocol import REASONS, SaveState, Stage, pack, unpack
from watchdog.core.samples import Heartbeat, Sample, SaveCells

_LONGEST_MS = 10**15  # Stands for "off" in a cell.
_ROUNDS_KEPT = 64  # More than can begin while TCP is still resending one call.
_STATES = {state.value: state for state in SaveState}


class SaveOrder(Sample, frozen=True):
    """The leader's order to all ranks. Each has all that earlier ones had, so a node may miss one."""

    round: Annotated[int, Meta(gt=0, lt=2**56)]  # A random id.
    stage: Stage = Stage.CHECK
    call: Annotated[int, Meta(ge=0, lt=2**62)] = 0  # The call of `should_save()` at which to save, once it is chosen.
    reason: str = "requested"
    stop: bool = False
    wait_s: Annotated[float, Meta(ge=0)] = 0  # The longest that a rank waits in `should_save()`.
    timeout_s: Annotated[float, Meta(ge=0)] = 0  # The `save` timeout.


class RankSave(Sample, frozen=True):
    """One rank's part of a node's answer to an order."""

    rank: int
    calls: int = 0
    beats: int = 0
    has_order: bool = True  # False if it has never called `should_save()`, or could not be given the order.
    state: SaveState = SaveState.TRAINING  # In the round that it has the order of.
    waited_s: float = 0
    in_collective: bool = False
    has_ended: bool = False  # It has exited, or has finished training.
    step: int | None = None  # The step at which it was asked to save.
    age_s: float = 0  # Of this answer. The leader fills it in.


class SaveResult(Sample, frozen=True):
    """How a request for a save ended."""

    problem: str = ""  # Why there is no confirmed save, and what to do about it. Empty after a confirmed one.
    step: int | None = None
    stopped: bool = False
    may_pass: bool = False  # The problem may be gone at the next try.
    has_ended: bool = False  # The problem is only that training is over.
    is_pending: bool = False  # The request has not ended yet.


class RecentRounds:
    """The rounds that a node has had orders for, by which it knows an order to HOLD that has been overtaken.

    The network may deliver a call after the leader has given up on it. Ranks would wait in vain in such a round.
    """

    def __init__(self) -> None:
        self._stages: dict[int, Stage] = {}  # The highest of each round, oldest round first.

    def is_overtaken(self, order: SaveOrder) -> bool:
        """Record the order, and return whether it is a HOLD that a later stage or a later round has preceded."""
        stage = self._stages[order.round] = max(order.stage, self._stages.get(order.round, order.stage))
        if len(self._stages) > _ROUNDS_KEPT:
            del self._stages[next(iter(self._stages))]
        return order.stage is Stage.HOLD and (stage > Stage.HOLD or order.round != next(reversed(self._stages)))


def state_in(cells: SaveCells) -> SaveState:
    """Return what the rank has done in the round that it has the order of."""
    round_id, state = unpack(cells.state)
    return _STATES.get(state, SaveState.DECLINED) if round_id == unpack(cells.order)[0] else SaveState.TRAINING


def reason_in(cells: SaveCells) -> str:
    return REASONS[cells.reason % len(REASONS)]  # The rank could have written anything there.


def is_in_a_round(cells: SaveCells) -> bool:
    """Return whether the rank still needs its order. Other ranks may have saved by it, so it must not be replaced."""
    round_id, stage = unpack(cells.order)
    return bool(round_id) and stage != Stage.CANCELLED and not state_in(cells).is_over


def writes_for(order: SaveOrder, cells: SaveCells, busy_s: float, now: float) -> list[tuple[int, ...]]:
    """Return the writes that give a rank an order, in sequence. Each is the index of a cell, and the values from there.

    A rank joins a round only at HOLD, and ignores an order that is older than the one that it has.
    """
    round_id, stage = unpack(cells.order)
    joins = round_id != order.round and order.stage is Stage.HOLD and not is_in_a_round(cells)
    if not joins and (round_id != order.round or order.stage <= stage):
        return []
    times = [int(min(s * 1000, _LONGEST_MS)) for s in (order.wait_s, order.timeout_s, max(order.timeout_s, busy_s))]
    packed = pack(order.round, order.stage)
    if joins:
        return [(shm_layout.SAVE_WAIT_MS, *times), (shm_layout.SAVE_ORDER, packed), (shm_layout.SAVE_ORDERED, 1)]
    reason = REASONS.index(order.reason if order.reason in REASONS else "requested")
    writes = [(shm_layout.SAVE_CALL, order.call, reason, order.stop), (shm_layout.SAVE_ORDER, packed)]
    return [*writes, confirmation(cells, now)] if order.stage is Stage.CONFIRMED else [*writes]


def confirmation(cells: SaveCells, now: float) -> tuple[int, ...]:
    """Return the write which records that every rank has confirmed this rank's latest save."""
    step = shm_layout.NO_STEP if cells.step is None else cells.step
    return shm_layout.CONFIRMED_STEP, step, cells.beats, int(now * 1000)


def rank_save(rank: int, heartbeat: Heartbeat, alive: bool, order: SaveOrder) -> RankSave:
    """Return a rank's answer to an order that has been applied to it."""
    has_ended = not (alive and heartbeat.may_still_save)
    if (cells := heartbeat.save) is None:
        return RankSave(rank, has_order=False, has_ended=has_ended)
    round_id, stage = unpack(cells.order)
    is_this_round = round_id == order.round
    return RankSave(
        rank,
        cells.calls,
        heartbeat.beats,
        has_order=not is_in_a_round(cells) if order.stage is Stage.CHECK else is_this_round and stage >= order.stage,
        state=state_in(cells) if is_this_round else SaveState.TRAINING,
        waited_s=cells.waited_s if is_this_round and state_in(cells) is not SaveState.TRAINING else 0,
        in_collective=heartbeat.waiting,
        has_ended=has_ended,
        step=cells.step,
    )
