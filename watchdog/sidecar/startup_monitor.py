"""Watching the job's other launchers until training begins, for one that fails or never starts."""

import asyncio
import os
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from watchdog.common import launcher_env, stderr
from watchdog.core import fmt
from watchdog.core.incident import Incident
from watchdog.core.mesh.wire import Address, CheckIn, Request
from watchdog.core.processes import launcher_policy
from watchdog.core.processes.launcher_policy import LauncherState, Outcome
from watchdog.core.startup.launch import Launch
from watchdog.core.startup.launcher_table import CheckInReply, Launcher
from watchdog.core.states import Action
from watchdog.core.verdicts import Finding
from watchdog.daemon.base.tasks import clock, until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.incidents.incident_files import incident_of
from watchdog.daemon.main import Daemon
from watchdog.daemon.net.mesh_transport import caller_host
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.restarts.voting import Leader
from watchdog.sidecar import shutdown
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.command_verdicts import CommandVerdicts
from watchdog.sidecar.launcher_checkin import CheckInClient

_PEERS_S = 120  # The longest wait for other tasks to import torch and join a process group.
_NOT_ENDED = "This command is idle, but may not be waiting for the others, so it is not ended."


class StartupMonitor:
    """Checks in with the other launchers, and records a verdict if one has failed or is missing."""

    def __init__(
        self,
        node: Daemon,
        settings: Settings,
        launch: Launch,
        peers: Sequence[Address],
        command: ChildCommand,
        verdicts: CommandVerdicts,
    ) -> None:
        self._node, self._settings, self._launch = node, settings, launch
        self._command, self._verdicts = command, verdicts
        self._id = secrets.token_hex(5)
        self._checkin = CheckInClient(launch, peers, node.mesh, self._describe)
        self._all_checked_in = self._has_own_verdict = self._is_leaving = False
        self._other_failure = ""  # Another launcher's failure. Kept, as replies lose it if the coordinator exits.
        node.handlers[CheckIn] = self._serve

    async def _serve(self, request: Request) -> CheckInReply | None:
        """Answer a check-in. One that comes after a failure must learn of its alert before this sidecar exits."""
        if isinstance(request, CheckIn) and request.launch == self._launch.label and self._has_own_verdict:
            await self._node.alerts.election.add_late_peer((caller_host.get(), request.launcher.port))
        return await self._checkin.serve(request)

    @property
    def state(self) -> LauncherState:
        verdicts = self._verdicts
        return LauncherState(
            self._launch,
            self._node.name,
            status=self._command.status,
            signalled=self._command.signalled,
            has_trained=verdicts.has_trained,
            had_peers=verdicts.had_peers,
            all_checked_in=self._all_checked_in,
            has_own_verdict=self._has_own_verdict,
            own_outcome=verdicts.on_launcher[0] if verdicts.on_launcher is not None else None,
            early_error=self._command.early_error,
        )

    def leader(self) -> Leader | None:
        """Return the leader for a vote among all of the launchers, if it is known how many there are."""
        if self._launch.is_local:
            return Leader(self._id, self._node.name, self._node.mesh.address, self._id, 1, {self._id: self._node.name})
        return self._checkin.leader()

    def latest_reply(self) -> CheckInReply:
        """Return the coordinator's latest reply. The coordinator itself knows more, once it has stopped checking in."""
        reply = self._checkin.reply or CheckInReply(0)
        is_coordinator = reply.coordinator is not None and reply.coordinator.id == self._id
        return self._checkin.table.add_restart_facts(reply) if is_coordinator else reply

    def check(self, now: float) -> bool:
        """Return whether to end the command now, recording a verdict if another launcher failed or is missing."""
        if not self.state.is_starting:
            self._command.reset_idle_time(now)
            return False
        if any(now < job.state.paused_until for job in self._verdicts.jobs):
            return False
        if (found := self._check_for_failed_launcher(now) or self._check_for_missing_launchers(now)) is None:
            return False
        self._record(*found)
        return self._verdicts.on_launcher is not None

    def _check_for_failed_launcher(self, now: float) -> tuple[Finding, str] | None:
        """Return another launcher's failure and its incident id, if this command depends on that launcher."""
        reply, stall_s = self._checkin.reply, self._settings.limits.stall
        if reply is not None and reply.finding is not None:
            if self.state.needs_other_launchers or self._command.launchers(now):
                return reply.finding, reply.incident
            self._other_failure = reply.finding.headline
        if self._other_failure and self._command.idle_s(stall_s, now) >= stall_s:
            stderr.print_notice_once(f"{self._other_failure}. {_NOT_ENDED}")
        return None

    def _check_for_missing_launchers(self, now: float) -> tuple[Finding, str] | None:
        """Return a finding and its incident id, if the `startup` timeout passed with launchers missing."""
        checkin, launch, startup_s = self._checkin, self._launch, self._settings.limits.startup
        # Once a rank has registered there is a job, and the judge times its start-up.
        if self._all_checked_in or self._verdicts.jobs or self._command.idle_s(startup_s, now) < startup_s:
            return None
        finding = launcher_policy.missing_launchers(launch, checkin.format_missing())
        has_workers = self._command.launchers(now).values()
        if launcher_policy.is_at_rendezvous(launch, has_workers, checkin.has_met_another_key):
            return finding, checkin.reply.incident if checkin.reply else self._id
        stderr.print_notice_once(f"{finding.headline}. {_NOT_ENDED}")
        return None

    def _record(self, finding: Finding, incident_id: str) -> None:
        """Store and print a verdict about a launcher. Except in observe mode, it becomes the outcome."""
        reply, node, name = self._checkin.reply, self._node, self._launch.name
        self._has_own_verdict, restarts = True, node.registry.host.restarts
        incident_id = incident_id or self._id  # A coordinator of an earlier release may have sent none.
        observed = self._observes() or (reply is not None and reply.observe)
        action = Action.OBSERVED if observed else Action.KILLED
        incident = incident_of(incident_id, finding, action, node.name, os.geteuid())
        scheduler_job = fmt.printable(launcher_env.scheduler_job(os.environ), 200)
        incident = replace(incident, job=name, scheduler_job=scheduler_job, attempt=restarts.used + 1)
        incident = replace(incident, array_task=fmt.printable(launcher_env.array_task(os.environ), 200))
        incident = replace(incident, next_step=restarts.decide(incident))
        self.store(incident)
        verb = "would end" if observed else "ending"
        reason = stderr_writer.format_incident(f"{verb} job {name}", incident)
        stderr.print_message(reason)
        if not observed:
            self._verdicts.on_launcher = Outcome(finding, incident_id, reason), incident
            for rank in shutdown.live_ranks(node):
                rank.mark_condemned()

    def store(self, incident: Incident, earlier: Incident | None = None) -> None:
        self._node.recorder.record(incident, earlier, self._checkin.sender_order)

    def _observes(self) -> bool:
        return self._settings.mode == "observe" or any(job.state.observe for job in self._verdicts.jobs)

    def _describe(self) -> Launcher:
        """Return this launcher's current check-in."""
        me = Launcher(self._id, self._node.name, self._node.mesh.address[1], self._launch.index)
        if self._verdicts.host.restarts.allowed:
            me = replace(me, has_restarts=True, has_peers=self._verdicts.had_peers, is_leaving=self._is_leaving)
        return launcher_policy.check_in(self.state, replace(me, observe=self._observes()), self._verdicts.outcome)

    async def keep_checking_in(self) -> None:
        """Check in, less and less often, and stop after the first check-in that reports training."""
        wait_s = self._checkin.interval_s
        while self._launch.max_launchers > 1:
            is_last = self._verdicts.has_trained
            reply = await self._checkin.report()
            self._all_checked_in |= reply is not None and reply.present >= self._launch.min_launchers
            if is_last:
                return
            await asyncio.sleep(wait_s)
            wait_s = min(wait_s * 1.05, 4 * self._checkin.interval_s)

    async def report_exit(self) -> None:
        """Report an exit before training to the coordinator. Resend a failure until it replies, and record it.

        If this sidecar is the coordinator, it then stays until it has sent the failure to every other launcher.
        """
        if self._launch.max_launchers == 1 or self._verdicts.has_trained:
            return
        checkin, deadline = self._checkin, clock() + shutdown.linger_s(self._node)
        while await checkin.report() is None and clock() < deadline and self._describe().state == "failed":
            await asyncio.sleep(checkin.interval_s)
        if (me := self._describe()).state == "failed":
            deadline += await self._wait_to_learn_of_peers()
            found = launcher_policy.failure_to_record(self.state, me, checkin.reply)
            if self._verdicts.outcome is None and found:
                self._record(*found)
            if me.has_restarts and self._verdicts.outcome is None:
                self._is_leaving = True
                await checkin.report()
            await self._wait_until_all_know(deadline)

    async def _wait_until_all_know(self, deadline: float) -> None:
        """If this sidecar has the failure as a coordinator, wait until it has reached every other launcher."""
        checkin = self._checkin

        def all_know() -> bool:
            return checkin.table.failure is None or checkin.table.all_notified

        # This launcher may have failed before the real coordinator had started. After a signal it stops looking,
        # because whoever sent that may be about to launch the job again.
        while clock() < deadline:
            if await until(all_know, checkin.interval_s):
                return
            if self._command.signalled:
                break
            reply = await checkin.report()
            if reply is not None and reply.coordinator is not None and reply.coordinator.id != self._id:
                return
        await until(all_know, deadline - clock())

    async def _wait_to_learn_of_peers(self) -> float:
        """Keep checking in while a restart may turn out to need this task. Return for how long that was."""
        checkin, began = self._checkin, clock()
        while launcher_policy.may_learn_of_peers(self.state, checkin.reply) and not self._observes():
            await asyncio.sleep(checkin.interval_s)
            if clock() - began >= min(self._settings.limits.stall, _PEERS_S) or await checkin.report() is None:
                break
        return clock() - began
