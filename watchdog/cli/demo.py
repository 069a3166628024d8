"""`meshdog demo`: runs daemons and a job on loopback, injects one fault, and prints what happens."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from collectors.processes import find, read_text
from watchdog.cli.client import Failure, ask
from watchdog.cli.views.text_views import line
from watchdog.core import fmt
from watchdog.core.states import Action, JobStatus
from watchdog.daemon.config.keys import write_key

T = TypeVar("T")
_RANKS_PER_NODE = 2
FAULT_STEP, LAST_STEP = 40, 80
TIMEOUTS = {"MESHDOG_TIMEOUT_STALL": "3s", "MESHDOG_TIMEOUT_DEADLOCK": "2s", "MESHDOG_TIMEOUT_GRACE": "2s"}
ABOUT_TIMEOUTS = "Timeouts are shortened for the demo: stall 3s, deadlock 2s."
TORCH_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_WAIT_S = 180  # The timeout of each stage. It is long because up to 24 processes import torch at once.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


@contextlib.contextmanager
def demo_folder() -> Iterator[Path]:
    """Yield a folder for one demo. When the block ends, nothing of that demo is left."""
    with tempfile.TemporaryDirectory(prefix="meshdog-") as folder, _killing_descendants_on_exit():
        yield Path(folder)


@contextlib.contextmanager
def _killing_descendants_on_exit() -> Iterator[None]:
    """When the block ends, kill every process that it started, even after Ctrl-C, SIGTERM or SIGHUP."""
    # As a subreaper, this process becomes the parent of its orphaned descendants, so it can find all of them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    inherited = set(psutil.Process().children(recursive=True))
    interruptions = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in interruptions:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in interruptions:
            signal.signal(number, signal.SIG_IGN)
        deadline = time.monotonic() + 10
        while (ours := set(psutil.Process().children(recursive=True)) - inherited) and time.monotonic() < deadline:
            for process in ours:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(ours, timeout=0.2)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Demo:
    """One run of the demo. Its sockets, logs and marker files are in `folder`."""

    def __init__(self, folder: Path, fault: str, nodes: int, plain: bool) -> None:
        self._folder, self._fault, self._plain = folder, fault, plain
        self._nodes = [f"node-{index}" for index in range(nodes)]
        self._world_size = nodes * _RANKS_PER_NODE
        self._started: dict[str, list[subprocess.Popen[bytes]]] = {}
        self._shown_at = 0.0

    def run(self) -> None:
        workload = "plain ranks" if self._plain else "torchrun training a small DDP model"
        line((f"{fmt.count(len(self._nodes), 'node')} on this machine, each with a daemon and {workload}.", "bold"))
        line(ABOUT_TIMEOUTS)
        self._start_daemons()
        self._start_job()
        if self._fault == "none":
            self._watch_job_finish()
        else:
            self._watch_job_fail()
            line("To see the job come back after its fault, add --restarts 1.")

    def _socket(self, node: str) -> str:
        return str(self._folder / f"{node}.sock")

    def _read(self, name: str) -> str:
        return read_text(str(self._folder / name))

    def _start(self, log: str, arguments: list[str], **variables: str) -> None:
        """Start Python with these arguments and extra variables, and append its output to the file `log`."""
        foreign = ("MESHDOG_", "SLURM_", "PET_", "MASTER_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        with open(self._folder / log, "ab") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self._folder,
                env=env | variables | {"TMPDIR": str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
            )
        self._started.setdefault(log, []).append(process)

    def _wait(self, what: str, condition: Callable[[], T | None], may_exit: bool = False) -> T:
        """Return the condition's value once it is true. Fail on a timeout, or without `may_exit` if a process fails."""
        deadline = time.monotonic() + _WAIT_S
        while not (result := condition()):
            failed = [log for log, started in self._started.items() if any(process.poll() for process in started)]
            if (failed and not may_exit and not condition()) or time.monotonic() > deadline:
                for text in self._read((failed or list(self._started))[-1]).splitlines()[-20:]:
                    line(f"  {text}")
                raise Failure(f"the demo failed while waiting for {what}; the end of the log is above")
            time.sleep(0.01)
        return result

    def _start_daemons(self) -> None:
        write_key(str(self._folder / "key"))
        peers: list[str] = []
        for node in self._nodes:
            flags = ["--node", node, "--bind", "127.0.0.1:0", "--http", "off", "--key-file", "key"]
            flags += ["--socket", self._socket(node), "--state-dir", node, *peers]
            self._start(f"{node}.daemon", ["-m", "watchdog.cli", "daemon", *flags])
            ready = self._wait("a daemon", lambda: re.search(r"mesh (\S+),", self._read(f"{node}.daemon")))  # noqa: B023
            line(f"{node}: daemon ready, mesh on {ready[1]}")
            peers = peers or ["--peer", ready[1]]

    def _start_job(self) -> None:
        port, script = free_port(), self._script(0 if self._fault == "none" else FAULT_STEP, LAST_STEP)
        for node in self._nodes:
            env = TIMEOUTS | {"MESHDOG_JOB": "demo", "MESHDOG_SOCKET": self._socket(node)}
            if self._plain:
                for rank in self._ranks_on(node):
                    self._start(f"{node}.job", script, RANK=str(rank), WORLD_SIZE=str(self._world_size), **env)
                continue
            self._start(f"{node}.job", self._torchrun(node, port) + script, **TORCH_VARIABLES, **env)
        line(f"Starting {self._world_size} ranks...")

    def _script(self, fault_step: int, last_step: int) -> list[str]:
        backend = "plain" if self._plain else "torch"
        return ["-m", "watchdog.cli.demo_trainer", self._fault, str(fault_step), str(last_step), backend]

    def _torchrun(self, node: str, port: int) -> list[str]:
        sizes = [f"--nnodes={len(self._nodes)}", f"--nproc-per-node={_RANKS_PER_NODE}"]
        place = [f"--node-rank={self._nodes.index(node)}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return ["-m", "torch.distributed.run", *sizes, *place]

    def _ranks_on(self, node: str) -> range:
        first = self._nodes.index(node) * _RANKS_PER_NODE
        return range(first, first + _RANKS_PER_NODE)

    def _show_status(self) -> None:
        if time.monotonic() - self._shown_at >= 0.7:
            self._shown_at = time.monotonic()
            for job in ask(self._socket(self._nodes[0]), "status")["jobs"]:
                if job["state"] not in (JobStatus.ENDING, JobStatus.ENDED):
                    line((f"  status: {job['summary']} ({job['ranks_seen']} of {job['world_size']} ranks)", "dim"))

    def _watch_job_finish(self) -> None:
        def finished() -> bool:
            self._show_status()
            return all(process.poll() == 0 for node in self._nodes for process in self._started[f"{node}.job"])

        self._wait("the job to finish", finished)
        line(("The job finished, and meshdog left it alone.", "bold green"))

    def _watch_job_fail(self) -> None:
        def fault_time() -> str:
            self._show_status()
            return self._read("fault-0")

        fault_at = float(self._wait("the fault", fault_time))
        line((f"Fault injected on rank {self._world_size - 1}: {self._fault}", "bold red"))
        ranks = {rank: find(int(self._read(f"pid-{rank}"))) for rank in range(self._world_size)}
        ended_s: dict[str, float] = {}

        def all_ended() -> bool:
            for node in set(self._nodes) - ended_s.keys():
                if not any((process := ranks[rank]) and process.is_alive() for rank in self._ranks_on(node)):
                    ended_s[node] = time.monotonic() - fault_at
            if time.monotonic() - fault_at > 1:
                self._show_status()
            return len(ended_s) == len(self._nodes)

        self._wait("the ranks to end", all_ended, may_exit=True)
        self._show_notice()
        self._show_verdicts()
        for node, seconds in sorted(ended_s.items()):
            first, *_, last = self._ranks_on(node)
            line((f"{node}: ranks {first}-{last} ended {seconds:.2f} s after the fault", "bold green"))

    def _incidents(self, node: str) -> Any:
        return ask(self._socket(node), "incidents")

    def _show_notice(self, attempt: int = 0) -> None:
        def find_notice() -> re.Match[str] | None:
            # Take the attempt's first, because torchrun quotes it again as it exits.
            since = self._read(f"{self._nodes[0]}.job").split("meshdog: restarting job")[attempt:]
            return re.search(r"meshdog: ending job.*?Details: .*?\n", "".join(since), re.DOTALL)

        notice = self._wait("the verdict", find_notice, may_exit=True)[0]
        line(f"The job's stderr on {self._nodes[0]}:")
        for text in notice.splitlines():
            line((f"  {text}", "yellow"))
        if attempt == 0:
            line(("The demo keeps no incidents, so `meshdog explain` will not find this one.", "dim"))

    def _show_verdicts(self) -> None:
        for node in self._nodes:
            for incident in self._incidents(node):
                if incident["action"] == Action.KILLED:
                    blamed = ", ".join(f"rank {culprit['rank']}" for culprit in incident["culprits"]) or "nobody"
                    line(f"{node}: verdict {incident['kind']}, blaming {blamed} (incident {incident['id']})")
