"""A rank's events are handled one at a time, and never inside the code that reports them."""

import asyncio
import contextlib
import errno
import itertools
import subprocess
import sys
from unittest import mock

import pytest
from harness.processes import clean_env

from watchdog.daemon.base.tasks import until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control import claims
from watchdog.daemon.control.job_controller import JobController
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


def verdicts(folder, scripts, meanwhile=lambda job: None):
    """Return the verdicts of the ranks' first job and of any later one.

    The daemon's loop is blocked until the ranks have exited, so it finds all of their messages at once.
    """
    address = str(folder / "socket")
    settings = Settings(
        socket=address, state_dir=str(folder), bind=("127.0.0.1", 0), http=None, nvml=False, key="k" * 32
    )
    job = {
        "MESHDOG_SOCKET": address,
        "MESHDOG_JOB": "first",
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
    }

    def start(number, script):
        command = [sys.executable, "-c", f"import os, threading, watchdog; watchdog.beat(); input(); {script}"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=clean_env(RANK=number, **job))

    async def run():
        with contextlib.closing(UnixServer(address)) as server:
            daemon, stop = Daemon(settings, server), asyncio.Event()
            running, jobs = asyncio.ensure_future(daemon.run(stop)), daemon.registry.jobs.values()
            ranks = [start(number, script) for number, script in enumerate(scripts)]
            assert await until(lambda: sum(len(job.ranks) for job in jobs) == len(ranks), 60)
            (first,) = jobs
            for rank in ranks:
                rank.communicate(b"\n", timeout=60)
            meanwhile(first)
            assert await until(lambda: any(job.current.verdict for job in jobs), 60)
            seen = [first, *(job for job in jobs if job is not first)]
            stop.set()
            await running
            return [job.current.verdict and job.current.verdict.finding.kind_name for job in seen]

    return asyncio.run(run())


@pytest.mark.parametrize("meanwhile", [lambda job: None, JobController.catch_up], ids=["event", "first job notices"])
def test_a_crash_after_a_move_counts_for_the_new_job(folder, meanwhile):
    assert verdicts(folder, [MOVES_THEN_RAISES], meanwhile) == [None, "crash"]


def test_a_crash_after_a_move_counts_for_the_new_job_although_a_read_fails(folder, monkeypatch):
    def fail_once(job):
        outcomes = itertools.chain([OSError(errno.ENOMEM, "no memory")], itertools.repeat(mock.DEFAULT))
        monkeypatch.setattr(claims, "job_key", mock.Mock(wraps=claims.job_key, side_effect=outcomes))

    assert verdicts(folder, [MOVES_THEN_RAISES], fail_once) == [None, "crash"]


def test_an_abort_before_a_move_counts_for_the_first_job(folder):
    assert verdicts(folder, [ABORTS_THEN_MOVES]) == ["abort"]


def test_a_cause_that_waits_behind_a_new_identity_still_beats_another_ranks_death(folder):
    scripts = ["os.environ['NCCL_DEBUG'] = 'WARN'; watchdog.abort('NaN')", "os._exit(3)"]
    assert verdicts(folder, scripts, JobController.catch_up) == ["abort"]
