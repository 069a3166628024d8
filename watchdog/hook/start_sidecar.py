"""Implements `init(daemon=True)`: the first of a node's ranks starts the sidecar, and the others wait for it."""

import contextlib
import fcntl
import hashlib
import os
import re
import socket
import subprocess
import sys
import time

from watchdog.common import sockets
from watchdog.common.stderr import print_notice_once

_READY_S = 30  # Generous, because a new Python starts slowly on a busy node. After it, training goes on unwatched.
# The wait after starting a sidecar. A running one holds the start lock, so another is started only if it has died.
_RETRY_S = 1.0
_MAX_STARTS = 2
# Ranks share a sidecar only if these variables are equal, because its settings depend on them.
_SCOPE_VARIABLES = re.compile("SLURM_JOB_ID|HOME|MESHDOG_(?!SOCKET$).*")
# The sidecar forks at once so that it is not a rank's descendant, because descendants are killed with the rank.
_SIDECAR_CODE = (
    "import os, sys; os.fork() and os._exit(0); sys.path[:] = sys.argv[2:];"
    " from watchdog.sidecar.main import serve_ranks; serve_ranks(sys.argv[1])"
)


def ensure_sidecar() -> None:
    """Find or start this node's sidecar, and point MESHDOG_SOCKET at it. Under `meshdog run`, do nothing."""
    if os.environ.get(sockets.UNDER_RUN):
        return
    try:
        names = sorted(name for name in os.environ if _SCOPE_VARIABLES.fullmatch(name))
        scope = repr([socket.gethostname(), *((name, os.environ[name]) for name in names)])
        path = f"{sockets.private_folder()}/run-{hashlib.sha256(scope.encode()).hexdigest()[:12]}.sock"
        _wait_or_start(path)
    except OSError as error:
        print_notice_once(f"could not start this node's sidecar: {error}. Training goes on.")
    else:
        os.environ["MESHDOG_SOCKET"] = path


def import_path() -> list[str]:
    """Return `sys.path` with the user's folders last, so that the user's modules cannot shadow the sidecar's."""
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    standard = os.path.dirname(os.__file__)

    def is_the_users(folder: str) -> bool:
        return not (folder == ours or folder.startswith(standard) or folder.endswith("-packages"))

    return sorted(filter(None, sys.path), key=is_the_users)


def _wait_or_start(path: str) -> None:
    """Wait until a sidecar listens on `path`. Start one whenever no other process holds the start lock."""
    deadline, starts, retry_at = time.monotonic() + _READY_S, 0, 0.0
    while (connection := sockets.connect(path)) is None:
        if (now := time.monotonic()) > deadline:
            raise OSError(f"it was not ready within {_READY_S} s")
        if now >= retry_at:
            with open(f"{path}.start", "w") as lock, contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The sidecar inherits the lock and keeps it.
                if (starts := starts + 1) > _MAX_STARTS:
                    raise OSError("it exited while starting")
                _start(path, lock.fileno())
            retry_at = now + _RETRY_S
        time.sleep(0.02)
    connection.close()


def _start(path: str, lock_fd: int) -> None:
    command = [sys.executable, "-Wignore", "-c", _SIDECAR_CODE, path, *import_path()]
    quiet = subprocess.DEVNULL
    # If the trainer has closed a standard stream, the lock has that stream's number.
    copy, stderr = fcntl.fcntl(lock_fd, fcntl.F_DUPFD_CLOEXEC, 3), quiet if lock_fd == 2 else None
    try:
        subprocess.run(command, stdin=quiet, stdout=quiet, stderr=stderr, pass_fds=[copy], start_new_session=True)
    finally:
        os.close(copy)
