"""Reads whether a process's cgroup is frozen, as by `scontrol suspend` or `docker pause`."""

from collectors.processes import read_text


def is_frozen(pid: int, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> bool:
    """Return whether the process's cgroup is frozen, is still freezing, or is below a frozen cgroup."""
    for line in read_text(f"{proc}/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if ".." in group.split("/"):  # Outside our cgroup namespace.
            continue
        if "freezer" in controllers.split(","):
            if read_text(f"{cgroups}/{controllers}{group}/freezer.state").strip() in ("FROZEN", "FREEZING"):
                return True
        elif not controllers:
            for folder in (f"{cgroups}{group}", f"{cgroups}/unified{group}"):
                if "frozen 1" in read_text(f"{folder}/cgroup.events") or read_text(f"{folder}/cgroup.freeze") == "1\n":
                    return True
    return False
