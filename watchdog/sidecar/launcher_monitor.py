"""What `meshdog run` adds to a daemon: it judges the launcher before, between and after the ranks."""

import asyncio
import os
import secrets
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from watchdog.common import launcher_env, stderr
from watchdog.core import fmt
from watchdog.core.limits import variable
from watchdog.core.mesh.wire import CheckIn
from watchdog.core.rules.deaths import ASKED_TO_LEAVE
from watchdog.core.samples import Exit
from watchdog.core.startup.launcher_table import Launcher
from watchdog.core.states import Action
from watchdog.core.verdicts import Cause, Culprit, Finding, Kind, blame
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.actions.kill import launcher_of
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.tick_interval import TICK_S
from watchdog.daemon.incidents.incident_files import incident_of
from watchdog.daemon.main import Daemon
from watchdog.daemon.ranks import stderr_writer
from watchdog.sidecar import shutdown
from watchdog.sidecar.child_command import ChildCommand
from watchdog.sidecar.launch_spec import Launch
from watchdog.sidecar.launcher_checkin import CheckInClient

_CALM_S = 1.0
_LEFT_ALONE = "This command is idle, but is not seen to wait for that, so it is left alone."


@dataclass(frozen=True)
class Outcome:
    finding: Finding
    incident: str
    reason: str


