"""A network that loses, delays, duplicates and reorders packets, and can be cut in either direction."""

import asyncio
import contextlib
import math
from collections import Counter, deque

from watchdog.core.mesh import packets, wire
from watchdog.core.mesh.reachability import Reachability
from watchdog.daemon.net.mesh_transport import MAX_SERVED, caller_host

KEYS = [b"k" * 32]
_UDP_HEADERS, _TCP_HEADERS, _SEGMENT = 28, 52, 1448
_EMPTY_SEGMENTS = 5  # Each way: to open, to acknowledge and to close.
_FRAMING = 20
_REFUSED = object()
BACKLOG = 16  # Far fewer connections than a real kernel queues for a frozen daemon, so that stories fill the queue.
_SYN_RETRY_S, _DATA_RETRY_S = 1.0, 0.2
# The CPU time that a daemon spends on one datagram and on one call, so that sending to many peers takes time.
_DATAGRAM_CPU_S, _CALL_CPU_S = 0.00003, 0.0005


class Network:
    """Carries packets between machines. `straggling` is the share of packets that are delayed by up to 0.6 s more."""

    def __init__(self, timeline, rng, loss=0.0, duplication=0.0, delay_s=(0.0002, 0.002), straggling=0.0):
        self.timeline, self.rng = timeline, rng
        self.loss, self.duplication, self.delay_s, self.straggling = loss, duplication, delay_s, straggling
        self.machines = {}
        self.cuts = []  # Pairs of sets of addresses: nothing passes from the first to the second.
        self.recording = deque(maxlen=400)
        self.bytes = Counter()  # Sent and received, headers included, by address and by whether for a roll call.

    def passes(self, source, target):
        return not any(source in sources and target in targets for sources, targets in self.cuts)

    def _delay_s(self):
        return self.rng.uniform(*self.delay_s) + (self.rng.random() * 0.6 if self.rng.random() < self.straggling else 0)

    def send(self, source, target, packet, after_s=0):
        assert len(packet) <= packets.MAX_DATAGRAM
        self.bytes[source, False] += len(packet) + _UDP_HEADERS
        self.recording.append((source, target, packet))
        for _ in range(1 + (self.rng.random() < self.duplication)):
            if self.rng.random() >= self.loss and self.passes(source, target):
                self.timeline.after(after_s + self._delay_s(), self.deliver, source, target, packet)

    def deliver(self, source, target, packet):
        if (daemon := self.machines[target].daemon) and daemon.mesh.works():
            self.bytes[target, False] += len(packet) + _UDP_HEADERS
            daemon.loop.call_soon(daemon.receive, packet, source)

    def stream_s(self, source, target, size=0, is_roll_call=False, retry_s=_DATA_RETRY_S):
        """Return how long TCP takes to deliver `size` bytes. It resends a lost segment after a wait that doubles."""
        segments = max(1, math.ceil(size / _SEGMENT))
        if size:
            total = size + _FRAMING + (segments + _EMPTY_SEGMENTS) * _TCP_HEADERS
            self.bytes[source, is_roll_call] += total
            self.bytes[target, is_roll_call] += total
        losses = 0
        for _ in range(segments if self.loss else 0):
            lost = 0
            while self.rng.random() < self.loss:
                lost += 1
            losses = max(losses, lost)
        return self._delay_s() + retry_s * (2**losses - 1)


