"""Finds which of this node's jobs a message from the mesh is for."""

from collections.abc import Collection

from watchdog.core.mesh.wire import Address, CompareRanks, FindJob, Gossip, Refused, Request
from watchdog.daemon.control import peer_requests
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.job import startup_checks


def deliver(jobs: Collection[JobController], message: Gossip, address: Address) -> None:
    """Pass a gossip message to its job. Raises Refused if there is none."""
    job = _by_id(jobs, message.to) or _by_name(jobs, message.job, message.hosts)
    if job is None:
        raise Refused("stale" if message.to else "no_job")
    job.receive(message, address)


async def answer(jobs: Collection[JobController], request: Request) -> object:
    """Return the answer to a peer's request, or None if its job is not here."""
    if isinstance(request, FindJob):
        job = _by_name(jobs, request.job, request.hosts)
        return job.state.member_id if job is not None else None
    if isinstance(request, CompareRanks):
        alike = [job for job in jobs if job.key.label_without_size == request.label_without_size]
        alike = [job for job in alike if _has_host(job, request.hosts)]
        return [conflict for job in alike for conflict in startup_checks.compare(job, request.claims)]
    job = _by_id(jobs, request.to)
    return await peer_requests.answer(job, request) if job is not None else None


def _by_id(jobs: Collection[JobController], member_id: str) -> JobController | None:
    return next((job for job in jobs if job.state.member_id == member_id), None)


def _by_name(jobs: Collection[JobController], label: str, hosts: tuple[str, ...]) -> JobController | None:
    return next((job for job in jobs if job.gossip.job == label and _has_host(job, hosts)), None)


def _has_host(job: JobController, hosts: tuple[str, ...]) -> bool:
    """Return whether a peer's names for its rendezvous host (`hosts`) match this job's, or neither has any."""
    return bool(job.host_names.intersection(hosts)) or not (job.host_names or hosts)
