"""Prometheus metrics of the jobs on this node, and of their ranks here."""

import pwd
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.core.fmt import printable
from watchdog.core.mesh.wire import MemberState
from watchdog.core.states import MOVING_S, JobStatus, RankStatus, rank_status
from watchdog.core.verdicts import Kind, Trait, kinds_with
from watchdog.daemon.base.tasks import in_thread, spawn
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.control.shown_jobs import has_ended, shown_jobs
from watchdog.daemon.metrics.stall_time import JobAccount, StallTime
from watchdog.daemon.ranks.rank import Rank

JOB_STATES = tuple(map(JobStatus, ("starting", "running", "stalled", "paused", "observed", "ending", "ended")))
RANK_STATES = ("starting", "running", "waiting", "working", "idle", "phase", "held", "done", "failed", "exited")

# Prometheus keeps the label `job` for itself. The key tells apart runs that share a name.
_JOB = ("job_name", "job_key")
_RANK = (*_JOB, "rank")
_FAMILIES = {
    "job_info": ("Whose it is, and whether it may be ended.", (*_JOB, "uid", "owner", "scheduler_job", "mode")),
    "job_state": ("1 for the state that it is in, as this node sees it.", (*_JOB, "state")),
    "job_warning": ("Whether a warning of this kind is open.", (*_JOB, "kind")),
    "job_attempt": ("The number of its attempt.", _JOB),
    "job_attempt_start_timestamp_seconds": ("When the attempt's first process on this node began.", _JOB),
    "job_world_size": ("Ranks that the job should have.", _JOB),
    "job_ranks_seen": ("Its ranks on this node and on its peers.", _JOB),
    "job_local_ranks": ("Its ranks on this node that are in this state.", (*_JOB, "state")),
    "job_peers": ("Other nodes that have its ranks and are not lost.", _JOB),
    "job_peers_suspected": ("Peers that have lately missed probes.", _JOB),
    "job_peers_lost": ("Other nodes that fell silent without a goodbye.", _JOB),
    "job_stall_gpu_seconds_total": ("GPU time that it has lost to stalls on this node.", _JOB),
    "job_stall_rank_seconds_total": ("Time that its ranks on this node have lost to stalls.", _JOB),
    "rank_up": ("Whether the rank's process lives.", _RANK),
    "rank_state": ("1 for the state that it is in.", (*_RANK, "state")),
    "rank_step": ("The step of the last beat.", _RANK),
    "rank_step_duration_seconds": ("What a step has lately taken.", _RANK),
    "rank_beats_total": ("Beats of the rank's process.", _RANK),
    "rank_beat_age_seconds": ("Time since the last beat.", _RANK),
    # Gauges: with NCCL, send and receive can make the numbers go down.
    "rank_collectives_enqueued": ("The last numbers enqueued, summed over the rank's groups.", _RANK),
    "rank_collectives_completed": ("The last numbers completed, summed likewise.", _RANK),
    "rank_collective_pending": ("Whether the rank has a collective under way.", _RANK),
    "rank_collective_age_seconds": ("Time since one was last enqueued or completed.", _RANK),
    "rank_gpu_info": ("A GPU that the rank uses.", (*_RANK, "uuid")),
}

Series = tuple[str, tuple[str, ...], float]  # A family, the labels that follow the job's or the rank's, and a value.


def key_of(job: JobController) -> str:
    return job.key.short(job.gossip.hosts)


class JobMetrics(Collector):
    def __init__(self, registry: Registry, losses: StallTime) -> None:
        self._registry, self._losses = registry, losses
        self._owners = OwnerNames()

    def collect(self) -> Iterator[Metric]:
        now = time.monotonic()
        # By labels, since ranks here that spell the rendezvous differently are two jobs under one key.
        values: dict[str, dict[tuple[str, ...], float]] = {name: {} for name in _FAMILIES}
        for job in shown_jobs(self._registry.jobs.values()):
            labels, account = (job.name, key_of(job)), self._losses.jobs.get(job) or JobAccount()
            for name, more, value in (self._info(job), *_of_job(job, account, now)):
                values[name].setdefault((*labels, *more), value)
            for rank in job.ranks_of(job.current):
                for name, more, value in _of_rank(rank, account, now):
                    values[name].setdefault((*labels, str(rank.assignment.rank), *more), value)
        for name, (meaning, label_names) in _FAMILIES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"meshdog_{name}", meaning, labels=label_names)
            for series, value in values[name].items():
                family.add_metric(series, value)
            yield family

    def _info(self, job: JobController) -> Series:
        uid, mode = job.key.uid, "observe" if job.state.observe else "enforce"
        return "job_info", (str(uid), self._owners.get(uid), job.scheduler_job, mode), 1


