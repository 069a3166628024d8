"""Decides which incidents count against a node."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum

from watchdog.core.failures import FaultOf, Next
from watchdog.core.incident import Incident
from watchdog.core.retries.decision import is_alike, may_be_the_nodes
from watchdog.core.verdicts import Kind

_SPLIT_S = 600  # Each side of a split reaches its verdict by its own timeout, and dates it by its own clock.
# Stricter than for one job's next allocation, because suspicion lasts for days and applies to all of a user's jobs.
_FEWEST_FAILURES, _BY_CHANCE = 3, 1 / 8


class Reason(str, Enum):
    """Why an incident counts against a node."""

    HARDWARE = "hardware"
    REPEAT = "repeat"  # A job failed there again, and so asked for another node.
    FOLLOWS = "follows"  # Unexplained failures follow the node, more than chance explains.
    LOST = "lost"


def latest_versions(incidents: Iterable[Incident]) -> list[Incident]:
    """Return the incidents, oldest first, without those that another has replaced. A dead node may still hold one."""
    ordered = sorted(incidents, key=lambda incident: (incident.time, incident.id))
    replaced = {alias for incident in ordered for alias in incident.aliases if alias != incident.id}
    return [incident for incident in ordered if incident.id not in replaced]


def faults_of_nodes(incidents: Sequence[Incident]) -> list[tuple[Incident, Reason]]:
    """Return the incidents that each count against the nodes that they blame, with the reason.

    `incidents` may hold several nodes' copies of one incident, which differ after a network split. One is returned.
    """
    losses = [incident for incident in incidents if _is_loss(incident)]
    found: dict[str, tuple[Incident, Reason]] = {}
    for incident in incidents:
        if _is_loss(incident):
            if not any(_shows_a_split(incident, other) for other in losses):
                found.setdefault(incident.id, (incident, Reason.LOST))
        elif _rests_on_a_repeat(incident):
            # The nodes share one next step, which may name another node than this copy of the verdict does.
            is_named = set(incident.blamed_nodes) <= set(incident.next_step.exclude)
            if is_named and not any(_has_moved(incident, other) for other in incidents):
                found.setdefault(incident.id, (incident, Reason.REPEAT))
        elif _is_hardware(incident):
            found.setdefault(incident.id, (incident, Reason.HARDWARE))
    return list(found.values())


def _is_fault_of_node(incident: Incident) -> bool:
    return incident.fault_of == FaultOf.NODE and incident.severity != "silent"


def _is_loss(incident: Incident) -> bool:
    """Return whether this is a lost node, and not the view of a node that was itself cut off from most of the job."""
    if incident.kind != Kind.NODE_LOST or not _is_fault_of_node(incident):
        return False
    # An earlier release gave no `fault_of` and no next step, so compare the two sides here.
    return bool(incident.next_step.action) or 2 * len(incident.culprits) <= incident.world_size


def _shows_a_split(loss: Incident, other: Incident) -> bool:
    """Return whether `other` shows that a lost node was up, with as good a claim that its peers were the lost ones."""
    is_same_event = other.id == loss.id or (_is_same_job(other, loss) and abs(other.time - loss.time) <= _SPLIT_S)
    if not is_same_event or other.node not in loss.blamed_nodes:
        return False
    # If the split healed in time, both sides settled on one verdict. Between equal sides that choice is arbitrary.
    return other.blamed_nodes != loss.blamed_nodes or 2 * len(loss.culprits) >= loss.world_size


def _rests_on_a_repeat(incident: Incident) -> bool:
    """A verdict for which the hardware itself gave evidence also asks for another node, but is critical."""
    asks_for_another = incident.next_step.action == Next.REPLACE_NODE and _is_fault_of_node(incident)
    return (
        asks_for_another and incident.kind not in (Kind.GPU_FAULT, Kind.NODE_LOST) and incident.severity != "critical"
    )


def _is_hardware(incident: Incident) -> bool:
    if not _is_fault_of_node(incident) or incident.kind == Kind.NODE_LOST or _rests_on_a_repeat(incident):
        return False
    return incident.severity == "critical" or not incident.is_warning


def _has_moved(repeat: Incident, other: Incident) -> bool:
    """Return whether `other` is the same failure on another node, whose own hardware does not explain it."""
    if other.uid != repeat.uid or other.is_warning or not is_alike(repeat, other):
        return False
    return not set(other.blamed_nodes) <= set(repeat.blamed_nodes) and not _is_hardware(other)


def job_of(incident: Incident) -> tuple[int, str]:
    """Return what all attempts of a job share. A name that is made from an address may change with each requeue."""
    return incident.uid, incident.scheduler_job or incident.distinct_job


def _is_same_job(one: Incident, other: Incident) -> bool:
    """Return whether two incidents are of one job, even if that was submitted again."""
    return job_of(one) == job_of(other) or (one.uid, one.distinct_job) == (other.uid, other.distinct_job)


def unexplained_failures(incidents: Sequence[Incident]) -> dict[str, list[Incident]]:
    """Return, by node, the verdicts that blame only that node, and that nothing explains.

    A job on one node could blame no other, so its verdicts say nothing. Nor does one that later proved to be a bug.
    """
    bugs = [incident for incident in incidents if incident.next_step.action == Next.BUG]
    found = defaultdict(list)
    for verdict in {incident.id: incident for incident in incidents}.values():
        if verdict.fault_of != FaultOf.UNKNOWN or verdict.is_warning or verdict.severity == "silent":
            continue
        is_bug = any(bug.uid == verdict.uid and is_alike(bug, verdict) for bug in bugs)
        if (
            len(verdict.blamed_nodes) == 1
            and verdict.failure.node_count > 1
            and may_be_the_nodes(verdict)
            and not is_bug
        ):
            found[verdict.blamed_nodes[0]].append(verdict)
    return dict(found)


def independent(verdicts: Iterable[Incident]) -> list[Incident]:
    """Return one node's verdicts, without those that an earlier one's rank would explain as well as the node does.

    Restarts keep a rank on its node, and so do new jobs that get the same nodes. So a rank that fails again counts only
    in another job and in another way. Rank 0 never does, because in most jobs it has work that no other rank has.
    """
    by_ranks: dict[tuple[int, ...], list[Incident]] = defaultdict(list)
    for verdict in verdicts:
        ranks = tuple(culprit.rank for culprit in verdict.culprits)
        earlier = by_ranks[ranks]
        if not any(0 in ranks or _is_same_job(other, verdict) or is_alike(other, verdict) for other in earlier):
            earlier.append(verdict)
    return [verdict for kept in by_ranks.values() for verdict in kept]


def is_beyond_chance(own: Sequence[Incident], others: Sequence[Incident]) -> bool:
    """Return whether a node has too large a share of the unexplained failures for chance to explain it.

    `own` blame the node, and `others` blame other nodes. Incidents do not list their job's nodes, so assume that the
    node was in all of those jobs, which errs in its favour.
    """
    if len(own) < _FEWEST_FAILURES:
        return False
    exactly = [1.0] + [0.0] * (len(own) - 1)  # The chance of each lower count, if every failure strikes any node alike.
    for verdict in (*own, *others):
        share = 1 / verdict.failure.node_count
        exactly = [same * (1 - share) + fewer * share for same, fewer in zip(exactly, (0.0, *exactly), strict=False)]
    # Any of the nodes might have been the unlucky one.
    candidates = max(verdict.failure.node_count for verdict in own)
    return round((1 - sum(exactly)) * candidates, 6) <= _BY_CHANCE
