"""What meshdog costs a healthy job and its node."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
from harness.daemons import MESHDOG, Daemon, start_nodes
from harness.jobs import ForkServer, Job
from harness.processes import clean_env, ending_what_is_started

HOST_PROCESSES = 2000
BEAT = """
import timeit, watchdog
def empty(step): pass
watchdog.beat(0)
calls = [timeit.Timer("call(1234)", globals={"call": each}) for each in (watchdog.beat, empty)]
loop = timeit.Timer("pass")
print(*(min(timer.repeat(20, 50_000)) / 50_000 * 1e9 for timer in (*calls, loop)))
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
DDP = """
    import json
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))))
    optimizer, batch, times = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(32, 64), []
    for step in range({steps} + 50):
        times.append(time.perf_counter())
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        time.sleep({wait_s})
        watchdog.beat(step)
    RANK or Path("step_s").write_text(str((times[-1] - times[49]) / {steps}))
    dist.destroy_process_group()
"""


def spread(values: Sequence[float], digits: int, unit: str) -> str:
    return f"{statistics.median(values):.{digits}f}{unit} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def python(script: str, **env: str) -> list[float]:
    return list(map(float, subprocess.check_output([sys.executable, "-c", script], env=clean_env(**env)).split()))


def hook(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    node = Daemon(folder, "node0").ready()
    runs = [python(BEAT, MESHDOG_SOCKET=node.socket) for _ in range(9)]
    ratios = [(beat - loop) / (empty - loop) for beat, empty, loop in runs]
    yield "`beat()`", f"{spread([beat - loop for beat, _, loop in runs], 0, ' ns')}"
    yield "`beat()`, in empty calls", spread(ratios, 1, "")
    yield "`import watchdog`", spread([python(IMPORT)[0] for _ in range(15)], 1, " ms")


def training(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """With the daemons stopped for the runs without meshdog, so that their CPU time counts against it."""
    nodes, forks = start_nodes(folder), ForkServer()

    def step_s(watched: bool, steps: int, wait_s: float) -> float:
        for node in nodes:
            (psutil.Process(node.process.pid).resume if watched else psutil.Process(node.process.pid).suspend)()
        body = DDP.format(steps=steps, wait_s=wait_s)
        job = Job(folder, nodes if watched else [None, None], body, forks=forks, size=2, timeouts={})
        job.wait(lambda: not job.running(), "the job", interval=0.5)
        assert not watched or all(f"watching job {job.name} " in node.log for node in nodes)
        return float(job.read("step_s"))

    wait_s = max(0.0, 0.01 - step_s(False, 100, 0.007) + 0.007)
    pairs = []
    for pair in range(options.pairs):
        found = {watched: step_s(watched, 300, wait_s) for watched in ((False, True) if pair % 2 else (True, False))}
        pairs.append((found[False], found[True]))
    changes = [100 * (watched / bare - 1) for bare, watched in pairs]
    error = 2 * statistics.stdev(changes) / len(changes) ** 0.5
    yield "A DDP step without meshdog", spread([bare * 1000 for bare, _ in pairs], 2, " ms")
    yield (
        "Its slowdown with meshdog",
        f"{statistics.mean(changes):+.2f} % ± {error:.2f}; median {spread(changes, 2, ' %')}",
    )


def cpu_s(process: psutil.Process) -> float:
    """To the nanosecond, with its threads that have ended."""
    return time.clock_gettime(~process.pid << 3 | 2)


def cost(node: Daemon, seconds: float) -> str:
    daemon, shares = psutil.Process(node.process.pid), []
    for _ in range(3):
        began, used = time.monotonic(), cpu_s(daemon)
        time.sleep(seconds)
        shares.append(100 * (cpu_s(daemon) - used) / (time.monotonic() - began))
    return f"{spread(shares, 2, ' %')} of a core, {daemon.memory_info().rss / 2**20:.0f} MiB"


def status_s(node: Daemon) -> float:
    began = time.monotonic()
    printed = subprocess.check_output([*MESHDOG, "status", "--socket", node.socket], text=True)
    assert "training at step" in printed
    return time.monotonic() - began


def daemon(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """The job's last rank is on a second node, so gossip and roll calls count too."""
    idlers = f"for each in $(seq {HOST_PROCESSES}); do sleep 3600 & done"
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
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--pairs", type=int, default=20, help="of training runs")
    parser.add_argument("--seconds", type=float, default=10, help="of each of three readings of the daemon")
    parser.add_argument("--loads", type=json.loads, default="[[8,10],[8,1],[8,1000],[80,10]]", help="ranks and rates")
    options = parser.parse_args()
    options.loads = [tuple(each) for each in options.loads]
    print("| Measure | Median (range) |\n|---|---|")
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
            for measure, figure in PARTS[name](Path(folder), options):
                print(f"| {measure} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
