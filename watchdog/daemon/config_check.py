"""`meshdog daemon --check`: find what would keep the daemon from starting, and leave nothing changed."""

import errno
import os
import socket
import stat

from watchdog.common import sockets
from watchdog.core.mesh.wire import Address
from watchdog.daemon.base.files import check_writable
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.config.keys import read_keys
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.incidents.store import check_state_dir
from watchdog.daemon.net.http_sockets import http_sockets
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.daemon.net.unix_server import cannot_listen


def check_settings(settings: Settings) -> None:
    """Raise the ConfigError that starting the daemon would raise."""
    if settings.key_file:
        read_keys(settings.key_file)
    _check_socket(settings.socket)
    check_state_dir(settings.state_dir)
    # A running daemon may hold the ports. So if there is one, bind to port 0, which checks only the host.
    if running := sockets.connect(settings.socket) or sockets.find_daemon():
        running.close()
    MeshTransport(settings.bind, [], settings.keyed, SetupProblems(), [0] if running else []).close_unstarted()
    if settings.http is not None:
        check_http((settings.http[0], 0) if running else settings.http)


def check_http(address: Address) -> None:
    """Raise ConfigError if the address cannot be bound."""
    for bound in http_sockets(address, None):
        bound.close()


def _check_socket(path: str) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect_ex(path)  # This raises only for a path that is too long.
        if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise FileExistsError(errno.EEXIST, "a file that is not a socket is there")
        folder = os.path.dirname(path)
        if folder == sockets.user_folder() and os.path.lexists(folder):
            sockets.private_folder()
        check_writable(folder)
    except OSError as error:
        raise cannot_listen(path, error) from None