class MeshTransport:
    """Stands in for the daemon's sockets."""

    def __init__(self, daemon, network):
        self._daemon, self._network, self._address = daemon, network, daemon.machine.address
        self._free_at = 0.0
        self.address, self.ports, self.dropped = self._address, (self._address[1],), Counter()
        self.reachability = Reachability()
        self.is_short = False  # The daemon lacks descriptors and buffers, so it can send and receive nothing.
        self.queued = 0

    def works(self):
        if self.is_short:
            self.reachability.failed_here_at = self._daemon.loop.time()
        return not self.is_short

    def is_own_address(self, host):
        return False

    def can_reach(self, host):
        return True

    def _queue_s(self, cost_s):
        now = self._network.timeline.now
        self._free_at = max(self._free_at, now) + cost_s
        return self._free_at - now

    def send(self, address, message):
        if self._daemon.running and self.works():
            self._network.send(self._address, address, packets.seal(message, KEYS), self._queue_s(_DATAGRAM_CPU_S))

    async def exchange(self, address, request, kind):
        if (answer := await self._call(address, request, kind, None)) is _REFUSED:
            raise wire.Refused("key")
        return answer

    async def call(self, address, request, kind, timeout_s):
        answer = await self._call(address, request, kind, timeout_s)
        return None if answer is _REFUSED else answer

    async def _call(self, address, request, kind, timeout_s):
        network, here, answer = self._network, self._address, self._daemon.loop.create_future()
        asked = packets.seal(request, KEYS, b"ask")
        is_roll_call = isinstance(getattr(request, "request", request), (wire.RollCall, wire.Survey))

        loop, is_connected = self._daemon.loop, False
        began = loop.time()

        def connect():
            """Accept, queue or ignore the connection, as the other node's kernel would."""
            nonlocal is_connected
            machine = network.machines[address]
            if answer.done() or machine.frozen or not (network.passes(here, address) and network.passes(address, here)):
                return
            queued = bool(machine.daemon and (machine.daemon.loop.frozen or machine.daemon.mesh.is_short))
            if machine.daemon:
                machine.daemon.mesh.queued = machine.daemon.mesh.queued + 1 if queued else 0
            if not queued or machine.daemon.mesh.queued <= BACKLOG:
                is_connected = True
                loop.call_soon(lambda: self.reachability.record_answer(address, loop.time(), queued))

        def settle(packet, result=None):
            if not answer.done():
                # Member tables are shared and not decoded: 2,048 daemons' own copies would not fit in one process.
                shared = packet is None or isinstance(request, wire.FetchMembers)
                answer.set_result(result if shared else packets.unseal_answer(packet, kind, KEYS, b"answer"))

        async def serve(server):
            if server.machine.is_released and isinstance(request, wire.CheckRequest | wire.Relay | wire.Survey):
                server.dropped["malformed"] += 1
                loop.call_later(network.stream_s(address, here, len(packets.refusal())), settle, None, _REFUSED)
                return
            server.serving += 1
            caller_host.set(here[0])
            result = await server.answer(packets.unseal(asked, wire.AnyRequest, KEYS, b"ask"))
            server.serving -= 1
            packet = packets.seal(result, KEYS, b"answer")
            if server.running and network.passes(address, here):
                answering_s = network.stream_s(address, here, len(packet), is_roll_call)
                self._daemon.loop.call_later(answering_s, settle, packet, result)

        def arrive():
            machine = network.machines[address]
            if is_connected and network.passes(here, address) and network.passes(address, here):
                if machine.daemon and machine.daemon.mesh.is_short:
                    return
                if machine.daemon and machine.daemon.serving < MAX_SERVED:
                    machine.daemon.loop.create_task(serve(machine.daemon))
                elif not machine.frozen:
                    self._daemon.loop.call_soon(settle, None)

        if not self.works():
            return None
        if self._daemon.running:
            opening_s = sum(network.stream_s(*way, retry_s=_SYN_RETRY_S) for way in ((here, address), (address, here)))
            asking_s = network.stream_s(address, here) + network.stream_s(here, address, len(asked), is_roll_call)
            opened_s = self._queue_s(_CALL_CPU_S) + opening_s
            network.timeline.after(opened_s, connect)
            network.timeline.after(opened_s + asking_s, arrive)
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(answer, timeout_s)
        if not is_connected:
            self.reachability.record_timeout(address, began, loop.time())
        return None
