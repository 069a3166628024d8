"""The last save that `status`, the live views and metrics show for a job."""

from msgspec.structs import replace

from watchdog.core.samples import LastSave
from watchdog.daemon.control.job_controller import JobController


def last_save(job: JobController, now: float) -> LastSave | None:
    """Return the job's last confirmed save that is not known to be bad.

    After a stop it comes from the verdict, because ranks may exit before the confirmation reaches their shared memory.
    """
    ending = job.endings.get(job.current)
    if ending is not None and (finding := ending.verdict.finding).is_stop and finding.last_save is not None:
        return replace(finding.last_save, age_s=round(finding.last_save.age_s + max(0, now - ending.began), 2))
    return job.state.last_save
