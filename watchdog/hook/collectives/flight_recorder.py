"""Reads torch's Flight Recorders: for each backend, a ring buffer with an entry for each recent operation.

All of this is private API, so any call may fail.
"""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from watchdog.hook.collectives.groups import GLOO, LEGACY_NCCL
from watchdog.hook.collectives.recorder_entries import Entry, GroupStatus, statuses
from watchdog.hook.isolation.unpatched import thread


def read_status(backend: str) -> dict[int, GroupStatus]:
    """Return each group's counters. This makes no CUDA call."""
    try:
        # The dump also lists every group's ranks. In a large job, that takes three times as long in JSON.
        return statuses(pickle.loads(_dump(backend, False, False, False)))
    except (AttributeError, KeyError, TypeError, ValueError):  # This torch has no recorder for that backend.
        return {}


def read_entries(backend: str, with_sites: bool) -> list[Entry]:
    """Return the whole ring, oldest first. This holds the GIL, and on the legacy NCCL backend it calls CUDA.

    With `with_sites`, entries include the stack of the call that issued them.
    """
    if backend == GLOO or not with_sites:
        return _entries(backend, with_sites, only_active=False)
    # Stacks are most of the cost, so read them only for unfinished entries, which NCCL's recorder can select.
    entries = _entries(backend, False, only_active=False)
    sites = {entry["record_id"]: entry["frames"] for entry in _entries(backend, True, only_active=True)}
    for entry in entries:
        entry["frames"] = sites.get(entry["record_id"], ())
    return entries


def _entries(backend: str, with_sites: bool, only_active: bool) -> list[Entry]:
    with _no_lazy_imports():
        return list(pickle.loads(_dump(backend, True, with_sites, only_active)).get("entries", ()))


def _dump(backend: str, *arguments: bool) -> bytes:
    native = sys.modules["torch"]._C._distributed_c10d
    function = getattr(native, "_dump_nccl_trace" if backend == LEGACY_NCCL else "_dump_fr_trace")
    dump: bytes = function(*arguments) if backend in (GLOO, LEGACY_NCCL) else function(*arguments, backend=backend)
    return dump


@contextlib.contextmanager
def _no_lazy_imports() -> Iterator[None]:
    """Turn off torch's lazy imports for the calling thread.

    To name its frames, a dump looks up `torch._inductor`, and importing that would cost the trainer seconds.
    """
    torch, ours = vars(sys.modules["torch"]), thread.get_ident()
    lazy = torch.get("__getattr__")

    def except_for_us(name: str) -> Any:
        if lazy is None or thread.get_ident() == ours:
            raise AttributeError(name)
        return lazy(name)

    torch["__getattr__"] = except_for_us
    try:
        yield
    finally:
        if lazy is None:
            del torch["__getattr__"]
        else:
            torch["__getattr__"] = lazy
