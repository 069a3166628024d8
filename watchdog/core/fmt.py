"""How ranks, times, stacks and users' own text are written for people."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from watchdog.core.samples import Error, Exit, RankReport, Stack, Transfer

_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU"
    " URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
_LAST_ERROR = re.compile(r"(?:NCCL )?Last [Ee]rror:\s*(\S[^\n]*)")
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib/python", "<frozen")


def printable(text: str, limit: int = 10_000) -> str:
    """One line with no control characters, so that a user's text cannot steer a terminal or a log."""
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:limit])
    return line + "..." if len(text) > limit else line


def spans(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    found: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return tuple(found)


def ranges(numbers: Iterable[int], limit: int = 1_000_000) -> str:
    parts = [str(low) if low == high else f"{low}-{high}" for low, high in spans(numbers)]
    return ",".join(parts[:limit] + ["..."] * (len(parts) > limit))


def spans_in(text: str) -> Iterator[range]:
    """Of what `ranges` has written."""
    for part in filter(None, text.split(",")):
        low, _, high = part.partition("-")
        yield range(int(low), int(high or low) + 1)


def numbers_in(text: str) -> list[int]:
    return [number for span in spans_in(text) for number in span]


def ranks(numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    return f"rank{'s' * (len(distinct) != 1)} {ranges(distinct, limit=8)}"


def some(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit} more" * (len(names) > limit)


def duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "off"
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def address_text(address: tuple[str, int]) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def who(rank: RankReport) -> str:
    return f"rank {rank.rank} ({rank.node}, pid {rank.pid})"


def at_step(rank: RankReport) -> str:
    if not rank.beats:
        return "before its first beat"
    return f"after {rank.beats} beats" if rank.step is None else f"at step {rank.step}"


def place(stack: Stack, frames: int = 3) -> str:
    """The innermost frame, then the innermost ones of the user's own code."""
    own = [frame for frame in stack[1:] if not any(folder in frame[0] for folder in _LIBRARY_FOLDERS)]
    chosen = [*stack[:1], *(own or stack[1:])][:frames]
    return "  <-  ".join(f"{file.rpartition('/')[2]}:{line} in {function}" for file, line, function in chosen)


def transfer(transfer: Transfer) -> str:
    return f"send to rank {transfer.peer}" if transfer.operation == "send" else f"recv from rank {transfer.peer}"


def exception(error: Error) -> str:
    """One line. NCCL's reason comes last, after a long preamble, so it is kept whatever else is cut."""
    text = f"{error.type}: {error.message}" if error.message else error.type
    if (reason := _LAST_ERROR.search(text)) is None:
        return printable(text, 240)
    opening = text[: reason.start()].strip().partition("\n")[0]
    return f"{printable(opening, 120)} Last error: {printable(reason[1], 300)}"


def ending(exit: Exit) -> str:
    if exit.status is None:
        return "exited" if exit.orderly else "vanished (a signal, or an exit in native code)"
    if exit.status >= 0:
        return f"exited with status {exit.status}"
    names = _SIGNALS.split()
    name = f"SIG{names[-exit.status - 1]}" if -exit.status <= len(names) else f"signal {-exit.status}"
    return f"was killed by {name}" + (" for being out of memory" if exit.out_of_memory else "")
