"""The job of goodput.py, and the seeded schedule of its faults and healthy pauses."""

import math
import random

NODES = 2  # With one rank each, so that on two cores every rank imports torch on a core of its own.
STEPS, STEP_S = 240, 0.1
SAVE_S = 0.5  # Five steps, during which no rank trains.
UNDECLARED_S = 3  # About as long as a restart. Computing and idling last alike, so that no tool gains by the choice.
DECLARED_S = 5  # Above the timeout, or there would be no need to declare it.
TIMEOUT_S = UNDECLARED_S + 5 * STEP_S  # Every tool's. A pause comes on top of its step, and timers need some slack.
DECLARED_TIMEOUT_S = 60

CRASHES = ("exception", "sigkill")
HANGS = ("deadlock", "polling")  # One never returns from a native call, and the other goes on running Python.
PREEMPTION = "preemption"
FAILURES = (*CRASHES, *CRASHES, *HANGS)
FAULTS = (*FAILURES, PREEMPTION, PREEMPTION)
PAUSES = ("computing", "idle", "declared-computing", "declared-idle")
# Young's formula gives the interval that loses least: the square root of twice the save times the time to a failure.
SAVE_EVERY = round(math.sqrt(2 * SAVE_S * STEPS * STEP_S / len(FAILURES)) / STEP_S)

Schedule = dict[int, tuple[str, int]]  # By step: what happens in it, and on which rank.


def make_schedule(seed: int) -> Schedule:
    """Deal the faults and pauses over equal stretches of the job, each to a random step of its own stretch."""
    rng, kinds = random.Random(seed), [*FAULTS, *PAUSES]
    rng.shuffle(kinds)
    stretch = STEPS // len(kinds)
    # A preemption needs a step or two to take effect, so the ends of a stretch stay free.
    steps = [index * stretch + rng.randrange(2, stretch - 1) for index in range(len(kinds))]
    return {step: (kind, rng.randrange(NODES)) for step, kind in zip(steps, kinds, strict=True)}


def without_faults(schedule: Schedule) -> Schedule:
    return {step: (kind, rank) for step, (kind, rank) in schedule.items() if kind in PAUSES}
