"""Which verdict applies to one run of the command of `meshdog run`, and what should follow it."""

from collections.abc import Mapping

from watchdog.core.failures import NextStep
from watchdog.core.incident import Incident
from watchdog.core.limits import Limits
from watchdog.core.processes import launcher_policy
from watchdog.core.processes.launcher_policy import Outcome, RankAfterVerdict
from watchdog.daemon.actions.ending import Ending
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.job.job_key import JobKey
from watchdog.daemon.ranks.rank import Host


class CommandVerdicts:
    """Follows the jobs that one run of the command starts. A verdict stops applying if the command goes on after it."""

    def __init__(self, host: Host, jobs: Mapping[JobKey, JobController], limits: Limits) -> None:
        """`jobs` is the node's table of jobs, which changes. `limits` apply while there is no verdict on a job."""
        self.host, self._all_jobs, self._limits = host, jobs, limits
        self.has_trained = False
        self.had_peers = False  # One of the jobs had more than one rank.
        self.on_launcher: tuple[Outcome, Incident] | None = None  # A verdict on a launcher that failed or is missing.
        self.on_ranks: tuple[JobController, Ending] | None = None  # The latest verdict on a job, while it applies.
        self.is_given_up = False  # The verdict applies, whatever the command starts after it.
        self._superseded: tuple[JobController, Ending] | None = None  # The last one that the command went on after.
        closed = [job for job in jobs.values() if job.current.closed_at is not None]
        self._earlier = {attempt for job in closed for attempt in job.state.attempts.history}  # From before a restart.
        self._ended_at = max((ending.began for job in jobs.values() for ending in job.endings.values()), default=0.0)

    @property
    def jobs(self) -> list[JobController]:
        """The jobs of this run of the command."""
        return [job for job in self._all_jobs.values() if job.current not in self._earlier]

    @property
    def ending(self) -> Ending | None:
        return self.on_ranks[1] if self.on_ranks is not None else None

    @property
    def latest_ending(self) -> Ending | None:
        """The latest verdict on the command's ranks, even if the command has gone on since."""
        latest = self.on_ranks or self._superseded
        return latest[1] if latest is not None else None

    @property
    def outcome(self) -> Outcome | None:
        """The verdict that applies to the command now, if any."""
        if (ending := self.ending) is not None:
            return Outcome(ending.finding, ending.verdict.attempt.random_id, ending.reason)
        return self.on_launcher[0] if self.on_launcher is not None else None

    @property
    def incident(self) -> Incident | None:
        """The incident of `outcome`, with no regard to the job's earlier failures."""
        if self.ending is not None:
            return self.ending.incident
        return self.on_launcher[1] if self.on_launcher is not None else None

    @property
    def limits(self) -> Limits:
        return self._limits if self.on_ranks is None else self.on_ranks[0].limits

    def proposal(self) -> NextStep | None:
        """Return what this node would do once the command has exited, or None if no verdict applies."""
        if (incident := self.incident) is None:
            return None
        return self.host.restarts.decide(incident, self.ending.facts.members if self.ending else ())

    def has_trained_again(self) -> bool:
        """Return whether a rank that has no verdict has stepped for the first time since the latest verdict.

        It does not count while a node of the job still has no new ranks: a rank may beat before it needs the others.
        """
        jobs = (job for job in self.jobs if job.current.verdict is None and not _lacks_a_node(job))
        attempts = (job.current for job in jobs if job.current.advanced)
        ranks = (rank for attempt in attempts for rank in attempt.assignments.values())
        return any((rank.stepped_at or 0) > self._ended_at for rank in ranks)

    def give_up_launcher_restart(self) -> None:
        """Apply the last verdict to the command, even if its launcher has started new ranks since."""
        self.is_given_up, self.on_ranks = True, self.on_ranks or self._superseded

    def update(self) -> None:
        """Record what the jobs have done, and which verdict applies to the command."""
        for job in self.jobs:
            self.has_trained |= job.current.advanced
            self.had_peers |= job.key.world_size > 1
            for ending in job.endings.values():
                if self._is_new_failure(ending):
                    self._supersede()
                    self._ended_at, self.on_ranks = ending.began, (job, ending)
        if self.on_ranks is not None and not self.on_ranks[1].killing and self._has_gone_on(*self.on_ranks):
            self._supersede()

    def _is_new_failure(self, ending: Ending) -> bool:
        if self.on_launcher is not None and ending.finding.cancelled:
            return False  # It reports the SIGTERM with which the sidecars are ending their commands.
        return not ending.observed and ending.began > self._ended_at and ending.attempt not in self._earlier

    def _supersede(self) -> None:
        if self.on_ranks is not None:
            self.host.restarts.add(self.on_ranks[1].incident)
            self._superseded, self.on_ranks = self.on_ranks, None

    def _has_gone_on(self, ended: JobController, ending: Ending) -> bool:
        # A stop is meant for the whole command, which must not begin its next stage.
        if ending.verdict.finding.is_stop or self.is_given_up:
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
            for job in self.jobs
            for rank in job.ranks.values()
        )
        return launcher_policy.has_gone_on(ranks, ending.verdict.finding.launcher_may_restart)


def _lacks_a_node(job: JobController) -> bool:
    """Return whether some node has no live rank, and the other nodes do not have all of the job's ranks."""
    members = (job.state.members.me, *job.state.members.present())
    running = sum(high + 1 - low for member in members if member.running for low, high in member.ranks)
    return running < job.key.world_size and not all(member.running for member in members)
