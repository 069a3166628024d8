"""Measures the time from a fault until every rank is gone, with real daemons and torchrun launchers on loopback."""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.daemons import Daemon, start_nodes
from harness.jobs import Job
from harness.processes import ending_what_is_started

from collectors.processes import Process, find

SIGKILL = "warm_up(3); train(lambda: os.kill(os.getpid(), 9), together=None)"
BATCH_FEWER = """
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    for step in steps(12 if LAST else 13, together=None):
        model(torch.randn(8, 4)).sum().backward()
    mark("fault")
    dist.barrier()
"""
CYCLE = """
    first, second = dist.new_group(), dist.new_group()
    for step in steps(together=None):
        for group in (second, first) if faulty(step) else (first, second):
            sync(group)
"""
WITH_WORKERS = """
    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=4))
    warm_up()
    train(sleep_for_ever)
"""
FAULTS: dict[str, tuple[str, dict[str, int]]] = {
    "SIGKILL, peers outside collectives": (SIGKILL, {}),
    "Sleeps for ever, stall 1 s": ("train(sleep_for_ever)", {"stall": 1}),
    "SIGSTOP, stall 1 s": ("train(lambda: os.kill(os.getpid(), signal.SIGSTOP))", {"stall": 1}),
    "Sleeps for ever, stall 10 s": ("train(sleep_for_ever)", {"stall": 10}),
    "Sleeps for ever, stall 1 s, four loader workers for each rank": (WITH_WORKERS, {"stall": 1}),
    "One batch fewer under DDP": (BATCH_FEWER, {}),
    "broadcast against all_reduce": ("train(lambda: dist.broadcast(torch.ones(4), 0))", {}),
    "Two groups in opposite order": (CYCLE, {}),
    "Exits 0 in mid-run": ("train(lambda: (keep_sockets_open(), os._exit(0)))", {}),
}


def wait_until_gone(job: Job, ranks: Sequence[Process | None]) -> None:
    job.wait(lambda: not any(rank and rank.is_alive() for rank in ranks), "the ranks to end", interval=0.005)


def measure(folder: Path, nodes: list[Daemon], body: str, timeouts: dict[str, int]) -> tuple[float, bool]:
    """Return the seconds until all ranks are gone, and whether every node blamed only rank 3."""
    with ending_what_is_started():
        job = Job(folder, nodes, body, timeouts=timeouts, env={"TEST_TORCH": 1}, torchrun=[])
        ranks = [find(job.pid(rank)) for rank in range(job.size)]
        fault_at = float(job.read("fault"))
        wait_until_gone(job, ranks)
        seconds = time.monotonic() - fault_at
        job.statuses()
    blamed = [[culprit["rank"] for v in node.verdicts(job) for culprit in v["culprits"]] for node in nodes]
    return seconds, blamed == [[3]] * len(nodes)


def direct_kill(folder: Path) -> float:
    """Return a lower bound for a crash: the seconds that the same job takes to die if all its ranks get SIGKILL."""
    with ending_what_is_started():
        body = "warm_up(3); train(lambda: None, together=None)"
        job = Job(folder, [None, None], body, env={"TEST_TORCH": 1}, torchrun=[])
        ranks = [find(job.pid(rank)) for rank in range(job.size)]
        job.read("fault")
        began = time.monotonic()
        for rank in filter(None, ranks):
            rank.send_signal(signal.SIGKILL)
        wait_until_gone(job, ranks)
        return time.monotonic() - began


def row(name: str, times: Sequence[float], named: str) -> str:
    return f"| {name} | {statistics.median(times):.3f} s | {min(times):.3f}-{max(times):.3f} s | {named} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", default="", help="run only the rows whose name contains this text")
    options = parser.parse_args()
    runs = options.runs
    print("| Fault on rank 3 | Median | Range | Rank 3 named on both nodes |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
        nodes = start_nodes(Path(folder))
        if options.only in (name := "None: SIGKILL to all four, without meshdog"):
            print(row(name, [direct_kill(Path(folder)) for _ in range(runs)], ""), flush=True)
        for name, (body, timeouts) in FAULTS.items():
            if options.only not in name:
                continue
            times, named = zip(*(measure(Path(folder), nodes, body, timeouts) for _ in range(runs)), strict=True)
            print(row(name, times, f"{sum(named)} of {runs}"), flush=True)


if __name__ == "__main__":
    main()
