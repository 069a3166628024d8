"""One job on this node: it keeps the ranks' timers, gossips, and starts endings."""

from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.wire import (
    Address,
    FetchMembers,
    Gossip,
    Member,
)
from watchdog.core.progress.node_status import summarise_ranks
from watchdog.core.rules import local
from watchdog.core.rules.deaths import needs_the_others, own_or_inflicted
from watchdog.core.startup.rank_conflicts import RankConflicts
from watchdog.core.verdicts import SETTLE_S, Finding, Kind
from watchdog.core.view import View
from watchdog.daemon.actions import nccl_report, stack_dump
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.actions.job_warnings import JobWarnings
from watchdog.daemon.base.tasks import clock, may_fail, spawn
from watchdog.daemon.control.judge_loop import JudgeLoop
from watchdog.daemon.incidents.recorder import Recorder
from watchdog.daemon.job.job import Job
from watchdog.daemon.job.job_key import JobKey
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.ranks.rank import Host, Rank

_LINGER_S, _CONDEMNED_LINGER_S = 10, 120  # Long enough to tell a slow starter on another node.
_LATE_S, _OWN_STALL_S = 0.25, 0.5
_BEATS_AT_FIRST_SIGHT = 2  # A rank registers at its first beat, so one with more has run without this daemon.
_COMPARE_TIMEOUT_S = 3


