"""Measures what meshdog costs a healthy job and its node."""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
from harness.daemons import MESHDOG, Daemon, start_nodes
from harness.jobs import ForkServer, Job
from harness.processes import clean_env, cpu_s, ending_what_is_started

HOST_PROCESSES = 2000
CALL = """
import timeit, watchdog
def empty({parameters}): pass
watchdog.{name}({arguments})
calls = [timeit.Timer('call({arguments})', globals=dict(call=call)) for call in (watchdog.{name}, empty)]
loop = timeit.Timer("pass")
rounds = [[timer.timeit(5000) / 5000 * 1e9 for timer in (*calls, loop)] for _ in range(300)]
print(*map(min, zip(*rounds)))
"""
IMPORT = """
import sys, time
before, began = set(sys.modules), time.perf_counter()
import watchdog
took = time.perf_counter() - began
assert {name.partition(".")[0] for name in set(sys.modules) - before} <= {"watchdog", *sys.stdlib_module_names}
print(took * 1000)
"""
LOADERS = """
    for _ in range(4):
        if os.fork() == 0:
            sleep_for_ever()
    for step in steps(together=None, pace=1 / {rate}):
        pass
"""
# Every rank takes 10 ms a step: a real forward, backward and all-reduce, and then a wait as for a GPU or a loader.
# Each rank is pinned to one core, because the scheduler's choice of core changes a step more than meshdog does.
DDP = """
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cores[RANK % len(cores)]])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(32, 64)
    with open(f"times-{{RANK}}", "w", buffering=1) as times:
        for step in range(10**9):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            time.sleep({wait_s})
            watchdog.beat(step)
            print(time.monotonic(), file=times)
"""
_STEP_S, _TURNS, _TURN_S = 0.01, 24, 0.25  # Short steps show overhead best, and many short turns cancel drift.


def spread(values: Sequence[float], digits: int, unit: str) -> str:
    return f"{statistics.median(values):.{digits}f}{unit} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def python(script: str, **env: str) -> list[float]:
    return list(map(float, subprocess.check_output([sys.executable, "-c", script], env=clean_env(**env)).split()))


def call_cost(node: Daemon, title: str, name: str, parameters: str, arguments: str) -> Iterator[tuple[str, str]]:
    """Yield the cost of a call of `watchdog`, also relative to an empty function that gets the same arguments."""
    script = CALL.format(name=name, parameters=parameters, arguments=arguments)
    runs = [python(script, MESHDOG_SOCKET=node.socket) for _ in range(9)]
    yield f"`{title}`", spread([call for call, _, _ in runs], 0, " ns")
    yield "The same in empty calls", spread([call / empty for call, empty, _ in runs], 1, "")
    net = [(call - loop) / (empty - loop) for call, empty, loop in runs]
    yield "The same, with the timing loop taken off both", spread(net, 1, "")


