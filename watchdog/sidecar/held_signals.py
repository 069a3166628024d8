"""The sidecar's part in saving on a signal: telling the supervisor what to hold back, and asking for the save."""

import asyncio
import contextlib
import math
import signal
from collections.abc import Callable, Iterable
from functools import partial

from collectors.processes import Process, find
from watchdog.common.stderr import print_notice
from watchdog.core import fmt
from watchdog.core.saves import preemption
from watchdog.daemon.actions.kill import retry_on_os_error
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.main import Daemon
from watchdog.daemon.net.unix_messages import CliRequest
from watchdog.daemon.saves import local_ranks
from watchdog.sidecar import shutdown
from watchdog.sidecar.child_command import ChildCommand

_TOGETHER_S = 0.5  # A scheduler signals a job's processes one by one, so the supervisor may get its signal later.
_HANDLERS_RESET_S = 0.1  # For the hooks to reset their handlers before the signal arrives.
_SECOND_SIGNAL = "a second signal was passed straight on, without waiting for the save"
_NOT_SAVED = "--time-limit: the time is up, but the command goes on until its ranks call watchdog.should_save()"


class HeldSignals:
    """Holds SIGTERM and SIGUSR1 back from a command whose ranks call `should_save()`, and asks for a save instead."""

    def __init__(self, node: Daemon, send: Callable[..., None], command: ChildCommand) -> None:
        """`send` sends a message to the supervisor."""
        self._node, self._send, self._command = node, send, command
        self._told: list[int] = []
        self._received_at: dict[int, float] = {}
        self._dropped_by: set[Process | None] = set()  # The processes that got a SIGTERM of their own, and dropped it.
        self._is_released = self._is_time_up = False
        node.registry.host.holds_signals = True
        node.command_handlers["holds-signal"] = self._is_held
        node.on_tick = node.registry.host.on_can_save = self._tick

    @property
    def is_holding(self) -> bool:
        return signal.SIGTERM in self._received_at and not self._is_released

    def _jobs(self) -> list[JobController]:
        """Return the jobs that could save now."""
        jobs = (job for job in self._node.registry.jobs.values() if job.current.verdict is None or job.current.observed)
        return [
            job for job in jobs if any(local_ranks.may_still_save(rank) for rank, _ in local_ranks.saving_ranks(job))
        ]

    def _signals(self) -> list[int]:
        """Return the signals that are held back if they arrive now. SIGUSR1 must not kill a job after its last save."""
        jobs = self._node.registry.jobs.values()
        if self._is_released or any(ending.verdict.finding.is_stop for job in jobs for ending in job.endings.values()):
            return []  # After a stop the command is being ended, including any later stage that it has begun.
        saving = [cells for job in jobs for rank, cells in local_ranks.saving_ranks(job) if rank.alive]
        held: list[int] = [signal.SIGUSR1] if saving and not any(cells.needs_sigusr1 for cells in saving) else []
        return [*held, signal.SIGTERM] if self._jobs() else held

    @property
    def _timeout_s(self) -> float:
        return max((job.limits.save for job in self._jobs()), default=self._node.limits.save)

    def _tick(self) -> None:
        if (signals := self._signals()) != self._told:
            self._told = signals
            self._send(hold=signals, for_s=self._timeout_s)
        if not self._is_time_up and clock() >= self._node.registry.host.time_limit_at:
            self._is_time_up = True
            if not any(job.saves.is_used for job in self._node.registry.jobs.values()):
                print_notice(_NOT_SAVED)

    async def _is_held(self, question: CliRequest, pid: int) -> bool:
        """Answer a process of the command that has got a signal: is it one that the supervisor holds back?"""
        number, since = question.signal, clock() - self._timeout_s

        def was_received() -> bool:
            return self._received_at.get(number, -math.inf) > since

        await until(lambda: number not in self._signals() or was_received(), _TOGETHER_S)
        is_held = number in self._signals() and was_received()
        if is_held and number == signal.SIGTERM:
            # A rank that exits sends SIGTERM to its loader workers, and then waits for them.
            if any(local_ranks.is_exiting(rank) for job in self._jobs() for rank in job.ranks_of(job.current)):
                return False
            with contextlib.suppress(OSError):
                self._dropped_by.add(find(pid))
        return is_held

    def receive(self, number: int) -> None:
        """Act on a signal that the supervisor is holding back."""
        self._received_at[number], jobs = clock(), self._jobs()
        if number == signal.SIGTERM:
            spawn(self._save_and_stop(jobs))
        elif not jobs:
            print_notice("SIGUSR1: there is nothing to save, because training has ended")
        else:
            for job in jobs:
                job.saves.requests.add("signal", False)

    def pass_on(self, number: int, also: Iterable[Process | None] = ()) -> None:
        """Signal these processes, and the ranks if their launcher has exited. The supervisor signals the command."""
        orphans = shutdown.live_ranks(self._node) if self._command.status is not None else []
        for process in filter(None, {*also, *(rank.process for rank in orphans)} - {self._command.process}):
            spawn(retry_on_os_error(partial(process.send_signal, number)))

    async def _save_and_stop(self, jobs: list[JobController]) -> None:
        node = self._node
        node.registry.mark_cancelled()
        requests = {job: job.saves.requests.add("signal", True) for job in jobs}
        for job in jobs:
            job.saves.store_without_verdict(preemption.unconfirmed(node.name))
            limit = fmt.duration(job.limits.save)
            job.saves.print(f"SIGTERM: saving before it stops, for up to {limit}. A second SIGTERM ends it at once")
        await until(lambda: all(request.result for request in requests.values()), math.inf)
        results = {job: request.result for job, request in requests.items() if request.result}
        for job, result in results.items():
            if result.problem and requests[job].attempt is job.current and not self._is_released:
                job.saves.store_without_verdict(preemption.unconfirmed(node.name, result.problem))
        if results and all(result.stopped for result in results.values()):
            await until(lambda: not self._jobs() and not shutdown.live_ranks(node), node.limits.grace)
        if not results or not all(job.current.verdict and job.current.verdict.finding.is_stop for job in jobs):
            await self._release()

    async def give_up(self) -> None:
        """Stop waiting for the save, because another signal has arrived."""
        for job in self._node.registry.jobs.values():
            if job.saves.has_stored:
                job.saves.store_without_verdict(preemption.unconfirmed(self._node.name, _SECOND_SIGNAL))
        await self._release()

    async def _release(self) -> None:
        """Have the SIGTERM passed on, and hold no more signals back."""
        if not self._is_released:
            self._is_released = True
            for rank in shutdown.live_ranks(self._node):
                rank.hook.send(type="release_signals")
            await asyncio.sleep(_HANDLERS_RESET_S)
            self._send(release=True)
            self.pass_on(signal.SIGTERM, self._dropped_by)
