"""What is kept of a roll call for people to read: alike ranks are merged, and the odd ones come first."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from msgspec import field
from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.hardware import CollectorState, Fault, Gpu, Hardware, IbPort, RasReport
from watchdog.core.samples import Error, Group, ProcessState, RankReport, Sample, Stack
from watchdog.core.states import RankStatus, rank_status
from watchdog.core.view import View
from watchdog.core.wait_graph import build_graph

_MAX_SETS = 64
_MAX_PIDS = 16
_MAX_NODES = 8


class AlikeStacks(Sample, frozen=True):
    ranks: str
    count: int
    state: str
    stack: Stack
    pids: tuple[int, ...]
    worker: bool = False
    wait_channel: str = ""


class AlikeErrors(Sample, frozen=True):
    ranks: str
    error: Error
    uncaught: bool


class AlikeCollectives(Sample, frozen=True):
    ranks: str
    group: str
    latest: tuple[str, ...]
    description: str = ""


class AlikeStates(Sample, frozen=True):
    ranks: str
    nodes: tuple[str, ...]
    state: str
    step: int | None


class NodeHardware(Sample, frozen=True):
    node: str
    faults: tuple[Fault, ...] = field(name="concerns", default=())
    gpus: tuple[Gpu, ...] = ()
    ranks: dict[str, str] = field(default_factory=dict)  # That use each GPU, by its UUID.
    links: tuple[IbPort, ...] = ()
    collectors: tuple[CollectorState, ...] = ()  # Those that failed or hang.


class Evidence(Sample, frozen=True, omit_defaults=False):
    states: tuple[AlikeStates, ...] = ()
    stacks: tuple[AlikeStacks, ...] = ()
    exceptions: tuple[AlikeErrors, ...] = ()
    collectives: tuple[AlikeCollectives, ...] = ()
    hardware: tuple[NodeHardware, ...] = ()
    nccl: RasReport | None = None


def of_hardware(nodes: Mapping[str, Hardware], ranks: Iterable[RankReport], first: Iterable[int] = ()) -> Evidence:
    """Of the culprits' nodes, then of those with concerns, then of some others for comparison."""
    culprits, blamed = frozenset(first), set()
    users: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        blamed |= {rank.node} if rank.rank in culprits else set()
        for uuid in rank.gpu.uuids if rank.gpu else ():
            users[rank.node][uuid].append(rank.rank)
    found = []
    for node in sorted(nodes, key=lambda node: (node not in blamed, not nodes[node].faults, node))[:_MAX_NODES]:
        its = nodes[node]
        failing = tuple(each for each in its.collectors if each.is_failing)
        if its.faults or its.gpus or its.links or failing:
            numbers = {uuid: fmt.ranges(each) for uuid, each in users[node].items()}
            found.append(NodeHardware(node, its.faults, its.gpus, numbers, its.links, failing))
    return Evidence(hardware=tuple(found))


def rank_statuses(view: View) -> dict[int, RankStatus]:
    waiting = build_graph(view).waiting
    return {number: rank_status(rank, number in waiting) for number, rank in view.ranks.items()}


def rank_states(view: View) -> dict[int, str]:
    """Return each rank's status in words."""
    return {number: describe_status(view.ranks[number], status) for number, status in rank_statuses(view).items()}


def describe_status(rank: RankReport, status: RankStatus) -> str:
    """Return the status in words, with its detail: how the rank ended, or which phase it is in."""
    if rank.abort is not None or rank.error is not None:
        return "aborted" if rank.abort is not None else "raised"
    if rank.exit is not None:
        return fmt.ending(rank.exit)
    if status is RankStatus.STOPPED and not rank.stopped:
        return "in a debugger"
    return f"in phase {rank.phase.name}" if status is RankStatus.PHASE and rank.phase else status.value


