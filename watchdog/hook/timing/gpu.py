"""Reads what Python's stack cannot show on a GPU: how long the GPU waits in collectives, and whether it is idle."""

import contextlib
import ctypes
import os
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from watchdog.hook.collectives import flight_recorder, groups
from watchdog.hook.collectives.recorder_entries import Entry
from watchdog.hook.collectives.recorder_settings import why_unreadable
from watchdog.hook.isolation.signal_errors import suppress_own_errors

_TIMING = "TORCH_NCCL_ENABLE_TIMING"
_RELAXED_CAPTURE_MODE = 2


class Waits(NamedTuple):
    """How long the GPU waited in one step."""

    collective_s: float
    transfer_s: float
    send_s: float  # The part of `transfer_s` that was in sends, during which the GPU may have gone on working.
    transfers: int  # How many sends or receives there were, whichever is more.


def nccl_backends() -> list[tuple[str, Any]]:
    return [pair for _, backends in groups.backends() for pair in backends.items() if groups.is_on_gpu(pair[0])]


def turn_timing_on() -> str:
    """Make torch time its NCCL collectives. Return why their times cannot be had and how to fix that, or ""."""
    chosen = os.environ.get(_TIMING, "").lower()
    if chosen and chosen not in ("1", "y", "yes", "t", "true"):
        return f"{_TIMING} is off; unset it"
    if not chosen and "CUDA_DEVICE_MAX_CONNECTIONS" in os.environ:
        # With few hardware queues, a timed event keeps a collective from overlapping with other kernels.
        return f"timing collectives may slow a job that sets CUDA_DEVICE_MAX_CONNECTIONS; set {_TIMING}=1 for a trial"
    for name, backend in nccl_backends():
        if reason := why_unreadable(name):
            return reason
        with suppress_own_errors():
            backend._enable_collectives_timing()
            continue
        return "this backend of torch does not time collectives; set TORCH_DIST_USE_NCCL2=0"
    return ""


def read_entries() -> list[Entry]:
    """Return the NCCL recorder's entries. This calls CUDA, so the calling thread must not be capturing a graph."""
    names = sorted({name for name, _ in nccl_backends()})
    with _sparing_captures():
        return flight_recorder.read_entries(names[0], with_sites=False) if names else []


def waits_by_step(entries: Sequence[Entry], starts_ns: Sequence[int]) -> dict[int, Waits]:
    """Return the GPU's waits by step, for the steps whose times are all known.

    Step i lasts from `starts_ns[i]` to the next start, and has the operations that were issued in that time.
    """
    newest_timed = {entry["pg_id"]: entry["record_id"] for entry in entries if "duration_ms" in entry}
    if not newest_timed:
        return {}
    known_from_ns = next(entry["time_created_ns"] for entry in entries if "duration_ms" in entry)
    unfinished = (entry for entry in entries if entry["record_id"] > newest_timed.get(entry["pg_id"], sys.maxsize))
    known_until_ns = next((entry["time_created_ns"] for entry in unfinished), starts_ns[-1])
    by_step: dict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_step[bisect_right(starts_ns, entry["time_created_ns"]) - 1].append(entry)
    return {
        step: _waits(by_step[step])
        for step in range(len(starts_ns) - 1)
        if known_from_ns <= starts_ns[step] and starts_ns[step + 1] <= known_until_ns
    }


def _waits(entries: list[Entry]) -> Waits:
    collective_s = gradients_s = transfer_s = send_s = 0.0
    batch: list[bool] = []  # For each transfer since the last timed entry, whether it is a send.
    for entry in entries:
        name, seconds = entry["profiling_name"], entry.get("duration_ms", 0) / 1000
        if entry["is_p2p"]:
            batch.append("send" in name)
        if entry["is_p2p"] or (batch and name.endswith("coalesced")):
            transfer_s += seconds
            send_s += seconds if all(batch) else 0
        elif "autograd" in entry.get("thread_name", "") and "all_reduce" in name:
            # DDP's buckets wait while the backward pass goes on, so their waits do not add up.
            gradients_s = max(gradients_s, seconds)
        else:
            collective_s += seconds
        if "duration_ms" in entry:
            batch = []
    sends = ["send" in entry["profiling_name"] for entry in entries if entry["is_p2p"]]
    return Waits(collective_s + gradients_s, transfer_s, send_s, max(sends.count(True), sends.count(False)))


def current_stream() -> Any:
    """Return the calling thread's CUDA stream, or None if the process does not use CUDA."""
    cuda = sys.modules.get("torch.cuda")
    return cuda.current_stream() if cuda is not None and cuda.is_initialized() else None


def is_capturing() -> bool:
    return bool(sys.modules["torch.cuda"].is_current_stream_capturing())


def is_idle(stream: Any) -> bool:
    """Return whether a stream has run out of work, or False if that is not known. This does not wait for the GPU.

    It keeps the GIL throughout, or the trainer would queue new work first.
    """
    with contextlib.suppress(AttributeError, RuntimeError):
        # A thread starts on GPU 0, where its first CUDA call would create a context of hundreds of MiB.
        if not ctypes.PyDLL(None).cudaSetDevice(stream.device_index):
            with _sparing_captures():
                return bool(stream.query())
    return False


@contextlib.contextmanager
def _sparing_captures() -> Iterator[None]:
    """Put the calling thread in the mode in which its CUDA calls cannot break another thread's graph capture."""
    exchange, mode = ctypes.PyDLL(None).cudaThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED_CAPTURE_MODE)
    if exchange(ctypes.byref(mode)):
        raise RuntimeError("CUDA refused to change the capture mode")
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))
