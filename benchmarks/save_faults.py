"""Asks real ranks for saves at random moments, breaks a daemon in the middle of the round, and compares their records.

Each job has four ranks on two nodes, which are network namespaces. The jobs run side by side.
"""

import argparse
import os
import random
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from harness.cuda_jobs import ROOT, STAND_IN_GPUS, CudaEnv, CudaForkServer, CudaJob
from harness.daemons import Daemon
from harness.jobs import ForkServer, Job
from harness.namespaces import MESH, Cable
from harness.saves import training

from watchdog.cli import client

# How often each is chosen. "cut off" drops the daemons' packets. "partitioned" drops the ranks' too, so they cannot
# reach their store either.
FAULTS = {"none": 6, "frozen": 6, "cut off": 5, "killed": 3, "partitioned": 0}
STAGES = ("CHECK", "HOLD", "CHOSEN", "SAVE", "CONFIRMED")
OUTCOMES = ("confirmed", "saved, unconfirmed", "refused", "split", "falsely confirmed")
TIMEOUTS = {"deadlock": 1}  # A rank then gives up after 2 s, so that a fault need not last long to outlast its wait.
_SHORT_S, _LONG_S = (0.05, 1.5), (2.0, 3.0)  # How long a fault lasts.
_PAUSING_DAEMON = [sys.executable, Path(__file__).with_name("pausing_daemon.py")]

# Each rank records every request that it gets, and then saves with a collective, as torch.distributed.checkpoint does.
TRAINER = """
    import random
    progress = os.open(f"step-{{RANK}}", os.O_WRONLY | os.O_CREAT)
    Path(f"socket-{{RANK}}").write_text(os.environ["MESHDOG_SOCKET"])
    for step in range(10**9):
        {step}
        watchdog.beat(step)
        if request := watchdog.should_save():
            with open(f"saves-{{RANK}}", "a") as record:
                print(step, file=record)
            with request:
                sync()
        os.pwrite(progress, b"%9d" % step, 0)
"""
IN_STEP = "time.sleep(0.08); sync()"
APART = "time.sleep(random.uniform(0, 0.06 + 0.03 * RANK)); step % 20 or sync()"
AHEAD_OF_THE_GPU = f"gpu_work(0.03); dist.all_reduce(vector()); {APART}"
JOBS = {
    "gloo, in step": IN_STEP,
    "gloo, apart": APART,
    "NCCL, in step": IN_STEP,
    "NCCL, apart": AHEAD_OF_THE_GPU,
}


@dataclass(frozen=True)
class Result:
    """What became of one request. `stage` is where the fault hit, and is empty if none did."""

    job: str
    fault: str
    stage: str
    outcome: str


def ask(node: Daemon, job: Job, stop: bool = False) -> dict[str, Any]:
    """Do what `meshdog save` does, without starting a process, and return the answer for the job."""
    request_id = secrets.token_hex(8)
    try:
        answer = client.ask(node.socket, "save", target=job.name, stop=stop, request_id=request_id)
        while answer["jobs"][0]["pending"]:
            answer = client.ask(node.socket, "save-result", request_id=request_id)
    except client.Failure as failure:
        return {"saved": False, "problem": failure.message}
    return answer["jobs"][0]


