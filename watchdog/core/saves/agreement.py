"""How the leader moves a round on, from the ranks' answers to its last order."""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from watchdog.common.save_protocol import SaveState, Stage
from watchdog.core import fmt
from watchdog.core.limits import Limits, variable
from watchdog.core.saves.orders import RankSave, SaveOrder, SaveResult

_WAIT_RANGE_S = (2.0, 60.0)
_WAIT_S_PER_NODE = 0.005  # An order takes longer to reach every node of a large job.
# These are shares of the longest wait. The leader decides well before a rank gives up, which matters with no store.
_SILENT, _PATIENCE, _LAST_MOMENT = 0.3, 0.05, 0.7
_SILENT_IN_A_SAVE = 3  # Long enough for a daemon to be restarted.
_FIRST_CALLS = 2  # While no rank has made more calls than this, the others may be about to make their first.
_HAVE_SAVED = (SaveState.WAITING_TO_STOP, SaveState.STOPPING, SaveState.SAVED)
_EVERY_RANK = "call it once in every step, on every rank"
_ENTER = "save inside `with request:`"


def longest_wait_s(limits: Limits, nodes: int) -> float:
    """Return how long a rank may wait in `should_save()`: twice the `deadlock` timeout, and more in a large job."""
    return min(max(2 * limits.deadlock, _WAIT_RANGE_S[0]), _WAIT_RANGE_S[1]) + (nodes - 1) * _WAIT_S_PER_NODE


def has_done(order: SaveOrder, rank: RankSave) -> bool:
    """Return whether the rank has done all that the order asks, so that its node need not be asked again."""
    if order.stage is Stage.CHECK:
        return rank.has_order
    if order.stage is Stage.CHOSEN:
        return rank.calls >= order.call
    return rank.state in _HAVE_SAVED if order.stage is Stage.SAVE else True


def advance(order: SaveOrder, ranks: Collection[RankSave], world_size: int, stage_s: float) -> SaveOrder | SaveResult:
    """Return the next order, which may be the same one, or the round's result. `stage_s` is the age of this stage."""
    if (result := _unreachable(order, ranks, world_size, stage_s) or _unable(order, ranks)) is not None:
        return result
    if len(ranks) < world_size:
        return order
    if order.stage is Stage.CHECK:  # Ranks may still be in a round that has failed, or whose leader was restarted.
        return replace(order, stage=Stage.HOLD) if all(has_done(order, rank) for rank in ranks) else order
    if order.stage is Stage.HOLD:
        return replace(order, stage=Stage.CHOSEN, call=max(rank.calls for rank in ranks) + 1)
    if order.stage is Stage.CHOSEN:
        return _at_the_chosen_call(order, ranks)
    if all(has_done(order, rank) for rank in ranks):
        return SaveResult(step=min(ranks, key=lambda rank: rank.rank).step, stopped=order.stop and _will_stop(ranks))
    return order


def _will_stop(ranks: Collection[RankSave]) -> bool:
    """Return whether ranks that have all saved for a stop will exit. They train on if they have given up waiting."""
    states = {rank.state for rank in ranks}
    return SaveState.STOPPING in states or SaveState.SAVED not in states


def overdue(order: SaveOrder, ranks: Collection[RankSave]) -> SaveResult:
    """Return the result of a round for which the `save` timeout has run out."""
    late = [rank for rank in ranks if not has_done(order, rank)]
    within = f"within {fmt.duration(order.timeout_s)}"
    raise_it = f"raise {variable('save')}"
    if late and order.stage is Stage.CHECK:
        return SaveResult(f"{_named(late)} did not finish an earlier save {within}; try again later, or {raise_it}")
    if ignoring := _named(late, lambda rank: rank.state is SaveState.OFFERED):
        return SaveResult(f"{ignoring} never entered the request; {_ENTER}")
    if saving := _named(late, lambda rank: rank.state is SaveState.SAVING):
        return SaveResult(f"{saving} did not finish saving {within}; if a save takes longer, {raise_it}")
    if late:
        return SaveResult(f"{_named(late)} did not get to should_save() {within}; call it more often, or {raise_it}")
    return SaveResult(f"not every rank confirmed a save {within}; check the daemons, or {raise_it}")


def _named(ranks: Collection[RankSave], test: Callable[[RankSave], object] = bool) -> str:
    """Return the ranks that pass the test as text, which is empty if none does."""
    return fmt.ranks(numbers) if (numbers := [rank.rank for rank in ranks if test(rank)]) else ""


