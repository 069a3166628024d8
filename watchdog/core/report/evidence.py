"""Builds an incident's evidence from a roll call. Identical ranks are merged, and the unusual ones come first."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from msgspec import field
from msgspec.structs import replace

from watchdog.core import fmt, stack_reading
from watchdog.core.grouping import group_by
from watchdog.core.hardware import CollectorState, Fault, Gpu, Hardware, IbPort, RasReport
from watchdog.core.samples import Error, Group, RankReport, Sample, Stack, Thread, ThreadError
from watchdog.core.states import RankStatus, rank_status
from watchdog.core.view import View
from watchdog.core.wait_graph import build_graph

_MAX_SETS = 64
_MAX_PIDS = 16
_MAX_NODES = 8
_MAX_THREAD_SETS = 32
_MAX_COMMANDS = 8


class RanksWithStack(Sample, frozen=True):
    """Ranks that have the same stack and state. As in the other `Ranks...` classes, `ranks` is text like "0-2,7"."""

    ranks: str
    count: int  # How many processes have this stack.
    state: str
    stack: Stack
    pids: tuple[int, ...]
    worker: bool = False  # Whether this is the stack of the ranks' child processes, such as data loader workers.
    wait_channel: str = ""  # The kernel function in which the first of them sleeps.
    name: str = ""  # What the child processes are, such as "DataLoader worker".
    waits_for: str = ""  # Such as "its DataLoader". It is "work" for idle child processes.


class RanksWithThread(Sample, frozen=True):
    """Ranks that have another thread, besides the training thread, with the same stack."""

    ranks: str
    count: int  # How many threads have this stack.
    name: str  # That of the first of them, or empty if it is not known.
    stack: Stack
    child: str = ""  # The name of the ranks' child process that has the thread, if the ranks do not themselves.


class RanksWithCommand(Sample, frozen=True):
    """Ranks that were started with the same command line."""

    ranks: str
    command: str


class RanksWithError(Sample, frozen=True):
    """Ranks that raised the same exception."""

    ranks: str
    error: Error
    uncaught: bool  # If False, the ranks were still handling it.
    thread: str = ""  # The name of the thread that it ended, if it ended only that, or that stored it in a Future.
    in_future: bool = False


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
    step_is_counted: bool = False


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
    threads: tuple[RanksWithThread, ...] = ()
    commands: tuple[RanksWithCommand, ...] = ()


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


def _status_texts(view: View, statuses: Mapping[int, RankStatus]) -> dict[int, str]:
    """Return each rank's status in words."""
    return {number: describe_status(view.ranks[number], status) for number, status in statuses.items()}


def describe_status(rank: RankReport, status: RankStatus) -> str:
    """Return the status in words, with its detail: how the rank ended, or which phase it is in."""
    if rank.abort is not None or rank.error is not None:
        return "aborted" if rank.abort is not None else "raised"
    if rank.exit is not None:
        return fmt.exit_text(rank.exit)
    if status is RankStatus.STOPPED and not rank.stopped:
        return "in a debugger"
    return f"in phase {rank.phase.name}" if status is RankStatus.PHASE and rank.phase else status.value


def ranks_by_state(view: View, statuses: Mapping[int, RankStatus]) -> tuple[RanksInState, ...]:
    """Return the sets of ranks that share a state and a step, the smallest set first."""
    states = _status_texts(view, statuses)

    def shared(rank: RankReport) -> tuple[str, int | None, bool]:
        return states[rank.rank], rank.step, rank.step_is_counted

    return tuple(
        RanksInState(_rank_list(same), tuple(sorted({r.node for r in same})[:8]), *shared(same[0]))
        for same in _split(view.ranks.values(), shared)
    )


def gather(view: View, culprits: Iterable[int] = ()) -> Evidence:
    """Return all the evidence in a view. The culprits' stacks, exceptions and nodes come first."""
    blamed = frozenset(culprits)
    ranks = list(view.ranks.values())
    states = _status_texts(view, statuses := rank_statuses(view))
    by_stack = _split((rank for rank in ranks if rank.alive), lambda rank: (rank.stack, states[rank.rank]), blamed)
    stacks = [_shared_stack(members, states[members[0].rank]) for members in by_stack]
    errors = [
        RanksWithError(_rank_list(members), error, members[0].error is not None)
        for members in _split((rank for rank in ranks if _error(rank)), _error, blamed)
        if (error := _error(members[0]))
    ]
    by_command = _split((rank for rank in ranks if rank.command_line), lambda r: r.command_line, blamed, _MAX_COMMANDS)
    return replace(
        of_hardware(view.hardware, ranks, blamed),
        states=ranks_by_state(view, statuses),
        stacks=(*stacks, *_worker_stacks(ranks, blamed)),
        exceptions=(*errors, *_thread_errors(ranks, blamed)),
        collectives=_collectives(ranks),
        threads=_threads(ranks, blamed),
        commands=tuple(RanksWithCommand(_rank_list(members), members[0].command_line) for members in by_command),
    )


def _error(rank: RankReport) -> Error | None:
    """Return the exception that ended the rank, or else the one that it is handling."""
    return rank.error or rank.in_flight


def _rank_list(ranks: Iterable[RankReport]) -> str:
    return fmt.ranges(rank.rank for rank in ranks)


