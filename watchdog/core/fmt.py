"""Formats ranks, times, stacks and users' own text for people to read."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from watchdog.core.samples import Error, Exit, LastSave, RankReport, Stack, Transfer
from watchdog.core.states import Outcome
from watchdog.core.verdicts import Finding

# Linux's signals 1 to 31. `signal.Signals` lacks SIGSTKFLT before Python 3.11.
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU"
    " URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
_LAST_ERROR = re.compile(r"(?:NCCL )?Last [Ee]rror:\s*(\S[^\n]*)")
_TRACEBACK = re.compile(r"(Original )?Traceback \(most recent call last\)")
_QUOTED_FRAME = re.compile(r'^  File "([^"\n]+)", line (\d+), in (\S+)', re.M)
NO_GOOD_SAVE = "no save of this attempt is known to be good"
_OUTCOMES: dict[str, str] = {
    Outcome.KILLED: "ended in a kill",
    Outcome.OBSERVED: "led to a verdict",
    Outcome.JOB_ENDED: "lasted until the job ended",
    Outcome.PAUSED: "closed by a pause",
    Outcome.DAEMON_STOPPED: "closed when the daemon stopped",
}
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib/python", "<frozen")


def printable(text: str, limit: int = 10_000) -> str:
    """Return the text on one line, with control characters escaped, so that it cannot control a terminal or log."""
    if not (line := text[:limit]).isprintable():
        line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    return line + "..." if len(text) > limit else line


def spans(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Return each run of consecutive numbers as (first, last): 0, 1, 2, 7 gives ((0, 2), (7, 7))."""
    found: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return tuple(found)


def ranges(numbers: Iterable[int], limit: int = 1_000_000) -> str:
    """Return the numbers in the form "0-2,7". Show at most `limit` ranges, then "..."."""
    parts = [str(low) if low == high else f"{low}-{high}" for low, high in spans(numbers)]
    return ",".join([*parts[:limit], "..."] if len(parts) > limit else parts)


def spans_in(text: str) -> Iterator[range]:
    """Parse a text such as "0-2,7", and yield a range for each run."""
    for part in filter(None, text.split(",")):
        low, _, high = part.partition("-")
        yield range(int(low), int(high or low) + 1)


def numbers_in(text: str) -> list[int]:
    """Parse a text such as "0-2,7", and return all its numbers."""
    return [number for span in spans_in(text) for number in span]


