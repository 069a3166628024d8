"""Runs one job under one contender, injects one fault after another, and times each restart from outside."""

import os
import select
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from contenders import HERE, Contender, Testbed
from trainer_tools import WORLD_SIZE, write_marker

from collectors.processes import find

_START_S = 180
_POLL_S = 0.02


class NotTraining(Exception):
    """The job did not train when it should have. The text says how."""


@dataclass(frozen=True)
class Restart:
    """How long one restart took."""

    next_step_s: float  # From the fault until every rank had completed a step again.
    new_command_s: float  # From the last old rank's exit until the last node's command started, if it started anew.
    extra_ranks: int  # The ranks that were started in between, and never completed a step.


class RestartingJob:
    """A job that trains when this has been created, and again after each `break_once`."""

    def __init__(self, bed: Testbed, contender: Contender, folder: Path, timeout_s: float) -> None:
        self._folder = folder
        self._started: set[int] = set()
        self._stepped: set[int] = set()
        folder.mkdir()
        contender.start(bed, folder, [str(HERE / "restart_trainer.py"), contender.tool, str(timeout_s)])
        self._ranks = self._await_new_ranks(time.monotonic() + _START_S)

    def break_once(self, fault: str, cap_s: float) -> Restart:
        """Inject a fault, and wait up to `cap_s` until the job trains again."""
        started_before, deadline = len(self._started), time.monotonic() + cap_s
        (self._folder / "fault").unlink(missing_ok=True)
        ended_at = self._end_ranks(fault, deadline)
        if not (self._folder / "fault").exists():
            raise NotTraining("it ended before its fault; if a timeout is the cause, raise --timeout")
        fault_at = float((self._folder / "fault").read_text())
        self._ranks = self._await_new_ranks(deadline)
        stepped_at = max(float((self._folder / f"stepped-{pid}").read_text()) for pid in self._ranks)
        command_at = max(_started_at(_command_of(pid)) for pid in self._ranks)
        extra_ranks = len(self._started) - started_before - WORLD_SIZE
        return Restart(stepped_at - fault_at, command_at - ended_at, extra_ranks)

    def _end_ranks(self, fault: str, deadline: float) -> float:
        """Ask for the fault, and return when the last rank exited."""
        try:
            pidfds = [os.pidfd_open(pid) for pid in self._ranks]
        except ProcessLookupError:
            return time.monotonic()
        write_marker(str(self._folder / "inject"), fault)
        try:
            for pidfd in pidfds:
                if not select.select([pidfd], [], [], max(0, deadline - time.monotonic()))[0]:
                    raise NotTraining("its old ranks did not end")
            return time.monotonic()
        finally:
            for pidfd in pidfds:
                os.close(pidfd)

    def _pids(self, marker: str) -> set[int]:
        paths = self._folder.glob(f"{marker}-*")
        return {int(path.name.partition("-")[2]) for path in paths if path.suffix != ".part"}

    def _await_new_ranks(self, deadline: float) -> set[int]:
        """Return the pids of the next attempt in which every rank completes a step."""
        while len(ranks := {pid for pid in self._pids("stepped") - self._stepped if find(pid)}) < WORLD_SIZE:
            if time.monotonic() > deadline:
                raise NotTraining("no new attempt completed a step")
            time.sleep(_POLL_S)
        self._started, self._stepped = self._pids("started"), self._pids("stepped")
        return ranks


def _command_of(rank: int) -> int:
    """Return the pid of the rank's launcher, or its own if `meshdog run` started it."""
    parent = psutil.Process(rank).parent()
    return parent.pid if any(word.startswith("--nnodes") for word in parent.cmdline()[:4]) else rank


def _started_at(pid: int) -> float:
    """Return when a process was forked, on the monotonic clock. Linux counts in ticks of 10 ms, so round up."""
    return time.monotonic() - find(pid).least_age_s()
