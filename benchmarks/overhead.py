"""Measures what meshdog costs a healthy job and its node."""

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

import overhead_training
import psutil
from harness.daemons import MESHDOG, Daemon, start_nodes
from harness.jobs import Job
from harness.processes import clean_env, cpu_s, ending_what_is_started

HOST_PROCESSES = 2000
_TIMED_S = 5  # Within a job's first measurement of its steps.
_LOADS = "[[8,0.01],[8,0.1],[8,1],[8,3],[8,10],[80,0.1]]"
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
    for step in steps(together=None, pace={step_s}):
        pass
"""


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


def cpu_shares(nodes: Sequence[Daemon], seconds: float) -> list[float]:
    """Return the percentage of a core that each daemon uses in this time."""
    began, used = time.monotonic(), [cpu_s(node.process.pid) for node in nodes]
    time.sleep(seconds)
    seconds = time.monotonic() - began
    return [100 * (cpu_s(node.process.pid) - before) / seconds for node, before in zip(nodes, used, strict=True)]


def status_s(node: Daemon) -> float:
    began = time.monotonic()
    printed = subprocess.check_output([*MESHDOG, "status", "--socket", node.socket], text=True)
    assert "training at step" in printed
    return time.monotonic() - began


def start_job(folder: Path, ranks: int, step_s: float) -> Daemon:
    """Start a job, and return its daemon. One more rank is on a second node, so gossip and roll calls count."""
    folder.mkdir()
    first, second = start_nodes(folder)
    Job(folder, [first] * ranks + [second], LOADERS.format(step_s=step_s), size=ranks + 1, timeouts={}).watched()
    first.get("/metrics")
    return first


def daemon(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yield the daemon's cost under each load. The jobs sleep, so they run side by side, each with its own daemons."""
    subprocess.run(["sh", "-c", f"for n in $(seq {HOST_PROCESSES}); do sleep 3600 & done"], check=True)
    loads = sorted(options.loads, key=lambda load: -load[1])  # Slow steps first, since they take longest to settle.
    nodes = [start_job(folder / str(index), *load) for index, load in enumerate(loads)]
    yield "Daemon, while 10 ms steps are timed", f"{cpu_shares(nodes[-1:], _TIMED_S)[0]:.2f} % of a core"
    time.sleep(options.warm_up - _TIMED_S)
    readings = [cpu_shares(nodes, options.seconds) for _ in range(3)]
    for (ranks, step_s), node, *shares in reversed(list(zip(loads, nodes, *readings, strict=True))):
        mib = psutil.Process(node.process.pid).memory_info().rss / 2**20
        yield f"Daemon: {ranks} ranks, steps of {step_s:g} s", f"{spread(shares, 2, ' %')} of a core, {mib:.0f} MiB"
    yield "`meshdog status`", spread([status_s(nodes[-1]) for _ in range(15)], 2, " s")


PARTS: dict[str, Callable[[Path, argparse.Namespace], Iterator[tuple[str, str]]]] = {
    "hook": hook,
    "training": overhead_training.add_up,
    "turns": overhead_training.compare,
    "daemon": daemon,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=6, help="of turns; four times as many halve the error")
    parser.add_argument("--seconds", type=float, default=20, help="a third of the time for which CPU time is added up")
    parser.add_argument("--warm-up", type=float, default=80, help="seconds from the last job's start to the readings")
    parser.add_argument("--loads", type=json.loads, default=_LOADS, help="a list of [ranks, seconds of a step]")
    options = parser.parse_args()
    print("| Measure | Median (range) |\n|---|---|")
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
            for measure, figure in PARTS[name](Path(folder), options):
                print(f"| {measure} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
