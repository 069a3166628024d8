"""One job on this node: it keeps the ranks' timers, gossips, and starts endings."""

from msgspec.structs import replace

from watchdog.core.mesh.attempts import Round
from watchdog.core.mesh.wire import (
    Address,
    Announce,
    Bequest,
    Card,
    Describe,
    Echo,
    FetchCards,
    FetchEvidence,
    Gossip,
    Purpose,
    Reach,
    Request,
    RollCall,
)
from watchdog.core.progress.node_status import take_pulse
from watchdog.core.rules.deaths import first_cause, is_victim, needs_the_others, own_or_inflicted
from watchdog.core.rules.hardware import gpu_fault
from watchdog.core.startup.rank_conflicts import Claims
from watchdog.core.verdicts import Cause, Finding, Kind
from watchdog.core.view import View
from watchdog.daemon.actions import nccl_report, stack_dump
from watchdog.daemon.actions.ending import SETTLE_S, Ending
from watchdog.daemon.actions.job_warnings import Alarms
from watchdog.daemon.base.tasks import clock, may_fail, spawn, until
from watchdog.daemon.control.judge_loop import Inquiry
from watchdog.daemon.job import handoff, roll_call, silent_nodes, startup_checks
from watchdog.daemon.job.job import JobContext
from watchdog.daemon.ranks.rank import Rank

_LINGER_S, _CONDEMNED_LINGER_S = 10, 120  # Long enough to tell a slow starter on another node.
_LATE_S, _OWN_STALL_S = 0.25, 0.5
_BEATS_AT_FIRST_SIGHT = 2  # A rank registers at its first beat, so one with more has run without this daemon.
_COMPARE_TIMEOUT_S = 3
_RECOVERABLE = (Kind.HANG, Kind.DESYNC, Kind.STARTUP, Kind.TEARDOWN, Kind.NODE_LOST)


