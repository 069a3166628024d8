"""The facts that the hook and the collectors deliver, and the reports that nodes exchange.

Times in a report are ages at the moment of the report: no timestamp is compared across hosts.
"""

import math
from enum import IntEnum
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, field

from watchdog.core.hardware import GpuUse

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]  # A hook's JSON could hold more than the mesh can carry.
Frame = tuple[str, Int64, str]  # File, line, function. A stack lists the innermost first.
Stack = tuple[Frame, ...]


class Sample(Struct, frozen=True, omit_defaults=True):
    pass


class Phase(Sample, frozen=True):
    name: str
    budget_s: float | None = None  # None takes the `busy` timeout.
    protected: bool = False


class Activity(IntEnum):
    BUSY = 0  # Or not known.
    MOVING = 1
    IDLE = 2


class NodeStatus(Sample, frozen=True, array_like=True):
    """What one node's ranks are doing, taken together."""

    activity: Activity = Activity.BUSY
    phase: Phase | None = None


class LastStatus(Sample, frozen=True, array_like=True):
    member: str
    age_s: float
    status: NodeStatus


class Heartbeat(Sample, frozen=True):
    """One reading of a rank's shared memory."""

    beats: int = 0
    step: int | None = None
    ticks: int = 0
    waiting_ticks: int = 0
    hook_cpu_s: float = 0
    hook_busy: bool = False
    collective_changes: int = 0
    waiting: bool = False
    debugger: bool = False
    phase_changes: int = 0
    phase: Phase | None = None
    done: bool = False
    shutting_down: bool = False
    exit_status: int | None = None
    enqueued: int = 0
    completed: int = 0
    pending: bool = False
    automatic: bool = False
    owes_reason: bool = False
    still_s: float | None = None
    spinning_groups: int = 0
    python_cpu_s: float = 0
    timeout_s: float | None = None
    beats_are_collectives: bool = False
    replays: int = 0
    unattended: bool = False  # Its debugger has neither a terminal nor a client.
    asking: bool = False  # It is in no debugger, but reads from a terminal.
    groups_destroyed: bool = False
    between_tasks: bool = False
    may_have_a_task: bool = False  # It counts as between tasks, but is not seen to wait for a pool's next one.
    socket_ticks: int = 0
    asleep_s: float = 0


class Usage(Sample, frozen=True):
    """Running totals over a rank's process tree."""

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
    """One that a rank or a descendant of it has opened."""

    remote_port: int
    silent_s: float  # Since data last went either way.
    spoke_last: bool = False  # Or it is still connecting.
    of_child: bool = False
    close_on_exec: bool = False


class ProcessState(Sample, frozen=True):
    pid: int
    state: str  # running, sleeping, disk-sleep, stopped, traced, frozen or zombie.
    wait_channel: str = ""
    command: str = ""
    stack: Stack = ()


class Error(Sample, frozen=True):
    type: str
    message: str = ""
    stack: Stack = ()
    origin: Literal["own", "connection", "collective"] = "own"


class Collective(Sample, frozen=True):
    seq: Int64
    operation: str
    elements: Int64 = 0
    pending: bool = False
    blocking: bool = False  # The rank is still inside the call that issued it.
    site: Stack = ()
    output_elements: Int64 = 0
    dtype: str = ""
    started: bool | None = None  # On the GPU. Known only where torch times its collectives.
    in_backward: bool = False


class Transfer(Sample, frozen=True):
    """A send or a receive that may not have finished."""

    operation: str
    peer: Int64
    confirmed: bool = False  # The entry and the group's status agree that it is pending.
    started: bool | None = None


class Group(Sample, frozen=True):
    name: str
    members: tuple[Int64, ...] = ()  # Empty for the whole job.
    collectives: tuple[Collective, ...] = ()  # Oldest first.
    transfers: tuple[Transfer, ...] = ()
    description: str = ""  # Such as a device mesh's dimension.
    on_gpu: bool = False
    issued: Int64 | None = None  # NCCL's count of collectives, which is kept with the recorder off too.
    finished: Int64 = 0  # The highest number that is known to have finished.
    creating: bool = False  # The rank is still inside the call that creates it.
    timeout_s: float = 0  # Its own, if the script gave it one.