def _unreachable(order: SaveOrder, ranks: Collection[RankSave], world_size: int, stage_s: float) -> SaveResult | None:
    """Return the result if some node has not answered for too long. A stop is waited for: ranks can finish it alone."""
    if order.stage is Stage.SAVE and order.stop:
        return None
    limit_s = order.wait_s * {Stage.CHOSEN: _LAST_MOMENT, Stage.SAVE: _SILENT_IN_A_SAVE}.get(order.stage, _SILENT)
    heard = {rank.rank for rank in ranks if rank.age_s < limit_s or has_done(order, rank)}
    if stage_s < limit_s or len(heard) == world_size:
        return None
    silent = fmt.ranks(set(range(world_size)) - heard)
    problem = f"no daemon answers for {silent}; check that one runs on every node, and can be reached"
    return SaveResult(problem, may_pass=order.stage is not Stage.SAVE)


def _unable(order: SaveOrder, ranks: Collection[RankSave]) -> SaveResult | None:
    """Return the result if some rank cannot take part in the round, or has failed in it."""
    if raised := _named(ranks, lambda rank: rank.state is SaveState.RAISED):
        return SaveResult(f"the save raised an exception on {raised}; see the output there")
    if ended := _named(ranks, lambda rank: rank.has_ended and rank.state not in _HAVE_SAVED):
        return SaveResult(f"{ended} had stopped training", has_ended=True)
    if never := _named(ranks, lambda rank: not rank.calls):
        is_starting = 0 < max(rank.calls for rank in ranks) <= _FIRST_CALLS
        return SaveResult(f"{never} never called should_save(); {_EVERY_RANK}", may_pass=is_starting)
    if order.stage is not Stage.CHECK and (busy := _named(ranks, lambda rank: not rank.has_order)):
        return SaveResult(f"{busy} had not finished an earlier save; try again later", may_pass=True)
    if declined := _named(ranks, lambda rank: rank.state is SaveState.DECLINED):
        return SaveResult(f"{declined} gave up waiting for the other nodes; check their daemons", may_pass=True)
    # A rank that ignores a stop may be blocked in its next step by the ranks that wait for it.
    are_kept_waiting = any(rank.state is SaveState.WAITING_TO_STOP and _waited_s(rank) > order.wait_s for rank in ranks)
    ignoring = (SaveState.IGNORED, SaveState.OFFERED) if are_kept_waiting else (SaveState.IGNORED,)
    if ignored := _named(ranks, lambda rank: rank.state in ignoring):
        return SaveResult(f"{ignored} never entered the request; {_ENTER}")
    return None


def _waited_s(rank: RankSave) -> float:
    return rank.waited_s + rank.age_s


def _at_the_chosen_call(order: SaveOrder, ranks: Collection[RankSave]) -> SaveOrder | SaveResult:
    """Order the save once every rank waits at the chosen call, or is only some steps behind those that do.

    A rank that cannot get there while the others wait has counted differently. It would save at another step.
    """
    arrived = [rank for rank in ranks if has_done(order, rank)]
    late = [rank for rank in ranks if not has_done(order, rank)]
    waited_s = max(map(_waited_s, arrived), default=0)
    if waited_s > _LAST_MOMENT * order.wait_s:
        return _cannot_meet(order, arrived, late)
    if not late:
        return replace(order, stage=Stage.SAVE)
    if waited_s > _PATIENCE * order.wait_s:
        beats = min(rank.beats for rank in arrived)
        # A node that has not answered since the wait began may never get the order. With no store, that would split.
        if all(rank.age_s < waited_s and _is_steps_behind(rank, order.call, beats) for rank in late):
            return replace(order, stage=Stage.SAVE)
    return order


def _is_steps_behind(rank: RankSave, call: int, beats: int) -> bool:
    """Return whether a rank that runs freely lacks about as many steps as calls, if `beats` lead up to `call`."""
    return not rank.in_collective and beats - rank.beats >= max(1, (call - rank.calls) * beats / call / 2)


def _cannot_meet(order: SaveOrder, arrived: list[RankSave], late: list[RankSave]) -> SaveResult:
    if not late:
        return SaveResult("the nodes took too long to agree; check their load and the network", may_pass=True)
    calls = max(rank.calls for rank in late)
    problem = (
        f"ranks may call should_save() different numbers of times: {_named(arrived)} waited in vain at call"
        f" {order.call}, for {_named(late)} at call {calls}; {_EVERY_RANK}"
    )
    return SaveResult(problem, may_pass=calls == order.call - 1)  # A rank that is one call behind may be evaluating.
