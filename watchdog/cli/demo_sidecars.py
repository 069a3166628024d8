"""The demos that need `meshdog run` on each node: a save before a preemption, and a restart in place."""

import contextlib
import itertools
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from watchdog.cli.client import Failure, ask
from watchdog.cli.demo import ABOUT_TIMEOUTS, FAULT_STEP, LAST_STEP, TIMEOUTS, TORCH_VARIABLES, Demo, free_port
from watchdog.cli.incident_sources import list_incidents
from watchdog.cli.views.text_views import line
from watchdog.common.shm_layout import EXIT_FINAL, EXIT_RETRY
from watchdog.core import fmt
from watchdog.core.states import Action
from watchdog.daemon.config.keys import write_key


class _SidecarDemo(Demo):
    """A demo in which `meshdog run` is in front of each torchrun, or of each plain rank."""

    def __init__(self, folder: Path, fault: str, nodes: int, plain: bool) -> None:
        super().__init__(folder, fault, nodes, plain)
        self._runs: dict[str, list[subprocess.Popen[bytes]]] = {node: [] for node in self._nodes}

    def _introduce(self, command: str, plain_ranks: str) -> None:
        workload = plain_ranks if self._plain else "torchrun training a small DDP model"
        line((f"{fmt.count(len(self._nodes), 'node')} on this machine, each with `{command}` and {workload}.", "bold"))

    def _start_sidecars(self, flags: list[str], script: list[str], **variables: str) -> None:
        write_key(str(self._folder / "key"))
        port, env = free_port(), variables | {"MESHDOG_JOB": "demo"}
        if not self._plain:
            for node in self._nodes:
                self._start_sidecar(node, flags, self._torchrun(node, port) + script, env | TORCH_VARIABLES)
        else:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}  # By this the sidecars meet.
            for rank in range(self._world_size):
                node = self._nodes[rank * len(self._nodes) // self._world_size]
                self._start_sidecar(node, flags, script, env | {"RANK": str(rank), "WORLD_SIZE": str(self._world_size)})
        line(f"Starting {fmt.count(self._world_size, 'rank')}...")

    def _start_sidecar(self, node: str, flags: list[str], arguments: list[str], env: dict[str, str]) -> None:
        name = f"{node}.{len(self._runs[node])}" if self._runs[node] else node  # Of its socket and its log.
        run = ["-m", "watchdog.cli", "run", *flags, "--node", node, "--bind", "127.0.0.1", "--key-file", "key"]
        run += ["--socket", self._socket(name), "--state-dir", node, "--", sys.executable]
        self._start(f"{name}.job", run + arguments, **env)
        self._runs[node] += self._started[f"{name}.job"]

    def _has_exited(self) -> bool:
        return all(run.poll() is not None for runs in self._runs.values() for run in runs)

    def _show_exit_statuses(self) -> set[int]:
        statuses = {node: {run.returncode for run in runs} for node, runs in self._runs.items()}
        for node, of_node in statuses.items():
            line(f"{node}: `meshdog run` exited with status {' and '.join(map(str, sorted(of_node)))}")
        return set().union(*statuses.values())

    def _incidents(self, node: str) -> Any:
        return list_incidents(None, str(self._folder / node))  # The sidecar has exited with its job.


class PreemptionDemo(_SidecarDemo):
    """The demo of a preemption. Only `meshdog run` can hold a SIGTERM back for a save."""

    def __init__(self, folder: Path, fault: str, nodes: int, plain: bool) -> None:
        super().__init__(folder, fault, nodes, plain)
        if plain:
            self._world_size = nodes

    def run(self) -> None:
        self._introduce("meshdog run", "a plain rank")
        line("The script calls watchdog.should_save() in every step.")
        self._start_sidecars([], self._script(0, sys.maxsize))
        self._wait("the job to train", self._has_trained)
        self._runs[self._nodes[-1]][0].terminate()
        line((f"Fault injected on {self._nodes[-1]} alone: SIGTERM to `meshdog run`", "bold red"))
        self._wait("the job to stop", self._has_exited, may_exit=True)
        self._show_notice()
        self._show_verdicts()
        steps = [self._read(f"checkpoint-{rank}") for rank in range(self._world_size)]
        for rank, step in enumerate(steps):
            line((f"rank {rank}: saved at step {step}", "bold green") if step else f"rank {rank}: saved nothing")
        if self._show_exit_statuses() != {EXIT_RETRY} or not all(steps):
            raise Failure("the demo failed: the job did not save and stop; the lines above say what happened instead")

    def _has_trained(self) -> bool:
        """Return whether every sidecar sees the whole job, and the job has reached the step of the fault."""
        time.sleep(0.1)  # Each status is a roll call.
        try:
            self._show_status()
            jobs = [job for node in self._nodes for job in ask(self._socket(node), "status")["jobs"]]
        except Failure:  # A sidecar has not started yet.
            return False
        whole = [job for job in jobs if job["can_save"] and job["ranks_seen"] == self._world_size]
        return len(whole) == len(self._nodes) and (whole[0]["step"] or 0) >= FAULT_STEP


class RestartDemo(_SidecarDemo):
    """The demo of `meshdog run --restarts`. With `repeat`, the fault comes in every attempt."""

    def __init__(self, folder: Path, fault: str, nodes: int, plain: bool, restarts: int, repeat: bool) -> None:
        super().__init__(folder, fault, nodes, plain)
        self._restarts, self._repeat = restarts, repeat

    def run(self) -> None:
        self._introduce(f"meshdog run --restarts {self._restarts}", "plain ranks")
        line(ABOUT_TIMEOUTS)
        script = self._script(0 if self._fault == "none" else FAULT_STEP, LAST_STEP)
        if self._repeat:
            script.append("repeat")
        self._start_sidecars(["--restarts", str(self._restarts)], script, **TIMEOUTS)
        for attempt in itertools.count():
            if not (fault_at := self._await_markers("the fault", [f"fault-{attempt}"])):
                break
            line((f"Fault injected on rank {self._world_size - 1}: {self._fault}", "bold red"))
            self._show_restart(attempt, float(fault_at[0]))
        self._show_verdicts()
        self._conclude(self._show_exit_statuses())

    def _await_markers(self, what: str, names: list[str]) -> list[str]:
        """Return the text of these files once the ranks have written them all, or nothing if the job exits first."""

        def is_settled() -> bool:
            with contextlib.suppress(Failure):  # The sidecar has not started yet, or has exited.
                self._show_status()
            return self._has_exited() or all(map(self._read, names))

        self._wait(what, is_settled, may_exit=self._repeat and bool(self._read("fault-0")))
        texts = [self._read(name) for name in names]
        return texts if all(texts) else []

    def _show_restart(self, attempt: int, fault_at: float) -> None:
        self._show_notice(attempt)
        names = [f"trained-{attempt + 1}-{rank}" for rank in range(self._world_size)]
        if trained := [text.split() for text in self._await_markers("the restart", names)]:
            seconds = max(float(at) for _, at in trained) - fault_at
            resumed = f"every rank resumed at step {trained[0][0]}, {seconds:.2f} s after the fault"
            line((f"Restart {attempt + 1}: {resumed}", "bold green"))

    def _conclude(self, statuses: set[int]) -> None:
        if statuses == {0} and not self._repeat:
            is_healthy = self._fault == "none"
            outcome = "finished, and meshdog left it alone" if is_healthy else "came back, and finished"
            line((f"The job {outcome}.", "bold green"))
            line("To see a bug stop the restarts, run: meshdog demo --fault crash --restarts 3 --repeat")
        elif statuses in ({EXIT_RETRY}, {EXIT_FINAL}) and self._repeat:
            verdicts = [incident for incident in self._incidents(self._nodes[0]) if incident["action"] == Action.KILLED]
            line((f"After {fmt.count(len(verdicts), 'attempt')}, {verdicts[-1]['next_step']['text']}.", "bold green"))
        else:
            expected = "stop alike on every node" if self._repeat else "finish"
            raise Failure(f"the demo failed: the job did not {expected}; the lines above say what happened instead")
        line("For your own job, which must resume from its checkpoint: meshdog run --restarts 3 -- torchrun ...")
