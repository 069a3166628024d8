"""The unit's text for one installation, and whether somebody has edited an installed one."""

import hashlib
import re

from watchdog.daemon.base.errors import ConfigError
from watchdog.service import package_data

PATH = "/etc/systemd/system/meshdog.service"
KEY_PATH = "/etc/meshdog/mesh.key"
CREDENTIALS_SINCE = 247
_SHIPPED_PROGRAM = "/usr/local/bin/meshdog"


def render(program: str, credential: bool) -> str:
    text = package_data.path("systemd/meshdog.service").read_text()
    if not credential:
        text = re.sub(r"^#.*\nLoadCredential=.*\n", "", text, flags=re.M)
        text = text.replace("${CREDENTIALS_DIRECTORY}/mesh.key", KEY_PATH)
    text = text.replace(_SHIPPED_PROGRAM, _quoted(program))
    return f"{_seal(text)}\n{text}"


def is_untouched(text: str) -> bool:
    """Whether it is as some release of `meshdog install` wrote it."""
    first, _, rest = text.partition("\n")
    return first == _seal(rest)


def _seal(text: str) -> str:
    return f"# Written by `meshdog install`. sha256: {hashlib.sha256(text.encode()).hexdigest()}"


def _quoted(program: str) -> str:
    if not program.isprintable() or set(program) & set("\"'\\$"):
        raise ConfigError(
            f"systemd cannot run {program!r}, whose path has a quote, a backslash, a $ or a control character;"
            " install meshdog in a folder such as /opt/meshdog"
        )
    escaped = program.replace("%", "%%")
    return f'"{escaped}"' if " " in program else escaped
