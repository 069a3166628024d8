"""Layout of the memory that a rank shares with its daemon: 64-bit cells, then the phase's name."""

PROTOCOL = 1

BEATS = 0
STEP = 1
TICKS = 2  # Rises while the hook's thread runs: not in a stopped process, nor while the GIL is held.
WAITING_TICKS = 3
HOOK_CPU_NS = 4
HOOK_BUSY = 5  # Set while the hook's thread uses CPU time that HOOK_CPU_NS does not show yet.
COLLECTIVE_CHANGES = 6
WAITING = 7
DEBUGGER = 8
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
REASON_OWED = 20  # It has yet to leave the reason for its end where its launcher will look.
STILL_MS = 21  # One more than the time for which the training thread has run no Python. 0 without process groups.
SPINNING_GROUPS = 22  # NCCL groups with work pending while that thread sleeps. NCCL's threads spin for them.
PYTHON_CPU_NS = 23  # Of Python's threads but the hook's. Kept up only while SPINNING_GROUPS is set.
COLLECTIVE_TIMEOUT_MS = 24  # The shortest of the process groups' own.
BEATS_ARE_COLLECTIVES = 25  # No optimizer step was seen, so the process may be a server and not a trainer.
REPLAYS = 26  # Of CUDA graphs that hold no optimizer step, under `meshdog run`.
CELLS = 27

NO_STEP = -(2**63)
NO_PHASE = 0
DEFAULT_BUDGET = -1
ENDLESS_BUDGET = -2

PHASE_NAME_OFFSET = 256
PHASE_NAME_BYTES = 64
SIZE = PHASE_NAME_OFFSET + PHASE_NAME_BYTES

EXIT_RETRY = 75
EXIT_FINAL = 76
