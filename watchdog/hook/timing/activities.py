"""Tells from the training thread's stack whether it waits for other ranks, gets its next batch, or works."""

import dis
import functools
import os
import re
from collections.abc import Container
from types import CodeType
from typing import NamedTuple

from watchdog.hook.introspection import call_kinds, stacks
from watchdog.hook.introspection.frames import Frame, outwards

WORK, INPUT, COLLECTIVE, TRANSFER, GARBAGE_COLLECTION = "work", "input", "collective", "transfer", "garbage_collection"
WAITS = (COLLECTIVE, TRANSFER)

_TRANSFER_CALLS = frozenset(("send", "recv", "send_object_list", "recv_object_list"))
_STARTS_A_TRANSFER = frozenset(("isend", "irecv", "batch_isend_irecv"))
_DATA_LOADER = "torch/utils/data/"
_LOADING_FUNCTION = re.compile(
    r"_?(get|load|next|read|fetch|sample)_(next_|train_)?(batch|batches|data|samples?|batch_samples)"
)
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", f"{os.path.dirname(os.__file__)}/", "<frozen ")


class Activity(NamedTuple):
    """What the thread's time counts as. Its time on a CPU and its time off one are counted apart."""

    running: str | None  # What its time on a CPU is for. None if the call only blocks.
    blocked: str | None  # What its time off a CPU is for. None if the call is not known to block.
    place: str = ""  # The innermost line of the script's own code.
    may_capture: bool = False  # A CUDA graph may be being captured.
    is_in_iterator: bool = False  # It counts as input only because the training loop's iterator is running.


def activity_of(frame: Frame | None, loop: Container[int]) -> Activity:
    """Classify a stack. `loop` has the ids of the code of the training loop's functions."""
    if frame is None:
        return Activity(WORK, None)
    kind, place, may_capture = call_kinds.kind_of(frame), _place(frame), call_kinds.may_capture_a_graph(frame)
    if kind == call_kinds.BACKWARD:  # On a CPU, the thread runs the pass itself, and sleeps only to wait for gradients.
        return Activity(WORK, COLLECTIVE, place, may_capture)
    if kind in (call_kinds.COMMUNICATION, call_kinds.WAIT):
        wait = TRANSFER if _is_transfer(frame) else COLLECTIVE
        return Activity(wait if call_kinds.is_polling(frame) else None, wait, "", may_capture)
    if kind == call_kinds.SYNCHRONIZE:
        place = ""  # The time is the GPU's, and not this line's.
    source = _source_of_input(frame, loop)
    purpose, is_in_iterator = WORK if source is None else INPUT, source is not None and not _loads_data(source)
    if call_kinds.is_sleeping(frame):
        return Activity(None, purpose, place, may_capture, is_in_iterator)
    return Activity(purpose, None, place, may_capture, is_in_iterator)


def training_code(frame: Frame | None) -> list[CodeType]:
    """Return the functions on the way to a collective or a backward pass. A generator among them yields no input."""
    if call_kinds.kind_of(frame) not in (call_kinds.BACKWARD, call_kinds.COMMUNICATION, call_kinds.WAIT):
        return []
    callers = list(outwards(frame))
    return [] if any(map(_loads_data, callers)) else [caller.code for caller in callers]


def _loads_data(frame: Frame) -> bool:
    return _DATA_LOADER in frame.file or bool(_LOADING_FUNCTION.fullmatch(frame.function))


def _is_transfer(frame: Frame) -> bool:
    return any(
        (outer.file.endswith(call_kinds.C10D) and outer.function in _TRANSFER_CALLS)
        or (outer is frame and not _STARTS_A_TRANSFER.isdisjoint(outer.code.co_names))
        or "torch/distributed/pipelining/" in outer.file
        for outer in outwards(frame)
    )


def _source_of_input(frame: Frame, loop: Container[int]) -> Frame | None:
    """Return the frame of the DataLoader, function named for loading, or loop's iterator that the thread is in."""
    runs_a_model = False  # Only in a DataLoader is that taken for a transform.
    for inner in outwards(frame):
        if id(inner.code) in loop:
            return None
        runs_a_model |= "torch/nn/" in inner.file or "torch/optim/" in inner.file
        if _DATA_LOADER in inner.file or (_loads_data(inner) and not runs_a_model):
            return inner
        caller = inner.caller
        is_called_by_loop = caller is not None and id(caller.code) in loop and not runs_a_model
        if caller is not None and is_called_by_loop and _advances_an_iterator(caller.code, caller.offset, caller.line):
            return inner
    return None


@functools.lru_cache(maxsize=256)
def _advances_an_iterator(code: CodeType, offset: int, line: int) -> bool:
    """Return whether the instruction is a `for` loop's, or is on a line whose only call is `next()`."""
    instructions = list(dis.get_instructions(code))
    if [op.opname for op in instructions if op.offset <= offset][-1:] == ["FOR_ITER"]:
        return True
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    on_line = [op for op in instructions if any(op.offset in span for span in spans)]
    calls = sum(op.opname.startswith("CALL") for op in on_line)
    return calls == 1 and any(op.opname in ("LOAD_GLOBAL", "LOAD_NAME") and op.argval == "next" for op in on_line)


def _place(frame: Frame) -> str:
    stack = stacks.walk(frame)
    own = [location for location in stack if not any(folder in location[0] for folder in _LIBRARY_FOLDERS)]
    for file, line, function in own or stack:
        return stacks.clean(f"{file.rpartition('/')[2]}:{line} in {function}", 120)
    return ""
