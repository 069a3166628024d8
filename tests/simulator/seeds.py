"""Runs one seed: it chooses a kind of story and a cluster, and the result says which rules were broken."""

import contextlib
import random
import time
import traceback
from collections import Counter
from typing import NamedTuple

from simulator import variations
from simulator.check_stories import CheckStory
from simulator.restart_stories import RestartStory
from simulator.save_restart_stories import SaveRestartStory
from simulator.save_stories import SaveStory
from simulator.stories import MeshStory
from simulator.world import simulation

# Each kind of story, and its share of the seeds. Those with a small share are long, and hold many episodes each.
KINDS = {
    "mesh": (MeshStory, 32),
    "restarts": (RestartStory, 15),
    "saves-and-restarts": (SaveRestartStory, 50),
    "saves": (SaveStory, 1),
    "checks": (CheckStory, 2),
}
_RULES = ("safety: ", "liveness: ", "blame: ")


class Result(NamedTuple):
    """What happened in one seed."""

    seed: int
    kind: str
    violations: list  # The rules that were broken. Each begins with "safety", "liveness", "blame" or "error".
    counts: Counter  # By kind of episode, and what was counted.
    log: list
    cpu_s: float

    def total(self, what):
        return sum(number for (_, row), number in self.counts.items() if row == what)


def kind_of(seed):
    return random.Random(f"kind {seed}").choices(list(KINDS), [share for _, share in KINDS.values()])[0]


def replay_command(seed, kind=None, **options):
    flags = {"kind": kind, **options, "seed": seed}
    arguments = " ".join(f"--{name} {value}" for name, value in flags.items() if value is not None)
    return f"make simulate ARGS='{arguments}'"


def run(seed, kind=None, **options):
    """Run a seed, as this kind of story or as the one that it chooses. `options` go to the story."""
    began, replay, kind = time.process_time(), replay_command(seed, kind, **options), kind or kind_of(seed)
    story_type = KINDS[kind][0]
    nodes, network = story_type.choose_cluster(random.Random(f"network {seed}"))
    with simulation(seed, nodes + story_type.SPARES, **network) as world:
        world.log(f"{kind}: {nodes} nodes, {network}")
        story = story_type(world, nodes, **options)
        with contextlib.ExitStack() as stack:
            for patch in (*variations.choose(story, random.Random(f"variations {seed}")), *story.patches()):
                stack.enter_context(patch)
            try:
                story.play()
            except Exception as error:
                _record_exception(story, error)
        for daemon in world.daemons:
            while daemon.loop.errors:
                context = daemon.loop.errors.pop()
                _record_exception(story, context.get("exception") or RuntimeError(context["message"]))
        log = [*world.story, *world.describe(), f"Replay: {replay}"] if story.violations else list(world.story)
        violations, counts = list(story.violations), story.counts.copy()
    return Result(seed, kind, violations, counts, log, time.process_time() - began)


def _record_exception(story, error):
    """Record a failed assertion as the rule that it names, and any other exception as an error."""
    rule, _, detail = str(error).partition("\n")
    if isinstance(error, AssertionError) and rule.startswith(_RULES):
        story.violated(rule, detail)
    else:
        story.violated(f"error: {type(error).__name__} {rule[:100]}", "".join(traceback.format_exception(error)))
