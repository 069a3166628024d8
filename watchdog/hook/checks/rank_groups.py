"""The groups of ranks that compare readings, from a process group or from a part of a device mesh."""

import weakref
from typing import Any, NamedTuple

from watchdog.hook.checks.outbox import id_of
from watchdog.hook.collectives import groups


class RankGroup(NamedTuple):
    """A group that this rank is in. It refers to no object of torch's, so it keeps none alive."""

    id: str  # The same on all its ranks.
    size: int
    rank: int  # This process's global rank.
    next_rank: int  # The member after this one, or the first if this is the last.


_by_mesh: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], RankGroup | None]] = weakref.WeakKeyDictionary()
_by_process_group: weakref.WeakKeyDictionary[Any, RankGroup | None] = weakref.WeakKeyDictionary()


def _of_ranks(ranks: list[int]) -> RankGroup | None:
    rank, ranks = groups.distributed().get_rank(), sorted(ranks)
    if len(ranks) < 2 or rank not in ranks:
        return None
    return RankGroup(id_of(ranks), len(ranks), rank, ranks[(ranks.index(rank) + 1) % len(ranks)])


def of_process_group(group: Any) -> RankGroup | None:
    """Return a process group's ranks, or None if this rank is alone in it."""
    if group not in _by_process_group:
        _by_process_group[group] = _of_ranks(groups.members(group))
    return _by_process_group[group]


def along(mesh: Any, dims: tuple[int, ...]) -> RankGroup | None:
    """Return the ranks whose place in a mesh differs from this rank's only in these dimensions, if there are any."""
    known = _by_mesh.setdefault(mesh, {})
    if dims not in known:
        if (coordinate := mesh.get_coordinate()) is None:
            return None
        place = tuple(slice(None) if dim in dims else index for dim, index in enumerate(coordinate))
        known[dims] = _of_ranks(mesh.mesh[place].reshape(-1).tolist())
    return known[dims]
