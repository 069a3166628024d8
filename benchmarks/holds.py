"""Measures how long a real daemon's event loop is held up, after many short jobs and with one large job.

Each view is asked for alone, and then all at once while a job hangs. The large job's other nodes are made up.
"""

import argparse
import contextlib
import http.client
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.daemons import Daemon
from harness.processes import clean_env, ending_what_is_started, free_port, wait_for

from watchdog.common import sockets

HERE = Path(__file__).parent
STALL_S = 3
ASKS = 3
CACHED_S = 0.55  # The daemon reuses some answers for half a second.
CLIENTS_PER_VIEW = 2
# Forks jobs of two ranks, six at a time. Every other job crashes, and half of the jobs have one name.
SHORT_JOBS = """
import gc, importlib, os, pkgutil, sys, time, watchdog.hook
for module in pkgutil.walk_packages(watchdog.hook.__path__, "watchdog.hook."):
    importlib.import_module(module.name)
gc.disable()
for number in range(int(sys.argv[1])):
    name = f"job{number}" if number % 4 < 2 else "sweep"
    for rank in range(2):
        if not os.fork():
            os.environ.update(MESHDOG_JOB=name, RANK=str(rank), MASTER_PORT=str(1024 + number))
            for step in range(3):
                watchdog.beat(step)
                time.sleep(0.04)
            os._exit(number % 2 and rank)
    for _ in range(2 * (number >= 5)):
        os.wait()
for _ in range(2 * min(int(sys.argv[1]), 5)):
    os.wait()
"""
HANGING_RANK = """
import itertools, os, sys, time, watchdog
for step in itertools.count():
    if os.path.exists(sys.argv[1]):
        time.sleep(3600)
    watchdog.beat(step)
    time.sleep(0.02)
"""


