"""Decides which nodes are suspects, how strongly and until when, and which of them a job should leave out."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from watchdog.core.incident import Incident
from watchdog.core.retries import node_evidence
from watchdog.core.retries.node_evidence import Reason

DAY_S = 86400
LASTS_S = {Reason.HARDWARE: 7 * DAY_S, Reason.REPEAT: 3 * DAY_S, Reason.FOLLOWS: 3 * DAY_S, Reason.LOST: DAY_S}
_WEIGHTS = {Reason.HARDWARE: 5, Reason.REPEAT: 2, Reason.FOLLOWS: 1, Reason.LOST: 1}
MAX_SCORE = 10
MAX_EXCLUDED = 16
_CLOCK_ERROR_S = DAY_S  # Allows for a clock that was set in the wrong time zone.
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")
Forgiven = Mapping[str, Collection[str]]  # By node, the ids of the incidents that no longer count against it.


class NodeEvidence(Struct, frozen=True):
    """An incident that counts against a node."""

    incident: Incident
    reason: Reason

    @property
    def expires(self) -> float:
        return self.incident.time + LASTS_S[self.reason]


class Suspect(Struct, frozen=True):
    """A node with evidence against it."""

    node: str
    score: int  # From 1 to `MAX_SCORE`.
    expires: float  # When it stops being a suspect, if no other incident comes.
    evidence: tuple[NodeEvidence, ...]  # Oldest first.
    excluded: bool = False  # Whether jobs should leave it out.


def is_host_name(name: str) -> bool:
    """Return whether a name means one host to a shell and to Slurm, which also takes ranges, paths and `ALL`."""
    return bool(_HOST_NAME.fullmatch(name)) and name != "ALL"


def is_in_the_future(incident: Incident, now: float) -> bool:
    """Return whether an incident's date is so far ahead that its age is unknown. It then counts for nothing."""
    return incident.time > now + _CLOCK_ERROR_S


def is_forgiven(incident: Incident, node: str, forgiven: Forgiven) -> bool:
    return any(name in forgiven.get(node, ()) for name in (incident.id, *incident.aliases))


def find_suspects(
    incidents: Iterable[Incident], now: float, forgiven: Forgiven | None = None, known_nodes: Iterable[str] = ()
) -> list[Suspect]:
    """Return the suspects, the most suspect first. `known_nodes` are nodes that have run jobs, even without faults."""
    dated = [incident for incident in node_evidence.latest_versions(incidents) if not is_in_the_future(incident, now)]
    by_node, ends = defaultdict(list), defaultdict[str, float](float)
    for incident, reason in node_evidence.faults_of_nodes(dated):
        evidence = NodeEvidence(incident, reason)
        for node in incident.blamed_nodes:
            if now < evidence.expires and not is_forgiven(incident, node, forgiven or {}):
                by_node[node].append(evidence)
                ends[node] = max(ends[node], evidence.expires)
    for node, verdicts, expires in _followed_by_failures(dated, now, forgiven or {}):
        by_node[node] += [NodeEvidence(verdict, Reason.FOLLOWS) for verdict in verdicts]
        ends[node] = max(ends[node], expires)
    suspects = [
        Suspect(node, _score(found), ends[node], tuple(sorted(found, key=lambda evidence: evidence.incident.time)))
        for node, found in by_node.items()
    ]
    suspects.sort(key=lambda suspect: (-suspect.score, -suspect.evidence[-1].incident.time, suspect.node))
    excluded = [suspect.node for suspect in suspects if is_host_name(suspect.node)][
        : _most_excluded(dated, known_nodes)
    ]
    return [replace(suspect, excluded=suspect.node in excluded) for suspect in suspects]


def _followed_by_failures(
    incidents: Sequence[Incident], now: float, forgiven: Forgiven
) -> Iterator[tuple[str, list[Incident], float]]:
    """Yield each node that unexplained failures follow, with those failures and the time when too few are left."""
    lasts_s = LASTS_S[Reason.FOLLOWS]
    recent = {
        node: [verdict for verdict in verdicts if now < verdict.time + lasts_s]
        for node, verdicts in node_evidence.unexplained_failures(incidents).items()
    }
    counted = {node: node_evidence.independent(verdicts) for node, verdicts in recent.items()}
    for node, verdicts in recent.items():
        # Forgiven failures stay among `others`, so that forgiving one node makes no suspect of another.
        others = [verdict for other, found in counted.items() if other != node for verdict in found]
        own = [verdict for verdict in verdicts if not is_forgiven(verdict, node, forgiven)]
        if too_many := _excess(own, others):
            yield node, own, own[too_many - 1].time + lasts_s


def _excess(own: Sequence[Incident], others: Sequence[Incident]) -> int:
    """Return how many of a node's oldest failures must expire before chance explains the rest."""

    def is_chance_without(oldest: int) -> bool:
        return not node_evidence.is_beyond_chance(node_evidence.independent(own[oldest:]), others)

    return 0 if is_chance_without(0) else bisect_left(range(len(own)), True, key=is_chance_without)


def _score(found: Iterable[NodeEvidence]) -> int:
    """Add up the strongest evidence of each job, so that a restart loop counts once."""
    by_job: dict[tuple[int, str], int] = defaultdict(int)
    for evidence in found:
        job = node_evidence.job_of(evidence.incident)
        by_job[job] = max(by_job[job], _WEIGHTS[evidence.reason])
    return min(sum(by_job.values()), MAX_SCORE)


def _most_excluded(incidents: Sequence[Incident], known_nodes: Iterable[str]) -> int:
    """Return how many nodes may be left out. If more than half of them fail, the cause is one that they share."""
    names = {*known_nodes, *(node for incident in incidents for node in (incident.node, *incident.blamed_nodes))}
    count = max([len(names - {""}), *(incident.failure.node_count for incident in incidents)])
    return max(1, min(count // 2, MAX_EXCLUDED))
