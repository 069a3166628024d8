"""Reads a memory cgroup, v1 or v2: its use and limit, and how many processes the out-of-memory killer has killed."""

import os
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from collectors.processes import read_text
from watchdog.core.samples import Memory

_NO_LIMIT = 2**62  # cgroup v1 writes "no limit" as a number above this.


class _Files(NamedTuple):
    """The names that one version of cgroups has for its files, and for the keys of memory.stat."""

    counter: str
    used: str
    limit: str
    caches: tuple[str, ...]  # What the kernel drops before it kills. Shared memory is not among it.
    swap_used: str
    swap_limit: str


_V1 = _Files(
    "memory.oom_control",
    "memory.usage_in_bytes",
    "memory.limit_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "memory.memsw.usage_in_bytes",  # Unlike those of v2, these two count memory and swap together.
    "memory.memsw.limit_in_bytes",
)
_V2 = _Files(
    "memory.events",
    "memory.current",
    "memory.max",
    ("active_file", "inactive_file", "slab_reclaimable"),
    "memory.swap.current",
    "memory.swap.max",
)


def counter_path(pid: int, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> str | None:
    """Return the file that counts out-of-memory kills in the process's cgroup, or None if there is none."""
    for line in read_text(f"{proc}/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            path = _file_of_group(f"{cgroups}/memory", group, _V1.counter, proc)
        else:
            path = None if controllers else _file_of_group(cgroups, group, _V2.counter, proc)
        if path is not None and os.path.exists(path):
            return path
    return None


def _file_of_group(mount: str, group: str, name: str, proc: str) -> str | None:
    """Return the path of a cgroup's file, or None if the cgroup is outside what is mounted.

    A container's mount may begin at its own cgroup, while /proc gives the whole path. In a cgroup namespace, both
    count from the namespace's root, and go up with `..`.
    """
    mounts = (line.split() for line in read_text(f"{proc}/self/mountinfo").splitlines())
    root = PurePath(["/", *(fields[3] for fields in mounts if fields[4:5] == [mount])][-1])
    if not PurePath(group).is_relative_to(root):
        return None
    inside = PurePath(group).relative_to(root)
    return None if ".." in inside.parts else str(mount / inside / name)


def oom_kills(path: str | None) -> int:
    return _total(path, ["oom_kill"]) if path else 0


class Limit(NamedTuple):
    """The lowest memory limit of a cgroup and those above it. Finding it takes many reads, and it seldom changes."""

    group: PurePath  # The cgroup that has it.
    files: _Files
    limit_bytes: int
    swap_limit_bytes: int
    kills_all: bool


def find_limit(counter: str) -> Limit:
    """Return the limit that applies to the cgroup with this `counter_path`."""
    own = PurePath(counter).parent
    files = _V1 if counter.endswith(_V1.counter) else _V2
    groups = [group for group in (own, *own.parents) if os.path.exists(group / files.limit)]
    kills_all = any(_number(f"{group}/memory.oom.group", 0) for group in groups) if files is _V2 else False
    limits = {group: _number(f"{group}/{files.limit}", _NO_LIMIT) for group in reversed(groups)}
    group = min(limits, key=limits.__getitem__, default=own)
    swap_limit = _number(f"{group}/{files.swap_limit}", _NO_LIMIT)
    return Limit(group, files, limits.get(group, _NO_LIMIT), swap_limit, kills_all)


def read_use(found: Limit, proc: str = "/proc") -> Memory:
    """Return the memory of the cgroup that has this limit."""
    group, files, limit, swap_limit, kills_all = found
    if limit >= _NO_LIMIT:
        return Memory(kills_all=kills_all)
    used, caches = _number(f"{group}/{files.used}", 0), _total(f"{group}/memory.stat", files.caches)
    swap_used = _number(f"{group}/{files.swap_used}", 0)
    if files is _V1:
        swap_used, swap_limit = max(0, swap_used - used), swap_limit - limit
    # A cgroup that may swap is not killed at its limit, but once its share of the machine's swap is full too.
    swap_free = 1024 * _total(f"{proc}/meminfo", ["SwapFree:"]) if swap_limit > swap_used else 0
    return Memory(max(0, used + swap_used - caches), limit + min(swap_limit, swap_used + swap_free), kills_all)


def _number(path: str, default: int) -> int:
    text = read_text(path).strip()
    return int(text) if text.isdecimal() else default


def _total(path: str, keys: Iterable[str]) -> int:
    """Return the sum of these keys' numbers, in a file whose lines each have a key and a number."""
    text = f"\n{read_text(path)}"
    values = (text.partition(f"\n{key} ")[2].split(maxsplit=1) for key in keys)
    return sum(int(words[0]) for words in values if words and words[0].isdecimal())
