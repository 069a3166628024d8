"""Runs one job of goodput.py to its last step, and acts as its scheduler."""

import contextlib
import json
import math
import os
import select
import subprocess
import time
from pathlib import Path

from goodput_contenders import Contender, Node
from goodput_events import Event, log_event, parse_events
from goodput_schedule import NODES, PREEMPTION, Schedule
from harness.processes import clean_env, ending_what_is_started, free_port

HERE = Path(__file__).resolve().parent
_POLL_MS = 20  # A fifth of a step, so that a notice arrives in the step that the schedule names.
_GRACE_S = 30  # From the notice until SIGKILL, as on Slurm and Kubernetes.
_STUCK_S = 90  # A job that gets no further for this long is cut off. A start on a busy machine takes a third of it.
_LAUNCHES = 10  # More than twice as many as the schedule's preemptions need.


class Job:
    """One contender's job. It is launched again as soon as it has ended, so it never waits in a queue."""

    def __init__(self, contender: Contender, schedule: Schedule, folder: Path, env_dir: Path, backend: str) -> None:
        self._contender, self._folder, self._env_dir, self._backend = contender, folder, env_dir, backend
        self._log, self._events = folder / "events", list[Event]()
        self._read_to, self._highest_step, self._progress_at = 0, 0, time.monotonic()
        self._pidfds: dict[int, Event] = {}  # Each living rank's, with the event in which it gave its pid.
        (folder / "messages").mkdir(parents=True)
        (folder / "schedule.json").write_text(json.dumps(schedule))

    def run(self) -> list[Event]:
        """Return the log, once every rank is done or the job has been cut off."""
        for _ in range(_LAUNCHES):
            with ending_what_is_started():
                log_event(self._log, "launched")
                port, store_port = free_port(), free_port()
                has_ended = self._watch([self._launch(index, port, store_port) for index in range(NODES)])
            self._log_exits(0)
            if not has_ended:
                break
        return parse_events(self._log.read_text())

    def _launch(self, index: int, port: int, store_port: int) -> subprocess.Popen:
        contender, folder = self._contender, self._folder
        launcher = contender.launcher(Node(index, port, self._env_dir / "bin/python", folder))
        path = [HERE.parent, HERE, *([self._env_dir / contender.packages] if contender.packages else [])]
        env = {"TMPDIR": folder, "XDG_CONFIG_HOME": folder, "PYTHONPATH": ":".join(map(str, path))}
        env["GOODPUT_STORE_PORT"] = store_port  # For the in-process restart of NVRx.
        env["PYTHONDONTWRITEBYTECODE"] = ""  # An installed meshdog has its bytecode, as the other tools do.
        if not any(word.startswith("--nnodes") for word in launcher):
            env |= {"RANK": index, "WORLD_SIZE": NODES, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if self._backend == "nccl":
            env |= {"LD_PRELOAD": self._env_dir / "stand-in/libcuda.so.1", "STAND_IN_GPU_DIR": folder / "messages"}
            # torchrun can fork ranks only if it has counted the GPUs without starting CUDA. With real GPUs the first
            # variable does that. The stand-in has no NVML, so it is also hidden until the trainer starts.
            env |= {"PYTORCH_NVML_BASED_CUDA_CHECK": 1, "CUDA_VISIBLE_DEVICES": ""}
        command = [*launcher, str(HERE / "goodput_trainer.py"), contender.tool, self._backend]
        with open(folder / f"node{index}.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            return subprocess.Popen(command, cwd=folder, env=clean_env(**env, **contender.env), **streams)

    def _watch(self, nodes: list[subprocess.Popen]) -> bool:
        """Follow one launch. Return True if it ends before the job is done, so that another is needed."""
        kill_at = math.inf
        while time.monotonic() < kill_at:
            has_ended = all(node.poll() is not None for node in nodes)
            for event in self._new_events():
                if event.step > self._highest_step:
                    self._highest_step, self._progress_at = event.step, event.at
                if event.name == "entered" and all(known.pid != event.pid for known in self._pidfds.values()):
                    with contextlib.suppress(ProcessLookupError):
                        self._pidfds[os.pidfd_open(event.pid)] = event
                elif (event.name, event.detail) == ("fault", PREEMPTION):
                    kill_at = time.monotonic() + _GRACE_S
                    for node in nodes:
                        node.send_signal(self._contender.notice)
            is_done = sum(event.name == "done" for event in self._events) >= NODES
            if is_done or time.monotonic() - self._progress_at > _STUCK_S:
                return False
            if has_ended or (kill_at < math.inf and not self._pidfds):  # A preemption waits for no launcher to exit.
                break
            self._log_exits(_POLL_MS)
        return True

    def _new_events(self) -> list[Event]:
        with open(self._log) as file:
            file.seek(self._read_to)
            text = file.read()
        self._read_to += text.rfind("\n") + 1
        self._events += (events := parse_events(text))
        return events

    def _log_exits(self, wait_ms: float) -> None:
        for pidfd in select.select(list(self._pidfds), [], [], wait_ms / 1000)[0]:
            rank = self._pidfds.pop(pidfd)
            log_event(self._log, "exited", rank.rank, pid=rank.pid)
            os.close(pidfd)
