"""The sidecar's part in `--restarts`: agreeing with the other nodes what follows a verdict."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from watchdog.core.failures import NextStep
from watchdog.core.retries import node_state
from watchdog.core.retries.decision import is_decided_by_verdict
from watchdog.core.retries.node_state import NodeState
from watchdog.core.retries.votes import Vote
from watchdog.core.startup.launch import Launch
from watchdog.core.startup.launcher_table import CheckInReply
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
        last_leaders: Sequence[Leader],
        check_in_reply: Callable[[], CheckInReply],
    ) -> None:
        """`last_leaders` were asked about the restart that began this run, and the first of them allowed it.

        The two functions ask the launchers' check-in.
        """
        self._voting, self._verdicts, self._command, self._launch = voting, verdicts, command, launch
        self._launch_leader, self._check_in_reply = launch_leader, check_in_reply
        self._host = verdicts.host
        self.leaders = last_leaders
        self._needs_fallback = False  # The job's own mesh did not show all of its nodes at once.
        self._gone_on_after: Ending | None = None  # The latest verdict after which the job has trained again.
        self._is_clear = False
        self._killing_at = 0.0  # When the kill was last seen to be under way.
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
        # Until every rank has registered, only the launchers' check-in knows of all the nodes.
        reply = CheckInReply(0) if ending and ending.facts.has_all_ranks else self._check_in_reply()
        departed = {*(ending.facts.departed() if ending else ()), reply.departed} - {""}
        return NodeState(
            self._host.node,
            verdicts.proposal(),
            is_decided_by_verdict=incident is not None and is_decided_by_verdict(incident),
            has_gone_on=has_gone_on,
            was_signalled=command.was_signalled_lately,
            is_orphaned=command.is_orphaned,
            is_past_time_limit=clock() >= self._host.time_limit_at,
            departed=() if self._launch.is_elastic else tuple(sorted(departed)),
            without_restarts=reply.without_restarts,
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
        """Also vote if the launcher has restarted its ranks already, because another node's may have exited."""
        self._verdicts.update()
        ending, incident = self._verdicts.latest_ending, self._verdicts.incident
        if incident is None and ending is not None and ending is not self._gone_on_after:
            incident = ending.incident
        allows_restarts = ending is None or all(member.restarts for member in ending.facts.members)
        return incident is not None and allows_restarts and not is_decided_by_verdict(incident)

    async def _vote(self, watching: "asyncio.Future[None]") -> NextStep | None:
        """Vote until there is a decision, or until the command has gone on by itself."""
        verdicts, host = self._verdicts, self._host

        def give_up_launcher_restart() -> None:
            """End a command that would wait for the other nodes: to restart its ranks, or to start its first."""
            ending = verdicts.latest_ending
            waits = ending is not None and (ending.facts.launcher_has_restarts or not ending.attempt.assignments)
            if waits and not self._launch.is_elastic:
                verdicts.give_up_launcher_restart()

        def vote() -> Vote:
            verdicts.update()
            has_gone_on = verdicts.incident is None and (watching.done() or verdicts.has_trained_again())
            if has_gone_on:
                self._gone_on_after = verdicts.latest_ending
            if voter.is_awaited and not has_gone_on:
                give_up_launcher_restart()  # Another node's launcher has exited, so this one's waits in vain.
            host.awaits_restart = verdicts.ending.attempt if verdicts.ending else None
            return node_state.vote(self._state(has_gone_on))

        voter = Voter(host.restarts.used + 1, vote, self._leaders_to_ask, verdicts.limits.node_lost)
        self._is_clear, self._obstacle, host.keeps_ended_jobs = False, None, True
        clearing = spawn(self._clear())
        try:
            decision = await self._voting.agree(voter)
        finally:
            host.keeps_ended_jobs, host.awaits_restart = False, None
            clearing.cancel()
        if (agreed := voter.agreed_with) is not None:
            self.leaders = [agreed, *(one for one in voter.asked if one is not agreed and one.size == agreed.size)]
        if decision is not None and decision.silent_nodes:
            give_up_launcher_restart()
        return decision

    def _leaders_to_ask(self) -> list[Leader]:
        ending, has_trained = self._verdicts.latest_ending, self._verdicts.has_trained
        of_job = leader_of(ending.facts) if ending is not None else None
        self._needs_fallback |= of_job is None
        fallbacks = self._fallback_leaders() if self._needs_fallback or not has_trained else []
        if of_job is None:
            return fallbacks
        # Before training, some nodes may know only of a launcher's failure, and so only of the fallbacks.
        if not has_trained and fallbacks and fallbacks[0].size == of_job.size:
            return fallbacks if of_job in fallbacks else [*fallbacks, of_job]
        return [of_job, *(one for one in fallbacks if self._needs_fallback and one != of_job)]

    def _fallback_leaders(self) -> list[Leader]:
        """Return the leaders for a failure that came before every rank had registered."""
        if self.leaders and self.leaders[0].size > 1:
            return list(self.leaders)
        return list(filter(None, [self._launch_leader()]))

    async def _clear(self) -> None:
        """Wait until nothing of the attempt is left, and then for any delay."""
        verdicts = self._verdicts
        await until(lambda: self._has_ended() or self._find_stuck_rank(), math.inf, _POLL_S)
        if self._obstacle is not None:
            return
        self._obstacle = await self._command.clear(verdicts.ending, verdicts.limits.grace)
        if self._obstacle is None and (step := verdicts.proposal()) is not None:
            await asyncio.sleep(step.delay_s)
        self._is_clear = self._obstacle is None

    def _find_stuck_rank(self) -> bool:
        """Return whether a rank has outlived its kill, and if so make it the obstacle. The command may never exit."""
        if self._verdicts.on_ranks is None or self._verdicts.on_ranks[1].killing:
            self._killing_at = clock()
            return False
        job, ending = self._verdicts.on_ranks
        if clock() - max(self._killing_at, ending.began) < node_state.GRACES_TO_EXIT * job.limits.grace:
            return False
        for rank in job.ranks_of(ending.attempt):
            with contextlib.suppress(OSError):
                if rank.alive and rank.assignment.registered_at <= ending.began and rank.process.is_alive():
                    self._obstacle = node_state.outlived_sigkill(rank.process.pid, self._host.node)
        return self._obstacle is not None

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
