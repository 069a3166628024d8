"""Reads how many processes of a cgroup the kernel's out-of-memory killer has killed."""

import os

from collectors.processes import read_text


def counter_path(pid: int, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> str | None:
    """Return the file that counts out-of-memory kills in the process's cgroup (v1 or v2), or None if there is none."""
    for line in read_text(f"{proc}/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            path = f"{cgroups}/memory{group}/memory.oom_control"
        else:
            path = f"{cgroups}{group}/memory.events"
        if ".." not in group.split("/") and os.path.exists(path):
            return path
    return None


def oom_kills(path: str | None) -> int:
    lines = read_text(path).splitlines() if path else []
    return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)
