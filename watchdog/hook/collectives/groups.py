"""Reads this rank's process groups from torch's private tables."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from watchdog.hook.introspection import frames
from watchdog.hook.introspection.stacks import clean
from watchdog.hook.isolation.signal_errors import suppress_own_errors

GLOO = "gloo"
LEGACY_NCCL = "nccl"  # The NCCL backend up to torch 2.14. Its replacement is named "nccl2".
_CREATING = "_new_process_group_helper"
_DEFAULT_DESCRIPTIONS = ("default_pg", "undefined", "mesh_default")


def distributed() -> Any:
    """Return the `torch.distributed` module if the trainer has initialised it, and otherwise None."""
    dist: Any = sys.modules.get("torch.distributed")
    with suppress_own_errors():
        return dist if dist is not None and dist.is_initialized() else None
    return None


def is_on_gpu(backend: str) -> bool:
    return "nccl" in backend


def backends() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each group with its backends by name. A "cpu:gloo,cuda:nccl" group has two, which count separately."""
    if (dist := distributed()) is None:
        return
    for group in list(dist.distributed_c10d._world.pg_names):
        found = {}
        with suppress_own_errors():
            found = {backend.name(): backend for backend in map(group._get_backend, group._device_types)}
        yield group, found


def created() -> int:
    """Return how many groups this rank has created, including those that it is not a member of."""
    dist = distributed()
    return int(dist.distributed_c10d._world.group_count) if dist else 0


def generation() -> tuple[int, ...]:
    """Return a value that changes when a group is added or destroyed."""
    if (dist := distributed()) is None:
        return ()
    return created(), *map(id, list(dist.distributed_c10d._world.pg_names))


def issued(backend: Any) -> int | None:
    """Return how many collectives were issued, even with the recorder off. gloo counts sends and receives too."""
    with suppress_own_errors():
        return int(backend._get_sequence_number_for_group())
    return None


def timeout_s(backend: Any) -> float | None:
    try:
        return float(backend.options._timeout.total_seconds())
    except Exception:
        return None


def chosen_timeout_of(name: str, backend: Any) -> float:
    """Return a backend's timeout if the script chose it, and 0 if it is torch's default."""
    constants = sys.modules.get("torch.distributed.constants")
    default = getattr(constants, "default_pg_nccl_timeout" if is_on_gpu(name) else "default_pg_timeout", None)
    seconds = timeout_s(backend) or 0
    return 0 if default is None or seconds == default.total_seconds() else seconds


def members(group: Any) -> list[int]:
    return list(distributed().get_process_group_ranks(group))


def describe(name: str, ranks: list[int], description: str | None) -> dict[str, Any]:
    """Return a group's name, members and description for a snapshot. A device mesh's "mesh_tp" becomes "tp"."""
    text = "" if description is None or description in _DEFAULT_DESCRIPTIONS else description.removeprefix("mesh_")
    whole_job = len(ranks) == distributed().get_world_size()
    return {"name": name, "members": [] if whole_job else ranks, "description": clean(text, 80)}


def is_initialising(frame: frames.Frame | None) -> bool:
    """Return whether a thread is inside `init_process_group`."""
    return bool(frames.calls_of(frame, ("init_process_group",)))


def being_created(ident: int, frame: frames.Frame | None) -> dict[str, Any] | None:
    """Return the group whose other members this thread is waiting for inside `new_group`, if any."""
    if all(outer.function != _CREATING for outer in itertools.islice(frames.outwards(frame), 3)):
        return None
    given = frames.variables_of(ident, _CREATING)
    if given.get("group_rank") is None:  # This rank is not a member.
        return None
    ranks, name = list(given["global_ranks_in_group"]), str(given["group_name"])
    return describe(name, ranks, given.get("group_desc")) | {"creating": True}
