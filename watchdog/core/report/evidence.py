"""Builds an incident's evidence from a roll call. Identical ranks are merged, and the unusual ones come first."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from msgspec import field
from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.grouping import group_by
from watchdog.core.hardware import CollectorState, Fault, Gpu, Hardware, IbPort, RasReport
from watchdog.core.samples import Error, Group, RankReport, Sample, Stack
from watchdog.core.states import RankStatus, rank_status
from watchdog.core.view import View
from watchdog.core.wait_graph import build_graph

_MAX_SETS = 64
_MAX_PIDS = 16
_MAX_NODES = 8


class RanksWithStack(Sample, frozen=True):
    """Ranks that have the same stack and state. As in the other `Ranks...` classes, `ranks` is text like "0-2,7"."""

    ranks: str
    count: int  # How many processes have this stack.
    state: str
    stack: Stack
    pids: tuple[int, ...]
    worker: bool = False  # Whether this is the stack of the ranks' child processes, such as data loader workers.
    wait_channel: str = ""  # The kernel function in which the first of them sleeps.


class RanksWithError(Sample, frozen=True):
    """Ranks that raised the same exception."""

    ranks: str
    error: Error
    uncaught: bool  # If False, the ranks were still handling it.


class RanksWithCollectives(Sample, frozen=True):
    """Ranks whose latest operations in one process group are the same."""

    ranks: str
    group: str
    latest: tuple[str, ...]
    description: str = ""


class RanksInState(Sample, frozen=True):
    """Ranks that are in the same state at the same step."""

    ranks: str
    nodes: tuple[str, ...]
    state: str
    step: int | None


class NodeHardware(Sample, frozen=True):
    """One node's hardware at the time of an incident."""

    node: str
    faults: tuple[Fault, ...] = field(name="concerns", default=())
    gpus: tuple[Gpu, ...] = ()
    ranks: dict[str, str] = field(default_factory=dict)  # For each GPU's UUID, the ranks that use it.
    links: tuple[IbPort, ...] = ()
    collectors: tuple[CollectorState, ...] = ()  # Only those that have failed or are hung.


class Evidence(Sample, frozen=True, omit_defaults=False):
    """What `meshdog explain` and `meshdog stacks` show about a job's ranks and nodes."""

    states: tuple[RanksInState, ...] = ()
    stacks: tuple[RanksWithStack, ...] = ()
    exceptions: tuple[RanksWithError, ...] = ()
    collectives: tuple[RanksWithCollectives, ...] = ()
    hardware: tuple[NodeHardware, ...] = ()
    nccl: RasReport | None = None


def of_hardware(nodes: Mapping[str, Hardware], ranks: Iterable[RankReport], culprits: Iterable[int] = ()) -> Evidence:
    """Return the hardware of a few nodes: the culprits' nodes, then nodes with faults, then others for comparison."""
    culprit_ranks, blamed = frozenset(culprits), set()
    users: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        if rank.rank in culprit_ranks:
            blamed.add(rank.node)
        for uuid in rank.gpu.uuids if rank.gpu else ():
            users[rank.node][uuid].append(rank.rank)
    found = []
    for node in sorted(nodes, key=lambda node: (node not in blamed, not nodes[node].faults, node))[:_MAX_NODES]:
        hardware = nodes[node]
        failing = tuple(collector for collector in hardware.collectors if collector.is_failing)
        if hardware.faults or hardware.gpus or hardware.links or failing:
            numbers = {uuid: fmt.ranges(using) for uuid, using in users[node].items()}
            found.append(NodeHardware(node, hardware.faults, hardware.gpus, numbers, hardware.links, failing))
    return Evidence(hardware=tuple(found))


def rank_statuses(view: View) -> dict[int, RankStatus]:
    waiting = build_graph(view).waiting
    return {number: rank_status(rank, number in waiting) for number, rank in view.ranks.items()}


def _status_texts(view: View) -> dict[int, str]:
    """Return each rank's status in words."""
    return {number: describe_status(view.ranks[number], status) for number, status in rank_statuses(view).items()}


def describe_status(rank: RankReport, status: RankStatus) -> str:
    """Return the status in words, with its detail: how the rank ended, or which phase it is in."""
    if rank.abort is not None or rank.error is not None:
        return "aborted" if rank.abort is not None else "raised"
    if rank.exit is not None:
        return fmt.exit_text(rank.exit)
    if status is RankStatus.STOPPED and not rank.stopped:
        return "in a debugger"
    return f"in phase {rank.phase.name}" if status is RankStatus.PHASE and rank.phase else status.value


