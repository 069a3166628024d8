"""The notes that say what one rank is doing: where it is, its exceptions, its other threads and its children."""

from collections import Counter

from watchdog.core import fmt, stack_reading
from watchdog.core.grouping import group_by
from watchdog.core.samples import Error, RankReport, Stack, Thread, ThreadError
from watchdog.core.stack_reading import CHECKPOINT_WRITER, LOADER, LOADER_WORKER, WORK, child_name, own_part, waits_for

_MAX_THREADS, _MAX_CHILDREN, _MAX_ERRORS, _MAX_NAMES = 2, 3, 2, 4


def describe_rank(rank: RankReport, working: bool = False) -> list[str]:
    """Return notes on what the rank is doing and where, on any exception in it, and on its threads and children."""
    doing, stack = _doing(rank, working)
    where = f"rank {rank.rank} {doing}" + (f" in {fmt.stack(stack)}" if stack else "")
    return [where, *unfinished_exception(rank), *other_threads(rank), *_children(rank)]


def _doing(rank: RankReport, working: bool) -> tuple[str, Stack]:
    """Return what the training thread is doing, and the part of its stack that shows where."""
    stack, awaited = rank.stack, waits_for(rank.stack)
    is_outside = rank.has_waited_outside and rank.outside_age_s < rank.quiet_s / 2 and not working
    doing = "waits for a reply or for I/O" if is_outside else "is working" if working else "is idle"
    if rank.stopped:
        return "is stopped", stack
    if not rank.responsive:
        native = f"is {'working' if working else 'idle'} in native code that holds the GIL"
        return (f"{native}; its main thread is" if rank.threads and stack else native), stack
    if awaited == LOADER and stack_reading.loads_by_itself(stack):
        return f"is waiting for {LOADER}, which {doing}", stack
    if awaited and awaited != WORK:
        how = " (which waits for a reply or for I/O)" if is_outside else ""
        return f"is waiting for {awaited}{how}", stack_reading.from_own_code(stack)
    return doing, stack


def _raised(error: Error) -> str:
    where = fmt.stack(own_part(error.stack), frames=2 if error.stack and fmt.is_library(error.stack[0][0]) else 1)
    return fmt.exception(error) + (f", raised in {where}" if where else "")


def unfinished_exception(rank: RankReport) -> list[str]:
    """Return notes on exceptions that ended the rank's threads, and on one that the rank is still handling."""
    lines = []
    if rank.thread_error is not None:
        lines.append(f"the training thread of rank {rank.rank} died of {_raised(rank.thread_error)}")
    elif rank.in_flight is not None:
        lines.append(f"rank {rank.rank} is still handling {_raised(rank.in_flight)}")
    return lines + thread_errors(rank)


def thread_errors(rank: RankReport) -> list[str]:
    """Return a note on each of the latest exceptions of the rank's other threads."""
    lines = []
    for other in [other for other in rank.other_errors if _may_matter(rank, other)][:_MAX_ERRORS]:
        when = f" {fmt.count(rank.beats - other.beats, 'step')} earlier" if rank.beats > other.beats else ""
        if other.in_future:
            lines.append(f"a background task of rank {rank.rank} failed{when} with {_raised(other.error)}")
        else:
            lines.append(f'thread "{other.thread}" of rank {rank.rank} died{when} of {_raised(other.error)}')
    return lines


def _may_matter(rank: RankReport, other: ThreadError) -> bool:
    """The program may have handled a Future's exception, so it counts only if it is new or a thread is awaited."""
    is_recent = rank.beats - other.beats <= 1
    may_be_awaited = waits_for(rank.stack) != "" or stack_reading.writes_a_checkpoint(other.error.stack)
    return not other.in_future or is_recent or may_be_awaited


def rest_of_group(error: Error) -> list[str]:
    """Return a note on each of the first few exceptions that were in a group with this one."""
    others = (Error(other.type, other.message, other.stack) for other in error.others[:_MAX_ERRORS])
    return [f"also in that group: {_raised(other)}" for other in others]


