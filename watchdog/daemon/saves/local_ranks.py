"""Gives the leader's orders to this node's ranks, through their shared memory, and answers for them.

The hooks' threads play no part, so a rank that waits for the GPU with the GIL held delays nothing.
"""

import asyncio
import contextlib
from weakref import WeakKeyDictionary

from watchdog.common import shm_layout
from watchdog.common.save_protocol import SaveState, Stage, pack, unpack
from watchdog.core.samples import Heartbeat, SaveCells
from watchdog.core.saves import agreement, orders
from watchdog.core.saves.orders import RankSave, RecentRounds, SaveOrder
from watchdog.daemon.base.tasks import clock, until
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks.rank import Rank

ANSWER_WITHIN_S = 0.3  # The answer waits this long for the ranks to do as ordered, so that the leader need not poll.
# A rank writes its count and then reads the order. This lets the count of one that just missed the order be seen.
_COUNT_ARRIVES_S = 0.001
_recent_rounds: WeakKeyDictionary[Job, RecentRounds] = WeakKeyDictionary()


async def obey(job: Job, order: SaveOrder) -> tuple[RankSave, ...]:
    """Give the order to the current attempt's ranks here, and return what each has done."""
    ranks = job.ranks_of(job.current)
    is_overtaken = _recent_rounds.setdefault(job, RecentRounds()).is_overtaken(order)
    for rank in () if is_overtaken else ranks:
        with contextlib.suppress(OSError):  # The answer shows that the rank does not have the order.
            if rank.alive and (cells := rank.hook.read_heartbeat().save) is not None:
                for write in orders.writes_for(order, cells, job.limits.busy, clock()):
                    rank.hook.write_cells(*write)
        # The next round may replace the chosen call before the next sample.
        if order.stage is Stage.CONFIRMED and (cells := _heartbeat(rank).save) is not None:
            job.save_history(rank).record(cells)
    if order.stage is Stage.HOLD:
        await asyncio.sleep(_COUNT_ARRIVES_S)

    def answers() -> tuple[RankSave, ...]:
        return tuple(orders.rank_save(rank.assignment.rank, _heartbeat(rank), rank.alive, order) for rank in ranks)

    await until(lambda: all(agreement.has_done(order, answer) for answer in answers()), ANSWER_WITHIN_S)
    return answers()


def _heartbeat(rank: Rank) -> Heartbeat:
    """Return the rank's heartbeat as it is now. An older one could show too few calls, so none is better."""
    if not rank.alive:
        return rank.timers.heartbeat
    with contextlib.suppress(OSError):
        return rank.hook.read_heartbeat()
    return Heartbeat()


def saving_ranks(job: Job) -> list[tuple[Rank, SaveCells]]:
    """Return the current attempt's ranks here that have called `should_save()`, with their cells as last sampled."""
    return [(rank, cells) for rank in job.ranks_of(job.current) if (cells := rank.timers.heartbeat.save) is not None]


def may_still_save(rank: Rank) -> bool:
    """Return whether the rank was alive and still training at the last sample."""
    return rank.alive and rank.timers.heartbeat.may_still_save


def is_exiting(rank: Rank) -> bool:
    """Return whether the rank has begun to exit. The last sample may not show that yet."""
    heartbeat = _heartbeat(rank)
    is_stopping = heartbeat.save is not None and orders.state_in(heartbeat.save) is SaveState.STOPPING
    return is_stopping or heartbeat.shutting_down


def tidy_up(rank: Rank) -> None:
    """Send `should_save()` down its fast path again, if the rank has finished with its round."""
    with contextlib.suppress(OSError):
        if rank.alive and (cells := rank.hook.read_heartbeat().save) is not None and not orders.is_in_a_round(cells):
            rank.hook.write_cells(shm_layout.SAVE_ORDERED, 0)


def confirm_stop(rank: Rank) -> None:
    """Tell a rank that has saved that every rank has. The leader may have failed before it could."""
    with contextlib.suppress(OSError):
        cells = rank.hook.read_heartbeat().save
        if cells is not None and orders.state_in(cells) in (SaveState.WAITING_TO_STOP, SaveState.STOPPING):
            rank.hook.write_cells(shm_layout.SAVE_ORDER, pack(unpack(cells.order)[0], Stage.CONFIRMED))