def alike_states(view: View) -> tuple[AlikeStates, ...]:
    states = rank_states(view)
    return tuple(
        AlikeStates(_numbers(ranks), tuple(sorted({r.node for r in ranks})[:8]), states[ranks[0].rank], ranks[0].step)
        for ranks in _alike(view.ranks.values(), lambda rank: (states[rank.rank], rank.step))
    )


def gather(view: View, culprits: Iterable[int] = ()) -> Evidence:
    first = frozenset(culprits)
    ranks = list(view.ranks.values())
    states = rank_states(view)
    stacks = [
        AlikeStacks(
            _numbers(alike),
            len(alike),
            states[alike[0].rank],
            alike[0].stack,
            tuple(rank.pid for rank in alike[:_MAX_PIDS]),
            wait_channel=alike[0].process.wait_channel if alike[0].process else "",
        )
        for alike in _alike((r for r in ranks if r.alive), lambda r: (r.stack, states[r.rank]), first)
    ]
    errors = [
        AlikeErrors(_numbers(alike), error, alike[0].error is not None)
        for alike in _alike((rank for rank in ranks if _error(rank)), _error, first)
        if (error := _error(alike[0]))
    ]
    return replace(
        of_hardware(view.hardware, ranks, first),
        states=alike_states(view),
        stacks=(*stacks, *_worker_stacks(ranks, first)),
        exceptions=tuple(errors),
        collectives=_collectives(ranks),
    )


def _error(rank: RankReport) -> Error | None:
    return rank.error or rank.in_flight


def _numbers(ranks: Iterable[RankReport]) -> str:
    return fmt.ranges(rank.rank for rank in ranks)


def _alike(
    ranks: Iterable[RankReport], trait: Callable[[RankReport], Hashable], first: frozenset[int] = frozenset()
) -> list[list[RankReport]]:
    sets: dict[Hashable, list[RankReport]] = defaultdict(list)
    for rank in ranks:
        sets[trait(rank)].append(rank)
    ordered = sorted(sets.values(), key=lambda each: (first.isdisjoint(r.rank for r in each), len(each)))
    return ordered if len(ordered) <= _MAX_SETS else [*ordered[: _MAX_SETS - 1], ordered[-1]]


def _worker_stacks(ranks: list[RankReport], first: frozenset[int]) -> list[AlikeStacks]:
    sets: dict[Hashable, list[tuple[int, ProcessState]]] = defaultdict(list)
    for rank in ranks:
        for worker in rank.workers:
            sets[worker.stack, worker.state, worker.wait_channel].append((rank.rank, worker))
    ordered = sorted(sets.values(), key=lambda each: (first.isdisjoint(rank for rank, _ in each), len(each)))
    return [
        AlikeStacks(
            fmt.ranges(rank for rank, _ in alike),
            len(alike),
            alike[0][1].state,
            alike[0][1].stack,
            tuple(worker.pid for _, worker in alike[:_MAX_PIDS]),
            worker=True,
            wait_channel=alike[0][1].wait_channel,
        )
        for alike in ordered[:_MAX_SETS]
    ]


def _collectives(ranks: list[RankReport]) -> tuple[AlikeCollectives, ...]:
    sets: dict[tuple[str, tuple[str, ...], str], list[RankReport]] = defaultdict(list)
    for rank in ranks:
        for group in (rank.snapshot.groups or ()) if rank.snapshot else ():
            if latest := _latest(group):
                sets[group.name, latest, group.description].append(rank)
    ordered = sorted(sets.items(), key=lambda item: len(item[1]))[:_MAX_SETS]
    return tuple(AlikeCollectives(_numbers(alike), *state) for state, alike in ordered)


def _latest(group: Group) -> tuple[str, ...]:
    latest = [f"{c.operation} #{c.seq}{' pending' * c.pending}" for c in group.collectives[-3:]]
    if not latest and group.issued:
        latest.append(f"{group.issued} issued")
    return (*latest, *(f"{fmt.transfer(each)} pending" for each in group.transfers if each.confirmed))
