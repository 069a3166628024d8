"""Layout of the memory that a rank shares with its daemon: 64-bit cells, with the phase's name among them."""

PROTOCOL = 1

BEATS = 0
STEP = 1
TICKS = 2  # Rises while the hook's thread runs: not in a stopped process, nor while the GIL is held.
WAITING_TICKS = 3
HOOK_CPU_NS = 4
HOOK_BUSY = 5  # Set while the hook's thread uses CPU time that HOOK_CPU_NS does not show yet.
COLLECTIVE_CHANGES = 6
WAITING = 7
DEBUGGER = 8  # One of the four values below.
PHASE_CHANGES = 9
PHASE_BUDGET_MS = 10
PHASE_PROTECTED = 11
DONE_AT = 12  # The beat count plus one, so that a later beat takes the mark back.
SHUTDOWN_AT = 13  # Likewise.
EXIT_STATUS = 14  # The status plus one, where the hook knows it.
CONDEMNED = 15  # The only cell that the daemon writes.
COLLECTIVES_ENQUEUED = 16  # Summed over the process groups.
COLLECTIVES_COMPLETED = 17
COLLECTIVE_PENDING = 18
AUTOMATIC = 19  # The beat count plus one, for as long as the script has never beaten for itself.
VERDICT_UNHEARD = 20  # Cleared once the hook is ready for the kill, and has left the reason for its launcher.
STILL_MS = 21  # One more than the time for which the training thread has run no Python. 0 without process groups.
SPINNING_GROUPS = 22  # NCCL groups with work pending while that thread sleeps. NCCL's threads spin for them.
PYTHON_CPU_NS = 23  # Of Python's threads but the hook's. Kept up only while SPINNING_GROUPS is set.
COLLECTIVE_TIMEOUT_MS = 24  # The shortest of the process groups' own.
BEATS_ARE_COLLECTIVES = 25  # No optimizer step was seen, so the process may be a server and not a trainer.
REPLAYS = 26  # Of CUDA graphs that hold no optimizer step, under `meshdog run`.
GROUPS_DESTROYED_AT = 27  # The beat count plus one, once its default group is gone with no exception in flight.
BETWEEN_TASKS = 28  # For a pool's worker with nothing to train: WAITS_FOR_A_TASK or MAY_HAVE_A_TASK.
FINAL_STATUS = 29  # The C library's exit status is bits 16 to 23, once the low 16 are FINAL_STATUS_MARK. Three cells.
SOCKET_TICKS = 40  # Rises while the training thread waits on a socket.
ASLEEP_MS = 41  # For how long it has been in one call of `sleep`.
CELLS = 48

NO_STEP = -(2**63)
FINAL_STATUS_MARK = 0x330E
NO_DEBUGGER = 0
ATTENDED = 1  # A debugger or an interactive prompt, with a terminal or a client.
UNATTENDED = 2
ASKING = 3  # The script reads from a terminal.
NO_PHASE = 0
DEFAULT_BUDGET = -1
ENDLESS_BUDGET = -2

PHASE_NAME_OFFSET = 256  # Cells 32 to 39.
PHASE_NAME_BYTES = 64
PHASE_NAME = slice(PHASE_NAME_OFFSET, PHASE_NAME_OFFSET + PHASE_NAME_BYTES)
SIZE = 8 * CELLS

WAITS_FOR_A_TASK, MAY_HAVE_A_TASK = 1, 2

EXIT_RETRY = 75
EXIT_FINAL = 76
