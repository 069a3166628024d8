"""Prometheus metrics of the jobs on this node, and of their local ranks."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from watchdog.core.mesh.wire import MemberState
from watchdog.core.report.shown_state import rank_as_if_not_paused
from watchdog.core.runs.report import Report
from watchdog.core.slowdowns.slowdown import Cause, Slowdowns
from watchdog.core.states import MOVING_S, JobStatus, RankStatus, rank_status
from watchdog.core.verdicts import CHECK_KINDS, SAVE_WARNING, Kind, Trait, kinds_with
from watchdog.daemon.alerts.alert import user_name
from watchdog.daemon.base.low_priority import give_way
from watchdog.daemon.base.tasks import in_thread, spawn
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.control.shown_jobs import has_ended, shown_jobs
from watchdog.daemon.control.shown_save import last_save
from watchdog.daemon.metrics.stall_time import JobAccount, StallTime
from watchdog.daemon.ranks.rank import Rank
from watchdog.daemon.runs.job_reports import JobReports

JOB_STATES = tuple(map(JobStatus, ("starting", "running", "stalled", "paused", "observed", "ending", "ended")))
RANK_STATES = ("starting", "running", "waiting", "working", "idle", "phase", "held", "done", "failed", "exited")

# Prometheus reserves the label `job`. `job_key` distinguishes runs that have the same name.
_JOB = ("job_name", "job_key")
_RANK = (*_JOB, "rank")
_FAMILIES = {
    "job_info": ("The job's owner and mode.", (*_JOB, "uid", "owner", "scheduler_job", "mode")),
    "job_state": ("1 for the job's current state on this node.", (*_JOB, "state")),
    "job_warning": ("Whether a warning of this kind is open.", (*_JOB, "kind")),
    "job_attempt": ("The current attempt's number.", _JOB),
    "job_attempt_start_timestamp_seconds": ("When the attempt's first process on this node started.", _JOB),
    "job_attempts": ("The job's attempts so far, including those before a requeue.", _JOB),
    # A gauge, because time moves from `training` to `redone` when steps are lost.
    "job_time_seconds": ("The part of the job's wall time that went on this, over all attempts.", (*_JOB, "part")),
    "job_slowdown_ratio": ("The share of training time that removing this cause would save.", (*_JOB, "cause")),
    "job_last_save_step": ("The step of the last good save that every rank confirmed.", _JOB),
    "job_last_save_age_seconds": ("Time since the last save was confirmed.", _JOB),
    "job_steps_since_last_save": ("Steps that the job has made since the last save.", _JOB),
    "job_world_size": ("Ranks that the job should have.", _JOB),
    "job_ranks_seen": ("The job's ranks on this node and on its peers.", _JOB),
    "job_local_ranks": ("The job's ranks on this node that are in this state.", (*_JOB, "state")),
    "job_peers": ("Other nodes that have ranks of the job and are not lost.", _JOB),
    "job_peers_suspected": ("Peers that have recently missed probes.", _JOB),
    "job_peers_lost": ("Other nodes that stopped answering without a leave message.", _JOB),
    "job_stall_gpu_seconds_total": ("GPU time that the job has lost to stalls on this node.", _JOB),
    "job_stall_rank_seconds_total": ("Time that the job's ranks on this node have lost to stalls.", _JOB),
    "rank_up": ("Whether the rank's process is alive.", _RANK),
    "rank_state": ("1 for the rank's current state.", (*_RANK, "state")),
    "rank_step": ("The last beat's step. With no beat() in the script, meshdog's count since the launch.", _RANK),
    "rank_step_duration_seconds": ("The mean time of recent steps.", _RANK),
    "rank_beats_total": ("Beats of the rank's process.", _RANK),
    "rank_beat_age_seconds": ("Time since the last beat.", _RANK),
    # The next two are gauges, because with NCCL a send or receive can make the numbers go down.
    "rank_collectives_enqueued": ("The last enqueued collective's number, summed over the rank's groups.", _RANK),
    "rank_collectives_completed": ("The last completed collective's number, summed over the rank's groups.", _RANK),
    "rank_collective_pending": ("Whether the rank has a collective in progress.", _RANK),
    "rank_collective_age_seconds": ("Time since a collective was last enqueued or completed.", _RANK),
    "rank_gpu_info": ("A GPU that the rank uses.", (*_RANK, "uuid")),
}

Series = tuple[str, tuple[str, ...], float]  # A family's name, the labels after the job's or rank's, and a value.
_Values = dict[str, dict[tuple[str, ...], float]]  # By family, and then by labels.


def key_of(job: JobController) -> str:
    """Return the job's `job_key` label, which is the same on all its nodes."""
    return job.key.short_id(job.gossip.hosts)


