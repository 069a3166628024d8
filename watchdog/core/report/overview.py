"""Summarises a job for the status page and `status --watch`: its suspects, its grid of ranks and its worst nodes."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from watchdog.core import fmt
from watchdog.core.grouping import group_by
from watchdog.core.hardware import Gpu, Hardware, is_healthy
from watchdog.core.report.shown_state import usual_wait_s
from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus, RankStatus
from watchdog.core.verdicts import PREEMPTED, Decision, Finding
from watchdog.core.view import View

Json = dict[str, Any]
LISTED_NODES = 8
_SHORT_WAIT_S = 2.0  # A shorter wait still shows as running, so that the grid of a job with fast steps is steady.
_BROKEN = (JobStatus.FAILED, JobStatus.FAILING, JobStatus.DEADLOCKED, JobStatus.SILENT)
_CALM = (JobStatus.STARTING, JobStatus.RUNNING, JobStatus.FINISHING, JobStatus.FINISHED, JobStatus.ENDED)
_QUIET = (RankStatus.WAITING, RankStatus.WORKING, RankStatus.IDLE)
_WORST_FIRST = list(RankStatus)
_READINGS = ("utilization_ratio", "memory_used_bytes", "memory_total_bytes", "temperature_celsius", "power_watts")


def suspected_finding(view: View, decision: Decision, warned: bool) -> Finding | None:
    """Return the finding whose ranks the views should mark as suspects, or None if it is too early to mark any.

    The judge has a finding ready during every wait, even the normal wait in each step. So return it only if the job is
    broken, has a stall warning (`warned`), or has waited for more than twice its step time.
    """
    finding, budget = decision.finding, decision.outer or decision.budget
    if finding is None or decision.state is JobStatus.RUNNING:
        return None
    if warned or decision.state in _BROKEN:
        return finding
    if decision.state not in (JobStatus.WAITING, JobStatus.UNEVEN) or budget is None:
        return None
    if budget.name == "busy" or budget.phase is not None:  # The awaited rank is working or in a phase.
        return None
    return finding if budget.used_s > max(map(usual_wait_s, view.ranks.values())) else None


def marked_ranks(culprits: Iterable[int], suspects: Collection[int], world_size: int) -> set[int]:
    """Return the ranks to highlight: the culprits, or else the suspects unless every rank is one."""
    return set(culprits) or (set(suspects) if len(suspects) < world_size else set())


def urgency(job: Json) -> int:
    """Return the place in a list of a job's entry in the status or the overview.

    0 is a job that is broken or has a suspect, 1 one that stands still or has a warning, 2 one that has failed and
    ended, 3 a healthy one, and 4 one that is over. A node that is only late changes nothing, so the order is steady.
    """
    has_failed = job.get("verdict") not in (None, PREEMPTED)
    if job["state"] in (JobStatus.ENDED, JobStatus.FINISHED):
        return 2 if has_failed else 4
    if has_failed or job["state"] in _BROKEN or job.get("marked") or job.get("culprits"):
        return 0
    return 1 if job["state"] not in _CALM or job["warnings"] or job.get("silent_nodes") else 3


def grid_statuses(view: View, statuses: Mapping[int, RankStatus], calm: bool) -> dict[int, RankStatus]:
    """Return the status to show for every rank, watched or not.

    `calm` means that no rank is suspected or blamed. Unless one is stopped, a rank in mid-step then shows as running.
    """
    calm = calm and RankStatus.STOPPED not in statuses.values()
    shown = dict.fromkeys(view.unwatched, RankStatus.UNWATCHED)
    shown.update((number, RankStatus.SILENT) for absence in view.absences for number in absence.ranks)
    for number, status in statuses.items():
        in_step = calm and status in _QUIET and _is_in_mid_step(view.ranks[number])
        shown[number] = RankStatus.RUNNING if in_step else status
    return shown


def after_stop(statuses: Mapping[int, RankStatus]) -> dict[int, RankStatus]:
    """Return the statuses to show for a job that has saved and stopped. Its ranks exit with 75, but have not failed."""
    return {number: RankStatus.DONE if status is RankStatus.DEAD else status for number, status in statuses.items()}


def _is_in_mid_step(rank: RankReport) -> bool:
    return rank.beats > 0 and rank.quiet_s < max(_SHORT_WAIT_S, usual_wait_s(rank))


def grid(statuses: Mapping[int, RankStatus]) -> dict[str, str]:
    """Return the ranks that have each status, worst first, as in {"idle": "3", "waiting": "0-2"}."""
    by_status = group_by(statuses, lambda number: statuses[number])
    return {status.value: fmt.ranges(by_status[status]) for status in RankStatus if status in by_status}


def placement(view: View) -> dict[str, list[int]]:
    """Return each node's ranks, including those of silent nodes."""
    found = group_by(sorted(view.ranks), lambda number: view.ranks[number].node)
    for absence in view.absences:
        found.setdefault(absence.node, []).extend(absence.ranks)
    return found