def other_threads(rank: RankReport) -> list[str]:
    """Return a note on each of a few threads. A library's own threads count only if the rank may be held by one."""
    may_be_any = not (rank.responsive or rank.stopped) or waits_for(rank.stack) not in ("", LOADER)
    threads = [thread for thread in rank.threads if may_be_any or stack_reading.is_the_jobs_own(thread.stack)]
    if any(child_name(child) == CHECKPOINT_WRITER for child in rank.workers):  # Its thread only waits for that child.
        threads = [thread for thread in threads if not stack_reading.writes_a_checkpoint(thread.stack)]
    return [_thread(f"rank {rank.rank}", thread) for thread in threads[:_MAX_THREADS]]


def _thread(owner: str, thread: Thread) -> str:
    who = f'thread "{thread.name}"' if thread.name else "another thread"
    more = f" (and {thread.count - 1} more)" if thread.count > 1 else ""
    doing, stack = "", thread.stack
    if stack_reading.writes_a_checkpoint(stack):
        is_waiting = stack_reading.is_in_a_collective(stack)
        doing = " waiting for the other ranks' checkpoint writers" if is_waiting else " writing a checkpoint"
    elif stack_reading.pins_memory(stack):
        doing = f" pinning memory for {LOADER}"
    elif (awaited := waits_for(stack)) and not (awaited == LOADER and stack_reading.loads_by_itself(stack)):
        doing, stack = f" waiting for {awaited}", stack_reading.from_own_code(stack)
    return f"{who}{more} of {owner} is{doing} in {_place(stack)}"


def _place(stack: Stack) -> str:
    """Return a stack on one line, with no library's frames if it is in the user's own code."""
    is_own = bool(stack) and not fmt.is_library(stack[0][0])
    return fmt.stack(tuple(frame for frame in stack if not (is_own and fmt.is_library(frame[0]))))


def _children(rank: RankReport) -> list[str]:
    """Return a note that names the rank's child processes, then one for each of a few that are not idle helpers."""
    if not rank.workers:
        return []
    counts = Counter(map(child_name, rank.workers)).most_common()
    names = fmt.names([_counted(name, count) for name, count in counts], _MAX_NAMES)
    busy = [child for child in rank.workers if child.state != "sleeping" or waits_for(child.stack) != WORK]
    if not busy:
        return [f"its child processes: {names}; none has work to do"]
    sets = group_by(busy, lambda child: (child_name(child), child.state, own_part(child.stack) or child.wait_channel))
    wants_loader = waits_for(rank.stack) == LOADER
    # If the workers' stacks are not known, the idle ones cannot be told apart, but they all wait in the same place.
    ordered = sorted(
        sets.values(),
        key=lambda same: (wants_loader and child_name(same[0]) != LOADER_WORKER, not same[0].stack, len(same)),
    )
    lines = [f"its child processes: {names}"]
    for child, *same in ordered[:_MAX_CHILDREN]:
        place = _place(own_part(child.stack)) or child.wait_channel
        if (awaited := waits_for(child.stack)) and child.state == "sleeping":
            place = f"{_place(stack_reading.from_own_code(child.stack))}, waiting for {awaited}"
        more = f" (and {len(same)} more)" if same else ""
        lines.append(f"  {child_name(child)}, pid {child.pid} {child.state}{f' in {place}' if place else ''}{more}")
        lines += [f"    {_thread('that process', thread)}" for thread in child.threads[:1]]
    if wants_loader and child_name(first := ordered[0][0]) == LOADER_WORKER and not first.stack:
        lines.append("  to see a worker's line, call watchdog.init() before the DataLoader starts, or install py-spy")
    return lines


def _counted(name: str, count: int) -> str:
    if name in (LOADER_WORKER, CHECKPOINT_WRITER):
        return fmt.count(count, name)
    return name if count == 1 else f"{name} ({count})"