class JobMetrics:
    """Exports the metrics in `_FAMILIES` for each job and each of its local ranks."""

    def __init__(self, registry: Registry, stall_time: StallTime, reports: JobReports) -> None:
        self._registry, self._stall_time, self._reports = registry, stall_time, reports
        self._owners = OwnerNames()

    async def read(self) -> Iterator[Metric]:
        """Read the jobs. The result builds their metrics as it is iterated, which another thread may do."""
        # Keyed by labels to drop duplicates: local ranks that spell the rendezvous differently give two jobs one key.
        values: _Values = {name: {} for name in _FAMILIES}
        jobs = await shown_jobs(self._registry.jobs.values())
        reports = await self._reports.recent(jobs)
        for job in jobs:
            await give_way()
            self._add_job(values, job, reports.get(job), time.monotonic())
        return _families(values)

    def _add_job(self, values: _Values, job: JobController, report: Report | None, now: float) -> None:
        labels, account = (job.name, key_of(job)), self._stall_time.jobs.get(job) or JobAccount()
        states = {rank: rank_state(job, rank, now) for rank in job.ranks_of(job.current)}
        series = _job_series(job, self._owners.get(job.key.uid), Counter(states.values()), account, now)
        for name, more_labels, value in (*series, *_report_series(report)):
            values[name].setdefault((*labels, *more_labels), value)
        for rank, state in states.items():
            for name, more_labels, value in _rank_series(rank, state, account, now):
                values[name].setdefault((*labels, str(rank.assignment.rank), *more_labels), value)


def _families(values: _Values) -> Iterator[Metric]:
    for name, (help_text, label_names) in _FAMILIES.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"meshdog_{name}", help_text, labels=label_names)
        for series, value in values[name].items():
            family.add_metric(series, value)
        yield family


class OwnerNames:
    """A cache of user names. It looks them up in a thread, so that a scrape never blocks."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def get(self, uid: int) -> str:
        """Return the name, or "" until a look-up has found it. A failed look-up is repeated at the next call."""
        if uid not in self._names:
            self._names[uid] = ""
            spawn(self._look_up(uid))
        return self._names[uid]

    async def _look_up(self, uid: int) -> None:
        with contextlib.suppress(OSError, MemoryError):
            self._names[uid] = await in_thread(partial(user_name, uid))
        if not self._names[uid]:
            del self._names[uid]


def _job_series(
    job: JobController, owner: str, states: Counter[str], account: JobAccount, now: float
) -> Iterator[Series]:
    members = job.state.members
    ranks, warnings = job.ranks_of(job.current), {warning.finding.kind for warning in job.warnings.active}
    state = _job_state(job, warnings, now)
    peer_states = Counter(peer.state for peer in map(members.by_id.__getitem__, members.not_alive_since) if peer.ranks)
    yield "job_info", (str(job.key.uid), owner, job.scheduler_job, "observe" if job.state.observe else "enforce"), 1
    yield from (("job_state", (option.value,), option is state) for option in JOB_STATES)
    yield from (("job_local_ranks", (option,), states[option]) for option in RANK_STATES)
    yield from (("job_warning", (kind.value,), kind in warnings) for kind in kinds_with(Trait.JOB_WARNING))
    yield "job_warning", (SAVE_WARNING,), bool(job.saves.warnings)
    yield from (("job_warning", (kind,), kind in job.checks.warnings.incidents) for kind in CHECK_KINDS)
    yield "job_attempt", (), job.current.id.number
    shares = shares_by_cause(job.slowdowns.get(job.current, Slowdowns()))
    yield from (("job_slowdown_ratio", (cause,), share) for cause, share in shares.items())
    if ranks:
        age_s = now - min(rank.assignment.started_at for rank in ranks)
        yield "job_attempt_start_timestamp_seconds", (), round(time.time() - age_s)
    if (save := last_save(job, now)) is not None:
        yield "job_last_save_age_seconds", (), save.age_s
        yield "job_steps_since_last_save", (), save.steps_since
        if save.step is not None:
            yield "job_last_save_step", (), save.step
    yield "job_world_size", (), job.key.world_size
    yield "job_ranks_seen", (), min(members.rank_count, job.key.world_size)
    yield "job_peers", (), members.nodes_with_ranks - bool(members.me.ranks)
    yield "job_peers_suspected", (), peer_states[MemberState.SUSPECT]
    yield "job_peers_lost", (), peer_states[MemberState.LOST]
    yield "job_stall_gpu_seconds_total", (), account.total.gpu_s
    yield "job_stall_rank_seconds_total", (), account.total.rank_s


def _report_series(report: Report | None) -> Iterator[Series]:
    if report is not None:
        yield "job_attempts", (), report.attempts
        yield from (("job_time_seconds", (part,), part_s) for part, part_s in report.seconds.by_part().items())


def shares_by_cause(slowdowns: Slowdowns) -> dict[str, float]:
    """Return a share for every cause, or none if no steps were compared. A later release's causes count as unknown."""
    if not slowdowns.steps:
        return {}
    shares = dict.fromkeys(Cause.ALL, 0.0)
    for found in slowdowns.found:
        shares[found.cause if found.cause in shares else Cause.UNKNOWN] += found.share
    return shares