class TimedDaemon(Daemon):
    """A daemon whose holds are recorded, with methods that each print one row of the table."""

    def __init__(self, folder, verbose, **options):
        self._holds, self._verbose, self.fault = folder / "holds", verbose, folder / "fault"
        super().__init__(folder, "gpu-0000", command=[sys.executable, HERE / "timed_daemon.py", self._holds], **options)

    def route(self, path):
        with contextlib.closing(http.client.HTTPConnection(self.http, timeout=120)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            body = response.read()
        assert response.status == 200, (path, body)
        return body

    def get(self, path):
        return self.route(path).decode()

    def command(self, name, **arguments):
        """Return a command's answer without decoding it, which would take a core from the daemon."""
        request = json.dumps({"type": "command", "name": name, **arguments}).encode()
        answer = sockets.exchange(sockets.connect(self.socket, 120), request, 120)
        assert answer.startswith(b'{"result":'), (name, answer[:200])
        return answer

    def views(self, job, reported):
        """Return a function for each view, by name. `job` is running, and `reported` is the job to report on."""
        routes = ["/metrics", *(f"/api/v1/{name}" for name in ("status", "overview", "incidents", "history?find=a"))]
        return {f"`{path}`": partial(self.route, path) for path in routes} | {
            "`meshdog status`": partial(self.command, "status"),
            "`meshdog incidents`, `nodes`": partial(self.command, "incidents"),
            "`meshdog report`": partial(self.command, "runs", target=reported),
            "`meshdog stacks`": partial(self.command, "stacks", target=job),
        }

    def start_ranks(self, name, count, world_size, stall_s):
        env = {"MESHDOG_SOCKET": self.socket, "MESHDOG_JOB": name, "MESHDOG_TIMEOUT_STALL": stall_s}
        env |= {"WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1000}
        command, quietly = [sys.executable, "-c", HANGING_RANK, self.fault], {"stderr": subprocess.DEVNULL}
        ranks = [subprocess.Popen(command, env=clean_env(**env, RANK=rank), **quietly) for rank in range(count)]
        wait_for(lambda: self.metric("meshdog_job_ranks_seen", job_name=name) == world_size, name, interval=0.5)
        return ranks

    def hang(self):
        self.fault.touch()
        return time.monotonic()

    def row(self, name, measure):
        """Print the seconds that `measure` returns, if any, and the longest hold while it ran."""
        began, seconds = time.monotonic(), measure()
        time.sleep(0.1)  # For the pass that is under way.
        holds = [hold for hold in map(json.loads, self._holds.read_text().split("\n")[:-1]) if hold["at"] > began]
        longest = (max((hold[key] for hold in holds), default=0) for key in ("wall_s", "cpu_s"))
        cells = [f"{1000 * hold_s:.0f} ms" if hold_s else "under 5 ms" for hold_s in longest]
        print(f"| {name} | {'' if seconds is None else f'{seconds:.2f} s'} | {' | '.join(cells)} |", flush=True)
        for hold in sorted(holds, key=lambda hold: -hold["cpu_s"])[: 3 * self._verbose]:
            spent = ", ".join(f"{what} {1000 * spent_s:.0f}" for what, spent_s in hold["spent"])
            print(f"    {1000 * hold['cpu_s']:.0f} ms: {spent}", flush=True)

    def each_view(self, views):
        for name, ask in views.items():
            self.row(name, partial(median_s, ask))

    def hang_under_load(self, ranks, views):
        def end_hang():
            with asking_all_the_time(views):
                time.sleep(1)
                began = self.hang()
                wait_for(lambda: all(rank.poll() is not None for rank in ranks), "the hang to end", 120, 0.005)
                return time.monotonic() - began

        self.row(f"Ending a hang with a {STALL_S} s timeout, with all of those asked at once", end_hang)
        explain = partial(self.command, "explain")
        assert json.loads(explain())["result"]["kind"] == "hang"
        self.row("`meshdog explain`", partial(median_s, explain))


def median_s(ask):
    times = []
    for _ in range(ASKS):
        began = time.monotonic()
        ask()
        times.append(time.monotonic() - began)
        time.sleep(CACHED_S)
    return statistics.median(times)


@contextlib.contextmanager
def asking_all_the_time(views):
    """Ask for each view again as soon as it has come. `stacks` fails once the job has ended, which ends its clients."""
    done = threading.Event()

    def keep_asking(ask):
        while not done.wait(0.01):
            try:
                ask()
            except AssertionError as error:
                if "is running here" not in str(error):
                    raise
                return

    with ThreadPoolExecutor(len(views) * CLIENTS_PER_VIEW) as pool:
        clients = [pool.submit(keep_asking, ask) for ask in list(views.values()) * CLIENTS_PER_VIEW]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()


@contextlib.contextmanager
def timed_daemon(verbose, **options):
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
        node = TimedDaemon(Path(folder), verbose, **options).ready()
        yield node
        assert "internal error" not in node.log, node.log[node.log.index("internal error") :][:3000]


def heading(title):
    print(f"\n| {title} | Time | Longest hold | The same, in CPU time |\n|---|---|---|---|", flush=True)


def after_short_jobs(count, verbose):
    heading(f"After {count:,} short jobs")
    with timed_daemon(verbose) as node:

        def run_jobs():
            env = clean_env(MESHDOG_SOCKET=node.socket, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1")
            subprocess.run([sys.executable, "-c", SHORT_JOBS, str(count)], env=env, stderr=subprocess.DEVNULL)

        def forget_jobs():
            os.kill(node.process.pid, signal.SIGUSR1)
            wait_for(lambda: not node.metric("meshdog_jobs"), "the jobs to be forgotten", 120, interval=1)
            time.sleep(4)  # For them to be freed, and for the next garbage collection.

        node.row("Running them", run_jobs)
        ranks = node.start_ranks("hung", 8, 8, STALL_S)
        assert node.metric("meshdog_jobs") == count + 1, node.metric("meshdog_jobs")
        node.row("Nothing is asked", partial(time.sleep, 3))
        node.each_view(views := node.views("hung", "sweep"))
        node.hang_under_load(ranks, views)
        node.row("Forgetting them", forget_jobs)


@contextlib.contextmanager
def large_job(size, stall_s, verbose):
    port = free_port()
    with timed_daemon(verbose, peers=[SimpleNamespace(mesh=f"127.0.0.1:{port}")]) as node:
        command = [sys.executable, HERE / "made_up_nodes.py", str(port), node.key_file, str(size), node.fault]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as others:
            others.stdout.readline()
            try:
                ranks = node.start_ranks("large", 8, size, stall_s)
                node.command("status")  # The other nodes prepare their answers.
                yield node, ranks
            finally:
                others.kill()


def with_a_large_job(size, verbose):
    heading(f"A stalled job of {size:,} ranks")
    with large_job(size, 3600, verbose) as (node, _):
        node.hang()
        node.row("Nothing is asked", partial(time.sleep, 5))
        node.each_view(node.views("large", "large"))
        (job,) = json.loads(node.command("status"))["result"]["jobs"]
        assert sum(len(each["ranks"]) for each in job["node_details"]) == size, job["summary"]
    with large_job(size, STALL_S, verbose) as (node, ranks):
        node.hang_under_load(ranks, node.views("large", "large"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000, help="how many short jobs; 0 skips them")
    parser.add_argument("--ranks", type=int, default=16384, help="the large job's size, a multiple of 8; 0 skips it")
    parser.add_argument("--verbose", action="store_true", help="say what ran in each row's longest holds")
    options = parser.parse_args()
    if options.jobs:
        after_short_jobs(options.jobs, options.verbose)
    if options.ranks:
        with_a_large_job(options.ranks, options.verbose)


if __name__ == "__main__":
    main()
