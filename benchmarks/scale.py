"""Simulates 2 to 12,500 nodes of 8 ranks, and measures traffic, verdicts, roll calls and nodes wrongly declared lost.

With --checks, the ranks send readings, and it measures what those cost, and how soon a divergence is found.
"""

import argparse
import gc
import itertools
import math
import multiprocessing
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from matplotlib.figure import Figure
from simulator.formed import FormedCluster
from simulator.readings import Layout, ReadingLaunch
from simulator.scale import Cluster, RollCallCost
from simulator.world import simulation

from watchdog.core.mesh import tree
from watchdog.core.mesh.roll_call_plan import routine_interval_s

LOSS = 0.3
_PROCESSES = 2  # Each needs up to 3 GB.
_MOST_TO_FORM = 512  # A larger job starts from a formed mesh.
_MOST_TO_ACCUSE = 2048  # Suspicions need a long run, which for a larger job would take too long.
_FIRST_STEPS = 6  # Their readings are sent at once, which is not steady traffic.
HEADINGS = {
    "nodes": "Nodes",
    "formed_s": "Time to form the mesh, s",
    "kb_per_s": "Traffic at the busiest node, kB/s",
    "lossy_kb_per_s": "The same at 30 % loss",
    "interval_s": "Between surveys or routine roll calls, s",
    "verdict_s": "Verdict, s",
    "lossy_verdict_s": "Verdict at 30 % loss, s",
    "seconds": "Roll call, simulated s",
    "roll_s": "The same with its CPU time, s",
    "judging_s": "Judging, s of CPU time",
    "lossy_seconds": "Roll call at 30 % loss, simulated s",
    "lossy_reached": "Ranks that it reaches, %",
    "lossy_suspected": "Suspected at 30 % loss",
    "lossy_lost": "Lost at 30 % loss",
}
CHECK_HEADINGS = (
    "Ranks",
    "Layout",
    "Step, s",
    "Busiest node, kB/s",
    "Ranks that diverge",
    "Warning on every node, s",
    "Of that, until the fingerprint",
    "Reviews",
    "Reviewing node, MB",
    "Its CPU, real s",
)
PANELS = (
    ("Traffic of the busiest node, kB/s", "kb_per_s", (5,)),
    ("Verdict on every node, s", "verdict_s", (1, 5)),
    ("Roll call, simulated s", "seconds", (5,)),
)


