"""One job on this node: it keeps the ranks' timers, gossips, and starts endings."""

from msgspec.structs import replace

from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import (
    Address,
    AnnounceWarnings,
    DescribeNode,
    Echo,
    FetchEvidence,
    FetchMembers,
    Gossip,
    Handoff,
    Member,
    Purpose,
    Request,
    RollCall,
    TryTargets,
)
from watchdog.core.progress.node_status import summarise_ranks
from watchdog.core.rules.deaths import first_cause, is_victim, needs_the_others, own_or_inflicted
from watchdog.core.rules.hardware import gpu_fault
from watchdog.core.startup.rank_conflicts import RankConflicts
from watchdog.core.verdicts import SETTLE_S, Cause, Finding, Kind
from watchdog.core.view import View
from watchdog.daemon.actions import nccl_report, stack_dump
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.actions.job_warnings import JobWarnings
from watchdog.daemon.base.tasks import clock, may_fail, spawn, until
from watchdog.daemon.control.judge_loop import JudgeLoop
from watchdog.daemon.job import handoff, roll_call, silent_nodes, startup_checks
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks.rank import Rank

_LINGER_S, _CONDEMNED_LINGER_S = 10, 120  # Long enough to tell a slow starter on another node.
_LATE_S, _OWN_STALL_S = 0.25, 0.5
_BEATS_AT_FIRST_SIGHT = 2  # A rank registers at its first beat, so one with more has run without this daemon.
_COMPARE_TIMEOUT_S = 3
_RECOVERABLE = (Kind.HANG, Kind.DESYNC, Kind.STARTUP, Kind.TEARDOWN, Kind.NODE_LOST)


