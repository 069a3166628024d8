"""The loop for one job on this node: sample the ranks, gossip, run the judge, and act on verdicts."""

from msgspec.structs import replace

from watchdog.common.shm_layout import TICK_S
from watchdog.core.checks.bad_saves import BadSaves
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.mesh.wire import MAX_JOB_NAME, Address, FetchMembers, Gossip, JobName, Member
from watchdog.core.progress.node_status import summarise_ranks
from watchdog.core.rules import local
from watchdog.core.rules.deaths import failure_without_roll_call, needs_roll_call, terminated
from watchdog.core.saves import preemption
from watchdog.core.startup.rank_conflicts import RankConflicts
from watchdog.core.states import Outcome
from watchdog.core.verdicts import SETTLE_S, Finding, Kind
from watchdog.core.view import View
from watchdog.daemon.actions import nccl_report, stack_dump
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.actions.job_warnings import JobWarnings
from watchdog.daemon.base.tasks import clock, may_fail, spawn
from watchdog.daemon.checks.job_checks import JobChecks
from watchdog.daemon.control.judge_loop import JudgeLoop
from watchdog.daemon.job.job import Job
from watchdog.daemon.job.relays import Relays
from watchdog.daemon.ranks.rank import Rank
from watchdog.daemon.saves.job_saves import JobSaves
from watchdog.daemon.slowdowns.step_timing import StepTiming

_LINGER_S = 10  # A job with no live rank anywhere is kept this long, so that peers can still ask about its exits.
_CONDEMNED_LINGER_S = 120  # Longer after a verdict, which must also reach a rank that is still starting elsewhere.
_LATE_S = 0.25  # A sample this long after the last one has missed a tick, so events may be waiting unread.
_FROZEN_S = 0.5  # A longer freeze of the daemon would make the hooks look frozen, so the ranks' timers skip it.
_BEATS_AT_FIRST_SIGHT = 2  # A rank registers at its first beat, so one with more has trained without this daemon.
_FETCH_MEMBERS_S = 3  # Enough for the member table of thousands of nodes. Gossip retries a fetch that fails.