def hook(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    yield from call_cost(Daemon(folder, "node0").ready(), "beat()", "beat", "step", "1234")
    yield "`import watchdog`", spread([python(IMPORT)[0] for _ in range(15)], 1, " ms")


def step_times(job: Job) -> list[float]:
    path = job.folder / "times-0"
    return list(map(float, path.read_text().split("\n")[:-1])) if path.exists() else []


@dataclass(eq=False)
class Variant:
    """One way to run the training job: without meshdog, with the hook alone, or with the daemons too."""

    nodes: Sequence[Daemon | None]
    with_daemons: bool = False  # If False, the daemons stay stopped, so they take no CPU time from the ranks.


def take_turns(folder: Path, forks: ForkServer, variants: Sequence[Variant], wait_s: float) -> dict[Variant, float]:
    """Return each variant's mean step time. They run in turn, the others stopped, so the machine's drift cancels."""
    with ending_what_is_started():
        body = DDP.format(wait_s=wait_s)
        jobs = [Job(folder, variant.nodes, body, forks=forks, size=2, timeouts={}) for variant in variants]
        for job in jobs:
            job.wait(lambda job=job: len(step_times(job)) > 50, "the first steps")
            assert job.nodes[0] is None or job.watched()
        daemons = [[node.process.pid for node in variant.nodes if node] for variant in variants]
        pids = [
            [job.pid(0), job.pid(1), *(own if variant.with_daemons else [])]
            for job, variant, own in zip(jobs, variants, daemons, strict=True)
        ]

        def send(number: int, *chosen: list[int]) -> None:
            for pid in itertools.chain(*chosen):
                os.kill(pid, number)

        send(signal.SIGSTOP, *pids, *daemons)
        steps: list[list[float]] = [[] for _ in jobs]
        for index in list(range(len(jobs))) * _TURNS:
            began = time.monotonic()
            send(signal.SIGCONT, pids[index])
            time.sleep(_TURN_S)
            send(signal.SIGSTOP, pids[index])
            times = [moment for moment in step_times(jobs[index]) if moment > began]
            steps[index] += [after - before for before, after in itertools.pairwise(times[1:])]
        send(signal.SIGCONT, *pids, *daemons)
        assert all(len(job.running()) == job.size for job in jobs)
        return dict(zip(variants, map(statistics.mean, steps), strict=True))


def training(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    (folder / "aside").mkdir()
    bare, hooked = Variant([None, None]), Variant(start_nodes(folder / "aside"))
    whole = Variant(start_nodes(folder), with_daemons=True)
    forks, variants, wait_s = ForkServer(), [bare, hooked, whole], 0.007
    rounds = [take_turns(folder, forks, [bare], wait_s)]
    for order in itertools.islice(itertools.cycle(itertools.permutations(variants)), options.rounds):
        wait_s = max(0.0, wait_s + (_STEP_S - rounds[-1][bare]) / 2)
        rounds.append(take_turns(folder, forks, order, wait_s))
    yield "A DDP step without meshdog", spread([means[bare] * 1000 for means in rounds[1:]], 2, " ms")
    for variant, name in ((hooked, "the hook alone"), (whole, "the hook, and daemons on the ranks' cores")):
        changes = [100 * (means[variant] / means[bare] - 1) for means in rounds[1:]]
        error = 2 * statistics.stdev(changes) / len(changes) ** 0.5
        yield f"Its slowdown with {name}", f"{statistics.mean(changes):+.2f} % ± {error:.2f}"


def cost(node: Daemon, seconds: float) -> str:
    daemon, shares = psutil.Process(node.process.pid), []
    for _ in range(3):
        began, used = time.monotonic(), cpu_s(daemon.pid)
        time.sleep(seconds)
        shares.append(100 * (cpu_s(daemon.pid) - used) / (time.monotonic() - began))
    return f"{spread(shares, 2, ' %')} of a core, {daemon.memory_info().rss / 2**20:.0f} MiB"


def status_s(node: Daemon) -> float:
    began = time.monotonic()
    printed = subprocess.check_output([*MESHDOG, "status", "--socket", node.socket], text=True)
    assert "training at step" in printed
    return time.monotonic() - began


def daemon(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yield the daemon's cost under each load. The last rank is on a second node, so gossip and roll calls count."""
    idlers = f"for n in $(seq {HOST_PROCESSES}); do sleep 3600 & done"
    subprocess.run(["sh", "-c", idlers], check=True)
    for ranks, rate in options.loads:
        with tempfile.TemporaryDirectory(dir=folder) as own, ending_what_is_started():
            first, second = start_nodes(Path(own))
            job = Job(Path(own), [first] * ranks + [second], LOADERS.format(rate=rate), size=ranks + 1, timeouts={})
            job.watched()
            time.sleep(12)
            first.get("/metrics")
            yield f"Daemon: {ranks} ranks, {rate:g} beats a second", cost(first, options.seconds)
            if (ranks, rate) == options.loads[0]:
                yield "`meshdog status`", spread([status_s(first) for _ in range(15)], 2, " s")


PARTS: dict[str, Callable[[Path, argparse.Namespace], Iterator[tuple[str, str]]]] = {
    "hook": hook,
    "training": training,
    "daemon": daemon,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=12, help="training runs; four times as many halve the error")
    parser.add_argument("--seconds", type=float, default=10, help="length of each of the daemon's three readings")
    parser.add_argument("--loads", type=json.loads, default="[[8,10],[8,1],[8,1000],[80,10]]", help="[ranks, beats/s]")
    options = parser.parse_args()
    options.loads = [tuple(load) for load in options.loads]
    print("| Measure | Median (range) |\n|---|---|")
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
            for measure, figure in PARTS[name](Path(folder), options):
                print(f"| {measure} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