def _job_state(job: JobController, warnings: set[Kind], now: float) -> JobStatus:
    current = job.current
    ending = job.endings.get(current)
    if has_ended(job):
        return JobStatus.ENDED
    if ending is not None:
        return JobStatus.OBSERVED if ending.observed else JobStatus.ENDING
    if now < job.state.paused_until:
        return JobStatus.PAUSED
    if Kind.STALL in warnings:
        return JobStatus.STALLED
    return JobStatus.RUNNING if current.advanced or job.state.trained else JobStatus.STARTING


def _rank_series(rank: Rank, state: str, account: JobAccount, now: float) -> Iterator[Series]:
    heartbeat = rank.timers.heartbeat
    yield "rank_up", (), rank.alive
    yield from (("rank_state", (option,), option == state) for option in RANK_STATES)
    yield "rank_beats_total", (), heartbeat.beats
    yield "rank_beat_age_seconds", (), now - rank.timers.beat_at
    if heartbeat.step is not None:
        yield "rank_step", (), heartbeat.step
    if rank in account.ranks and (step_s := account.ranks[rank].step_time.step_s) is not None:
        yield "rank_step_duration_seconds", (), step_s
    if (counters := rank.timers.counters(now)) is not None:
        yield "rank_collectives_enqueued", (), counters.enqueued
        yield "rank_collectives_completed", (), counters.completed
        yield "rank_collective_pending", (), counters.pending
        yield "rank_collective_age_seconds", (), counters.changed_s
    yield from (("rank_gpu_info", (uuid,), 1) for uuid in rank.gpus.uuids)


def rank_state(job: JobController, rank: Rank, now: float) -> str:
    """Return the rank's `state` label. It reads /proc only during a pause, unlike `Rank.report`."""
    timers, verdict = rank.timers, job.current.verdict
    if not rank.alive and verdict is not None and verdict.finding.is_stop:  # Its status of 75 is no failure.
        return "exited"
    report = replace(timers.report(0, now), error=rank.hook.error, abort=rank.hook.abort, exit=rank.exit)
    if rank.alive and now < job.state.paused_until:  # A pause keeps restarting the timers.
        report = rank_as_if_not_paused(
            replace(report, process=rank.process_state(), responsive=timers.hook_is_ticking())
        )
    is_stopped = timers.stopped and report.quiet_s >= MOVING_S
    status = rank_status(report, report.waiting and timers.hook_is_ticking(), is_stopped)
    if status is RankStatus.DONE and not rank.alive:
        return "exited"
    return {RankStatus.DEAD: "failed", RankStatus.STOPPED: "held"}.get(status, status.value)
