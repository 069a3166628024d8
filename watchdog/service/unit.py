"""Rendering the systemd unit, and detecting whether an installed one has been edited."""

import hashlib
import re

from watchdog.daemon.base.errors import ConfigError
from watchdog.service import package_data

PATH = "/etc/systemd/system/meshdog.service"
KEY_PATH = "/etc/meshdog/mesh.key"
CREDENTIALS_SINCE = 247  # The first systemd that has LoadCredential=.
_SHIPPED_PROGRAM = "/usr/local/bin/meshdog"


def render(program: str, use_credential: bool) -> str:
    """Return the unit's text. With `use_credential`, systemd passes the key; without, the daemon reads its file."""
    text = package_data.path("systemd/meshdog.service").read_text()
    if not use_credential:
        text = re.sub(r"^#.*\nLoadCredential=.*\n", "", text, flags=re.M)
        text = text.replace("${CREDENTIALS_DIRECTORY}/mesh.key", KEY_PATH)
    text = text.replace(_SHIPPED_PROGRAM, _quoted(program))
    return f"{_checksum_line(text)}\n{text}"


def is_untouched(text: str) -> bool:
    """Return whether the unit still matches the checksum that some release of `meshdog install` put at its top."""
    first, _, rest = text.partition("\n")
    return first == _checksum_line(rest)


def _checksum_line(text: str) -> str:
    return f"# Written by `meshdog install`. sha256: {hashlib.sha256(text.encode()).hexdigest()}"


def _quoted(program: str) -> str:
    """Return the path as it must be written in ExecStart=."""
    if not program.isprintable() or set(program) & set("\"'\\$"):
        raise ConfigError(
            f"systemd cannot run {program!r}, whose path has a quote, a backslash, a $ or a control character;"
            " install meshdog in a folder such as /opt/meshdog"
        )
    escaped = program.replace("%", "%%")
    return f'"{escaped}"' if " " in program else escaped
