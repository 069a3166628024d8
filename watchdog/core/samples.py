"""The data that the hook and the collectors produce, and the reports on ranks that nodes exchange.

Every time in a report is an age: the seconds from an event to the report. So no timestamp is compared across hosts. A
field's name is also its key on the wire, so a renamed field keeps its old key with `field(name=...)`.
"""

import math
from enum import IntEnum
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, field

from watchdog.core.hardware import GpuUse

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]  # JSON from a hook may hold integers too big for msgpack.
Frame = tuple[str, Int64, str]  # File, line and function.
Stack = tuple[Frame, ...]  # The innermost frame comes first.


class Sample(Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of the structs here. They are immutable, and fields with default values are not encoded.

    They form no cycles, so the garbage collector skips them. It would take 0.2 s over one roll call of a large job.
    """


class Phase(Sample, frozen=True):
    """A block of code that the script has declared with `watchdog.phase()`."""

    name: str
    budget_s: float | None = None  # Its timeout. None means the `busy` timeout.
    protected: bool = False  # The kill is delayed while the rank works in this phase.
    at_least_s: float = 0  # If `budget_s` is None: the longest timeout among the phases of the rank's other threads.

    def timeout_s(self, busy_s: float) -> float:
        """Return the timeout that applies, given the job's `busy` timeout."""
        return self.budget_s or max(busy_s, self.at_least_s)


class Activity(IntEnum):
    """What the ranks of one node are doing."""

    BUSY = 0  # Neither MOVING nor IDLE, or not known.
    MOVING = 1  # A rank made progress within about its usual gap.
    IDLE = 2  # No rank has made progress or worked for some time.


class Memory(Sample, frozen=True, array_like=True):
    """The host memory of the cgroup that holds a daemon and its ranks, such as a container's."""

    used_bytes: int = 0  # Without caches that the kernel can drop.
    limit_bytes: int = 0  # 0 if there is no limit.
    kills_all: bool = False  # If it runs out, the kernel kills every process in the cgroup (`memory.oom.group`).
    running_out: bool = False  # At the rate at which the use has been rising, it is about to reach the limit.


class NodeStatus(Sample, frozen=True, array_like=True):
    """A summary of what one node's ranks are doing. It is sent with gossip."""

    activity: Activity = Activity.BUSY
    phase: Phase | None = None  # Of the phases that its ranks are in, the one with the longest timeout.
    memory: Memory | None = None  # Only if it could explain why the daemon is killed together with its ranks.


class LastStatus(Sample, frozen=True, array_like=True):
    """The latest status that was received from a peer, and its age."""

    member: str  # The peer's member id.
    age_s: float
    status: NodeStatus


class SaveCells(Sample, frozen=True):
    """The part of a rank's shared memory that is about `should_save()`. See `common/shm_layout.py` for the cells."""

    calls: int
    every_s: float
    state: int  # Packed with a round's id, as `order` is.
    waited_s: float
    step: int | None
    beats: int
    longest_save_s: float
    needs_sigusr1: bool
    is_ordered: bool
    order: int
    reason: int
    confirmed_step: int | None
    confirmed_beats: int
    confirmed_at: float | None
    is_last_call: bool = False
    call: int = 0  # The call that was chosen in the latest round.


class LastSave(Sample, frozen=True, omit_defaults=False):
    """The latest save that every rank confirmed, not counting those that may hold bad weights."""

    step: int | None  # None if the script gives `beat()` no step.
    age_s: float
    steps_since: int
    bad_saves_since: int = 0  # How many later saves may hold weights that have diverged or are NaN.


class Heartbeat(Sample, frozen=True):
    """One reading of the shared memory that a rank's hook writes. See `common/shm_layout.py` for the cells."""

    beats: int = 0  # How many times the rank has beaten.
    step: int | None = None  # The step number of its last beat, if it gave one.
    ticks: int = 0  # Rises each time the hook's thread runs. It cannot if the process is stopped or the GIL is held.
    waiting_ticks: int = 0  # Ticks at which the rank was in a `torch.distributed` call or had a collective pending.
    hook_cpu_s: float = 0  # CPU time used by the hook's thread, which is not the rank's work.
    hook_busy: bool = False  # The hook is using CPU time that `hook_cpu_s` does not include yet.
    collective_changes: int = 0  # Rises when a collective is issued or completes.
    waiting: bool = False  # The rank is in a `torch.distributed` call, or runs no Python with a collective pending.
    debugger: bool = False  # The rank is in a debugger, at a prompt, or reading from a terminal.
    phase_changes: int = 0  # Rises when it enters or leaves a phase.
    phase: Phase | None = None  # The phase that it is in.
    done: bool = False  # The rank has called `done()`, and has not beaten since.
    shutting_down: bool = False  # The rank's interpreter has begun to shut down.
    exit_status: int | None = None  # The status that it is exiting with, if the hook knows it.
    enqueued: int = 0  # Collectives issued, summed over its process groups.
    completed: int = 0  # Collectives completed, summed over its process groups.
    pending: bool = False  # A collective has been issued and has not completed.
    automatic: bool = False  # The script has never called `beat()`, so the hook infers beats.
    reason_unwritten: bool = False  # The hook has not yet written a verdict's reason for the launcher.
    still_s: float | None = None  # Since the training thread last ran Python. None without process groups.
    spinning_groups: int = 0  # NCCL groups with work pending while the training thread sleeps. NCCL spins for them.
    python_cpu_s: float = 0  # CPU time of Python's threads, except the hook's. Updated only with `spinning_groups`.
    timeout_s: float | None = None  # The shortest collective timeout of its process groups.
    beats_are_collectives: bool = False  # No optimizer step has been seen, so collectives count as beats.
    replays: int = 0  # Replays of CUDA graphs that contain no optimizer step.
    unattended: bool = False  # The rank's debugger has neither a terminal nor a client.
    reads_terminal: bool = False  # `debugger` is set only because the script is reading from a terminal.
    groups_destroyed: bool = False  # Since its last beat, it destroyed its default group with no exception in flight.
    between_tasks: bool = False  # The rank is a pool's worker with nothing to train.
    may_have_a_task: bool = False  # `between_tasks` is a guess: the rank was not seen waiting for its next task.
    socket_ticks: int = 0  # Rises while the training thread waits on a socket.
    asleep_s: float = 0  # How long the training thread has been in one call of `sleep`.
    save: SaveCells | None = None  # None until the rank has called `should_save()`.
    automatic_beats: int = 0  # How many of its beats came before the script's first call of `beat()`.
    saves: int = 0  # How many protected phases have ended without an exception.
    protected_s: float = 0  # The length of all the protected phases that have ended.
    progress_seen_at: float | None = None  # When the hook saw the counts of progress reach these values, if it has.

    @property
    def may_still_save(self) -> bool:
        """Whether more calls of `should_save()` can be expected, as far as the rank has said."""
        return not (self.done or self.shutting_down or (self.save is not None and self.save.is_last_call))


class Usage(Sample, frozen=True):
    """Running totals of the resources that a rank's process tree has used."""

    cpu_s: float = 0
    file_bytes: float = 0
    disk_bytes: float = 0
    major_faults: float = 0
    socket_bytes: float = 0
    gpu_s: float = 0
    gpu_memory_s: float = 0  # Time in which its GPU's memory was read or written.
    kernel_io_s: float = 0  # Time in which a thread waited for I/O in the kernel, as in fsync.
    runnable_s: float = 0  # Time in which a thread was running, or ready to run.


class TcpConnection(Sample, frozen=True):
    """A TCP connection opened by a rank or by one of its descendants."""

    remote_port: int
    silent_s: float | None  # Since data last went either way. None if the kernel does not show that.
    sent_last: bool = False  # This end sent the last data, or is still connecting.
    of_child: bool = False  # A descendant opened it, such as a loader worker.
    close_on_exec: bool = False


class Thread(Sample, frozen=True):
    """A thread other than the training thread, or several that have the same stack."""

    stack: Stack
    name: str = ""  # Empty if the stack was taken by signal.
    count: Int64 = 1


class ProcessState(Sample, frozen=True):
    """The kernel's state of one process, with its stack if one was taken."""

    pid: int
    state: str  # running, sleeping, disk-sleep, stopped, traced, frozen or zombie.
    wait_channel: str = ""  # The kernel function that it sleeps in.
    command: str = ""
    stack: Stack = ()
    program: str = ""  # The script or module that a rank's child runs, if that is not the rank's own.
    threads: tuple[Thread, ...] = ()  # The other threads of a rank's child, if they do the job's own work.


class GroupedError(Sample, frozen=True):
    """An exception that was in the same exception group as an `Error`."""

    type: str
    message: str = ""
    stack: Stack = ()


class Error(Sample, frozen=True):
    """A Python exception in a rank."""

    type: str
    message: str = ""
    stack: Stack = ()
    origin: Literal["own", "connection", "collective"] = "own"  # Another rank may be the cause, unless it is "own".
    others: tuple[GroupedError, ...] = ()


class ThreadError(Sample, frozen=True):
    """An exception that ended a thread, or that a thread stored in a `concurrent.futures.Future`."""

    thread: str  # Its name.
    error: Error
    beats: Int64 = 0  # How many times the rank had beaten by then.
    in_future: bool = False


class Collective(Sample, frozen=True):
    """One collective that a rank has issued."""

    seq: Int64  # Its sequence number in its process group.
    operation: str
    elements: Int64 = 0
    pending: bool = False
    blocking: bool = False  # The rank is still inside the call that issued this collective.
    site: Stack = ()  # The stack of the call that issued it.
    output_elements: Int64 = 0
    dtype: str = ""
    started: bool | None = None  # Whether the GPU has started it. Known only if torch times its collectives.
    in_backward: bool = False


class Transfer(Sample, frozen=True):
    """A send or a receive that may not have finished."""

    operation: str
    peer: Int64
    confirmed: bool = False  # Both its Flight Recorder entry and the group's status say that it is pending.
    started: bool | None = None


class Group(Sample, frozen=True):
    """One process group, as one of its members sees it."""

    name: str
    members: tuple[Int64, ...] = ()  # Empty for the whole job.
    collectives: tuple[Collective, ...] = ()  # Oldest first.
    transfers: tuple[Transfer, ...] = ()
    description: str = ""  # Such as a device mesh's dimension.
    on_gpu: bool = False
    # NCCL's count of issued collectives, which it keeps even if the Flight Recorder is off.
    issued: Int64 | None = None
    finished: Int64 = 0  # The highest sequence number that is known to have finished.
    creating: bool = False  # The rank is still inside the call that creates this group.
    timeout_s: float = 0  # The timeout that the script gave this group, or 0.


class Call:
    """The kinds of call that the training thread can be in. They are strings, so that a later hook can add more."""

    COMMUNICATION: Final = "communication"  # A `torch.distributed` call.
    WAIT: Final = "wait"  # The script's own `wait()` on a handle, or a loop that only polls one.
    SYNCHRONIZE: Final = "synchronize"  # A call that waits for the GPU, such as `.item()`.
    BACKWARD: Final = "backward"  # The training thread sleeps while autograd's threads run the backward pass.
    OTHER: Final = ""
    WAITING: Final = (COMMUNICATION, WAIT, SYNCHRONIZE)


class Snapshot(Sample, frozen=True):
    """The hook's reply when the daemon asks what the training thread is doing."""

    stack: Stack = ()
    communicating: bool = False  # The training thread is inside a `torch.distributed` call.
    groups: tuple[Group, ...] | None = None  # None if the hook did not report them.
    in_flight: Error | None = None  # An exception that it is still handling.
    marks: tuple[tuple[Int64, Int64, Int64], ...] = ()  # For recent beats: beat count, step, and collectives issued.
    call: str = Call.OTHER
    groups_created: Int64 = 0  # Includes the groups that this rank is not a member of.
    threads: tuple[Thread, ...] | None = None  # Only from a hook: the daemon moves them to `RankReport.threads`.
    in_jax: bool = False  # The rank is one of several JAX processes, and may be in a call of JAX.
    lacks_entries: bool = False  # A quick snapshot was asked for, and the Flight Recorder was too large to dump.


class Abort(Sample, frozen=True):
    """A rank's call of `watchdog.abort()`."""

    reason: str
    restart: bool = True


class Exit(Sample, frozen=True):
    """How a rank's process ended."""

    status: int | None  # Negative for a signal. None if neither the kernel nor the hook reported it.
    orderly: bool = False  # The interpreter had begun to shut down.
    out_of_memory: bool = False
    waited_s: float = 0  # How long it had been stuck in communication.
    timeout_s: float = 600  # The shortest collective timeout of its process groups. The default is torch's for NCCL.

    @property
    def is_clean(self) -> bool:
        return self.status == 0 or (self.status is None and self.orderly)


class Counters(Sample, frozen=True):
    """The Flight Recorder's counts, summed over a rank's groups. They cannot be compared between ranks."""

    enqueued: int
    completed: int
    pending: bool
    changed_s: float  # Since they last changed.
    age_s: float  # Since the hook last read them.


class RankReport(Sample, frozen=True):
    """All that a daemon knows about one rank. The judge's rules work from these.

    *Progress* is a beat, a collective issued or completed, a phase entered or left, or a few other changes of state. A
    rank that makes no progress is *quiet*. *Work* is use of the CPU, the GPU or I/O above the rates in
    `progress/meters.py`. An infinite age means that the event has never been seen.
    """

    rank: int
    node: str = ""  # The name of the node that it runs on.
    pid: int = 0  # Its process id.
    step: int | None = None  # The step number of its last beat, if it gave one.
    beats: int = 0  # How many times it has beaten.
    quiet_s: float = 0  # Since it last made progress. A crash or an exit also resets this.
    beat_age_s: float = 0  # Since its last beat.
    # Since it last showed that the other ranks make progress too: by a beat, or by more collectives and phases than
    # it could have got through alone.
    synced_age_s: float = field(name="stride_age_s", default=0)
    earlier_beat_age_s: float = math.inf  # Since the beat before its last.
    # The rank has never beaten, and its collectives are not visible.
    no_progress_signal: bool = field(name="mute", default=False)
    step_s: float = 0  # The median time of its recent steps, or 0 if that is not known yet.
    recurring_gap_s: float = 0  # The length of the gaps in which it spends most of its time. No rule uses it.
    work_age_s: float = math.inf  # Since it last did sustained work.
    activity_age_s: float = math.inf  # Since it last did even a short burst of work, or waited for kernel I/O.
    traffic_age_s: float = math.inf  # Since its sockets last carried more than a trickle, or its GPU accessed memory.
    behind_s: float = 0  # How long other ranks have kept beating while this one made no progress.
    ticks: int = 0  # How many times its hook's thread has run.
    waiting_ticks: int = 0  # Ticks at which it was in a `torch.distributed` call or had a collective pending.
    responsive: bool = True  # The hook's thread runs, so the rank is not stopped, and no native call holds the GIL.
    waiting: bool = False  # The rank is in a `torch.distributed` call, or runs no Python with a collective pending.
    debugger: bool = False  # The rank is in a debugger, at a prompt, or reading from a terminal.
    phase: Phase | None = None  # The phase that it is in.
    done: bool = False  # The rank has called `done()`, and has not beaten since.
    shutting_down: bool = False  # The rank's interpreter has begun to shut down.
    process: ProcessState | None = None  # The kernel's state of its process.
    workers: tuple[ProcessState, ...] = ()  # The states of its child processes, such as loader workers.
    snapshot: Snapshot | None = None  # Its stack and process groups, from its hook.
    error: Error | None = None  # The uncaught exception that it crashed with.
    abort: Abort | None = None  # Set if it has called `abort()`.
    exit: Exit | None = None  # Set once it has exited, or its hook has recorded the status that it is exiting with.
    alive: bool = True  # The rank's process has not exited.
    # The process comes from an earlier attempt or another launch, and has not trained in this one.
    from_earlier_attempt: bool = field(name="carried", default=False)
    automatic: bool = False  # The rank's beats are inferred, from optimizer steps or collectives.
    counters: Counters | None = None  # Its counts of collectives, if they are visible.
    gpu: GpuUse | None = None  # Its GPUs, and any fault on them.
    variables: tuple[tuple[str, str], ...] = ()  # Its CUDA and NCCL environment variables. Sent only with an exception.
    still_s: float | None = None  # Since its training thread last ran Python. None if its hook does not report it.
    gpu_spins: bool = False  # The rank's GPU is fully busy but accesses no memory, as in a collective that waits.
    beats_are_collectives: bool = False  # No training step has been seen, so the rank may be a server.
    outside_age_s: float = math.inf  # Since it last waited for a reply from outside the job, or for I/O in the kernel.
    unattended: bool = False  # The rank's debugger has neither a terminal nor a client.
    groups_destroyed: bool = False  # Since its last beat, it destroyed its default group with no exception in flight.
    between_tasks: bool = False  # The rank is a pool's worker with nothing to train.
    pool_idle_s: float = 0  # How long the rest of its pool has been idle. 0 unless `between_tasks` is only a guess.
    is_parent: bool = False  # The rank has started a process that is a live rank of another job.
    thread_error: Error | None = None  # The exception that ended the thread that last beat.
    sleeps: bool = False  # Its training thread is in a call of `sleep`.
    thread_errors: tuple[ThreadError, ...] = ()  # The latest first.
    threads: tuple[Thread, ...] = ()  # Its other threads. Sent only for evidence.
    command_line: str = ""  # With secrets masked.
    is_partial: bool = False  # Slow readings may be left out. See `partial_reports.py`.
    usual_gap_s: float = 0  # The longest gap in a typical step. Only a partial report has it.

    @property
    def step_is_counted(self) -> bool:
        """Whether `step` is meshdog's own count of optimizer steps, and not a number that the script gave."""
        return self.automatic and self.step is not None

    @property
    def idle_s(self) -> float:
        """The time since the rank last made progress or worked."""
        return min(self.quiet_s, self.work_age_s)

    @property
    def finished(self) -> bool:
        return self.done or self.shutting_down

    @property
    def may_idle(self) -> bool:
        """Whether the rank may be idle on purpose, as a pool's worker or as the parent of another job's ranks."""
        return self.between_tasks or self.is_parent

    @property
    def has_waited_outside(self) -> bool:
        """Whether the rank has waited for a reply or for kernel I/O since its last progress."""
        return self.outside_age_s < self.quiet_s

    @property
    def stopped(self) -> bool:
        return self.process is not None and self.process.state in ("stopped", "frozen")

    @property
    def stack(self) -> Stack:
        if self.snapshot is not None and self.snapshot.stack:
            return self.snapshot.stack
        return self.process.stack if self.process is not None else ()

    @property
    def call(self) -> str:
        return self.snapshot.call if self.snapshot is not None else Call.OTHER

    @property
    def in_jax(self) -> bool:
        return self.snapshot is not None and self.snapshot.in_jax

    @property
    def other_errors(self) -> list[ThreadError]:
        """Its threads' exceptions, except those that are also its `error` or its `thread_error`."""
        known = {(error.type, error.stack[:1]) for error in (self.error, self.thread_error) if error is not None}
        return [other for other in self.thread_errors if (other.error.type, other.error.stack[:1]) not in known]

    @property
    def in_flight(self) -> Error | None:
        """An exception that the rank is still handling, unless it is a communication error."""
        error = self.snapshot.in_flight if self.snapshot is not None else None
        return error if error is not None and error.origin == "own" else None
