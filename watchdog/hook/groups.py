"""This rank's process groups, from torch's private tables."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from watchdog.hook.stacks import clean

GLOO = "gloo"
LEGACY_NCCL = "nccl"  # The backend up to torch 2.14. The one that replaces it calls itself "nccl2".
_DEFAULT_DESCRIPTIONS = ("default_pg", "undefined", "mesh_default")


def distributed() -> Any:
    """`torch.distributed`, if the trainer has initialised it."""
    dist: Any = sys.modules.get("torch.distributed")
    try:
        return dist if dist.is_initialized() else None
    except Exception:
        return None


def is_on_gpu(backend: str) -> bool:
    return "nccl" in backend


def backends() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each group with its backends by name. A "cpu:gloo,cuda:nccl" group has two, which count separately."""
    if (dist := distributed()) is None:
        return
    for group in list(dist.distributed_c10d._world.pg_names):
        found = {}
        with contextlib.suppress(Exception):
            found = {backend.name(): backend for backend in map(group._get_backend, group._device_types)}
        yield group, found


def created() -> int:
    """Return how many groups this rank has created, with those of which it is no member."""
    dist = distributed()
    return int(dist.distributed_c10d._world.group_count) if dist else 0


def generation() -> tuple[int, ...]:
    """Return a value that changes when a group is added or destroyed."""
    if (dist := distributed()) is None:
        return ()
    return created(), *map(id, list(dist.distributed_c10d._world.pg_names))


def issued(backend: Any) -> int | None:
    """Return how many collectives were issued, also with the recorder off. gloo counts sends and receives too."""
    try:
        return int(backend._get_sequence_number_for_group())
    except Exception:
        return None


def timeout_s(backend: Any) -> float | None:
    try:
        return float(backend.options._timeout.total_seconds())
    except Exception:
        return None


def members(group: Any) -> list[int]:
    return list(distributed().get_process_group_ranks(group))


def describe(name: str, ranks: list[int], description: str | None) -> dict[str, Any]:
    """A device mesh describes its groups as "mesh_tp" and the like, of which the dimension is kept."""
    text = "" if description is None or description in _DEFAULT_DESCRIPTIONS else description.removeprefix("mesh_")
    whole_job = len(ranks) == distributed().get_world_size()
    return {"name": name, "members": [] if whole_job else ranks, "description": clean(text, 80)}


def being_created(frame: FrameType | None) -> dict[str, Any] | None:
    """Return the group whose members `new_group` is waiting to meet, if the frame is inside that call."""
    for _ in range(3):
        if frame is None:
            break
        if frame.f_code.co_name == "_new_process_group_helper" and frame.f_code.co_argcount:
            given = frame.f_locals
            if given.get("group_rank") is None:  # It is no member.
                break
            ranks, name = list(given["global_ranks_in_group"]), str(given["group_name"])
            return describe(name, ranks, given.get("group_desc")) | {"creating": True}
        frame = frame.f_back
    return None