class Case:
    """One job with its own two daemons, and the requests that are made of it."""

    def __init__(self, folder: Path, name: str, forks: ForkServer, seed: int) -> None:
        folder.mkdir()
        self.name, self._random, self._cable = name, random.Random(f"{name} {seed}"), Cable()
        self._plans = [folder / f"plan{side}" for side in range(2)]
        commands = [[*self._cable._inside(side), *_PAUSING_DAEMON, self._plans[side]] for side in range(2)]
        nodes = [Daemon(folder, f"node{side}", host="[::]", port=7947, command=commands[side]) for side in range(2)]
        nodes = [node.ready() for node in nodes]
        kind, body = CudaJob if isinstance(forks, CudaForkServer) else Job, TRAINER.format(step=JOBS[name])
        self.job = kind(folder, nodes, body, forks=forks, timeouts=TIMEOUTS, rank_env=self._cable.rank_env)
        self._compared_up_to = -1  # A step.
        self.results: list[Result] = []
        self.statuses: list[int] = []

    def run(self, requests: int, shares: dict[str, int]) -> None:
        """Make requests with faults in these shares, and then stop the job. A split ends the case early."""
        for fault in self._random.choices(list(shares), list(shares.values()), k=requests):
            training(self.job)
            time.sleep(self._random.uniform(0, 0.15))
            stage, answer = self._request(fault)
            self.results.append(Result(self.name, fault if stage else "none", stage, self._compare(answer)))
            if self.results[-1].outcome == "split":
                return
        if ask(training(self.job).nodes[1], self.job, stop=True)["saved"]:
            self.statuses = self.job.statuses()

    def _request(self, fault: str) -> tuple[str, dict[str, Any]]:
        """Ask on either node, and break either daemon. Return the stage at which the fault hit, and the answer."""
        choose = self._random.choice
        side, stage, asked = choose((0, 1)), choose(STAGES), choose(self.job.nodes)
        victim, seconds = self.job.nodes[side], self._random.uniform(*choose((_SHORT_S, _LONG_S)))
        if fault == "none":
            return "", ask(asked, self.job)
        # Neither of the node's ranks has the order, or one has, or both have and the node has yet to answer.
        self._plans[side].write_text(f"{stage} {choose((0, 1, 2))}")
        process = psutil.Process(victim.process.pid)
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(ask, asked, self.job)
            # The last order follows the answer, and a refused round skips some stages.
            give_up_at = float("inf")
            while process.status() != psutil.STATUS_STOPPED:
                give_up_at = min(give_up_at, time.monotonic() + 1) if answer.done() else give_up_at
                if time.monotonic() > give_up_at and self._withdraw_plan(side):
                    return "", answer.result()
                time.sleep(0.005)
            self._break(victim, fault, seconds)
            return stage, answer.result()

    def _withdraw_plan(self, side: int) -> bool:
        """Return whether the plan was withdrawn before the daemon took it."""
        try:
            self._plans[side].unlink()
        except FileNotFoundError:
            return False
        return True

    def _break(self, paused: Daemon, fault: str, seconds: float) -> None:
        if fault == "killed":
            paused.process.kill()
            time.sleep(max(0, seconds - 1))  # Starting again takes the rest.
            paused.restart()
        elif fault == "frozen":
            time.sleep(seconds)
            paused.process.send_signal(signal.SIGCONT)
        else:
            self._cable.drop(*MESH if fault == "cut off" else ())
            paused.process.send_signal(signal.SIGCONT)
            time.sleep(seconds)
            self._cable.fix()

    def _compare(self, answer: dict[str, Any]) -> str:
        """Return a request's outcome from the ranks' own records, once all have passed the step that any was at."""
        ranks, job = range(self.job.size), self.job
        goal, deadline = max(map(self._step, ranks)) + 1, time.monotonic() + 60
        while min(map(self._step, ranks)) < goal and job.running() == job.processes and time.monotonic() < deadline:
            time.sleep(0.03)
        saved = [{step for step in self._saves(rank) if self._compared_up_to < step <= goal} for rank in ranks]
        self._compared_up_to = goal
        if any(steps != saved[0] for steps in saved):
            print(f"{self.name}: the ranks saved at {saved}; the answer was {answer}", file=sys.stderr)
            return "split"
        assert min(map(self._step, ranks)) >= goal, f"{self.name} has stopped training:\n{job.log()}"
        if answer["saved"]:
            return "confirmed" if answer["step"] in saved[0] else "falsely confirmed"
        return "saved, unconfirmed" if saved[0] else "refused"

    def _step(self, rank: int) -> int:
        return int(self.job.read(f"step-{rank}"))

    def _saves(self, rank: int) -> list[int]:
        path = self.job.folder / f"saves-{rank}"
        return list(map(int, path.read_text().split())) if path.exists() else []

    def summary(self) -> tuple[str, bool]:
        """Return a row about the whole job, and whether all is as it should be."""
        records = [self._saves(rank) for rank in range(self.job.size)]
        are_equal = all(record == records[0] for record in records)
        verdicts = {verdict["kind"] for node in self.job.nodes for verdict in node.verdicts(self.job)} - {"preempted"}
        errors = sum(node.log.count("Traceback") for node in self.job.nodes)
        cells = [self.name, len(records[0]), "yes" if are_equal else "NO", ", ".join(verdicts) or "none", errors]
        is_good = are_equal and not verdicts and not errors and self.statuses == [75] * self.job.size
        return row(*cells, " ".join(map(str, self.statuses))), is_good


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*titles: str) -> str:
    return f"{row(*titles)}\n{'|---' * len(titles)}|"


def outcomes(title: str, groups: dict[str, list[Result]]) -> Iterator[str]:
    yield heading(title, "Requests", *map(str.capitalize, OUTCOMES))
    for name, results in groups.items():
        if counts := Counter(result.outcome for result in results):
            yield row(name, len(results), *(counts[outcome] for outcome in OUTCOMES))
    yield ""


def stand_in_forks() -> CudaForkServer:
    folder = ROOT / os.environ.get("TEST_CUDA_ENV", ".venv-cuda/2.14.1")
    if not (library := folder / "stand-in/libcuda.so.1").exists():
        sys.exit(f"there is no stand-in GPU in {folder}; `make bench-saves` builds it")
    env = CudaEnv.read(folder, STAND_IN_GPUS)
    return CudaForkServer(env.with_variables(LD_PRELOAD=library, STAND_IN_GPU_PROXY=0))  # That thread only burns CPU.


def run(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    """Yield the lines of the report. Exit with 1 after a split, a false confirmation or harm to a job."""
    forks = {"gloo": ForkServer(), "NCCL": stand_in_forks()}
    cases = [Case(folder / str(n), name, forks[name.partition(",")[0]], options.seed) for n, name in enumerate(JOBS)]
    shares = dict.fromkeys(options.faults, 1) if options.faults else FAULTS
    with ThreadPoolExecutor(len(cases)) as pool:
        tasks = [pool.submit(case.run, options.requests // len(cases), shares) for case in cases]
    results = [result for case in cases for result in case.results]
    yield from outcomes("Job", {case.name: case.results for case in cases} | {"All": results})
    yield from outcomes("A daemon was", {fault: [r for r in results if r.fault == fault] for fault in FAULTS})
    yield from outcomes("Stage of the fault", {stage: [r for r in results if r.stage == stage] for stage in STAGES})
    yield heading("Job", "Saves", "Equal on all ranks", "Verdicts", "Internal errors", "Statuses after a stop")
    rows, are_good = zip(*(case.summary() for case in cases), strict=True)
    yield from rows
    for error in filter(None, (task.exception() for task in tasks)):
        raise error
    if not all(are_good) or any(result.outcome in OUTCOMES[-2:] for result in results):
        sys.exit(1)
