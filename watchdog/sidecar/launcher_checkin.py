"""The launcher check-in: how a job's sidecars find each other before any rank exists.

All of them try the same addresses in the same order. The first sidecar that answers is the coordinator.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from watchdog.core.fmt import ranges
from watchdog.core.mesh.members import SenderOrder
from watchdog.core.mesh.wire import Address, CheckIn, Refused, Request
from watchdog.core.startup.launch import Launch
from watchdog.core.startup.launcher_table import CheckInReply, Launcher, LauncherTable
from watchdog.daemon.base.tasks import may_fail
from watchdog.daemon.net.hosts import resolve
from watchdog.daemon.net.mesh_transport import MeshTransport, caller_host
from watchdog.daemon.restarts.voting import Leader

_TIMEOUT_S = 1.5  # Short, because a host that never answers delays the search of the hosts after it.
_FIRST_PORTS = 8  # How many ports of each host are tried at first. Each failed search doubles the number.
_MAX_ADDRESSES = 32
_S_PER_LAUNCHER = 0.004  # The interval grows with the job's size, so that the load on the coordinator does not.


class CheckInClient:
    """Checks this launcher in with the coordinator, and answers check-ins in case this sidecar is the coordinator."""

    def __init__(
        self, launch: Launch, peers: Sequence[Address], mesh: MeshTransport, me: Callable[[], Launcher]
    ) -> None:
        self.table = LauncherTable(launch.min_launchers, launch.max_launchers, secrets.token_hex(5))
        self.addresses: dict[str, Address] = {}  # The address of each launcher that has checked in here, by its id.
        self.reply: CheckInReply | None = None  # The coordinator's latest reply.
        self._other_key: Address | None = None  # The address of a daemon that refused our key.
        self.interval_s = max(0.25, launch.max_launchers * _S_PER_LAUNCHER)
        self._label, self._min_launchers, self._mesh, self._me = launch.label, launch.min_launchers, mesh, me
        self._hosts = [*((host, 0) for host in launch.hosts), *peers]  # Port 0 means: try the job's candidate ports.
        self._port_count = _FIRST_PORTS
        self._coordinator: Address | None = None

    async def serve(self, request: Request) -> CheckInReply | None:
        """Reply to a check-in, unless it belongs to another launch."""
        if not isinstance(request, CheckIn) or request.launch != self._label:
            return None
        self.addresses[request.launcher.id] = (caller_host.get(), request.launcher.port)
        return self._reply_to(request.launcher)

    def _reply_to(self, launcher: Launcher) -> CheckInReply:
        me = self._me()
        reply = replace(self.table.check_in(launcher), coordinator=Launcher(me.id, me.node, me.port))
        if reply.incident:
            reply = replace(reply, addresses=tuple(itertools.islice(self.addresses.values(), _MAX_ADDRESSES)))
        return reply

    def sender_order(self) -> SenderOrder:
        """Return this node's place in the sender election. The coordinator is first: only it knows all the nodes."""
        from_reply = self.reply.addresses if self.reply else ()
        others = (*filter(None, [self._coordinator]), *self.addresses.values(), *from_reply)
        return SenderOrder(0 if self.addresses else 1 + (self._me().index or 0), tuple(dict.fromkeys(others)))

    def leader(self) -> Leader | None:
        """Return the coordinator as the leader of a vote on a restart, if one has answered."""
        me, coordinator = self._me(), self.reply.coordinator if self.reply else None
        if coordinator is None or self._coordinator is None:
            return None
        launchers = self.table.launchers.values()
        knows_all = coordinator.id == me.id and len(launchers) >= self._min_launchers
        voters = {launcher.id: launcher.node for launcher in launchers} if knows_all else None
        return Leader(coordinator.id, coordinator.node, self._coordinator, me.id, self._min_launchers, voters)

    async def report(self) -> CheckInReply | None:
        """Check in with the coordinator, and return its reply, or None if no coordinator answers."""
        me = self._me()
        reply = await self._call(self._coordinator, me) if self._coordinator is not None else None
        # Search again while launchers are missing: they may have found a coordinator that is earlier in the order.
        # A reply with a failure names no missing launchers, but the launcher that failed has yet to reach them.
        has_more_to_tell = reply is not None and me.state == "failed" and reply.present < self._min_launchers
        if reply is None or reply.missing or reply.nodes or has_more_to_tell:
            reply = await self._search(me) if self._hosts else self._reply_to(me)
        self.reply = reply or self.reply
        return reply

    async def _search(self, me: Launcher) -> CheckInReply | None:
        """Try each host in order, and make the first sidecar that answers the coordinator."""
        self._coordinator = None
        for host, given_port in self._hosts:
            found = []
            with may_fail("look up the job's other nodes"):
                found = [address for address in await resolve(host, 0) if self._mesh.can_reach(address)]
            ports = (given_port,) if given_port else self._mesh.ports[: self._port_count]
            addresses = [(address, port) for port in ports for address in found[:2]]
            for batch in (addresses[:1], addresses[1:]):  # Try the first address alone, as it is usually right.
                replies = await asyncio.gather(*(self._call(address, me) for address in batch))
                for address, reply in zip(batch, replies, strict=True):
                    if reply is not None:
                        self._coordinator = address
                        return reply
        self._port_count = self._port_count * 2 if self._port_count < len(self._mesh.ports) else _FIRST_PORTS
        return None

    async def _call(self, address: Address, me: Launcher) -> CheckInReply | None:
        request = CheckIn("", me.id, "", self._label, me)
        with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
            try:
                return await asyncio.wait_for(self._mesh.exchange(address, request, CheckInReply), _TIMEOUT_S)
            except Refused as refusal:
                self._other_key = address if str(refusal) == "key" else self._other_key
        return None

    @property
    def has_met_another_key(self) -> bool:
        return bool(self._other_key or self._mesh.dropped["key"])

    def format_missing(self) -> str:
        """Return a phrase that says which launchers have not checked in, according to the latest reply."""
        reply, min_launchers = self.reply, self._min_launchers
        if reply is None:
            hosts = ", ".join(dict.fromkeys(host for host, _ in self._hosts))
            key = f"; a daemon with another key answered at {self._other_key[0]}" if self._other_key else ""
            return f"no meshdog process of this launch answers at {hosts}{key}"
        which = f" (number {ranges(reply.missing, limit=8)})" if reply.missing else ""
        key = "; a node with another key has tried to connect" if self._mesh.dropped["key"] else ""
        if not (nodes := ", ".join(reply.nodes)):
            return f"only {reply.present} of {min_launchers} checked in, and the first node expects no more{key}"
        missing = min_launchers - reply.present
        return f"{missing} of {min_launchers} never checked in{which}; those that did are on {nodes}{key}"
