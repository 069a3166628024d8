"""What the installer asks of systemd."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from watchdog.daemon.base.errors import ConfigError

_LIBRARY_FOLDERS = ("lib/systemd", "usr/lib/systemd", "usr/lib64/systemd", "usr/lib/*/systemd")


def running_version() -> int | None:
    if not shutil.which("systemctl") or not os.path.isdir("/run/systemd/system"):
        raise ConfigError(
            "systemd is not running here. To build an image, add --root /. Without systemd, have your own"
            " supervisor run `meshdog daemon --key-file FILE`, or use `meshdog run`"
        )
    return _number(systemctl("show", "--property=Version"))


def image_version(root: Path) -> int | None:
    """From its library's name, since an image's programs may not run here."""
    libraries = (each for folder in _LIBRARY_FOLDERS for each in root.glob(f"{folder}/libsystemd-shared-*.so"))
    return next((_number(library.name) for library in libraries), None)


def _number(text: str) -> int | None:
    return int(found[0]) if (found := re.search(r"\d{3}", text)) else None


def systemctl(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise ConfigError(f"`systemctl {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout


def last_statuses(since: float) -> list[str]:
    """Of the daemon itself, since `systemctl` only says that it failed."""
    command = ["journalctl", "--identifier=meshdog", f"--since=@{since:.6f}", "--output=cat", "--quiet"]
    try:
        subprocess.run(["journalctl", "--sync"], capture_output=True, timeout=10)
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return list(dict.fromkeys(done.stdout.splitlines()[-3:]))
