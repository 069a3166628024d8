"""Testing connections between nodes on every interface, for `meshdog doctor` and for a job that does not start."""

import asyncio
import socket
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from collectors import fabric, nccl_conf
from watchdog.core.mesh.wire import Address, DescribeNode, Echo, TryTargets
from watchdog.core.startup import nccl_interface, nccl_network
from watchdog.core.startup.nccl_network import Check, ConnectionTarget, NodeFacts
from watchdog.daemon.base.tasks import in_thread, map_concurrently
from watchdog.daemon.net.hosts import machine
from watchdog.daemon.net.mesh_transport import REACH_TIMEOUT_S, MeshTransport

_MAX_PEERS = 128  # In a larger job, each node tests only the next this many nodes, in order of name.
_CONNECT_S, _TRIES = 1.5, 2  # Long enough for TCP to resend a lost SYN, which it does after 1 s.
_MAX_OPEN_CALLS = 256
_LOOKUP_S = 1.0  # Short, because a home folder or a name server may hang, and a peer waits for the answer.


async def describe_node(
    mesh: MeshTransport,
    member: str,
    node: str,
    variables: dict[str, str],
    versions: dict[str, str],
    conf: dict[str, str] | None,
    own_network: bool = True,
) -> NodeFacts:
    """Return this node's interfaces, NCCL settings and versions.

    Without `own_network`, no rank is known to share the daemon's network namespace, so the interfaces are left out.
    """
    port = mesh.address[1] if mesh.listens_everywhere else None
    facts = NodeFacts(member, node, machine(), port, variables=variables, versions=versions, conf=conf)
    if not own_network:
        return facts
    return replace(
        facts,
        addresses=tuple(await in_thread(fabric.read_addresses)),
        interfaces=tuple(await in_thread(fabric.read_interfaces)),
        comm_id_address=await _resolve(nccl_interface.comm_id_host(facts.settings)),
    )


async def read_conf(pid: int, uid: int, variables: dict[str, str], versions: dict[str, str]) -> dict[str, str] | None:
    """Return the settings in a process's nccl.conf files, or None if reading them hangs."""
    user_file = nccl_interface.user_file(variables, versions.get("NCCL", ""))
    try:
        return await asyncio.wait_for(in_thread(lambda: nccl_conf.read(pid, uid, user_file)), _LOOKUP_S)
    except asyncio.TimeoutError:
        return None


async def _resolve(host: str) -> str:
    if not host:
        return ""
    try:
        found = await asyncio.wait_for(in_thread(lambda: socket.getaddrinfo(host, None)), _LOOKUP_S)
    except (OSError, ValueError, asyncio.TimeoutError):
        return ""
    return str(found[0][4][0])


async def unreachable_targets(
    mesh: MeshTransport, me: str, targets: Sequence[ConnectionTarget]
) -> tuple[ConnectionTarget, ...]:
    """Return the targets that this node cannot connect to.

    The expected member must answer. Any answer is not enough, because a bridge such as docker0 may have the same
    address on every node, which then leads back to this one.
    """

    async def fails(target: ConnectionTarget) -> bool:
        for _ in range(_TRIES):
            if await mesh.call((target.address, target.port), Echo(target.member, me, ""), bool, _CONNECT_S):
                return False
        return True

    tried = [target for target in targets if mesh.can_reach(target.address)]
    results = await map_concurrently(fails, tried, _MAX_OPEN_CALLS)
    return tuple(target for target, failed in zip(tried, results, strict=True) if failed)


async def check_network(mesh: MeshTransport, here: NodeFacts, others: Mapping[str, Address]) -> list[Check]:
    """Have each machine connect to the others, compare their NCCL settings, and return the results."""

    async def facts_of(member: str) -> NodeFacts | None:
        return await mesh.call(others[member], DescribeNode(member, here.member, ""), NodeFacts, 2 * _CONNECT_S)

    nodes = [here, *filter(None, await map_concurrently(facts_of, others, _MAX_OPEN_CALLS))]
    machines = nccl_network.machines(nodes)
    targets = [nccl_network.targets(facts) for facts in machines]

    async def failures(index: int) -> tuple[ConnectionTarget, ...] | None:
        peers = (targets[index + 1 :] + targets[:index])[:_MAX_PEERS]
        member, to_try = machines[index].member, tuple(target for peer in peers for target in peer)
        if member == here.member:
            return await unreachable_targets(mesh, member, to_try)
        request = TryTargets(member, here.member, "", to_try)
        return await mesh.call(others[member], request, tuple[ConnectionTarget, ...], REACH_TIMEOUT_S)

    answers = await asyncio.gather(*map(failures, range(len(machines))))
    failed = {facts.member: answer for facts, answer in zip(machines, answers, strict=True) if answer is not None}
    found = nccl_network.connectivity(machines, failed) if machines else []
    if silent := len(others) + 1 - len(nodes):
        problem = f"{here.node} cannot connect to {silent} of the nodes that checked in"
        found.append(Check("network", "problem", problem, "Open meshdog's ports."))
    return found + nccl_network.differences(nodes)
