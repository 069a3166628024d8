"""The ranks and their timers, saved beside the socket so that a restarted daemon goes on where the last one stopped.

A hook reconnects by itself, but not in a rank that is stopped or holds the GIL, and it does not know how long its rank
has been idle. Times are those of the monotonic clock, so the file is good only until the next boot.
"""

import contextlib
import logging
import math
import os
import time

import msgspec
from msgspec import Struct

from collectors import heartbeats
from collectors.processes import Process
from watchdog.core.progress.rank_timers import SavedTimers
from watchdog.core.saves.history import ConfirmedSave, SaveHistory
from watchdog.daemon.base.files import write_stored
from watchdog.daemon.base.routine_timers import rest
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.job.job import Job
from watchdog.daemon.net.hosts import machine
from watchdog.daemon.net.unix_messages import Hello
from watchdog.daemon.ranks.rank import Rank

log = logging.getLogger(__name__)
FORMAT = 1
_INTERVAL_S = 0.65  # Between saves: two slow ticks. A crash of the daemon loses no more of the timers than this.
_LONGEST_UNSAVED_S = 5  # Timers are saved after this long without progress, or once a slower step is overdue.


class SavedRank(Struct, frozen=True):
    """What a new daemon needs to watch a running rank again without the hook's help."""

    process: Process
    uid: int
    hello: Hello
    paused_until: float = 0
    timers: SavedTimers | None = None
    saves: tuple[ConfirmedSave, ...] = ()


class SavedRanks(Struct, frozen=True):
    """The contents of SOCKET.ranks. `machine` identifies the boot in which its times and pids are valid."""

    format: int
    machine: str
    ranks: tuple[SavedRank, ...]


class RankSaver:
    """Writes SOCKET.ranks while the daemon runs, and reads it when the daemon starts."""

    def __init__(self, socket_path: str, registry: Registry) -> None:
        self._path, self._registry = f"{socket_path}.ranks", registry
        self._written: tuple[SavedRank, ...] | None = None

    def restore(self) -> None:
        """Watch the saved ranks that still run. One that cannot be read is left to reconnect."""
        for saved in self._read():
            with contextlib.suppress(OSError):
                self._adopt(saved)

    def _read(self) -> tuple[SavedRank, ...]:
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise ValueError("it is another user's")
                saved = msgspec.msgpack.decode(file.read(), type=SavedRanks)
            return saved.ranks if (saved.format, saved.machine) == (FORMAT, machine()) else ()
        except FileNotFoundError:
            return ()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("skipped %s, so the timers of running jobs start from zero: %s", self._path, error)
            return ()

    def _adopt(self, saved: SavedRank) -> None:
        process, hello = saved.process, saved.hello
        with contextlib.ExitStack() as unless_adopted:
            fds = []
            for number in (hello.memory_fd, hello.memory_fd if hello.dump_fd is None else hello.dump_fd):
                fds.append(heartbeats.open_memory_file(process.pid, number))
                unless_adopted.callback(os.close, fds[-1])
            if not (process.is_alive() and process.belongs_to(saved.uid)):
                return
            rank = Rank(process, saved.uid, hello, fds, self._registry.host)
            unless_adopted.pop_all()
        rank.sample(now := time.monotonic())
        job = self._registry.adopt(rank)
        if job is not None and saved.saves:
            job.save_histories[rank] = SaveHistory(saved.saves)
        if job is not None and saved.paused_until > max(now, job.state.paused_until + 1):
            job.pause(saved.paused_until - now)
        if saved.timers is not None:
            rank.timers.restore(saved.timers, rank.limits, time.monotonic())

    async def keep_saving(self) -> None:
        while True:
            await rest(_INTERVAL_S)
            await self.save()

    async def save(self) -> None:
        """Write the file if anything has changed, or remove it if there are no ranks."""
        now, jobs = time.monotonic(), self._registry.jobs.values()
        ranks = tuple(_saved(rank, job, now) for job in jobs for rank in job.ranks.values() if rank.alive)
        if ranks != self._written:
            with contextlib.suppress(OSError):  # The next save tries again.
                data = msgspec.msgpack.encode(SavedRanks(FORMAT, machine(), ranks))
                await in_thread(lambda: write_stored(self._path, data, sync=False) if ranks else self._remove())
                self._written = ranks

    def _remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)


def _saved(rank: Rank, job: Job, now: float) -> SavedRank:
    is_quiet = now - rank.timers.progress_at > min(rank.limits.stall / 8, _LONGEST_UNSAVED_S)
    is_quiet = is_quiet and not rank.timers.is_in_usual_gap(rank.limits, now)
    hello = msgspec.structs.replace(rank.hook.hello, identity=rank.hook.identity)
    paused_until = job.state.paused_until if now < job.state.paused_until < math.inf else 0
    timers, saves = rank.timers.save(now) if is_quiet else None, tuple(job.save_history(rank).saves)
    return SavedRank(rank.process, rank.uid, hello, paused_until, timers, saves)
