"""The sidecar's part in `--restarts`: agreeing with the other nodes what follows a verdict. It does no I/O itself."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Protocol

from watchdog.core.failures import NextStep
from watchdog.core.retries import node_state
from watchdog.core.retries.decision import is_decided_by_verdict
from watchdog.core.retries.node_state import NodeState
from watchdog.core.retries.votes import Vote
from watchdog.core.startup.launch import Launch
from watchdog.core.verdicts import SETTLE_S
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.restarts.voting import Leader, Voter, Voting, leader_of
from watchdog.sidecar.command_verdicts import CommandVerdicts

_POLL_S = 0.02
_TRAINING_POLL_S = 0.5  # While the command runs with no verdict. The job may train for weeks.


class Command(Protocol):
    """One run of the command, as `ChildCommand` offers it."""

    status: int | None
    ended: "asyncio.Future[None]"
    is_orphaned: bool

    @property
    def was_signalled_lately(self) -> bool: ...

    async def clear(self, ending: Ending | None, grace_s: float) -> NextStep | None:
        """Remove all that is left of the run. Return the step that ends the job, if something could not be removed."""


class Restarter:
    """Decides with the other nodes what follows one run of the command."""

    def __init__(
        self,
        voting: Voting,
        verdicts: CommandVerdicts,
        command: Command,
        launch: Launch,
        launch_leader: Callable[[], Leader | None],
        last_leader: Leader | None,
        node_without_restarts: Callable[[], str] = str,
    ) -> None:
        """`last_leader` decided on the restart that began this run. The two functions ask the launchers' check-in."""
        self._voting, self._verdicts, self._command, self._launch = voting, verdicts, command, launch
        self._launch_leader, self._node_without_restarts = launch_leader, node_without_restarts
        self._host = verdicts.host
        self.leader = last_leader
        self._needs_fallback = False  # The job's own mesh did not show all of its nodes at once.
        self._is_clear = False
        self._obstacle: NextStep | None = None

    async def run(self, watch: Awaitable[None]) -> NextStep | None:
        """Return the next step, or None if no verdict applies. `watch` ends when the node could exit."""
        watching, decision = asyncio.ensure_future(watch), None
        while self._host.restarts.allowed and decision is None and await self._wait_for_a_verdict(watching):
            decision = await self._vote(watching)
        if node_state.may_restart(self._state(), decision):
            watching.cancel()
            return decision
        await asyncio.gather(watching, self._voting.tell_the_rest())
        return node_state.last_step(self._state(), decision)

    def _state(self, has_gone_on: bool = False) -> NodeState:
        verdicts, command = self._verdicts, self._command
        ending, incident = verdicts.ending, verdicts.incident
        return NodeState(
            self._host.node,
            verdicts.proposal(),
            is_decided_by_verdict=incident is not None and is_decided_by_verdict(incident),
            has_gone_on=has_gone_on,
            was_signalled=command.was_signalled_lately,
            is_orphaned=command.is_orphaned,
            is_past_time_limit=clock() >= self._host.time_limit_at,
            departed=tuple(ending.facts.departed()) if ending and not self._launch.is_elastic else (),
            without_restarts=self._node_without_restarts() if not (ending and ending.facts.has_all_ranks) else "",
            obstacle=self._obstacle,
            is_clear=self._is_clear,
        )

    async def _wait_for_a_verdict(self, watching: "asyncio.Future[None]") -> bool:
        """Return True once there is a verdict to vote on, or False if the command ends without one."""
        while self._command.status is None and not (watching.done() or self._needs_a_vote()):
            await asyncio.wait([self._command.ended], timeout=_TRAINING_POLL_S)
        await until(lambda: watching.done() or self._needs_a_vote(), math.inf)
        return self._needs_a_vote()

    def _needs_a_vote(self) -> bool:
        self._verdicts.update()
        ending, incident = self._verdicts.ending, self._verdicts.incident
        allows_restarts = ending is None or all(member.restarts for member in ending.facts.members)
        return incident is not None and allows_restarts and not is_decided_by_verdict(incident)

    async def _vote(self, watching: "asyncio.Future[None]") -> NextStep | None:
        """Vote until there is a decision, or until the command has gone on by itself."""
        verdicts, host = self._verdicts, self._host
        ending, began = verdicts.ending, clock()

        def vote() -> Vote:
            nonlocal ending
            verdicts.update()
            ending = verdicts.ending or ending
            has_gone_on = verdicts.incident is None and (watching.done() or verdicts.has_trained_since(began))
            launcher_restarts = ending is not None and ending.facts.launcher_has_restarts
            if voter.is_awaited and launcher_restarts and not (has_gone_on or self._launch.is_elastic):
                verdicts.give_up_launcher_restart()  # Another node's launcher has exited, so this one's waits in vain.
            host.awaits_restart = verdicts.ending.attempt if verdicts.ending else None
            return node_state.vote(self._state(has_gone_on))

        def leaders() -> list[Leader]:
            of_job = leader_of(ending.facts) if ending is not None else None
            self._needs_fallback |= of_job is None
            fallback = self._fallback_leader() if self._needs_fallback else None
            return [leader for leader in (of_job, None if fallback == of_job else fallback) if leader is not None]

        voter = Voter(host.restarts.used + 1, vote, leaders, verdicts.limits.node_lost)
        self._is_clear, self._obstacle, host.keeps_ended_jobs = False, None, True
        clearing = spawn(self._clear())
        try:
            decision = await self._voting.agree(voter)
        finally:
            host.keeps_ended_jobs, host.awaits_restart = False, None
            clearing.cancel()
        self.leader = voter.agreed_with or self.leader
        return decision

    def _fallback_leader(self) -> Leader | None:
        """Return the leader for a failure that came before every rank had registered."""
        return self.leader if self.leader is not None and self.leader.size > 1 else self._launch_leader()

    async def _clear(self) -> None:
        """Wait until nothing of the attempt is left, and then for any delay."""
        verdicts = self._verdicts
        await until(self._has_ended, math.inf, _POLL_S)
        self._obstacle = await self._command.clear(verdicts.ending, verdicts.limits.grace)
        if self._obstacle is None and (step := verdicts.proposal()) is not None:
            await asyncio.sleep(step.delay_s)
        self._is_clear = self._obstacle is None

    def _has_ended(self) -> bool:
        """Return whether the command has exited, the kill is over, and no better verdict is likely to come."""
        if self._command.status is None:
            return False
        if (ending := self._verdicts.ending) is None:
            return self._verdicts.on_launcher is not None
        if ending.killing or ending.is_gathering:
            return False
        may_be_a_gpu = ending.facts.uses_gpus and node_state.may_hide_a_gpu_fault(ending.finding)
        return not may_be_a_gpu or clock() - ending.began >= SETTLE_S
