"""Asks a large job to save, with and without loss and partitions, and prints the simulated time that each takes."""

import argparse
import gc
from functools import partial

from simulator.savers import SavingLaunch
from simulator.scale import RANKS_PER_NODE, Cluster
from simulator.world import simulation
from watchdog.common.save_protocol import Stage

STEP_S, SAVE_S, CUT_S = 0.4, 1, 5
_POLL_S = 1  # Orders wake the ranks, so this only delays a rank that gives up.
# The share of packets lost, the order at whose first arrival a third of the nodes are cut off, and whether to stop.
CASES = {
    "no fault": (0, None, False),
    "1 % loss": (0.01, None, False),
    "5 % loss": (0.05, None, False),
    "30 % loss": (0.3, None, False),
    "partition while choosing": (0, Stage.HOLD, False),
    "partition while ordering the save": (0, Stage.SAVE, False),
    "stop": (0, None, True),
}
_HEADINGS = ("Case", "First rank saves, s", "Last rank, s", "Result, s", "Longest wait, s", "Split", "Result")


def measure(cluster, loss, cut_at, stop):
    """Make one request on a random node, and return a row of the table."""
    world, launch = cluster.world, cluster.launch

    def cut(trainer, stage):
        if stage == cut_at:
            launch.on_order = lambda trainer, stage: None
            world.timeline.after(CUT_S, world.cut(world.machines[1::3]))

    cluster.wait(world.rng.uniform(0, STEP_S))
    launch.on_order, launch.longest_wait_s, world.network.loss = cut, 0, loss
    launch.saves.clear()
    began = world.timeline.now
    request = cluster.ask_to_save(world.rng.randrange(len(world.machines)), stop)
    result_s = cluster.seconds_until(lambda: request.result, cluster.spec.limits.save)
    world.network.loss = 0
    while not launch.is_between_saves() or world.network.cuts or (stop and launch.living()):
        cluster.wait(1)
    times = [at - began for save in launch.saves.values() for at in save.began_at]
    seconds = (min(times, default=None), max(times, default=None), result_s, launch.longest_wait_s)
    split = "yes" if any(map(launch.is_split, launch.saves.values())) else "no"
    result = request.result.problem[:60] or ("stopped" if request.result.stopped else "confirmed")
    return *("-" if value is None else f"{value:.1f}" for value in seconds), split, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048, help=f"of {RANKS_PER_NODE} ranks each")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="a stop must come last")
    options = parser.parse_args()
    gc.set_threshold(100_000, 50, 1000)  # Otherwise most of the time goes into scanning millions of live objects.
    with simulation(0, options.nodes) as world:
        cluster = Cluster(world)
        cluster.form(STEP_S, partial(SavingLaunch, save_s=SAVE_S, poll_s=_POLL_S))
        print(f"{cluster.spec.world_size} ranks, steps of {STEP_S} s, saves of {SAVE_S} s, partitions of {CUT_S} s")
        print(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|", flush=True)
        for name in options.cases:
            print(f"| {name} | {' | '.join(measure(cluster, *CASES[name]))} |", flush=True)


if __name__ == "__main__":
    main()
