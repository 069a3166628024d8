"""Why a node that a job should hear from is not heard: a wrong key, a blocked port, or no daemon."""

import asyncio

from watchdog.core.fmt import address_text
from watchdog.core.mesh.members import MAX_MEMBERS
from watchdog.core.mesh.wire import Address, FindJob, Refused
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.net.mesh_transport import COMPLAINTS, SHORTAGES, MeshTransport

_FIRST_LOOK_S, _INTERVAL_S = 2, 5
_TIMEOUT_S = 2
_MAX_KNOCKS = 8
_HEARD_LATELY_S = 3


async def keep_diagnosing(job: JobController, mesh: MeshTransport, problems: SetupProblems) -> None:
    await asyncio.sleep(_FIRST_LOOK_S)
    troubled: list[Address] = []
    while True:
        if job.state.members.refused:
            problems.note("members", f"mesh: job {job.name} has over {MAX_MEMBERS} nodes; the rest are unwatched")
        doubtful = _doubtful(job)
        for address in set(troubled) - set(doubtful):
            problems.clear(address)
        troubled = doubtful
        found = await asyncio.gather(*(_knock(job, mesh, address) for address in doubtful))
        for address, text in zip(doubtful, found, strict=True):
            if text is None or address not in _doubtful(job):
                problems.clear(address)
            else:
                problems.note(address, f"mesh: {address_text(address)} {text}")
        await asyncio.sleep(_INTERVAL_S if doubtful else 1)


def _doubtful(job: JobController) -> list[Address]:
    gossip, members = job.gossip, job.state.members
    if job.current.verdict is not None or not members.me.running:
        return []
    unanswering = [members.by_id[each] for each in job.unanswering if each in members.by_id]
    found = [card.address for card in unanswering if card.present]
    if job.state.incomplete:
        heard = {card.address for card in members.present()}
        away = [card.address for card in members.by_id.values() if card.ranks and not card.present]
        seeds = [each for each in gossip.seeds if each[1] not in job.mesh.ports[1:]]  # Most are rightly closed.
        found += [address for address in (*away, *seeds) if address not in heard]
    return list(dict.fromkeys(found))[:_MAX_KNOCKS]


async def _knock(job: JobController, mesh: MeshTransport, address: Address) -> str | None:
    gossip, port = job.gossip, address[1]
    try:
        request = FindJob("", job.state.member_id, "", gossip.job, gossip.hosts)
        member = await asyncio.wait_for(mesh.exchange(address, request, str), _TIMEOUT_S)
    except Refused as refusal:
        return f"is refused: {COMPLAINTS.get(str(refusal), 'it is not a meshdog daemon; correct the address')}"
    except (OSError, EOFError, asyncio.TimeoutError) as error:
        if isinstance(error, OSError) and error.errno in SHORTAGES:
            return f"cannot be asked, since this daemon is short of resources: {error.strerror}"
        if _gossips(job, address):
            return f"gossips, but its TCP port {port} is blocked; open it for TCP as well as UDP"
        if isinstance(error, ConnectionRefusedError):
            return f"refuses connections: no daemon runs there, or port {port} is blocked; start it, or open the port"
        return f"does not answer: it is down, or port {port} is blocked; open it for UDP and TCP"
    if member is None or member == job.state.member_id or _gossips(job, address):
        return None
    await asyncio.sleep(_HEARD_LATELY_S)  # Its first rank may only just have come.
    card = job.state.members.by_id.get(member)
    if card is not None and card.present:
        return None
    return f"has the job and answers over TCP, but its UDP port {port} is blocked, or ours; open both"


def _gossips(job: JobController, address: Address) -> bool:
    links = (job.gossip.peers.get(card.id) for card in job.state.members.present() if card.address == address)
    return any(link is not None and clock() - link.heard_at < _TIMEOUT_S / 2 for link in links)
