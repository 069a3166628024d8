"""Runs one job with one fault under one contender, and times it from outside."""

import contextlib
import fcntl
import itertools
import os
import select
import threading
import time
from collections.abc import Callable

import psutil
from blame import blamed_ranks
from contenders import CONTENDERS, HERE, NODES, Testbed
from harness.processes import is_running, wait_for
from peer_report import PAUSES, Outcome

_RANKS = range(4)
_START_S = 180  # Generous, because a cold start imports torch in six processes.
_PAUSE_AND_AFTER_S = 60  # The cap for a healthy job: its 10 s pause, and ample time to finish.
_LAUNCHER_EXIT_S = 10  # How long to wait for the launchers' last output once the ranks are gone.
_POLL_MS = 50
_numbers = itertools.count()


class Trial:
    """One job. Its ranks start at once, but wait on a file lock until `release` is called."""

    def __init__(self, bed: Testbed, contender: str, fault: str, run: int, cap_s: float) -> None:
        self.contender, self.fault = contender, fault
        self._cap_s = _PAUSE_AND_AFTER_S if fault in PAUSES else cap_s
        self._folder = bed.folder / f"{next(_numbers)}-{contender}-{fault}"
        self._folder.mkdir()
        self._gate = os.open(self._folder / "gate", os.O_CREAT | os.O_RDWR)
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        self._outcome: Outcome | None = None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        step = 12 + 3 * run  # Vary the step, so that the fault falls at different points in a tool's polling cycle.
        trainer = [str(HERE / "peer_trainer.py"), CONTENDERS[contender].tool, fault, str(step)]
        CONTENDERS[contender].start(bed, self._folder, trainer)
        self._await(lambda: all(self._read(f"pid-{rank}") for rank in _RANKS), "its ranks")
        self._ranks = [psutil.Process(int(self._read(f"pid-{rank}"))) for rank in _RANKS]
        self._launchers = {rank.parent() for rank in self._ranks}
        self._helpers = {child for launcher in self._launchers for child in launcher.children(recursive=True)}

    def release(self) -> bool:
        """Let the ranks train, and wait for the fault. Return False if the job ended before it."""
        self._pidfds = [os.pidfd_open(rank.pid) for rank in self._ranks]
        self._watcher.start()
        os.close(self._gate)
        self._await(lambda: self._read("fault") or not self._watcher.is_alive(), "its fault")
        return bool(self._read("fault"))

    def ended_within(self, seconds: float | None) -> bool:
        self._watcher.join(seconds)
        return not self._watcher.is_alive()

    def outcome(self) -> Outcome:
        self._watcher.join()
        assert self._outcome is not None, f"{self._folder.name} could not be watched"
        return self._outcome

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def output(self) -> str:
        return "".join(self._read(log.name) for log in sorted(self._folder.glob("*.log")))

    def _await(self, condition: Callable[[], object], what: str) -> None:
        wait_for(condition, lambda: f"{self._folder.name}, {what}:\n{self.output()}", _START_S, _POLL_MS / 1000)

    def _watch(self) -> None:
        seconds = self._time_until_gone()
        if seconds is not None:
            with contextlib.suppress(AssertionError):  # A launcher prints whom it blames as it exits.
                wait_for(self._launchers_have_exited, "the launchers", timeout=_LAUNCHER_EXIT_S, interval=0.05)
        shared = self._read("all-nodes.log")
        blamed = [sorted(blamed_ranks(self._read(f"node{node}.log") + shared)) for node in range(NODES)]
        finished = all((self._folder / f"finished-{rank}").exists() for rank in _RANKS)
        for process in (*self._helpers, *self._launchers):
            # slurmstepd exits by itself, and Slurm would not free the nodes if it were killed.
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() != "slurmstepd":
                    process.kill()
        if self._read("fault"):
            self._outcome = Outcome(self.contender, self.fault, seconds, self._cap_s, finished, blamed)

    def _launchers_have_exited(self) -> bool:
        return not any(is_running(launcher.pid) for launcher in self._launchers)

    def _time_until_gone(self) -> float | None:
        """Return the seconds from the fault until every rank has exited, or None if that exceeds the cap."""
        poller, living = select.poll(), set(self._pidfds)
        for pidfd in living:
            poller.register(pidfd, select.POLLIN)
        try:
            fault_at = float("inf")
            while living:
                ended = poller.poll(_POLL_MS)
                now = time.monotonic()
                for pidfd, _ in ended:
                    poller.unregister(pidfd)
                    living.remove(pidfd)
                if fault_at == float("inf"):
                    fault_at = float(self._read("fault") or "inf")
                if now - fault_at > self._cap_s:
                    return None
            return now - fault_at
        finally:
            for pidfd in self._pidfds:
                os.close(pidfd)
