"""The log that a job of goodput.py writes, and the account of its time that follows from the log."""

import json
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_TOGETHER = ("resumed", "stepped", "saved")  # What every rank logs.


class Event(NamedTuple):
    """One line of the log. All processes are on one machine, so they share the monotonic clock."""

    at: float
    # From the benchmark: launched, exited. From a rank: entered, resumed, stepped, saved, fault, pausing, paused, done.
    name: str
    rank: int = 0
    step: int = 0  # How many steps are complete.
    detail: str = ""
    pid: int = 0


def log_event(path: Path, name: str, rank: int = 0, step: int = 0, detail: str = "", pid: int = 0) -> None:
    with open(path, "a") as file:
        file.write(json.dumps(Event(time.monotonic(), name, rank, step, detail, pid or os.getpid())) + "\n")


def parse_events(text: str) -> list[Event]:
    return [Event(*json.loads(line)) for line in text.split("\n")[:-1]]


@dataclass
class Interruption:
    """One break in training, from the last finished step or save until the job has made up its lost steps."""

    cause: str  # A fault's kind, `pause` if a healthy pause was killed, or else `unexplained`.
    noticing_s: float  # Until every rank has exited, or has begun its training function again.
    restarting_s: float  # From then until the first step begins.
    redoing_s: float = 0
    steps_redone: int = 0


@dataclass
class Account:
    """Where one job's time went."""

    wall_s: float  # From the launch until the last step, or until the job was cut off.
    last_step: int
    weights: set[str]  # A hash from each rank that finished.
    pauses_killed: int
    interruptions: list[Interruption] = field(default_factory=list)

    def total(self, part: str) -> float:
        return sum(getattr(interruption, part) for interruption in self.interruptions)


def account(events: list[Event]) -> Account:
    """Return the account of a job."""
    events = _without_repeats(sorted(events))
    interruptions: list[Interruption] = []
    cause, highest, progress_at, wall_s = "unexplained", 0, None, None
    for event in events:
        if event.name == "fault":
            cause = event.detail
        elif event.name == "pausing":
            cause = "pause"
        elif event.name == "paused":
            cause = "unexplained"
        elif event.name == "saved" and cause == "preemption":
            continue  # The notice asked for this save, so it is part of the break.
        elif event.name == "done":
            wall_s = event.at - events[0].at
        elif event.name in _TOGETHER:
            if event.name == "resumed" and progress_at is not None:
                ended_at = _ended_at(events, progress_at, event.at)
                interruptions.append(Interruption(cause, ended_at - progress_at, event.at - ended_at))
                cause = "unexplained"
            elif event.name == "stepped" and event.step <= highest:
                interruptions[-1].redoing_s += event.at - progress_at
                interruptions[-1].steps_redone += 1
            highest, progress_at = max(highest, event.step), event.at
    names = Counter(event.name for event in events)
    weights = {event.detail for event in events if event.name == "done"}
    wall_s = events[-1].at - events[0].at if wall_s is None else wall_s
    return Account(wall_s, highest, weights, names["pausing"] - names["paused"], interruptions)


def _without_repeats(events: list[Event]) -> list[Event]:
    """Keep only the last rank's line for what all do. A rank whose all-reduce is aborted may finish a step alone."""
    ranks, seen, kept = {event.rank for event in events}, defaultdict(set), []
    for event in events:
        if event.name == "entered":
            seen.clear()
        seen[event.name, event.step].add(event.rank)
        if event.name not in _TOGETHER or seen[event.name, event.step] == ranks:
            kept.append(event)
    return kept


def _ended_at(events: list[Event], progress_at: float, resumed_at: float) -> float:
    """Return when the last rank that trained until `progress_at` exited, or entered its training function again."""
    ranks = {event.rank: event.pid for event in events if event.name == "entered" and event.at <= progress_at}
    between = [event for event in events if event.name in ("exited", "entered") and progress_at < event.at < resumed_at]
    return max(min((event.at for event in between if event.pid == pid), default=resumed_at) for pid in ranks.values())