class JobController:
    def __init__(self, context: Job) -> None:
        self.context, self.gossip = context, context.gossip
        self.warnings = JobWarnings(context)
        self.judge_loop = JudgeLoop(context, self.warnings, self._sample, self.condemn)
        self.endings: dict[LocalAttempt, Ending] = {}
        self.host_names: set[str] = set()
        self.slack_s = 0.0  # How much later than usual the next tick is planned.
        self._round = context.current
        self._beats_seen = 0
        self._sampled_at = self._alive_at = self._had_ranks_at = clock()

    def assign(self, rank: Rank) -> bool:
        now = self._sample()  # Deaths that came before it must be known first.
        rank.assignment.not_seen_to_step = rank.timers.heartbeat.beats > _BEATS_AT_FIRST_SIGHT
        before = self.context.current
        attempt = self.gossip.assign(rank.assignment, now)
        if attempt is None:
            self.context.duplicates.add(rank)
            return False
        self.context.duplicates.discard(rank)
        if attempt is not before and len(attempt.assignments) == 1:
            self._end_pause()
        self.context.ranks[rank.assignment] = rank
        self.context.update_settings()
        self.gossip.greet(clock())
        if attempt in self.endings:
            self.endings[attempt].add(rank)
        return True

    def _end_pause(self) -> None:
        """A pause is for the processes that it was given for, not for the next run."""
        if clock() < self.gossip.paused_until:
            self.gossip.pause(0, clock())

    def withdraw(self, rank: Rank) -> None:
        self.gossip.attempts.withdraw(rank.assignment)
        self.context.ranks.pop(rank.assignment, None)

    @property
    def is_ending(self) -> bool:
        return any(ending.killing for ending in self.endings.values())

    def is_over(self, now: float) -> bool:
        linger_s = _CONDEMNED_LINGER_S if self.context.current.verdict else _LINGER_S
        # Between attempts a node has no ranks, and staying saves it joining the mesh again.
        rankless_s = _CONDEMNED_LINGER_S if len(self.gossip.attempts.history) > 1 else 0
        deserted = not self.context.ranks and now - self._had_ranks_at >= rankless_s
        return (deserted or now - self._alive_at > linger_s) and not any(each.busy for each in self.endings.values())

    def leave(self) -> None:
        self.warnings.adopt(())
        self.gossip.leave(clock())
        self.context.send_gossip()

    def tick(self) -> None:
        now = self._sample()
        self.gossip.tick(now)
        if self.context.host.hardware.fault_log.entries:
            self._look_at_gpus(now)
        self.react()
        if self.context.current.verdict is None and now - self._alive_at <= SETTLE_S:
            self.judge_loop.consider(now)

    def _sample(self) -> float:
        now, gossip = clock(), self.gossip
        lost_s, self._sampled_at = now - self._sampled_at, now
        ranks = list(self.context.ranks.values())
        if lost_s > _LATE_S + self.slack_s:
            self._wake(ranks, lost_s, now)
        for rank in ranks:
            if now < gossip.paused_until:
                rank.timers.resume(now)
            rank.sample(now)
        gossip.beats += any(rank.has_beaten for rank in ranks)
        for rank in ranks:
            if rank.has_beaten and rank.timers.has_stepped:
                gossip.attempts.beaten(rank.assignment, now)
            elif gossip.beats != self._beats_seen and not rank.has_beaten:
                rank.timers.others_beat(now)
            rank.has_beaten = False
        self._beats_seen = gossip.beats
        gossip.trained = any(rank.timers.heartbeat.beats for rank in self.context.ranks_of(self.context.current))
        living = [rank.timers for rank in ranks if rank.alive]
        gossip.status = summarise_ranks(living, self.context.limits, now, self.context.current.advanced)
        if living or gossip.others_alive:
            self._alive_at = now
        if ranks:
            self._had_ranks_at = now
        return now

    def _wake(self, ranks: list[Rank], lost_s: float, now: float) -> None:
        self.gossip.attempts.stood_still(now - lost_s, now)
        if lost_s > _OWN_STALL_S + self.slack_s:
            self.judge_loop.own_stalls += 1
            for rank in ranks:
                rank.timers.skip(lost_s, now)
        self.catch_up()

    def catch_up(self) -> None:
        for rank in list(self.context.ranks.values()):
            rank.catch_up()
        self.react()

    def receive(self, message: Gossip, address: Address) -> None:
        """Raises Refused for a replay."""
        if clock() - self._sampled_at > _LATE_S + self.slack_s:
            self._sample()
        try:
            self.gossip.receive(message, address, clock())
        finally:
            self.react()
        if (source := self.gossip.compare_with) is not None:
            self.gossip.compare_with = None
            spawn(self._compare(source))

    async def _compare(self, source: Member) -> None:
        request = FetchMembers(source.id, self.gossip.id, "", tuple(self.gossip.members.buckets))
        cards = await self.context.mesh.call(source.address, request, tuple[Member, ...], _COMPARE_TIMEOUT_S)
        self.gossip.compared(source, cards or (), clock())

    def react(self, view: View | None = None) -> None:
        """Act on whatever has just changed."""
        now, context = clock(), self.context
        if failed := [rank for rank in context.ranks.values() if rank.exit or rank.error or rank.abort]:
            with may_fail("read a rank that has failed"):  # A verdict from another node must still be obeyed.
                self._look_at_failures(failed, now)
        context.send_gossip()
        while self.gossip.news:  # One at a time, so that an error loses no other verdict.
            attempt = self.gossip.news.pop(0)
            if attempt in self.endings:
                self.endings[attempt].revise()
            else:
                self.endings[attempt] = Ending(context, attempt, view)
                self.warnings.adopt(())
        self._rearm(now)
        if context.current is not self._round:
            self._round = context.current
            context.claims = RankConflicts()
            self.judge_loop.begin_attempt()
            self.warnings.adopt(())

    def _look_at_failures(self, failed: list[Rank], now: float) -> None:
        attempts, paused = self.gossip.attempts, now < self.gossip.paused_until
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
            cause = first_cause([report for report in ours if is_victim(report) or not needs_the_others(report)])
            if cause is not None and (not paused or any(report.abort for report in ours)):
                self.gossip.issue(cause, current, now)
            else:
                self.judge_loop.note_victims({report.rank for report in ours if needs_the_others(report)}, now)

    def _look_at_gpus(self, now: float) -> None:
        """A rank's error often comes before the Xid that explains it, so a fresh verdict may still be bettered."""
        fresh = [attempt for attempt, ending in self.endings.items() if now - ending.began < SETTLE_S]
        for attempt in dict.fromkeys([*fresh, self.context.current]):
            finding = attempt.verdict and attempt.verdict.finding
            if finding is None and now < self.gossip.paused_until:
                continue
            if finding and (attempt not in fresh or finding.cause <= Cause.HARDWARE):
                continue
            ranks = self.context.ranks_of(attempt)
            uses_fabric = len({uuid for rank in ranks for uuid in rank.gpus.used}) > 1
            for rank in ranks:
                rank.gpus.uses_fabric = uses_fabric
            if (fault := gpu_fault(rank.report(now) for rank in ranks if rank.gpus.uuids)) is not None:
                self.gossip.issue(
                    replace(fault, restart=fault.restart and (not finding or finding.restart)), attempt, now
                )

    def _rearm(self, now: float) -> None:
        ending = self.endings.get(self.context.current)
        if ending is None or not ending.observed or ending.verdict.finding.kind not in _RECOVERABLE:
            return
        finding = ending.verdict.finding
        blamed = {culprit.rank for culprit in finding.culprits if finding.kind is not Kind.NODE_LOST}
        ranks = [
            r for r in self.context.ranks_of(ending.attempt) if r.alive and (not blamed or r.assignment.rank in blamed)
        ]
        if now - ending.began > SETTLE_S and any(rank.timers.beat_at > ending.began for rank in ranks):
            self.gossip.attempts.rearm()

    def judge_again(self) -> None:
        """Begin a new attempt with the same ranks and timers, since the job is no longer only observed."""
        self.gossip.attempts.rearm()
        for assignment in self.context.current.assignments.values():
            assignment.origin = None

    def condemn(self, finding: Finding, attempt: LocalAttempt, view: View | None = None) -> None:
        wants_stacks = attempt is self.context.current and stack_dump.is_wanted(finding, view)
        stay = wants_stacks or nccl_report.is_wanted(finding, view, self.context.ranks_of(attempt))
        self.gossip.issue(finding, attempt, clock(), stay)
        if finding.kind is Kind.MANUAL:
            self._end_pause()
        self.react(view)

    async def answer(self, request: Request) -> object:
        if isinstance(request, FetchMembers):
            return self.gossip.members.differing_from(request.buckets)
        if isinstance(request, (DescribeNode, TryTargets, Echo)):
            return await startup_checks.answer(self.context, request)
        attempt = self.gossip.attempts.named(request.nonce)
        if attempt is None:
            return None
        now = self._sample()
        if isinstance(request, AnnounceWarnings) and attempt is self.context.current and attempt.verdict is None:
            self.warnings.adopt(request.warnings)
            return True
        if isinstance(request, Handoff):
            handoff.inherit(self.context, attempt, request.ranks)
            return True
        if isinstance(request, FetchEvidence) and (ending := self.endings.get(attempt)):
            return await ending.settled_evidence()
        if isinstance(request, RollCall):
            if request.purpose is Purpose.JUDGE and attempt is self.context.current:
                self.judge_loop.answered(request, now)
            ending = self.endings.get(attempt)
            if ending is not None and request.purpose not in (Purpose.STATUS, Purpose.STACKS):
                await until(lambda: ending.before_kill, 1)
                if request.purpose is not Purpose.STACKS_BY_SIGNAL:
                    return ending.before_kill  # Deaths that we cause are never causes.
            report = await roll_call.answer_roll(self.context, attempt, request.purpose, request.urgent)
            last_statuses = self.gossip.peers.last_statuses(request.missing, clock())
            ranks = (*handoff.inherited(self.context, attempt), *report.ranks)
            paused_s = max(0, self.gossip.paused_until - clock())
            report = replace(
                report, ranks=ranks, last_statuses=last_statuses, warning_ids=self.warnings.ids, paused_s=paused_s
            )
            return replace(report, checks=silent_nodes.check(self.context, request.missing))
        return None

    def release(self) -> list[Rank]:
        """Forget the dead of attempts that are past."""
        context = self.context
        needed = {context.current, *(attempt for attempt, ending in self.endings.items() if ending.busy)}
        self.endings = {r: e for r, e in self.endings.items() if r in needed or r in self.gossip.attempts.history}
        kept = {assignment for attempt in needed for assignment in attempt.assignments.values()}
        return [context.ranks.pop(h) for h, rank in list(context.ranks.items()) if h not in kept and not rank.alive]