def measure(case: tuple[int, float]) -> dict[str, float]:
    """Return the figures for a number of nodes at a share of lost packets."""
    nodes, loss = case
    gc.disable()  # A collection would scan every simulated daemon's objects, in the time of one.
    with simulation(nodes, nodes) as world:
        cluster = Cluster(world) if nodes <= _MOST_TO_FORM else FormedCluster(world)
        row = {"formed_s": cluster.form()}
        world.network.loss = loss
        if loss and nodes <= _MOST_TO_ACCUSE:
            row["suspected"], row["lost"] = cluster.accusations(max(30, 10_000 / nodes))
        if not loss or nodes <= _MOST_TO_ACCUSE:
            row["kb_per_s"] = cluster.steady_traffic(10 if loss else 20) / 1000
        if not loss:
            row["interval_s"] = routine_interval_s(cluster.spec.limits, nodes)
        calls = [cluster.stalled_roll_call() for _ in range(min(max(1, 2000 // nodes), 20) if loss else 1)]
        cost = RollCallCost(*map(fmean, zip(*calls, strict=True)))
        assert loss or cost.reached == 1
        row |= cost._asdict() | {"reached": 100 * cost.reached}
        row["roll_s"] = cost.seconds + cost.caller_s + (tree.levels(nodes - 1, tree.FANOUT) - 1) * cost.relay_s
        row["verdict_s"] = cluster.crash()
    print(f"{nodes} nodes, loss {loss}: {row}", file=sys.stderr, flush=True)
    return {f"lossy_{key}" if loss else key: value for key, value in row.items()}


def measure_checks(nodes: int, case: tuple[int, float, str]) -> str:
    """Return a row of the table for a number of shards, a step time and the ranks that diverge."""
    gc.set_threshold(100_000, 50, 1000)
    shards, step_s, ranks = case
    with simulation(nodes, nodes) as world:
        cluster = Cluster(world)
        cluster.form(step_s, partial(ReadingLaunch, layout=Layout(shards)))
        cluster.wait(max(5, _FIRST_STEPS * step_s))
        traffic, size = cluster.steady_traffic(20), cluster.spec.world_size
        gc.disable()  # A collection would scan every simulated daemon's objects, in the time of one.
        found = cluster.diverge([world.rng.randrange(size)] if ranks == "one" else range(size))
    cells = [size, "DDP" if shards == 1 else f"HSDP, {shards} shards", step_s, f"{traffic / 1000:.2f}", ranks]
    cells += [f"{found.seconds:.1f}", f"{found.waited_s:.1f}", found.reviews, f"{found.reviewer_bytes / 1e6:.2f}"]
    return f"| {' | '.join(map(str, cells))} | {found.reviewer_cpu_s:.2f} |"


def print_checks(sizes: list[int], cases: list[tuple[int, float, str]]) -> None:
    print(f"| {' | '.join(CHECK_HEADINGS)} |\n{'|---' * len(CHECK_HEADINGS)}|", flush=True)
    with multiprocessing.Pool(maxtasksperchild=1) as pool:
        for nodes in sizes:
            for row in pool.imap(partial(measure_checks, nodes), cases):
                print(row, flush=True)


def plot(rows: list[dict[str, float]], path: str) -> None:
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    figure.suptitle("Simulated: one job, 8 ranks a node. Dotted lines are the targets.")
    sizes = [row["nodes"] for row in rows]
    *panels, last = figure.subplots(1, len(PANELS) + 1)
    for axes, (title, key, targets) in zip(panels, PANELS, strict=True):
        axes.plot(sizes, [row.get(key, math.nan) for row in rows], "o-", label="no loss")
        axes.plot(sizes, [row.get(f"lossy_{key}", math.nan) for row in rows], "s-", label="30 % loss")
        for target in targets:
            axes.axhline(target, linestyle=":", color="grey")
        axes.set_title(title, fontsize=10)
    last.plot(sizes, [row.get("lossy_suspected", math.nan) for row in rows], "^-", color="C2", label="suspected")
    last.plot(sizes, [row.get("lossy_lost", math.nan) for row in rows], "s-", color="C3", label="declared lost")
    last.set_title("Healthy nodes accused at 30 % loss", fontsize=10)
    for axes in (*panels, last):
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, [f"{size:.0f}" for size in sizes])
        axes.set_xlabel("nodes")
        axes.set_ylim(bottom=-0.02 * axes.get_ylim()[1])
        axes.legend(fontsize=8, loc="center left" if axes is panels[1] else "best")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes",
        type=int,
        nargs="+",
    )
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--checks", action="store_true", help="measure the checks for wrong training instead")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 8], help="with --checks: 1 is DDP, more is HSDP")
    parser.add_argument(
        "--steps", type=float, nargs="+", default=[0.05, 0.32, 0.62, 1.24, 5.1, 10], help="with --checks"
    )
    parser.add_argument("--diverging", nargs="+", choices=["one", "all"], default=["one", "all"], help="with --checks")
    options = parser.parse_args()
    if options.checks:
        print_checks(options.sizes or [2048], list(itertools.product(options.shards, options.steps, options.diverging)))
        return
    options.sizes = options.sizes or [2, 8, 32, 128, 512, 2048, 12500]
    cases = list(itertools.product(sorted(options.sizes, reverse=True), (0, LOSS)))
    with multiprocessing.Pool(_PROCESSES, maxtasksperchild=1) as pool:
        found = dict(zip(cases, pool.map(measure, cases, chunksize=1), strict=True))
    report([{"nodes": nodes} | found[nodes, 0] | found[nodes, LOSS] for nodes in sorted(options.sizes)], options.plot)


def report(rows: list[dict[str, float]], plot_path: str | None) -> None:
    for key, heading in HEADINGS.items():
        values = (row.get(key, math.nan) for row in rows)
        print(f"| {heading} | {' | '.join('-' if math.isnan(value) else f'{round(value, 2):g}' for value in values)} |")
        if key == "nodes":
            print("|---" * (len(rows) + 1) + "|")
    if plot_path:
        plot(rows, plot_path)


if __name__ == "__main__":
    main()
