"""The unit, the config and the key under one root. Everything is checked before anything is written."""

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
class File:
    path: Path
    data: bytes | None  # None keeps what is there.
    mode: int = 0o600
    replaces: bool = False

    def write(self) -> None:
        if self.data is not None:
            _make_folder(self.path.parent)
            write_atomically(str(self.path), self.data, replace=self.replaces, mode=self.mode)


def under(root: Path, path: str) -> Path:
    found = root / path.lstrip("/")
    if not found.parent.resolve().is_relative_to(root.resolve()):
        raise ConfigError(f"a link leads {found} out of {root}; run this in a chroot, with --root /")
    return found


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)  # Whatever the umask.


def plan_unit(root: Path, text: str, replace_edited: bool) -> list[File]:
    path = under(root, unit.PATH)
    if path.is_symlink() and os.readlink(path) == os.devnull:
        raise ConfigError("the service is masked; run `systemctl unmask meshdog` first")
    new = File(path, text.encode(), 0o644, replaces=True)
    if not path.exists():
        return [new]
    if (old := path.read_bytes()) == new.data:
        return [File(path, None)]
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
    return [File(copy, old, path.stat().st_mode & 0o666), new]


def plan_config(root: Path, mode: str | None) -> tuple[File, str, str | None]:
    """With the mode that the daemon will have, and the key file that the config names."""
    path = under(root, SYSTEM_CONFIG)
    if not os.path.lexists(path):
        text = package_data.path("systemd/meshdog.toml").read_text()
        text = text.replace('#mode = "enforce"', f'mode = "{mode}"') if mode else text
        return File(path, text.encode()), mode or "enforce", None
    settings = load_settings({"config": str(path)}, {})
    if mode not in (None, settings.mode):
        raise ConfigError(
            f'{path} has mode "{settings.mode}", and a config is never overwritten; write mode = "{mode}" in it,'
            " or leave out --mode"
        )
    return File(path, None), settings.mode, settings.key_file


def plan_key(root: Path, source: str | None) -> File:
    path = under(root, unit.KEY_PATH)
    given, keys = (None, None) if source is None else _read_key(source)
    if not os.path.lexists(path):
        return File(path, given or new_key().encode())
    installed = read_keys(str(path))
    if keys is not None and keys != installed:
        raise ConfigError(
            f"{path} holds another key than the one given, and a key is never overwritten. Remove it if it is"
            " the wrong one; to change the key under running jobs, see docs/operations.md"
        )
    return File(path, None)


def _read_key(source: str) -> tuple[bytes, list[bytes]]:
    """The file, and the keys in it. They are read from a copy, since a pipe can be read only once."""
    data = sys.stdin.buffer.read() if source == "-" else read_file("key_file", source)
    with tempfile.NamedTemporaryFile(buffering=0) as copy:
        copy.write(data)
        try:
            return data, read_keys(copy.name)
        except ConfigError as error:
            raise ConfigError(str(error).replace(copy.name, "standard input" if source == "-" else source)) from None


def enable_in_image(root: Path) -> None:
    link = under(root, unit.PATH).parent / "multi-user.target.wants/meshdog.service"
    _make_folder(link.parent)
    if not os.path.lexists(link):
        link.symlink_to(unit.PATH)
