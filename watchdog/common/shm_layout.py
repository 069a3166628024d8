"""The layout of the memory that a rank shares with its daemon: an array of 64-bit cells.

The constants up to CELLS are indexes. A cell that holds "the beat count plus one" is a flag that is set only while it
equals BEATS + 1, so the next beat clears it at no cost. A hook and a daemon of different releases share this layout.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:  # `import watchdog` imports this module, and must stay cheap.
    from collections.abc import Sequence

PROTOCOL = 1
# The hook's average time between updates: short next to any timeout, yet it seldom takes the GIL from the trainer.
TICK_S = 0.1
SLOW_TICK_S = 0.3  # The same while the daemon allows it: for a rank that trains, and has only long timeouts.

BEATS = 0
STEP = 1
TICKS = 2  # Rises while the hook's thread runs: not in a stopped process, nor while the GIL is held.
WAITING_TICKS = 3  # Ticks at which the rank was in a communication call, or had a collective pending.
HOOK_CPU_NS = 4  # The CPU time of the hook's thread, which must not count as the trainer's work.
HOOK_BUSY = 5  # Set while the hook's thread uses CPU time that HOOK_CPU_NS does not show yet.
COLLECTIVE_CHANGES = 6  # Rises when a collective has been issued or has completed.
WAITING = 7  # Set while the training thread is in a communication call, or is blocked with a collective pending.
DEBUGGER = 8  # NO_DEBUGGER, ATTENDED, UNATTENDED or ASKING.
PHASE_CHANGES = 9  # Rises when a phase is entered or left.
PHASE_BUDGET_MS = 10  # Milliseconds, or NO_PHASE, DEFAULT_BUDGET or ENDLESS_BUDGET.
PHASE_PROTECTED = 11  # Set while any open phase is protected.
DONE_AT = 12  # The beat count plus one, once done() has been called.
SHUTDOWN_AT = 13  # The beat count plus one, once the interpreter has begun to shut down.
EXIT_STATUS = 14  # The exit status plus one, or 0 if the hook does not know it.
CONDEMNED = 15  # Set when a verdict is about to end this rank. The daemon writes it.
COLLECTIVES_ENQUEUED = 16  # Summed over the process groups.
COLLECTIVES_COMPLETED = 17
COLLECTIVE_PENDING = 18  # Set while any group has an unfinished operation.
AUTOMATIC = 19  # The beat count plus one, while every beat so far has been automatic.
REASON_UNWRITTEN = 20  # Cleared once the hook is ready for the kill, and has written the reason for the launcher.
STILL_MS = 21  # Time since the training thread last ran Python, plus one. 0 without process groups.
SPINNING_GROUPS = 22  # NCCL groups with work pending while the training thread sleeps. Each makes NCCL spin.
PYTHON_CPU_NS = 23  # CPU time of Python's threads, except the hook's. Updated only while SPINNING_GROUPS is set.
COLLECTIVE_TIMEOUT_MS = 24  # The shortest timeout of any process group.
BEATS_ARE_COLLECTIVES = 25  # Set while automatic beats come from collectives, as no optimizer has stepped.
REPLAYS = 26  # Replays of CUDA graphs that contain no optimizer step. Counted only under `meshdog run`.
GROUPS_DESTROYED_AT = 27  # The beat count plus one, once its default group is gone with no exception in flight.
BETWEEN_TASKS = 28  # For a pool's worker with nothing to train: WAITS_FOR_A_TASK or MAY_HAVE_A_TASK.
FINAL_STATUS = 29  # Three cells that libc writes at exit. Bits 16-23 are the status if 0-15 are FINAL_STATUS_MARK.
SOCKET_TICKS = 40  # Rises while the training thread waits on a socket.
ASLEEP_MS = 41  # How long the training thread has been in one call of `sleep`.
PHASE_AT_LEAST_MS = 42  # With DEFAULT_BUDGET: the longest timeout of a phase that another thread is in, or 0.
SAVE_CALLS = 43  # Calls of should_save().
SAVE_EVERY_MS = 44  # Its `every`, or 0.
SAVE_STATE = 45  # A round's id and this rank's state in it. See `save_protocol`.
SAVE_WAITED_MS = 46  # How long the rank has waited for the others in that state.
SAVE_STEP = 47  # STEP at the call at which it was last asked to save.
SAVE_BEATS = 48  # BEATS at that call.
LONGEST_SAVE_MS = 49  # The duration of its longest protected phase so far.
NEEDS_SIGUSR1 = 50  # Set if the trainer's framework saves on SIGUSR1 by itself, so that the signal must be passed on.
LAST_SAVE_CALL = 51  # SAVE_CALLS at the end of a framework's training loop, after which no call is expected.
# The daemon writes the rest, and only for a rank that has called should_save(). An older hook's memory ends at cell 47.
SAVE_ORDERED = 52  # Set while should_save() must look at the order.
SAVE_ORDER = 53  # A round's id and its stage.
SAVE_CALL = 54  # The call that was chosen.
SAVE_REASON = 55  # An index of `save_protocol.REASONS`.
SAVE_STOP = 56
SAVE_WAIT_MS = 57  # The longest that a rank waits in should_save() for an order.
SAVE_TIMEOUT_MS = 58  # The `save` timeout.
SAVE_PHASE_MS = 59  # The timeout of the phase in which the rank saves.
CONFIRMED_STEP = 60  # SAVE_STEP of the last save that every rank confirmed. Kept here to outlast the daemon.
CONFIRMED_BEATS = 61
CONFIRMED_AT_MS = 62  # On the daemon's monotonic clock, or 0 if no save has been confirmed.
PROTECTED_PHASES = 63  # The hook writes this: how many have ended well, times SAVE_COUNT_UNIT, plus the ms of all.
# The hook writes the time before the count, and the daemon reads it after. So it is never too early for the count.
SEEN_PROGRESS = 64  # `count_progress` at the hook's last tick.
SEEN_PROGRESS_AT_NS = 65  # When a tick first saw that count, on the hook's monotonic clock.
CELLS = 66

NO_STEP = -(2**63)
SAVE_COUNT_UNIT = 2**36  # Milliseconds for two years.
FINAL_STATUS_MARK = 0x330E
NO_DEBUGGER = 0
ATTENDED = 1  # A debugger or an interactive prompt, with a terminal or a client.
UNATTENDED = 2  # A debugger or a prompt with no terminal and no client, so nobody can answer it.
ASKING = 3  # The script reads from a terminal.
NO_PHASE = 0
DEFAULT_BUDGET = -1  # The job's `busy` timeout.
ENDLESS_BUDGET = -2

PHASE_NAME_OFFSET = 256  # Cells 32 to 39.
PHASE_NAME_BYTES = 64
PHASE_NAME = slice(PHASE_NAME_OFFSET, PHASE_NAME_OFFSET + PHASE_NAME_BYTES)
SIZE = 8 * CELLS

WAITS_FOR_A_TASK, MAY_HAVE_A_TASK = 1, 2  # The worker is idle; or it may be running a task that does not train.

EXIT_RETRY = 75  # The exit status of a job that should be restarted.
EXIT_FINAL = 76  # The exit status of a job that should not be restarted.


def count_progress(cells: Sequence[int]) -> int:
    """Return a number that rises with each beat, change in the collectives, graph replay and change of phase."""
    return cells[BEATS] + cells[COLLECTIVE_CHANGES] + cells[REPLAYS] + cells[PHASE_CHANGES]


def beats_are_automatic(cells: Sequence[int]) -> bool:
    """Return whether the script has never called `beat()`, so that STEP is the hook's own count."""
    return cells[AUTOMATIC] == cells[BEATS] + 1
