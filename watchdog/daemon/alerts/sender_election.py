"""Runs the election of an alert's sender over the mesh. The rules are in core/mesh/sender_lease.py."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from watchdog.core.mesh.sender_lease import DONE, STILL_OPEN, Lease, LeaseTable
from watchdog.core.mesh.wire import MAX_LEASE_KEYS, Address, LeaseRequest, Request
from watchdog.daemon.base.tasks import clock, map_concurrently
from watchdog.daemon.net.mesh_transport import MeshTransport, caller_host

_ANSWER_S = 2.0  # Shorter than a lease, because a request waits this long if any peer is lost.
_ASKED_FIRST, _MAX_OPEN_CALLS = 8, 256


class SenderElection:
    """Sends and answers lease requests, and waits until this node may send an alert."""

    def __init__(self, mesh: MeshTransport, is_still_open: Callable[[Sequence[str]], bool]) -> None:
        self.leases = LeaseTable(secrets.token_hex(8))
        self._mesh, self._is_still_open = mesh, is_still_open
        self._wakeups: WeakKeyDictionary[Lease, asyncio.Event] = WeakKeyDictionary()
        self._late_peers: dict[Address, None] = {}

    async def serve(self, request: Request) -> str:
        """Answer a peer's `LeaseRequest`."""
        assert isinstance(request, LeaseRequest)
        answer = self.leases.answer(request, caller_host.get(), self._is_still_open(request.keys), clock())
        if answer == DONE:
            for lease in self.leases.matching(request.keys):
                self.wake(lease)
        return answer

    async def acquire(self, lease: Lease) -> bool:
        """Wait for the lease and return True, or return False once this node need not send the alert."""
        while not self.leases.is_done(lease.keys):
            if lease.is_held:
                return True
            if (left_s := self.leases.request_at(lease) - clock()) > 0:
                await self.sleep(lease, left_s)
            elif STILL_OPEN in await self._request(lease):
                return False  # The last node on which a warning ends sends the alert for its end.
        return False

    async def sleep(self, lease: Lease, seconds: float) -> None:
        """Sleep for `seconds`, or until `wake` is called for this lease."""
        wakeup = self._wakeups[lease] = asyncio.Event()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wakeup.wait(), seconds)

    def wake(self, lease: Lease) -> None:
        if lease in self._wakeups:
            self._wakeups[lease].set()

    async def _request(self, lease: Lease) -> set[str | None]:
        """Request the lease from the peers, and return their answers."""
        lease.is_requested, others = True, lease.order.others
        request = LeaseRequest("", self.leases.id, "", lease.keys, lease.position, self._mesh.address[1])
        # Ask a few first, so that a node that comes too late need not call all the others.
        answers = set((await self._ask(others[:_ASKED_FIRST], request)).values())
        if answers.isdisjoint((DONE, STILL_OPEN)):
            answers.update((await self._ask(others[_ASKED_FIRST:], request)).values())
        self.leases.finish_request(lease, answers, clock())
        return answers

    async def announce_done(self, lease: Lease) -> None:
        """Report to the peers that no other node should send this alert."""
        request = LeaseRequest("", self.leases.id, "", lease.keys, done=True)
        answers = await self._ask(
            list(dict.fromkeys((*lease.order.others, *lease.refused, *self._late_peers))), request
        )
        # Try twice: if this node is a sidecar, it may have exited by the time that a peer asks.
        await self._ask([address for address, answer in answers.items() if answer is None], request)

    async def add_late_peer(self, address: Address) -> None:
        """Tell a peer which alerts are done, now and from now on. It came after their sender orders were made."""
        if address not in self._late_peers:
            self._late_peers[address] = None
            if keys := tuple(self.leases.done)[-MAX_LEASE_KEYS:]:
                await self._ask([address], LeaseRequest("", self.leases.id, "", keys, done=True))

    async def _ask(self, addresses: Sequence[Address], request: LeaseRequest) -> dict[Address, str | None]:
        async def ask(address: Address) -> tuple[Address, str | None]:
            return address, await self._mesh.call(address, request, str, _ANSWER_S)

        return dict(await map_concurrently(ask, addresses, _MAX_OPEN_CALLS))
