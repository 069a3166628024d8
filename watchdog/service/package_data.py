"""The data files that come with the package: the unit, the example config, dashboards and a script."""

import shutil
from pathlib import Path

from watchdog.daemon.base.errors import ConfigError

_EXTRAS = ("dashboards", "examples/drain_slurm_node.py", "systemd")


def path(name: str) -> Path:
    """Return where a data file is installed, given its path in the repository. An editable install reads the clone."""
    top = Path(__file__).parents[2]
    return (packaged if (packaged := top / "meshdog_files").is_dir() else top) / name


def copy_extras(folder: Path) -> list[Path]:
    """Copy the data files to a folder, and return the top-level copies. Copy nothing if an existing file differs."""
    sources = [file for name in _EXTRAS for file in (path(name), *sorted(path(name).rglob("*"))) if not file.is_dir()]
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
