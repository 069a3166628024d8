"""Measures what reading a large job's Flight Recorder costs a rank. It runs one real rank on the stand-in GPU."""

import os
import tempfile
import threading
import time

import torch
import torch.distributed as dist

import watchdog
from watchdog.common import shm_layout
from watchdog.hook import calls

RANKS, GROUPS, ENTRIES, STACK_DEPTH = 16384, 3, 20_000, 44
STEPPING_S = 10


def large_group(number: int) -> object:
    """Return a group with one real rank, for which the recorder lists all the ranks of a large job."""
    options = dist.ProcessGroupNCCL.Options()
    options.global_ranks_in_group, options.group_name = list(range(RANKS)), f"large{number}"
    group = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, options)
    group.allreduce([torch.zeros(1, device="cuda")]).wait()
    return group


def reduce_at_depth(depth: int, tensor: torch.Tensor) -> None:
    if depth:
        reduce_at_depth(depth - 1, tensor)
    else:
        dist.all_reduce(tensor)


def snapshot_s() -> float:
    began = time.thread_time()
    calls.current_client().sampler.snapshot(collectives=True)
    return time.thread_time() - began


def main() -> None:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    groups, tensor = [large_group(number) for number in range(GROUPS)], torch.zeros(1, device="cuda")
    for _ in range(ENTRIES):
        reduce_at_depth(STACK_DEPTH, tensor)
    torch.cuda.synchronize()
    watchdog.init()
    cells, began = calls.current_client().cells, time.monotonic()
    while time.monotonic() - began < STEPPING_S:
        reduce_at_depth(STACK_DEPTH, tensor)
        time.sleep(0.01)
        watchdog.beat()
    print(f"The hook's thread in a job that moves: {cells[shm_layout.HOOK_CPU_NS] / 1e7 / STEPPING_S:.2f} % of a core")
    print(f"A snapshot of a rank that works: {snapshot_s():.3f} s")
    torch.cuda._sleep(5 * 2 * 10**9)  # Five seconds, at the stand-in's 2 GHz.
    reduce_at_depth(STACK_DEPTH, tensor)
    threading.Timer(1, lambda: print(f"A snapshot of a rank that waits: {snapshot_s():.3f} s")).start()
    tensor.item()
    del groups


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STAND_IN_GPU_DIR=folder, TORCH_DIST_USE_NCCL2="0", TORCH_FR_BUFFER_SIZE=str(ENTRIES))
        os.environ["MESHDOG_SOCKET"] = os.path.join(folder, "no-daemon")
        main()
        dist.destroy_process_group()
