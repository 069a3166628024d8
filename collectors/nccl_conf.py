"""Reads NCCL's configuration files as one process sees them. A read may wait on a hung mount."""

import contextlib
import os
import pwd
import stat

_SYSTEM_FILE = "/etc/nccl.conf"
_MAX_BYTES, _MAX_SETTINGS, _MAX_LENGTH = 1 << 16, 64, 1024


def read(pid: int, uid: int, user_file: str = "") -> dict[str, str]:
    """Return the settings in `user_file` (default: ~/.nccl.conf) and /etc/nccl.conf. A name's first value wins."""
    if not user_file:
        with contextlib.suppress(KeyError):  # NCCL uses the user database, not HOME.
            user_file = f"{pwd.getpwuid(uid).pw_dir}/.nccl.conf"
    found: dict[str, str] = {}
    for path in filter(None, (user_file, _SYSTEM_FILE)):
        for line in _read_as_user(f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd'}/{path}", uid).split("\n"):
            name, equals, value = line.partition("=")  # NCCL strips neither spaces nor quotes.
            if equals and name.startswith("NCCL_") and name.isidentifier() and len(found) < _MAX_SETTINGS:
                found.setdefault(name[:_MAX_LENGTH], value[:_MAX_LENGTH])
    return found


def _read_as_user(path: str, uid: int) -> str:
    """Return the file's text, or "" unless it is a regular file that `uid` may read.

    The user chooses the path and the daemon may be root, so the file is checked before it is really opened.
    """
    try:
        fd = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except (OSError, ValueError):
        return ""
    try:
        found = os.fstat(fd)
        is_public = found.st_uid == 0 and found.st_mode & stat.S_IROTH
        readable = uid in (os.geteuid(), found.st_uid) or is_public
        if not (stat.S_ISREG(found.st_mode) and found.st_size and readable):  # Files in /proc have no size.
            return ""
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            return file.read(_MAX_BYTES).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(fd)
