"""Which of this node's jobs a message from the mesh is for."""

from collections.abc import Collection

from watchdog.core.mesh.wire import Address, Compare, Gossip, Knock, Refused, Request
from watchdog.daemon.control.job_controller import Job
from watchdog.daemon.job import startup_checks


def deliver(jobs: Collection[Job], message: Gossip, address: Address) -> None:
    """Raises Refused for a message that no job takes."""
    job = _by_id(jobs, message.to) or _by_name(jobs, message.job, message.hosts)
    if job is None:
        raise Refused("stale" if message.to else "no_job")
    job.receive(message, address)


async def answer(jobs: Collection[Job], request: Request) -> object:
    if isinstance(request, Knock):
        job = _by_name(jobs, request.job, request.hosts)
        return job.gossip.id if job is not None else None
    if isinstance(request, Compare):
        kin = [job for job in jobs if job.context.key.kin == request.kin and _has_host(job, request.hosts)]
        return [conflict for job in kin for conflict in startup_checks.compare(job.context, request.claims)]
    job = _by_id(jobs, request.to)
    return await job.answer(request) if job is not None else None


def _by_id(jobs: Collection[Job], member: str) -> Job | None:
    return next((job for job in jobs if job.gossip.id == member), None)


def _by_name(jobs: Collection[Job], label: str, hosts: tuple[str, ...]) -> Job | None:
    return next((job for job in jobs if job.gossip.job == label and _has_host(job, hosts)), None)


def _has_host(job: Job, hosts: tuple[str, ...]) -> bool:
    return bool(job.host_names.intersection(hosts)) or not (job.host_names or hosts)
