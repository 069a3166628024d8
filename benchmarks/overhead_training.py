"""Measures how much meshdog slows a 10 ms DDP step: by adding up its CPU time, and by comparing jobs."""

import argparse
import itertools
import json
import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.daemons import Daemon, start_nodes
from harness.jobs import ForkServer, Job
from harness.processes import cpu_s, ending_what_is_started

# Every rank takes 10 ms a step: a real forward, backward and all-reduce, and then a wait as for a GPU or a loader.
# Each rank is pinned to one core, because the scheduler's choice of core changes a step more than meshdog does.
MODEL = """
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cores[RANK % len(cores)]])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))))
    torch.manual_seed(RANK)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(32, 64)
"""
TAKING_TURNS = """
    watchdog.watch(model)
    with open(f"times-{{RANK}}", "w", buffering=1) as times:
        for step in range(10**9):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            watchdog.log_loss(loss)
            loss.backward()
            optimizer.step()
            time.sleep({wait_s})
            watchdog.beat(step)
            print(time.monotonic(), file=times)
"""
# This reads the thread's CPU clock on each side of every call of meshdog's. Optimizer hooks run in the order of their
# registration, so meshdog's lie between two of ours. An empty pair of marks shows what the clock itself adds.
ADDING_UP = """
    import json
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
    from watchdog.common.shm_layout import HOOK_CPU_NS
    from watchdog.hook import calls

    clock, marks = time.thread_time_ns, []
    def mark(*arguments):
        if len(marks) % 2 == 0:
            clock()  # A first call after other work is slower than the one that is subtracted.
        marks.append(clock())
    def add_marks():
        register_optimizer_step_pre_hook(mark), register_optimizer_step_post_hook(mark)

    add_marks(), watchdog.watch(model), add_marks()
    client, rows, wait_s, began = calls.current_client(), [], 0.007, time.monotonic()
    for step in range(round({seconds} / {step_s})):
        marks.clear()
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        mark(), watchdog.log_loss(loss), mark()
        loss.backward()
        optimizer.step()
        time.sleep(max(0, wait_s))
        mark(), watchdog.beat(step), mark(), mark(), mark()
        *parts, clock_ns = (end - start for start, end in zip(marks[::2], marks[1::2], strict=True))
        is_timed, now = client.timing.due_at < float("inf"), time.monotonic()
        rows.append((now, is_timed, client.cells[HOOK_CPU_NS], *(part - clock_ns for part in parts)))
        wait_s, began = min(max(wait_s + ({step_s} - (now - began)) / 100, 0), {step_s}), now
    Path(f"result-{{RANK}}").write_text(json.dumps(rows))
"""
_STEP_S, _TURNS, _TURN_S = 0.01, 24, 0.25  # Short steps show overhead best, and many short turns cancel drift.
_START_STEPS = 500  # In these, readings are taken more often than in the rest of a run, and imports take time.
_FIRST_MEASUREMENT_S = 14
_TIMED_SHARE = 11 / 611  # Steps are timed for 10 s, and until the next order, after each rest of 10 minutes.


def percentages(rows: Sequence[list[float]], is_timed: bool) -> list[float]:
    """Return the share of the time of the hook's thread, `log_loss()`, both optimizer hooks and `beat()`."""
    steps = [(old, new) for old, new in itertools.pairwise(rows[_START_STEPS:]) if old[1] == new[1] == is_timed]
    wall_ns = sum(new[0] - old[0] for old, new in steps) * 1e9
    spent_ns = zip(*((new[2] - old[2], new[3], new[4] + new[5], new[6]) for old, new in steps), strict=True)
    return [100 * sum(part) / wall_ns for part in spent_ns]


def add_up(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yield the CPU time of each part of meshdog as a share of the job's time, as a mean over both ranks."""
    nodes, seconds = start_nodes(folder), 2 * options.seconds
    body = MODEL + ADDING_UP.format(seconds=_FIRST_MEASUREMENT_S + seconds, step_s=_STEP_S)
    job = Job(folder, nodes, body, forks=ForkServer(), size=2, timeouts={})
    job.watched()
    time.sleep(_FIRST_MEASUREMENT_S + seconds / 8)
    before_s = cpu_s(nodes[0].process.pid)
    time.sleep(seconds * 0.75)
    daemon = 100 * (cpu_s(nodes[0].process.pid) - before_s) / (seconds * 0.75)
    job.wait(lambda: not job.running(), "the training", timeout=600, interval=1)
    job.assert_left_alone()
    assert not nodes[0].incidents(job), job.log()
    ranks = [json.loads(job.read(f"result-{rank}")) for rank in range(2)]
    usual, timed = (
        list(map(statistics.mean, zip(*(percentages(rows, is_timed) for rows in ranks), strict=True)))
        for is_timed in (False, True)
    )
    timing = (sum(timed) - sum(usual)) * _TIMED_SHARE
    yield "A DDP step", f"{(ranks[0][-1][0] - ranks[0][0][0]) / len(ranks[0]) * 1000:.1f} ms"
    names = ["The hook's thread", "`log_loss()`", "Optimizer hooks, with the fingerprints", "`beat()`, with its checks"]
    for name, share in zip([*names, "Timing steps, over a long job"], [*usual, timing], strict=True):
        yield name, f"{share:.3f} %"
    yield "All that runs in the rank", f"{sum(usual) + timing:.2f} %"
    yield "Its daemon, on any core", f"{daemon:.2f} % of a core"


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
        body = MODEL + TAKING_TURNS.format(wait_s=wait_s)
        env = {"MESHDOG_DISABLE_STEP_TIMING": 1}  # Such a short job would be timed throughout.
        jobs = [Job(folder, variant.nodes, body, forks=forks, size=2, timeouts={}, env=env) for variant in variants]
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


def compare(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yield the slowdown against a job without meshdog. Unlike CPU time, this includes waits for the GIL or a core."""
    (folder / "aside").mkdir()
    bare, hooked = Variant([None, None]), Variant(start_nodes(folder / "aside"))
    whole = Variant(start_nodes(folder), with_daemons=True)
    forks, variants, wait_s = ForkServer(), [bare, hooked, whole], 0.007
    rounds = [take_turns(folder, forks, [bare], wait_s)]
    for order in itertools.islice(itertools.cycle(itertools.permutations(variants)), options.rounds):
        wait_s = max(0.0, wait_s + (_STEP_S - rounds[-1][bare]) / 2)
        rounds.append(take_turns(folder, forks, order, wait_s))
    for variant, name in ((hooked, "the daemons stopped"), (whole, "the daemons on the ranks' cores")):
        changes = [100 * (means[variant] / means[bare] - 1) for means in rounds[1:]]
        error = 2 * statistics.stdev(changes) / len(changes) ** 0.5
        yield f"Slowdown by turns, with {name}", f"{statistics.mean(changes):+.2f} % ± {error:.2f}"
