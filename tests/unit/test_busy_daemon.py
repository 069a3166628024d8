"""A daemon judges a job while its views are blocked, and jobs that have ended cost it little."""

import asyncio
import contextlib
import gc
import math
import signal
import subprocess
import sys
import threading
import weakref
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import aiohttp
import pytest
from harness.dispatchers import on_a_loop, wait
from harness.processes import clean_env, free_port
from simulator.training import JobSpec, Launch
from simulator.world import simulation

from watchdog.core.limits import Limits
from watchdog.daemon.api.incident_list import IncidentList
from watchdog.daemon.base import tasks
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control import dormant_jobs, garbage, job_controller
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.main import Daemon
from watchdog.daemon.metrics import scrapes
from watchdog.daemon.net.unix_server import UnixServer

# It idles until the end of its input.
RANK = "import sys, watchdog; watchdog.beat(0); watchdog.beat(1); sys.stdin.read()"


@contextlib.asynccontextmanager
async def running(folder):
    """Run a daemon on this loop. Yield it, with functions that start a job of one rank and fetch the metrics."""
    address, http, ranks = str(folder / "socket"), ("127.0.0.1", free_port()), []
    settings = Settings(
        socket=address, state_dir=str(folder), bind=("127.0.0.1", 0), http=http, nvml=False, key="k" * 32
    )

    async def start(name, stall_s=600):
        env = clean_env(MESHDOG_SOCKET=address, MESHDOG_JOB=name, MESHDOG_TIMEOUT_STALL=stall_s)
        ranks.append(rank := subprocess.Popen([sys.executable, "-c", RANK], stdin=subprocess.PIPE, env=env))
        await wait(lambda: rank.pid in [process.pid for process in daemon.registry.host.rank_processes])
        return rank

    async def scrape():
        async with aiohttp.request("GET", f"http://{http[0]}:{http[1]}/metrics") as response:
            return await response.text()

    with contextlib.closing(UnixServer(address)) as server:
        daemon, stop = Daemon(settings, server), asyncio.Event()
        serving = asyncio.ensure_future(daemon.run(stop))
        await wait(lambda: daemon.is_ready)
        try:
            yield SimpleNamespace(
                daemon=daemon, jobs=daemon.registry.jobs.values(), start=start, scrape=scrape, http=http
            )
        finally:
            for rank in ranks:
                rank.kill()
                rank.communicate()
            stop.set()
            await serving
            gc.unfreeze()
    assert daemon.registry.internal_errors == 0


@on_a_loop
async def test_a_hang_is_ended_while_a_scrape_is_blocked_and_the_scrape_shows_the_moment_before(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "FEW_RANKS", 0)  # The judge needs a thread too.
    is_blocked, may_go_on, collect = threading.Event(), threading.Event(), scrapes._Snapshot.collect
    with mock.patch.object(
        scrapes._Snapshot, "collect", lambda self: (is_blocked.set(), may_go_on.wait(60), collect(self))[2]
    ):
        async with running(tmp_path) as node:
            rank = await node.start("hangs", stall_s=1)
            (job,) = node.jobs
            job.pause(600)
            scrape = asyncio.ensure_future(node.scrape())
            await wait(is_blocked.is_set)
            job.pause(0)
            await wait(lambda: rank.poll() is not None)
            assert (rank.returncode, job.current.verdict.finding.kind, scrape.done()) == (
                -signal.SIGTERM,
                "hang",
                False,
            )
            may_go_on.set()
            assert 'state="paused"} 1.0' in await scrape


