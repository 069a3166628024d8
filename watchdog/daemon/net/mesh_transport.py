"""The mesh's sockets: gossip over UDP, and roll calls and evidence over TCP, on one port."""

import asyncio
import contextlib
import errno
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeVar

from watchdog.core.mesh import packets
from watchdog.core.mesh.reachability import Reachability
from watchdog.core.mesh.wire import Address, AnyRequest, Gossip, Refused, Request, Survey, TryTargets
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock, log_failure, may_fail, spawn
from watchdog.daemon.config.parsers import MESH_PORT
from watchdog.daemon.net.hosts import is_loopback, is_numeric

T = TypeVar("T")
MAX_REQUEST_BYTES, MAX_ANSWER_BYTES = 1 << 20, 32 << 20
MAX_SERVED = 256  # TCP connections at once.
_READS_PER_CALLBACK = 64  # Of datagrams or new connections, so that a flood cannot block the event loop.
_BACKLOG = 1024
_BACK_OFF_S = 0.1  # After an error the socket stays readable, so without a delay the loop would spin.
_REPORT_INTERVAL_S = 20  # Shorter than the 30 s after which a setup problem expires.
_CHALLENGE_BYTES = 16
_SERVE_TIMEOUT_S = 5.0  # To read a request, and again to answer it, so that a stalled client frees its connection.
REACH_TIMEOUT_S = 12  # For TryTargets, whose answer waits for test connections to other nodes to time out.
caller_host: ContextVar[str] = ContextVar("caller")  # The host whose request is being answered.
REFUSAL_REASONS = {
    "key": "it is signed with another key; give every node the same key file",
    "version": "it is from another major version of meshdog; upgrade that node or this one",
}
# Errors that mean that this node lacks a resource, and so say nothing about the other node.
SHORTAGE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENOSPC, errno.EIO)
_UNREACHABLE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN, errno.ETIMEDOUT)
_ACCEPTING = "accept a connection from the mesh"
_FAILURES = (OSError, EOFError, Refused, asyncio.TimeoutError)


