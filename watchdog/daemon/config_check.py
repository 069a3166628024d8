"""`meshdog daemon --check`: find what would keep the daemon from starting, and leave nothing changed."""

import errno
import os
import socket
import stat

from watchdog.common import sockets
from watchdog.core.mesh.wire import Address
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.files import check_writable
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.config.keys import read_keys
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.incidents.store import check_state_dir
from watchdog.daemon.net.http_sockets import http_sockets
from watchdog.daemon.net.mesh_transport import MeshTransport


def check_settings(settings: Settings) -> None:
    """Raise ConfigError for what the daemon would refuse. A daemon that runs may be the one that has the ports."""
    if settings.key_file:
        read_keys(settings.key_file)
    _check_socket(settings.socket)
    check_state_dir(settings.state_dir)
    if running := sockets.connect(settings.socket) or sockets.find_daemon():
        running.close()
    check_mesh(settings.bind, settings.keyed, any_port=running is not None)
    if settings.http is not None:
        check_http((settings.http[0], 0) if running else settings.http)


def check_mesh(bind: Address | None, keyed: bool, any_port: bool) -> None:
    MeshTransport(bind, [], keyed, SetupProblems(), [0] if any_port else []).release()


def check_http(address: Address) -> None:
    for bound in http_sockets(address, None):
        bound.close()


def _check_socket(path: str) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect_ex(path)  # It raises only for a path that is too long.
        if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise FileExistsError(errno.EEXIST, "a file that is not a socket is there")
        folder = os.path.dirname(path)
        if folder == sockets.user_folder() and os.path.lexists(folder):
            sockets.private_folder()
        check_writable(folder)
    except OSError as error:
        reason = error.strerror or str(error)
        raise ConfigError(f"socket: cannot listen on {path}: {reason}; choose another with --socket") from None