class JobController(Job):
    """Drives one job on this node: it samples the ranks, gossips, runs the judge and starts an ending for a verdict."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.warnings = JobWarnings(self)
        self.checks = JobChecks(self, self.condemn)
        self.judge_loop = JudgeLoop(self, self.warnings, self.update, self.condemn, lambda: self.checks)
        self.saves = JobSaves(self, self.condemn)
        self.step_timing = StepTiming(self)
        self.relays = Relays(self)
        self.endings: dict[LocalAttempt, Ending] = {}
        self.host_names: set[str] = set()  # The names for the rendezvous host that are accepted from peers.
        self.slack_s = 0.0  # By how much the planned wait for the next tick exceeds TICK_S.
        self._attempt = self.current
        self._beats_seen = 0
        self._sampled_at = self._alive_at = self._had_ranks_at = clock()

    def assign(self, rank: Rank, name: str = "") -> bool:
        """Add a process to the job as its rank. Return False if another live process here has that rank.

        `name` is what the process would call the job, unless the user has named that.
        """
        now = self.update()  # The process that had this rank may have exited, unnoticed so far.
        rank.assignment.found_training = rank.timers.heartbeat.beats > _BEATS_AT_FIRST_SIGHT
        before = self.current
        attempt = self.state.assign(rank.assignment, now)
        if attempt is None:
            self.duplicates.add(rank)
            return False
        self.duplicates.discard(rank)
        if attempt is not before and len(attempt.assignments) == 1:
            self._end_pause()
        self.ranks[rank.assignment] = rank
        if name:
            self.gossip.name.merge(attempt, JobName(rank.assignment.rank, name[:MAX_JOB_NAME]), now)
            self.name = self.name_of(self.current)
        self.update_settings()
        self.gossip.contact_peers_soon(clock())
        if attempt in self.endings:
            self.endings[attempt].add(rank)
        return True

    def _end_pause(self) -> None:
        """End the pause, if there is one. A pause must not carry over to the job's next run."""
        if clock() < self.state.paused_until:
            self.gossip.start_directive(PAUSE, 0, clock())

    def withdraw(self, rank: Rank) -> None:
        """Remove a process that has turned out not to be a rank of this job."""
        self.state.attempts.withdraw(rank.assignment)
        self.ranks.pop(rank.assignment, None)

    @property
    def is_ending(self) -> bool:
        return any(ending.killing for ending in self.endings.values())

    def is_over(self, now: float) -> bool:
        """Return whether the job has ended, so that this node can forget it."""
        linger_s = _CONDEMNED_LINGER_S if self.current.verdict else _LINGER_S
        # A node has no ranks between attempts. If it keeps the job, it need not join the mesh again.
        rankless_s = _CONDEMNED_LINGER_S if len(self.state.attempts.history) > 1 else 0
        deserted = not self.ranks and now - self._had_ranks_at >= rankless_s
        is_busy = any(ending.busy or self.host.keeps_ended_jobs for ending in self.endings.values())
        return (deserted or now - self._alive_at > linger_s) and not is_busy

    def has_settled(self, now: float) -> bool:
        """Return whether the job has ended on every node, and neither a verdict nor a step of its ending is to come."""
        if now - self._alive_at <= SETTLE_S or self.state.others_alive or self.state.new_verdicts:
            return False
        return not (any(rank.alive for rank in self.ranks.values()) or any(each.busy for each in self.endings.values()))

    def skip_tick(self, now: float) -> None:
        """Stand in for the tick of a dormant job, which must not take the gap for a freeze of the daemon."""
        if now - self._sampled_at > _LATE_S + self.slack_s:
            self.state.attempts.record_freeze(self._sampled_at, now)
        self._sampled_at = now
        self.gossip.record_tick(now)

    def leave(self) -> None:
        """Close the job's warnings, and announce that this node leaves its mesh."""
        self.warnings.close(Outcome.DAEMON_STOPPED if self.live_ranks else None)
        self.checks.warnings.close(Outcome.DAEMON_STOPPED if self.live_ranks else Outcome.JOB_ENDED)
        self.saves.close()
        with may_fail("record that a job was told to stop"):
            self._record_if_terminated()
        self.gossip.leave(clock())
        self.send_gossip()

    def empty(self) -> None:
        """Drop all the parts of a job that is no longer used. They refer back to it, which would keep it in memory."""
        vars(self.saves).clear()
        vars(self).clear()

    def _record_if_terminated(self) -> None:
        """Store a `preempted` incident if SIGTERM ended the ranks all at once, which leaves nothing for a verdict."""
        ranks = self.ranks_of(self.current)
        if any(rank.may_be_needed or rank.observe or rank.was_signalled for rank in ranks) or self.saves.has_stored:
            return
        if (finding := terminated(list(self.report(self.current).ranks))) is not None:
            self.saves.store_without_verdict(preemption.instead_of(finding, False, self.state.is_saving))

    def tick(self) -> None:
        """Run one pass: sample, gossip, act on failures and verdicts, and start a roll call if one is due."""
        now = self._sample()
        self.gossip.tick(now)
        with may_fail("follow a job's saves"):
            self.saves.tick(now)
        with may_fail("check a job's readings"):
            self.checks.tick(now)
        with may_fail("time a job's steps"):
            self.step_timing.tick(now)
        if self.host.hardware.fault_log.entries:
            self._check_gpus(now)
        self.react()
        if self.current.verdict is None and now - self._alive_at <= SETTLE_S:
            self.judge_loop.start_if_due(now, TICK_S + self.slack_s)

    def update(self) -> float:
        """Sample the ranks, react to any exit that this finds, and return the time of the sample."""
        now = self._sample()
        self.react()
        return now

    def _sample(self) -> float:
        """Read every rank's heartbeat into its timers and into the job's state, and return the time."""
        now, state = clock(), self.state
        lost_s, self._sampled_at = now - self._sampled_at, now
        ranks = list(self.ranks.values())
        if lost_s > _LATE_S + self.slack_s:
            self._recover_from_freeze(ranks, lost_s, now)
        for rank in ranks:
            if now < state.paused_until:
                rank.timers.resume(now)
            rank.sample(now)
        state.beats += any(rank.hook.has_beaten for rank in ranks)
        for rank in ranks:
            if rank.hook.has_beaten and rank.timers.has_stepped:
                state.attempts.record_step(rank.assignment, now)
            elif state.beats != self._beats_seen and not rank.hook.has_beaten:
                rank.timers.record_others_beat(now)
            rank.hook.has_beaten = False
        self._beats_seen = state.beats
        state.trained = any(rank.timers.heartbeat.beats for rank in self.ranks_of(self.current))
        living = [rank.timers for rank in ranks if rank.alive]
        state.status = summarise_ranks(living, self.limits, now, self.current.advanced)
        if state.others_alive and (memory := self.host.read_memory(ranks, now)) is not None:
            state.status = replace(state.status, memory=memory)
        self.saves.sample(now)
        if living or state.others_alive:
            self._alive_at = now
        if ranks:
            self._had_ranks_at = now
        return now

    def _recover_from_freeze(self, ranks: list[Rank], lost_s: float, now: float) -> None:
        """Record that the daemon did not run for the last `lost_s`, and check for crashes and exits in that time."""
        self.state.attempts.record_freeze(now - lost_s, now)
        if lost_s > _FROZEN_S + self.slack_s:
            self.judge_loop.own_freezes.record(lost_s)
            for rank in ranks:
                rank.timers.skip_freeze(lost_s, now)
        self.catch_up()

    def catch_up(self) -> None:
        """Check every rank for a crash or an exit now, without waiting for `RankEvents`, and act on any."""
        for rank in list(self.ranks.values()):
            rank.catch_up()
        self.react()

    def receive(self, message: Gossip, address: Address) -> None:
        """Handle a peer's gossip message. Raises Refused for a replay."""
        if clock() - self._sampled_at > _LATE_S + self.slack_s:
            self.update()
        try:
            self.gossip.receive(message, address, clock())
            if message.name is not None:
                self.name = self.name_of(self.current)
        finally:
            self.react()
        if (source := self.gossip.sync_with) is not None:
            self.gossip.sync_with = None
            spawn(self._fetch_members(source))

    async def _fetch_members(self, source: Member) -> None:
        """Fetch the entries in which a peer's member table differs from ours."""
        request = FetchMembers(source.id, self.state.member_id, "", tuple(self.state.members.buckets))
        members = await self.mesh.call(source.address, request, tuple[Member, ...], _FETCH_MEMBERS_S)
        self.gossip.finish_sync(source, members or (), clock())

    def react(self, view: View | None = None) -> None:
        """Act on failed ranks and new verdicts. `view` is the roll call behind a verdict that was just issued here."""
        now, self.is_dormant = clock(), False
        failed = [rank for rank in self.ranks.values() if rank.has_failed or not rank.alive]
        # The real cause may be a failure that waits behind a new identity. The registry adopts that at once.
        if failed and not any(rank.hook.new_identity for rank in self.ranks.values()):
            with may_fail("read a rank that has failed"):  # A verdict from another node must still be obeyed.
                self._handle_failures(failed, now)
        self.send_gossip()
        while self.state.new_verdicts:  # One at a time, so that an error loses no other verdict.
            attempt = self.state.new_verdicts.pop(0)
            if attempt in self.endings:
                self.endings[attempt].revise()
            else:
                ending = self.endings[attempt] = Ending(self, attempt, view)
                closing = Outcome.OBSERVED if ending.observed else Outcome.KILLED, ending.verdict.attempt.random_id
                self.warnings.close(*closing)
                if attempt is self._attempt:
                    self.checks.warnings.close(*closing)
        self._new_attempt_if_recovered(now)
        if self.current is not self._attempt:
            self._attempt = self.current
            self.claims = RankConflicts()
            self.judge_loop.begin_attempt()
            self.saves.begin_attempt()
            self.step_timing = StepTiming(self)
            self.checks.warnings.close(Outcome.JOB_ENDED)
            self.checks, self.state.bad_saves = JobChecks(self, self.condemn), BadSaves()
            self.warnings.close(Outcome.JOB_ENDED)

    def _handle_failures(self, failed: list[Rank], now: float) -> None:
        """Issue the verdict for ranks that have failed or exited, or ask for an urgent roll call to explain them.

        A process that was carried over from an earlier attempt fails in that attempt, and not in the current one.
        """
        attempts, paused = self.state.attempts, now < self.state.paused_until
        for rank in failed:
            if (origin := rank.assignment.origin) is not None:
                rank.assignment.origin = None
                attempts.remove_after(origin, rank.assignment)
                if not rank.was_signalled and not paused and (finding := failure_without_roll_call(rank.report(now))):
                    self.gossip.issue(finding, origin, now)
            if rank.assignment.alive and not rank.alive:
                attempts.record_exit(rank.assignment, now)
        current = attempts.current
        if current.verdict is None:
            in_current = (rank for rank in failed if current.assignments.get(rank.assignment.rank) is rank.assignment)
            ours = [rank.report(now) for rank in in_current if not rank.was_signalled]
            if (cause := local.failure_verdict(ours, paused)) is not None:
                self.gossip.issue(cause, current, now)
            else:
                self.judge_loop.add_victims({report.rank for report in ours if needs_roll_call(report)}, now)

    def _check_gpus(self, now: float) -> None:
        """Issue a verdict for a GPU fault, against the current attempt or one condemned less than SETTLE_S ago."""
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

    def _new_attempt_if_recovered(self, now: float) -> None:
        """Begin a new attempt if the job trains again after a verdict that was only observed.

        The job's next failure is then a new incident.
        """
        ending = self.endings.get(self.current)
        if ending is not None and ending.observed and now - ending.began > SETTLE_S:
            beating = [rank.assignment.rank for rank in self.live_ranks if rank.timers.beat_at > ending.began]
            if local.has_recovered(ending.verdict.finding, beating):
                self.state.attempts.rearm()

    def judge_again(self) -> None:
        """Begin a new attempt with the same ranks and timers, so that the next verdict ends the job.

        The last verdict was only reported, because the rank's pool was still busy.
        """
        self.state.attempts.rearm()
        for assignment in self.current.assignments.values():
            assignment.origin = None  # The ranks are not left over from the earlier attempt.

    def condemn(self, finding: Finding, attempt: LocalAttempt, view: View | None = None) -> None:
        """Issue a verdict against an attempt, send it to the peers, and start ending the attempt here."""
        if finding.overrides_observe and attempt is self.current and attempt.observed:
            self.state.attempts.rearm()  # An observed verdict killed nothing, so allow a second verdict.
            attempt = self.current
        wants_stacks = attempt is self.current and stack_dump.is_wanted(finding, view)
        waits_for_evidence = wants_stacks or nccl_report.is_wanted(finding, view, self.ranks_of(attempt))
        self.gossip.issue(finding, attempt, clock(), waits_for_evidence)
        if finding.kind is Kind.MANUAL:
            self._end_pause()
        self.react(view)

    def drop_exited(self) -> list[Rank]:
        """Drop the exited ranks of earlier attempts that no ending needs, and return them for the caller to close."""
        needed = {self.current, *(attempt for attempt, ending in self.endings.items() if ending.busy)}
        for attempt in self.endings.keys() - needed - set(self.state.attempts.history):
            del self.endings[attempt]
        kept = {assignment for attempt in needed for assignment in attempt.assignments.values()}
        return [self.ranks.pop(key) for key, rank in list(self.ranks.items()) if key not in kept and not rank.alive]