class LauncherMonitor:
    def __init__(self, node: Daemon, settings: Settings, launch: Launch, command: ChildCommand) -> None:
        self._node, self._settings, self._launch, self._command = node, settings, launch, command
        self._id = secrets.token_hex(5)
        self._muster = CheckInClient(launch, settings.peers, node.mesh, self._describe)
        self._ending: tuple[JobController, Ending] | None = None  # The latest, unless ranks have run since.
        self._ended_at = 0.0
        self._before_ranks: Outcome | None = None
        self._news = ""  # Of another task's failure. The muster forgets it if that task was its keeper.
        self._has_trained = self._is_complete = self._had_peers = self._judged = False
        node.handlers[CheckIn] = self._muster.serve

    @property
    def outcome(self) -> Outcome | None:
        if self._ending is not None:
            ending = self._ending[1]
            return Outcome(ending.finding, ending.verdict.attempt.nonce, ending.reason)
        return self._before_ranks

    async def run(self) -> None:
        """Until the command and its ranks have gone, and the other nodes know."""
        reporting = spawn(self._keep_reporting())
        while self._command.status is None:
            self._look()
            if self._should_end_command(clock()):
                await self._command.end(self._settings.limits.grace)
            calm = self._has_trained and self._ending is None
            await asyncio.wait([self._command.ended], timeout=_CALM_S if calm else TICK_S)
        for job in list(self._node.registry.jobs.values()):
            job.catch_up()
        self._look()
        self._condemn_orphans()
        await until(lambda: not shutdown.live_ranks(self._node), float("inf"))
        self._look()
        reporting.cancel()
        await asyncio.gather(shutdown.part(self._node, lambda: self._command.signalled), self._report_end())
        self._look()
        if self.outcome is not None:
            await self._command.end(self._settings.limits.grace)

    def _look(self) -> None:
        for job in self._node.registry.jobs.values():
            self._has_trained |= job.current.advanced
            self._had_peers |= job.key.world_size > 1
            for ending in job.endings.values():
                if not ending.observed and ending.began > self._ended_at:
                    self._ended_at, self._ending = ending.began, (job, ending)
        if self._ending is not None and not self._ending[1].killing and self._has_gone_on(*self._ending):
            self._ending = None

    def _has_gone_on(self, ended: JobController, ending: Ending) -> bool:
        """With a restart, with another job of the same command, or in the script that started the ended job."""
        jobs = [job for job in self._node.registry.jobs.values() if ending.verdict.finding.restart or job is not ended]
        spared = (rank for job in jobs for rank in job.ranks.values() if not rank.assignment.condemned)
        parents = {each for rank in ended.ranks.values() for each in rank.ancestors}
        return any(
            rank.exit is None
            or rank.assignment.started_at > ending.began
            or (rank.process in parents and rank.exit.status == 0)
            for rank in spared
        )

    def _should_end_command(self, now: float) -> bool:
        if self._ending is not None:
            return self._outlives_verdict(*self._ending, now)
        if self._has_trained or self._judged or self._command.signalled or self._launch.most == 1:
            self._command.stir(now)
            return False
        if any(now < job.state.paused_until for job in self._node.registry.jobs.values()):
            return False
        if (found := self._failure_elsewhere(now) or self._absence(now)) is None:
            return False
        self._record(*found)
        return self._before_ranks is not None

    def _outlives_verdict(self, job: JobController, ending: Ending, now: float) -> bool:
        """A launcher that works, or may yet restart its ranks, is left to do so."""
        if ending.killing:
            self._command.stir(now)
            return False
        limits, ranks = job.limits, job.ranks_of(ending.attempt)
        try:
            agents = {launcher_of(rank) for rank in ranks} - {None}
        except OSError:  # The next tick reads /proc again.
            return False
        if agents and any(rank.hook.identity.restarts_left for rank in ranks):
            limit_s = limits.startup
        else:
            limit_s = limits.grace + 1 if self._command.process in agents else limits.stall
        if ending.verdict.finding.restart and self._command.idle_s(limit_s, now) < limit_s:
            return False
        if ending.verdict.finding.restart:
            stderr.say(f"ending the command: it has started no new rank, and been idle for {fmt.duration(limit_s)}")
        return True

    def _failure_elsewhere(self, now: float) -> tuple[Finding, str] | None:
        """Tasks that share only their srun need not wait for each other, so this one must be seen to."""
        answer, stall_s = self._muster.answer, self._settings.limits.stall
        if answer is not None and answer.finding is not None:
            if self._launch.is_embedded or self._had_peers or self._command.agents(now):
                return answer.finding, answer.incident
            self._news = answer.finding.headline
        if self._news and self._command.idle_s(stall_s, now) >= stall_s:
            stderr.say_once(f"{self._news}. {_LEFT_ALONE}")
        return None

    def _absence(self, now: float) -> tuple[Finding, str] | None:
        """Once ranks have registered, the judge has this wait."""
        limit_s = self._settings.limits.startup
        if self._is_complete or self._node.registry.jobs or self._command.idle_s(limit_s, now) < limit_s:
            return None
        what = "launchers" if self._launch.is_torchrun else "tasks"
        headline = f"of its {what}, {self._muster.absence(self._launch.least)}, and no rank has started"
        agents = self._command.agents(now)
        embedded = self._launch.is_embedded and not self._muster.has_met_another_key
        if any(agents.values()) or not (agents or embedded):  # Only one with no workers is surely at its rendezvous.
            stderr.say_once(f"{headline}. {_LEFT_ALONE}")
            return None
        advice = "Check that those nodes ran `meshdog run` with the same key, and can reach this one."
        finding = Finding(Kind.STARTUP, headline, advice=f"{advice} To wait longer, raise {variable('startup')}.")
        return finding, self._muster.answer.incident if self._muster.answer else self._id

    def _record(self, finding: Finding, incident_id: str) -> None:
        answer, node, self._judged = self._muster.answer, self._node, True
        incident_id = incident_id or self._id  # A keeper of an earlier release may have given none.
        observed = self._observes() or (answer is not None and answer.observe)
        incident = incident_of(
            incident_id, finding, Action.OBSERVED if observed else Action.KILLED, node.name, os.geteuid()
        )
        scheduler_job = fmt.printable(launcher_env.scheduler_job(os.environ), 200)
        incident = replace(incident, job=self._launch.name, scheduler_job=scheduler_job)
        node.recorder.record(incident, senders=self._muster.line)
        reason = stderr_writer.compose(
            f"{'would end' if observed else 'ending'} job {self._launch.name}", finding, incident_id
        )
        stderr.write(reason)
        if not observed:
            self._before_ranks = Outcome(finding, incident_id, reason)
            for rank in shutdown.live_ranks(node):
                rank.mark_condemned()

    def _observes(self) -> bool:
        return self._settings.mode == "observe" or any(job.state.observe for job in self._node.registry.jobs.values())

    def _death(self) -> str:
        return f"the launcher on {self._node.name} {fmt.ending(Exit(self._command.status or None))}"

    def _has_failed(self) -> bool:
        return bool(self._command.status) and not self._command.signalled

    def _condemn_orphans(self) -> None:
        """torchrun's workers outlive it, with nobody left to restart them or to collect their status."""
        ranks = [rank for job in self._node.registry.jobs.values() for rank in job.ranks.values()]
        if not self._has_failed() or self.outcome or any(rank.process == self._command.process for rank in ranks):
            return
        for job in list(self._node.registry.jobs.values()):
            attempt = job.current
            orphans = [rank for rank in job.report(attempt).ranks if rank.alive and not rank.finished]
            if orphans and attempt.verdict is None and clock() >= job.state.paused_until:
                headline = f"{self._death()}, and left {fmt.ranks(rank.rank for rank in orphans)} behind"
                advice = "Look at the end of that launcher's output, and for what ended it."
                job.condemn(Finding(Kind.CRASH, headline, blame(*orphans), advice=advice, cause=Cause.STATUS), attempt)

    def _early_death(self) -> Finding:
        culprits = tuple(Culprit(rank, self._node.name) for rank in self._launch.ranks)
        advice = "Look at the end of that launcher's output."
        cancelled = self._command.status in ASKED_TO_LEAVE
        headline = f"{self._death()} before training began"
        return Finding(Kind.CRASH, headline, culprits, advice=advice, cancelled=cancelled)

    def _describe(self) -> Launcher:
        state: Literal["waiting", "training", "gone", "failed"] = "training" if self._has_trained else "waiting"
        me = Launcher(self._id, self._node.name, self._node.mesh.address[1], self._launch.place, state)
        me = replace(me, observe=self._observes())
        over = self._command.status is not None
        # A launcher that is still there may restart ranks that were ended.
        if (outcome := self.outcome) is not None and (over or self._before_ranks) and not self._has_trained:
            return replace(me, state="failed", finding=outcome.finding, incident=outcome.incident)
        if over and self._has_failed() and not self._has_trained:
            return replace(me, state="failed", finding=self._early_death(), incident=self._id)
        return replace(me, state="gone") if over and not self._has_trained else me

    async def _keep_reporting(self) -> None:
        pause_s = self._muster.interval_s
        while self._launch.most > 1:
            trained = self._has_trained
            answer = await self._muster.report()
            self._is_complete |= answer is not None and answer.present >= self._launch.least
            if trained:
                return
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.05, 4 * self._muster.interval_s)

    async def _report_end(self) -> None:
        """Until the muster has heard, and if it is kept here, until all have heard from it."""
        if self._launch.most == 1 or self._has_trained:
            return
        muster, deadline = self._muster, clock() + shutdown.linger_s(self._node)
        while await muster.report() is None and clock() < deadline and self._describe().state == "failed":
            await asyncio.sleep(muster.interval_s)
        if self._describe().state == "failed":
            answer = muster.answer
            if self.outcome is None and (self._launch.is_torchrun or self._had_peers):
                if answer is not None and answer.finding is not None:
                    self._record(answer.finding, answer.incident)
                elif self._launch.least == self._launch.most:
                    self._record(self._early_death(), self._id)
            await until(lambda: muster.list.failure is None or muster.list.all_told, deadline - clock())