def problems(hardware: Hardware) -> list[str]:
    """Describe a node's hardware faults that cause a warning, and its failing collectors."""
    faults = [fault.text for fault in hardware.faults if fault.warns]
    return faults + [f"collector {c.name} {c.state}" for c in hardware.collectors if c.is_failing]


def hardware_totals(nodes: Collection[Hardware]) -> Json:
    """Return the nodes' counts of GPUs and links, and their mean GPU utilization."""
    busy = [ratio for node in nodes for gpu in node.gpus if (ratio := gpu.value("utilization_ratio")) is not None]
    return {
        "gpus": sum(len(node.gpus) for node in nodes),
        "gpus_healthy": sum(is_healthy(gpu, node.faults) for node in nodes for gpu in node.gpus),
        "utilization_ratio": round(sum(busy) / len(busy), 2) if busy else None,
        "links": sum(len(node.links) for node in nodes),
        "links_up": sum(link.state == "active" for node in nodes for link in node.links),
    }


def worst_nodes(
    node_ranks: Mapping[str, list[int]],
    hardware: Mapping[str, Hardware],
    statuses: Mapping[int, RankStatus],
    marked: Collection[int],
) -> list[Json]:
    """Summarise a few nodes: those with a marked rank first, then by worst status or problem, then by rank number."""
    # Waiting is no sign of a fault, so it ties with the healthy statuses after it.
    order = {status: min(index, _WORST_FIRST.index(RankStatus.WAITING)) for index, status in enumerate(_WORST_FIRST)}

    def urgency(node: str) -> tuple[bool, int, int]:
        worst = min(order[statuses[number]] for number in node_ranks[node])
        if problems(hardware.get(node, Hardware())):
            worst = min(worst, order[RankStatus.STOPPED])
        return not any(number in marked for number in node_ranks[node]), worst, node_ranks[node][0]

    return [
        {
            "node": node,
            "ranks": fmt.ranges(node_ranks[node], 4),
            "states": _count_by_status(statuses[number] for number in node_ranks[node]),
            "marked": any(number in marked for number in node_ranks[node]),
            "problems": problems(hardware.get(node, Hardware()))[:3],
            **hardware_totals([hardware.get(node, Hardware())]),
        }
        for node in sorted(node_ranks, key=urgency)[:LISTED_NODES]
    ]


def _count_by_status(statuses: Iterable[RankStatus]) -> dict[str, int]:
    return dict(Counter(status.value for status in sorted(statuses, key=_WORST_FIRST.index)))


def machine(hardware: Hardware) -> Json:
    """Return one node's GPUs, links and hardware problems, with only the readings that the views show."""
    return {
        "gpus": [_gpu(gpu, hardware) for gpu in hardware.gpus],
        "links": [{"name": link.name, "state": link.state, "rate_gbps": link.rate_gbps} for link in hardware.links],
        "problems": problems(hardware),
    }


def _gpu(gpu: Gpu, hardware: Hardware) -> Json:
    identity = {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name}
    health = {"healthy": is_healthy(gpu, hardware.faults), "stale": gpu.is_stale}
    return identity | health | {name: gpu.value(name) for name in _READINGS}
