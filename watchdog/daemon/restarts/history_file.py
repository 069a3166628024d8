"""The history file: the verdicts of a Slurm job's earlier runs, which `meshdog requeue` keeps for its next run."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from watchdog.common.launcher_env import parse_count
from watchdog.core.incident import Incident
from watchdog.core.retries.history import MAX_VERDICTS
from watchdog.daemon.base.files import read_stored, write_stored

FORMAT = 1
_KEPT_S = 90 * 86400  # Far longer than a job waits in the queue and then runs.


class _HistoryFile(Struct, frozen=True):
    format: int
    runs: list[list[Incident]]  # Each run's verdicts, without evidence. The oldest come first.


def path_of(state_dir: str, env: Mapping[str, str]) -> str:
    name = f"{env.get('SLURM_CLUSTER_NAME', '')}-{env.get('SLURM_JOB_ID', '')}"
    return os.path.join(state_dir, "requeues", re.sub(r"[^\w-]", "_", name) + ".json")


def was_requeued(env: Mapping[str, str]) -> bool:
    return bool(parse_count(env.get("SLURM_RESTART_COUNT")))


def read_runs(state_dir: str, env: Mapping[str, str], warn: Callable[[str], None]) -> list[list[Incident]]:
    """Return the verdicts of each earlier run. A job that was never requeued has none, even if its id is reused."""
    if not was_requeued(env):
        return []
    try:
        return read_stored(path := path_of(state_dir, env), _HistoryFile, FORMAT).runs
    except FileNotFoundError:
        return []
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        warn(f"cannot read {path}: {error}. The job's failures before this run are not taken into account.")
        return []


def write_runs(state_dir: str, env: Mapping[str, str], runs: list[list[Incident]]) -> None:
    """Store the latest runs' verdicts, and remove the files of jobs that ended long ago. Raises OSError.

    A damaged file is kept under another name. One of a later format is left as it is, which raises ValueError.
    """
    try:
        read_stored(path := path_of(state_dir, env), _HistoryFile, FORMAT)
    except FileNotFoundError:
        pass
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        os.rename(path, f"{path}.{os.urandom(4).hex()}.damaged")
    kept = [[replace(verdict, evidence=None) for verdict in run[-MAX_VERDICTS:]] for run in runs[-MAX_VERDICTS:]]
    write_stored(path, msgspec.json.encode(_HistoryFile(FORMAT, kept)) + b"\n")
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(path)) as entries:
        for entry in entries:
            if entry.name.endswith(".json") and time.time() - entry.stat().st_mtime > _KEPT_S:
                os.unlink(entry)
