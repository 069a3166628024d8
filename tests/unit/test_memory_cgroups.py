"""Reading memory cgroups from made-up trees, laid out as on hosts and in containers."""

import pytest

from collectors import memory
from watchdog.core.samples import Memory


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


# The process's line in /proc, the cgroup at which the mount begins, and the folder of its own cgroup in the mount.
MOUNTS = {
    "v1 on a host": ("4:memory:/docker/a", "/", "docker/a"),
    "v1 in a container": ("4:memory:/docker/a", "/docker/a", "."),
    "v1, below a container's root": ("4:memory:/docker/a/job", "/docker/a", "job"),
    "v1, in another container": ("4:memory:/docker/ab", "/docker/a", None),
    "v2 in a cgroup namespace": ("0::/", "/", "."),
    "v2 in a container without one": ("0::/pods/a", "/pods/a", "."),
    "v2, outside the namespace": ("0::/../b", "/", None),
}


@pytest.mark.parametrize(("line", "root", "own"), MOUNTS.values(), ids=MOUNTS)
def test_a_cgroup_is_found_wherever_its_mount_begins(tmp_path, line, root, own):
    mount, name = ("cgroup", "memory.events") if line[0] == "0" else ("cgroup/memory", "memory.oom_control")
    mounts = f"1 0 0:1 / / rw - ext4 /dev/vda rw\n2 1 0:2 {root} {tmp_path}/{mount} ro - cgroup cgroup rw"
    write(tmp_path, {"proc/7/cgroup": line, "proc/self/mountinfo": mounts})
    write(tmp_path / mount, {f"{folder}/{name}": "oom_kill 0" for folder in (".", "docker/a", "job", "b", "../b")})
    found = memory.counter_path(7, f"{tmp_path}/proc", f"{tmp_path}/cgroup")
    assert found == (own and str(tmp_path / mount / own / name))


V2 = {
    "job/step/memory.max": 90_000,
    "job/step/memory.current": 80_000,
    "job/step/memory.stat": "file 9000\nshmem 3000\nactive_file 2000\ninactive_file 4000\nslab_reclaimable 1000",
    "job/step/memory.oom.group": 0,
    "job/step/memory.swap.max": 0,
    "job/memory.max": "max",
    "job/memory.current": 85_000,
}
V1 = {
    "job/step/memory.limit_in_bytes": 90_000,
    "job/step/memory.usage_in_bytes": 80_000,
    "job/step/memory.stat": "inactive_file 1\ntotal_active_file 2000\ntotal_inactive_file 5000",
    "job/memory.limit_in_bytes": 9223372036854771712,
}
V1_SWAP = {"job/step/memory.memsw.limit_in_bytes": 95_000, "job/step/memory.memsw.usage_in_bytes": 81_000}
READINGS = {
    "v2": (V2, 8, Memory(73_000, 90_000)),
    "v2, killed as a whole": (V2 | {"job/step/memory.oom.group": 1}, 0, Memory(73_000, 90_000, kills_all=True)),
    "v2, no limit": (V2 | {"job/step/memory.max": "max", "job/memory.oom.group": 1}, 0, Memory(kills_all=True)),
    "v2, the parent's limit is as low": (V2 | {"job/memory.max": 90_000}, 0, Memory(85_000, 90_000)),
    "v2, with all the swap": (
        V2 | {"job/step/memory.swap.max": "max", "job/step/memory.swap.current": 500},
        8,
        Memory(73_500, 90_500 + 8192),
    ),
    "v1": (V1, 0, Memory(73_000, 90_000)),
    "v1, no limit": (V1 | {"job/step/memory.limit_in_bytes": 9223372036854771712}, 0, Memory()),
    "v1, with some swap": (V1 | V1_SWAP, 8, Memory(74_000, 95_000)),
    "a cgroup that has gone": ({}, 0, Memory()),
}


@pytest.mark.parametrize(("files", "swap_free_kb", "expected"), READINGS.values(), ids=READINGS)
def test_use_leaves_out_caches_and_the_limit_is_the_one_at_which_the_kernel_kills(
    tmp_path, files, swap_free_kb, expected
):
    write(tmp_path, files | {"proc/meminfo": f"MemTotal: 99 kB\nSwapFree: {swap_free_kb} kB"})
    counter = "memory.oom_control" if "job/step/memory.limit_in_bytes" in files else "memory.events"
    assert memory.read_use(memory.find_limit(f"{tmp_path}/job/step/{counter}"), f"{tmp_path}/proc") == expected
