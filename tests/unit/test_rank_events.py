"""A rank's events are handled one at a time, and never inside the code that reports them."""

import asyncio
import contextlib
import subprocess
import sys

import pytest
from harness.processes import clean_env

from watchdog.daemon.base.tasks import until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.main import Daemon
from watchdog.daemon.net.unix_server import UnixServer
from watchdog.daemon.ranks.events import RankEvents


def test_an_event_that_comes_during_another_is_handled_after_it():
    calls = []

    def handle(process):
        calls.append(f"begin {process}")
        if process == "a":
            events.put("c")
        calls.append(f"end {process}")

    async def run():
        for process in "aba":
            events.put(process)
        assert calls == []
        await asyncio.sleep(0)

    events = RankEvents(handle)
    asyncio.run(run())
    assert calls == ["begin a", "end a", "begin b", "end b", "begin c", "end c"]


MOVES_THEN_RAISES = "watchdog.init(job='new', rank=0, world_size=2); raise ValueError"
ABORTS_THEN_MOVES = "threading.Timer(0.05, lambda: os.environ.update(MASTER_PORT='2')).start(); watchdog.abort('NaN')"


@pytest.mark.parametrize(
    ("script", "first_job_checks_first", "expected"),
    [
        (MOVES_THEN_RAISES, False, [None, "crash"]),
        (MOVES_THEN_RAISES, True, [None, "crash"]),
        (ABORTS_THEN_MOVES, False, ["abort"]),
    ],
    ids=["moves, then raises", "moves, then raises, and its first job notices", "aborts, then moves"],
)
def test_a_failure_counts_for_the_job_that_the_rank_was_in_when_it_failed(
    folder, script, first_job_checks_first, expected
):
    """The daemon's loop is blocked until the rank has exited, so it finds all of the rank's messages at once."""
    address = str(folder / "socket")
    settings = Settings(
        socket=address, state_dir=str(folder), bind=("127.0.0.1", 0), http=None, nvml=False, key="k" * 32
    )
    env = clean_env(
        MESHDOG_SOCKET=address, MESHDOG_JOB="first", RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=1
    )
    command = [sys.executable, "-c", f"import os, threading, watchdog; watchdog.beat(); input(); {script}"]

    async def verdicts():
        with contextlib.closing(UnixServer(address)) as server:
            daemon, stop = Daemon(settings, server), asyncio.Event()
            running, jobs = asyncio.ensure_future(daemon.run(stop)), daemon.registry.jobs.values()
            rank = subprocess.Popen(command, stdin=subprocess.PIPE, env=env)
            assert await until(lambda: jobs, 60)
            (first,) = jobs
            rank.communicate(b"\n", timeout=60)
            if first_job_checks_first:
                first.catch_up()
            assert await until(lambda: any(job.current.verdict for job in jobs), 60)
            seen = [first, *(job for job in jobs if job is not first)]
            stop.set()
            await running
            return [job.current.verdict and job.current.verdict.finding.kind_name for job in seen]

    assert asyncio.run(verdicts()) == expected
