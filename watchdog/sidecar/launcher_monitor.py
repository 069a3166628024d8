"""Watching the command of `meshdog run` before, between and after its ranks. `launcher_policy` has the decisions."""

import asyncio
import os
import secrets
import signal

from msgspec.structs import replace

from watchdog.common import launcher_env, stderr
from watchdog.core import fmt
from watchdog.core.failures import NextStep
from watchdog.core.incident import Incident
from watchdog.core.limits import Limits
from watchdog.core.mesh.wire import CheckIn
from watchdog.core.processes import launcher_policy
from watchdog.core.processes.launcher_policy import LauncherState, Outcome, RankAfterVerdict
from watchdog.core.retries.decision import with_next_step
from watchdog.core.startup.launch import Launch
from watchdog.core.startup.launcher_table import Launcher
from watchdog.core.states import Action
from watchdog.core.verdicts import Finding
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.actions.kill import launcher_of
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.tick_interval import TICK_S
from watchdog.daemon.incidents.incident_files import incident_of
from watchdog.daemon.main import Daemon
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.restarts.voting import Leader
from watchdog.sidecar import shutdown
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.launcher_checkin import CheckInClient

_TRAINING_TICK_S = 1.0  # While the job trains there is nothing to do here but notice a verdict.
_NOT_ENDED = "This command is idle, but may not be waiting for the others, so it is not ended."


