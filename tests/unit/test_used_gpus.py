"""Which GPUs a rank uses, as a table from NVML's successive readings to the answer."""

import pytest

from watchdog.core.hardware import Gpu, GpuProcess, GpuReading
from watchdog.core.health.placement import VisibleGpus
from watchdog.core.health.used_gpus import UsedGpus

PID, GIB = 7, 2**30
MAIN, LARGE, CONTEXT = ({PID: size} for size in (20 * GIB, 2 * GIB, GIB // 4))
OTHER, EMPTY, UNLISTED, FAILED = {8: GIB}, {}, "its processes cannot be listed", "nothing can be read"
IN_CONTAINER = {"sees_host_pids": False}


def gpu(index, memory_by_pid):
    readings = {} if memory_by_pid == FAILED else {"memory_used_bytes": GpuReading("value", GIB)}
    listed = isinstance(memory_by_pid, dict)
    processes = tuple(GpuProcess(*process) for process in memory_by_pid.items()) if listed else None
    return Gpu(index, "ab"[index], minor=index, readings=readings, processes=processes)


def decide(readings, sees_host_pids=True, visible="ab", exact=True, rank=0, size=2, open_minors=(0, 1), faulty=""):
    """Return the rank's GPUs, whether they are sure, and the stray ones. Each reading has GPU a, then GPU b."""
    used = UsedGpus(PID, sees_host_pids, lambda: open_minors)
    for reading in readings:
        gpus = [gpu(index, processes) for index, processes in enumerate(reading)]
        seen = VisibleGpus(tuple(gpu for gpu in gpus if gpu.uuid in visible), exact)
        used.update(gpus, set(faulty), seen, rank, size)
    return "".join(used.uuids), used.sure, "".join(used.stray)


CASES = {
    # NVML lists the rank's pid.
    "listed, against convention": ([(OTHER, MAIN)], {}, ("b", True, "")),
    "the GPU with most memory is first": ([(LARGE, MAIN)], {}, ("ba", True, "")),
    "a context alone is stray": ([(CONTEXT, MAIN)], {}, ("ba", True, "a")),
    "the main GPU is never stray": ([(CONTEXT, EMPTY)], {}, ("a", True, "")),
    "it frees its main GPU first": ([(CONTEXT, MAIN), (CONTEXT, EMPTY)], {}, ("a", True, "a")),
    "it frees every GPU": ([(EMPTY, MAIN), (EMPTY, EMPTY)], {}, ("b", False, "")),
    "its GPU stops answering": ([(EMPTY, MAIN), (EMPTY, FAILED)], {}, ("b", True, "")),
    "its faulty GPU lists nobody": ([(EMPTY, MAIN), (EMPTY, EMPTY)], {"faulty": "b"}, ("b", True, "")),
    "its faulty GPU lists only others": ([(EMPTY, MAIN), (EMPTY, OTHER)], {"faulty": "b"}, ("b", False, "")),
    "a host pid on a hidden GPU": ([(EMPTY, MAIN)], {"visible": "a"}, ("b", True, "")),
    "a container's pid on a hidden GPU": ([(EMPTY, MAIN)], IN_CONTAINER | {"visible": "a"}, ("a", False, "")),
    "a container's pid on a visible GPU": ([(EMPTY, MAIN)], IN_CONTAINER, ("b", True, "")),
    # NVML has never listed it, so a GPU is presumed.
    "no pids to go by": ([(UNLISTED, UNLISTED)], {"rank": 1}, ("b", True, "")),
    "pids of another namespace": ([(OTHER, OTHER)], IN_CONTAINER, ("a", True, "")),
    "usable pids that lack the rank": ([(OTHER, OTHER)], {}, ("a", False, "")),
    "nobody uses that GPU": ([(EMPTY, OTHER)], IN_CONTAINER, ("a", False, "")),
    "the device file is not open": ([(UNLISTED, UNLISTED)], {"open_minors": (1,)}, ("a", False, "")),
    "fewer ranks than GPUs": ([(UNLISTED, UNLISTED)], {"size": 1}, ("a", False, "")),
    "CUDA's order is a guess": ([(UNLISTED, UNLISTED)], {"exact": False}, ("a", False, "")),
    "no local rank": ([(UNLISTED, UNLISTED)], {"rank": None}, ("", False, "")),
    "an unsure GPU fails": ([(EMPTY, EMPTY), (FAILED, EMPTY)], {"faulty": "a"}, ("a", False, "")),
    "a sure GPU fails": ([(OTHER, EMPTY), (FAILED, EMPTY)], IN_CONTAINER | {"faulty": "a"}, ("a", True, "")),
}


@pytest.mark.parametrize(("readings", "rank", "expected"), CASES.values(), ids=CASES)
def test_which_gpus_a_rank_uses(readings, rank, expected):
    assert decide(readings, **rank) == expected