class MeshTransport:
    """Sends and receives signed mesh messages: gossip as datagrams, and one request and answer per TCP connection."""

    def __init__(
        self, bind: Address | None, keys: list[bytes], keyed: bool, problems: SetupProblems, ports: Sequence[int] = ()
    ) -> None:
        """Bind the sockets, or raise ConfigError. With `ports`, take the first of them that is free."""
        self.ports = ports
        self.on_other_key: Callable[[bytes, Address], None] = lambda packet, address: None
        self.on_gossip: Callable[[Gossip, Address], None] = lambda message, address: None
        self.dropped: Counter[str] = Counter()  # Dropped messages, by reason.
        self.keys = keys
        self.reachability = Reachability()
        self._problems = problems
        self._unauthenticated: dict[asyncio.StreamWriter, None] = {}  # Connections, oldest first.
        self._serving = 0
        self._next_report_at: dict[str, float] = {}
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        host, port = bind or (everywhere if keyed else "127.0.0.1", MESH_PORT)
        for candidate in ports or (port,):
            try:
                self._bind(host, candidate, keyed)
                return
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"bind: cannot listen on {host}:{candidate}: {reason}; choose another with --bind")

    def _bind(self, host: str, port: int, keyed: bool) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        family, _, _, _, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        self._family: socket.AddressFamily = family
        if not keyed and not is_loopback(str(address[0])):
            fix = "run `meshdog keygen FILE` and give --key-file"
            raise ConfigError(f"bind: {host} is beyond loopback, which needs a key; {fix}")
        self._tcp = socket.socket(self._family, socket.SOCK_STREAM)
        self._udp = socket.socket(self._family, socket.SOCK_DGRAM)
        self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        for sock in (self._tcp, self._udp):
            if self._family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            sock.bind(address)
            sock.setblocking(False)
            address = sock.getsockname()  # If the kernel chose the TCP port, UDP must get the same one.
        self.address: Address = (str(address[0]), int(address[1]))

    @property
    def listens_everywhere(self) -> bool:
        return self.address[0] in ("::", "0.0.0.0")

    async def start(self, on_request: Callable[[Request], Awaitable[object]]) -> None:
        self._on_request = on_request
        self._tcp.listen(_BACKLOG)
        # Not asyncio's server, which logs a traceback for each connection that it has no descriptor for.
        asyncio.get_running_loop().add_reader(self._tcp, self._accept)
        asyncio.get_running_loop().add_reader(self._udp, self._read_datagrams)

    def close_unstarted(self) -> None:
        """Close the sockets if `start` was never called. Unlike `close`, this needs no event loop."""
        self._tcp.close()
        self._udp.close()

    def close(self) -> None:
        for sock in (self._udp, self._tcp):
            if sock.fileno() >= 0:
                asyncio.get_running_loop().remove_reader(sock)
                sock.close()

    def _back_off(self, listener: socket.socket, on_readable: Callable[[], None]) -> None:
        """Stop reading a socket for a moment."""
        loop = asyncio.get_running_loop()

        def resume() -> None:
            try:
                if listener.fileno() >= 0:
                    loop.add_reader(listener, on_readable)
            except OSError:
                loop.call_later(_BACK_OFF_S, resume)

        loop.remove_reader(listener)
        loop.call_later(_BACK_OFF_S, resume)

    def can_reach(self, host: str) -> bool:
        """Return whether the bound socket can send to this host. False for a name: its look-up would block the loop."""
        if not is_numeric(host) or (is_loopback(self.address[0]) and not is_loopback(host)):
            return False
        return self.address[0] == "::" or (":" in host) == (self._family == socket.AF_INET6)

    def is_own_address(self, host: str) -> bool:
        """Return whether this is known to be one of this machine's own addresses."""
        try:
            return is_numeric(host) and (is_loopback(host) or _is_own_address(host))
        except OSError:
            return False

    def _record_local_error(self, action: str, error: OSError) -> None:
        """Record and log an error if the cause is on this node, so that no peer is blamed for it."""
        if error.errno in SHORTAGE_ERRNOS:
            self.reachability.failed_here_at = clock()
            log_failure(action, error)

    def send(self, address: Address, message: Gossip) -> None:
        host, port = address
        if self.can_reach(host):
            mapped = f"::ffff:{host}" if self._family == socket.AF_INET6 and ":" not in host else host
            try:
                self._udp.sendto(packets.seal(message, self.keys), (mapped, port))
            except OverflowError:  # The port is out of range.
                pass
            except OSError as error:
                self._record_local_error("send to the mesh", error)

    def _read_datagrams(self) -> None:
        for _ in range(_READS_PER_CALLBACK):
            try:
                packet, source = self._udp.recvfrom(packets.MAX_DATAGRAM + 1)
            except BlockingIOError:
                return
            except OSError as error:
                self._record_local_error("read from the mesh", error)
                self._back_off(self._udp, self._read_datagrams)
                return
            address = (_unmapped(source[0]), source[1])
            try:
                self.on_gossip(packets.unseal(packet, Gossip, self.keys), address)
            except Refused as refusal:
                self._record_drop(str(refusal), address[0])
                if str(refusal) == "key":
                    self.on_other_key(packet, address)
            except OSError as error:
                log_failure("act on a message from the mesh", error)

    def _record_drop(self, reason: str, host: str) -> None:
        """Count a dropped message. If it has another key or version, report a setup problem too."""
        self.dropped[reason] += 1
        # A sidecar (which has `ports`) reports none, because it is normal for other users' sidecars to try its port.
        if reason in REFUSAL_REASONS and not self.ports and clock() >= self._next_report_at.get(reason, 0):
            # Name one host at a time, so that traffic from many foreign hosts cannot crowd out other problems.
            self._next_report_at[reason] = clock() + _REPORT_INTERVAL_S
            self._problems.report(reason, f"mesh: dropped a message from {host}: {REFUSAL_REASONS[reason]}")

    async def call(self, address: Address, request: Request, kind: type[T], timeout_s: float) -> T | None:
        """Send a request and return the answer, or None if the call fails or times out.

        The answer itself may be None too. `reachability` records whether the other node's kernel responded.
        """
        with contextlib.suppress(*_FAILURES):
            return await asyncio.wait_for(self.exchange(address, request, kind), timeout_s)
        return None

    async def exchange(self, address: Address, request: Request, kind: type[T]) -> T | None:
        """Send a request and return the answer. Unlike `call`, this has no timeout and raises its errors."""
        if not self.can_reach(address[0]):
            raise OSError("out of reach from the bound address")
        try:
            reader, writer = await self._connect(address)
            with contextlib.closing(writer):
                # Each side signs the other's random challenge, so neither request nor answer can be replayed.
                ours, theirs = os.urandom(_CHALLENGE_BYTES), await reader.readexactly(_CHALLENGE_BYTES)
                self.reachability.record_answer(address, clock())
                writer.write(ours + _framed(packets.seal(request, self.keys, b"ask" + theirs)))
                packet = await _read_frame(reader, MAX_ANSWER_BYTES)
                return packets.unseal_answer(packet, kind, self.keys, b"answer" + ours)
        except OSError as error:
            self._record_local_error("call another node", error)
            raise

    async def _connect(self, address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Open a connection, and record whether the other node's kernel responded, unless the error is a local one."""
        began = clock()
        try:
            streams = await asyncio.open_connection(*address, flags=socket.AI_NUMERICHOST)
        except asyncio.CancelledError:
            self.reachability.record_timeout(address, began, clock())
            raise
        except OSError as error:
            if error.errno in (errno.ECONNREFUSED, errno.ECONNRESET):
                self.reachability.record_answer(address, clock(), refused=True)
            elif error.errno in _UNREACHABLE:
                self.reachability.record_no_answer(address, began, clock())
            raise
        self.reachability.record_answer(address, clock(), queued=True)
        return streams

    def _accept(self) -> None:
        for _ in range(_READS_PER_CALLBACK):
            try:
                peer, _ = self._tcp.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log_failure(_ACCEPTING, error)
                self._back_off(self._tcp, self._accept)
                return
            spawn(self._open_and_serve(peer))

    async def _open_and_serve(self, peer: socket.socket) -> None:
        with may_fail(_ACCEPTING):
            await self._serve(*await asyncio.open_connection(sock=peer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer the one request of an incoming connection."""

        async def read_request() -> tuple[Request, bytes]:
            ours = os.urandom(_CHALLENGE_BYTES)
            writer.write(ours)
            theirs = await reader.readexactly(_CHALLENGE_BYTES)
            packet = await _read_frame(reader, MAX_REQUEST_BYTES)
            request: Request = packets.unseal(packet, AnyRequest, self.keys, b"ask" + ours)  # type: ignore[arg-type]
            self._unauthenticated.pop(writer, None)
            return request, theirs

        async def answer(request: Request, theirs: bytes) -> None:
            caller_host.set(host)
            writer.write(_framed(packets.seal(await self._on_request(request), self.keys, b"answer" + theirs)))
            await writer.drain()

        host = _unmapped((writer.get_extra_info("peername") or ("?",))[0])
        self._serving += 1
        self._unauthenticated[writer] = None
        try:
            if self._serving > MAX_SERVED:  # Drop the oldest unauthenticated client, so idle ones lock nobody out.
                oldest = next(iter(self._unauthenticated))
                del self._unauthenticated[oldest]
                oldest.transport.abort()
                self._record_drop("busy", host)
            request, theirs = await asyncio.wait_for(read_request(), _SERVE_TIMEOUT_S)
            timeout_s = REACH_TIMEOUT_S if isinstance(request, TryTargets) else _SERVE_TIMEOUT_S
            timeout_s += request.left_s if isinstance(request, Survey) else 0
            await asyncio.wait_for(answer(request, theirs), timeout_s)
        except Refused as refusal:
            self._record_drop(str(refusal), host)
            writer.write(_framed(packets.refusal()))
        except asyncio.IncompleteReadError as error:
            if error.partial:
                self._record_drop("malformed", host)
        except (*_FAILURES, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            self._serving -= 1
            self._unauthenticated.pop(writer, None)
            writer.close()


@lru_cache(maxsize=16384)
def _is_own_address(host: str) -> bool:
    """Return whether the kernel would send to this address from the same address. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, MESH_PORT))
        return bool(probe.getsockname()[0] == host)


def _unmapped(host: str) -> str:
    """Return the plain IPv4 address for an IPv4-mapped IPv6 address, and any other unchanged."""
    return host.removeprefix("::ffff:")


def _framed(packet: bytes) -> bytes:
    return len(packet).to_bytes(4, "big") + packet


async def _read_frame(reader: asyncio.StreamReader, limit: int) -> bytes:
    size = int.from_bytes(await reader.readexactly(4), "big")
    if size > limit:
        raise Refused("oversized")
    return await reader.readexactly(size)