class Job:
    def __init__(self, context: JobContext) -> None:
        self.context, self.gossip = context, context.gossip
        self.alarms = Alarms(context)
        self.inquiry = Inquiry(context, self.alarms, self._sample, self.condemn)
        self.endings: dict[Round, Ending] = {}
        self.host_names: set[str] = set()
        self.slack_s = 0.0  # How much later than usual the next tick is planned.
        self._round = context.current
        self._beats_seen = 0
        self._sampled_at = self._alive_at = self._had_ranks_at = clock()

    def seat(self, rank: Rank) -> bool:
        now = self._sample()  # Deaths that came before it must be known first.
        rank.holder.unproven = rank.timers.heartbeat.beats > _BEATS_AT_FIRST_SIGHT
        before = self.context.current
        round = self.gossip.seat(rank.holder, now)
        if round is None:
            self.context.doubles.add(rank)
            return False
        self.context.doubles.discard(rank)
        if round is not before and len(round.holders) == 1:
            self._end_pause()
        self.context.ranks[rank.holder] = rank
        self.context.update_settings()
        self.gossip.greet(clock())
        if round in self.endings:
            self.endings[round].add(rank)
        return True

    def _end_pause(self) -> None:
        """A pause is for the processes that it was given for, not for the next run."""
        if clock() < self.gossip.paused_until:
            self.gossip.pause(0, clock())

    def withdraw(self, rank: Rank) -> None:
        self.gossip.attempts.withdraw(rank.holder)
        self.context.ranks.pop(rank.holder, None)

    @property
    def is_ending(self) -> bool:
        return any(ending.killing for ending in self.endings.values())

    def is_over(self, now: float) -> bool:
        linger_s = _CONDEMNED_LINGER_S if self.context.current.verdict else _LINGER_S
        # Between attempts a node has no ranks, and staying saves it joining the mesh again.
        rankless_s = _CONDEMNED_LINGER_S if len(self.gossip.attempts.rounds) > 1 else 0
        deserted = not self.context.ranks and now - self._had_ranks_at >= rankless_s
        return (deserted or now - self._alive_at > linger_s) and not any(each.busy for each in self.endings.values())

    def leave(self) -> None:
        self.alarms.adopt(())
        self.gossip.leave(clock())
        self.context.send_gossip()

    def tick(self) -> None:
        now = self._sample()
        self.gossip.tick(now)
        if self.context.host.hardware.ledger.entries:
            self._look_at_gpus(now)
        self.react()
        if self.context.current.verdict is None and now - self._alive_at <= SETTLE_S:
            self.inquiry.consider(now)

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
                gossip.attempts.beaten(rank.holder, now)
            elif gossip.beats != self._beats_seen and not rank.has_beaten:
                rank.timers.others_beat(now)
            rank.has_beaten = False
        self._beats_seen = gossip.beats
        gossip.trained = any(rank.timers.heartbeat.beats for rank in self.context.ranks_of(self.context.current))
        living = [rank.timers for rank in ranks if rank.alive]
        gossip.pulse = take_pulse(living, self.context.limits, now, self.context.current.advanced)
        if living or gossip.others_alive:
            self._alive_at = now
        if ranks:
            self._had_ranks_at = now
        return now

    def _wake(self, ranks: list[Rank], lost_s: float, now: float) -> None:
        self.gossip.attempts.stood_still(now - lost_s, now)
        if lost_s > _OWN_STALL_S + self.slack_s:
            self.inquiry.own_stalls += 1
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

    async def _compare(self, source: Card) -> None:
        request = FetchCards(source.id, self.gossip.id, "", tuple(self.gossip.members.buckets))
        cards = await self.context.mesh.call(source.address, request, tuple[Card, ...], _COMPARE_TIMEOUT_S)
        self.gossip.compared(source, cards or (), clock())

    def react(self, view: View | None = None) -> None:
        """Act on whatever has just changed."""
        now, context = clock(), self.context
        if failed := [rank for rank in context.ranks.values() if rank.exit or rank.error or rank.abort]:
            with may_fail("read a rank that has failed"):  # A verdict from another node must still be obeyed.
                self._look_at_failures(failed, now)
        context.send_gossip()
        while self.gossip.news:  # One at a time, so that an error loses no other verdict.
            round = self.gossip.news.pop(0)
            if round in self.endings:
                self.endings[round].revise()
            else:
                self.endings[round] = Ending(context, round, view)
                self.alarms.adopt(())
        self._rearm(now)
        if context.current is not self._round:
            self._round = context.current
            context.claims = Claims()
            self.inquiry.begin_attempt()
            self.alarms.adopt(())

    def _look_at_failures(self, failed: list[Rank], now: float) -> None:
        attempts, paused = self.gossip.attempts, now < self.gossip.paused_until
        for rank in failed:
            if (origin := rank.holder.origin) is not None:
                rank.holder.origin = None
                attempts.send_back(rank.holder)
                if not rank.disturbed and not paused and (finding := own_or_inflicted(rank.report(now))):
                    self.gossip.issue(finding, origin, now)
            if rank.holder.alive and not rank.alive:
                attempts.exited(rank.holder, now)
        current = attempts.current
        if current.verdict is None:
            ours = [r.report(now) for r in failed if current.holders.get(r.holder.slot) is r.holder and not r.disturbed]
            cause = first_cause([report for report in ours if is_victim(report) or not needs_the_others(report)])
            if cause is not None and (not paused or any(report.abort for report in ours)):
                self.gossip.issue(cause, current, now)
            else:
                self.inquiry.note_victims({report.rank for report in ours if needs_the_others(report)}, now)

    def _look_at_gpus(self, now: float) -> None:
        """A rank's error often comes before the Xid that explains it, so a fresh verdict may still be bettered."""
        fresh = [round for round, ending in self.endings.items() if now - ending.began < SETTLE_S]
        for round in dict.fromkeys([*fresh, self.context.current]):
            finding = round.verdict and round.verdict.finding
            if finding is None and now < self.gossip.paused_until:
                continue
            if finding and (round not in fresh or finding.cause <= Cause.HARDWARE):
                continue
            ranks = self.context.ranks_of(round)
            uses_fabric = len({uuid for rank in ranks for uuid in rank.tenancy.used}) > 1
            for rank in ranks:
                rank.tenancy.uses_fabric = uses_fabric
            if (fault := gpu_fault(rank.report(now) for rank in ranks if rank.tenancy.uuids)) is not None:
                self.gossip.issue(
                    replace(fault, restart=fault.restart and (not finding or finding.restart)), round, now
                )

    def _rearm(self, now: float) -> None:
        ending = self.endings.get(self.context.current)
        if ending is None or not ending.observed or ending.verdict.finding.kind not in _RECOVERABLE:
            return
        finding = ending.verdict.finding
        blamed = {culprit.rank for culprit in finding.culprits if finding.kind is not Kind.NODE_LOST}
        ranks = [r for r in self.context.ranks_of(ending.round) if r.alive and (not blamed or r.holder.slot in blamed)]
        if now - ending.began > SETTLE_S and any(rank.timers.beat_at > ending.began for rank in ranks):
            self.gossip.attempts.rearm()

    def judge_again(self) -> None:
        """Begin a new attempt with the same ranks and timers, since the job is no longer only observed."""
        self.gossip.attempts.rearm()
        for holder in self.context.current.holders.values():
            holder.origin = None

    def condemn(self, finding: Finding, round: Round, view: View | None = None) -> None:
        wants_stacks = round is self.context.current and stack_dump.is_wanted(finding, view)
        stay = wants_stacks or nccl_report.is_wanted(finding, view, self.context.ranks_of(round))
        self.gossip.issue(finding, round, clock(), stay)
        if finding.kind is Kind.MANUAL:
            self._end_pause()
        self.react(view)

    async def answer(self, request: Request) -> object:
        if isinstance(request, FetchCards):
            return self.gossip.members.differing_from(request.buckets)
        if isinstance(request, (Describe, Reach, Echo)):
            return await startup_checks.answer(self.context, request)
        round = self.gossip.attempts.named(request.nonce)
        if round is None:
            return None
        now = self._sample()
        if isinstance(request, Announce) and round is self.context.current and round.verdict is None:
            self.alarms.adopt(request.warnings)
            return True
        if isinstance(request, Bequest):
            handoff.inherit(self.context, round, request.ranks)
            return True
        if isinstance(request, FetchEvidence) and (ending := self.endings.get(round)):
            return await ending.settled_dossier()
        if isinstance(request, RollCall):
            if request.purpose is Purpose.JUDGE and round is self.context.current:
                self.inquiry.answered(request, now)
            ending = self.endings.get(round)
            if ending is not None and request.purpose not in (Purpose.STATUS, Purpose.STACKS):
                await until(lambda: ending.before_kill, 1)
                if request.purpose is not Purpose.AUTOPSY:
                    return ending.before_kill  # Deaths that we cause are never causes.
            report = await roll_call.answer_roll(self.context, round, request.purpose, request.urgent)
            last_words = self.gossip.links.last_words(request.missing, clock())
            ranks = (*handoff.inherited(self.context, round), *report.ranks)
            paused_s = max(0, self.gossip.paused_until - clock())
            report = replace(report, ranks=ranks, last_words=last_words, alarms=self.alarms.ids, paused_s=paused_s)
            return replace(report, checks=silent_nodes.check(self.context, request.missing))
        return None

    def release(self) -> list[Rank]:
        """Forget the dead of attempts that are past."""
        context = self.context
        needed = {context.current, *(round for round, ending in self.endings.items() if ending.busy)}
        self.endings = {r: e for r, e in self.endings.items() if r in needed or r in self.gossip.attempts.rounds}
        kept = {holder for round in needed for holder in round.holders.values()}
        return [context.ranks.pop(h) for h, rank in list(context.ranks.items()) if h not in kept and not rank.alive]