def ranks_by_state(view: View) -> tuple[RanksInState, ...]:
    """Return the sets of ranks that share a state and a step, the smallest set first."""
    states = _status_texts(view)
    return tuple(
        RanksInState(_rank_list(same), tuple(sorted({r.node for r in same})[:8]), states[same[0].rank], same[0].step)
        for same in _split(view.ranks.values(), lambda rank: (states[rank.rank], rank.step))
    )


def gather(view: View, culprits: Iterable[int] = ()) -> Evidence:
    """Return all the evidence in a view. The culprits' stacks, exceptions and nodes come first."""
    blamed = frozenset(culprits)
    ranks = list(view.ranks.values())
    states = _status_texts(view)
    by_stack = _split((rank for rank in ranks if rank.alive), lambda rank: (rank.stack, states[rank.rank]), blamed)
    stacks = [_shared_stack(members, states[members[0].rank]) for members in by_stack]
    errors = [
        RanksWithError(_rank_list(members), error, members[0].error is not None)
        for members in _split((rank for rank in ranks if _error(rank)), _error, blamed)
        if (error := _error(members[0]))
    ]
    return replace(
        of_hardware(view.hardware, ranks, blamed),
        states=ranks_by_state(view),
        stacks=(*stacks, *_worker_stacks(ranks, blamed)),
        exceptions=tuple(errors),
        collectives=_collectives(ranks),
    )


def _error(rank: RankReport) -> Error | None:
    """Return the exception that ended the rank, or else the one that it is handling."""
    return rank.error or rank.in_flight


def _rank_list(ranks: Iterable[RankReport]) -> str:
    return fmt.ranges(rank.rank for rank in ranks)


def _split(
    ranks: Iterable[RankReport], key: Callable[[RankReport], Hashable], culprits: frozenset[int] = frozenset()
) -> list[list[RankReport]]:
    """Split the ranks into sets with equal keys: first the sets with a culprit, then the smallest.

    If there are too many sets, keep the first ones and the last, which shows what most ranks do.
    """
    sets = group_by(ranks, key)
    ordered = sorted(sets.values(), key=lambda members: (culprits.isdisjoint(r.rank for r in members), len(members)))
    return ordered if len(ordered) <= _MAX_SETS else [*ordered[: _MAX_SETS - 1], ordered[-1]]


def _shared_stack(ranks: list[RankReport], state: str) -> RanksWithStack:
    first, pids = ranks[0], tuple(rank.pid for rank in ranks[:_MAX_PIDS])
    wait_channel = first.process.wait_channel if first.process else ""
    return RanksWithStack(_rank_list(ranks), len(ranks), state, first.stack, pids, wait_channel=wait_channel)


def _worker_stacks(ranks: list[RankReport], culprits: frozenset[int]) -> list[RanksWithStack]:
    """Return the stacks of the ranks' child processes, with identical ones merged."""
    sets: dict[tuple[Stack, str, str], list[tuple[int, int]]] = defaultdict(list)  # Each worker's rank and pid.
    for rank in ranks:
        for worker in rank.workers:
            sets[worker.stack, worker.state, worker.wait_channel].append((rank.rank, worker.pid))
    ordered = sorted(sets, key=lambda key: (culprits.isdisjoint(rank for rank, _ in sets[key]), len(sets[key])))
    found = []
    for stack, state, channel in ordered[:_MAX_SETS]:
        numbers, pids = zip(*sets[stack, state, channel], strict=True)
        owners, shown = fmt.ranges(numbers), pids[:_MAX_PIDS]
        found.append(RanksWithStack(owners, len(pids), state, stack, shown, worker=True, wait_channel=channel))
    return found


def _collectives(ranks: list[RankReport]) -> tuple[RanksWithCollectives, ...]:
    """Return the sets of ranks whose latest operations in a process group are the same, the smallest set first."""
    sets: dict[tuple[str, tuple[str, ...], str], list[RankReport]] = defaultdict(list)
    for rank in ranks:
        for group in (rank.snapshot.groups or ()) if rank.snapshot else ():
            if latest := _latest_operations(group):
                sets[group.name, latest, group.description].append(rank)
    ordered = sorted(sets.items(), key=lambda item: len(item[1]))[:_MAX_SETS]
    return tuple(RanksWithCollectives(_rank_list(members), *state) for state, members in ordered)


def _latest_operations(group: Group) -> tuple[str, ...]:
    """Describe one rank's last three collectives in a process group, and its pending sends and receives."""
    latest = [f"{op.operation} #{op.seq}{' pending' if op.pending else ''}" for op in group.collectives[-3:]]
    if not latest and group.issued:
        latest.append(f"{group.issued} issued")
    return (*latest, *(f"{fmt.transfer(transfer)} pending" for transfer in group.transfers if transfer.confirmed))
