"""The ground truth: launches of a synchronous training job, which step only while every process can."""

import signal
from dataclasses import dataclass, field

from watchdog.core.limits import Limits
from watchdog.core.samples import Abort, Error, Heartbeat, Phase, ProcessState


@dataclass(frozen=True)
class JobSpec:
    """What all launches of one job share."""

    label: str
    host: str
    world_size: int
    limits: Limits
    seeds: tuple


@dataclass(eq=False)
class Process:
    """A rank, or a relative of one. Its methods are those of a real process that the daemon's kill uses."""

    launch: "Launch"
    slot: int  # Its rank number.
    machine: object
    started_at: float
    ancestors: tuple = ()
    command: str = "python train.py"
    is_bystander: bool = False
    has_own_hook: bool = False  # It has inherited its parent's rank, and beats by itself.
    registered: bool = False
    hung: bool = False
    working: bool = False
    stopped: bool = False
    debugger: bool = False
    ignores_sigterm: bool = False
    children: list = field(default_factory=list)
    phase: Phase | None = None
    phase_changes: int = 0
    pauses: int = 0  # How many times it has ended a gap by entering the collective that the others wait in.
    error: Error | None = None
    abort: Abort | None = None
    hook_status: int | None = None  # The exit status that its hook recorded, which may be stale.
    status: int | None = None
    closed_at: float | None = None  # When its peers saw its connections close.
    ended_by: tuple | None = None  # A daemon, and the attempt that it had condemned.
    trainer: object = None  # Its `savers.Trainer`, if it calls `should_save()`.
    hook: object = None  # Its `readings.Hook`, if it takes readings.
    end_on: tuple = ()

    @property
    def holds_up(self):
        paused = self.working or self.phase or self.debugger or self.hung or self.stopped
        return paused or self.error or self.status is not None or self.machine.frozen

    def heartbeat(self, ticks):
        if self.trainer is not None:
            return self.trainer.heartbeat(ticks)
        launch, now = self.launch, self.launch.timeline.now
        waits = not self.holds_up and now - launch.stepped_at > launch.step_s
        return Heartbeat(
            int((now - self.started_at) * 5) if self.has_own_hook and launch.steps else launch.steps,
            launch.steps,
            ticks=ticks,
            collective_changes=self.pauses,
            waiting=waits and launch.steps > 0,
            phase_changes=self.phase_changes,
            phase=self.phase,
            debugger=self.debugger,
            exit_status=self.hook_status,
        )

    def end(self, status):
        if self.status is None:
            self.status = status
            self.closed_at = None if self.machine.frozen else self.launch.timeline.now
            for child in self.children:
                if child.has_own_hook:
                    child.end(0)
            if self.registered:
                self.machine.notice(self)
            self.launch.on_exit(self)

    def is_alive(self):
        self.machine.daemon.read_proc()
        return self.status is None

    def belongs_to(self, uid):
        return True

    def arguments(self):
        return self.command.split()

    def state(self):
        return ProcessState(4000 + self.slot, "stopped" if self.stopped else "sleeping", "futex_wait", "python")

    def send_signal(self, number):
        if self.status is None:
            self.launch.world.signalled(self)
            if number == signal.SIGKILL or (number == signal.SIGTERM and not self.ignores_sigterm):
                self.end(-number)


class Launch:
    """One set of processes, as a launcher starts them."""

    sync_every = 1  # Steps from one collective to the next.

    def __init__(
        self, world, spec, machines, step_s, stagger_s=0.0, import_s=0.0, workers=0, helpers=False, late_s=None
    ):
        """`late_s` gives, by machine, how much later than the others its ranks start."""
        self.spec, self.machines, self.step_s = spec, machines, step_s
        self.world, self.broken, self.workers, self.helpers = world, False, workers, helpers
        self.uses_tcp = True  # The ranks have TCP connections, between the addresses that the daemons use.
        self.steps, self.stepped_at = 0, 0.0
        self.processes, self.launchers = [], []
        self.timeline, rng = world.timeline, world.rng
        per_node, late_s = spec.world_size // len(machines), late_s or {}
        for index, machine in enumerate(machines):
            slots = range(index * per_node, (index + 1) * per_node)
            starts_s = late_s.get(machine, 0) + rng.uniform(0, stagger_s)
            self.timeline.after(starts_s, self._start, machine, slots, rng.uniform(0, import_s))
        self.timeline.after(max(late_s.values(), default=0) + stagger_s + import_s + step_s, self._step)

    def _start(self, machine, slots, import_s):
        def start(slot, parent, **fields):
            ancestors = (parent, *parent.ancestors) if parent else ()
            process = Process(self, slot, machine, self.timeline.now, ancestors, **fields)
            if parent:
                parent.children.append(process)
            return process

        sweep = start(slots[0], None, command="python sweep.py torchrun", is_bystander=True)
        self.launchers.append(launcher := start(slots[0], sweep, command="python -m torch.distributed.run train.py"))
        shell = start(slots[0], launcher, command="sh -c torchrun", is_bystander=True)
        for slot in slots:
            self.processes.append(process := start(slot, shell))
            workers = [start(slot, process, has_own_hook=self.helpers and not index) for index in range(self.workers)]
            for hooked in [process, *(worker for worker in workers if worker.has_own_hook)]:
                machine.processes.append(hooked)
                self.timeline.after(import_s + 0.1 * hooked.has_own_hook, self._register, hooked)

    def _register(self, process):
        process.registered = True
        process.machine.notice(process)

    def _step(self):
        if not self.broken:
            if not any(process.holds_up for process in self.processes):
                self.steps, self.stepped_at = self.steps + 1, self.timeline.now
            self.timeline.after(self.step_s, self._step)

    def on_exit(self, process):
        """Called when one of the launch's processes has exited."""

    def on(self, machine):
        return [process for process in self.processes if process.machine is machine]

    def living(self):
        return [process for process in self.processes if process.status is None and not process.machine.frozen]
