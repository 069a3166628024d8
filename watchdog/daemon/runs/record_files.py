"""Reads and writes run records: one JSON file for each attempt on each node, which is replaced atomically.

A file is named UID-JOB-ATTEMPT-RANK.json, with hashes for JOB and ATTEMPT. So a reader can pick out one job's records,
and a few of the copies that thousands of nodes may have of one attempt, without opening the others.
"""

import contextlib
import glob
import hashlib
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterable

import msgspec

from collectors import processes
from collectors.processes import Process
from watchdog.core.grouping import group_by
from watchdog.core.runs.record import FORMAT, RunRecord, write_interval_s
from watchdog.core.runs.report import Outcome
from watchdog.daemon.base.files import read_stored
from watchdog.daemon.config.paths import runs_folder, sidecars_folder
from watchdog.daemon.net.hosts import machine

log = logging.getLogger(__name__)
KEPT = 1000  # How many attempts one folder keeps.
_NAME = re.compile(r"(?P<attempt>(?P<uid>\d+)-[0-9a-f]{8}-[0-9a-f]{8})-(?P<rank>\d+)\.json")
_COPIES_READ = 3  # One node may have been lost before the attempt ended, and another may have left early.
_LATE_S = 10  # For a write to be seen on another machine, whose clock may differ too.
_DRAFT_KEPT_S = 3600  # A daemon that is killed as it writes leaves a temporary file.


def short_hash(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]


def job_prefix(uid: int, job: str) -> str:
    return f"{uid}-{short_hash(job)}-"


def file_name(record: RunRecord) -> str:
    return f"{job_prefix(record.uid, record.job)}{short_hash(record.id)}-{record.first_rank}.json"


def folders_in(state_dir: str) -> list[str]:
    """Return a state folder's own folder of records, and those of the sidecars that have used it."""
    return [runs_folder(state_dir), *sorted(glob.glob(runs_folder(f"{glob.escape(sidecars_folder(state_dir))}/*")))]


def this_daemon() -> tuple[str, int, int]:
    """Return an id of the machine and pid namespace that this process runs in, and its pid and start time."""
    with contextlib.suppress(OSError):
        if (process := processes.find(os.getpid())) is not None:
            return f"{machine()}-{os.stat('/proc/self/ns/pid').st_ino}", *process
    return "", 0, 0


def _names_in(folder: str) -> list[re.Match[str]]:
    try:
        return [found for name in os.listdir(folder) if (found := _NAME.fullmatch(name))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_all(folders: Iterable[str], prefix: str = "") -> list[RunRecord]:
    """Return the records whose file names start with `prefix`. Raises OSError if a folder cannot be listed."""
    files = [(name, folder) for folder in folders for name in _names_in(folder) if name[0].startswith(prefix)]
    here, records = this_daemon()[0], []
    for copies in group_by(files, lambda file: file[0]["attempt"]).values():
        copies.sort(key=lambda file: int(file[0]["rank"]))
        found = (_read_one(os.path.join(folder, name[0])) for name, folder in copies)
        records += [record for record, _ in zip(filter(None, found), range(_COPIES_READ), strict=False)]
    for record in records:
        if record.outcome == Outcome.RUNNING and not _is_still_written(record, here):
            record.outcome = Outcome.UNKNOWN
    return records


def _read_one(path: str) -> RunRecord | None:
    try:
        return read_stored(path, RunRecord, FORMAT)
    except FileNotFoundError:  # It has just been renamed or removed.
        return None
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        log.warning("skipped %s, and left it as it is: %s", path, error)
        return None


def _is_still_written(record: RunRecord, here: str) -> bool:
    where, pid, started = record.daemon
    if here and where == here:
        with contextlib.suppress(OSError):
            return Process(pid, started).is_alive()
    return time.time() - record.ended < 2 * write_interval_s(record.meter.last.at_s) + _LATE_S


def remove(folder: str, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, name))


def remove_oldest(folder: str, kept: int = KEPT) -> None:
    """Keep `kept` attempts. Remove those of the user who has the most, so that no user can flush out another's."""
    for draft in glob.glob(f"{glob.escape(folder)}/*.tmp"):
        if time.time() - _written_at(draft) > _DRAFT_KEPT_S:
            remove(folder, os.path.basename(draft))
    attempts = list(group_by(_names_in(folder), lambda name: name["attempt"]).values())
    if len(attempts) <= kept:
        return
    attempts.sort(key=lambda names: _written_at(os.path.join(folder, names[0][0])))
    counts = Counter(names[0]["uid"] for names in attempts)
    while len(attempts) > kept:
        counts[uid := counts.most_common(1)[0][0]] -= 1
        for name in attempts.pop(next(index for index, names in enumerate(attempts) if names[0]["uid"] == uid)):
            remove(folder, name[0])


def _written_at(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0
