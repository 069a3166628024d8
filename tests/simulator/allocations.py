"""A job under `meshdog run --restarts` on one set of machines, and the processes of each of its attempts."""

import signal
from dataclasses import dataclass
from types import SimpleNamespace

from simulator.savers import Savers
from simulator.sidecars import Supervisor
from simulator.training import JobSpec, Process
from watchdog.core.retries.history import RestartHistory
from watchdog.core.samples import Error
from watchdog.core.startup.launch import Launch

_BROKEN_CONNECTION = Error("RuntimeError", "Connection closed by peer", origin="collective")
_TORCHRUN_POLL_S = 0.1


@dataclass(eq=False)
class CommandProcess(Process):
    """A process of a node's command: torchrun, or a rank."""

    supervisor: Supervisor | None = None
    is_stuck: bool = False  # It is stuck in the kernel, so not even SIGKILL ends it.
    exit_s: float = 0  # From a signal until it has gone.

    @property
    def pid(self):
        return 4000 + self.slot

    @property
    def started(self):
        return self.started_at

    def is_alive(self):
        return self.status is None

    def send_signal(self, number):
        if self.status is None:
            self.launch.world.signalled(self)
            if number == signal.SIGKILL or (number == signal.SIGTERM and not self.ignores_sigterm):
                self.launch.timeline.after(self.exit_s, self.end, -number)

    def end(self, status):
        self.supervisor.when_awake(lambda: self._end(status)) if self.machine.frozen else self._end(status)

    def _end(self, status):
        if self.status is None and not self.is_stuck:
            super().end(status)

    def raise_error(self, error):
        if self.status is None and not self.machine.frozen:
            self.error = error
            self.machine.notice(self)
            self.launch.timeline.after(0.2, self.end, 1)


@dataclass
class Shape:
    """How a job is launched, and how long its parts take."""

    ranks_per_node: int = 1
    has_torchrun: bool = False  # Without it, each node's command is its one rank.
    sees_closed_connections: bool = False  # As with Gloo, a rank fails once another has gone.
    steps: int = 20
    step_s: float = 0.1
    import_s: float = 0.5  # The longest time from a rank's start until it registers.


class Attempt:
    """One run of the command, on those nodes that have started it. It trains only while every rank can."""

    sync_every, uses_tcp = 1, True

    def __init__(self, allocation):
        self.allocation, self.world, self.timeline = allocation, allocation.world, allocation.world.timeline
        self.spec, self.shape, self.step_s = allocation.spec, allocation.shape, allocation.shape.step_s
        self.processes, self.started_at = [], {}  # The ranks, and when each supervisor started its command.
        self.steps, self.stepped_at = 0, 0.0
        self.broken = False
        self.on_step = self.on_register = lambda *_: None
        self.timeline.after(self.step_s, self._step)

    def start(self, supervisor):
        """Start a node's command, and return its processes, the command's own first."""
        machine, now, size = supervisor.machine, self.timeline.now, self.shape.ranks_per_node
        self.started_at[supervisor], first = now, supervisor.launch.index * size
        options = {"launch": self, "machine": machine, "started_at": now, "supervisor": supervisor}
        parents = ()
        if self.shape.has_torchrun:
            parents = (CommandProcess(slot=first, command="python -m torch.distributed.run train.py", **options),)
        ranks = [CommandProcess(slot=slot, ancestors=parents, **options) for slot in range(first, first + size)]
        for parent in parents:
            parent.children += ranks
        self.processes += ranks
        import_s = self.world.rng.uniform(0, self.shape.import_s)
        for rank in ranks:
            self.timeline.after(import_s, supervisor.when_awake, lambda rank=rank: self._register(rank))
        return [*parents, *ranks]

    def _register(self, rank):
        if rank.status is None:
            rank.registered = True
            rank.machine.notice(rank)
            self.on_register(rank)

    def can_step(self):
        is_complete = len(self.processes) == self.spec.world_size and not self.allocation.is_split
        return is_complete and all(rank.registered and not rank.holds_up for rank in self.processes)

    def _step(self):
        if self.broken:
            return
        if self.can_step():
            self.steps, self.stepped_at = self.steps + 1, self.timeline.now
            self.on_step()
        if self.steps >= self.shape.steps and not self.broken:
            for rank in self.processes:
                rank.end(0)
        elif not self.allocation.is_over:
            self.timeline.after(self.step_s, self._step)

    def on_exit(self, process):
        was_broken, supervisor = self.broken, process.supervisor
        self.broken |= bool(process.status)
        if process is supervisor.processes[0]:
            supervisor.reap()
        elif process.ancestors:
            self.timeline.after(_TORCHRUN_POLL_S, supervisor.when_awake, lambda: self._poll(process.ancestors[0]))
        if process.status and self.steps and self.shape.sees_closed_connections and not self.allocation.is_split:
            self._break_connections(process, was_broken)

    def _break_connections(self, exited, was_broken):
        for rank in self.processes if not was_broken or exited.slot == 0 else ():
            if not rank.holds_up:
                self._raise_broken_connection(rank)

    def _raise_broken_connection(self, rank):
        self.timeline.after(self.world.rng.uniform(0, 0.05), rank.raise_error, _BROKEN_CONNECTION)

    def _poll(self, torchrun):
        """Exit once the ranks have. Like torchrun, end the rest if one has failed, but spare a protected save."""
        statuses = [rank.status for rank in torchrun.children]
        if None not in statuses:
            torchrun.end(int(any(statuses)))
        for rank in torchrun.children if any(statuses) else ():
            if not rank.ignores_sigterm and not rank.phase:
                self.timeline.after(rank.exit_s, rank.end, -signal.SIGTERM)

    def living(self):
        return [rank for rank in self.processes if rank.status is None]


