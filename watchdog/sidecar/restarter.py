"""The sidecar's part in `--restarts`: clearing this node after a verdict, and agreeing with the others what follows."""

import asyncio
import contextlib
import math
import os

from watchdog.core import fmt
from watchdog.core.failures import Next, NextStep
from watchdog.core.retries.decision import combine, exit_because, is_decided_by_verdict
from watchdog.core.retries.votes import Vote, VoteState
from watchdog.core.verdicts import SETTLE_S, Kind
from watchdog.daemon.actions import gpu_memory_check
from watchdog.daemon.base.tasks import clock, in_thread, spawn, until
from watchdog.daemon.main import Daemon
from watchdog.daemon.restarts.voting import Leader, Voter, Voting, leader_of
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.launcher_monitor import LauncherMonitor

_POLL_S = 0.02
_TRAINING_POLL_S = 0.2  # While there is no verdict. The job may train for weeks.
_GRACES_FOR_MEMORY = 3  # GPU memory is waited for this many times as long as a process is after SIGTERM.
_UNLINK_S = 5  # The file may be on a network file system that hangs.


class Restarter:
    """Decides with the other nodes what follows one run of the command, and makes sure that nothing of it is left."""

    def __init__(
        self, node: Daemon, voting: Voting, monitor: LauncherMonitor, command: ChildCommand, last_leader: Leader | None
    ) -> None:
        """`last_leader` decided on the restart that began this run."""
        self._node, self._voting, self._monitor, self._command = node, voting, monitor, command
        self._history = node.registry.host.restarts
        self.leader = last_leader
        self._needs_fallback = False  # The job's own mesh did not show all of its nodes at once.
        self._is_clear = False
        self._obstacle: NextStep | None = None

    async def run(self) -> NextStep | None:
        """Watch the command to its end, and return the next step, or None if no verdict applies to it."""
        watching = asyncio.ensure_future(self._monitor.run())
        decision = None
        while self._history.allowed and decision is None:
            await until(lambda: watching.done() or self._needs_a_vote(), math.inf, _TRAINING_POLL_S)
            if not self._needs_a_vote():
                break
            decision = await self._vote(watching)
        if decision is not None and decision.action == Next.RESTART and (leaving := self._why_leaving()):
            decision = leaving
        if decision is not None and decision.action == Next.RESTART:
            watching.cancel()
            return decision
        await asyncio.gather(watching, self._voting.tell_the_rest())
        if (own := self._monitor.proposal()) is None:
            return None
        if decision is None:
            return own if own.action != Next.RESTART else exit_because("it was ended too late for a restart")
        # A better verdict may have come since, and the others act on that too.
        return combine([decision, own]) if self._is_decided_by_verdict() else decision

    def _is_decided_by_verdict(self) -> bool:
        return (incident := self._monitor.incident) is not None and is_decided_by_verdict(incident)

    def _needs_a_vote(self) -> bool:
        self._monitor.update()
        ending = self._monitor.ending
        allows_restarts = ending is None or all(member.restarts for member in ending.facts.members)
        return self._monitor.outcome is not None and allows_restarts and not self._is_decided_by_verdict()

    async def _vote(self, watching: "asyncio.Future[None]") -> NextStep | None:
        """Vote until there is a decision, or until the command has gone on by itself."""
        monitor, limits = self._monitor, self._monitor.limits
        ending, began = monitor.ending, clock()
        launcher_restarts = ending is not None and ending.facts.launcher_has_restarts

        def vote() -> Vote:
            nonlocal ending
            monitor.update()
            ending = monitor.ending or ending
            if monitor.outcome is None and (watching.done() or monitor.has_trained_since(began)):
                return Vote(VoteState.TRAINING)
            if voter.is_awaited and launcher_restarts and not monitor.launch.is_elastic:
                monitor.give_up_launcher_restart()  # Another node's launcher has exited, so this one's waits in vain.
            if (leaving := self._why_leaving()) is not None:
                return Vote(VoteState.LEAVING, leaving)
            if self._is_clear and (step := monitor.proposal()) is not None:
                return Vote(VoteState.READY, step)
            return Vote(VoteState.ENDING)

        def leaders() -> list[Leader]:
            of_job = leader_of(ending.facts) if ending is not None else None
            self._needs_fallback |= of_job is None
            fallback = self._fallback_leader() if self._needs_fallback else None
            return [leader for leader in (of_job, None if fallback == of_job else fallback) if leader is not None]

        voter = Voter(self._history.used + 1, vote, leaders, limits.node_lost)
        clearing = spawn(self._clear())
        self._node.registry.host.keeps_ended_jobs = True
        try:
            decision = await self._voting.agree(voter)
        finally:
            self._node.registry.host.keeps_ended_jobs = False
            clearing.cancel()
        self.leader = voter.agreed_with or self.leader
        return decision

    def _fallback_leader(self) -> Leader | None:
        """Return the leader for a failure that came before every rank had registered."""
        return self.leader if self.leader is not None and self.leader.size > 1 else self._monitor.launch_leader()

    def _why_leaving(self) -> NextStep | None:
        """Return this node's next step if it cannot restart, whatever the others do."""
        monitor, node = self._monitor, self._node
        if (own := monitor.proposal()) is None:
            return None
        if self._command.was_signalled_lately:
            obstacle = exit_because(f"it was told to stop on {node.name}")
        elif self._command.is_orphaned:
            obstacle = exit_because(f"`meshdog run` was killed on {node.name}")
        elif self._is_decided_by_verdict():
            return own
        elif clock() >= node.registry.host.time_limit_at:
            obstacle = exit_because("its --time-limit has passed")
        elif self._obstacle is not None:
            obstacle = self._obstacle
        elif monitor.ending is not None and (gone := monitor.ending.facts.departed()) and not monitor.launch.is_elastic:
            obstacle = exit_because(f"meshdog has exited on {fmt.names(gone, 4)}")
        else:
            return None
        return combine([own, obstacle])

    async def _clear(self) -> None:
        """Wait until the attempt's processes, GPU memory and store file are gone, and then for any delay."""
        monitor, name = self._monitor, self._node.name
        await until(self._has_ended, math.inf, _POLL_S)
        if (survivor := await self._command.end(monitor.limits.grace)) is not None:
            self._obstacle = exit_because(f"pid {survivor.pid} on {name} outlived SIGKILL", [name], [name])
            return
        ranks = [rank for job in self._node.registry.jobs.values() for rank in job.ranks.values()]
        hardware, wait_s = self._node.registry.host.hardware, _GRACES_FOR_MEMORY * monitor.limits.grace
        if (gpu := await gpu_memory_check.wait_until_freed(ranks, hardware, wait_s)) is not None:
            self._obstacle = exit_because(f"{gpu.title} of {name} did not free the job's memory", [name])
            return
        for path in {rank.hook.identity.store_file for rank in ranks} - {""}:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                await asyncio.wait_for(in_thread(lambda path=path: os.unlink(path)), _UNLINK_S)  # type: ignore[misc]
        if (step := monitor.proposal()) is not None:
            await asyncio.sleep(step.delay_s)
        self._is_clear = True

    def _has_ended(self) -> bool:
        """Return whether the command has exited, the kill is over, and no better verdict is likely to come."""
        ending = self._monitor.ending
        if self._command.status is None or self._monitor.outcome is None:
            return False
        if ending is None:
            return True
        if ending.killing or ending.is_gathering:
            return False
        # A rank's error often arrives before the driver's report of the GPU fault that caused it.
        incident = ending.incident
        is_unexplained = incident.failure.may_be_hardware or incident.failure.may_pass
        may_be_a_gpu = incident.kind == Kind.CRASH and is_unexplained and ending.facts.uses_gpus
        return not may_be_a_gpu or clock() - ending.began >= SETTLE_S
