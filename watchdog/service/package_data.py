"""The files that come with the package."""

import shutil
from pathlib import Path

from watchdog.daemon.base.errors import ConfigError

_EXTRAS = ("dashboards", "examples/drain_slurm_node.py", "systemd")


def path(name: str) -> Path:
    """`name` is as in the repository, which is also where an editable install finds it."""
    top = Path(__file__).parents[2]
    return (packaged if (packaged := top / "meshdog_files").is_dir() else top) / name


def copy_extras(folder: Path) -> list[Path]:
    """Copies nothing if that would replace a file which differs."""
    sources = [each for name in _EXTRAS for each in (path(name), *sorted(path(name).rglob("*"))) if not each.is_dir()]
    copies = {folder / source.relative_to(path("")): source for source in sources}
    for copy, source in copies.items():
        if copy.exists() and copy.read_bytes() != source.read_bytes():
            raise ConfigError(f"{copy} exists and differs, so nothing was copied; name a new folder")
    for copy, source in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            copy.chmod(0o755 if copy.suffix == ".py" else 0o644)
    return [folder / name for name in _EXTRAS]