class SavingAttempt(Savers, Attempt):
    """An attempt whose ranks call `should_save()`. Each trains by itself between two collectives."""

    def __init__(self, allocation, **options):
        super().__init__(allocation, **options)
        self.last_step, self._has_closed_connections = self.shape.steps, False

    def _step(self):
        if self.can_step() and not self.broken:
            self.start_training()
        elif not (self.broken or self.allocation.is_over):
            self.timeline.after(self.step_s, self._step)

    def record_step(self, step):
        if step > self.steps:
            self.steps, self.stepped_at = step, self.timeline.now
            self.on_step()

    def enter_collective(self, trainer):
        if self.allocation.is_split and not self.allocation.is_over:
            self.timeline.after(self.step_s, self.enter_collective, trainer)
        elif self._has_closed_connections:
            self._raise_broken_connection(trainer.process)
        else:
            super().enter_collective(trainer)

    def _break_connections(self, exited, was_broken):
        self._has_closed_connections, waiting, self._in_collective = True, self._in_collective, []
        for trainer in waiting:
            self._raise_broken_connection(trainer.process)

    def is_split(self, save):
        """Return whether ranks saved at different calls in a round, or one went on without saving.

        A rank that died or hung before the call has split nothing: the attempt is broken, and the save not confirmed.
        """
        call, others = min(save.calls.values()), (one for one in self.processes if one.slot not in save.calls)
        return max(save.calls.values()) > call or any(process.trainer.passed >= call for process in others)


class Allocation:
    """One start of the job by its scheduler. `hooks` creates each attempt, and is told of each new command."""

    def __init__(self, world, label, machines, shape, limits, restarts, verdicts=(), hooks=None):
        self.world, self.shape, self.machines = world, shape, machines
        self.spec = JobSpec(label, "master", len(machines) * shape.ranks_per_node, limits, (machines[0].address,))
        self.attempts, self.supervisors = [], []
        self.is_split = self.is_over = False  # `is_split`: a partition stops the ranks' own traffic.
        self._hooks = hooks or SimpleNamespace(new_attempt=Attempt, on_start=lambda *_: None)
        size, hosts = len(machines), (machines[0].address[0],)
        for index, machine in enumerate(machines):
            launch = Launch(label, label, hosts, size, size, index, has_launcher=shape.has_torchrun)
            history = RestartHistory(restarts[index], verdicts=list(verdicts))
            self.supervisors.append(Supervisor(world, machine, launch, limits, history, self._start))

    def _start(self, supervisor):
        if supervisor.runs == len(self.attempts):
            self.attempts.append(self._hooks.new_attempt(self))
        attempt = self.attempts[supervisor.runs]
        self._hooks.on_start(attempt, supervisor)
        return attempt.start(supervisor)

    def verdicts(self):
        """Return the verdicts that the sidecars have stored."""
        stored = (incident for supervisor in self.supervisors for incident in supervisor.sidecar.incidents.values())
        return [incident for incident in stored if not incident.is_warning]
