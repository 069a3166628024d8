"""The values by which a daemon and a hook agree on a save. They are stored in shared memory and sent between nodes.

A *round* is one try at getting every rank to save at the same call of `should_save()`. The daemon of rank 0 leads it,
by sending an *order* to every node. docs/architecture.md describes the protocol.
"""

from enum import IntEnum

REASONS = ("signal", "time_limit", "hardware", "requested", "interval")  # If requests are merged, the first one wins.
WAIT_PHASE = "waiting for the other ranks to save"
ROUND_SHIFT = 4  # A cell holds a round's id and a stage or a state together, so that they change at the same moment.


class Stage(IntEnum):
    """How far a round has got. It only ever rises."""

    CHECK = 0  # Report on the ranks, and change nothing.
    HOLD = 1  # No rank may return from its next call, because the call at which to save is being chosen.
    CHOSEN = 2  # Ranks run on to the chosen call, and wait there.
    SAVE = 3  # Ranks save at the chosen call.
    CONFIRMED = 4  # Every rank has saved.
    FAILED = 5  # Some rank has not confirmed. A rank that has yet to reach the chosen call still saves there.
    CANCELLED = 6  # The round ended before SAVE, so no rank saves.


class SaveState(IntEnum):
    """What a rank has done in a round."""

    TRAINING = 0  # It has not reached the chosen call.
    WAITING = 1  # It waits inside `should_save()`.
    OFFERED = 2  # `should_save()` has returned a request, which the script has not entered yet.
    SAVING = 3
    WAITING_TO_STOP = 4  # It has saved, and waits until every rank has.
    STOPPING = 5  # Every rank has saved, and this one is exiting.
    SAVED = 6
    DECLINED = 7  # The round was cancelled, or some rank gave up waiting.
    IGNORED = 8  # The script called `should_save()` again without entering the request.
    RAISED = 9  # The script's save raised an exception.

    @property
    def is_over(self) -> bool:
        """Whether the rank has finished with the round, so that another may begin."""
        return self >= SaveState.SAVED


def pack(round_id: int, value: int) -> int:
    return round_id << ROUND_SHIFT | value


def unpack(cell: int) -> tuple[int, int]:
    """Return the round's id, and the stage or state, from a cell."""
    return divmod(cell, 1 << ROUND_SHIFT)
