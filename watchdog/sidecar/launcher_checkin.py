"""Reporting to the muster, and keeping it if this sidecar is the one that the others find first."""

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
from watchdog.daemon.net.mesh_transport import MeshTransport, caller

_TIMEOUT_S = 1.5
_AT_ONCE = 8
_MAX_ADDRESSES = 32
_S_PER_LAUNCHER = 0.004


class CheckInClient:
    def __init__(
        self, launch: Launch, peers: Sequence[Address], mesh: MeshTransport, me: Callable[[], Launcher]
    ) -> None:
        self.list = LauncherTable(launch.least, launch.most, secrets.token_hex(5))
        self.addresses: dict[str, Address] = {}
        self.answer: CheckInReply | None = None
        self.other_key: Address | None = None
        self.interval_s = max(0.25, launch.most * _S_PER_LAUNCHER)
        self.amend: Callable[[Launcher, CheckInReply], CheckInReply] = lambda launcher, answer: answer
        self._label, self._mesh, self._me = launch.label, mesh, me
        self._places = [*((host, 0) for host in launch.hosts), *peers]
        self._tried = _AT_ONCE
        self._keeper: Address | None = None

    async def serve(self, request: Request) -> CheckInReply | None:
        if not isinstance(request, CheckIn) or request.launch != self._label:
            return None
        self.addresses[request.launcher.id] = (caller.get(), request.launcher.port)
        return self._hear(request.launcher)

    def _hear(self, launcher: Launcher) -> CheckInReply:
        answer = self.list.hear(launcher)
        if answer.incident:
            answer = replace(answer, addresses=tuple(itertools.islice(self.addresses.values(), _MAX_ADDRESSES)))
        return self.amend(launcher, answer)

    def line(self) -> SenderOrder:
        """The keeper comes first, since it alone knows all the others."""
        others = (*filter(None, [self._keeper]), *self.addresses.values(), *(self.answer or CheckInReply(0)).addresses)
        return SenderOrder(0 if self.addresses else 1 + (self._me().place or 0), tuple(dict.fromkeys(others)))

    async def report(self) -> CheckInReply | None:
        """To the first that answers, in an order that is the same on every node."""
        me = self._me()
        answer = await self._call(self._keeper, me) if self._keeper is not None else None
        if answer is None or answer.missing or answer.nodes:  # While some are missing, they may have found an earlier.
            answer = await self._search(me) if self._places else self._hear(me)
        self.answer = answer or self.answer
        return answer

    async def _search(self, me: Launcher) -> CheckInReply | None:
        self._keeper = None
        for host, port in self._places:
            found = []
            with may_fail("look up the job's other nodes"):
                found = [address for address in await resolve(host, 0) if self._mesh.reaches(address)]
            tried = [
                (address, each)
                for each in ((port,) if port else self._mesh.ports[: self._tried])
                for address in found[:2]
            ]
            for batch in (tried[:1], tried[1:]):
                answers = await asyncio.gather(*(self._call(address, me) for address in batch))
                for address, answer in zip(batch, answers, strict=True):
                    if answer is not None:
                        self._keeper = address
                        return answer
        self._tried = self._tried * 2 if self._tried < len(self._mesh.ports) else _AT_ONCE
        return None

    async def _call(self, address: Address, me: Launcher) -> CheckInReply | None:
        request = CheckIn("", me.id, "", self._label, me)
        with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
            try:
                return await asyncio.wait_for(self._mesh.exchange(address, request, CheckInReply), _TIMEOUT_S)
            except Refused as refusal:
                self.other_key = address if str(refusal) == "key" else self.other_key
        return None

    @property
    def has_met_another_key(self) -> bool:
        return bool(self.other_key or self._mesh.dropped["key"])

    def absence(self, least: int) -> str:
        """Who has not come, as far as is known here."""
        answer = self.answer
        if answer is None:
            hosts = ", ".join(dict.fromkeys(host for host, _ in self._places))
            key = f"; a daemon with another key answered at {self.other_key[0]}" if self.other_key else ""
            return f"no meshdog of this launch answers at {hosts}{key}"
        which = f" (number {ranges(answer.missing, limit=8)})" if answer.missing else ""
        key = "; a node with another key has called" * bool(self._mesh.dropped["key"])
        if not (nodes := ", ".join(answer.nodes)):
            return f"only {answer.present} of {least} came, and the first expects no more{key}"
        return f"{least - answer.present} of {least} never came{which}; those that did are on {nodes}{key}"
