"""Finds out why one of a job's nodes cannot be reached: a wrong key, a blocked port, or no daemon."""

import asyncio

from watchdog.core.fmt import address_text
from watchdog.core.mesh.members import MAX_MEMBERS
from watchdog.core.mesh.wire import Address, FindJob, Refused
from watchdog.daemon.base.routine_timers import rest
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.net.mesh_transport import REFUSAL_REASONS, SHORTAGE_ERRNOS

_FIRST_CHECK_S = 2  # Nodes that start together have met by then.
_INTERVAL_S = 5  # Well within the time for which a setup problem stays shown.
_TIMEOUT_S = 2  # A blocked port gives no answer at all. This allows for one lost SYN.
_MAX_PROBED = 8
_GOSSIP_WAIT_S = 3  # For gossip to begin with a node whose first rank has only just registered.


async def keep_diagnosing(job: JobController, problems: SetupProblems) -> None:
    """Keep probing the job's missing nodes over TCP, and report what is wrong with each as a setup problem."""
    await asyncio.sleep(_FIRST_CHECK_S)
    probed_before: list[Address] = []
    while True:
        if job.state.members.refused:
            problems.report("members", f"mesh: job {job.name} has over {MAX_MEMBERS} nodes; the rest are unwatched")
        addresses = _addresses_to_probe(job)
        for address in set(probed_before) - set(addresses):
            problems.clear(address)
        probed_before = addresses
        found = await asyncio.gather(*(_diagnose(job, address) for address in addresses))
        for address, text in zip(addresses, found, strict=True):
            if text is None or address not in _addresses_to_probe(job):
                problems.clear(address)
            else:
                problems.report(address, f"mesh: {address_text(address)} {text}")
        await rest(_INTERVAL_S if addresses else 1)


def _addresses_to_probe(job: JobController) -> list[Address]:
    """Return the addresses to probe: the members that missed the last roll call.

    While some ranks are on no known node, add the members that are lost or have left, and the seed addresses at which
    no live member is known.
    """
    gossip, members = job.gossip, job.state.members
    if job.current.verdict is not None or not members.me.running:
        return []
    unanswering = [members.by_id[member_id] for member_id in job.missed_last_call if member_id in members.by_id]
    found = [member.address for member in unanswering if member.present]
    if job.state.incomplete:
        in_contact = {member.address for member in members.present()}
        away = [member.address for member in members.by_id.values() if member.ranks and not member.present]
        seeds = [seed for seed in gossip.seeds if seed[1] not in job.mesh.ports[1:]]  # Fallback ports are often closed.
        found += [address for address in (*away, *seeds) if address not in in_contact]
    return list(dict.fromkeys(found))[:_MAX_PROBED]


async def _diagnose(job: JobController, address: Address) -> str | None:
    """Return what is wrong with the daemon at this address and how to fix it, or None if nothing is."""
    gossip, port = job.gossip, address[1]
    try:
        request = FindJob("", job.state.member_id, "", gossip.job, gossip.hosts)
        member_id = await asyncio.wait_for(job.mesh.exchange(address, request, str), _TIMEOUT_S)
    except Refused as refusal:
        return f"is refused: {REFUSAL_REASONS.get(str(refusal), 'it is not a meshdog daemon; correct the address')}"
    except (OSError, EOFError, asyncio.TimeoutError) as error:
        if isinstance(error, OSError) and error.errno in SHORTAGE_ERRNOS:
            return f"cannot be asked, since this daemon is short of resources: {error.strerror}"
        if _gossips(job, address):
            return f"gossips, but its TCP port {port} is blocked; open it for TCP as well as UDP"
        if isinstance(error, ConnectionRefusedError):
            return f"refuses connections: no daemon runs there, or port {port} is blocked; start it, or open the port"
        return f"does not answer: it is down, or port {port} is blocked; open it for UDP and TCP"
    if member_id is None or member_id == job.state.member_id or _gossips(job, address):
        return None
    await asyncio.sleep(_GOSSIP_WAIT_S)
    member = job.state.members.by_id.get(member_id)
    if member is not None and member.present:
        return None
    return f"has the job and answers over TCP, but its UDP port {port} is blocked, or this node's is; open both"


def _gossips(job: JobController, address: Address) -> bool:
    """Return whether a gossip message has just come from this address."""
    records = (job.gossip.peers.get(member.id) for member in job.state.members.present() if member.address == address)
    return any(record is not None and clock() - record.received_at < _TIMEOUT_S / 2 for record in records)
