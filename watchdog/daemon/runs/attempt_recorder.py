"""Keeps the record of one attempt on this node up to date, from its ranks and its verdict."""

import contextlib
import copy
import math
import os
import signal
import time
from typing import NamedTuple

from msgspec.structs import replace

from collectors.processes import Process
from watchdog.common.save_protocol import WAIT_PHASE
from watchdog.common.shm_layout import EXIT_RETRY
from watchdog.core.incident import Incident
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.rules.deaths import is_bad_exit
from watchdog.core.runs import commands
from watchdog.core.runs.meter import Reading
from watchdog.core.runs.record import FORMAT, MAX_INCIDENTS, RunRecord
from watchdog.core.runs.report import Outcome, Part
from watchdog.core.samples import Phase
from watchdog.core.verdicts import PREEMPTED, Kind, Trait
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.ranks.rank import Rank
from watchdog.daemon.runs.record_files import short_hash

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_STOP_STATUSES = {EXIT_RETRY, *(-number for number in _STOP_SIGNALS), *(128 + number for number in _STOP_SIGNALS)}
_STEPS_TO_GO_ON = 2  # As in `core/mesh/attempts.py`: the first may have begun in the earlier attempt.


class Origin(NamedTuple):
    """What a record says about the daemon that writes it."""

    daemon: tuple[str, int, int]
    launcher: str = ""  # An id of its `meshdog run`.
    launched_at: float | None = None  # When that started its command, if no rank has been seen since.
    launch: int = 0  # How often it has started its command.


