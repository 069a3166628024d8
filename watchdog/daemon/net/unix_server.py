"""The Unix socket on which hooks and the CLI reach the daemon."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import socket
import stat
from collections import Counter, deque
from collections.abc import Callable

import msgspec

from collectors.processes import if_present
from watchdog.common import sockets
from watchdog.core.fmt import printable
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.json_chunks import json_chunks
from watchdog.daemon.base.token_bucket import TokenBucket
from watchdog.daemon.config.keys import private_folder
from watchdog.daemon.net.unix_messages import AnyMessage, Hello, InvalidMessage, decode
from watchdog.daemon.net.unix_senders import find_sender

log = logging.getLogger(__name__)
_MAX_BYTES = 4 << 20  # Of one message.
MAX_CONNECTIONS_PER_USER = 1024
MAX_CONNECTIONS_PER_PROCESS = 32
_MAX_UNREAD_BYTES = 64 << 20  # Of all of one user's unfinished messages.
_MESSAGE_RATE, _BYTE_RATE = (64, 10), (32 << 20, 8 << 20)  # For each connection: a burst, and then so many a second.
_MAX_FDS = 3  # As many as come with a `Hello`.
_SO_PEERPIDFD = 77  # Since Linux 6.5. Python's socket module lacks it.
_FIRST_MESSAGE_TIMEOUT_S = 10  # A real client sends as soon as it connects, so this only closes idle connections.
_ANSWER_TIMEOUT_S = 30  # To encode and send the largest answer. Then a client that does not read is dropped.
_WARNINGS_REMEMBERED = 64


class Connection:
    """One client of the Unix socket. Its messages go to `on_message`, and it is dropped if it exceeds a limit."""

    def __init__(self, peer: socket.socket, server: "UnixServer") -> None:
        # If the kernel names no peers, only the daemon's own user can connect. A pid of 0 is unknown.
        self.pid, self.uid = sockets.peer_credentials(peer) if server.knows_peers else (0, os.geteuid())
        self._counted_pid = self.pid
        self.on_message: Callable[[AnyMessage], None] = self._on_first_message
        self.closed = False
        self._socket, self._server = peer, server
        self._fds: list[int] = []
        self._buffer = bytearray()
        self._message_tokens, self._byte_tokens = TokenBucket(*_MESSAGE_RATE), TokenBucket(*_BYTE_RATE)
        server.by_user[self.uid] += 1
        server.by_process[self.pid] += 1
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.call_later(_FIRST_MESSAGE_TIMEOUT_S, self.close)
        self._loop.add_reader(peer, self.read)

    def _on_first_message(self, message: AnyMessage) -> None:
        if isinstance(message, Hello) and self._fds and not self._server.knows_peers:
            try:
                self.pid = find_sender(self._socket, self._fds[0], message.memory_fd)
            except OSError:
                self.close()  # The hook tries again.
                return
        self._server.on_first_message(self, message)

    def open_pidfd(self) -> int | None:
        """Return a pidfd of the process that connected, if the kernel can give one."""
        with if_present():
            try:
                return self._socket.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
            except OSError as error:
                if error.errno != errno.ENOPROTOOPT:
                    raise
        return None

    def take_fds(self) -> list[int]:
        """Return the descriptors received so far. The caller must close them."""
        fds, self._fds = self._fds, []
        return fds

    def read(self) -> bool:
        """Read once from the socket, handle the complete messages, and return whether there may be more to read."""
        if self.closed:
            return False
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, 1 << 18, _MAX_FDS)
        except BlockingIOError:
            return False
        except OSError:
            data, fds = b"", []
        self._fds += fds
        try:
            self._receive(data)
        except InvalidMessage as problem:
            self.drop(str(problem))
        if not data:
            self.close()
        return not self.closed

    def _receive(self, data: bytes) -> None:
        """Buffer the data, and deliver each complete message. Raises InvalidMessage."""
        self._buffer += data
        self._server.unread[self.uid] += len(data)
        if len(self._fds) > _MAX_FDS:
            raise InvalidMessage("it sent too many descriptors")
        if not self._byte_tokens.spend(len(data)):
            raise InvalidMessage("it sent too much too fast")
        while b"\n" in data and not self.closed and (end := self._buffer.find(b"\n")) >= 0:
            encoded, self._buffer[: end + 1] = bytes(self._buffer[:end]), b""
            self._server.unread[self.uid] -= end + 1
            if not self._message_tokens.spend():
                raise InvalidMessage("it sent too many messages too fast")
            self._deadline.cancel()
            self.on_message(decode(encoded))
        if len(self._buffer) > _MAX_BYTES or (self._buffer and self._server.unread[self.uid] > _MAX_UNREAD_BYTES):
            raise InvalidMessage(f"it sent a message over {_MAX_BYTES >> 20} MiB, or its user too many unfinished ones")

    def drop(self, why: str) -> None:
        """Drop this client, and give the reason both to it and to the log."""
        self._server.warn_once(f"dropped pid {self.pid} of uid {self.uid}: {printable(why, 300)}")
        self.send(type="notice", text=f"the daemon dropped this process: {why}")
        self.close()

    def send(self, **message: object) -> None:
        """Send a message without waiting. If the client has stopped reading, the message is lost."""
        self._message_tokens.spend(-1)  # The client's reply must not count against its rate limit.
        with contextlib.suppress(OSError):
            self._socket.send(msgspec.json.encode(message) + b"\n", socket.MSG_NOSIGNAL)

    async def answer(self, answer: object) -> None:
        """Send the answer to a CLI request, which may be large."""

        async def send(copy: socket.socket) -> None:
            async for chunk in json_chunks(answer, end=b"\n"):
                await self._loop.sock_sendall(copy, chunk)

        if not self.closed:
            with contextlib.suppress(OSError, asyncio.TimeoutError), self._socket.dup() as copy:
                await asyncio.wait_for(send(copy), _ANSWER_TIMEOUT_S)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.on_message = lambda message: None  # Its handler refers to this connection, and both can now be freed.
            self._deadline.cancel()
            self._loop.remove_reader(self._socket)
            self._socket.close()
            self._server.by_user[self.uid] -= 1
            self._server.by_process -= Counter([self._counted_pid])
            self._server.unread[self.uid] -= len(self._buffer)
            self._buffer.clear()
            for fd in self.take_fds():
                os.close(fd)


class UnixServer:
    """Listens on the daemon's Unix socket, and limits what each user and each process may use."""

    def __init__(self, path: str) -> None:
        self.by_user: Counter[int] = Counter()  # Open connections, by uid.
        self.by_process: Counter[int] = Counter()  # Open connections, by pid.
        self.unread: Counter[int] = Counter()  # Bytes of unfinished messages, by user.
        self._warning_tokens = TokenBucket(10, 0.1)
        self._logged: deque[str] = deque(maxlen=_WARNINGS_REMEMBERED)
        self._path = path
        try:
            self.knows_peers = sockets.kernel_names_peers()
            self._lock_fd = self._lock_path()
            # Only root can watch other users' jobs. Anyone may then connect, if the kernel reports each client's uid.
            self._listeners = [_listen(path, 0o666 if os.geteuid() == 0 and self.knows_peers else 0o600)]
        except OSError as error:
            raise cannot_listen(path, error) from None
        if path == sockets.SYSTEM_SOCKET and self.knows_peers:  # An abstract socket is open to every user.
            with contextlib.suppress(OSError):
                self._listeners.append(_listen(sockets.ABSTRACT_SOCKET))

    def _lock_path(self) -> int:
        """Lock the path against other daemons, remove a stale socket, and return the lock's descriptor."""
        if self._path == sockets.user_socket():
            private_folder()
        os.makedirs(os.path.dirname(self._path), 0o755, exist_ok=True)
        lock_fd = os.open(f"{self._path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fix = "stop it, or choose another with --socket"
            raise ConfigError(f"socket: another daemon already listens on {self._path}; {fix}") from None
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(self._path).st_mode):
                raise FileExistsError(errno.EEXIST, "a file that is not a socket is there")
            if live := sockets.connect(self._path):
                live.close()
                raise OSError(errno.EADDRINUSE, "another program listens there")
            os.unlink(self._path)
        return lock_fd

    def start(self, on_first_message: Callable[[Connection, AnyMessage], None]) -> None:
        self.on_first_message = on_first_message
        for listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def warn_once(self, text: str) -> None:
        """Log a warning unless it was logged lately, so that one client's repeated error cannot hide the others'."""
        if text not in self._logged and self._warning_tokens.spend():
            self._logged.append(text)
            log.warning("%s", text)

    def _accept(self, listener: socket.socket) -> None:
        try:
            peer, _ = listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.error("cannot accept a rank: %s; raise the daemon's limit on open files", error.strerror)
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener)
            loop.call_later(1, self.start, self.on_first_message)
            return
        peer.setblocking(False)
        connection = Connection(peer, self)
        if self.by_user[connection.uid] > MAX_CONNECTIONS_PER_USER:
            connection.drop(f"its user has over {MAX_CONNECTIONS_PER_USER} connections on this node")
        elif connection.pid > 0 and self.by_process[connection.pid] > MAX_CONNECTIONS_PER_PROCESS:
            connection.drop(f"it has over {MAX_CONNECTIONS_PER_PROCESS} connections")
        connection.read()

    def close(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        os.close(self._lock_fd)


def cannot_listen(path: str, error: OSError) -> ConfigError:
    return ConfigError(f"socket: cannot listen on {path}: {error.strerror or error}; choose another with --socket")


def _listen(path: str, mode: int | None = None) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        listener.bind(path)
        if mode is not None:
            os.chmod(path, mode)
    except OSError:
        listener.close()
        raise
    listener.listen(1024)
    listener.setblocking(False)
    return listener