class LauncherMonitor:
    """Ends the command if another node's launcher fails or never starts, or if the command outlives a verdict."""

    def __init__(self, node: Daemon, settings: Settings, launch: Launch, command: ChildCommand) -> None:
        self._node, self._settings, self.launch, self._command = node, settings, launch, command
        jobs = node.registry.jobs.values()
        self._earlier = {job.current for job in jobs if job.current.closed_at is not None}  # From before a restart.
        self._id = secrets.token_hex(5)
        self._checkin = CheckInClient(launch, settings.peers, node.mesh, self._describe)
        self._history = LauncherState(launch, node.name)  # Read `_state`, which adds the command's status.
        self._history = replace(self._history, had_peers=any(job.key.world_size > 1 for job in jobs))
        self._ending: tuple[JobController, Ending] | None = None  # The latest verdict, while it still applies.
        self._superseded: tuple[JobController, Ending] | None = None  # The last one that the command went on after.
        self._own_incident: Incident | None = None  # That of `own_outcome`.
        self._ended_at = max((ending.began for job in jobs for ending in job.endings.values()), default=0.0)
        self._is_given_up = False
        self._other_failure = ""  # Another launcher's failure. Kept, as replies lose it if the coordinator exits.
        node.handlers[CheckIn] = self._checkin.serve

    @property
    def _jobs(self) -> list[JobController]:
        """The jobs of this run of the command."""
        return [job for job in self._node.registry.jobs.values() if job.current not in self._earlier]

    @property
    def _state(self) -> LauncherState:
        return replace(self._history, status=self._command.status, signalled=self._command.signalled)

    @property
    def outcome(self) -> Outcome | None:
        """Return the verdict that applies to the command now, if any."""
        if self._ending is not None:
            ending = self._ending[1]
            return Outcome(ending.finding, ending.verdict.attempt.random_id, ending.reason)
        return self._state.own_outcome

    @property
    def ending(self) -> Ending | None:
        """The verdict on the command's ranks that applies now, if any."""
        return self._ending[1] if self._ending is not None else None

    @property
    def incident(self) -> Incident | None:
        """The incident of `outcome`, with no regard to the job's earlier failures."""
        return self._own_incident if self.ending is None else self.ending.incident

    @property
    def limits(self) -> Limits:
        return self._settings.limits if self._ending is None else self._ending[0].limits

    def proposal(self) -> NextStep | None:
        """Return what this node would do once the command has exited, or None if no verdict applies."""
        if (incident := self.incident) is None:
            return None
        return self._node.registry.host.restarts.decide(incident, self.ending.facts.members if self.ending else ())

    def record_next_step(self, step: NextStep) -> None:
        """Store what follows `outcome`, and print that unless it is what the verdict's message said."""
        assert self.incident is not None
        incident = with_next_step(self.incident, replace(step, final=True))
        if self.ending is not None:
            printed = self.ending.printed_next_step
            self.ending.set_next_step(incident.next_step)
        else:
            printed = self.incident.next_step.text
            self._node.recorder.record(incident, self.incident, self._checkin.sender_order)
        if step.text != printed:
            outlook = fmt.fault_and_next(incident.fault_of, step.text)
            stderr.write(fmt.printable(f"meshdog: job {incident.job}, incident {incident.id}. {outlook}") + "\n")

    def launch_leader(self) -> Leader | None:
        """Return the leader for a vote among all of the launchers, if the command line shows how many there are."""
        if self.launch.is_local:
            return Leader(self._id, self._node.name, self._node.mesh.address, self._id, 1, {self._id: self._node.name})
        return self._checkin.leader(self.launch.min_launchers)

    def has_trained_since(self, moment: float) -> bool:
        """Return whether a rank that has no verdict has stepped for the first time since `moment`."""
        attempts = (job.current for job in self._jobs if job.current.verdict is None and job.current.advanced)
        return any((rank.stepped_at or 0) > moment for attempt in attempts for rank in attempt.assignments.values())

    def give_up_launcher_restart(self) -> None:
        """End the command after its verdict, even if its launcher has started new ranks since."""
        self._is_given_up, self._ending = True, self._ending or self._superseded

    async def run(self) -> None:
        """Watch until the command and its ranks have exited, and the other nodes know how they ended."""
        checking_in = spawn(self._keep_checking_in())
        try:
            await self._watch_command()
            self._node.registry.catch_up()
            self.update()
            self._condemn_orphans()
            await until(lambda: not shutdown.live_ranks(self._node), float("inf"))
        finally:
            checking_in.cancel()
        self.update()
        await asyncio.gather(shutdown.drain(self._node, self._is_in_a_hurry), self._report_exit())
        self.update()
        if self.outcome is not None:
            await self._command.end(self._settings.limits.grace)

    async def _watch_command(self) -> None:
        while self._command.status is None:
            self.update()
            if self._should_end_command(clock()):
                await self._command.end(self._settings.limits.grace)
            is_training = self._state.has_trained and self._ending is None
            await asyncio.wait([self._command.ended], timeout=_TRAINING_TICK_S if is_training else TICK_S)

    def _is_in_a_hurry(self) -> bool:
        """Return whether to exit without waiting for a verdict, because someone has asked the command to end.

        If only some nodes got a SIGTERM, wait for the others' verdict, so that all exit with the same status.
        """
        return self._command.signalled and not (self._command.signals == [signal.SIGTERM] and self._others_go_on)

    @property
    def _others_go_on(self) -> bool:
        """Whether ranks run on a node that has not been signalled, in a job that a verdict can end."""
        peers = (member for job in self._jobs if not job.state.observe for member in job.state.members.present())
        return any(member.running and not member.cancelled for member in peers)

    @property
    def was_preempted_alone(self) -> bool:
        """Whether SIGTERM ended the command while other nodes go on. Their verdict may come long after this exit."""
        return set(self._command.signals) == {signal.SIGTERM} and bool(self._command.status) and self._others_go_on

    def update(self) -> None:
        """Record what the jobs have done, and which verdict applies to the command."""
        for job in self._jobs:
            if job.current.advanced:
                self._history = replace(self._history, has_trained=True)
            if job.key.world_size > 1:
                self._history = replace(self._history, had_peers=True)
            for ending in job.endings.values():
                if not ending.observed and ending.began > self._ended_at:
                    self._supersede()
                    self._ended_at, self._ending = ending.began, (job, ending)
        if self._ending is not None and not self._ending[1].killing and self._has_gone_on(*self._ending):
            self._supersede()

    def _supersede(self) -> None:
        if self._ending is not None:
            self._node.registry.host.restarts.add(self._ending[1].incident)
            self._superseded, self._ending = self._ending, None

    def _has_gone_on(self, ended: JobController, ending: Ending) -> bool:
        # A stop is meant for the whole command, which must not begin its next stage.
        if ending.verdict.finding.is_stop or self._is_given_up:
            return False
        ancestors = {ancestor for rank in ended.ranks.values() for ancestor in rank.ancestors}
        ranks = (
            RankAfterVerdict(
                rank.exit,
                condemned=rank.assignment.condemned,
                in_ended_job=job is ended,
                started_later=rank.assignment.started_at > ending.began,
                started_ended_job=rank.process in ancestors,
            )
            for job in self._jobs
            for rank in job.ranks.values()
        )
        return launcher_policy.has_gone_on(ranks, ending.verdict.finding.launcher_may_restart)

    def _should_end_command(self, now: float) -> bool:
        """Return whether to end the command now, recording a verdict if another launcher failed or is missing."""
        if self._ending is not None:
            return self._has_outlived_verdict(*self._ending, now)
        if not self._state.is_starting:
            self._command.reset_idle_time(now)
            return False
        if any(now < job.state.paused_until for job in self._jobs):
            return False
        if (found := self._check_for_failed_launcher(now) or self._check_for_missing_launchers(now)) is None:
            return False
        self._record(*found)
        return self._state.own_outcome is not None

    def _has_outlived_verdict(self, job: JobController, ending: Ending, now: float) -> bool:
        """Return whether to end a command that still runs after a verdict. Idle time counts from the kill's end."""
        if ending.killing:
            self._command.reset_idle_time(now)
            return False
        ranks = job.ranks_of(ending.attempt)
        try:
            launchers = {launcher_of(rank) for rank in ranks} - {None}
        except OSError:  # The next tick reads /proc again.
            return False
        timeout_s = launcher_policy.idle_timeout_s(
            job.limits,
            may_restart=ending.verdict.finding.launcher_may_restart and not self._is_given_up,
            has_launcher=bool(launchers),
            is_launcher=self._command.process in launchers,
            has_restarts_left=any(rank.hook.identity.restarts_left for rank in ranks),
        )
        if timeout_s is not None:
            if self._command.idle_s(timeout_s, now) < timeout_s:
                return False
            idle_time = fmt.duration(timeout_s)
            stderr.print_notice(f"ending the command: it has started no new rank, and been idle for {idle_time}")
        return True

    def _check_for_failed_launcher(self, now: float) -> tuple[Finding, str] | None:
        """Return another launcher's failure and its incident id, if this command depends on that launcher."""
        reply, stall_s = self._checkin.reply, self._settings.limits.stall
        if reply is not None and reply.finding is not None:
            if self._state.needs_other_launchers or self._command.torchruns(now):
                return reply.finding, reply.incident
            self._other_failure = reply.finding.headline
        if self._other_failure and self._command.idle_s(stall_s, now) >= stall_s:
            stderr.print_notice_once(f"{self._other_failure}. {_NOT_ENDED}")
        return None

    def _check_for_missing_launchers(self, now: float) -> tuple[Finding, str] | None:
        """Return a finding and its incident id, if the `startup` timeout passed with launchers missing."""
        checkin, startup_s = self._checkin, self._settings.limits.startup
        # Once a rank has registered there is a job, and the judge times its start-up.
        if self._state.all_checked_in or self._jobs or self._command.idle_s(startup_s, now) < startup_s:
            return None
        finding = launcher_policy.missing_launchers(self.launch, checkin.format_missing(self.launch.min_launchers))
        has_workers = self._command.torchruns(now).values()
        if launcher_policy.is_at_rendezvous(self.launch, has_workers, checkin.has_met_another_key):
            return finding, checkin.reply.incident if checkin.reply else self._id
        stderr.print_notice_once(f"{finding.headline}. {_NOT_ENDED}")
        return None

    def _record(self, finding: Finding, incident_id: str) -> None:
        """Store and print a verdict about a launcher. Except in observe mode, it becomes the outcome."""
        reply, node, name = self._checkin.reply, self._node, self.launch.name
        self._history, restarts = replace(self._history, has_own_verdict=True), node.registry.host.restarts
        incident_id = incident_id or self._id  # A coordinator of an earlier release may have sent none.
        observed = self._observes() or (reply is not None and reply.observe)
        action = Action.OBSERVED if observed else Action.KILLED
        incident = incident_of(incident_id, finding, action, node.name, os.geteuid())
        scheduler_job = fmt.printable(launcher_env.scheduler_job(os.environ), 200)
        incident = replace(incident, job=name, scheduler_job=scheduler_job, attempt=restarts.used + 1)
        incident = replace(incident, next_step=restarts.decide(incident))
        node.recorder.record(incident, senders=self._checkin.sender_order)
        verb = "would end" if observed else "ending"
        reason = stderr_writer.format_incident(f"{verb} job {name}", incident)
        stderr.write(reason)
        if not observed:
            self._own_incident = incident
            self._history = replace(self._history, own_outcome=Outcome(finding, incident_id, reason))
            for rank in shutdown.live_ranks(node):
                rank.mark_condemned()

    def _observes(self) -> bool:
        return self._settings.mode == "observe" or any(job.state.observe for job in self._jobs)

    def _condemn_orphans(self) -> None:
        """End the jobs whose ranks a failed launcher left running: nothing would restart them or read their status."""
        rank_processes = [rank.process for job in self._jobs for rank in job.ranks.values()]
        if not self._state.has_failed or self.outcome or self._command.process in rank_processes:
            return
        for job in list(self._jobs):
            finding = launcher_policy.orphaned_ranks(self._state, job.report(job.current).ranks)
            if finding and job.current.verdict is None and clock() >= job.state.paused_until:
                job.condemn(finding, job.current)

    def _describe(self) -> Launcher:
        """Return this launcher's current check-in."""
        me = Launcher(self._id, self._node.name, self._node.mesh.address[1], self.launch.index)
        return launcher_policy.check_in(self._state, replace(me, observe=self._observes()), self.outcome)

    async def _keep_checking_in(self) -> None:
        """Check in, less and less often, and stop after the first check-in that reports training."""
        wait_s = self._checkin.interval_s
        while self.launch.max_launchers > 1:
            is_last = self._state.has_trained
            reply = await self._checkin.report()
            if reply is not None and reply.present >= self.launch.min_launchers:
                self._history = replace(self._history, all_checked_in=True)
            if is_last:
                return
            await asyncio.sleep(wait_s)
            wait_s = min(wait_s * 1.05, 4 * self._checkin.interval_s)

    async def _report_exit(self) -> None:
        """Report an exit before training to the coordinator. Resend a failure until it replies, and record it.

        If this sidecar is the coordinator, it then stays until it has sent the failure to every other launcher.
        """
        if self.launch.max_launchers == 1 or self._state.has_trained:
            return
        checkin, deadline = self._checkin, clock() + shutdown.linger_s(self._node)
        while await checkin.report() is None and clock() < deadline and self._describe().state == "failed":
            await asyncio.sleep(checkin.interval_s)
        if (me := self._describe()).state == "failed":
            if self.outcome is None and (found := launcher_policy.failure_to_record(self._state, me, checkin.reply)):
                self._record(*found)
            await until(lambda: checkin.table.failure is None or checkin.table.all_notified, deadline - clock())