class Call:
    """The kinds of call that a hook sees its training thread in. They are text, so that a later hook may add more."""

    COMMUNICATION: Final = "communication"
    WAIT: Final = "wait"
    SYNCHRONIZE: Final = "synchronize"
    BACKWARD: Final = "backward"
    OTHER: Final = ""
    WAITING: Final = (COMMUNICATION, WAIT, SYNCHRONIZE)


class Snapshot(Sample, frozen=True):
    """The hook's answer on what its trainer is doing."""

    stack: Stack = ()
    communicating: bool = False
    groups: tuple[Group, ...] | None = None
    in_flight: Error | None = None
    marks: tuple[tuple[Int64, Int64, Int64], ...] = ()  # Beats, step, and collectives issued by then.
    call: str = Call.OTHER
    groups_created: Int64 = 0  # With those of which it is no member.


class Abort(Sample, frozen=True):
    reason: str
    restart: bool = True


class Exit(Sample, frozen=True):
    status: int | None  # Negative for a signal. None where neither the kernel nor the hook told.
    orderly: bool = False  # The interpreter had begun to shut down.
    out_of_memory: bool = False
    waited_s: float = 0  # How long it had been stuck in communication.
    timeout_s: float = 600  # The shortest that its process groups allow a collective.


class Counters(Sample, frozen=True):
    """Flight Recorder's, over all of a rank's groups. They cannot be compared between ranks."""

    enqueued: int
    completed: int
    pending: bool
    changed_s: float  # Since they last changed.
    age_s: float  # Since the hook last read them.


class RankReport(Sample, frozen=True):
    rank: int
    node: str = ""
    pid: int = 0
    step: int | None = None
    beats: int = 0
    quiet_s: float = 0  # Since it last made progress.
    beat_age_s: float = 0
    synced_age_s: float = field(
        name="stride_age_s", default=0
    )  # Since it last moved further than it could have without its peers.
    earlier_beat_age_s: float = math.inf  # Since the beat before its last.
    mute: bool = False  # It has never beaten, and its collectives are not visible.
    step_s: float = 0  # What a step has lately taken.
    work_age_s: float = math.inf  # Since it last did sustained work.
    activity_age_s: float = math.inf  # Since it last did even a little.
    traffic_age_s: float = math.inf  # Since its sockets last carried a real flow, or its GPU's memory was used.
    behind_s: float = 0  # How long the others have run on while it was idle.
    ticks: int = 0
    waiting_ticks: int = 0
    responsive: bool = True
    waiting: bool = False
    debugger: bool = False
    phase: Phase | None = None
    done: bool = False
    shutting_down: bool = False
    process: ProcessState | None = None
    workers: tuple[ProcessState, ...] = ()
    snapshot: Snapshot | None = None
    error: Error | None = None
    abort: Abort | None = None
    exit: Exit | None = None
    alive: bool = True
    carried: bool = False  # It comes from an earlier attempt or another launch, and has not trained in this one.
    automatic: bool = False  # Its beats are inferred, from optimizer steps or collectives.
    counters: Counters | None = None
    gpu: GpuUse | None = None
    variables: tuple[tuple[str, str], ...] = ()  # CUDA's and NCCL's, beside an exception.
    still_s: float | None = None  # Since its training thread last ran Python. An older hook does not say.
    gpu_spins: bool = False  # Its GPU is fully busy and touches no memory, as in a collective that waits.
    beats_are_collectives: bool = False  # It has shown no training step, and may be a server.
    outside_age_s: float = math.inf  # Since it last waited for a reply from outside the job, or for I/O in the kernel.
    unattended: bool = False  # Its debugger has neither a terminal nor a client.
    groups_destroyed: bool = False  # With no exception in flight, and it has not beaten since.
    between_tasks: bool = False  # It is a pool's worker with nothing to train.
    pool_idle_s: float = 0  # If it may have a task after all: for how long the rest of its pool has been idle.
    is_parent: bool = False  # Of a live rank of another job.
    thread_error: Error | None = None  # What ended the thread that last beat.

    @property
    def idle_s(self) -> float:
        return min(self.quiet_s, self.work_age_s)

    @property
    def finished(self) -> bool:
        return self.done or self.shutting_down

    @property
    def may_idle(self) -> bool:
        return self.between_tasks or self.is_parent

    @property
    def has_waited_outside(self) -> bool:
        """Since its last progress."""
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
    def in_flight(self) -> Error | None:
        """An exception of the rank's own that it is still handling."""
        error = self.snapshot.in_flight if self.snapshot is not None else None
        return error if error is not None and error.origin == "own" else None