def _split(
    ranks: Iterable[RankReport],
    key: Callable[[RankReport], Hashable],
    culprits: frozenset[int] = frozenset(),
    limit: int = _MAX_SETS,
) -> list[list[RankReport]]:
    """Split the ranks into sets with equal keys: first the sets with a culprit, then the smallest.

    If there are too many sets, keep the first ones and the last, which shows what most ranks do.
    """
    sets = group_by(ranks, key)
    ordered = sorted(sets.values(), key=lambda members: (culprits.isdisjoint(r.rank for r in members), len(members)))
    return ordered if len(ordered) <= limit else [*ordered[: limit - 1], ordered[-1]]


def _shared_stack(ranks: list[RankReport], state: str) -> RanksWithStack:
    first, pids = ranks[0], tuple(rank.pid for rank in ranks[:_MAX_PIDS])
    wait_channel = first.process.wait_channel if first.process else ""
    shared = RanksWithStack(_rank_list(ranks), len(ranks), state, first.stack, pids, wait_channel=wait_channel)
    return replace(shared, waits_for=stack_reading.waits_for(first.stack))


def _worker_stacks(ranks: list[RankReport], culprits: frozenset[int]) -> list[RanksWithStack]:
    """Return the stacks of the ranks' child processes, with identical ones merged, and idle ones last."""
    children = ((rank.rank, child) for rank in ranks for child in rank.workers)
    same = group_by(children, lambda pair: (pair[1].stack, pair[1].command, pair[1].program))
    sets: dict[tuple[Stack, str, str, str], list[tuple[int, int]]] = defaultdict(list)  # Each child's rank and pid.
    for pairs in same.values():  # A large job has a great many children, so each stack is read only once.
        stack, name = stack_reading.own_part(pairs[0][1].stack), stack_reading.child_name(pairs[0][1])
        for (state, channel), alike in group_by(pairs, lambda pair: (pair[1].state, pair[1].wait_channel)).items():
            sets[stack, name, state, channel] += [(number, child.pid) for number, child in alike]

    def order(key: tuple[Stack, str, str, str]) -> tuple[bool, bool, int]:
        is_idle = stack_reading.waits_for(key[0]) == stack_reading.WORK and key[2] == "sleeping"
        return is_idle, culprits.isdisjoint(number for number, _ in sets[key]), len(sets[key])

    found = []
    for stack, name, state, channel in sorted(sets, key=order)[:_MAX_SETS]:
        numbers, pids = zip(*sets[stack, name, state, channel], strict=True)
        shared = RanksWithStack(fmt.ranges(numbers), len(pids), state, stack, pids[:_MAX_PIDS], True, channel)
        found.append(replace(shared, name=name, waits_for=stack_reading.waits_for(stack)))
    return found


def _threads(ranks: list[RankReport], culprits: frozenset[int]) -> tuple[RanksWithThread, ...]:
    """Return the stacks of the ranks' other threads, with identical ones merged, and libraries' helpers last."""
    sets: dict[tuple[Stack, str], list[tuple[int, Thread]]] = defaultdict(list)
    for rank in ranks:
        owners = [(stack_reading.child_name(child), child.threads) for child in rank.workers if child.threads]
        for child_name, threads in [("", rank.threads), *owners]:
            for thread in threads:
                sets[thread.stack, child_name].append((rank.rank, thread))

    def order(key: tuple[Stack, str]) -> tuple[bool, bool, int]:
        numbers = [number for number, _ in sets[key]]
        return not stack_reading.is_the_jobs_own(key[0]), culprits.isdisjoint(numbers), len(numbers)

    found = []
    for stack, child_name in sorted(sets, key=order)[:_MAX_THREAD_SETS]:
        numbers, threads = zip(*sets[stack, child_name], strict=True)
        name, count = next((t.name for t in threads if t.name), ""), sum(thread.count for thread in threads)
        found.append(RanksWithThread(fmt.ranges(numbers), count, name, stack, child_name))
    return tuple(found)


def _thread_errors(ranks: list[RankReport], culprits: frozenset[int]) -> Iterator[RanksWithError]:
    """Yield other threads' exceptions. Those of one type and place are merged, with the first one's message."""
    blamed_first = sorted(ranks, key=lambda rank: rank.rank not in culprits)
    errors = ((rank.rank, other) for rank in blamed_first for other in (*_dead_trainer(rank), *rank.other_errors))
    sets = group_by(errors, lambda pair: (pair[1].error.type, pair[1].error.stack)).values()
    for same in sorted(sets, key=lambda same: (same[0][0] not in culprits, len(same)))[:_MAX_THREAD_SETS]:
        numbers, first = fmt.ranges(number for number, _ in same), same[0][1]
        error = replace(first.error, stack=stack_reading.own_part(first.error.stack))
        yield RanksWithError(numbers, error, not first.in_future, first.thread or "unnamed", first.in_future)


def _dead_trainer(rank: RankReport) -> tuple[ThreadError, ...]:
    """Return the exception that ended the training thread, if one did. An earlier release gives no thread's name."""
    if (error := rank.thread_error) is None:
        return ()
    name = next((other.thread for other in rank.thread_errors if other not in rank.other_errors), "training")
    return (ThreadError(name, error),)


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
