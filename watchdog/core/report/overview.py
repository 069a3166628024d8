"""A job at a glance, for the status page and `status --watch`: whom to point at, and its ranks and nodes in brief."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from watchdog.core import fmt
from watchdog.core.hardware import Gpu, Hardware, is_healthy
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus, RankStatus
from watchdog.core.verdicts import Decision, Finding
from watchdog.core.view import View

Json = dict[str, Any]
LISTED_NODES = 8
_BRIEF_S = 2.0
_BROKEN = (JobStatus.FAILED, JobStatus.FAILING, JobStatus.DEADLOCKED, JobStatus.SILENT)
_QUIET = (RankStatus.WAITING, RankStatus.WORKING, RankStatus.IDLE)
_WORST_FIRST = list(RankStatus)
_READINGS = ("utilization_ratio", "memory_used_bytes", "memory_total_bytes", "temperature_celsius", "power_watts")


def suspicion(view: View, decision: Decision, warned: bool) -> Finding | None:
    """The judge always has a finding ready. It is worth showing only once the job has outwaited its own rhythm."""
    finding, budget = decision.finding, decision.outer or decision.budget
    if finding is None or decision.state is JobStatus.RUNNING:
        return None
    if warned or decision.state in _BROKEN:
        return finding
    if decision.state not in (JobStatus.WAITING, JobStatus.UNEVEN) or budget is None:
        return None
    if budget.name == "busy" or budget.phase is not None:  # The awaited rank has an excuse.
        return None
    return finding if budget.used_s > 2 * max(rank.step_s for rank in view.ranks.values()) else None


def pointed_at(culprits: Iterable[int], suspects: Collection[int], world_size: int) -> set[int]:
    """To suspect every rank is to point at none."""
    return set(culprits) or (set(suspects) if len(suspects) < world_size else set())


def grid_statuses(view: View, statuses: Mapping[int, RankStatus], calm: bool) -> dict[int, RankStatus]:
    """Return the status to show for every rank, watched or not. In a calm job, a rank in mid-step shows as running."""
    shown = dict.fromkeys(view.unwatched, RankStatus.UNWATCHED)
    shown.update((number, RankStatus.SILENT) for absence in view.absences for number in absence.ranks)
    for number, status in statuses.items():
        in_step = calm and status in _QUIET and _is_in_step(view.ranks[number])
        shown[number] = RankStatus.RUNNING if in_step else status
    return shown


def _is_in_step(rank: RankReport) -> bool:
    return rank.beats > 0 and rank.quiet_s < max(_BRIEF_S, 2 * rank.step_s)


def grid(statuses: Mapping[int, RankStatus]) -> dict[str, str]:
    alike = defaultdict(list)
    for number, status in statuses.items():
        alike[status].append(number)
    return {status.value: fmt.ranges(alike[status]) for status in RankStatus if status in alike}


def placement(view: View) -> dict[str, list[int]]:
    """Each node's ranks, silent nodes included."""
    found = defaultdict(list)
    for number in sorted(view.ranks):
        found[view.ranks[number].node].append(number)
    for absence in view.absences:
        found[absence.node].extend(absence.ranks)
    return dict(found)


def problems(hardware: Hardware) -> list[str]:
    failing = (each for each in hardware.collectors if each.is_failing)
    return [each.text for each in hardware.faults if each.warns] + [f"collector {c.name} {c.state}" for c in failing]


def hardware_totals(nodes: Collection[Hardware]) -> Json:
    busy = [ratio for node in nodes for gpu in node.gpus if (ratio := gpu.value("utilization_ratio")) is not None]
    return {
        "gpus": sum(len(node.gpus) for node in nodes),
        "gpus_healthy": sum(is_healthy(gpu, node.faults) for node in nodes for gpu in node.gpus),
        "utilization_ratio": round(sum(busy) / len(busy), 2) if busy else None,
        "links": sum(len(node.links) for node in nodes),
        "links_up": sum(link.state == "active" for node in nodes for link in node.links),
    }


def worst_nodes(
    places: Mapping[str, list[int]],
    hardware: Mapping[str, Hardware],
    statuses: Mapping[int, RankStatus],
    marked: Collection[int],
) -> list[Json]:
    """The suspects' nodes, then those with something wrong, then the first ones."""
    order = {status: min(index, _WORST_FIRST.index(RankStatus.WAITING)) for index, status in enumerate(_WORST_FIRST)}
    none = Hardware()

    def urgency(node: str) -> tuple[bool, int, int]:
        worst = min(order[statuses[number]] for number in places[node])
        worst = min(worst, order[RankStatus.STOPPED]) if problems(hardware.get(node, none)) else worst
        return not any(number in marked for number in places[node]), worst, places[node][0]

    return [
        {
            "node": node,
            "ranks": fmt.ranges(places[node], 4),
            "states": dict(
                Counter(map(str, sorted((statuses[number] for number in places[node]), key=_WORST_FIRST.index)))
            ),
            "marked": any(number in marked for number in places[node]),
            "problems": problems(hardware.get(node, none))[:3],
            **hardware_totals([hardware.get(node, none)]),
        }
        for node in sorted(places, key=urgency)[:LISTED_NODES]
    ]


def machine(hardware: Hardware) -> Json:
    """One node's GPUs and links, with the readings that people look at."""
    return {
        "gpus": [_gpu(gpu, hardware) for gpu in hardware.gpus],
        "links": [{"name": link.name, "state": link.state, "rate_gbps": link.rate_gbps} for link in hardware.links],
        "problems": problems(hardware),
    }


def _gpu(gpu: Gpu, hardware: Hardware) -> Json:
    identity = {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name}
    health = {"healthy": is_healthy(gpu, hardware.faults), "stale": gpu.is_stale}
    return identity | health | {name: gpu.value(name) for name in _READINGS}
