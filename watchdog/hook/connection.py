"""The hook's Unix socket to the daemon. It uses `_socket`, because gevent and test tools patch `socket`."""

import _socket
import contextlib
import ctypes
import json
import select
import struct
from collections.abc import Sequence
from typing import Any

from watchdog.common import sockets
from watchdog.hook.isolation.descriptors import Descriptor
from watchdog.hook.isolation.unpatched import libc

_SEND_TIMEOUT_S = 0.5  # Short, because a crashing trainer sends too, and a frozen daemon must not hold it up.
_NETLINK_SOCK_DIAG = 4
_POLL_FD = struct.Struct("ihh")
_encode, _decode = json.JSONEncoder().encode, json.JSONDecoder().decode


class DaemonConnection:
    """A connection that carries one JSON message a line. A failed send closes it, and it can be opened again."""

    def __init__(self) -> None:
        self.is_open = False
        self._held: tuple[_socket.socket, Descriptor] | None = None
        self._inbox = b""
        self._poll_request = ctypes.create_string_buffer(_POLL_FD.size)

    def open(self) -> bool:
        """Connect to the first daemon that listens, and return whether there is one. This never blocks."""
        for path in sockets.daemon_paths():
            socket = self._unconnected()
            try:
                socket.connect(path)
            except (OSError, ValueError):
                continue
            if sockets.is_trusted(path, socket):
                self.is_open, self._inbox = True, b""
                return True
            self.close()
        return False

    def _unconnected(self) -> _socket.socket:
        """Return the socket to connect with.

        One socket is reused for every try, because a new one would briefly take the program's next descriptor number.
        """
        if self._held is None or not self._held[1].is_ours():
            self.close()
            descriptor = Descriptor(_socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM).detach())
            self._held = _socket.socket(fileno=descriptor.number), descriptor
            self._held[0].setblocking(False)
        return self._held[0]

    def _connected(self) -> _socket.socket | None:
        """Return the socket, or None if it is not connected or the program has closed its descriptor."""
        if not self.is_open or (held := self._held) is None:
            return None
        if not held[1].is_ours():
            self.close()
            return None
        return held[0]

    def send_with_files(self, message: dict[str, Any], fds: Sequence[int]) -> None:
        """Send a message with file descriptors, or close on failure. The first message never waits for the daemon."""
        if (socket := self._connected()) is None:
            return
        line, rights = _line(message), (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
        try:
            if socket.sendmsg([line], [rights], _socket.MSG_NOSIGNAL) < len(line):
                raise BlockingIOError
            socket.settimeout(_SEND_TIMEOUT_S)
        except OSError:
            self.close()

    def send_socket_table(self) -> None:
        """Send a netlink socket, through which a daemon in another network namespace can read our TCP counters."""
        with contextlib.suppress(OSError):
            table = Descriptor(_socket.socket(_socket.AF_NETLINK, _socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG).detach())
            self.send_with_files({"type": "socket_table"}, [table.number])
            table.close()

    def send(self, message: dict[str, Any]) -> None:
        try:
            if (socket := self._connected()) is not None:
                socket.sendall(_line(message), _socket.MSG_NOSIGNAL)
        except OSError:
            self.close()

    def wait(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s` for data, and return whether there is any. With no connection, this only sleeps."""
        fd = held[1].number if self.is_open and (held := self._held) is not None else -1
        _POLL_FD.pack_into(self._poll_request, 0, fd, select.POLLIN, 0)
        return bool(libc.poll(self._poll_request, 1, int(timeout_s * 1000) + 1) > 0)

    def receive(self) -> list[dict[str, Any]]:
        if (socket := self._connected()) is None:
            return []
        if not (data := socket.recv(65536)):
            self.close()
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        return [_decode(line.decode()) for line in lines]

    def close(self) -> None:
        held, self._held, self.is_open = self._held, None, False
        if held is not None:
            held[0].detach()
            held[1].close()


def _line(message: dict[str, Any]) -> bytes:
    return _encode(message).encode() + b"\n"
