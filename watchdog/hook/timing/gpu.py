"""Reads what Python's stack cannot show on a GPU: how long the GPU waits in collectives, and whether it is idle."""

import contextlib
import ctypes
import os
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from watchdog.hook.collectives import flight_recorder, groups
from watchdog.hook.collectives.recorder_entries import Entry
from watchdog.hook.collectives.recorder_settings import why_unreadable

_TIMING = "TORCH_NCCL_ENABLE_TIMING"
_RELAXED_CAPTURE_MODE = 2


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
        try:
            backend._enable_collectives_timing()
        except (AttributeError, RuntimeError):
            return "this backend of torch does not time collectives; set TORCH_DIST_USE_NCCL2=0"
    return ""


def read_entries() -> list[Entry]:
    """Return the NCCL recorder's entries. This calls CUDA, so no graph capture may be under way."""
    names = sorted({name for name, _ in nccl_backends()})
    return flight_recorder.read_entries(names[0], with_sites=False) if names else []


def waits_by_step(entries: Sequence[Entry], starts_ns: Sequence[int]) -> dict[int, tuple[float, float]]:
    """Return the GPU's seconds in collectives and in transfers, by step, for the steps whose times are all known.

    Step i lasts from `starts_ns[i]` to the next start, and has the operations that were issued in that time.
    """
    newest_timed = {entry["pg_id"]: entry["record_id"] for entry in entries if "duration_ms" in entry}
    if not newest_timed:
        return {}
    known_from_ns = next(entry["time_created_ns"] for entry in entries if "duration_ms" in entry)
    unfinished = (entry for entry in entries if entry["record_id"] > newest_timed.get(entry["pg_id"], sys.maxsize))
    known_until_ns = next((entry["time_created_ns"] for entry in unfinished), starts_ns[-1])
    collectives: dict[int, float] = defaultdict(float)
    transfers: dict[int, float] = defaultdict(float)
    gradients: dict[int, float] = defaultdict(float)
    follows_a_transfer = False
    for entry in entries:
        step, seconds = bisect_right(starts_ns, entry["time_created_ns"]) - 1, entry.get("duration_ms", 0) / 1000
        if entry["is_p2p"] or (follows_a_transfer and entry["profiling_name"].endswith("coalesced")):
            transfers[step] += seconds
        elif "autograd" in entry.get("thread_name", "") and "all_reduce" in entry["profiling_name"]:
            # DDP's buckets wait while the backward pass goes on, so their waits do not add up.
            gradients[step] = max(gradients[step], seconds)
        else:
            collectives[step] += seconds
        follows_a_transfer = entry["is_p2p"]
    return {
        step: (collectives[step] + gradients[step], transfers[step])
        for step in range(len(starts_ns) - 1)
        if known_from_ns <= starts_ns[step] and starts_ns[step + 1] <= known_until_ns
    }


def current_stream() -> Any:
    """Return the calling thread's CUDA stream, or None if the process does not use CUDA."""
    cuda = sys.modules.get("torch.cuda")
    return cuda.current_stream() if cuda is not None and cuda.is_initialized() else None


def is_capturing() -> bool:
    return bool(sys.modules["torch.cuda"].is_current_stream_capturing())


def is_idle(stream: Any) -> bool:
    """Return whether a stream has run out of work, or False if that is not known. This does not wait for the GPU."""
    with contextlib.suppress(AttributeError, RuntimeError):
        # In this mode, the calling thread cannot break a graph capture that another thread has begun.
        if not ctypes.CDLL(None).cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE))):
            return bool(stream.query())
    return False