class AttemptRecorder:
    """Follows one launch's processes. That is one attempt, unless they outlive a verdict that was only observed."""

    def __init__(self, job: JobController, attempt: LocalAttempt, rank: Rank, origin: Origin) -> None:
        self.job, self.attempts, self.ranks = job, [attempt], {rank.assignment.rank: rank}
        self.file_name, self.written_at = "", -math.inf
        self.held_readings: list[Reading] | None = None  # Set while an earlier daemon's record is being looked for.
        self._machine, self._lead, self._began = origin.daemon[0], rank, rank.assignment.started_at
        self._was_cancelled = False
        self._observed: Ending | None = None
        self._copy: RunRecord | None = None
        self._read_at, self._beats_before = self._began, job.state.beats
        identity, command = rank.hook.identity, short_hash(rank.command_line)
        parent = [self._id_of(process) for process in rank.ancestors[:1]] if identity.has_torchrun else []
        plain_command, folder = (text and short_hash(text) for text in _command_and_folder(rank))
        self.record = RunRecord(
            format=FORMAT,
            id=attempt.id.random_id,
            job=job.name,
            is_named=bool(identity.name),
            uid=job.key.uid,
            node=job.host.node,
            world_size=job.key.world_size,
            scheduler_job=job.scheduler_job if identity.scheduler_job else "",
            requeues=identity.requeues,
            command=command,
            plain_command=plain_command,
            folder=folder,
            launch=origin.launch,
            launchers=tuple(filter(None, (*parent, origin.launcher, f"{job.state.member_id}-{command}"))),
            process=self._id_of(rank.process),
            daemon=origin.daemon,
            started=time.time() - (time.monotonic() - self._began),
            launch_s=0 if origin.launched_at is None else max(0, self._began - origin.launched_at),
        )

    def _id_of(self, process: Process) -> str:
        return f"{self._machine}-{process.pid}-{process.started}"

    @property
    def is_running(self) -> bool:
        return self.record.outcome == Outcome.RUNNING

    @property
    def state(self) -> tuple[object, ...]:
        """Values whose change should be stored at once."""
        ending = self._ending()
        return self.is_running, self.attempts[0].id, self.job.name, ending and ending.finding, self.record.meter.saves

    def takes(self, rank: Rank, attempt: LocalAttempt) -> bool:
        """Return whether a new rank, which is in `attempt`, was launched together with this record's."""
        self._drop_withdrawn()
        if rank.assignment.rank in self.ranks:
            return False
        return attempt in self.attempts or (self._ending() is None and any(r.alive for r in self.ranks.values()))

    def add(self, rank: Rank) -> None:
        self.ranks[rank.assignment.rank] = rank
        self.record.outcome = Outcome.RUNNING  # The others may have exited before this slow starter registered.

    def _drop_withdrawn(self) -> None:
        """Drop the processes that have turned out to be launchers, or ranks of another job."""
        for number, rank in list(self.ranks.items()):
            if rank.alive and self.job.ranks.get(rank.assignment) is not rank:
                del self.ranks[number]

    def continue_from(self, stored: list[RunRecord]) -> RunRecord | None:
        """Take over the record that an earlier daemon kept of these processes, if there is one, and return it."""
        ranks = {self._id_of(rank.process): rank for rank in self.ranks.values()}
        readings, self.held_readings = self.held_readings or [], None
        if (old := next((record for record in stored if record.process in ranks), None)) is not None:
            new, self._began = self.record, ranks[old.process].assignment.started_at
            launchers = tuple(dict.fromkeys((*new.launchers, *old.launchers)))[:8]
            self.record = replace(old, daemon=new.daemon, launchers=launchers, outcome=Outcome.RUNNING)
            if readings:
                self.record.meter.unwatched_s += max(0, readings[0].at_s - self._began - old.meter.last.at_s)
        for reading in readings:
            self.record.meter.record(replace(reading, at_s=reading.at_s - self._began))
        return old

    def update(self, now: float, is_latest: bool) -> None:
        """Read the ranks, if any still runs, and take note of a verdict."""
        meter = self.record.meter
        if self.is_running:
            self._drop_withdrawn()
            living = [rank for rank in self.ranks.values() if rank.alive]
            if is_latest and self.job.current is not self.attempts[-1] and self._have_gone_on(living):
                self.attempts = [self.attempts[0], self.job.current]
            if self.held_readings is not None:
                self.held_readings.append(self._read(living, now, 0))
                return
            reading = self._read(living, now, self._began)
            self._record_any_verdict(reading)
            meter.record(reading)
            if (observed := self._ending(observed=True)) is not self._observed:
                self._observed = observed
                if observed is not None and observed.finding.kind.has(Trait.STALL_TIME):
                    meter.record_observed_stall()
            self._was_cancelled |= self.job.state.members.me.cancelled
            if not living:
                self.record.outcome = self._outcome()
        else:  # These ranks have left, and the others may wait until a verdict.
            self._record_any_verdict(meter.last)

    def _record_any_verdict(self, nearest: Reading) -> None:
        if self.record.meter.after_verdict is None and (ending := self._ending()) is not None:
            self.record.meter.record_verdict(ending.began - self._began, nearest)

    def _have_gone_on(self, living: list[Rank]) -> bool:
        """Return whether these processes are the current attempt's, and not just left over from an earlier one."""
        current = self.job.current
        if self._ending() or not all(current.assignments.get(r.assignment.rank) is r.assignment for r in living):
            return False
        return any(current.verdict or rank.assignment.steps >= _STEPS_TO_GO_ON for rank in living)

    def _read(self, living: list[Rank], now: float, began: float) -> Reading:
        job, beating = self.job, (rank for rank in living if rank.timers.heartbeat.beats)
        if not self._lead.alive and self._lead.timers.heartbeat.beats > self.record.meter.last.beats:
            beating = (rank for rank in [self._lead])  # Its last steps have not been counted yet.
        self._lead = min(beating, key=lambda rank: rank.assignment.rank, default=self._lead)
        lead, everyone = self._lead.timers.heartbeat, [rank.timers.heartbeat for rank in self.ranks.values()]
        phases = [phase for rank in living if (phase := _phase_of(rank)) is not None]
        phase = max(phases, key=lambda phase: _part_of(phase) == Part.SAVING, default=None)
        peer_phase, self._read_at = job.gossip.peers.phase_since(self._read_at), now
        stall = next((each.finding for each in job.warnings.active if each.finding.kind is Kind.STALL), None)
        moving, beats = [lead] if lead.beats else everyone, lead.beats or self._others_beats()
        # The flag lags by a tick of the hook, but an optimizer's step sets the step at once.
        counts_collectives = lead.beats_are_collectives and lead.automatic and lead.step is None
        return Reading(
            now - began,
            beats,
            lead.automatic_beats,
            counts_collectives if lead.beats else beats > 0,
            None if lead.automatic else lead.step,
            sum(each.beats + each.collective_changes + each.replays + each.phase_changes for each in moving),
            phase.name if phase else None,
            _part_of(phase) if phase else Part.TRAINING,
            any(phase.protected for phase in phases),
            sum(each.phase_changes for each in everyone),
            max((each.saves for each in everyone), default=0),
            max((each.protected_s for each in everyone), default=0),
            _part_of(peer_phase) if peer_phase else "",
            stall.budget if stall else "",
            now < job.state.paused_until,
            max((rank.timers.behind_s for rank in living if rank.timers.heartbeat.beats), default=0),
        )

    def _others_beats(self) -> int:
        """Return a count that rises as other nodes' ranks beat. It stands in for steps if no rank here beats."""
        if not self.attempts[-1].advanced:
            self._beats_before = self.job.state.beats
        return self.job.state.beats - self._beats_before

    def _ending(self, observed: bool = False) -> Ending | None:
        endings = filter(None, map(self.job.endings.get, reversed(self.attempts)))
        return next((ending for ending in endings if ending.observed == observed), None)

    def _outcome(self) -> str:
        """Return how the attempt has ended, once no rank is left here."""
        if (ending := self._ending()) is not None:
            finding = ending.finding
            if finding.kind is Kind.TEARDOWN:
                return Outcome.FINISHED
            is_stop = finding.cancelled or finding.kind is Kind.MANUAL or finding.kind_name == PREEMPTED
            return Outcome.STOPPED if is_stop else Outcome.FAILED
        statuses = {rank.exit.status for rank in self.ranks.values() if rank.exit and is_bad_exit(rank.exit)}
        if self._was_cancelled or (statuses and statuses <= _STOP_STATUSES):
            return Outcome.STOPPED
        return Outcome.FAILED if statuses else Outcome.FINISHED

    def record_launch_failure(self, incident: Incident) -> None:
        """Record the verdict of `meshdog run` on the job's launchers, which is not one on its ranks."""
        self.describe()
        if not self.record.kind:
            self.record.outcome, self.record.verdict = Outcome.FAILED, incident.id
            self.record.kind, self.record.headline = incident.kind, incident.headline

    def describe(self) -> RunRecord:
        """Bring the rest of the record up to date, and return it. This costs too much to do at every tick."""
        job, record, ranks = self.job, self.record, self.ranks.values()
        if record.id != (new_id := self.attempts[0].id.random_id):
            record.id, record.aliases = new_id, tuple({*record.aliases[-7:], record.id} - {new_id})
        record.job, record.address = job.name, job.address
        record.first_rank = min(self.ranks, default=record.first_rank)
        if self.is_running and ranks:
            record.set_timeouts(job.limits)
            record.nodes = max(record.nodes, len({job.host.node, *(peer.node for peer in job.state.members.present())}))
            gpus = len({uuid for rank in ranks for uuid in rank.gpus.used})
            record.gpus = round(gpus * record.world_size / len(ranks)) if gpus else record.gpus
        elif not self.is_running and (self._ending() or not record.kind):
            record.outcome = self._outcome()
        lead = self._lead.timers.heartbeat
        record.is_exiting = lead.done or lead.groups_destroyed or record.outcome == Outcome.FINISHED
        self._describe_verdict()
        for attempt in self.attempts:
            record.slowdowns = job.slowdowns.get(attempt, record.slowdowns)
            verdict = [attempt.verdict.attempt.random_id] if attempt.verdict else []
            known = (each for each in record.incidents if each not in attempt.random_ids)
            record.incidents = tuple(dict.fromkeys((*known, *job.warning_ids.get(attempt, ()), *verdict)))
        if record.verdict and record.verdict not in record.incidents:
            record.incidents += (record.verdict,)
        record.incidents = record.incidents[-MAX_INCIDENTS:]
        return record

    def copy_record(self) -> RunRecord:
        """Return the record, up to date, as a copy that never changes. Another thread may read it."""
        if self._copy is None or self._copy != self.describe():
            self._copy = copy.deepcopy(self.describe())
        return self._copy

    def _describe_verdict(self) -> None:
        record, job = self.record, self.job
        has_failed = record.outcome in (Outcome.FAILED, Outcome.STOPPED)
        if (ending := self._ending() or (self._ending(observed=True) if has_failed else None)) is not None:
            finding, record.verdict = ending.finding, ending.verdict.attempt.random_id
            record.kind, record.headline = finding.kind_name, finding.headline
            record.is_stall = finding.kind.has(Trait.STALL_TIME)
        elif record.outcome == Outcome.STOPPED and job.saves.has_stored and job.current is self.attempts[-1]:
            record.kind, record.headline, record.verdict = PREEMPTED, "it was told to stop", job.current.id.random_id
        elif not record.kind:
            record.is_stall = self.is_running and bool(record.meter.last.warned_timeout)


def _command_and_folder(rank: Rank) -> tuple[str, str]:
    arguments, folder = [], ""
    with contextlib.suppress(OSError):
        arguments = rank.process.arguments()
        if "--multiprocessing-fork" in arguments and rank.ancestors:  # Only its parent has the script's arguments.
            arguments = rank.ancestors[0].arguments()
        folder = os.readlink(f"/proc/{rank.process.pid}/cwd")
    return commands.describe(arguments, folder)


def _phase_of(rank: Rank) -> Phase | None:
    heartbeat = rank.timers.heartbeat
    return heartbeat.phase or (Phase("debugger") if heartbeat.debugger else None)


def _part_of(phase: Phase) -> str:
    """Return what a phase counts as. Another node sends only the start of its name."""
    is_waiting_to_save = len(phase.name) >= len("waiting for the other") and WAIT_PHASE.startswith(phase.name)
    return Part.SAVING if phase.protected or is_waiting_to_save else Part.PHASES
