"""NCCL's settings in its configuration files, as one process finds them. A read may wait on a hung mount."""

import contextlib
import os
import pwd
import stat

_SYSTEM_FILE = "/etc/nccl.conf"
_MAX_BYTES, _MAX_SETTINGS, _MAX_LENGTH = 1 << 16, 64, 1024


def read(pid: int, uid: int, user_file: str = "") -> dict[str, str]:
    """Return the settings of `user_file` or else ~/.nccl.conf, and of the system's file. The first value counts."""
    if not user_file:
        with contextlib.suppress(KeyError):  # NCCL goes by the user database, and not by HOME.
            user_file = f"{pwd.getpwuid(uid).pw_dir}/.nccl.conf"
    found: dict[str, str] = {}
    for path in filter(None, (user_file, _SYSTEM_FILE)):
        for line in _text(f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd'}/{path}", uid).split("\n"):
            name, equals, value = line.partition("=")  # NCCL strips neither spaces nor quotes.
            if equals and name.startswith("NCCL_") and name.isidentifier() and len(found) < _MAX_SETTINGS:
                found.setdefault(name[:_MAX_LENGTH], value[:_MAX_LENGTH])
    return found


def _text(path: str, uid: int) -> str:
    """The user chooses the path, so it is opened only once it is known to be a plain file that they may read."""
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