@on_a_loop
async def test_a_search_stops_taking_turns_once_its_client_has_gone(tmp_path):
    searches = []

    async def search(*arguments):
        searches.append(asyncio.current_task())
        await asyncio.Event().wait()

    async with running(tmp_path) as node:
        with mock.patch.object(IncidentList, "page", search):
            _, client = await asyncio.open_connection(*node.http)
            client.write(b"GET /api/v1/history?find=a HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await wait(lambda: searches)
            client.close()
            await wait(searches[0].done)


@on_a_loop
async def test_a_scrape_needs_no_thread(tmp_path):
    async with running(tmp_path) as node:
        await node.start("trains")
        with (
            mock.patch.object(tasks, "_spare", mock.Mock(**{"pop.side_effect": IndexError})),
            mock.patch.object(threading.Thread, "start", side_effect=RuntimeError),
        ):
            while "meshdog_job_attempts{" not in (text := await node.scrape()):  # The next tick begins its record.
                await asyncio.sleep(0.01)
    assert "meshdog_rank_up{" in text


@on_a_loop
async def test_ended_jobs_take_turns_wake_for_a_new_rank_and_are_freed_without_a_collection(tmp_path, monkeypatch):
    for module, values in {
        dormant_jobs: {"TURNS_PER_TICK": 1},
        garbage: {"MANY_JOBS": -1, "EMPTY_AFTER_TICKS": 5, "_OTHER_BLOCKS": math.inf},
        job_controller: {"SETTLE_S": 0.1, "_LINGER_S": math.inf},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    ticks, tick, thresholds = Counter(), JobController.tick, gc.get_threshold()
    monkeypatch.setattr(JobController, "tick", lambda job: (ticks.update([job.name]), tick(job)))
    gc.disable()
    try:
        async with running(tmp_path) as node:
            registry = node.daemon.registry
            registry.garbage.empties_jobs = True
            for name in "abc":
                (await node.start(name)).communicate()
            await wait(lambda: all(job.has_settled(tasks.clock()) for job in node.jobs))
            ticks.clear()
            for _ in range(6):
                registry.tick()
            assert ticks == {"a": 2, "b": 2, "c": 2}

            monkeypatch.setattr(dormant_jobs, "TURNS_PER_TICK", 0)
            rank = await node.start("a", stall_s=1)
            await wait(lambda: rank.poll() is not None)
            assert [incident.kind for incident in node.daemon.store.all() if not incident.is_warning] == ["hang"]

            await node.scrape()
            parts = [
                weakref.ref(part) for job in node.jobs for part in (job, job.state, job.saves, *job.ranks.values())
            ]
            parts += [weakref.ref(rank.hook) for job in node.jobs for rank in job.ranks.values()]
            monkeypatch.setattr(dormant_jobs, "TURNS_PER_TICK", 1)
            monkeypatch.setattr(job_controller, "_LINGER_S", 0)
            monkeypatch.setattr(job_controller, "_CONDEMNED_LINGER_S", 0)
            await wait(lambda: not any(part() for part in parts))
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()


@pytest.mark.parametrize(
    ("jobs", "blocks", "collects"),
    [(1, 300_000, True), (2000, 2_500_000, False), (2000, 9_000_000, True), (2000, 0, True)],
)
def test_full_collections_are_put_off_while_there_are_many_jobs_and_memory_has_not_grown(jobs, blocks, collects):
    usual, policy = gc.get_threshold(), garbage.Garbage()
    with mock.patch.object(sys, "getallocatedblocks", return_value=blocks):
        policy.tick(jobs)
    chosen = gc.get_threshold()
    policy.tick(0)
    assert (chosen == usual, gc.get_threshold()) == (collects, usual)


def test_a_node_on_which_a_job_is_dormant_answers_gossip_and_ends_the_next_attempt(monkeypatch):
    monkeypatch.setattr(dormant_jobs, "TURNS_PER_TICK", 0)
    with simulation(1, 2) as world:
        spec = JobSpec("job", "master", 4, Limits(stall=10), (world.machines[0].address,))
        first = Launch(world, spec, world.machines, 0.3)
        world.timeline.run(5)
        jobs, tick = [machine.daemon.jobs[spec] for machine in world.machines], JobController.tick
        turns = dormant_jobs.DormantJobs()

        def tick_unless_dormant(job):
            if job is jobs[0]:
                turns.begin_tick([job], (), tasks.clock())
            if not job.is_dormant:
                tick(job)

        monkeypatch.setattr(JobController, "tick", tick_unless_dormant)
        first.broken = True
        first.processes[0].end(-9)
        world.timeline.run(40)
        assert jobs[0].is_dormant
        assert [job.state.members.not_alive_since for job in jobs] == [{}, {}]
        second = Launch(world, spec, world.machines, 0.3)
        world.timeline.run(5)
        second.broken = second.processes[0].hung = True
        assert world.timeline.run(12, lambda: all(process.status is not None for process in second.processes))
        assert [(job.current.id.number, job.current.verdict.finding.kind) for job in jobs] == [(2, "hang")] * 2
