"""Chooses which nodes a requeued job can do without. A job that excludes too many waits in the queue for ever."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

_SAME_MEMORY = 0.95  # Like machines report slightly different amounts.


class ClusterNode(Struct, frozen=True):
    """A node of the job's partition."""

    name: str
    host: str = ""  # Its host name, by which a node service knows it.
    is_usable: bool = True  # It may be busy, but it is neither down, drained nor reserved for others.
    cpus: int = 1
    memory_mb: int = 0
    gres: frozenset[str] = frozenset()  # Such as gpu:h100:8.
    features: frozenset[str] = frozenset()


class Placement(Struct, frozen=True):
    """Where a job runs, and where it may."""

    nodes: frozenset[str]  # Those of its present run.
    excluded: frozenset[str] = frozenset()
    required: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()  # Those that its --constraint mentions.


class Exclusions(Struct, frozen=True):
    added: tuple[str, ...] = ()  # By Slurm's names.
    refused: tuple[tuple[str, str], ...] = ()  # Each node that stays available, and why.


def choose_exclusions(wanted: Iterable[str], job: Placement, cluster: Sequence[ClusterNode]) -> Exclusions:
    """Return which of the wanted nodes to exclude as well. The most important must come first."""
    names = {node.host.partition(".")[0]: node.name for node in cluster} | {node.name: node.name for node in cluster}
    present = {replace(node, name="", host="") for node in cluster if node.name in job.nodes}  # One of each kind.
    usable = {node.name for node in cluster if node.is_usable and _can_run(job, node, present)} - job.excluded
    added, refused = [], {}
    for given in wanted:
        name = names.get(given) or names.get(given.partition(".")[0])
        if name is None:
            refused[given] = "Slurm lists no such node for this job"
        elif name in job.excluded or name in added:
            continue
        elif name in job.required:
            refused[name] = "the job requires it"
        elif len(usable) - (name in usable) < len(job.nodes):
            refused[name] = "too few nodes would be left"
        else:
            added.append(name)
            usable.discard(name)
    return Exclusions(tuple(added), tuple(refused.items()))


def _can_run(job: Placement, node: ClusterNode, present: Iterable[ClusterNode]) -> bool:
    """Return whether a node is as good as each of the job's present ones, which are known to meet its demands."""
    return node.name in job.nodes or all(
        node.cpus >= other.cpus
        and node.memory_mb >= _SAME_MEMORY * other.memory_mb
        and node.gres >= other.gres
        and node.features >= other.features & job.features
        for other in present
    )