def ranks(numbers: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2,7"."""
    distinct = set(numbers)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {ranges(distinct, limit=8)}"


def count(number: int, noun: str, plural: str = "") -> str:
    """Return "1 node" or "2,048 nodes". Give `plural` if adding an s to the noun would be wrong."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def names(names: Sequence[str], limit: int) -> str:
    """Return the first `limit` names, as in "a, b and 3 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def duration(seconds: float) -> str:
    """Return "1.5s", "2m05s" or "1h30m", or "off" for infinity."""
    if math.isinf(seconds):
        return "off"
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"


def address_text(address: tuple[str, int]) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def who(rank: RankReport) -> str:
    """Return "rank 3 (node1, pid 4242)"."""
    return f"rank {rank.rank} ({rank.node}, pid {rank.pid})"


def at_step(rank: RankReport) -> str:
    """Return how far the rank has got, as in "at step 12" or "before its first beat"."""
    if not rank.beats:
        return "before its first beat"
    return f"after {rank.beats} beats" if rank.step is None else step(rank.step, rank.step_is_counted)


def step(number: int, is_counted: bool = False) -> str:
    """Return "at step 29" for a script's own step number, or "after 30 steps (counted since launch)" for meshdog's.

    meshdog counts from 0 in each process, so after a resume its number is far from the script's.
    """
    return f"after {count(number + 1, 'step')} (counted since launch)" if is_counted else f"at step {number}"


def outcome(name: str, ended_by: str = "") -> str:
    """Return how a warning was closed, as in "ended in a kill: 3833b457cc". `name` is an `Outcome`'s value."""
    text = _OUTCOMES.get(name, name)
    return f"{text}: {ended_by}" if ended_by else text


def saved(step: int | None) -> str:
    return "saved" if step is None else f"saved at step {step}"


def last_save(save: LastSave) -> str:
    """Return "31 steps since the last save, at step 120, 4m10s ago"."""
    step = "" if save.step is None else f" at step {save.step},"
    later = f"; {count(save.bad_saves_since, 'later save')} may hold bad weights" if save.bad_saves_since else ""
    return f"{steps_since(save)},{step} {duration(save.age_s)} ago{later}"


def steps_since(save: LastSave) -> str:
    return f"{count(save.steps_since, 'step')} since the last {'good ' if save.bad_saves_since else ''}save"


def bad_save(kind: str, last_good: LastSave | None) -> str:
    """Return why a save that has just been made does not count, and which one does."""
    if last_good is None:
        instead = NO_GOOD_SAVE
    elif last_good.step is None:
        instead = f"the last good save was made {duration(last_good.age_s)} ago"
    else:
        instead = f"the last good save is at step {last_good.step}"
    return f"that save may hold bad weights, because of the {kind} warning; {instead}"


def notes(finding: Finding) -> tuple[str, ...]:
    """Return a finding's notes, followed by one on the last save, unless the job has just stopped with that save."""
    if finding.last_save is None or finding.is_stop:
        return finding.notes
    return (*finding.notes, last_save(finding.last_save))


def fault_and_next(fault_of: str, next_step: str) -> str:
    """Return the line that says whose fault an incident is, and what happens next if that is known."""
    return f"Fault of: {fault_of}." + (f" Next: {next_step}." if next_step else "")


def is_library(file: str) -> bool:
    """Return whether the file belongs to Python or an installed package, and so is not the user's own code."""
    return any(folder in file for folder in _LIBRARY_FOLDERS)


def stack(stack: Stack, frames: int = 3) -> str:
    """Return a stack on one line: the innermost frame, then the innermost frames of the user's own code."""
    own = [frame for frame in stack[1:] if not is_library(frame[0])]
    chosen = [*stack[:1], *(own or stack[1:])][:frames]
    return "  <-  ".join(f"{file.rpartition('/')[2]}:{line} in {function}" for file, line, function in chosen)


def transfer(transfer: Transfer) -> str:
    return f"send to rank {transfer.peer}" if transfer.operation == "send" else f"recv from rank {transfer.peer}"


def exception(error: Error) -> str:
    """Return an exception on one line. NCCL puts its reason after a long preamble, so that part is always kept."""
    text = f"{error.type}: {error.message}" if error.message else error.type
    if (reason := _LAST_ERROR.search(text)) is None:
        return _without_traceback(text) or printable(text, 240)
    opening = text[: reason.start()].strip().partition("\n")[0]
    return f"{printable(opening, 120)} Last error: {printable(reason[1], 300)}"


def _without_traceback(text: str) -> str:
    """Shorten a message that quotes another process's traceback, as a DataLoader's does, or else return ""."""
    if not (start := _TRACEBACK.search(text)) or not (frames := list(_QUOTED_FRAME.finditer(text, start.end()))):
        return ""
    reason = next((line for line in text[frames[-1].end() :].splitlines()[1:] if line[:1].strip()), "")
    file, line, function = next((frame for frame in reversed(frames) if not is_library(frame[1])), frames[-1]).groups()
    place = printable(f"{file.rpartition('/')[2]}:{line} in {function}", 120)
    return reason and f"{printable(text[: start.start()].strip(), 120)} {printable(reason, 240)} (at {place})"


def exit_text(exit: Exit) -> str:
    """Return how a process ended, as in "exited with status 1" or "was killed by SIGKILL"."""
    if exit.status is None:
        return "exited" if exit.orderly else "vanished (a signal, or an exit in native code)"
    if exit.status >= 0:
        return f"exited with status {exit.status}"
    names = _SIGNALS.split()
    name = f"SIG{names[-exit.status - 1]}" if -exit.status <= len(names) else f"signal {-exit.status}"
    return f"was killed by {name}" + (" for being out of memory" if exit.out_of_memory else "")