class OwnerNames:
    """User names, looked up in a thread since the user database may be on the network."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def get(self, uid: int) -> str:
        """Return "" until a look-up has found the name. One that fails is made again at the next call."""
        if uid not in self._names:
            self._names[uid] = ""
            spawn(self._look_up(uid))
        return self._names[uid]

    async def _look_up(self, uid: int) -> None:
        try:
            self._names[uid] = printable((await in_thread(partial(pwd.getpwuid, uid))).pw_name, 64)
        except (KeyError, OSError, MemoryError):  # KeyError is also how getpwuid reports a read that failed.
            del self._names[uid]


def _of_job(job: JobController, account: JobAccount, now: float) -> Iterator[Series]:
    members = job.state.members
    ranks, warnings = job.ranks_of(job.current), {alarm.finding.kind for alarm in job.warnings.active}
    state, states = _job_state(job, warnings, now), Counter(rank_state(rank, now) for rank in ranks)
    doubted = Counter(card.state for card in map(members.by_id.__getitem__, members.doubted_at) if card.ranks)
    yield from (("job_state", (each.value,), each is state) for each in JOB_STATES)
    yield from (("job_local_ranks", (each,), states[each]) for each in RANK_STATES)
    yield from (("job_warning", (each.value,), each in warnings) for each in kinds_with(Trait.JOB_WARNING))
    yield "job_attempt", (), job.current.id.number
    if ranks:
        age_s = now - min(rank.assignment.started_at for rank in ranks)
        yield "job_attempt_start_timestamp_seconds", (), round(time.time() - age_s)
    yield "job_world_size", (), job.key.world_size
    yield "job_ranks_seen", (), min(members.rank_count, job.key.world_size)
    yield "job_peers", (), members.nodes_with_ranks - bool(members.me.ranks)
    yield "job_peers_suspected", (), doubted[MemberState.SUSPECT]
    yield "job_peers_lost", (), doubted[MemberState.LOST]
    yield "job_stall_gpu_seconds_total", (), account.loss.gpu_s
    yield "job_stall_rank_seconds_total", (), account.loss.rank_s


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


def _of_rank(rank: Rank, account: JobAccount, now: float) -> Iterator[Series]:
    heartbeat, state = rank.timers.heartbeat, rank_state(rank, now)
    yield "rank_up", (), rank.alive
    yield from (("rank_state", (each,), each == state) for each in RANK_STATES)
    yield "rank_beats_total", (), heartbeat.beats
    yield "rank_beat_age_seconds", (), now - rank.timers.beat_at
    if heartbeat.step is not None:
        yield "rank_step", (), heartbeat.step
    if rank in account.ranks and (step_s := account.ranks[rank].pace.step_s) is not None:
        yield "rank_step_duration_seconds", (), step_s
    if (counters := rank.timers.counters(now)) is not None:
        yield "rank_collectives_enqueued", (), counters.enqueued
        yield "rank_collectives_completed", (), counters.completed
        yield "rank_collective_pending", (), counters.pending
        yield "rank_collective_age_seconds", (), counters.changed_s
    yield from (("rank_gpu_info", (uuid,), 1) for uuid in rank.gpus.uuids)


def rank_state(rank: Rank, now: float) -> str:
    """Return the rank's `state` label. It is made from the timers, because `Rank.report` would read /proc."""
    timers = rank.timers
    report = replace(timers.report(0, now), error=rank.hook.error, abort=rank.hook.abort, exit=rank.exit)
    status = rank_status(report, report.waiting and timers.ticking(), timers.held and report.quiet_s >= MOVING_S)
    if status is RankStatus.DONE and not rank.alive:
        return "exited"
    return {RankStatus.DEAD: "failed", RankStatus.STOPPED: "held"}.get(status, status.value)
