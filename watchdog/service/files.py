"""Planning the files that `meshdog install` writes: the unit, the config and the key.

The `plan_` functions write nothing, so that an error in any of them leaves the system unchanged.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.files import write_atomically
from watchdog.daemon.config.keys import new_key, read_keys
from watchdog.daemon.config.settings import SYSTEM_CONFIG, load_settings, read_file
from watchdog.service import package_data, unit


@dataclass(frozen=True)
class PlannedFile:
    """A file that the installer will write or keep."""

    path: Path
    data: bytes | None  # None keeps the existing file.
    mode: int = 0o600
    replaces: bool = False  # It may overwrite an existing file.

    def write(self) -> None:
        if self.data is not None:
            _make_folder(self.path.parent)
            write_atomically(str(self.path), self.data, replace=self.replaces, mode=self.mode)


def under(root: Path, path: str) -> Path:
    """Return an absolute path moved under `root`. Raises ConfigError if a symlink puts its folder outside `root`."""
    found = root / path.lstrip("/")
    if not found.parent.resolve().is_relative_to(root.resolve()):
        raise ConfigError(f"a link leads {found} out of {root}; run this in a chroot, with --root /")
    return found


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)  # Whatever the umask.


def plan_unit(root: Path, text: str, replace_edited: bool) -> list[PlannedFile]:
    """Plan the unit. If the installed one was edited, plan a backup if `replace_edited` is set, and otherwise raise."""
    path = under(root, unit.PATH)
    if path.is_symlink() and os.readlink(path) == os.devnull:
        raise ConfigError("the service is masked; run `systemctl unmask meshdog` first")
    new = PlannedFile(path, text.encode(), 0o644, replaces=True)
    if not path.exists():
        return [new]
    if (old := path.read_bytes()) == new.data:
        return [PlannedFile(path, None)]
    if unit.is_untouched(old.decode(errors="replace")):
        return [new]
    if not replace_edited:
        raise ConfigError(
            f"{path} was edited, or written by hand. Move your changes to `systemctl edit meshdog`,"
            " then add --replace-unit, which keeps a copy"
        )
    number = 1
    while os.path.lexists(copy := path.with_name(f"{path.name}.~{number}~")):
        number += 1
    return [PlannedFile(copy, old, path.stat().st_mode & 0o666), new]


def plan_config(root: Path, mode: str | None) -> tuple[PlannedFile, str, str | None]:
    """Return the planned config, the mode that the daemon will have, and the key file that the config names."""
    path = under(root, SYSTEM_CONFIG)
    if not os.path.lexists(path):
        text = package_data.path("systemd/meshdog.toml").read_text()
        text = text.replace('#mode = "enforce"', f'mode = "{mode}"') if mode else text
        return PlannedFile(path, text.encode()), mode or "enforce", None
    settings = load_settings({"config": str(path)}, {})
    if mode not in (None, settings.mode):
        raise ConfigError(
            f'{path} has mode "{settings.mode}", and a config is never overwritten; write mode = "{mode}" in it,'
            " or leave out --mode"
        )
    return PlannedFile(path, None), settings.mode, settings.key_file


def plan_key(root: Path, source: str | None) -> PlannedFile:
    """Plan the key: keep an installed one, or else copy `source` (`-` is standard input), or else make a new one."""
    path = under(root, unit.KEY_PATH)
    given, keys = (None, None) if source is None else _read_key(source)
    if not os.path.lexists(path):
        return PlannedFile(path, given or new_key().encode())
    installed = read_keys(str(path))
    if keys is not None and keys != installed:
        raise ConfigError(
            f"{path} holds another key than the one given, and a key is never overwritten. Remove it if it is"
            " the wrong one; to change the key under running jobs, see docs/fleet.md"
        )
    return PlannedFile(path, None)


def _read_key(source: str) -> tuple[bytes, list[bytes]]:
    """Return a key file's bytes and its keys. The keys are parsed from a copy, because a pipe can be read only once."""
    data = sys.stdin.buffer.read() if source == "-" else read_file("key_file", source)
    with tempfile.NamedTemporaryFile(buffering=0) as copy:
        copy.write(data)
        try:
            return data, read_keys(copy.name)
        except ConfigError as error:
            raise ConfigError(str(error).replace(copy.name, "standard input" if source == "-" else source)) from None


def enable_in_image(root: Path) -> None:
    """Make the link that `systemctl enable` would make."""
    link = under(root, unit.PATH).parent / "multi-user.target.wants/meshdog.service"
    _make_folder(link.parent)
    if not os.path.lexists(link):
        link.symlink_to(unit.PATH)
