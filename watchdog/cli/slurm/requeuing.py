"""What `meshdog requeue` does: run the command, read the verdicts, decide, and tell Slurm."""

import os
import signal
import time
from collections.abc import Mapping, Sequence

from watchdog.cli.client import Failure, usual_state_dirs
from watchdog.cli.nodes import suspect_names
from watchdog.cli.slurm.batch_job import BatchJob, SlurmError, job_name
from watchdog.cli.slurm.run_verdicts import RunVerdicts
from watchdog.cli.slurm.wrapped_command import SIGNALS, WrappedCommand
from watchdog.common.stderr import print_notice
from watchdog.core import fmt
from watchdog.core.retries.exclusions import choose_exclusions
from watchdog.core.retries.requeue import JobState, Requeue, RequeueLimits, Run, decide_requeue, silent_nodes
from watchdog.daemon.restarts import history_file
from watchdog.sidecar.settings import settings_in_job
from watchdog.sidecar.signals import ENDING_SIGNALS

_TRIES = 3  # The controller may be restarting, and the job may reach its time limit between the question and the act.
_RETRY_S = 1.0


class Requeuing:
    """One `meshdog requeue` in a batch script."""

    def __init__(self, flags: Mapping[str, object], limits: RequeueLimits) -> None:
        self._env = env = os.environ
        if not env.get("SLURM_JOB_ID", "").isdecimal():
            raise Failure("this is not a Slurm job, as SLURM_JOB_ID has no job's id; submit the script with sbatch")
        self._settings = settings_in_job(flags, lambda warning: None)  # `meshdog run` prints them.
        self._verdicts = RunVerdicts(env["SLURM_JOB_ID"], self._settings.state_dir, self._settings.node)
        self._limits, self._name, self._began = limits, job_name(env), time.time()
        self._command: WrappedCommand | None = None

    def run(self, command: Sequence[str]) -> int:
        """Run the command if there is one, requeue the job or decline to, and return the exit status."""
        # They stay blocked to the end, in scontrol too, because the requeue brings a SIGTERM.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        if command:
            self._command = WrappedCommand(command, blocked)
            self._warn_early()
            self._command.wait(
                lambda: silent_nodes(self._verdicts.stored_here(self._began)), self._settings.limits.grace
            )
        status = self._command.status if self._command else None
        for attempt in range(_TRIES):
            time.sleep(attempt * _RETRY_S)
            try:
                return self._finish(BatchJob(self._env), status)
            except SlurmError as error:
                problem = error
        print_notice(f"cannot requeue job {self._name}: {problem}")
        if not command:
            return 1
        return decide_requeue(Run(self._verdicts.all(self._began), status=status), (), self._limits).status

    def _warn_early(self) -> None:
        """Say now what will prevent a requeue. The command runs all the same."""
        try:
            if BatchJob(self._env).state is JobState.NO_REQUEUE:
                print_notice(f"job {self._name} will not be requeued, because {JobState.NO_REQUEUE.value}")
        except SlurmError as error:
            print_notice(f"job {self._name} may not be requeued: {error}")

    def _finish(self, job: BatchJob, status: int | None) -> int:
        """Decide, and act on that. Raises SlurmError."""
        state_dir = self._settings.state_dir
        verdicts = self._verdicts.all(min(job.started_at or self._began, self._began))
        ids = {verdict.id for verdict in verdicts}
        stored = history_file.read_runs(state_dir, self._env, print_notice)
        earlier = [run for run in stored if not any(verdict.id in ids for verdict in run)]  # We may have tried before.
        was_signalled = bool(signal.sigpending() & {*ENDING_SIGNALS})
        was_signalled |= self._command is not None and self._command.was_signalled
        run = Run(verdicts, job.state, job.requeues, status, was_signalled)
        decision = decide_requeue(run, earlier, self._limits)
        if decision.is_wanted or (decision.verdicts and job.state in (JobState.REQUEUED, JobState.PREEMPTED)):
            try:
                history_file.write_runs(state_dir, self._env, [*earlier, list(decision.verdicts)])
            except (OSError, ValueError) as error:
                path = history_file.path_of(state_dir, self._env)
                print_notice(f"cannot write {path}: {error}. The next run will not know of these failures.")
        if decision.is_wanted:
            self._requeue(job, decision)
        else:
            print_notice(f"not requeueing job {job.name}, because {decision.why}")
        return decision.status

    def _requeue(self, job: BatchJob, decision: Requeue) -> None:
        exclude, remarks = self._choose_exclusions(job, decision.exclude)
        without = f" without {fmt.names(exclude, 8)}" if exclude else ""
        number = f"requeue {job.requeues + 1} of {self._limits.requeues}"
        print_notice(". ".join([f"requeueing job {job.name}{without} ({number}), because {decision.why}", *remarks]))
        if problem := job.requeue(exclude):
            print_notice(f"job {job.name} was requeued, but no node was excluded: {problem}")

    def _choose_exclusions(self, job: BatchJob, blamed: Sequence[str]) -> tuple[Sequence[str], list[str]]:
        """Return the nodes to exclude, and remarks on the suspects among them and on the blamed nodes that stay."""
        state_dir, suspects = self._settings.state_dir, []
        if job.state is JobState.RUNNING:  # Past the time limit, SIGKILL is too near to wait for a slow daemon.
            suspects = suspect_names(None, None if state_dir == usual_state_dirs()[0] else state_dir)
        if not blamed and not suspects:
            return (), []
        try:
            chosen = choose_exclusions([*blamed, *suspects], job.placement, partition := job.read_partition())
        except SlurmError as error:
            return (), [f"No node is excluded: {error}"]
        for_verdicts = choose_exclusions(blamed, job.placement, partition)
        remarks = [f"{node} is not excluded: {why}" for node, why in for_verdicts.refused[:4]]
        if others := chosen.added[len(for_verdicts.added) :]:
            remarks.append(f"`meshdog nodes` suspects {fmt.names(others, 8)}")
        return chosen.added, remarks