class JobController(Job):
    """Drives one job on this node: it samples the ranks, gossips, runs the judge and starts an ending for a verdict."""

    def __init__(
        self, key: JobKey, name: str, gossip: JobGossip, host: Host, mesh: MeshTransport, recorder: Recorder
    ) -> None:
        super().__init__(key, name, gossip, host, mesh, recorder)
        self.warnings = JobWarnings(self)
        self.judge_loop = JudgeLoop(self, self.warnings, self.update, self.condemn)
        self.endings: dict[LocalAttempt, Ending] = {}
        self.host_names: set[str] = set()
        self.slack_s = 0.0  # How much later than usual the next tick is planned.
        self._attempt = self.current
        self._beats_seen = 0
        self._sampled_at = self._alive_at = self._had_ranks_at = clock()

    def assign(self, rank: Rank) -> bool:
        now = self.update()  # Deaths that came before it must be known first.
        rank.assignment.not_seen_to_step = rank.timers.heartbeat.beats > _BEATS_AT_FIRST_SIGHT
        before = self.current
        attempt = self.state.assign(rank.assignment, now)
        if attempt is None:
            self.duplicates.add(rank)
            return False
        self.duplicates.discard(rank)
        if attempt is not before and len(attempt.assignments) == 1:
            self._end_pause()
        self.ranks[rank.assignment] = rank
        self.update_settings()
        self.gossip.greet(clock())
        if attempt in self.endings:
            self.endings[attempt].add(rank)
        return True

    def _end_pause(self) -> None:
        """A pause is for the processes that it was given for, not for the next run."""
        if clock() < self.state.paused_until:
            self.gossip.give(PAUSE, 0, clock())

    def withdraw(self, rank: Rank) -> None:
        self.state.attempts.withdraw(rank.assignment)
        self.ranks.pop(rank.assignment, None)

    @property
    def is_ending(self) -> bool:
        return any(ending.killing for ending in self.endings.values())

    def is_over(self, now: float) -> bool:
        linger_s = _CONDEMNED_LINGER_S if self.current.verdict else _LINGER_S
        # Between attempts a node has no ranks, and staying saves it joining the mesh again.
        rankless_s = _CONDEMNED_LINGER_S if len(self.state.attempts.history) > 1 else 0
        deserted = not self.ranks and now - self._had_ranks_at >= rankless_s
        return (deserted or now - self._alive_at > linger_s) and not any(each.busy for each in self.endings.values())

    def leave(self) -> None:
        self.warnings.adopt(())
        self.gossip.leave(clock())
        self.send_gossip()

    def tick(self) -> None:
        now = self._sample()
        self.gossip.tick(now)
        if self.host.hardware.fault_log.entries:
            self._check_gpus(now)
        self.react()
        if self.current.verdict is None and now - self._alive_at <= SETTLE_S:
            self.judge_loop.consider(now)

    def update(self) -> float:
        """Sample the ranks, react to any exit that this finds, and return the time of the sample."""
        now = self._sample()
        self.react()
        return now

    def _sample(self) -> float:
        now, state = clock(), self.state
        lost_s, self._sampled_at = now - self._sampled_at, now
        ranks = list(self.ranks.values())
        if lost_s > _LATE_S + self.slack_s:
            self._wake(ranks, lost_s, now)
        for rank in ranks:
            if now < state.paused_until:
                rank.timers.resume(now)
            rank.sample(now)
        state.beats += any(rank.hook.has_beaten for rank in ranks)
        for rank in ranks:
            if rank.hook.has_beaten and rank.timers.has_stepped:
                state.attempts.beaten(rank.assignment, now)
            elif state.beats != self._beats_seen and not rank.hook.has_beaten:
                rank.timers.others_beat(now)
            rank.hook.has_beaten = False
        self._beats_seen = state.beats
        state.trained = any(rank.timers.heartbeat.beats for rank in self.ranks_of(self.current))
        living = [rank.timers for rank in ranks if rank.alive]
        state.status = summarise_ranks(living, self.limits, now, self.current.advanced)
        if living or state.others_alive:
            self._alive_at = now
        if ranks:
            self._had_ranks_at = now
        return now

    def _wake(self, ranks: list[Rank], lost_s: float, now: float) -> None:
        self.state.attempts.stood_still(now - lost_s, now)
        if lost_s > _OWN_STALL_S + self.slack_s:
            self.judge_loop.own_stalls += 1
            for rank in ranks:
                rank.timers.skip(lost_s, now)
        self.catch_up()

    def catch_up(self) -> None:
        for rank in list(self.ranks.values()):
            rank.catch_up()
        self.react()

    def receive(self, message: Gossip, address: Address) -> None:
        """Raises Refused for a replay."""
        if clock() - self._sampled_at > _LATE_S + self.slack_s:
            self.update()
        try:
            self.gossip.receive(message, address, clock())
        finally:
            self.react()
        if (source := self.gossip.compare_with) is not None:
            self.gossip.compare_with = None
            spawn(self._compare(source))

    async def _compare(self, source: Member) -> None:
        request = FetchMembers(source.id, self.state.member_id, "", tuple(self.state.members.buckets))
        cards = await self.mesh.call(source.address, request, tuple[Member, ...], _COMPARE_TIMEOUT_S)
        self.gossip.compared(source, cards or (), clock())

    def react(self, view: View | None = None) -> None:
        """Act on whatever has just changed."""
        now = clock()
        if failed := [rank for rank in self.ranks.values() if rank.has_failed or not rank.alive]:
            with may_fail("read a rank that has failed"):  # A verdict from another node must still be obeyed.
                self._handle_failures(failed, now)
        self.send_gossip()
        while self.state.new_verdicts:  # One at a time, so that an error loses no other verdict.
            attempt = self.state.new_verdicts.pop(0)
            if attempt in self.endings:
                self.endings[attempt].revise()
            else:
                self.endings[attempt] = Ending(self, attempt, view)
                self.warnings.adopt(())
        self._rearm(now)
        if self.current is not self._attempt:
            self._attempt = self.current
            self.claims = RankConflicts()
            self.judge_loop.begin_attempt()
            self.warnings.adopt(())

    def _handle_failures(self, failed: list[Rank], now: float) -> None:
        attempts, paused = self.state.attempts, now < self.state.paused_until
        for rank in failed:
            if (origin := rank.assignment.origin) is not None:
                rank.assignment.origin = None
                attempts.send_back(rank.assignment)
                if not rank.disturbed and not paused and (finding := own_or_inflicted(rank.report(now))):
                    self.gossip.issue(finding, origin, now)
            if rank.assignment.alive and not rank.alive:
                attempts.exited(rank.assignment, now)
        current = attempts.current
        if current.verdict is None:
            ours = [
                r.report(now)
                for r in failed
                if current.assignments.get(r.assignment.rank) is r.assignment and not r.disturbed
            ]
            if (cause := local.failure_verdict(ours, paused)) is not None:
                self.gossip.issue(cause, current, now)
            else:
                self.judge_loop.note_victims({report.rank for report in ours if needs_the_others(report)}, now)

    def _check_gpus(self, now: float) -> None:
        """Issue a verdict for a GPU fault, against the current attempt or one whose verdict has not settled."""
        unsettled = [attempt for attempt, ending in self.endings.items() if now - ending.began < SETTLE_S]
        for attempt in dict.fromkeys([*unsettled, self.current]):
            verdict = attempt.verdict.finding if attempt.verdict else None
            if not local.may_blame_a_gpu(verdict, attempt not in unsettled, now < self.state.paused_until):
                continue
            ranks = self.ranks_of(attempt)
            uses_fabric = len({uuid for rank in ranks for uuid in rank.gpus.used}) > 1
            for rank in ranks:
                rank.gpus.uses_fabric = uses_fabric
            if fault := local.gpu_verdict((rank.report(now) for rank in ranks if rank.gpus.uuids), verdict):
                self.gossip.issue(fault, attempt, now)

    def _rearm(self, now: float) -> None:
        """Begin a new attempt if an observed job trains again, so that its next failure is a new incident."""
        ending = self.endings.get(self.current)
        if ending is not None and ending.observed and now - ending.began > SETTLE_S:
            ranks = (rank for rank in self.ranks_of(self.current) if rank.alive and rank.timers.beat_at > ending.began)
            if local.has_recovered(ending.verdict.finding, [rank.assignment.rank for rank in ranks]):
                self.state.attempts.rearm()

    def judge_again(self) -> None:
        """Begin a new attempt with the same ranks and timers, since the job is no longer only observed."""
        self.state.attempts.rearm()
        for assignment in self.current.assignments.values():
            assignment.origin = None

    def condemn(self, finding: Finding, attempt: LocalAttempt, view: View | None = None) -> None:
        wants_stacks = attempt is self.current and stack_dump.is_wanted(finding, view)
        stay = wants_stacks or nccl_report.is_wanted(finding, view, self.ranks_of(attempt))
        self.gossip.issue(finding, attempt, clock(), stay)
        if finding.kind is Kind.MANUAL:
            self._end_pause()
        self.react(view)

    def release(self) -> list[Rank]:
        """Forget the dead of attempts that are past."""
        needed = {self.current, *(attempt for attempt, ending in self.endings.items() if ending.busy)}
        self.endings = {r: e for r, e in self.endings.items() if r in needed or r in self.state.attempts.history}
        kept = {assignment for attempt in needed for assignment in attempt.assignments.values()}
        return [self.ranks.pop(h) for h, rank in list(self.ranks.items()) if h not in kept and not rank.alive]
