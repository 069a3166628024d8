"""Compares meshdog's mesh with Serf, using real agents on loopback: detecting a lost node, and spreading an event."""

import argparse
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import msgspec
import psutil
from gossip_clusters import Cluster, MeshdogCluster, SerfCluster
from harness.processes import cpu_s, ending_what_is_started, wait_for
from peer_report import duration, table

_ASK_EVERY_S, _READ_EVERY_S = 0.25, 0.002  # A request costs an agent CPU time, but reading its log does not.
_SETTLE_S, _IDLE_S = 2, 10  # To let join traffic die down; to average idle CPU use over many probes.
_TIMES = {
    "SIGSTOP first": "SIGSTOP: the first holds it lost",
    "SIGSTOP all": "SIGSTOP: all do",
    "SIGKILL first": "SIGKILL: the first holds it lost",
    "SIGKILL all": "SIGKILL: all do",
    "event": "An event reaches all",
}
_COSTS = {"cpu": "Idle CPU of an agent, % of a core", "memory": "Resident memory of an agent, MiB"}


@dataclass
class Results:
    """The measurements by cluster and then by measure. None means that a wait was cut off after `cap_s`."""

    cap_s: float
    serf: str
    columns: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)

    def add(self, cluster: Cluster, measure: str, *values: float | None) -> None:
        self.columns.setdefault(f"{cluster.label}, {cluster.size} nodes", {}).setdefault(measure, []).extend(values)


def first_and_last(
    nodes: set[int], knows: Callable[[int], bool], began: float, interval_s: float, cap_s: float
) -> tuple[float | None, float | None]:
    """Return the seconds until `knows` is true of one node, and until it is true of all. None means over the cap."""
    times: dict[int, float] = {}
    while (unaware := nodes - times.keys()) and (swept_at := time.monotonic()) < began + cap_s:
        times |= {node: time.monotonic() - began for node in unaware if knows(node)}
        time.sleep(max(0, swept_at + interval_s - time.monotonic()))
    return min(times.values(), default=None), None if unaware else max(times.values())


def wait_for_all_members(cluster: Cluster) -> None:
    for node in range(cluster.size):
        what = f"node {node} of {cluster.label} to see all {cluster.size}"
        wait_for(lambda node=node: cluster.members(node) == cluster.size, what, timeout=120, interval=_ASK_EVERY_S)


def time_node_loss(cluster: Cluster, victim: int, number: signal.Signals, results: Results) -> None:
    """Signal one agent, and record how long the others take to declare it lost."""
    others = set(range(cluster.size)) - {victim}
    began = time.monotonic()
    os.kill(cluster.pid(victim), number)
    first, last = first_and_last(
        others, lambda n: cluster.members(n) < cluster.size, began, _ASK_EVERY_S, results.cap_s
    )
    results.add(cluster, f"{number.name} first", first)
    results.add(cluster, f"{number.name} all", last)


def time_event(cluster: Cluster, origin: int, results: Results) -> None:
    """Send an event from one node, and record how long it takes until every node has logged it."""
    read_to = [log.stat().st_size for log in cluster.logs]

    def has_logged(node: int) -> bool:
        log = cluster.logs[node]
        return log.stat().st_size > read_to[node] and cluster.event_line.encode() in log.read_bytes()[read_to[node] :]

    with ThreadPoolExecutor() as pool:  # The answer to the request may come after the event has spread.
        began = time.monotonic()
        sent = pool.submit(cluster.send_event, origin)
        _, last = first_and_last(set(range(cluster.size)), has_logged, began, _READ_EVERY_S, results.cap_s)
        sent.result()
    results.add(cluster, "event", last)


def idle_costs(clusters: list[Cluster], results: Results) -> None:
    agents = [(cluster, psutil.Process(cluster.pid(node))) for cluster in clusters for node in range(cluster.size)]
    before, began = [cpu_s(agent.pid) for _, agent in agents], time.monotonic()
    time.sleep(_IDLE_S)
    after, elapsed_s = [cpu_s(agent.pid) for _, agent in agents], time.monotonic() - began
    for (cluster, agent), earlier, later in zip(agents, before, after, strict=True):
        results.add(cluster, "cpu", 100 * (later - earlier) / elapsed_s)
        results.add(cluster, "memory", agent.memory_info().rss / 2**20)


def settle(clusters: list[Cluster]) -> None:
    for cluster in clusters:
        wait_for_all_members(cluster)
    time.sleep(_SETTLE_S)


def one_run(clusters: list[Cluster], run: int, results: Results) -> None:
    for cluster in clusters:
        cluster.begin_run()
    settle(clusters)
    if run == 0:
        idle_costs(clusters, results)
    for turn, number in enumerate((signal.SIGSTOP, signal.SIGKILL)):
        victim = 1 + (2 * run + turn) % (clusters[0].size - 1)  # Never node 0, through which the others join.
        with ThreadPoolExecutor() as pool:  # The clusters mostly wait for timers, so they can run at once.
            list(pool.map(partial(time_node_loss, victim=victim, number=number, results=results), clusters))
        for cluster in clusters:
            if number is signal.SIGSTOP:
                os.kill(cluster.pid(victim), signal.SIGCONT)
            else:
                cluster.restart(victim)
        settle(clusters)
    for cluster in reversed(clusters):  # meshdog goes last: its event ends its ranks, which takes CPU time.
        time_event(cluster, 0, results)


def tables(results: Results) -> str:
    def cell(column: dict[str, list[float | None]], measure: str) -> str:
        if not (values := column.get(measure)):
            return ""
        if measure in _COSTS:
            return f"{statistics.median(values):.{2 if measure == 'cpu' else 0}f}"
        return duration(values, results.cap_s, digits=2 if measure == "event" else 1)

    columns = results.columns
    rows = {
        label: [cell(column, measure) for column in columns.values()] for measure, label in (_TIMES | _COSTS).items()
    }
    return f"{results.serf}\n\n{table('', list(columns), rows)}".lstrip()


def measure(options: argparse.Namespace) -> Results:
    results, profiles = Results(options.cap, ""), ()
    if shutil.which("serf"):
        version = subprocess.run(["serf", "version"], capture_output=True, text=True, check=True).stdout.split()[0]
        results.serf, profiles = f"Serf {version}", ("lan", "local")
    else:
        print("Serf is skipped: it is not installed; `apt-get install serf`", file=sys.stderr)
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as name, ending_what_is_started():
            folder = Path(name)
            clusters = [MeshdogCluster(folder, size), *(SerfCluster(folder, size, p) for p in profiles)]
            for run in range(options.runs):
                one_run(clusters, run, results)
                options.json.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
                print(f"{size} nodes: run {run + 1} of {options.runs} is done", file=sys.stderr)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 32], help="numbers of nodes")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cap", type=float, default=45, help="seconds after which a wait is cut off")
    parser.add_argument("--json", type=Path, default=Path("gossip.json"), help="the results file, updated as it runs")
    parser.add_argument("--report", action="store_true", help="measure nothing, and read the results from --json")
    options = parser.parse_args()
    if min(options.sizes) < 2 or options.runs < 1 or options.cap <= 0:
        parser.error("--sizes must be at least 2, and --runs and --cap above 0")
    if not (needed := options.json if options.report else options.json.parent).exists():
        parser.error(f"--json: cannot find {needed}")
    print(tables(msgspec.json.decode(options.json.read_bytes(), type=Results) if options.report else measure(options)))


if __name__ == "__main__":
    main()
