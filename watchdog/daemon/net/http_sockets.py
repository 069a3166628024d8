"""Opening the HTTP port. This is separate from the server, so that checking an address does not import aiohttp."""

import errno
import socket

from watchdog.core.mesh.wire import Address
from watchdog.daemon.base.errors import ConfigError


def http_sockets(address: Address, backlog: int | None) -> list[socket.socket]:
    """Bind a socket to each of the host's addresses, and listen if `backlog` is given. Raises ConfigError."""
    opened: list[socket.socket] = []
    try:
        for family, kind, _, _, sockaddr in dict.fromkeys(socket.getaddrinfo(*address, type=socket.SOCK_STREAM)):
            try:
                opened.append(listener := socket.socket(family, kind))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if family == socket.AF_INET6:
                    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                listener.setblocking(False)
                listener.bind(sockaddr)
                if backlog is not None:
                    listener.listen(backlog)
            except OSError as error:
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
                missing = error  # Skip this address, such as ::1 for `localhost` where IPv6 is off.
                if error.errno == errno.EADDRNOTAVAIL:
                    opened.pop().close()
        if not opened:
            raise missing
    except (OSError, UnicodeError) as error:
        for listener in opened:
            listener.close()
        reason = getattr(error, "strerror", None) or error
        fix = "choose another with --http, or off"
        raise ConfigError(f"http: cannot listen on {address[0]}:{address[1]}: {reason}; {fix}") from None
    return opened
