"""Reads a process tree's TCP connections and their byte counts, because downloads do not show in /proc/PID/io."""

import errno
import math
import os
import socket
import struct
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from collectors import abilities, proc_net, sock_diag
from collectors.processes import Process, if_present, open_files, read_text
from watchdog.core.samples import TcpConnection

_CONNECTING, _LISTENING = 2, 10
_STATES = sum(1 << state for state in (1, _CONNECTING, 4, 5, 8, _LISTENING))  # 1 is established; 4, 5, 8 are closing.
_STATE_AND_PORTS, _INODE = struct.Struct("!xB2xHH"), struct.Struct("68xI")
_TCP_INFO = struct.Struct("44xI4xI64xQQ")  # Milliseconds since the last send and receive; bytes acked and received.


class _Socket(NamedTuple):
    """One TCP socket, as sock_diag reports it."""

    state: int
    local_port: int
    remote_port: int
    sent_ms: int
    received_ms: int
    bytes_acked: int
    bytes_received: int

    @property
    def silent_s(self) -> float:
        return min(self.sent_ms, self.received_ms) / 1000

    @property
    def sent_last(self) -> bool:
        """Whether the socket may be waiting for a reply: it is connecting, or has sent since it last received."""
        has_sent = self.bytes_acked > 1  # The handshake counts as one byte.
        return self.state == _CONNECTING or (has_sent and (not self.bytes_received or self.sent_ms <= self.received_ms))


class SocketTable:
    """The TCP sockets of one network namespace. They are read when first needed, and cached until `expire`."""

    def __init__(self, diag: socket.socket | None = None) -> None:
        """`diag` is a sock_diag socket of another network namespace. If it is None, the daemon's namespace is read."""
        self._diag = diag
        self._sockets: dict[int, bytes] | None = None

    @classmethod
    def from_descriptor(cls, fd: int) -> "SocketTable | None":
        """Take over a descriptor that a rank has sent. Return None unless it is a sock_diag socket."""
        try:
            diag = socket.socket(fileno=fd)
        except OSError:
            os.close(fd)
            return None
        if (diag.family, diag.proto) == (socket.AF_NETLINK, sock_diag.PROTOCOL):
            return cls(diag)
        diag.close()
        return None

    def expire(self) -> None:
        self._sockets = None

    def close(self) -> None:
        if self._diag is not None:
            self._diag.close()

    def sockets(self) -> dict[int, bytes] | None:
        """Return each socket's message by inode, or None if the kernel lists none. Raise OSError if it cannot now."""
        if self._sockets is None:
            try:
                if self._diag is not None:
                    self._sockets = _read(self._diag)
                else:
                    with sock_diag.open_socket() as diag:
                        self._sockets = _read(diag)
            except OSError as error:
                if error.errno not in sock_diag.UNSUPPORTED:
                    raise
        return self._sockets


def _read(diag: socket.socket) -> dict[int, bytes]:
    try:
        return {_INODE.unpack_from(message)[0]: message for message in sock_diag.tcp_sockets(diag, _STATES)}
    except struct.error:
        raise OSError(errno.EIO, "sock_diag's answer cannot be read") from None


def _parse(message: bytes) -> _Socket:
    info = sock_diag.tcp_info(message)
    counters = _TCP_INFO.unpack_from(info) if len(info) >= _TCP_INFO.size else (0, 0, 0, 0)
    return _Socket(*_STATE_AND_PORTS.unpack_from(message), *counters)


class Traffic:
    """One process tree's TCP connections, and a running total of their bytes that includes closed connections."""

    def __init__(self, table: SocketTable) -> None:
        self._shared = table
        self._own: SocketTable | None = None
        self._carried: dict[int, int] = {}
        self._total = 0

    def use_table(self, table: SocketTable | None) -> None:
        """Switch to a table of the tree's own network namespace, or to the daemon's if None. Close any earlier one."""
        if self._own is not None:
            self._own.close()
        self._own = table

    def read(
        self, head: Process, tree: Iterable[Process], store_port: int | None, within_s: float = math.inf
    ) -> tuple[int, list[TcpConnection]]:
        """Return the total bytes, and the tree's outgoing connections except those to the rendezvous store.

        A connection's new bytes are added to the total only if it has carried some in the last `within_s`.
        """
        if self._own is not None:
            self._own.expire()
        # An older hook sends no sock_diag socket of its own namespace.
        sockets = (self._own or self._shared).sockets() if self._own or shares_our_network(head) else None
        held = {inode: link for process in tree if process != head for inode, link in _sockets_of(process.pid)}
        held |= (of_head := dict(_sockets_of(head.pid)))
        if sockets is None:
            # Count the whole namespace: extra bytes cannot end a healthy job.
            return proc_net.interface_bytes(head.pid), _untimed_connections(head, held, of_head, store_port)
        parsed = {inode: _parse(sockets[inode]) for inode in held if inode in sockets}
        # Leave out a rendezvous store that this rank hosts: the other ranks poll it even while this rank hangs.
        ours = {inode: tcp for inode, tcp in parsed.items() if tcp.local_port != store_port}
        carried = {inode: tcp.bytes_acked + tcp.bytes_received for inode, tcp in ours.items()}
        listening = {tcp.local_port for tcp in ours.values() if tcp.state == _LISTENING}
        connections = [
            TcpConnection(
                remote_port=tcp.remote_port,
                silent_s=tcp.silent_s,
                sent_last=tcp.sent_last,
                of_child=inode not in of_head,
                close_on_exec=tcp.sent_last and _closes_on_exec(held[inode]),
            )
            for inode, tcp in ours.items()
            if tcp.local_port not in listening and tcp.remote_port != store_port
        ]
        recent = (inode for inode, tcp in ours.items() if tcp.silent_s <= within_s)
        self._total += sum(max(0, carried[inode] - self._carried.get(inode, 0)) for inode in recent)
        self._carried = carried
        return self._total, connections


def _untimed_connections(
    head: Process, held: dict[int, str], of_head: Container[int], store_port: int | None
) -> list[TcpConnection]:
    """Return the outgoing connections among the `held` sockets, without knowing when each was last used."""
    listed = proc_net.tcp_sockets(head.pid) if held else {}
    ours = {inode: listed[inode] for inode in held.keys() & listed.keys() if 1 << listed[inode].state & _STATES}
    listening = {tcp.local_port for tcp in ours.values() if tcp.state == _LISTENING}
    return [
        TcpConnection(tcp.remote_port, None, of_child=inode not in of_head, close_on_exec=_closes_on_exec(held[inode]))
        for inode, tcp in ours.items()
        if tcp.local_port not in listening and store_port not in (tcp.local_port, tcp.remote_port)
    ]


def _closes_on_exec(link: str) -> bool:
    fields = read_text(link.replace("/fd/", "/fdinfo/")).split()
    return "flags:" in fields and bool(int(fields[fields.index("flags:") + 1], 8) & os.O_CLOEXEC)


def shares_our_network(process: Process) -> bool:
    return network_namespace(process.pid) in (0, network_namespace(os.getpid()))


def network_namespace(pid: int) -> int:
    """Return the inode of the process's network namespace, or 0 if that is not shown."""
    with if_present():
        return os.stat(f"/proc/{pid}/ns/net").st_ino if abilities.can_tell_networks_apart() else 0
    return 0


def _sockets_of(pid: int) -> Iterator[tuple[int, str]]:
    return ((int(target[8:-1]), link) for link, target in open_files(pid) if target.startswith("socket:["))


def socket_inodes(pid: int) -> Iterator[int]:
    return (inode for inode, _ in _sockets_of(pid))
